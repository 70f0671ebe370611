"""Rung `exact`: the formula, in float64.

    out = softmax(logits) @ V        logits = masks(softcap(scale * Q @ K.T) + bias)

It adds batches, heads and every option to naive.py, and it is the answer against which all else is
judged. Start at `_attend`, which is the formula. It is given a block of queries at a time, which
bounds the memory and changes nothing in the arithmetic. Most options act in `logits`, a short
function in core/scores.py, whose result is called `masked` here.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from attnladder.reference.backward import tiled_backward
from attnladder.reference.core.backward_problem import BackwardProblem, Gradients
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.formats import ALL_FORMATS, F64, Array, DType, store_as
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.rung import GENERAL_OPTIONS, TRAINING_FORMATS, Backward, Rung
from attnladder.reference.core.scores import cap, finite_or_zero, logits, visible_sum
from attnladder.reference.problem import Problem, Result

SCORES_PER_BLOCK = 1 << 17
LEAST_ROWS = 16  # fewer would spend all the time reading K and V again
SCORE_STAGES = ("scores", "capped", "logits", "probs")


@dataclass(frozen=True)
class Block:
    """Some rows of one head, with every step of the formula. The error bound reads these too."""

    batch: int
    head: int
    rows: range
    index: tuple[int, int, slice]  # where the rows go in the result
    keys: range  # the keys that any of the rows can see
    q: Array  # (rows, D), as stored
    k: Array  # (keys, D), as stored, but for any block scales
    v: Array  # (keys, Dv), descaled
    scale: float  # with Q's and K's descales
    sink: float
    scores: Array  # (rows, keys): scale * q.k
    logits: Array  # (rows, keys)
    row_max: Array  # (rows, 1)
    row_sum: Array  # (rows, 1): the sum of exp(logit - row_max); 1 for an empty row
    probs: Array  # (rows, keys)
    out: Array  # (rows, Dv)

    @property
    def lse(self) -> Array:
        lse: Array = self.row_max + np.log(self.row_sum)
        return lse


def exact(problem: Problem) -> Result:
    dtype = _out_dtype(problem)
    out_shape = (*problem.q.shape[:3], problem.v_dim)
    require_memory("the output", out_shape, dtype.itemsize)
    result = problem.empty_result(dtype)
    with np.errstate(all="ignore"):  # NaN and overflow belong in the result, not in warnings
        for block in blocks(problem):
            result.out[block.index] = store_as(block.out, dtype)
            result.lse[block.index] = block.lse[:, 0]
            result.row_max[block.index] = block.row_max[:, 0]
    return result


def score_matrix(problem: Problem, stage: str, dtype: DType) -> Array:
    """(B, H, M, N): one of `SCORE_STAGES` for every query and key, the hidden ones too."""
    shape = (problem.batch, problem.heads, problem.queries, problem.keys)
    require_memory("the scores", shape, dtype.itemsize)
    require_memory("one head's scores in float64", shape[2:], 5 * F64.itemsize)
    matrix, rows, keys = np.empty(shape, dtype), range(problem.queries), range(problem.keys)
    with np.errstate(all="ignore"):
        for batch, head in np.ndindex(shape[:2]):
            k = problem.keys_and_values(batch, head, keys)[0].astype(F64)
            no_values = np.empty((len(keys), 0))  # the output is not wanted
            block = _attend(problem, batch, head, rows, keys, k, no_values)
            if stage == "capped":
                matrix[batch, head] = cap(block.scores, problem.softcap)
            else:
                matrix[batch, head] = getattr(block, stage)
    return matrix


def blocks(problem: Problem) -> Iterator[Block]:
    """The whole result, a block at a time."""
    if reason := RUNG.option_refusal(problem):  # the oracle comes here without choosing a rung
        raise RefusalError(f"the float64 reference cannot take this problem: {reason}")
    for batch, band in enumerate(problem.bands):
        used = band.keys_for(range(band.q_len))  # no other key is read, so it may even be NaN
        block_q = max(LEAST_ROWS, SCORES_PER_BLOCK // max(len(used), 1))
        # For each key: two copies of its K and V, and its column in four matrices of a block.
        numbers_per_key = 2 * (problem.dim + problem.v_dim) + 4 * LEAST_ROWS
        require_memory("one head in float64", (len(used), numbers_per_key), F64.itemsize)
        for head in range(problem.heads):
            k, v = (stored.astype(F64) for stored in problem.keys_and_values(batch, head, used))
            v *= problem.value_scale(batch, head)
            for rows in band.query_blocks(block_q):
                keys = band.keys_for(rows)
                if not keys:
                    keys = range(used.start, used.start)
                seen = slice(keys.start - used.start, keys.stop - used.start)  # k and v hold `used`
                yield _attend(problem, batch, head, rows, keys, k[seen], v[seen])


def _attend(
    problem: Problem, batch: int, head: int, rows: range, keys: range, k: Array, v: Array
) -> Block:
    """The formula for some queries of one head. `k` and `v` hold just the rows of `keys`."""
    index = problem.row_index(batch, head, rows)
    q = problem.q[index].astype(F64)
    scale = problem.score_scale(batch, head)
    # A sink is one more logit, of a key that has no value. With none, exp(-inf) adds 0.
    sink = -np.inf if problem.sinks is None else float(problem.sinks[head])

    scores = scale * (q @ k.T)
    masked = logits(problem, scores, batch, head, rows, keys)
    row_max = masked.max(axis=1, keepdims=True, initial=sink)
    shift = finite_or_zero(row_max)
    weights = np.exp(masked - shift)
    row_sum = weights.sum(axis=1, keepdims=True) + np.exp(sink - shift)
    row_sum[row_sum == 0] = 1  # an empty row then gives out 0 and lse -inf
    probs = weights / row_sum
    out = visible_sum(probs, v, masked)
    steps = scores, masked, row_max, row_sum, probs, out
    return Block(batch, head, rows, index, keys, q, k, v, scale, sink, *steps)


def exact_backward(problem: BackwardProblem) -> Gradients:
    """The gradients in float64, with all of a row's keys in one tile."""
    keys = max((len(band.keys_for(range(band.q_len))) for band in problem.bands), default=0) or 1
    numbers_per_key = 3 * (problem.dim + problem.v_dim) + 8 * LEAST_ROWS
    require_memory("one head in float64", (keys, numbers_per_key), F64.itemsize)
    block_q = max(LEAST_ROWS, SCORES_PER_BLOCK // keys)
    return tiled_backward(problem, _precision(problem), block_q, keys)


def _out_dtype(problem: Problem) -> DType:
    return F64 if problem.requested_dtype is None else problem.requested_dtype


def _precision(problem: Problem) -> Precision:
    return Precision(accumulator=F64, probs=F64, output=_out_dtype(problem)).resolve(problem)


RUNG = Rung(
    name="exact",
    adds="the formula, in float64",
    below=None,
    run=exact,
    options=GENERAL_OPTIONS,
    formats=frozenset(ALL_FORMATS),  # NumPy converts any of them
    precision=_precision,
    backward=Backward(run=exact_backward, formats=TRAINING_FORMATS | {F64}, precision=_precision),
)
