"""Your own kernels, inside a GPT. The handout is capstone.md.

Everything is float32. q is (B, H, T, D), and k and v are (B, KV heads, T, D). Query head h reads
KV head h // (H // KV heads).
"""

import numpy as np

BLOCK = 64  # the queries, and the keys, in a tile


def forward(q, k, v, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """(out, lse). out is like q, and lse is (B, H, T)."""
    # solution begins
    out, lse = np.empty(q.shape, np.float32), np.empty(q.shape[:3], np.float32)
    for rows in _tiles(q.shape[2]):
        q_tile = _grouped(q[:, :, rows], k)
        row_max, row_sum, acc = np.float32(-np.inf), 0, 0
        for columns in _tiles(rows.stop if causal else k.shape[2]):
            scores = _scores(q_tile, k[:, :, None, columns], causal and rows == columns)
            new_max = np.maximum(row_max, scores.max(-1, keepdims=True))
            correction, probs = np.exp(row_max - new_max), np.exp(scores - new_max)
            row_sum = row_sum * correction + probs.sum(-1, keepdims=True)
            acc = acc * correction + probs @ v[:, :, None, columns]
            row_max = new_max
        _grouped(out, k)[:, :, :, rows] = acc / row_sum
        _grouped(lse, k)[:, :, :, rows] = (row_max + np.log(row_sum))[..., 0]
    return out, lse


def _tiles(length):
    return [slice(first, min(first + BLOCK, length)) for first in range(0, length, BLOCK)]


def _grouped(x, k):
    """A view with the heads as (KV heads, group), against which k[:, :, None] broadcasts."""
    return x.reshape(len(x), k.shape[1], -1, *x.shape[2:])


def _scores(q_tile, k_tile, masked):
    """Where it is masked, the last query stands at the last key."""
    scores = q_tile @ k_tile.swapaxes(-1, -2) * q_tile.shape[-1] ** -0.5
    if masked:
        queries, keys = scores.shape[-2:]
        scores[..., ~np.tri(queries, keys, keys - queries, dtype=bool)] = -np.inf
    return scores
    # solution ends


def backward(grad_out, q, k, v, out, lse, causal: bool) -> tuple[np.ndarray, ...]:
    """(grad_q, grad_k, grad_v), each in its operand's shape."""
    # solution begins
    grad_q, grad_k, grad_v = (np.zeros(x.shape, np.float32) for x in (q, k, v))
    for rows in _tiles(q.shape[2]):
        q_tile, grad_tile, out_tile, lse_tile = (
            _grouped(x[:, :, rows], k) for x in (q, grad_out, out, lse)
        )
        delta = (grad_tile * out_tile).sum(-1, keepdims=True)
        for columns in _tiles(rows.stop if causal else k.shape[2]):
            k_tile, v_tile = k[:, :, None, columns], v[:, :, None, columns]
            scores = _scores(q_tile, k_tile, causal and rows == columns)
            probs = np.exp(scores - lse_tile[..., None])
            grad_scores = probs * (grad_tile @ v_tile.swapaxes(-1, -2) - delta) * q.shape[3] ** -0.5
            _grouped(grad_q, k)[:, :, :, rows] += grad_scores @ k_tile
            grad_k[:, :, columns] += (grad_scores.swapaxes(-1, -2) @ q_tile).sum(axis=2)
            grad_v[:, :, columns] += (probs.swapaxes(-1, -2) @ grad_tile).sum(axis=2)
    return grad_q, grad_k, grad_v
    # solution ends


class Cache:
    """One layer's keys and values for one sequence, so B is 1."""

    def __init__(self, kv_heads, dim, capacity):
        """No more than `capacity` tokens will be appended."""
        # solution begins
        self.k, self.v = np.empty((2, 1, kv_heads, capacity, dim), np.float32)
        self.length = 0
        # solution ends

    def append(self, k, v):
        """Keep a copy of T more tokens."""
        # solution begins
        slots = slice(self.length, self.length + k.shape[2])
        self.k[:, :, slots], self.v[:, :, slots] = k, v
        self.length = slots.stop
        # solution ends

    def attend(self, q):
        """The causal result, like q, for the queries of the T tokens that were appended last."""
        # solution begins
        k, v = self.k[:, :, None, : self.length], self.v[:, :, None, : self.length]
        scores = _scores(_grouped(q, k), k, masked=True)
        probs = np.exp(scores - scores.max(-1, keepdims=True))
        return (probs @ v / probs.sum(-1, keepdims=True)).reshape(q.shape)
        # solution ends
