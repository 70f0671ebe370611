"""Two passes in float64, with the queries outside, base 2, and tiles of unequal sizes."""

import math

import numpy as np

ROWS, COLUMNS = 48, 200


def softmax_backward(probs, grad_probs):
    weighted = probs * grad_probs
    return weighted - probs * weighted.sum(-1, keepdims=True)


def backward(grad_out, q, k, v, out, lse, causal=False, past_len=0):
    root = math.sqrt(q.shape[-1])
    dq, dk, dv = np.zeros_like(q, float), np.zeros_like(k, float), np.zeros_like(v, float)

    def every_tile():
        for a in range(0, q.shape[0], ROWS):
            last_seen = a + ROWS + past_len if causal else k.shape[0]
            for b in range(0, min(last_seen, k.shape[0]), COLUMNS):
                r, c = np.s_[a : a + ROWS], np.s_[b : b + COLUMNS]
                s = q[r].astype(float) @ k.T[:, c] / root - lse[r][:, None]
                p = np.exp2(s * math.log2(math.e))
                if causal:
                    p = np.tril(p, a + past_len - b)
                g = grad_out[r].astype(float)
                yield r, c, p, p * (g @ v[c, :].T - (g * out[r]).sum(1)[:, None]) / root

    for r, c, _, ds in every_tile():
        dq[r] += ds @ k[c]
    for r, c, p, ds in every_tile():
        dk[c] += ds.T @ q[r]
        dv[c] += p.T @ grad_out[r]
    return [dq, dk, dv]
