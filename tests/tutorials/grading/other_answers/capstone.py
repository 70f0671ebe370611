"""A loop over the heads, a running lse in place of a max and a sum, and a cache that doubles."""

import numpy as np

T = 96


def pairs(q, k, causal):
    for b, h in np.ndindex(q.shape[:2]):
        g = h // (q.shape[1] // k.shape[1])
        for j in range(0, q.shape[2], T):
            for i in range(j if causal else 0, q.shape[2], T):
                s = q[b, h][i : i + T].astype(float) @ k[b][g].T[:, j : j + T] / np.sqrt(q.shape[3])
                if causal and i == j:
                    s[np.triu_indices(len(s), 1)] = -np.inf
                yield np.s_[b, h, i : i + T], np.s_[b, g, j : j + T], s


def forward(q, k, v, causal):
    out, lse = np.zeros_like(q, float), np.full(q.shape[:-1], -np.inf)
    for r, c, s in pairs(q, k, causal):
        new = np.logaddexp(lse[r], np.logaddexp.reduce(s, axis=1))
        out[r] = out[r] * np.exp(lse[r] - new)[:, None] + np.exp(s - new[:, None]) @ v[c]
        lse[r] = new
    return out, lse


def backward(grad_out, q, k, v, out, lse, causal):
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    delta = np.sum(grad_out * out, axis=3, keepdims=True)
    for r, c, s in pairs(q, k, causal):
        p = np.exp(s - lse[r][:, None])
        ds = p * (grad_out[r] @ v[c].T - delta[r]) / np.sqrt(q.shape[3])
        dq[r] += ds @ k[c]
        dk[c] += ds.T @ q[r]
        dv[c] += p.T @ grad_out[r]
    return dq, dk, dv


class Cache:
    def __init__(self, kv_heads, dim, capacity):
        self.kv, self.n = np.zeros((1, 2, kv_heads, dim), np.float32), 0

    def append(self, k, v):
        for token in np.concatenate([k, v]).transpose(2, 0, 1, 3):
            if self.n == len(self.kv):
                self.kv = np.concatenate([self.kv, self.kv])
            self.kv[self.n] = token
            self.n += 1

    def attend(self, q):
        out = np.empty_like(q)
        for h, i in np.ndindex(q.shape[1:3]):
            past = self.kv[: self.n - q.shape[2] + i + 1, :, h * self.kv.shape[2] // q.shape[1]]
            s = past[:, 0] @ q[0, h, i] / np.float32(q.shape[3] ** 0.5)
            p = np.exp(s - s.max())
            out[0, h, i] = p @ past[:, 1] / p.sum()
        return out
