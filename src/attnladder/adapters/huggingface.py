"""An attention back end for Hugging Face `transformers`, for inference on the CPU."""

import ctypes
from functools import cache
from typing import Any

from attnladder import foreign
from attnladder.adapters.adapted import refuse_dropout
from attnladder.optimized.cpu.simd import cpu
from attnladder.reference.problem import Problem
from attnladder.rungs import choose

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
    problem = Problem(
        **inputs,
        scale=scaling,
        causal=causal,
        past_len=0,
        softcap=extras.get("softcap"),
        layout="bshd",
        threads=torch.get_num_threads(),
    )
    rung = choose("auto", problem)
    decodes = rung.name == "cpu" and problem.queries == 1
    result = cpu(problem, team=_pytorch_team()) if decodes else rung.run(problem)
    return foreign.like(query, result.out.swapaxes(1, 2)), None


@cache
def _pytorch_team() -> int:
    """The entry to PyTorch's own threads, which are awake between its ops; 0 without OpenMP."""
    import torch

    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(entry or 0, ctypes.c_void_p).value or 0
