"""Bounds for each result of a fused op: out, lse, and the online softmax's state.

Every array here is (B, H, M, columns). The bounds of out and lse are `expect`'s own. The others
follow from those two, as the results themselves do.
"""

from collections.abc import Mapping

import numpy as np

from attnladder.reference.core.formats import F32, F64, FORMATS, Array, DType
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.exact import blocks
from attnladder.reference.ir.dialects.fused.fused_spec import STATE, Kind
from attnladder.reference.ir.dialects.fused.fused_state import Arrays, OnlineSoftmax
from attnladder.reference.oracle.bound import Expected
from attnladder.reference.problem import Problem

MOST_APART = 16.0  # two maxes further apart than this are not brought to a common one
STATE_ROUNDOFFS = 12  # the exp that rescales the earlier state, a product, a sum and the result


def expected_results(
    problem: Problem, expected: Expected, online: OnlineSoftmax, dtypes: Mapping[Kind, DType]
) -> tuple[Arrays, Arrays]:
    """The results in float64, and their bounds when they are stored in `dtypes`."""
    values = {Kind.OUT: expected.out, Kind.LSE: expected.lse[..., None]}
    bounds = {Kind.OUT: expected.out_bound}
    if Kind.LSE in dtypes:
        bounds[Kind.LSE] = expected.stored_lse_bound(dtypes[Kind.LSE])[..., None]
    if dtypes.keys() & STATE:
        own_max, own_sum = np.empty((2, *expected.lse.shape, 1))
        for block in blocks(problem):
            own_max[block.index] = online.in_units(block.row_max)
            own_sum[block.index] = np.where(block.row_max == -np.inf, 0, block.row_sum)
        values |= online.merged(expected.out, own_max, own_sum)
        bounds |= _state_bounds(own_max, own_sum, expected, online, dtypes)
    return {kind: values[kind] for kind in dtypes}, {kind: bounds[kind] for kind in dtypes}


def _state_bounds(
    own_max: Array,
    own_sum: Array,
    expected: Expected,
    online: OnlineSoftmax,
    dtypes: Mapping[Kind, DType],
) -> Arrays:
    """`own_max` and `own_sum` are those of this call's keys alone, without the earlier state."""
    row_max = np.maximum(own_max, online.earlier_max)
    weight = own_sum * online.rescaling(own_max, row_max)
    rescale = online.rescaling(online.earlier_max, row_max)
    lse_bound = expected.lse_bound[..., None]
    # A tile of padding has huge errors in its logits, but they do not count if it has no weight.
    may_weigh = online.rescaling(own_max + lse_bound * online.log_base_factor, row_max) > 0
    sum_error = np.where(may_weigh, np.expm1(lse_bound), 0)
    # The sum's error is the weighted sum of each key's, which limits that of the largest.
    max_error = np.log1p(own_sum * sum_error)
    if not online.earlier:  # else `on_common_max` removes the max's error from the sum
        sum_error += (1 + sum_error) * np.expm1(max_error)

    format = max(
        (FORMATS[dtypes[kind]] for kind in dtypes.keys() & STATE), key=lambda x: x.roundoff
    )
    size_max, size_out = np.abs(finite_or_zero(row_max)), np.abs(expected.out)
    # A max starts at the lowest finite number, and stays exactly that until it sees a key.
    size_max[np.isin(size_max, [each.largest for each in (format, FORMATS[F32])])] = 0
    rounding = format.roundoff * (STATE_ROUNDOFFS + 2 * size_max * bool(online.earlier))
    acc = expected.out_bound + (size_out + expected.out_bound) * (sum_error + rounding)
    bounds = {
        Kind.ACC: weight * acc,
        Kind.ROW_SUM: weight * (sum_error + rounding),
        Kind.ROW_MAX: max_error * online.log_base_factor + 2 * format.roundoff * size_max,
    }
    if online.earlier:
        exponent = -np.log(rescale, where=rescale > 0, out=np.zeros_like(rescale))
        share = rescale * (rounding + 2 * format.roundoff * exponent) + format.underflow
        for kind in Kind.ACC, Kind.ROW_SUM:
            bounds[kind] = bounds[kind] + share * np.abs(online.earlier[kind].astype(F64))
    # Logits near -1e30 have an infinite error, and that times a weight of 0 is NaN.
    return {kind: np.where(np.isnan(x), np.inf, x + format.underflow) for kind, x in bounds.items()}


def lost_below_earlier_max(problem: Problem, online: OnlineSoftmax, probs: DType) -> Array:
    """What `acc` may lose where P is rounded against an earlier max that is above these keys'.

    IREE's op rounds so. A kernel rounds against its own max, and `expect` covers that.
    """
    lost = np.empty((problem.batch, problem.heads, problem.queries, problem.v_dim))
    for block in blocks(problem):
        earlier = online.earlier[Kind.ROW_MAX][block.index].astype(F64)
        earlier = (earlier - online.max_offset) / online.log_base_factor
        each = np.minimum(np.exp(block.logits - earlier), FORMATS[probs].underflow)
        each = np.where(earlier > block.row_max, each, 0)
        lost[block.index] = each @ np.where(np.isfinite(block.v), np.abs(block.v), 0)
    return lost


def on_common_max(state: Arrays, reference: Arrays, online: OnlineSoftmax) -> Arrays:
    """`acc` and `row_sum` are relative to the max, so compare them relative to the same one."""
    if not online.earlier:
        return state
    own, other = (finite_or_zero(x[Kind.ROW_MAX].astype(F64)) for x in (state, reference))
    apart = (own - other) / online.log_base_factor
    # Maxes near -1e30 may be a rounding apart that no float can rescale by. A max that is really
    # wrong fails its own comparison.
    rescale: Array = np.exp(np.where(np.abs(apart) < MOST_APART, apart, 0))
    return state | {kind: rescale * state[kind].astype(F64) for kind in (Kind.ACC, Kind.ROW_SUM)}
