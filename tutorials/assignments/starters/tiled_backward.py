"""The backward pass of attention, a tile at a time. The handout is tiled_backward.md."""

import numpy as np

BLOCK_Q = BLOCK_KV = 128  # the queries and the keys in a tile


def softmax_backward(probs: np.ndarray, grad_probs: np.ndarray) -> np.ndarray:
    """The gradient of the scores, where each row of `probs` is their softmax. All are (M, N)."""
    raise NotImplementedError


def backward(
    grad_out: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray,
    causal: bool = False,
    past_len: int = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(grad_q, grad_k, grad_v) for one head, in float32.

    Args:
        grad_out: (M, D), the gradient of the loss with respect to `out`.
        q: (M, D). Read it, and `k` and `v`, only by slices such as `q[first:stop]`.
        k: (N, D).
        v: (N, D).
        out: (M, D), the result of the forward pass.
        lse: (M,), each query's log-sum-exp from the forward pass, or -inf if it saw no key.
        causal: Whether query i sees only the keys j <= i + past_len.
        past_len: It may be negative.
    """
    raise NotImplementedError
