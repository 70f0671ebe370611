"""`merge`: joining results that were computed over different keys."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.reference import merge as reference
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import F32, F64, store_as


def merge(parts: Iterable[tuple[Any, Any]], *, layout: str = "bhsd") -> tuple[Any, Any]:
    """Combine the attention of the same queries over disjoint sets of keys.

    Args:
        parts: `(out, lse)` pairs, as `attention(..., return_lse=True)` gives them. Give `sinks` to
            one part only. Parts made with `out_dtype="f32"` are not rounded twice.
        layout: That of each `out`.

    Returns:
        `(out, lse)` over all the keys, in the first part's dtype and library: a part itself.
    """
    parts = list(parts)
    if not parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        raise ArgumentTypeError("merge takes a list of (out, lse) pairs, with at least one")
    outs, lses = [], []
    for index, part in enumerate(parts):
        out, lse = foreign.operands(out=part[0], lse=part[1]).values()
        outs.append(arguments.operand(f"part {index}'s out", out, layout))
        lses.append(arguments.float_array(f"part {index}'s lse", lse))
        if layout == "thd":
            lses[-1] = lses[-1][None]
        if outs[-1].shape != outs[0].shape:
            raise ArgumentError(f"part {index}'s out has another shape than part 0's")
        if lses[-1].shape != outs[0].shape[:3]:
            raise ArgumentError(
                f"part {index}'s lse has shape {lses[-1].shape}; with layout {layout!r} it must "
                f"be (batch, heads, queries) = {outs[0].shape[:3]}"
            )
        if (lses[-1] == np.inf).any():
            raise ArgumentError(
                f"part {index}'s lse holds +inf, which FlashAttention-2 gives a row that saw no "
                "key; replace it with -inf"
            )
    out, lse = reference.merge(outs, lses)
    out = store_as(out, outs[0].dtype)
    lse = lse.astype(F64 if out.dtype == F64 else F32, copy=False)
    template = parts[0][0]
    out, lse = arguments.in_layout(out, layout), lse[0] if layout == "thd" else lse
    return foreign.like(template, out), foreign.like(template, lse)
