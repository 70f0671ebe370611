"""The backward pass: from the gradient of `out` to those of Q, K and V.

Read `naive_backward` first, which is the whole derivation. The rest is the tiled form, which never
holds a head's probabilities, and which the rungs `exact` and `online` share. It rests on two facts:

- The forward's `lse` gives any probability back on its own: `probs = exp(logits - lse)`.
- The one sum that runs along a whole row, `delta = sum(probs * grad_probs)`, equals
  `sum(grad_out * out)`, because `grad_probs = grad_out @ v.T` and `out = probs @ v`.

So each tile of queries and keys makes its share of every gradient, whatever the other tiles hold.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.backward_problem import BackwardProblem, Gradients
from attnladder.reference.core.formats import F32, F64, FORMATS, Array, DType, round_to
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.scores import finite_or_zero, logits, visible_sum


def naive_backward(grad_out: Array, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """The gradients of `naive_attention`, for one head: the chain rule, last step first."""
    scale = q.shape[1] ** -0.5
    scores = scale * (q @ k.T)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    probs = weights / weights.sum(axis=1, keepdims=True)

    grad_v = probs.T @ grad_out  # from out = probs @ v
    grad_probs = grad_out @ v.T
    # To raise a score raises its own probability, at the cost of the whole row.
    grad_scores = probs * (grad_probs - (probs * grad_probs).sum(axis=1, keepdims=True))
    grad_q = scale * (grad_scores @ k)  # from scores = scale * q @ k.T
    grad_k = scale * (grad_scores.T @ q)
    return grad_q, grad_k, grad_v


@dataclass(frozen=True)
class Rows:
    """Some queries of one head, with all that their tiles share."""

    batch: int
    head: int
    rows: range
    q: Array  # (rows, D)
    grad_out: Array  # (rows, Dv)
    delta: Array  # (rows, 1): sum(grad_out * out) - grad_lse
    shift: Array  # (rows, 1): probs = exp((logits - shift) - log_sum). It is usually lse,
    log_sum: Array  # (rows, 1): and this is usually 0. See `_shift_and_log_sum`.

    def probs(self, masked: Array | float) -> Array:
        probs: Array = np.exp((masked - self.shift) - self.log_sum)
        return np.where(masked == -np.inf, 0, probs)  # also in an empty row, whose lse is -inf


@dataclass(frozen=True)
class Tile:
    """Those queries and some keys, with every step of the derivation."""

    keys: range
    k: Array  # (keys, D)
    v: Array  # (keys, Dv)
    scores: Array  # (rows, keys), as are all the rest: scale * q.k
    logits: Array
    probs: Array
    grad_probs: Array
    grad_logits: Array  # also the gradient of the bias
    grad_scores: Array  # the same, unless there is a softcap


def tiled_backward(
    problem: BackwardProblem, precision: Precision, block_q: int, block_kv: int
) -> Gradients:
    """The wanted gradients, in f64 if the precision's accumulator is, or else in f32.

    The probabilities and the scores' gradient are rounded to `precision.probs` as they enter a
    product, which a kernel on matrix instructions must do.
    """
    working = F64 if precision.accumulator == F64 else F32
    sums = problem.zero_gradients(working)
    with np.errstate(all="ignore"):  # NaN and overflow belong in the result, not in warnings
        for block in row_blocks(problem, working, block_q, block_kv):
            for tile in tiles(problem, block, block_kv):
                _add_tile(sums, problem, block, tile, precision.probs)
            if "sinks" in sums:  # a sink is a key whose value, and so whose grad_probs, is 0
                probs = block.probs(_sink(problem, block.head))
                sums["sinks"][block.head] -= np.where(probs == 0, 0, probs * block.delta).sum()
    return sums


def row_blocks(
    problem: BackwardProblem, working: DType, block_q: int, block_kv: int
) -> Iterator[Rows]:
    """Every query, a block at a time."""
    for batch, head in np.ndindex(problem.batch, problem.heads):
        band = problem.bands[batch]
        for rows in band.query_blocks(block_q):
            index = problem.row_index(batch, head, rows)
            q, grad_out, out = (
                array[index].astype(working) for array in (problem.q, problem.grad_out, problem.out)
            )
            delta = (grad_out * out).sum(axis=1, keepdims=True)
            if problem.grad_lse is not None:  # lse rises by `probs` for each unit of a logit
                delta -= problem.grad_lse[index][:, None].astype(working)
            shift, log_sum = _shift_and_log_sum(problem, batch, head, rows, q, block_kv)
            yield Rows(batch, head, rows, q, grad_out, delta, shift, log_sum)


def tiles(problem: BackwardProblem, block: Rows, block_kv: int) -> Iterator[Tile]:
    """The tiles that a block of queries sees. The keys of the others are never read."""
    batch, head, rows = block.batch, block.head, block.rows
    for keys in problem.bands[batch].key_tiles(rows, block_kv):
        k, v = (each.astype(block.q.dtype) for each in problem.keys_and_values(batch, head, keys))
        scores = (block.q @ k.T) * problem.scale
        masked = logits(problem, scores, batch, head, rows, keys)
        hidden = masked == -np.inf

        probs = block.probs(masked)
        grad_probs = block.grad_out @ v.T
        grad_logits = grad_scores = np.where(hidden, 0, probs * (grad_probs - block.delta))
        if problem.softcap:
            slope = 1 - np.tanh(scores / problem.softcap) ** 2
            grad_scores = np.where(hidden, 0, grad_logits * slope)
        yield Tile(keys, k, v, scores, masked, probs, grad_probs, grad_logits, grad_scores)


def _add_tile(
    sums: Gradients, problem: BackwardProblem, block: Rows, tile: Tile, narrow: DType
) -> None:
    """Heads that share K or V add to the same rows, as do all that share an element of the bias."""
    batch, head, keys = block.batch, block.head, tile.keys
    probs, grad_scores = round_to(tile.probs, narrow), round_to(tile.grad_scores, narrow)
    if "q" in sums:
        share = visible_sum(grad_scores, tile.k, tile.logits)
        sums["q"][problem.row_index(batch, head, block.rows)] += share * problem.scale
    if "k" in sums:
        share = visible_sum(grad_scores.T, block.q, tile.logits.T)
        sums["k"][problem.key_index(batch, problem.k_head(head), keys)] += share * problem.scale
    if "v" in sums:
        share = visible_sum(probs.T, block.grad_out, tile.logits.T)
        sums["v"][problem.key_index(batch, problem.v_head(head), keys)] += share
    if "bias" in sums:
        add_to_bias(sums["bias"], tile.grad_logits, batch, head, block.rows, keys)


def add_to_bias(
    total: Array, share: Array, batch: int, head: int, rows: range, keys: range
) -> None:
    """Add a (rows, keys) tile to a 4-D array, summing along each axis of that which has size 1."""
    spans = range(batch, batch + 1), range(head, head + 1), rows, keys
    broadcast = tuple(axis for axis in range(4) if total.shape[axis] == 1)
    index = tuple(
        slice(None) if axis in broadcast else slice(span.start, span.stop)
        for axis, span in enumerate(spans)
    )
    total[index] += share[None, None].sum(axis=broadcast, keepdims=True)


# From this size on, an lse is not trusted to hold the logarithm of its row's sum.
LARGE_LSE = 1024.0
# A row's own lse and the given one are the same if they differ by at most so many roundings.
LSE_ROUNDINGS = 8


def _shift_and_log_sum(
    problem: BackwardProblem, batch: int, head: int, rows: range, q: Array, block_kv: int
) -> tuple[Array, Array]:
    """`lse` as the sum of two numbers, for rows where one cannot hold it.

    If a bias of -1e9 pads all of a row's 100 keys, then in f32 every logit is -1e9, and so is
    `lse = -1e9 + log(100)`. Each probability would come back as 1, and not as 0.01. So a row with
    a large lse has its max and its sum found again, and kept apart.

    They replace the given lse only if they account for it. A larger one was taken over more keys
    than this call has, as in ring attention, and these probabilities rightly sum to less than 1.
    """
    band = problem.bands[batch]
    lse = problem.lse[problem.row_index(batch, head, rows)][:, None].astype(q.dtype)
    is_large = np.isfinite(lse) & (abs(lse) >= LARGE_LSE)
    if not is_large.any():
        return lse, np.zeros_like(lse)

    row_max = np.full_like(lse, _sink(problem, head))
    row_sum = (row_max != -np.inf).astype(q.dtype)
    for keys in band.key_tiles(rows, block_kv):  # the online softmax, with no values
        k = problem.keys_and_values(batch, head, keys)[0].astype(q.dtype)
        masked = logits(problem, (q @ k.T) * problem.scale, batch, head, rows, keys)
        new_max = np.maximum(row_max, masked.max(axis=1, keepdims=True))
        shift = finite_or_zero(new_max)
        row_sum = row_sum * np.exp(row_max - shift) + np.exp(masked - shift).sum(1, keepdims=True)
        row_max = new_max

    log_sum = np.log(row_sum)
    roundoff = max(FORMATS[q.dtype].roundoff, FORMATS[problem.lse.dtype].roundoff)
    is_whole = is_large & ((lse - row_max) - log_sum <= LSE_ROUNDINGS * roundoff * abs(lse))
    return np.where(is_whole, row_max, lse), np.where(is_whole, log_sum, 0)


def _sink(problem: BackwardProblem, head: int) -> float:
    return -np.inf if problem.sinks is None else float(problem.sinks[head])
