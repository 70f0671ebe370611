"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
import sys
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import (
    Adapted,
    given,
    mask_or_bias,
    one_mask,
    refuse_dropout,
    same_dtype,
)
from attnladder.api import attention
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.trial import Kernel


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    rung: str = "auto",
) -> Any:
    """PyTorch's function: leading axes broadcast, and causal is aligned top-left."""
    refuse_dropout(dropout_p)
    past_len = 0
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is not None and isinstance(attn_mask, biases.CausalBias):
        # It is a tensor only in name: its memory is uninitialised.
        if is_causal:
            raise ArgumentError("attn_mask is a CausalBias, so is_causal must be False")
        if attn_mask.variant == biases.CausalVariant.LOWER_RIGHT:
            past_len = attn_mask.seq_len_kv - attn_mask.seq_len_q
        attn_mask, is_causal = None, True
    q, k, v, mask = foreign.operands(
        query=query, key=key, value=value, attn_mask=attn_mask
    ).values()
    q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ArgumentError("query, key and value each need at least the axes (length, dim)")
    rank = max(q.ndim, k.ndim, v.ndim)
    q_heads, k_heads, v_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    heads = max(k_heads, v_heads) if q_heads == 1 else q_heads
    if not enable_gqa and {k_heads, v_heads} - {1, heads}:
        raise ArgumentError(
            f"query, key and value have {q_heads}, {k_heads} and {v_heads} heads; "
            "pass enable_gqa=True to group them"
        )
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = np.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])

    def four_axes(array: Array, own_heads: int) -> Array:
        shape = (*batch, own_heads, *array.shape[-2:])
        whole = array if array.shape == shape else np.broadcast_to(array, shape)
        return whole.reshape(math.prod(batch), *shape[-3:])

    if mask is not None:
        mask = np.array(mask, copy=None, ndmin=3)
        mask = four_axes(mask, mask.shape[-3])
    out = attention(
        four_axes(q, heads),
        four_axes(k, k_heads),
        four_axes(v, v_heads),
        scale=scale,
        causal=is_causal,
        past_len=past_len,
        out_dtype=same_dtype(q),
        rung=rung,
        **given(**mask_or_bias(mask)),
    )
    return foreign.like(query, out.reshape((*batch, *out.shape[1:])[-rank:]))


def from_sdpa(kernel: Kernel) -> Adapted:
    """Wrap a kernel with the signature of `scaled_dot_product_attention` for `check`."""

    def call(
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool = False,
        mask: Any = None,
        bias: Any = None,
        scale: float | None = None,
    ) -> Any:
        attn_mask = one_mask(mask, bias)
        if causal and attn_mask is not None:  # PyTorch's backends differ on taking both
            keep = np.tri(q.shape[2], k.shape[2], dtype=bool)
            keep = keep if mask is None else keep & foreign.to_numpy(mask)
            attn_mask, causal = one_mask(foreign.like(q, keep), bias), False
        grouped = not q.shape[1] == k.shape[1] == v.shape[1]
        options = given(
            attn_mask=attn_mask, is_causal=causal or None, scale=scale, enable_gqa=grouped or None
        )
        return kernel(q, k, v, **options)

    features = "causal", "mask", "bias", "scale", "gqa", "v_heads", "v_dim"
    return Adapted(call, "scaled_dot_product_attention", features, "start")
