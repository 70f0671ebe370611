"""The backward pass of attention, a tile at a time. The handout is tiled_backward.md."""

import numpy as np

BLOCK_Q = BLOCK_KV = 128  # the queries and the keys in a tile


def softmax_backward(probs: np.ndarray, grad_probs: np.ndarray) -> np.ndarray:
    """The gradient of the scores, where each row of `probs` is their softmax. All are (M, N)."""
    # solution begins
    along_the_row = np.einsum("mn,mn->m", probs, grad_probs)
    return probs * (grad_probs - along_the_row[:, None])
    # solution ends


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
    # solution begins
    queries, keys, scale = len(q), len(k), q.shape[1] ** -0.5
    grad_q, grad_k, grad_v = (np.zeros(x.shape, np.float32) for x in (q, k, v))
    delta = np.einsum("md,md->m", grad_out, out)
    for first_key in range(0, keys, BLOCK_KV):
        columns = slice(first_key, min(first_key + BLOCK_KV, keys))
        k_tile, v_tile = k[columns], v[columns]
        first_to_see = max(first_key - past_len, 0) if causal else 0
        for first_row in range(first_to_see, queries, BLOCK_Q):
            rows = slice(first_row, min(first_row + BLOCK_Q, queries))
            q_tile = q[rows]
            probs = np.exp(scale * (q_tile @ k_tile.T) - lse[rows, None])
            if causal:
                i, j = np.ogrid[rows, columns]
                probs = np.where(j <= i + past_len, probs, 0)
            grad_scores = scale * probs * (grad_out[rows] @ v_tile.T - delta[rows, None])
            grad_q[rows] += grad_scores @ k_tile
            grad_k[columns] += grad_scores.T @ q_tile
            grad_v[columns] += probs.T @ grad_out[rows]
    return grad_q, grad_k, grad_v
    # solution ends
