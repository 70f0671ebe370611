"""FlashInfer's two wrappers for a paged cache: `plan` takes a batch, and `run` one layer's arrays.

Request `b` has the pages `indices[indptr[b]:indptr[b + 1]]`, of which the last holds
`last_page_len[b]` keys. Its last query stands at its last key. lse is (tokens, heads), in base 2.
"""

import math
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import Adapted, given, host_arrays, same_dtype
from attnladder.api import attention
from attnladder.reference.core import arguments, sequences
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError, RefusalError
from attnladder.reference.core.formats import Array

# These choose a kernel, a buffer or a stream, or repeat what the arrays say.
_NO_EFFECT = frozenset(
    {"use_fp16_qk_reduction", "non_blocking", "fixed_split_size", "disable_split_kv", "enable_pdl"}
    | {"q_data_type", "kv_data_type", "data_type", "rope_scale", "rope_theta"}
)
_LIMITS = {"always": ("varlen", "paged"), "strides": "rows", "empty_rows": False}


class _Wrapper:
    def __init__(
        self,
        float_workspace_buffer: Any = None,
        kv_layout: str = "NHD",
        *buffers_and_kernels: Any,
        rung: str = "auto",
        **buffers_and_kernels_by_name: Any,
    ) -> None:
        """Only `kv_layout` matters here: a page is (keys, heads, dim), or with "HND" swapped."""
        self._heads_first, self._rung = _is_heads_first(kv_layout), rung
        self._options: dict[str, Any] | None = None

    def _plan(
        self,
        qo_indptr: Any,
        pages: tuple[Any, Any, Any],
        sizes: tuple[int, int, int, int],
        *,
        custom_mask: Any = None,
        causal: bool,
        pos_encoding_mode: str = "NONE",
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        o_data_type: Any = None,
        **others: Any,
    ) -> None:
        _refuse_others(others)
        table, kv_len = _page_table(*pages, page_size=sizes[3])
        starts = np.array(sequences.offsets("qo_indptr", foreign.to_numpy(qo_indptr)))
        if len(starts) != len(table) + 1:
            raise ArgumentError(
                f"qo_indptr has {len(starts) - 1} requests, but the pages' indptr has {len(table)}"
            )
        q_len = np.diff(starts)
        options = {
            "layout": "thd",
            "cu_seqlens_q": starts,
            "page_table": table,
            "kv_len": kv_len,
            "past_len": kv_len - q_len,
            "causal": causal and custom_mask is None,
            "window": None if window_left < 0 else (window_left, None),
            "scale": sm_scale,
            "softcap": logits_soft_cap,
            "out_dtype": o_data_type,
        }
        if custom_mask is not None:
            options["mask"] = _dense_mask(custom_mask, q_len, kv_len, table.shape[1] * sizes[3])
        if pos_encoding_mode == "ALIBI":
            options |= _alibi(sizes[0], options, q_len)
        elif pos_encoding_mode != "NONE":
            raise RefusalError(f"pos_encoding_mode is {pos_encoding_mode!r}; give NONE or ALIBI")
        self._sizes, self._options = sizes, options

    def run(
        self,
        q: Any,
        paged_kv_cache: Any,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Any = None,
        lse: Any = None,
        return_lse: bool = False,
        sinks: Any = None,
        **others: Any,
    ) -> Any:
        """The cache is a pair (K, V) of pools, or one array whose axis 1 tells the two apart."""
        _refuse_others(others)
        if self._options is None:
            raise ArgumentError("call plan before run")
        arrays = host_arrays(q=q, **self._pools(paged_kv_cache), sinks=sinks)
        self._check_sizes(arrays["q"], arrays["k"])
        descales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
        options: dict[str, Any] = self._options | descales
        options["out_dtype"] = options["out_dtype"] or same_dtype(arrays["q"], self._rung)
        found, logs = attention(**arrays, **options, return_lse=True, rung=self._rung)

        if "alibi" in options:  # FlashInfer's bias is ours plus slope * past_len
            starts = options["cu_seqlens_q"]
            past_len = np.repeat(options["past_len"], np.diff(starts))
            logs[:, starts[0] : starts[-1]] += options["alibi"][:, None] * past_len
        found = _into(out, "out", foreign.like(q, found))
        if not return_lse:
            return found
        return found, _into(lse, "lse", foreign.like(q, np.ascontiguousarray(logs.T / math.log(2))))

    def _pools(self, cache: Any) -> dict[str, Any]:
        if not isinstance(cache, tuple | list):
            if np.ndim(foreign.to_numpy(cache)) != 5 or cache.shape[1] != 2:
                raise ArgumentError("paged_kv_cache must be a pair, or have 5 axes and 2 in axis 1")
            cache = cache[:, 0], cache[:, 1]
        if len(cache) != 2 or any(pool.ndim != 4 for pool in cache):
            raise ArgumentError("paged_kv_cache must be a pair of pools with 4 axes each")
        k, v = (pool.swapaxes(1, 2) if self._heads_first else pool for pool in cache)
        return {"k": k, "v": v}

    def _check_sizes(self, q: Array, k: Array) -> None:
        heads, kv_heads, dim, page_size = self._sizes
        if q.shape[1:] != (heads, dim):
            raise ArgumentError(f"q has shape {q.shape}; the plan is for (tokens, {heads}, {dim})")
        if k.shape[1:] != (page_size, kv_heads, dim):
            raise ArgumentError(
                f"with kv_layout {'HND' if self._heads_first else 'NHD'}, paged_kv_cache has pages "
                f"of {k.shape[1]} keys and {k.shape[2]} heads of {k.shape[3]}; the plan is for "
                f"{page_size} keys and {kv_heads} heads of {dim}"
            )


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    """Request `b` has the queries `q[qo_indptr[b]:qo_indptr[b + 1]]`."""

    def plan(
        self,
        qo_indptr: Any,
        paged_kv_indptr: Any,
        paged_kv_indices: Any,
        paged_kv_last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Any = None,
        packed_custom_mask: Any = None,
        causal: bool = False,
        **options: Any,
    ) -> None:
        self._plan(
            qo_indptr,
            (paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            (num_qo_heads, num_kv_heads, head_dim_qk, page_size),
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            causal=causal,
            **options,
        )


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    """Request `b` has the one query `q[b]`."""

    def plan(
        self,
        indptr: Any,
        indices: Any,
        last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        **options: Any,
    ) -> None:
        sizes = num_qo_heads, num_kv_heads, head_dim, page_size
        pages = indptr, indices, last_page_len
        self._plan(np.arange(len(indptr)), pages, sizes, causal=True, **options)


def _is_heads_first(kv_layout: str) -> bool:
    if kv_layout not in ("NHD", "HND"):
        raise ArgumentError(f"kv_layout is {kv_layout!r}; it must be 'NHD' or 'HND'")
    return kv_layout == "HND"


def _refuse_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is not None and name not in _NO_EFFECT:
            raise RefusalError(f"this stand-in for FlashInfer takes no {name}")


def _page_table(
    indptr: Any, indices: Any, last_page_len: Any, page_size: int
) -> tuple[Array, Array]:
    """A row of pages for each request, and its count of keys."""
    page_size = arguments.positive_integer("page_size", page_size)
    indptr, indices, last = host_arrays(
        indptr=indptr, indices=indices, last_page_len=last_page_len
    ).values()
    if indices.ndim != 1 or (indices.dtype.kind not in "iu" and indices.size):
        raise ArgumentTypeError("the pages' indices must be a vector of integers")
    counts = np.array(sequences.packed_lengths("indptr", indptr, "indices", len(indices)), np.int64)
    last = np.array(arguments.per_batch("last_page_len", last, len(counts)), np.int64)
    for request in np.flatnonzero((counts > 0) & ((last < 1) | (last > page_size)))[:1]:
        raise ArgumentError(
            f"last_page_len[{request}] is {last[request]}; it must be from 1 to {page_size}"
        )
    table = np.zeros((len(counts), counts.max(initial=0)), np.int64)
    table[np.arange(table.shape[1]) < counts[:, None]] = indices[indptr[0] : indptr[-1]]
    return table, np.where(counts > 0, (counts - 1) * page_size + last, 0)


def _dense_mask(flat: Any, q_len: Array, kv_len: Array, capacity: int) -> Array:
    """From each request's (queries, keys) mask, laid end to end."""
    flat = arguments.as_array("custom_mask", foreign.to_numpy(flat))
    if flat.shape != (size := int(q_len @ kv_len),):
        raise ArgumentError(f"custom_mask has shape {flat.shape}; these requests need ({size},)")
    i, j = np.ogrid[: q_len.max(initial=0), :capacity]
    mask = np.asarray((i < q_len[:, None, None]) & (j < kv_len[:, None, None]))
    mask[mask.copy()] = flat
    return mask[:, None]


def _alibi(heads: int, options: dict[str, Any], q_len: Array) -> dict[str, Any]:
    """FlashInfer adds `slope * (j - i)`, with no abs, and has the slopes of the ALiBi paper."""
    if options["softcap"] or (options["window"] and not options["causal"]):
        raise RefusalError(
            "ALIBI is taken without logits_soft_cap, and with a window only if causal"
        )
    whole = 1 << (heads.bit_length() - 1)  # the heads beyond a power of two fall in between
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    # Where the queries stand behind every key that they see, abs changes nothing.
    past_len = options["past_len"] + (0 if options["causal"] else q_len)
    return {"alibi": 2.0 ** (-8 * steps / whole), "past_len": past_len}


def _into(buffer: Any, name: str, result: Any) -> Any:
    if buffer is None:
        return result
    if tuple(buffer.shape) != tuple(result.shape):
        raise ArgumentError(f"{name} has shape {tuple(buffer.shape)}, not {tuple(result.shape)}")
    buffer[...] = result
    return buffer


def from_flashinfer_prefill(wrapper: Any, kv_layout: str = "NHD") -> Adapted:
    """Wrap a `BatchPrefillWithPagedKVCacheWrapper`, made with this `kv_layout`, for `check`."""

    def call(
        q: Any,
        k: Any,
        v: Any,
        *,
        layout: str,
        cu_seqlens_q: Any,
        page_table: Any,
        kv_len: Any,
        causal: bool = False,
        window: Any = None,
        softcap: float | None = None,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        options = _keywords(q, k, window, softcap, scale) | given(causal=causal or None)
        wrapper.plan(cu_seqlens_q, *_pages_and_sizes(q, k, page_table, kv_len), **options)
        return _run(wrapper, heads_first, q, k, v, return_lse)

    heads_first, limits = _is_heads_first(kv_layout), _LIMITS | {"window_sides": "left"}
    return Adapted(call, "FlashInfer's prefill", _SHAPES, "end", limits=limits)


def from_flashinfer_decode(wrapper: Any, kv_layout: str = "NHD") -> Adapted:
    """Wrap a `BatchDecodeWithPagedKVCacheWrapper`, made with this `kv_layout`, for `check`."""

    def call(
        q: Any,
        k: Any,
        v: Any,
        *,
        layout: str,
        cu_seqlens_q: Any,
        page_table: Any,
        kv_len: Any,
        causal: bool = False,  # the one query stands at the last key, so this hides none
        window: Any = None,
        softcap: float | None = None,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        options = _keywords(q, k, window, softcap, scale)
        wrapper.plan(*_pages_and_sizes(q, k, page_table, kv_len), **options)
        return _run(wrapper, heads_first, q, k, v, return_lse)

    heads_first, limits = _is_heads_first(kv_layout), _LIMITS | {"max_queries": 1}
    return Adapted(call, "FlashInfer's decode", _SHAPES, "end", limits=limits)


_SHAPES = "varlen", "gqa", "batch_past_len"


def _keywords(q: Any, k: Any, window: Any, softcap: Any, scale: Any) -> dict[str, Any]:
    options = given(window_left=window and window[0], logits_soft_cap=softcap, sm_scale=scale)
    return {"q_data_type": q.dtype, "kv_data_type": k.dtype, **options}


def _pages_and_sizes(q: Any, k: Any, page_table: Any, kv_len: Any) -> tuple[Any, ...]:
    table, lengths = foreign.to_numpy(page_table), foreign.to_numpy(kv_len)
    _, page_size, kv_heads, dim = k.shape
    counts = -(-lengths // page_size)
    indices = table[np.arange(table.shape[1]) < counts[:, None]]
    pages = np.cumsum([0, *counts]), indices, lengths - (counts - 1) * page_size
    as_given = (foreign.like(page_table, array.astype(np.int32)) for array in pages)
    return *as_given, q.shape[1], kv_heads, dim, page_size


def _run(wrapper: Any, heads_first: bool, q: Any, k: Any, v: Any, return_lse: bool) -> Any:
    if heads_first:  # in memory too
        k, v = (foreign.like(x, foreign.to_numpy(x).swapaxes(1, 2).copy()) for x in (k, v))
    if not return_lse:
        return wrapper.run(q, (k, v))
    out, lse = wrapper.run(q, (k, v), return_lse=True)
    return out, lse.T * math.log(2)
