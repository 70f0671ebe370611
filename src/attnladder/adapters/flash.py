"""FlashAttention 2's `flash_attn_func`, `flash_attn_varlen_func` and `flash_attn_with_kvcache`.

Arrays are (batch, length, heads, dim). The last query stands at the last key, -1 or None leaves a
side of the window open, and the lse of a row that sees no key is +inf. `lse_shift` has one more.
"""

import math
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import (
    host_arrays,
    in_library_of,
    open_sides,
    refuse_dropout,
    same_dtype,
    trainable_arrays,
)
from attnladder.api import attention
from attnladder.reference.core import arguments, sequences
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import F64, Array
from attnladder.reference.problem import Problem


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: arguments.Window | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    rung: str = "auto",
) -> Any:
    """Returns `out`, or with `return_attn_probs` `(out, lse, None)`: there is no dropout mask."""
    refuse_dropout(dropout_p)
    arrays = trainable_arrays(q=q, k=k, v=v, alibi=alibi_slopes)
    options = _options(softmax_scale, causal, window_size, softcap)
    out, lse = _attend(**arrays, **options, layout="bshd", rung=rung)
    if not return_attn_probs:
        return in_library_of(q, out)
    keys = arrays["k"].shape[1]
    lse = _their_lse(lse, arrays["alibi"], options, keys, np.arange(keys - lse.shape[2], keys))
    return in_library_of(q, out), in_library_of(q, lse), None


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: arguments.Window | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    *,
    rung: str = "auto",
) -> Any:
    """The same for packed sequences. With a `block_table`, `cu_seqlens_k` only gives lengths."""
    refuse_dropout(dropout_p)
    q_starts = _offsets("q", cu_seqlens_q, max_seqlen_q)
    k_starts = _offsets("k", cu_seqlens_k, max_seqlen_k)
    arrays = trainable_arrays(q=q, k=k, v=v, alibi=alibi_slopes, page_table=block_table)
    options = _options(softmax_scale, causal, window_size, softcap)
    keys = {"cu_seqlens_k": k_starts} if block_table is None else {"kv_len": np.diff(k_starts)}
    out, lse = _attend(**arrays, **options, **keys, cu_seqlens_q=q_starts, layout="thd", rung=rung)
    if not return_attn_probs:
        return in_library_of(q, out)
    places = packed_positions(q_starts, np.diff(k_starts), lse.shape[1])
    lse = _their_lse(lse, arrays["alibi"], options, int(max_seqlen_k), *places)
    return in_library_of(q, out), in_library_of(q, lse), None


def _offsets(operand: str, cu_seqlens: Any, max_seqlen: Any) -> Array:
    name = f"cu_seqlens_{operand}"
    starts = np.array(sequences.offsets(name, host_arrays(**{name: cu_seqlens})[name]))
    lengths = np.diff(starts)
    if lengths.max(initial=0) > max_seqlen:  # FlashAttention would leave rows out
        raise ArgumentError(
            f"max_seqlen_{operand} is {int(max_seqlen)}, but by {name} sequence "
            f"{lengths.argmax()} has {lengths.max()}"
        )
    return starts


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: arguments.Window | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    rung: str = "auto",
) -> Any:
    """Append `k` and `v` to the caches in place, then attend. `num_splits` changes nothing."""
    inputs = host_arrays(q=q, k=k_cache, v=v_cache, alibi=alibi_slopes)
    new_k, new_v, cos, sin = host_arrays(
        k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin
    ).values()
    kv_len, rows, leftpad, table = host_arrays(
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
    ).values()
    if (k is None) != (v is None) or (k is not None and kv_len is None):
        raise ArgumentError(
            "k and v come together, and with cache_seqlens, which says where they go"
        )
    if (cos is None) != (sin is None) or (cos is not None and k is None):
        raise ArgumentError("rotary_cos and rotary_sin come together, and only with k and v")
    if rows is not None and table is not None:
        raise ArgumentError("cache_batch_idx and block_table cannot be used together")

    batch, queries = len(q), arguments.operand("q", inputs["q"], "bshd").shape[2]
    page_size = arguments.operand("k_cache", inputs["k"], "bshd").shape[2]
    if rows is not None:  # a row of the cache is a sequence's one page, so nothing is copied
        table = np.reshape(rows, (-1, 1))
    elif table is None and len(k_cache) > batch:
        inputs.update(k=inputs["k"][:batch], v=inputs["v"][:batch])
    capacity = page_size * (1 if table is None else arguments.page_indices(table, batch).shape[1])
    kv_len = capacity if kv_len is None else kv_len
    kv_len = np.array(sequences.valid_counts("cache_seqlens", kv_len, [capacity] * batch, "keys"))
    options = {
        **_options(softmax_scale, causal, window_size, softcap),
        "layout": "bshd",
        "page_table": table,
        "kv_len": kv_len if k is None else kv_len + k.shape[1],
    }
    starts = arguments.per_batch("cache_leftpad", 0 if leftpad is None else leftpad, batch)
    if leftpad is not None:
        options["mask"] = np.arange(capacity) >= np.reshape(starts, (-1, 1, 1, 1))

    if k is not None:
        # Nothing is written until the call is known to be valid.
        Problem(**inputs, past_len="end", **options)
        for name, new, cache in ("k", new_k, inputs["k"]), ("v", new_v, inputs["v"]):
            shape = (batch, k.shape[1], *cache.shape[2:])
            if new.shape != shape or new.dtype != cache.dtype:
                raise ArgumentError(
                    f"{name} is {new.dtype} {new.shape}; it must be {cache.dtype} {shape}"
                )
        positions = kv_len[:, None] + np.arange(k.shape[1])
        if cos is not None:
            # FlashAttention gives each query its own position only under causal or a window.
            # Otherwise it rotates them all as it does the first.
            step = 1 if causal or options["window"] else 0
            of_queries = kv_len[:, None] + step * np.arange(queries)
            inputs["q"] = _rotate(inputs["q"], cos, sin, of_queries, rotary_interleaved)
            k = foreign.like(k, _rotate(new_k, cos, sin, positions, rotary_interleaved))
        _append((k_cache, v_cache), (k, v), positions, table)
        # Read the caches again: those on a device were copied to the host before they changed.
        used = slice(0, batch) if table is None else slice(None)
        inputs.update(k=foreign.to_numpy(k_cache)[used], v=foreign.to_numpy(v_cache)[used])

    out, lse = _attend(**inputs, **options, rung=rung)
    if not return_softmax_lse:
        return foreign.like(q, out)
    positions = (options["kv_len"] - starts)[:, None] + np.arange(-queries, 0)
    lse = _their_lse(lse, inputs["alibi"], options, capacity, positions)
    return foreign.like(q, out), foreign.like(q, lse)


