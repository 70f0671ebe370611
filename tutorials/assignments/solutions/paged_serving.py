"""One step of a server: a packed batch over a paged int8 cache. The handout is paged_serving.md.

A pool is (pages, page_size, KV heads, D) in int8, and its scales are (pages, page_size, KV heads).
"""

import numpy as np

SPLIT = 512  # the keys that one call of attend_split takes


def store(pool: np.ndarray, scales: np.ndarray, table: np.ndarray, length: int, x: np.ndarray):
    """Quantise x, which is (T, KV heads, D), and write it after a request's `length` tokens.

    `table` lists the request's pages. It changes `pool` and `scales`, and returns nothing.
    """
    # solution begins
    place, slot = np.divmod(length + np.arange(len(x)), pool.shape[1])
    scale = np.abs(x).max(axis=2) / 127
    pool[table[place], slot] = np.rint(x / np.where(scale == 0, 1, scale)[..., None])
    scales[table[place], slot] = scale
    # solution ends


def attend_split(q, k_pool, k_scales, v_pool, v_scales, table, past_len, first, stop):
    """(out, lse) of one request's queries, over its keys `first` to `stop - 1` alone.

    q and out are (M, H, D), and lse is (M, H). Query i sees the keys j <= i + past_len.
    """
    # solution begins
    key = np.arange(first, stop)
    place, slot = np.divmod(key, k_pool.shape[1])
    where = table[place], slot
    k = k_pool[where] * k_scales[where][..., None]
    v = v_pool[where] * v_scales[where][..., None]
    queries, heads, dim = q.shape
    grouped = q.reshape(queries, k.shape[1], -1, dim)  # a group shares one read of its KV head
    scores = np.einsum("mhgd,nhd->mhgn", grouped, k) / dim**0.5
    seen = key <= np.arange(queries)[:, None] + past_len
    probs, lse = _softmax(np.where(seen[:, None, None], scores, -np.inf), axis=3)
    out = np.einsum("mhgn,nhd->mhgd", probs, v)
    return out.reshape(q.shape), lse.reshape(queries, heads)


def _softmax(scores: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the lse, which are 0 and -inf where every score is -inf."""
    top = np.nan_to_num(scores.max(axis, keepdims=True), neginf=0)
    weights = np.exp(scores - top)
    total = weights.sum(axis, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.maximum(total, 1), (top + np.log(total)).squeeze(axis)
    # solution ends


def merge(outs: np.ndarray, lses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(out, lse) over all the keys, from S splits: outs is (S, M, H, D) and lses is (S, M, H)."""
    # solution begins
    shares, lse = _softmax(lses, axis=0)
    return (shares[..., None] * outs).sum(axis=0), lse
    # solution ends


def attend(q, cu_seqlens, k_pool, k_scales, v_pool, v_scales, tables, kv_lens):
    """Causal attention for a packed batch. q and the result are (all the tokens, H, D).

    Request b has the queries cu_seqlens[b]:cu_seqlens[b + 1], the pages tables[b], and kv_lens[b]
    keys, of which the last belong to those queries.
    """
    # solution begins
    out, cache = np.zeros_like(q), (k_pool, k_scales, v_pool, v_scales)
    for request, (table, kv_len) in enumerate(zip(tables, kv_lens, strict=True)):
        rows = slice(cu_seqlens[request], cu_seqlens[request + 1])
        if rows.start == rows.stop:
            continue
        past_len = kv_len - (rows.stop - rows.start)
        splits = [
            attend_split(q[rows], *cache, table, past_len, first, min(first + SPLIT, kv_len))
            for first in range(0, kv_len, SPLIT)
        ]
        out[rows], _ = merge(*map(np.stack, zip(*splits, strict=True)))
    return out
    # solution ends
