"""Attention for one head, with nothing added. Read this first, and naive_online.py next."""

import numpy as np

from attnladder.reference.core.formats import Array


def naive_attention(q: Array, k: Array, v: Array) -> Array:
    """Each query's result is an average of V's rows, weighted by how well it matches their keys.

    q is (queries, dim), k is (keys, dim) and v is (keys, v_dim). The result is (queries, v_dim).
    """
    scores = q @ k.T / q.shape[1] ** 0.5  # (queries, keys)

    # The softmax of each row. Subtracting the row's max keeps exp from overflowing, and changes
    # nothing else, because it scales the weights and their sum by the same factor.
    row_max = scores.max(axis=1, keepdims=True)
    weights = np.exp(scores - row_max)
    row_sum = weights.sum(axis=1, keepdims=True)
    probs = weights / row_sum

    out: Array = probs @ v
    return out
