"""The mask that `transformers` builds for our back end.

Every model is written for the mask of `eager`: a dense array of 0 and the lowest float, which is
added to the scores. Many slice it, add to it, or use it in attention code of their own, so no other
form is safe to hand them. But it has queries x keys elements, and lets a kernel skip nothing.

So the model gets a stand-in, which becomes eager's mask the moment that any op touches it. If it
reaches our kernel untouched, as in most models, the kernel uses what the mask means instead.
"""

from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, sdpa_mask

from attnladder.reference.core.errors import RefusalError


class DeferredMask(torch.Tensor):  # type: ignore[misc]
    """Eager's mask, not yet built. It is causal from `past_len` unless `visible` is given."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # leaves only real ops to see

    def __new__(cls, request: dict[str, Any], visible: Any) -> Any:
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        dtype, device = request.get("dtype", torch.float32), request.get("device", "cpu")
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, request: dict[str, Any], visible: Any) -> None:
        # As integers, since a static cache goes on to change its offsets in place.
        self.past_len = int(request.get("q_offset", 0)) - int(request.get("kv_offset", 0))
        self.visible = visible
        self.built: Any = None

    @cached_property  # every layer asks
    def options(self) -> dict[str, Any]:
        """The same mask, as options of `attention`."""
        if self.visible is None:
            return {"causal": True, "past_len": self.past_len}
        # Padding on the left sees no key. Eager adds the lowest float to all of such a row's
        # scores, and so averages every key. Some models mix those rows into real tokens.
        empty = ~self.visible.any(dim=-1, keepdim=True)
        if not empty.any():
            return {"mask": self.visible}
        lowest = empty.to(self.dtype) * torch.finfo(self.dtype).min
        return {"mask": self.visible | empty, "bias": lowest}

    def build(self) -> Any:
        if self.built is None:
            lowest = torch.finfo(self.dtype).min
            hidden = torch.full(self.shape, lowest, dtype=self.dtype, device=self.device)
            if self.visible is None:
                self.built = hidden.triu_(self.past_len + 1)
            else:
                self.built = hidden.masked_fill_(self.visible, 0)
        return self.built

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.logical_not.default:  # 0 means "visible" here, and not "hidden"
            raise RefusalError(
                "this model reads its mask as booleans, so eager's mask, which attnladder gives "
                "it, would hide the wrong keys; use attn_implementation='sdpa'"
            )
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return op(*args, **kwargs)


def make_mask(**request: Any) -> Any:
    """What `eager_mask` would give: None if there is nothing to hide, or else its stand-in."""
    if torch.compiler.is_compiling():  # a trace could not follow the stand-in
        return eager_mask(**request)
    # `sdpa_mask` gives None both for "causal" and for "all visible", so allow only one of the two.
    if request.get("allow_is_bidirectional_skip"):
        visible = sdpa_mask(**request | {"allow_is_causal_skip": False})
        return None if visible is None else DeferredMask(request, visible)
    return DeferredMask(request, sdpa_mask(**request))


def as_options(mask: Any) -> dict[str, Any]:
    """The options of `attention` for whatever mask a model has passed on."""
    if isinstance(mask, DeferredMask):
        return dict(mask.options) if mask.built is None else {"bias": mask.built}
    if mask is None:
        return {}
    return {"mask" if mask.dtype == torch.bool else "bias": mask}
