"""Attention as an op of PyTorch or JAX, which they can differentiate, compile and batch.

A call that neither library is following skips all this, since an op costs more than a short call.
"""

import sys
from collections.abc import Mapping
from typing import Any


def following(given: dict[str, Any]) -> Any:
    """The module here for the library that is following a call's arguments, or None.

    Its `attend(rung, given)` returns what `api.compute` does.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(given["q"], torch.Tensor):
        if _pytorch_follows(torch, given):
            from attnladder.frameworks import torch_ops

            return torch_ops
    elif jax_follows(given):
        from attnladder.frameworks import jax_ops

        return jax_ops
    return None


def jax_follows(given: Mapping[str, Any]) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in given.values())


def _pytorch_follows(torch: Any, given: dict[str, Any]) -> bool:
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()  # as under `make_fx`, or with fake tensors
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or given["q"].is_meta
    ):
        return True
    return torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad for value in given.values()
    )
