"""Flat pools, scales applied after the products, and a running merge, in float64."""

import numpy as np


def store(pool, scales, table, length, x):
    for j, token in enumerate(x, int(length)):
        page, slot = table[j // pool.shape[1]], j % pool.shape[1]
        for head, row in enumerate(token.astype(float)):
            scales[page, slot, head] = scale = abs(row).max() / 127 or 1.0
            pool[page, slot, head] = np.floor(row / scale + 0.5)


def attend_split(q, k_pool, k_scales, v_pool, v_scales, table, past_len, first, stop):
    _, size, kv_heads, d = k_pool.shape
    flat = [table[j // size] * size + j % size for j in range(first, stop)]
    k8, v8 = (np.take(pool.reshape(-1, kv_heads, d), flat, axis=0) for pool in (k_pool, v_pool))
    ks, vs = (each.reshape(-1, kv_heads)[flat] for each in (k_scales, v_scales))
    out, lse = np.zeros(q.shape), np.full(q.shape[:2], -np.inf)
    for i, h in np.ndindex(q.shape[:2]):
        n, g = min(i + past_len + 1, stop) - first, h * kv_heads // q.shape[1]
        if n > 0:
            s = k8[:n, g] @ q[i, h].astype(float) * ks[:n, g] / np.sqrt(d)
            lse[i, h] = np.logaddexp.reduce(s)
            out[i, h] = np.exp(s - lse[i, h]) * vs[:n, g] @ v8[:n, g]
    return out, lse


def merge(outs, lses):
    lse = np.logaddexp.reduce(np.asarray(lses, float))
    with np.errstate(invalid="ignore"):
        return np.einsum("smh,smhd->mhd", np.nan_to_num(np.exp(lses - lse)), outs), lse


def attend(q, cu_seqlens, k_pool, k_scales, v_pool, v_scales, tables, kv_lens):
    results = []
    for own, table, n in zip(np.split(q, cu_seqlens[1:-1]), tables, kv_lens, strict=True):
        state = np.zeros(own.shape), np.full(own.shape[:2], -np.inf)
        for stop in range(n if len(own) else 0, 0, -2048):
            where = table, n - len(own), max(stop - 2048, 0), stop
            part = attend_split(own, k_pool, k_scales, v_pool, v_scales, *where)
            state = merge([state[0], part[0]], [state[1], part[1]])
        results.append(state[0])
    return np.concatenate(results)
