"""What a kernel claims: its dtypes, features, precision and limits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from attnladder.reference.core import arguments
from attnladder.reference.core.formats import DType, float_dtype
from attnladder.reference.core.precision import Precision, as_precision

# The keywords that each feature adds to a call. Some features show only in shapes.
FEATURES: dict[str, tuple[str, ...]] = {
    "causal": ("causal",),
    "window": ("window",),
    "batch_past_len": (),
    "gqa": (),
    "v_heads": (),
    "v_dim": (),
    "paged": ("page_table",),
    "kv_len": ("kv_len",),
    "mask": ("mask",),
    "bias": ("bias",),
    "softcap": ("softcap",),
    "sinks": ("sinks",),
    "scale": ("scale",),
    "descale": ("q_descale", "k_descale", "v_descale"),
    "lse": ("return_lse",),
}
_CHOICES = {"alignment": ("any", "start", "end"), "strides": ("any", "rows", "contiguous")}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The calls that a kernel takes. Every probe is fitted to them."""

    head_sizes: tuple[int, ...] | None = None
    """The values of D and Dv. Default: any."""
    page_sizes: tuple[int, ...] | None = None
    """The keys in a page. Default: any."""
    page_multiple: int = 1
    """The keys in a page are a multiple of this: 256 in FlashAttention-2."""
    query_multiple: int = 1
    """M is a multiple of this."""
    key_multiple: int = 1
    """N is a multiple of this. `kv_len` need not be."""
    max_queries: int | None = None
    """The largest M: 1 for a kernel that only decodes."""
    max_keys: int | None = None
    """The largest N."""
    square: bool = False
    """M equals N."""
    alignment: str = "any"
    """`past_len` is anything, always 0 ("start"), or always `kv_len - M` ("end")."""
    strides: str = "any"
    """Q, K and V have any strides, a last axis that is contiguous ("rows"), or are "contiguous"."""
    empty_rows: bool = True
    """A query may see no key. If False, such rows are not judged."""
    always: tuple[str, ...] = ()
    """Features that every call uses, as "causal" is for a kernel that cannot turn it off."""

    def __post_init__(self) -> None:
        for name in "head_sizes", "page_sizes":
            if (given := getattr(self, name)) is not None:
                sizes = tuple(given) if isinstance(given, Iterable) else (given,)
                if not sizes:
                    raise ValueError(f"limits.{name} is empty; None allows any size")
                object.__setattr__(self, name, tuple(_positive(name, size) for size in sizes))
        for name in "max_queries", "max_keys":
            if getattr(self, name) is not None:
                _positive(name, getattr(self, name))
        for name in "page_multiple", "query_multiple", "key_multiple":
            _positive(name, getattr(self, name))
        for name in "square", "empty_rows":
            arguments.flag(f"limits.{name}", getattr(self, name))
        for name, choices in _CHOICES.items():
            if (choice := getattr(self, name)) not in choices:
                raise ValueError(f"limits.{name} is {choice!r}; choose from {', '.join(choices)}")
        object.__setattr__(self, "always", feature_names(self.always))
        if any(size % self.page_multiple for size in self.page_sizes or ()):
            raise ValueError(
                f"limits.page_sizes is {self.page_sizes}, but limits.page_multiple says that "
                f"each is a multiple of {self.page_multiple}"
            )

    def page_size_near(self, wanted: int) -> int:
        """The size of page that the kernel takes and that is closest to `wanted`."""
        if self.page_sizes:
            return nearest(wanted, self.page_sizes)
        return -(-wanted // self.page_multiple) * self.page_multiple


@dataclass(frozen=True)
class Contract:
    dtype: DType
    kv_dtype: DType
    features: frozenset[str]
    precision: Precision
    limits: Limits


def declare(
    dtype: Any, kv_dtype: Any = None, features: Any = (), precision: Any = None, limits: Any = None
) -> Contract:
    """A contract from the arguments of `check`."""
    dtype = float_dtype(dtype)
    kv_dtype = dtype if kv_dtype is None else float_dtype(kv_dtype, "kv_dtype")
    if limits is None or isinstance(limits, Mapping):
        limits = Limits(**(limits or {}))
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits or its fields in a dict, not {limits!r}")
    declared = {*feature_names(features), *limits.always}
    if "paged" in declared:
        declared.add("kv_len")
    precision = as_precision(precision, dtype, kv_dtype)
    return Contract(dtype, kv_dtype, frozenset(declared), precision, limits)


def feature_names(features: Any) -> tuple[str, ...]:
    names = (features,) if isinstance(features, str) else tuple(features)
    for name in names:
        if name not in FEATURES:
            raise ValueError(f"there is no feature {name!r}; choose from {', '.join(FEATURES)}")
    return names


def nearest(wanted: int, allowed: tuple[int, ...] | None) -> int:
    return min(allowed or (wanted,), key=lambda size: abs(math.log(size / wanted)))


def _positive(name: str, value: Any) -> int:
    number = arguments.integer(f"limits.{name}", value)
    if number < 1:
        raise ValueError(f"limits.{name} has {number}; it must be at least 1")
    return number
