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
    in_library_of,
    mask_or_bias,
    one_mask,
    refuse_dropout,
    same_dtype,
    trainable_arrays,
)
from attnladder.api import attention
from attnladder.reference.core.errors import ArgumentError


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
    arrays = trainable_arrays(query=query, key=key, value=value, attn_mask=attn_mask)
    q, k, v, mask = arrays.values()
    if any(x is None or x.ndim < 2 for x in (q, k, v)):
        raise ArgumentError("query, key and value each need at least the axes (length, dim)")
    rank = max(q.ndim, k.ndim, v.ndim)
    q_heads, k_heads, v_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    heads = max(k_heads, v_heads) if q_heads == 1 else q_heads
    if not enable_gqa and any(own != 1 and own != heads for own in (k_heads, v_heads)):
        raise ArgumentError(
            f"query, key and value have {q_heads}, {k_heads} and {v_heads} heads; "
            "pass enable_gqa=True to group them"
        )
    batch = _broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    if batch is None:
        raise ArgumentError(
            f"the leading axes of query, key and value do not broadcast: {tuple(q.shape)}, "
            f"{tuple(k.shape)} and {tuple(v.shape)}"
        )
    if mask is not None and mask.ndim > 3:
        if _broadcast_shapes(mask.shape[:-3], batch) != batch:
            raise ArgumentError(
                f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to the leading "
                f"axes {batch}"
            )
        is_shared = math.prod(mask.shape[:-3]) == 1  # then its gradient stays as small as it is
        mask = mask.reshape(mask.shape[-3:]) if is_shared else _folded(mask, batch, mask.shape[-3])
    q, k, v = _folded(q, batch, heads), _folded(k, batch, k_heads), _folded(v, batch, v_heads)

    options: dict[str, Any] = {"causal": is_causal, "past_len": past_len, **mask_or_bias(mask)}
    options |= {"scale": scale, "out_dtype": same_dtype(q, rung), "rung": rung}
    if foreign.library_of(q) == "torch" and q.stride(1) < q.stride(2):
        # The heads were split from a projection, so the caller will want to join them again.
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        out = attention(q, k, v, layout="bshd", **options).swapaxes(1, 2)
    else:
        out = attention(q, k, v, **options)
    unfolded = (*batch, *out.shape[1:])
    return in_library_of(query, out.reshape(unfolded[-rank:]))  # 2-D inputs have no axis of heads


def _broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if they do not broadcast. NumPy's function cannot take a compiler's symbolic sizes."""
    sizes = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size != 1 and size != sizes[axis]:
                return None
    return tuple(sizes)


def _folded(array: Any, batch: tuple[int, ...], heads: int) -> Any:
    """The array with all of its leading axes folded into one batch."""
    shape = (*batch, heads, *array.shape[-2:])
    if array.shape != shape:
        array = foreign.namespace(array).broadcast_to(array, shape)
    return array if len(batch) == 1 else array.reshape(math.prod(batch), *shape[-3:])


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
