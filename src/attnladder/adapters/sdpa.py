"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
import sys
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import (
    Adapted,
    Kernel,
    given,
    host_arrays,
    mask_or_bias,
    one_mask,
    refuse_dropout,
    same_dtype,
)
from attnladder.api import attention
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array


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
    q, k, v, mask = host_arrays(query=query, key=key, value=value, attn_mask=attn_mask).values()
    if min(np.ndim(q), np.ndim(k), np.ndim(v)) < 2:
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
        try:
            batch = np.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except ValueError:
            raise ArgumentError(
                f"the leading axes of query, key and value do not broadcast: {q.shape}, {k.shape} "
                f"and {v.shape}"
            ) from None

    def four_axes(name: str, array: Array, own_heads: int) -> Array:
        """The array with all of its leading axes folded into one batch."""
        shape = (*batch, own_heads, *array.shape[-2:])
        if array.shape != shape:
            array = arguments.broadcast(name, array, shape, "..., heads, rows, columns")
        return array.reshape(math.prod(batch), *shape[-3:])

    if mask is not None:
        mask = np.array(mask, copy=None, ndmin=3)
        mask = four_axes("attn_mask", mask, mask.shape[-3])
    out = attention(
        four_axes("query", q, heads),
        four_axes("key", k, k_heads),
        four_axes("value", v, v_heads),
        scale=scale,
        causal=is_causal,
        past_len=past_len,
        out_dtype=same_dtype(q),
        rung=rung,
        **given(**mask_or_bias(mask)),
    )
    unfolded = (*batch, *out.shape[1:])
    return foreign.like(query, out.reshape(unfolded[-rank:]))  # 2-D inputs have no axis of heads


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

    return Adapted(call, "scaled_dot_product_attention", ("gqa", "v_heads", "v_dim"), "start")
