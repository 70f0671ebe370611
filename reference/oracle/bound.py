"""How far each element of a correct kernel's result can lie from the exact one.

Rounding moves each logit a little, which moves the softmax's weights, which moves the output.
Then P, the sums and the output are rounded themselves. `docs/bound.md` derives each term.

With P in 16 bits, nearly all of it is `roundoff * (P @ |V| + 2 * |out|)`. Start at `error_terms`
and `_out_bound`. The last four functions only refine the term for the sums.
"""

from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import F32, F64, FORMATS, FP8, Array, DType, saturate
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.scores import alibi_bias, cap, finite_or_zero
from attnladder.reference.exact import Block, blocks
from attnladder.reference.problem import Problem

EXP_ROUNDOFFS = 8  # a fast exp is good to 4 units in the last place
TANH_ROUNDOFFS = 4  # tanh's absolute error: one built from exp has it however small the result
NEARLY_EQUAL = 2.0**-12  # as a share of their size
LEAST_CROWD = 64  # terms
LARGEST_EXPONENT = 100.0  # weights are capped at exp of this, so that their products stay finite


class Answer(NamedTuple):
    """One result in float64, and the distance from it that each element may keep."""

    exact: Array
    bound: Array


class Expected(NamedTuple):
    """The float64 answer, never rounded, and the distance from it that each element may keep.

    Where the output is FP8, `out` is saturated at that format's largest value.
    """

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
    rows = problem.q.shape[:3]
    shape = (*rows, problem.v_dim)
    require_memory("the float64 reference", shape, 4 * F64.itemsize)
    # These values stay in the rows that belong to no sequence.
    expected = Expected(np.zeros(shape), np.full(rows, -np.inf), np.zeros(shape), np.zeros(rows))
    with np.errstate(all="ignore"):
        for block in blocks(problem):
            terms = error_terms(problem, precision, block)
            expected.out[block.index] = saturate(block.out, precision.output)
            expected.lse[block.index] = block.lse[:, 0]
            expected.out_bound[block.index] = _out_bound(precision, block, terms)
            expected.lse_bound[block.index] = terms.lse[:, 0]
    return expected


def _score_error(problem: Problem, precision: Precision, block: Block) -> Array:
    """(rows, keys): the absolute error of each logit."""
    accumulator, logit = FORMATS[precision.accumulator], FORMATS[precision.logits]
    size_q, size_k, size = np.abs(block.q), np.abs(block.k), np.abs(block.scores)
    magnitude = abs(block.scale) * (size_q @ size_k.T)  # the score, had nothing cancelled
    error: Array = sum_roundoffs(problem.dim) * accumulator.roundoff * magnitude
    if problem.k_scales is not None:  # each element of K is rounded once it is scaled
        error += accumulator.roundoff * magnitude
    if precision.product_bits is not None:
        # Some tensor cores truncate each term, so the errors may all have one sign. They truncate
        # the partial sums too, twice for every 16 terms. None exceeds the terms of one sign.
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
        rows, keys = (slice(each.start, each.stop) for each in (block.rows, block.keys))
        bias = problem.bias[block.batch, block.head, rows, keys].astype(F64)
        error += 2 * logit.roundoff * np.abs(bias) + logit.roundoff * np.abs(block.logits)
    if problem.alibi is not None:  # the slope, the distance and their product are rounded
        penalty = alibi_bias(problem, block.batch, block.head, block.rows, block.keys)
        error += 3 * logit.roundoff * np.abs(penalty) + logit.roundoff * np.abs(block.logits)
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


class Terms(NamedTuple):
    """The errors of one block, before they are added up. `long_rows.py` adds them another way."""

    rise: Array  # (rows, keys + 1): how far its logit's error can raise a weight; last, the sink's
    lost: Array  # (rows, keys): how much of each weight can underflow
    kept: Array  # (rows, 1): the share of the row's sum that survives underflow
    weighted_v: Array  # (rows, Dv): the output, had nothing cancelled
    arithmetic: Array  # (rows, Dv): what the two sums and the division add to the output
    lse: Array  # (rows, 1): the whole bound of lse
    has_winner: Array  # (rows, 1): one key gets all the weight, though its logit is far off


def error_terms(problem: Problem, precision: Precision, block: Block) -> Terms:
    accumulator, softmax = FORMATS[precision.accumulator], FORMATS[precision.softmax]
    probs = FORMATS[precision.probs]
    shift, log_sum = finite_or_zero(block.row_max), np.log(block.row_sum)

    # 1. Each weight rises by at most p * (exp(error) - 1), and falls by less. That is taken in
    # logs, since a vanishing weight may carry a huge error, as under a bias of -1e38.
    # The last column is the sink: a key without a value.
    below_max = np.hstack([block.logits, np.full_like(shift, block.sink)]) - shift
    error = _logit_error(problem, precision, block, below_max)
    log_highest = below_max - log_sum + error
    rise = -np.exp(np.minimum(log_highest, LARGEST_EXPONENT)) * np.expm1(-error)

    # 2. Small weights underflow, but never the largest.
    floor = probs.underflow / (precision.probs_scale or 1.0)
    floor_per_row = floor if precision.normalised_probs else floor / block.row_sum
    lost = np.minimum(block.probs, floor_per_row + softmax.underflow)
    kept = np.maximum(1 - lost.sum(1, keepdims=True), 1 / block.row_sum)

    # 3. The two sums and the division are rounded.
    count = (block.logits != -np.inf).sum(1, keepdims=True)
    of_sum, of_product = _summing_errors(precision, block, count)
    dividing = 2 * softmax.roundoff + softmax.underflow * block.row_sum
    if problem.v_scales is not None:  # each element of V, or of P, is rounded once it is scaled
        of_product = of_product + FORMATS[precision.key or precision.accumulator].roundoff
    weighted_v = block.probs @ np.abs(finite_values(block))
    arithmetic = (of_sum + of_product + dividing) * weighted_v
    value_scale = max(1.0, abs(problem.value_scale(block.batch, block.head)))
    arithmetic += count * accumulator.underflow * value_scale

    beyond_cap = np.maximum(log_highest.max(1, keepdims=True) - LARGEST_EXPONENT, 0)
    lse = np.log1p(rise.sum(1, keepdims=True)) + beyond_cap + of_sum + softmax.roundoff
    lse += probs.roundoff - np.log(kept)  # a kernel may add up P after rounding it
    lse += 4 * softmax.roundoff * (np.abs(shift) + np.abs(log_sum))
    lse[block.row_max == -np.inf] = 0
    has_winner = rise.sum(1, keepdims=True) > 1
    if has_winner.any():
        lowest_max = (below_max - error).max(1, keepdims=True)
        rivals = below_max + error > lowest_max - LARGEST_EXPONENT
        has_winner &= rivals.sum(1, keepdims=True) == 1
    return Terms(rise, lost, kept, weighted_v, arithmetic, lse, has_winner)


