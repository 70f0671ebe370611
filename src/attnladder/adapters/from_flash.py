"""Kernels with FlashAttention 2's signatures, wrapped for `check`. flash.py has the conventions."""

from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import Adapted, Kernel, given, negative_sides
from attnladder.adapters.flash import lse_shift, packed_positions

_SHAPES = "gqa", "v_dim", "batch_past_len"
# FlashAttention 2 copies a Q, K or V whose last axis is not contiguous, but refuses such a cache.
_CACHE_LIMITS = {"page_multiple": 256, "strides": "rows"}


def from_flash_attn_func(kernel: Kernel) -> Adapted:
    """Wrap a kernel with the signature of `flash_attn_func` for `check`."""

    def call(q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: Any) -> Any:
        keywords = _keywords(**options) | given(return_attn_probs=return_lse or None)
        return _call_in_bshd(kernel, (q, k, v), keywords, options, return_lse)

    return Adapted(call, "flash_attn_func", _SHAPES, "end", bshd=True, takes=_OPTIONS)


def from_flash_attn_with_kvcache(kernel: Kernel, *, library_limits: bool = True) -> Adapted:
    """Wrap a kernel with the signature of `flash_attn_with_kvcache` for `check`.

    It is probed within FlashAttention 2's limits: pages in multiples of 256 keys, and a contiguous
    last axis. `check`'s own `limits` override each, and `library_limits=False` lifts both.
    """

    def call(q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: Any) -> Any:
        keywords = _keywords(**options) | given(
            cache_seqlens=options.get("kv_len"), return_softmax_lse=return_lse or None
        )
        return _call_in_bshd(kernel, (q, k, v), keywords, options, return_lse)

    limits, takes = _CACHE_LIMITS if library_limits else {}, (*_OPTIONS, "kv_len", "page_table")
    return Adapted(call, "flash_attn_with_kvcache", _SHAPES, "end", True, limits, takes)


def from_flash_attn_varlen_func(kernel: Kernel, *, library_limits: bool = True) -> Adapted:
    """Wrap a kernel with the signature of `flash_attn_varlen_func`, with the same limits."""

    def call(q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: Any) -> Any:
        q_starts = foreign.to_numpy(options["cu_seqlens_q"])
        if (cu_seqlens_k := options.get("cu_seqlens_k")) is None:
            sums = np.cumsum([0, *foreign.to_numpy(options["kv_len"])], dtype=np.int32)
            cu_seqlens_k = foreign.like(options["cu_seqlens_q"], sums)
        kv_len = np.diff(foreign.to_numpy(cu_seqlens_k))
        longest = int(np.diff(q_starts).max()), int(kv_len.max())
        keywords = _keywords(**options) | given(return_attn_probs=return_lse or None)
        returned = kernel(q, k, v, options["cu_seqlens_q"], cu_seqlens_k, *longest, **keywords)
        if not return_lse:
            return returned
        places = packed_positions(q_starts, kv_len, len(q))
        return returned[0], _our_lse(returned[1], options, longest[1], *places)

    limits = {**(_CACHE_LIMITS if library_limits else {}), "always": ("varlen",)}
    takes = *_OPTIONS, "layout", "cu_seqlens_q", "cu_seqlens_k", "kv_len", "page_table"
    return Adapted(call, "flash_attn_varlen_func", _SHAPES, "end", False, limits, takes)


_OPTIONS = "causal", "window", "softcap", "scale", "alibi", "return_lse"


def _keywords(**options: Any) -> dict[str, Any]:
    """The options that the functions share, as FlashAttention spells them."""
    window = options.get("window")
    return given(
        softmax_scale=options.get("scale"),
        causal=options.get("causal") or None,
        window_size=window and negative_sides(window),
        softcap=options.get("softcap"),
        alibi_slopes=options.get("alibi"),
        block_table=options.get("page_table"),
    )


def _call_in_bshd(
    kernel: Kernel, qkv: Any, keywords: dict[str, Any], options: dict[str, Any], return_lse: bool
) -> Any:
    returned = kernel(*(array.swapaxes(1, 2) for array in qkv), **keywords)
    if not return_lse:
        return returned.swapaxes(1, 2)
    queries, keys = qkv[0].shape[2], qkv[1].shape[2]
    keys *= options["page_table"].shape[1] if "page_table" in options else 1
    ends = np.reshape(foreign.to_numpy(options.get("kv_len", keys)), (-1, 1))
    positions = ends + np.arange(-queries, 0)
    return returned[0].swapaxes(1, 2), _our_lse(returned[1], options, keys, positions)


def _our_lse(theirs: Any, options: dict[str, Any], *where: Any) -> Any:
    lse = foreign.to_numpy(theirs)
    if (slopes := options.get("alibi")) is not None:
        band = {name: options.get(name) for name in ("causal", "window")}
        lse = lse - lse_shift(lse, foreign.to_numpy(slopes), band, *where)
    return foreign.like(theirs, np.where(lse == np.inf, -np.inf, lse))
