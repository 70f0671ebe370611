"""A head at a time, in base 2, with P scaled to 448 and summed after it is rounded."""

import numpy as np
from ml_dtypes import float8_e4m3fn


def to_fp8(x):
    return np.where(abs(x) > 448, np.sign(x) * 448, x).astype(float8_e4m3fn)


def quantize(x):
    descale = np.maximum(np.maximum(x.max((2, 3)), -x.min((2, 3))), 1e-12) / 448
    return to_fp8(x * (1 / descale)[..., None, None]), descale


def rotate(x):
    dim = x.shape[-1]
    x = x * np.random.default_rng(7).choice([-1.0, 1.0], dim)
    for _ in range(dim.bit_length() - 1):
        x = np.concatenate([x[..., ::2] + x[..., 1::2], x[..., ::2] - x[..., 1::2]], -1) / 2**0.5
    return x


def product(a, b):
    return np.dot(a.astype(np.float32), b.astype(np.float32))


def attention(q, k, v, q_descale, k_descale, v_descale):
    out = np.empty(q.shape, np.float16)
    for head in np.ndindex(q.shape[:2]):
        scale = q_descale[head] * k_descale[head] * 1.442695 / q.shape[3] ** 0.5
        top, total, acc = np.full((q.shape[2], 1), -np.inf), 0, 0
        for first in range(0, k.shape[2], 1000):
            keys, values = (x[head][first : first + 1000] for x in (k, v))
            scores = product(keys, q[head].T).T * scale
            old, top = top, np.maximum(top, scores.max(1, keepdims=True))
            probs = to_fp8(448 * np.exp2(scores - top))
            total = total * np.exp2(old - top) + probs.astype(np.float32).sum(1, keepdims=True)
            acc = acc * np.exp2(old - top) + product(probs, values) * v_descale[head]
        out[head] = acc / total
    return out
