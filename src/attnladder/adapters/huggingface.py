"""An attention back end for Hugging Face `transformers`, for inference on the CPU."""

from typing import Any

from attnladder import foreign
from attnladder.adapters.adapted import refuse_dropout
from attnladder.api import attention

__all__ = ["register"]


def register() -> str:
    """Make `attn_implementation="attnladder"` known to `transformers`, and return that name."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register("attnladder", _forward)
    # Without a mask function of its name, a back end is given no mask, and padding is attended to.
    AttentionMaskInterface.register("attnladder", sdpa_mask)
    return "attnladder"


def _forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Any, None]:
    import torch

    refuse_dropout(dropout)
    if extras.get("output_attentions"):
        raise ValueError("output_attentions needs attn_implementation='eager': we never form P")
    mask, bias = None, extras.get("position_bias")
    if attention_mask is None:
        # The mask is left out only where it would be causal from the first key, or hide nothing.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(causal) and query.shape[2] > 1
    else:
        causal = False
        if attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            bias = attention_mask if bias is None else bias + attention_mask

    inputs = foreign.operands(
        q=query, k=key, v=value, mask=mask, bias=bias, sinks=extras.get("s_aux")
    )
    for name in "qkv":  # as bshd views, since that is the layout in which `out` is wanted
        inputs[name] = inputs[name].swapaxes(1, 2)
    out = attention(
        **inputs,
        scale=scaling,
        causal=causal,
        past_len=0,
        softcap=extras.get("softcap"),
        layout="bshd",
        threads=torch.get_num_threads(),
    )
    return foreign.like(query, out), None