def finite_values(block: Block) -> Array:
    """V with 0 for NaN and infinity, which matter only if they are visible, and then show."""
    finite = np.isfinite(block.v)
    return block.v if finite.all() else np.where(finite, block.v, 0)


def _out_bound(precision: Precision, block: Block, terms: Terms) -> Array:
    """The worst case: every weight moves in the direction that hurts most."""
    probs, output = FORMATS[precision.probs], FORMATS[precision.output]
    size_v, size_out = np.abs(finite_values(block)), np.abs(block.out)
    # A winner's weight is 1 wherever its logit lands.
    rise = np.where(terms.has_winner, 0, terms.rise) if terms.has_winner.any() else terms.rise
    total_rise, total_lost = rise.sum(1, keepdims=True), terms.lost.sum(1, keepdims=True)

    # A weight that moves pulls the output along v - out, and the denominator may have shrunk.
    bound = (rise[:, :-1] + terms.lost) @ size_v + (total_rise + total_lost) * size_out
    bound *= (1 + total_rise) / terms.kept
    bound += probs.roundoff * (terms.weighted_v + size_out) + terms.arithmetic
    # However wrong the weights are, the result is still an average of V's rows.
    bound = np.minimum(bound, size_out + 2 * size_v.max(0, initial=0))
    if precision.output in FP8:
        # An element far beyond the format saturates whatever its error, so that error is gone.
        beyond = np.maximum(size_out - output.largest, 0)
        bound = np.where(np.isinf(size_out), 0, np.maximum(bound - beyond, 0))
        size_out = np.minimum(size_out, output.largest)
    return np.asarray(bound + output.roundoff * (size_out + bound) + output.underflow)


def sum_roundoffs(equal_pairs: int | Array) -> Array:
    """How many roundoffs a sum may be off by. This is likely, not certain.

    Errors of either sign add up like a random walk, so n different terms give sqrt(n). Equal terms
    may all round the same way, so a group of r takes one step of length r. The squares of the steps
    add up to the count of ordered pairs of equal terms, in which each term also pairs with itself.
    """
    return np.asarray(np.sqrt(equal_pairs) + 4)


def repeats(values: Array) -> Array:
    """(rows, 1): the ordered pairs of two equal values in each row. Zeros add no error."""
    ordered = np.sort(values.astype(F32), axis=1)
    pairs = _crowd(ordered) ** 2
    same = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != 0)
    if not same.any():
        return pairs
    place = np.arange(1, ordered.shape[1])
    start_of_group = np.maximum.accumulate(np.where(same, 0, place), axis=1)
    return np.asarray(np.maximum(pairs, 2 * (place - start_of_group).sum(1, keepdims=True)))


def _crowd(ordered: Array) -> Array:
    """(rows, 1): the size of a cluster of nearly equal values in each sorted row, or 0.

    Their differences are below the last digit of a long sum, so they round alike too. A cluster
    counts only if it has over 64 values and over an eighth of the row, because any long row has
    smaller ones by chance, and their errors cancel.
    """
    span = max(ordered.shape[1] // 8, LEAST_CROWD)
    low, high = ordered[:, :-span], ordered[:, span:]
    starts = (high - low < NEARLY_EQUAL * np.abs(low)).sum(1, keepdims=True)
    return np.where(starts > 0, starts + span, 0)


def _summing_errors(precision: Precision, block: Block, count: Array) -> tuple[Array, Array]:
    """The relative errors of the row's sum, (rows, 1), and of P @ V, (rows, 1 or Dv)."""
    roundoff = FORMATS[precision.accumulator].roundoff
    in_sum = in_product = np.zeros_like(count)
    # The search for repeats is skipped where P's own rounding is much larger than any sum's.
    if len(block.keys) * roundoff > FORMATS[precision.probs].roundoff / 16:
        weights = np.where(block.probs * count > roundoff, block.probs, 0)  # the rest are too small
        in_sum = in_product = repeats(weights)
        if in_sum.any():
            # A term of the product repeats only if both its weight and its value do.
            in_product = np.minimum(in_sum, repeats(block.v.T).T)
            # The keys at the max add exactly 1 each to the row's sum.
            in_sum = repeats(np.where(block.logits == block.row_max, 0, weights))
    return sum_roundoffs(count + in_sum) * roundoff, sum_roundoffs(count + in_product) * roundoff
