"""Your own kernels, inside a GPT. The handout is capstone.md.

Everything is float32. q is (B, H, T, D), and k and v are (B, KV heads, T, D). Query head h reads
KV head h // (H // KV heads).
"""

import numpy as np

BLOCK = 64  # the queries, and the keys, in a tile


def forward(q, k, v, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """(out, lse). out is like q, and lse is (B, H, T)."""
    raise NotImplementedError


def backward(grad_out, q, k, v, out, lse, causal: bool) -> tuple[np.ndarray, ...]:
    """(grad_q, grad_k, grad_v), each in its operand's shape."""
    raise NotImplementedError


class Cache:
    """One layer's keys and values for one sequence, so B is 1."""

    def __init__(self, kv_heads, dim, capacity):
        """No more than `capacity` tokens will be appended."""
        raise NotImplementedError

    def append(self, k, v):
        """Keep a copy of T more tokens."""
        raise NotImplementedError

    def attend(self, q):
        """The causal result, like q, for the queries of the T tokens that were appended last."""
        raise NotImplementedError