def _options(scale: Any, causal: bool, window_size: Any, softcap: Any) -> dict[str, Any]:
    window = open_sides("window_size", window_size)
    return {"scale": scale, "causal": causal, "window": window, "softcap": softcap}


def _attend(q: Any, k: Any, v: Any, rung: str, **options: Any) -> Any:
    out_dtype = same_dtype(q, rung)
    return attention(
        q, k, v, **options, past_len="end", out_dtype=out_dtype, return_lse=True, rung=rung
    )


def _their_lse(lse: Any, slopes: Any, *where: Any) -> Any:
    lse = lse + lse_shift(lse, slopes, *where)
    return foreign.namespace(lse).where(lse == -math.inf, math.inf, lse)


def lse_shift(
    lse: Any,
    slopes: Any,
    options: dict[str, Any],
    keys: int,
    positions: Array,
    owners: Array | None = None,
) -> Any:
    """What FlashAttention 2 adds to each row's lse.

    Its causal kernel adds `slope * j` for ALiBi, which is ours plus the slope times the query's
    position. `positions` is (M,) or (B, M), or if packed (tokens,), with `owners` their sequences.
    """
    left, right = options["window"] or (None, None)
    is_causal = (options["causal"] or right == 0) and (left is None or left >= keys)
    if slopes is None or not is_causal:
        return 0
    library = foreign.namespace(lse)
    place = {"device": lse.device} if foreign.library_of(lse) == "torch" else {}
    slopes, positions = (library.asarray(x, dtype=lse.dtype, **place) for x in (slopes, positions))
    if owners is not None and slopes.ndim == 2:
        return slopes[library.asarray(owners, **place)].T * positions
    return slopes[..., None] * positions[..., None, :]


def packed_positions(q_starts: Array, kv_len: Array, tokens: int) -> tuple[Array, Array]:
    """Where each token stands among its sequence's keys, and which sequence that is."""
    owners = np.searchsorted(q_starts[1:-1], np.arange(tokens), side="right")
    return np.arange(tokens) + (kv_len - q_starts[1:])[owners], owners


def _rotate(x: Array, cos: Array, sin: Array, positions: Array, interleaved: bool) -> Array:
    """The rotary embedding of (batch, length, heads, dim) at (batch, length) positions."""
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise ArgumentError(
            f"rotary_cos and rotary_sin must both be (positions, {x.shape[3] // 2} or fewer)"
        )
    if positions.max(initial=0) >= len(cos):
        raise ArgumentError(
            f"rotary_cos has {len(cos)} positions, and {positions.max() + 1} are needed"
        )
    half = cos.shape[1]
    first = slice(0, 2 * half, 2) if interleaved else slice(half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos = arguments.real_array("rotary_cos", cos[positions])[:, :, None]
    sin = arguments.real_array("rotary_sin", sin[positions])[:, :, None]
    rotated = x.astype(F64)
    a, b = rotated[..., first], rotated[..., second]
    rotated[..., first], rotated[..., second] = a * cos - b * sin, a * sin + b * cos
    return rotated.astype(x.dtype)


def _append(caches: Any, entries: Any, positions: Array, table: Any) -> None:
    """Written through the caller's own library, so that a cache on a device is updated too."""
    table_columns, slots = np.divmod(positions, caches[0].shape[1])
    batches = np.arange(len(positions))[:, None]
    table = batches if table is None else np.asarray(table, np.int64)  # or each has its own row
    pages = table[batches, table_columns]
    for cache, new in zip(caches, entries, strict=True):
        if foreign.library_of(cache) == "jax":
            raise ArgumentTypeError(
                "a JAX array cannot be updated in place: append k and v yourself"
            )
        cache[foreign.like(cache, pages), foreign.like(cache, slots)] = new
