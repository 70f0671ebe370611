"""From `scale * q.k` to the logits that the softmax sees: the cap, then biases, then masks."""

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.problem import Problem


def cap(scores: Array, softcap: float) -> Array:
    """Squeeze the scores smoothly into (-softcap, softcap). A softcap of 0 leaves them alone."""
    return softcap * np.tanh(scores / softcap) if softcap else scores


def logits(
    problem: Problem, scores: Array, batch: int, head: int, rows: range, keys: range
) -> Array:
    """The (rows, keys) logits of one head, with -inf for every hidden key."""
    tile = batch, head, slice(rows.start, rows.stop), slice(keys.start, keys.stop)
    scores = cap(scores, problem.softcap)
    visible = problem.bands[batch].visible(rows, keys)
    if problem.bias is not None:
        bias = problem.bias[tile].astype(scores.dtype)
        scores = scores + bias
        visible &= bias != -np.inf
    if problem.alibi is not None:
        scores = scores + alibi_bias(problem, batch, head, rows, keys).astype(scores.dtype)
    if problem.mask is not None:
        visible &= problem.mask[tile]
    if problem.key_indices is not None:
        visible &= chosen(problem.key_indices[batch, problem.k_head(head), tile[2]], keys)
    return np.where(visible, scores, -np.inf)


def alibi_bias(problem: Problem, batch: int, head: int, rows: range, keys: range) -> Array:
    """(rows, keys): a penalty that grows with the key's distance from the query's position."""
    assert problem.alibi is not None
    positions = np.arange(rows.start, rows.stop)[:, None] + problem.past_len[batch]
    return np.asarray(
        -problem.alibi[batch, head] * np.abs(np.arange(keys.start, keys.stop) - positions)
    )


def chosen(lists: Array, keys: range) -> Array:
    """From (..., count) lists of keys to (..., keys), which is True where a list has the key."""
    marks = np.zeros((*lists.shape[:-1], len(keys)), bool)
    places = np.nonzero((lists >= keys.start) & (lists < keys.stop))
    marks[(*places[:-1], lists[places] - keys.start)] = True
    return marks


def finite_or_zero(row_max: Array) -> Array:
    """What to subtract from a row's logits before exp: its max, or 0 if it sees no key.

    Such a row's logits and max are all -inf, and their difference would be NaN.
    """
    return np.where(row_max == -np.inf, 0, row_max)


def visible_sum(weights: Array, values: Array, masked: Array) -> Array:
    """`weights @ values`, except that NaN or infinity in a value reaches only rows that see it.

    `masked` has the shape of `weights`, and is -inf for each hidden pair. Such a pair has weight
    0, but 0 * NaN is NaN, so the plain product would spoil every row.
    """
    product: Array = weights @ values
    finite = np.isfinite(values)
    if finite.all():
        return product
    visible = (masked != -np.inf).astype(product.dtype)
    bad_values_seen = visible @ ~finite  # a count for each element of the result
    without_bad_values = weights @ np.where(finite, values, 0)
    return np.where(bad_values_seen > 0, product, without_bad_values)
