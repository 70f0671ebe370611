"""How far each element of a correct kernel's result can lie from the exact one.

Rounding moves each logit a little, which moves the softmax's weights, which moves the output.
Then P, the sums and the output are rounded themselves. `docs/bound.md` derives each term.
"""

from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import F64, FORMATS, Array, DType
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.scores import cap, finite_or_zero
from attnladder.reference.exact import Block, blocks
from attnladder.reference.problem import Problem

EXP_ROUNDOFFS = 8  # a fast exp is good to 4 units in the last place
TANH_ROUNDOFFS = 4  # a tanh built from exp is good to this beside 1, however small its result
LARGEST_EXPONENT = 100.0  # weights are capped at exp of this, so that their products stay finite


class Expected(NamedTuple):
    """The float64 answer, never rounded, and the distance from it that each element may keep."""

    out: Array
    lse: Array
    out_bound: Array
    lse_bound: Array

    def stored_lse_bound(self, dtype: DType) -> Array:
        """The bound of an lse that is returned in `dtype`, which may be narrower than its sums."""
        format = FORMATS[dtype]
        rounding = format.roundoff * np.abs(finite_or_zero(self.lse)) + format.underflow
        return np.asarray(self.lse_bound + rounding)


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
    if precision.product_bits is not None:
        # Cutting is not rounding: the errors may all have one sign. The partial sums are cut too,
        # twice for every 16 terms, and none exceeds the sum of the terms of one sign.
        cuts = problem.dim + problem.dim // 8
        error += cuts * 2.0**-precision.product_bits * (magnitude + size) / 2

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
        error += TANH_ROUNDOFFS * accumulator.roundoff * problem.softcap
        error += 3 * logit.roundoff * cap(size, problem.softcap)
    if problem.bias is not None:
        bias = problem.bias[block.index][:, block.keys.start : block.keys.stop].astype(F64)
        error += 2 * logit.roundoff * np.abs(bias) + logit.roundoff * np.abs(block.logits)
    return error


def _logit_error(problem: Problem, precision: Precision, block: Block, below_max: Array) -> Array:
    """(rows, keys + 1): all that goes wrong up to exp, as an error of the logit."""
    accumulator, softmax = FORMATS[precision.accumulator], FORMATS[precision.softmax]
    error: Array = (softmax.roundoff + 2 * accumulator.roundoff) * np.abs(below_max)
    error += EXP_ROUNDOFFS * accumulator.roundoff + softmax.roundoff
    error[:, :-1] += _score_error(problem, precision, block)
    error[:, -1] += 3 * FORMATS[precision.logits].roundoff * abs(block.sink)
    error[below_max == -np.inf] = 0  # a hidden key stays hidden
    return error


def _block_bounds(problem: Problem, precision: Precision, block: Block) -> tuple[Array, Array]:
    accumulator, softmax = FORMATS[precision.accumulator], FORMATS[precision.softmax]
    probs, output = FORMATS[precision.probs], FORMATS[precision.output]
    shift, log_sum = finite_or_zero(block.row_max), np.log(block.row_sum)
    size_v, size_out = np.where(np.isfinite(block.v), np.abs(block.v), 0), np.abs(block.out)

    # 1. Each weight rises by at most p * (exp(error) - 1), and falls by less. That is taken in
    # logs, since a vanishing weight may carry a huge error, as under a bias of -1e38.
    # The last column is the sink: a key without a value.
    below_max = np.hstack([block.logits, np.full_like(shift, block.sink)]) - shift
    error = _logit_error(problem, precision, block, below_max)
    log_highest = below_max - log_sum + error
    rise = -np.exp(np.minimum(log_highest, LARGEST_EXPONENT)) * np.expm1(-error)
    total_rise = rise.sum(1, keepdims=True)

    # 2. Small weights underflow, but never the largest.
    floor = probs.underflow / (precision.probs_scale or 1.0)
    floor_per_row = floor if precision.normalised_probs else floor / block.row_sum
    lost = np.minimum(block.probs, floor_per_row + softmax.underflow)
    total_lost = lost.sum(1, keepdims=True)
    kept = np.maximum(1 - total_lost, 1 / block.row_sum)

    # A weight that moves pulls the output along v - out, and the denominator may have shrunk.
    bound = (rise[:, :-1] + lost) @ size_v + (total_rise + total_lost) * size_out
    bound *= (1 + total_rise) / kept

    # 3. P, the two sums and the division are rounded.
    count = (block.logits != -np.inf).sum(1, keepdims=True)
    summing = _sum_roundoffs(count) * accumulator.roundoff
    dividing = 2 * softmax.roundoff + softmax.underflow * block.row_sum
    weighted_v = block.probs @ size_v
    bound += probs.roundoff * (weighted_v + size_out) + (2 * summing + dividing) * weighted_v
    bound += count * accumulator.underflow * max(1.0, abs(problem.value_scale(*block.index[:2])))
    # However wrong the weights are, the result is still an average of V's rows.
    bound = np.minimum(bound, size_out + 2 * size_v.max(0, initial=0))
    bound += output.roundoff * (size_out + bound) + output.underflow

    beyond_cap = np.maximum(log_highest.max(1, keepdims=True) - LARGEST_EXPONENT, 0)
    lse_bound = np.log1p(total_rise) + beyond_cap + summing + softmax.roundoff
    lse_bound += probs.roundoff - np.log(kept)  # a kernel may add up P after rounding it
    lse_bound += 4 * softmax.roundoff * (np.abs(shift) + np.abs(log_sum))
    return bound, np.where(block.row_max == -np.inf, 0, lse_bound)
