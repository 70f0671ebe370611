"""What a kernel claims: its dtypes, features, precision and limits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import CACHE_FORMATS, DType, cache_dtype, float_dtype
from attnladder.reference.core.options import BLOCK_SCALES, OPTION_FEATURES, OPTIONS
from attnladder.reference.core.precision import Precision, as_precision
from attnladder.reference.core.rung import TRAINING_OPTIONS

# The keywords that each feature adds to a call. Those with none show in its arrays, or not at all.
FEATURES: dict[str, tuple[str, ...]] = {
    **OPTION_FEATURES,
    BLOCK_SCALES: ("k_descale", "v_descale"),
    **dict.fromkeys(("batch_past_len", "gqa", "v_heads", "v_dim", "latent", "batch_invariant"), ()),
    "lse": ("return_lse",),
}
SERVING_FEATURES = (
    *("varlen", "q_len", "alibi", "key_indices"),
    *(BLOCK_SCALES, "latent", "batch_invariant"),
)
USUAL_FEATURES = tuple(name for name in FEATURES if name not in SERVING_FEATURES)
# Those that come with a `past_len`.
POSITIONED = frozenset(each.feature for each in OPTIONS.values() if each.needs_position)
# Those that have a meaning in a backward pass, which is always given lse.
TRAINING_FEATURES = frozenset(
    name for name in FEATURES if {*FEATURES[name]} <= TRAINING_OPTIONS | {"layout"}
) - {"latent", "batch_invariant"}
_CHOICES = {
    "alignment": ("any", "start", "end"),
    "window_sides": ("both", "left"),
    "strides": ("any", "rows", "contiguous"),
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The calls that a kernel takes. Every probe is fitted to them."""

    head_sizes: tuple[int | tuple[int, int], ...] | None = None
    """The values of D and Dv. An entry `(D, Dv)` allows just that pair. Default: any."""
    page_sizes: tuple[int, ...] | None = None
    """The keys in a page. Default: any."""
    page_multiple: int = 1
    """The keys in a page are a multiple of this: 256 in FlashAttention-2."""
    block_sizes: tuple[int | str, ...] | None = None
    """The channels that share a block scale, or "token" for all of a key's. Default: any."""
    query_multiple: int = 1
    """M is a multiple of this, as is each packed sequence's count of queries."""
    key_multiple: int = 1
    """The same for N and the keys. `kv_len` need not be."""
    max_batch: int | None = None
    """The largest B."""
    max_heads: int | None = None
    """The largest count of Q's heads."""
    max_queries: int | None = None
    """The largest M: 1 for a kernel that only decodes."""
    max_keys: int | None = None
    """The largest N."""
    square: bool = False
    """M equals N."""
    alignment: str = "any"
    """`past_len` is anything, always 0 ("start"), or always `kv_len - M` ("end")."""
    window_sides: str = "both"
    """A window may limit "both" sides, or only the "left", with None on the right."""
    strides: str = "any"
    """Arrays have any strides, a last axis that is contiguous ("rows"), or are "contiguous"."""
    empty_rows: bool = True
    """A query may see no key. If False, such rows are not judged, and no `kv_len` is 0."""
    always: tuple[str, ...] = ()
    """Features that every call uses, as "causal" is for a kernel that cannot turn it off."""

    def __post_init__(self) -> None:
        checks = {"head_sizes": _head_size, "page_sizes": _positive, "block_sizes": _block_size}
        for name, check in checks.items():
            if (given := getattr(self, name)) is not None:
                is_list = isinstance(given, Iterable) and not isinstance(given, str)
                sizes = tuple(given) if is_list else (given,)
                if not sizes:
                    raise ArgumentError(f"limits.{name} is empty; None allows any size")
                object.__setattr__(self, name, tuple(check(name, size) for size in sizes))
        for name in "max_batch", "max_heads", "max_queries", "max_keys":
            if getattr(self, name) is not None:
                _positive(name, getattr(self, name))
        for name in "page_multiple", "query_multiple", "key_multiple":
            _positive(name, getattr(self, name))
        for name in "square", "empty_rows":
            arguments.flag(f"limits.{name}", getattr(self, name))
        for name, choices in _CHOICES.items():
            if (choice := getattr(self, name)) not in choices:
                raise ArgumentError(
                    f"limits.{name} is {choice!r}; choose from {', '.join(choices)}"
                )
        object.__setattr__(self, "always", feature_names(self.always))
        if any(size % self.page_multiple for size in self.page_sizes or ()):
            raise ArgumentError(
                f"limits.page_sizes is {self.page_sizes}, but limits.page_multiple says that "
                f"each is a multiple of {self.page_multiple}"
            )

    def page_size_near(self, wanted: int) -> int:
        """The size of page that the kernel takes and that is closest to `wanted`."""
        if self.page_sizes:
            return min(self.page_sizes, key=lambda size: _distance(size, wanted))
        return -(-wanted // self.page_multiple) * self.page_multiple

    def head_size_near(self, dim: int, v_dim: int) -> tuple[int, int]:
        """The (D, Dv) that the kernel takes and that is closest to this pair."""
        if self.head_sizes is None:
            block = math.lcm(*(size for size in self.block_sizes or () if isinstance(size, int)))
            return _round_up(dim, block), _round_up(v_dim, block)
        single = [size for size in self.head_sizes if isinstance(size, int)]
        pairs = [(d, dv) for d in single for dv in single if d == dv or dim != v_dim]
        pairs += [size for size in self.head_sizes if not isinstance(size, int)]
        return min(pairs, key=lambda pair: _distance(pair[0], dim) + _distance(pair[1], v_dim))

    def latent_size_near(self, dim: int, v_dim: int) -> tuple[int, int]:
        """The same where V is the first channels of K, and if possible not all of them."""
        if self.head_sizes is None:
            dim, v_dim = self.head_size_near(dim, v_dim if v_dim < dim else -(-dim // 2))
            return dim, v_dim
        single = [size for size in self.head_sizes if isinstance(size, int)]
        pairs = [*product(single, single), *(x for x in self.head_sizes if not isinstance(x, int))]
        pairs = [(d, dv) for d, dv in pairs if dv < d] or [(d, dv) for d, dv in pairs if dv == d]
        if not pairs:
            raise ArgumentError("a latent cache needs head_sizes in which Dv is at most D")
        return min(pairs, key=lambda pair: _distance(pair[0], dim) + _distance(pair[1], v_dim))

    def lengths_near(self, queries: int, keys: int, page_size: int = 1) -> tuple[int, int]:
        """The least M and N from these upwards that the kernel takes, or else its largest."""
        key_multiple = math.lcm(self.key_multiple, page_size)
        if self.square:
            multiple = math.lcm(self.query_multiple, key_multiple)
            length = _round_up(keys, multiple, self.max_queries, self.max_keys)
            return length, length
        return (
            _round_up(queries, self.query_multiple, self.max_queries),
            _round_up(keys, key_multiple, self.max_keys),
        )

    def heads_near(self, heads: tuple[int, int, int]) -> tuple[int, int, int]:
        """These head counts of Q, K and V within `max_heads`, in groups of the same size."""
        q_heads, k_heads, v_heads = heads
        if self.max_heads is None or q_heads <= self.max_heads:
            return heads
        k_group, v_group = q_heads // k_heads, q_heads // v_heads
        fitted = self.max_heads - self.max_heads % math.lcm(k_group, v_group)
        return (fitted, fitted // k_group, fitted // v_group) if fitted else (self.max_heads, 1, 1)


@dataclass(frozen=True)
class Contract:
    dtype: DType
    kv_dtype: DType
    features: frozenset[str]
    precision: Precision
    limits: Limits

    @property
    def option_features(self) -> list[str]:
        """The declared features that a call can turn on, in a fixed order."""
        switches = *OPTION_FEATURES, BLOCK_SCALES, "latent"
        return [name for name in switches if name in self.features]

    def for_backward(self) -> "Contract":
        """The same, without the features that only inference has."""
        if 1 in (self.dtype.itemsize, self.kv_dtype.itemsize):
            raise ArgumentError(
                "backward is given, but gradients in FP8, int8 or e2m1 cannot be checked"
            )
        always = tuple(name for name in self.limits.always if name != "lse")
        if beyond := sorted(set(always) - TRAINING_FEATURES):
            raise ArgumentError(
                f"backward is given, but limits.always has {beyond[0]!r}, which has no gradients"
            )
        limits = replace(self.limits, always=always)
        return replace(self, features=self.features & TRAINING_FEATURES, limits=limits)


def declare(
    dtype: Any, kv_dtype: Any = None, features: Any = (), precision: Any = None, limits: Any = None
) -> Contract:
    """A contract from the arguments of `check`."""
    dtype = float_dtype(dtype)
    kv_dtype = dtype if kv_dtype is None else cache_dtype(kv_dtype, "kv_dtype")
    limits = _as_limits({} if limits is None else limits)
    declared = {*feature_names(features), *limits.always}
    if "paged" in declared:
        declared.add("kv_len")
    always = {*limits.always}
    if "latent" in declared:
        declared |= {"gqa", "v_dim"}
        if "v_heads" not in declared:  # which would say that V can be an array of its own
            always.add("latent")
    if kv_dtype in CACHE_FORMATS and len(scales := declared & {"descale", BLOCK_SCALES}) == 1:
        always |= scales  # int8 and e2m1 mean little without their scales
    limits = replace(limits, always=(*limits.always, *sorted(always - {*limits.always})))
    if any(not isinstance(size, int) and size[0] != size[1] for size in limits.head_sizes or ()):
        declared.add("v_dim")
    precision = as_precision(precision, dtype, kv_dtype)
    return Contract(dtype, kv_dtype, frozenset(declared), precision, limits)


def feature_names(features: Any) -> tuple[str, ...]:
    if not isinstance(features, Iterable):
        raise ArgumentTypeError(f"features must be a list of names, not {features!r}")
    names = (features,) if isinstance(features, str) else tuple(features)
    for name in names:
        if not isinstance(name, str) or name not in FEATURES:
            raise ArgumentError(f"there is no feature {name!r}; choose from {', '.join(FEATURES)}")
    return names


def _as_limits(limits: Any) -> Limits:
    if isinstance(limits, Limits):
        return limits
    if not isinstance(limits, Mapping):
        raise ArgumentTypeError(f"limits must be a Limits or its fields in a dict, not {limits!r}")
    known = [field.name for field in fields(Limits)]
    for name in limits:
        if name not in known:
            raise ArgumentTypeError(f"there is no limit {name!r}; choose from {', '.join(known)}")
    return Limits(**limits)


def _distance(size: int, wanted: int) -> float:
    return abs(math.log(size / wanted))


def _round_up(length: int, multiple: int, *caps: int | None) -> int:
    tiles = min([-(-length // multiple), *(cap // multiple for cap in caps if cap)])
    if tiles == 0:
        raise ArgumentError(f"the limits allow no length: none is a multiple of {multiple}")
    return tiles * multiple


def _head_size(name: str, value: Any) -> int | tuple[int, int]:
    if not isinstance(value, tuple | list):
        return _positive(name, value)
    if len(value) != 2:
        raise ArgumentError(f"limits.{name} has {value!r}; an entry is a size or a pair (D, Dv)")
    return _positive(name, value[0]), _positive(name, value[1])


def _block_size(name: str, value: Any) -> int | str:
    return "token" if value == "token" else _positive(name, value)


def _positive(name: str, value: Any) -> int:
    number = arguments.integer(f"limits.{name}", value)
    if number < 1:
        raise ArgumentError(f"limits.{name} has {number}; it must be at least 1")
    return number
