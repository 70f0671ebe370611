"""The online softmax, with nothing added. online.py is the same loop with every option.

naive.py holds all the scores at once, (queries, keys) of them. This holds one tile of them at a
time, and so its memory does not grow with the keys. That is the idea of FlashAttention.
"""

import numpy as np

from attnladder.reference.core.formats import Array


def naive_online_attention(q: Array, k: Array, v: Array, block_kv: int = 64) -> Array:
    """The same result as `naive_attention`, from `block_kv` keys at a time."""
    queries, dim = q.shape
    row_max = np.full((queries, 1), -np.inf)  # each query's largest score so far
    row_sum = np.zeros((queries, 1))  # its sum of exp(score - row_max) so far
    acc = np.zeros((queries, v.shape[1]))  # the same sum, with each term times its row of V

    for first in range(0, len(k), block_kv):
        tile = slice(first, first + block_kv)
        scores = q @ k[tile].T / dim**0.5  # (queries, block_kv)
        new_max = np.maximum(row_max, scores.max(axis=1, keepdims=True))
        probs = np.exp(scores - new_max)

        # The sums so far were taken against the old max. One factor moves every term to the new:
        # exp(score - row_max) * exp(row_max - new_max) = exp(score - new_max).
        correction = np.exp(row_max - new_max)
        row_sum = row_sum * correction + probs.sum(axis=1, keepdims=True)
        acc = acc * correction + probs @ v[tile]
        row_max = new_max

    return acc / row_sum  # the softmax's division, left until its denominator is known
