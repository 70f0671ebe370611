"""Rung `online`: FlashAttention's algorithm in NumPy.

It adds tiles and the online softmax to `exact`. The loop in `_attend` is that of naive_online.py,
which is the one to read first. This one has three more things:
- the options, and rows that see no key;
- it skips the tiles that `causal`, `window` or `kv_len` hide;
- it can round wherever a kernel would. Each `round_to` is such a place. With no `precision`, none
  of them changes anything; `Precision()` rounds P to Q's format, as a tensor core must.
"""

import numpy as np

from attnladder.reference.backward import tiled_backward
from attnladder.reference.core.backward_problem import BackwardProblem, Gradients
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.formats import ALL_FORMATS, F32, F64, Array, round_to, store_as
from attnladder.reference.core.precision import Precision, working_precision
from attnladder.reference.core.rung import GENERAL_OPTIONS, TRAINING_FORMATS, Backward, Rung
from attnladder.reference.core.scores import finite_or_zero, logits, visible_sum
from attnladder.reference.problem import Problem, Result

BLOCK_Q, BLOCK_KV = 256, 128


def online(
    problem: Problem,
    precision: Precision | None = None,
    *,
    block_q: int = BLOCK_Q,
    block_kv: int = BLOCK_KV,
) -> Result:
    """Attention by tiles. Given a `precision`, it rounds where a kernel of that precision does."""
    precision = working_precision(problem) if precision is None else precision.resolve(problem)
    if precision.normalised_probs:
        raise RefusalError("online cannot normalise P before rounding it: the sum is not yet known")
    result = problem.empty_result(problem.out_dtype)
    with np.errstate(all="ignore"):  # NaN and overflow belong in the result, not in warnings
        for batch, head in np.ndindex(problem.batch, problem.heads):
            band = problem.bands[batch]
            for rows in band.query_blocks(block_q):
                out, lse, row_max = _attend(problem, precision, batch, head, rows, block_kv)
                index = problem.row_index(batch, head, rows)
                rounded = store_as(out, precision.output).astype(out.dtype)
                result.out[index] = store_as(rounded, problem.out_dtype)
                result.lse[index], result.row_max[index] = lse[:, 0], row_max[:, 0]
    return result


def _attend(
    problem: Problem, precision: Precision, batch: int, head: int, rows: range, block_kv: int
) -> tuple[Array, Array, Array]:
    """`(out, lse, row_max)` for some queries of one head."""
    working = F64 if precision.accumulator == F64 else F32
    probs_scale = precision.probs_scale or 1.0
    band = problem.bands[batch]
    q = problem.q[problem.row_index(batch, head, rows)].astype(working)
    scale = problem.score_scale(batch, head)
    if precision.query is not None:  # the format in which a kernel keeps Q * scale, if it does
        q, scale = round_to(q * scale, precision.query), 1.0

    # A sink is a key that comes first and has no value. It is the max so far, so its term is 1.
    sink = -np.inf if problem.sinks is None else problem.sinks[head]
    row_max = np.full((len(rows), 1), sink, working)
    row_sum = np.full((len(rows), 1), 0 if sink == -np.inf else 1, working)
    acc = np.zeros((len(rows), problem.v_dim), working)

    for keys in band.key_tiles(rows, block_kv):  # the tiles that no row sees are never read
        k, v = (tile.astype(working) for tile in problem.keys_and_values(batch, head, keys))
        if precision.key is None:
            scores = (q @ k.T) * scale
        else:
            scores = q @ round_to(k * scale, precision.key).T
        masked = round_to(logits(problem, scores, batch, head, rows, keys), precision.logits)

        new_max = np.maximum(row_max, masked.max(axis=1, keepdims=True))
        shift = finite_or_zero(new_max)
        correction = np.exp(row_max - shift)
        probs = round_to(np.exp(masked - shift), precision.softmax)
        row_sum = round_to(
            row_sum * correction + probs.sum(1, keepdims=True), precision.accumulator
        )
        # A kernel narrows P for the second product, and scales it up first so that less underflows.
        probs = round_to(probs * probs_scale, precision.probs) / probs_scale
        # A key that was not chosen may hold anything, as may one outside the band.
        tile_acc = probs @ v if problem.key_indices is None else visible_sum(probs, v, masked)
        acc = round_to(acc * correction + tile_acc, precision.accumulator)
        row_max = new_max

    out = np.where(row_sum == 0, 0, acc / row_sum * problem.value_scale(batch, head))
    return out, row_max + np.log(row_sum), row_max


def _run_with_configured_tiles(problem: Problem) -> Result:
    sizes = {"block_q": problem.config.block_q, "block_kv": problem.config.block_kv}
    return online(problem, None, **{name: size for name, size in sizes.items() if size})


def _backward_with_configured_tiles(problem: BackwardProblem) -> Gradients:
    block_q, block_kv = problem.config.block_q or BLOCK_Q, problem.config.block_kv or BLOCK_KV
    sums = tiled_backward(problem, working_precision(problem), block_q, block_kv)
    return problem.in_own_dtypes(sums)


def _limits(problem: Problem) -> str | None:
    return "it uses no matrix instruction" if problem.config.names_instruction else None


RUNG = Rung(
    name="online",
    adds="tiles and the online softmax",
    below="exact",
    run=_run_with_configured_tiles,
    options=GENERAL_OPTIONS,
    formats=frozenset(ALL_FORMATS),  # NumPy converts any of them
    limits=_limits,
    backward=Backward(
        run=_backward_with_configured_tiles, formats=TRAINING_FORMATS | {F64}, limits=_limits
    ),
)
