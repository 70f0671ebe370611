"""Masks with a finite fill, such as -10000.

A key with such a score keeps some weight, and all of it in a row that sees nothing better. So the
fill is taken for -inf only once the inputs prove that this changes no bit of a float64 result.
"""

import math
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F64, Array
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.dialects.fused.fused_scores import Step, kept, score_options, visible
from attnladder.reference.ir.dialects.fused.fused_spec import BIASES, SCALINGS, Kind
from attnladder.reference.problem import Problem

UNDERFLOW = -750.0  # exp of less than this is 0 in float64


def are_negligible(steps: Sequence[Step], problem: Problem) -> bool:
    """Whether no filled key has any weight. `problem` is the one that hides them."""
    # No logit lies further from 0 than the longest Q and K, and the largest biases, can take it.
    reach = problem.softcap or abs(problem.scale) * _longest(problem.q) * _longest(problem.k)
    if problem.q_descale is not None and not problem.softcap:
        reach *= float(np.abs(problem.q_descale).max(initial=0))
    fills = []
    for index, step in enumerate(steps):
        scalings = score_options([s for s in steps[index:] if s.kind in SCALINGS])
        if scalings["q_descale"] is not None and (step.kind in BIASES or step.finite):
            return False
        later = abs(scalings["scale"])
        if step.kind in BIASES:
            reach += later * float(np.abs(numerics.stored(step.array)).max(initial=0))
        if step.finite:
            fills.append(later * float(numerics.stored(step.finite.array).max(initial=-np.inf)))
    return all(fill + 2 * reach < UNDERFLOW for fill in fills) and _every_row_sees_a_key(problem)


def _longest(matrices: Array) -> float:
    squares = [np.einsum("hrd,hrd->hr", x, x, dtype=F64, casting="unsafe") for x in matrices]
    return math.sqrt(np.max(squares, initial=0))


def _every_row_sees_a_key(problem: Problem) -> bool:
    rows, keys = range(problem.queries), range(problem.keys)
    if problem.mask is None:  # a band is convex, so its first and last rows speak for all
        return all(band.keys_for(rows[:1]) and band.keys_for(rows[-1:]) for band in problem.bands)
    return all(
        (numerics.stored(mask) & band.visible(rows, keys)).any(-1).all()
        for mask, band in zip(problem.mask, problem.bands, strict=True)
    )


def spelled_out(
    q: Array, k: Array, v: Array, steps: Sequence[Step], *, may_shift: bool
) -> dict[str, Any]:
    """A `Problem`'s arguments that give each filled key its weight.

    A penalty is a bias. A fill replaces the score, so it goes to a second copy of the keys, whose
    K is zero. Each row sees one copy of each key.

    In a row of nothing but fills, those may be as large as -2e38, which no bound can see past. If
    the op returns no statistic, it `may_shift` them to 0, and the softmax stays the same.
    """
    queries, keys = q.shape[2], k.shape[2]

    def as_bias(step: Step) -> Step:
        if step.finite is None or step.finite.kind is Kind.FILL:
            return step
        penalty = step.finite.array
        bias = numerics.elementwise(np.where, kept(step, queries, keys), penalty * 0, penalty)
        return Step(Kind.ADD, bias)

    def bias_after(steps: Sequence[Step]) -> Array:
        bias = score_options([Step(Kind.ADD, np.zeros((1, 1, 1, keys))), *steps])["bias"]
        mask = visible(steps, queries, keys)
        return numerics.elementwise(
            np.where, np.asarray(True) if mask is None else mask, bias, np.asarray(-np.inf)
        )

    steps = list(map(as_bias, steps))
    options = score_options(steps) | {"q": q, "k": k, "v": v, "bias": bias_after(steps)}
    filled = None
    for index, step in enumerate(steps):
        if step.finite:
            hidden = Step(Kind.HIDE, kept(step, queries, keys))
            bias = bias_after([Step(Kind.ADD, step.finite.array), hidden, *steps[index + 1 :]])
            filled = bias if filled is None else numerics.elementwise(np.maximum, filled, bias)
    if filled is not None:
        # A module that goes on computing with its fills rounds them, and the bound must see that.
        later = dropwhile(lambda step: not step.finite, steps)
        if may_shift and not any(step.kind in BIASES + SCALINGS for step in later):
            is_padding = numerics.stored(options["bias"]).max(-1, keepdims=True) == -np.inf
            largest = finite_or_zero(numerics.stored(filled).max(-1, keepdims=True))
            filled = numerics.elementwise(np.subtract, filled, np.where(is_padding, largest, 0))
        options["k"] = np.concatenate([k, np.zeros_like(k)], axis=2)
        options["v"] = np.concatenate([v, v], axis=2)
        halves = np.broadcast_arrays(
            numerics.stored(options["bias"]), numerics.stored(filled), np.empty(keys)
        )
        options["bias"] = np.concatenate(halves[:2], axis=3)
    return options
