"""How far each element of a correct kernel's result can lie from the exact one.

Rounding moves each logit a little, which moves the softmax's weights, which moves the output.
Then P, the sums and the output are rounded themselves. `docs/bound.md` derives each term.
"""

import math
from typing import NamedTuple

import numpy as np

from attnladder.reference.exact import Block, blocks
from attnladder.reference.formats import F64, FORMATS, Array
from attnladder.reference.memory import require_memory
from attnladder.reference.precision import Precision
from attnladder.reference.problem import Problem
from attnladder.reference.scores import cap, finite_or_zero

EXP_ROUNDOFFS = 8  # a fast exp or tanh is good to 4 units in the last place


class Expected(NamedTuple):
    """The float64 answer, never rounded, and the distance from it that each element may keep."""

    out: Array
    lse: Array
    out_bound: Array
    lse_bound: Array


def expect(problem: Problem, precision: Precision) -> Expected:
    precision = precision.resolve(problem)
    rows = (problem.batch, problem.heads, problem.queries)
    shape = (*rows, problem.v_dim)
    require_memory("the float64 reference", shape, 4 * F64.itemsize)
    expected = Expected(np.empty(shape), np.empty(rows), np.empty(shape), np.empty(rows))
    with np.errstate(all="ignore"):
        for block in blocks(problem):
            out_bound, lse_bound = _block_bounds(problem, precision, block)
            expected.out[block.index] = block.out
            expected.lse[block.index] = block.lse[:, 0]
            expected.out_bound[block.index] = out_bound
            expected.lse_bound[block.index] = lse_bound[:, 0]
    return expected


def _sum_roundoffs(terms: int | Array) -> Array:
    """Rounding errors of either sign add up like a random walk. This is likely, not certain."""
    return np.asarray(np.sqrt(terms) + 4)


def _score_error(problem: Problem, precision: Precision, block: Block) -> Array:
    """(rows, keys): the absolute error of each logit."""
    accumulator, logit = FORMATS[precision.accumulator], FORMATS[precision.logits]
    size_q, size_k, size = np.abs(block.q), np.abs(block.k), np.abs(block.scores)
    magnitude = abs(block.scale) * (size_q @ size_k.T)  # the score, had nothing cancelled
    error: Array = _sum_roundoffs(problem.dim) * accumulator.roundoff * magnitude

    prescaled = (precision.query, size_k.sum(1)), (precision.key, size_q.sum(1, keepdims=True))
    for dtype, other_operand in prescaled:
        if dtype is not None:
            # Each element is rounded. So is the factor, twice if it includes log2(e).
            format = FORMATS[dtype]
            error += format.roundoff * (magnitude + 2 * size) + format.underflow * other_operand
    if logit.roundoff > accumulator.roundoff:
        underflow = logit.underflow * max(1.0, abs(block.scale))
        error += precision.logit_roundings * (logit.roundoff * size + underflow)

    if problem.softcap:
        error /= np.cosh(np.maximum(size - error, 0) / problem.softcap) ** 2  # tanh's slope
        own_error = EXP_ROUNDOFFS * accumulator.roundoff + 3 * logit.roundoff
        error += own_error * cap(size, problem.softcap)
    if problem.bias is not None:
        bias = problem.bias[block.index][:, block.keys.start : block.keys.stop].astype(F64)
        error += 2 * logit.roundoff * np.abs(bias) + logit.roundoff * np.abs(block.logits)
    return error


def _exp_error(precision: Precision, below_max: Array) -> Array:
    """The error of exp(logit - max), expressed as an error of the logit."""
    accumulator, softmax = FORMATS[precision.accumulator], FORMATS[precision.softmax]
    own_error = EXP_ROUNDOFFS * accumulator.roundoff + softmax.roundoff
    return own_error + (softmax.roundoff + 2 * accumulator.roundoff) * np.abs(below_max)


def _weight_range(log_probs: Array, error: Array) -> tuple[Array, Array]:
    """How far each weight can rise, and how small it can get, if its logit is off by `error`."""
    error = np.where(log_probs == -np.inf, 0, error)  # a hidden key stays hidden
    # In logs, since a vanishing weight may carry a huge error, as under a bias of -1e38.
    highest = np.exp(np.minimum(log_probs + error, 100))
    return -highest * np.expm1(-error), np.exp(log_probs - error)


def _block_bounds(problem: Problem, precision: Precision, block: Block) -> tuple[Array, Array]:
    accumulator, softmax = FORMATS[precision.accumulator], FORMATS[precision.softmax]
    probs, output = FORMATS[precision.probs], FORMATS[precision.output]
    shift, log_sum = finite_or_zero(block.row_max), np.log(block.row_sum)
    visible = block.logits != -np.inf
    size_v, size_out = np.abs(np.nan_to_num(block.v, posinf=0, neginf=0)), np.abs(block.out)

    # 1. The weights move, the sink's among them.
    below_max, sink_below_max = block.logits - shift, block.sink - shift
    error = _score_error(problem, precision, block) + _exp_error(precision, below_max)
    rise, least = _weight_range(below_max - log_sum, error)
    sink_error = 3 * FORMATS[precision.logits].roundoff * abs(block.sink)
    sink_rise, sink_least = _weight_range(
        sink_below_max - log_sum, sink_error + _exp_error(precision, sink_below_max)
    )
    total_rise = rise.sum(1, keepdims=True) + sink_rise
    least_sum = np.maximum(least.sum(1, keepdims=True) + sink_least, math.exp(-100))

    # 2. Small weights underflow.
    floor = probs.underflow / (precision.probs_scale or 1.0)
    floor_per_row = floor if precision.normalised_probs else floor / block.row_sum
    lost = np.minimum(block.probs, floor_per_row + softmax.underflow)
    total_lost = lost.sum(1, keepdims=True)

    # 3. P, the two sums and the division are rounded.
    count = visible.sum(1, keepdims=True)
    summing = _sum_roundoffs(count) * accumulator.roundoff
    dividing = 2 * softmax.roundoff + softmax.underflow * block.row_sum
    weighted_v = block.probs @ size_v

    bound = (rise / least_sum + lost) @ size_v + (total_rise / least_sum + total_lost) * size_out
    bound += probs.roundoff * (weighted_v + size_out) + (2 * summing + dividing) * weighted_v
    bound += count * accumulator.underflow * max(1.0, abs(problem.value_scale(*block.index[:2])))
    # However wrong the weights are, the result is still an average of V's rows.
    bound = np.minimum(bound, size_out + 2 * size_v.max(0, initial=0))
    bound += output.roundoff * (size_out + bound) + output.underflow

    # A kernel may add up P after rounding it, so P's errors reach lse too.
    lse_bound = np.maximum(np.log1p(total_rise), -np.log(least_sum)) + probs.roundoff + summing
    lse_bound += -np.log1p(-np.minimum(total_lost, 0.5)) + softmax.roundoff
    lse_bound += 4 * softmax.roundoff * (np.abs(shift) + np.abs(log_sum))
    # The weights above saturate when logit errors are huge, but lse follows its logits.
    saturated = (total_rise > 1) | (least_sum < 0.5)
    if saturated.any():
        lse_bound += saturated * np.max(error, 1, keepdims=True, initial=0, where=rise > 0)
    return bound, np.where(block.row_max == -np.inf, 0, lse_bound)
