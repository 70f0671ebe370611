"""Folding what a module does to the scores, step by step, into the options of one `Problem`."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attnladder.reference.core.formats import F64, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.dialects.fused.fused_spec import BIASES, EDGES, MASKS, SCALINGS, Kind

_KEEPS = {
    Kind.KEEP: lambda mask: mask.astype(bool, copy=False),
    Kind.HIDE: lambda mask: mask == 0,
    Kind.KEEP_IF_ODD: lambda mask: mask & 1 == 1,
}


class Step(NamedTuple):
    """`array` broadcasts to (B, H, M, N). An edge's is its offset, (B, H, 1, 1)."""

    kind: Kind
    array: Array
    finite: "Step | None" = None  # a mask's fill or penalty


def score_options(steps: Sequence[Step]) -> dict[str, Any]:
    """Scalings, tanh and biases as `softcap * tanh(scale * s / softcap) + bias`.

    A scale for each head is what a kernel knows as Q's descale.
    """
    scale, softcap = 1.0, 0.0
    q_descale: Array | None = None
    bias: Array | None = None
    for kind, array, _ in steps:
        if kind is Kind.TANH:
            softcap = 1.0
        elif kind in SCALINGS:
            factor = np.asarray(
                array.astype(F64) if kind is Kind.MULTIPLY else 1 / array.astype(F64)
            )
            if factor.size == 1:
                scale, softcap = scale * factor.item(), softcap * factor.item()
            else:
                by_head = factor[..., 0, 0]
                q_descale = by_head if q_descale is None else q_descale * by_head
            if bias is not None:
                bias = numerics.elementwise(partial(np.multiply, dtype=F64), factor, bias)
        elif kind in BIASES:
            term = array if kind is Kind.ADD else numerics.elementwise(np.negative, array)
            if bias is not None:
                term = numerics.elementwise(partial(np.add, dtype=F64), bias, term)
            bias = term
    return {"scale": scale, "softcap": softcap, "bias": bias, "q_descale": q_descale}


def mask_options(steps: Sequence[Step], queries: int, keys: int) -> dict[str, Any]:
    """A batch has one band. Where its heads differ, it gets the widest, and a mask for the rest."""

    def tightest(kind: Kind, of_two: np.ufunc) -> Array | None:
        offsets = [step.array for step in steps if step.kind is kind and step.array.size]
        return reduce(of_two, offsets) if offsets else None

    options: dict[str, Any] = {}
    rest = [step for step in steps if step.kind in _KEEPS]

    def widen(kind: Kind, offsets: Array | None, widest: Array) -> None:
        if offsets is not None and (offsets != widest[:, None, None, None]).any():
            rest.append(Step(kind, offsets))

    if (kv_len := tightest(Kind.KV_LEN, np.minimum)) is not None:
        options["kv_len"] = kv_len.max((1, 2, 3)).clip(0, keys)
        widen(Kind.KV_LEN, kv_len.clip(0, keys), options["kv_len"])
    lowest, highest = tightest(Kind.WINDOW, np.maximum), tightest(Kind.CAUSAL, np.minimum)
    if highest is not None:
        options |= {"causal": True, "past_len": highest.max((1, 2, 3))}
        widen(Kind.CAUSAL, highest, options["past_len"])
    if lowest is not None:
        first = lowest.min((1, 2, 3))
        past_len = options.setdefault("past_len", first)
        left = int((past_len - first).max(initial=0))  # a window has one width for all batches
        options["window"] = (left, None)
        widen(Kind.WINDOW, lowest, past_len - left)
    return options | {"mask": visible(rest, queries, keys)}


def visible(steps: Sequence[Step], queries: int, keys: int) -> Array | None:
    """The masks among `steps` as one dense mask."""
    masks = [kept(step, queries, keys) for step in steps if step.kind in MASKS]
    return reduce(partial(numerics.elementwise, np.logical_and), masks) if masks else None


def kept(step: Step, queries: int, keys: int) -> Array:
    kind, array, _ = step
    if kind not in EDGES:
        return numerics.elementwise(_KEEPS[kind], array)
    if kind is Kind.KV_LEN:
        return numerics.elementwise(np.less, np.arange(keys), array)
    # Each row is the one above it, shifted by a key. So one line of diagonals holds them all.
    compare = np.less_equal if kind is Kind.CAUSAL else np.greater_equal
    diagonals = numerics.elementwise(compare, np.arange(-queries, keys), array[..., 0])
    return sliding_window_view(diagonals, keys, axis=-1)[..., :0:-1, :]
