"""FlashAttention 2's `flash_attn_func` and `flash_attn_with_kvcache`.

Arrays are (batch, length, heads, dim). The last query stands at the last key, -1 or None leaves a
side of the window open, and the lse of a row that sees no key is +inf.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attnladder import foreign, frameworks
from attnladder.adapters.adapted import (
    Adapted,
    Kernel,
    given,
    host_arrays,
    in_library_of,
    negative_sides,
    open_sides,
    refuse_dropout,
    same_dtype,
    trainable_arrays,
)
from attnladder.api import attention
from attnladder.reference.core import arguments, sequences
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.problem import Problem

_SHAPES = "gqa", "v_dim", "batch_past_len"
# FlashAttention 2 copies a Q, K or V whose last axis is not contiguous, but refuses such a cache.
_KVCACHE_LIMITS = {"page_multiple": 256, "strides": "rows"}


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
    out, lse = _attend(
        **trainable_arrays(q=q, k=k, v=v, alibi_slopes=alibi_slopes),
        scale=softmax_scale,
        causal=causal,
        window=open_sides("window_size", window_size),
        softcap=softcap,
        rung=rung,
    )
    out = in_library_of(q, out)
    return (out, in_library_of(q, lse), None) if return_attn_probs else out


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
    inputs = host_arrays(q=q, k=k_cache, v=v_cache, alibi_slopes=alibi_slopes)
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
        "scale": softmax_scale,
        "causal": causal,
        "window": open_sides("window_size", window_size),
        "softcap": softcap,
        "page_table": table,
        "kv_len": kv_len if k is None else kv_len + k.shape[1],
    }
    if leftpad is not None:
        starts = arguments.per_batch("cache_leftpad", leftpad, batch)
        options["mask"] = np.arange(capacity) >= np.reshape(starts, (-1, 1, 1, 1))

    if k is not None:
        # Nothing is written until the call is known to be valid.
        Problem(inputs["q"], inputs["k"], inputs["v"], layout="bshd", past_len="end", **options)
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
    out = foreign.like(q, out)
    return (out, foreign.like(q, lse)) if return_softmax_lse else out


def _attend(
    q: Any, k: Any, v: Any, alibi_slopes: Any, rung: str, **options: Any
) -> tuple[Any, Any]:
    options.update(layout="bshd", past_len="end")
    if alibi_slopes is not None:
        arrays = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes}
        if frameworks.following(arrays) is not None:
            options["bias"] = _dense_alibi(alibi_slopes, q, k)
        else:
            on_host = host_arrays(**arrays)
            slopes = arguments.real_array("alibi_slopes", on_host.pop("alibi_slopes"))
            options["bias"] = _alibi(slopes, Problem(**on_host, **options))
    out_dtype = same_dtype(q, rung)
    out, lse = attention(q, k, v, **options, out_dtype=out_dtype, return_lse=True, rung=rung)
    return out, foreign.namespace(lse).where(lse == -math.inf, math.inf, lse)


def _check_slopes(slopes: Any, batch: int, heads: int) -> None:
    if tuple(slopes.shape) != ((heads,) if slopes.ndim == 1 else (batch, heads)):
        raise ArgumentError(
            f"alibi_slopes has shape {tuple(slopes.shape)}; it must be (heads,) or (batch, heads)"
        )


def _dense_alibi(slopes: Any, q: Any, k: Any) -> Any:
    """The bias of `_alibi` in PyTorch or JAX, where no view can step backwards."""
    if q.ndim != 4 or k.ndim != 4:
        raise ArgumentError("q and k each need 4 axes: (batch, length, heads, dim)")
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    _check_slopes(slopes, batch, heads)
    is_torch = foreign.library_of(q) == "torch"
    library = foreign.namespace(q) if is_torch else sys.modules["jax"].numpy
    place = {"device": q.device} if is_torch else {}
    if isinstance(slopes, np.ndarray):
        slopes = library.asarray(slopes, **place)
    ahead = library.arange(keys, **place) - library.arange(keys - queries, keys, **place)[:, None]
    return -slopes[..., None, None] * library.asarray(abs(ahead), dtype=library.float32)


def _alibi(slopes: Array, problem: Problem) -> Array | None:
    """The ALiBi bias, `-slope * abs(j - (i + past_len))`, as (batch, heads, queries, keys).

    It depends only on `j - i`. So each head needs one line of numbers, and each query's row is a
    window of that line, one step to the left of the row before.
    """
    _check_slopes(slopes, problem.batch, problem.heads)
    if not problem.queries:
        return None
    ahead = np.arange(1 - problem.queries, problem.keys) - np.reshape(problem.past_len, (-1, 1, 1))
    line = (-slopes[..., None] * np.abs(ahead)).astype(F64 if problem.needs_float64 else F32)
    return sliding_window_view(line, problem.keys, axis=2)[:, :, ::-1]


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


def from_flash_attn_func(kernel: Kernel) -> Adapted:
    """Wrap a kernel with the signature of `flash_attn_func` for `check`."""

    def call(
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool = False,
        window: Any = None,
        softcap: float | None = None,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        options = _keywords(causal, window, softcap, scale)
        options |= given(return_attn_probs=return_lse or None)
        return _call_in_bshd(kernel, q, k, v, options, return_lse)

    return Adapted(call, "flash_attn_func", _SHAPES, "end", bshd=True)


def from_flash_attn_with_kvcache(kernel: Kernel, *, library_limits: bool = True) -> Adapted:
    """Wrap a kernel with the signature of `flash_attn_with_kvcache` for `check`.

    It is probed within FlashAttention 2's limits: pages in multiples of 256 keys, and a contiguous
    last axis. `check`'s own `limits` override each, and `library_limits=False` lifts both.
    """

    def call(
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool = False,
        window: Any = None,
        softcap: float | None = None,
        scale: float | None = None,
        kv_len: Any = None,
        page_table: Any = None,
        return_lse: bool = False,
    ) -> Any:
        options = _keywords(causal, window, softcap, scale)
        options |= given(
            cache_seqlens=kv_len, block_table=page_table, return_softmax_lse=return_lse or None
        )
        return _call_in_bshd(kernel, q, k, v, options, return_lse)

    limits = _KVCACHE_LIMITS if library_limits else {}
    return Adapted(call, "flash_attn_with_kvcache", _SHAPES, "end", bshd=True, limits=limits)


def _keywords(causal: bool, window: Any, softcap: Any, scale: Any) -> dict[str, Any]:
    """The options that both functions take, as FlashAttention spells them."""
    return given(
        softmax_scale=scale,
        causal=causal or None,
        window_size=window and negative_sides(window),
        softcap=softcap,
    )


def _call_in_bshd(
    kernel: Kernel, q: Any, k: Any, v: Any, options: dict[str, Any], return_lse: bool
) -> Any:
    returned = kernel(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), **options)
    if not return_lse:
        return returned.swapaxes(1, 2)
    lse = foreign.to_numpy(returned[1]).copy()
    lse[lse == np.inf] = -np.inf
    return returned[0].swapaxes(1, 2), foreign.like(q, lse)
