"""What the adapters share."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from attnladder import foreign
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentTypeError, RefusalError
from attnladder.reference.core.options import OPTION_FEATURES

if TYPE_CHECKING:  # a stand-in for another library's function has no need to load the oracle
    from attnladder.reference.oracle.contract import Contract, Limits

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Adapted:
    """A kernel of another library's signature, which can be called as `attention` is."""

    call: Kernel
    """Translates the call. Its keywords are the options that the signature can express."""
    signature: str
    """The signature's name, for messages."""
    shapes: tuple[str, ...]
    """Its features that show in shapes and not in keywords, such as "gqa"."""
    alignment: str
    """Whether its queries stand at the "start" of the keys or at the "end". It has no past_len."""
    bshd: bool = False
    """The kernel's own layout has the length before the heads."""
    limits: Mapping[str, Any] = field(default_factory=dict)
    """The library's own `Limits`, which hold wherever the caller of `check` states none."""
    takes: tuple[str, ...] = ()
    """The keywords that `call` collects with `**`."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        named = inspect.signature(self.call).parameters.keys() - {"q", "k", "v", "options"}
        return frozenset({*named, *self.takes})

    @property
    def features(self) -> tuple[str, ...]:
        """All that `check` can ask of it."""
        by_keyword = OPTION_FEATURES | {"lse": ("return_lse",)}
        expressed = (name for name, needs in by_keyword.items() if self.keywords.issuperset(needs))
        return *expressed, *self.shapes

    def __call__(self, q: Any, k: Any, v: Any, *, past_len: Any = None, **options: Any) -> Any:
        if beyond := options.keys() - self.keywords:
            raise ArgumentTypeError(f"{self.signature} takes no {' or '.join(sorted(beyond))}")
        if past_len is not None:
            end = _lengths(options, "k", k) - _lengths(options, "q", q)
            if np.any(foreign.to_numpy(past_len) != (end if self.alignment == "end" else 0)):
                raise RefusalError(f"{self.signature} cannot express past_len={past_len}")
        return self.call(q, k, v, **options)

    def fit(self, contract: "Contract") -> "Contract":
        """The contract, with the library's limits and its way of placing the queries."""
        always = self.limits.get("always", ())
        contract = replace(contract, features=contract.features.union(always))
        if "paged" in always:
            contract = replace(contract, features=contract.features | {"kv_len"})
        if beyond := contract.features - set(self.features):
            raise RefusalError(
                f"{self.signature} has no way to ask for {', '.join(sorted(beyond))}; "
                f"its features are {', '.join(self.features)}"
            )
        # Aligned to the end, each batch's queries stand where its own kv_len puts them.
        implied = {"batch_past_len"} if "kv_len" in contract.features else set()
        limits = self._with_defaults(contract.limits)
        return replace(contract, features=contract.features | implied, limits=limits)

    def _with_defaults(self, stated: "Limits") -> "Limits":
        unlimited = type(stated)()
        defaults = {
            name: value
            for name, value in self.limits.items()
            if getattr(stated, name) == getattr(unlimited, name)
        }
        if stated.page_sizes:  # the caller has said which pages the kernel takes
            defaults.pop("page_multiple", None)
        defaults["always"] = tuple(dict.fromkeys([*self.limits.get("always", ()), *stated.always]))
        return replace(stated, alignment=self.alignment, **defaults)


def _lengths(options: dict[str, Any], operand: str, array: Any) -> Any:
    """Each sequence's count of queries or of keys."""
    if (starts := options.get(f"cu_seqlens_{operand}")) is not None:
        return np.diff(foreign.to_numpy(starts))
    stated = options.get("kv_len") if operand == "k" else None
    return np.asarray(array.shape[2] if stated is None else foreign.to_numpy(stated))


def host_arrays(**values: Any) -> dict[str, Any]:
    """Each argument as a plain NumPy array, or None where it was not given."""
    return {
        name: None if value is None else arguments.as_array(name, value)
        for name, value in foreign.operands(**values).items()
    }


def trainable_arrays(**values: Any) -> dict[str, Any]:
    """The same, except that an array of PyTorch or JAX stays one, for its library to follow."""
    return {
        name: value if foreign.namespace(value) is not np else host_arrays(**{name: value})[name]
        for name, value in values.items()
    }


def in_library_of(template: Any, result: Any) -> Any:
    """Undo `trainable_arrays`."""
    return foreign.like(template, result) if isinstance(result, np.ndarray) else result


def given(**arguments: Any) -> dict[str, Any]:
    """Only the arguments in use, so that a kernel need not have its signature's other ones."""
    return {name: value for name, value in arguments.items() if value is not None}


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise RefusalError(f"dropout_p is {dropout_p}, and attnladder has no dropout; pass 0")


def same_dtype(q: Any, rung: str) -> Any:
    """`out_dtype` for libraries that answer in Q's dtype, which the rung `exact` would not."""
    return q.dtype if rung == "exact" and q.dtype.itemsize > 1 else None


def mask_or_bias(attn_mask: Any) -> dict[str, Any]:
    """PyTorch and ONNX take either in one argument."""
    if attn_mask is None:
        return {}
    return {"mask" if attn_mask.dtype == foreign.namespace(attn_mask).bool else "bias": attn_mask}


def one_mask(mask: Any, bias: Any) -> Any:
    """The reverse: a mask and a bias as one argument."""
    if mask is None or bias is None:
        return bias if mask is None else mask
    added = foreign.to_numpy(bias)
    return foreign.like(bias, np.where(foreign.to_numpy(mask), added, added.dtype.type(-np.inf)))


def open_sides(name: str, window: Any) -> arguments.Window | None:
    """Another library's window, in which a side that is negative or None is open, as ours."""
    if window is None:
        return None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentTypeError(f"{name} must be a pair (left, right), not {window!r}")
    left, right = (
        None if side is None or arguments.integer(f"a side of {name}", side) < 0 else side
        for side in window
    )
    return None if left is None and right is None else (left, right)


def negative_sides(window: tuple[int | None, int | None]) -> tuple[int, int]:
    """The reverse: our window, with -1 for an open side."""
    left, right = window
    return -1 if left is None else left, -1 if right is None else right
