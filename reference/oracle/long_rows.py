"""A test of each row of the output as a whole, for rows so long that the bound says little.

The bound lets every weight round in the direction that hurts most. That error stays the same size
as a row grows, while the output of n random keys shrinks like 1 / sqrt(n). In FP8 it is soon larger
than the output itself.

But P's rounding error depends only on the logit, so it cannot follow the signs of V. This file asks
how far such errors can push a row in one given direction. We take the direction in which the row is
actually wrong. That catches an output that is scaled, shifted, or made from the wrong keys.
"""

import numpy as np

from attnladder.reference.core.formats import FORMATS, Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.exact import Block, blocks
from attnladder.reference.oracle.bound import Terms, error_terms, finite_values
from attnladder.reference.problem import Problem

DEVIATIONS = 5  # times the largest single error; a standard deviation is about 0.4 of that
MARGIN = 1.25  # for rows that have both groups of like keys and independent ones


def reach(problem: Problem, precision: Precision, directions: Array, wanted: Array) -> Array:
    """How far rounding can move each row of the output along each of its directions.

    `directions` is (count, B, H, M, Dv), and holds vectors of length 1 or 0. The result is
    (count, B, H, M). It may be infinite for the rows that the (B, H, M) mask `wanted` leaves out.
    """
    precision = precision.resolve(problem)
    limits = np.full(directions.shape[:4], np.inf)
    for block in blocks(problem):
        if wanted[block.index].any() and block.keys:
            terms = error_terms(problem, precision, block)
            by_logit = np.argsort(block.logits, axis=1, kind="stable")  # ties stay in key order
            for limit, direction in zip(limits, directions, strict=True):
                limit[block.index] = _along(
                    direction[block.index], precision, block, terms, by_logit
                )
    return limits


def _along(
    direction: Array, precision: Precision, block: Block, terms: Terms, by_logit: Array
) -> Array:
    probs, output = FORMATS[precision.probs], FORMATS[precision.output]
    value_along = direction @ finite_values(block).T  # (rows, keys)
    out_along = (direction * block.out).sum(1, keepdims=True)

    # P is rounded. If the row's sum sees that, a key pulls along v - out, and otherwise along v.
    # The direction was chosen after seeing the error, so sqrt(Dv) / 2 more is allowed.
    rounding = probs.roundoff * block.probs + terms.lost
    deviations = DEVIATIONS + np.sqrt(direction.shape[1]) / 2
    likely = [
        _likely_sum(np.take_along_axis(rounding * pull, by_logit, axis=1), deviations)
        for pull in (value_along, value_along - out_along)
    ]
    limit = MARGIN * np.maximum(*likely)

    # The logits' errors come from Q and K, which V may resemble, so they keep their worst case.
    total_rise = terms.rise.sum(1)
    limit += (terms.rise[:, :-1] * np.abs(value_along)).sum(1)
    limit += total_rise * np.abs(out_along[:, 0])
    limit *= (1 + total_rise) / terms.kept[:, 0]

    # A kernel that splits the keys may store each part in the output's format.
    parts = np.linalg.norm(direction * terms.weighted_v, axis=1)
    limit += 3 * min(output.roundoff, probs.roundoff) * parts
    last_steps = terms.arithmetic + output.roundoff * np.abs(block.out) + output.underflow
    return np.asarray(limit * (1 + output.roundoff) + (np.abs(direction) * last_steps).sum(1))


def _likely_sum(steps: Array, deviations: float) -> Array:
    """How large the sum of each row's steps is likely to get, each times a factor in [-1, 1].

    The steps are in the order of their logits, and neighbours may share their factor, as repeated
    tokens do. So try them singly, in pairs, in fours and so on, and keep the largest answer.
    """
    largest = np.zeros(len(steps))
    while True:
        worst_case, random_walk = np.abs(steps).sum(1), np.linalg.norm(steps, axis=1)
        largest = np.maximum(largest, np.minimum(worst_case, deviations * random_walk))
        if steps.shape[1] == 1:
            return np.asarray(largest)
        if steps.shape[1] % 2:
            steps = np.pad(steps, ((0, 0), (1, 0)))
        steps = steps[:, ::2] + steps[:, 1::2]
