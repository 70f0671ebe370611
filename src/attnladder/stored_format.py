"""`StoredFormat`: how a `KVCache` turns new rows of K or of V into what its pages hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import (
    CACHE_FORMATS,
    F32,
    Array,
    DType,
    cache_dtype,
    short_name,
)
from attnladder.reference.core.quantization import BLOCK_FORMATS, NARROW, quantize


@dataclass(frozen=True)
class StoredFormat:
    name: str  # "k" or "v"
    heads: int
    dim: int
    dtype: DType
    descale: Array | None  # (1, 1 or heads), fixed for the cache's life
    blocks: int = 0  # the scales that each row has of its own
    block_format: str | None = None

    @classmethod
    def checked(
        cls, name: str, dtype: Any, per: str | None, descale: Any, heads: int, dim: int
    ) -> "StoredFormat":
        if per not in (None, "token"):
            raise ArgumentError(f"per is {per!r}; a cache takes 'token', or else a fixed descale")
        fixed = None if descale is None else _fixed_descale(f"{name}_descale", descale, heads)
        if isinstance(dtype, str) and dtype in BLOCK_FORMATS:
            element, block = BLOCK_FORMATS[dtype]
            if dim % block:
                raise ArgumentError(
                    f"{name}'s head size is {dim}, which {dtype}'s blocks of {block} do not divide"
                )
            if per or (fixed is not None and (dtype != "nvfp4" or fixed.size > 1)):
                raise ArgumentError(
                    f"{dtype} finds its own scales; only nvfp4 takes one descale more"
                )
            return cls(name, heads, dim, element, fixed, dim // block, dtype)

        dtype = cache_dtype(dtype)
        if dtype not in NARROW and (per or fixed is not None):
            what = "per" if per else f"{name}_descale"
            raise ArgumentError(
                f"{what} is for an FP8 cache, or int8 or e2m1, and this is {short_name(dtype)}"
            )
        if per and fixed is not None:
            raise ArgumentError(f"per='token' finds its own scales, so it takes no {name}_descale")
        per_token = bool(per) or (dtype in CACHE_FORMATS and fixed is None)
        return cls(name, heads, dim, dtype, fixed, int(per_token))

    def store(self, value: Any, batch: int, layout: str) -> dict[str, Array]:
        """New rows as (batch, heads, tokens, columns), by the name of the pool for each."""
        name, array = self.name, arguments.operand(self.name, value, layout)
        if array.shape != (batch, self.heads, array.shape[2], self.dim):
            batches = "" if layout == "thd" else f"a batch of {batch}, one for each request, and "
            raise ArgumentError(
                f"{name} must have {batches}{self.heads} heads of size {self.dim}; in layout "
                f"{layout!r} its shape is {np.shape(value)}"
            )
        if self.block_format:
            # NVFP4's scale for the whole tensor cannot wait for tokens that are yet to come.
            whole = 1.0 if self.descale is None else self.descale.item()
            is_nvfp4 = self.block_format == "nvfp4"
            stored, scales = quantize(array, self.block_format, descale=whole if is_nvfp4 else None)
        elif self.blocks:
            stored, scales = quantize(array, self.dtype, per="token")
        elif self.dtype in NARROW:
            descale = 1 if self.descale is None else self.descale
            return {name: quantize(array, self.dtype, descale=descale)[0]}
        else:
            return {name: self._rounded(array)}
        return {name: stored, f"{name}_scales": scales}

    def _rounded(self, array: Array) -> Array:
        with np.errstate(over="ignore"):
            stored = array.astype(self.dtype, copy=False)
        if stored is not array and (np.isinf(stored) & np.isfinite(array)).any():
            raise ArgumentError(f"{self.name} holds a value too large for {short_name(self.dtype)}")
        return stored


def _fixed_descale(name: str, descale: Any, heads: int) -> Array:
    row = np.array(arguments.real_array(name, foreign.to_numpy(descale)), F32, ndmin=2)
    if row.shape not in ((1, 1), (1, heads)) or not (np.isfinite(row) & (row > 0)).all():
        raise ArgumentError(f"{name} must be one positive number, or {heads}: one for each head")
    return row
