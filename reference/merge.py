"""Attention over all the keys, from attention over parts of them.

This is the online softmax's update, applied to finished results: each part's `out` is an average
of its own values, and `exp(lse)` is the weight behind that average.
"""

from collections.abc import Sequence

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.core.scores import finite_or_zero


def merge(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Each out is (..., Dv) and each lse (...). The results are in the type of the arithmetic."""
    working = F64 if any(array.dtype == F64 for array in (*outs, *lses)) else F32
    with np.errstate(all="ignore"):
        lse = np.stack([each.astype(working) for each in lses])
        shift = finite_or_zero(lse.max(0))
        weights = np.exp(lse - shift)
        total = weights.sum(0)
        weights /= total
        merged = np.zeros_like(outs[0], working)
        for out, weight, own_lse in zip(outs, weights, lse, strict=True):
            # A part that saw no key may have left anything in its out, even NaN.
            has_keys = (own_lse != -np.inf)[..., None]
            np.add(merged, weight[..., None] * out.astype(working), out=merged, where=has_keys)
        return merged, shift + np.log(total)
