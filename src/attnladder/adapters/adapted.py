"""What the adapters share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.formats import FP8, Array, DType
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.trial import Kernel


@dataclass(frozen=True)
class Adapted:
    """A kernel of another signature, called as `attention` is, and what that signature can say."""

    call: Kernel  # takes no past_len, which the signature implies
    signature: str
    features: tuple[str, ...]
    alignment: str
    bshd: bool = False

    def __call__(self, q: Any, k: Any, v: Any, *, past_len: Any = None, **options: Any) -> Any:
        if past_len is not None:
            end = np.subtract(foreign.to_numpy(options.get("kv_len", k.shape[2])), q.shape[2])
            if np.any(foreign.to_numpy(past_len) != (end if self.alignment == "end" else 0)):
                raise RefusalError(f"{self.signature} cannot express past_len={past_len}")
        return self.call(q, k, v, **options)

    def fit(self, contract: Contract) -> Contract:
        """The contract, with the positions of the queries as the signature has them."""
        if beyond := contract.features - set(self.features):
            raise RefusalError(
                f"{self.signature} has no way to ask for {', '.join(sorted(beyond))}; "
                f"its features are {', '.join(self.features)}"
            )
        # Aligned to the end, each batch's queries stand where its own kv_len puts them.
        implied = {"batch_past_len"} if "kv_len" in contract.features else set()
        limits = replace(contract.limits, alignment=self.alignment)
        return replace(contract, features=contract.features | implied, limits=limits)


def given(**arguments: Any) -> dict[str, Any]:
    """Only the arguments in use, so that a kernel need not have its signature's other ones."""
    return {name: value for name, value in arguments.items() if value is not None}


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise RefusalError(f"dropout_p is {dropout_p}, and attnladder has no dropout; pass 0")


def same_dtype(q: Array) -> DType | None:
    """`out_dtype` for libraries that answer in Q's dtype, which the rung `exact` would not."""
    return None if q.dtype in FP8 else q.dtype


def mask_or_bias(attn_mask: Array | None) -> dict[str, Array]:
    """PyTorch and ONNX take either in one argument."""
    if attn_mask is None:
        return {}
    return {"mask" if attn_mask.dtype == np.bool_ else "bias": attn_mask}


def one_mask(mask: Any, bias: Any) -> Any:
    """The reverse: a mask and a bias as one argument."""
    if mask is None or bias is None:
        return bias if mask is None else mask
    added = foreign.to_numpy(bias)
    return foreign.like(bias, np.where(foreign.to_numpy(mask), added, added.dtype.type(-np.inf)))


def open_sides(left: int, right: int) -> tuple[int | None, int | None] | None:
    """A window in which a negative side is open."""
    return (
        None
        if max(left, right) < 0
        else (left if left >= 0 else None, right if right >= 0 else None)
    )


def negative_sides(window: tuple[int | None, int | None]) -> tuple[int, int]:
    left, right = window
    return -1 if left is None else left, -1 if right is None else right
