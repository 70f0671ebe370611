"""One step of a server: a packed batch over a paged int8 cache. The handout is paged_serving.md.

A pool is (pages, page_size, KV heads, D) in int8, and its scales are (pages, page_size, KV heads).
"""

import numpy as np

SPLIT = 512  # the keys that one call of attend_split takes


def store(pool: np.ndarray, scales: np.ndarray, table: np.ndarray, length: int, x: np.ndarray):
    """Quantise x, which is (T, KV heads, D), and write it after a request's `length` tokens.

    `table` lists the request's pages. It changes `pool` and `scales`, and returns nothing.
    """
    raise NotImplementedError


def attend_split(q, k_pool, k_scales, v_pool, v_scales, table, past_len, first, stop):
    """(out, lse) of one request's queries, over its keys `first` to `stop - 1` alone.

    q and out are (M, H, D), and lse is (M, H). Query i sees the keys j <= i + past_len.
    """
    raise NotImplementedError


def merge(outs: np.ndarray, lses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(out, lse) over all the keys, from S splits: outs is (S, M, H, D) and lses is (S, M, H)."""
    raise NotImplementedError


def attend(q, cu_seqlens, k_pool, k_scales, v_pool, v_scales, tables, kv_lens):
    """Causal attention for a packed batch. q and the result are (all the tokens, H, D).

    Request b has the queries cu_seqlens[b]:cu_seqlens[b + 1], the pages tables[b], and kv_lens[b]
    keys, of which the last belong to those queries.
    """
    raise NotImplementedError
