"""ONNX's `Attention` operator, opsets 23 to 25. The package `onnx` is not needed."""

from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import (
    Adapted,
    Kernel,
    given,
    host_arrays,
    mask_or_bias,
    negative_sides,
    one_mask,
    open_sides,
    same_dtype,
)
from attnladder.api import attention
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array
from attnladder.reference.exact import SCORE_STAGES, score_matrix
from attnladder.reference.problem import Problem

_DOUBLE = 11  # in TensorProto's numbering
_SOFTMAX_PRECISIONS = (1, 10, _DOUBLE, 16)


def onnx_attention(
    Q: Any,
    K: Any,
    V: Any,
    attn_mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    nonpad_kv_seqlen: Any = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int | None = None,
    rung: str = "auto",
) -> tuple[Any, Any, Any, Any]:
    """The operator's inputs in order, and its attributes as keywords.

    Returns `(Y, present_key, present_value, qk_matmul_output)`. The last is None unless a mode is
    given; it comes from `exact`, whatever the rung. The softmax is never narrower than f32.
    """
    inputs = host_arrays(
        Q=Q, K=K, V=V, attn_mask=attn_mask, past_key=past_key, past_value=past_value
    )
    if (past_key is None) != (past_value is None):
        raise ArgumentError("past_key and past_value must be given together")
    if past_key is not None and nonpad_kv_seqlen is not None:
        raise ArgumentError("nonpad_kv_seqlen cannot be used with past_key and past_value")
    if min(left_window_size, right_window_size) < -1:
        raise ArgumentError("a window size must be -1, which leaves its side open, or more")
    if softmax_precision not in (None, *_SOFTMAX_PRECISIONS):
        raise ArgumentError(
            f"softmax_precision is {softmax_precision}, not one of {_SOFTMAX_PRECISIONS}"
        )
    if qk_matmul_output_mode not in (None, *range(len(SCORE_STAGES))):
        raise ArgumentError(f"qk_matmul_output_mode is {qk_matmul_output_mode}; it must be 0 to 3")

    q = _split_heads("Q", inputs["Q"], "q_num_heads", q_num_heads)
    k, v = (_split_heads(name, inputs[name], "kv_num_heads", kv_num_heads) for name in "KV")
    past_len: int | str = 0 if nonpad_kv_seqlen is None else "end"
    if past_key is not None:
        k = _after_past("past_key", inputs["past_key"], k)
        v = _after_past("past_value", inputs["past_value"], v)
        past_len = past_key.shape[2]
    options: dict[str, Any] = {
        "scale": scale,
        "softcap": softcap,
        "causal": is_causal,
        "window": open_sides("the window", (left_window_size, right_window_size)),
        "past_len": past_len,
        "kv_len": foreign.to_numpy(nonpad_kv_seqlen),
        **mask_or_bias(None if attn_mask is None else _padded(inputs["attn_mask"], k.shape[2])),
    }

    rung = "exact" if softmax_precision == _DOUBLE and rung == "auto" else rung
    out = attention(q, k, v, **options, out_dtype=same_dtype(q, rung), rung=rung)
    if np.ndim(inputs["Q"]) == 3:
        batch, heads, queries, dim = out.shape
        out = out.swapaxes(1, 2).reshape(batch, queries, heads * dim)
    scores = None
    if qk_matmul_output_mode is not None:
        stage = SCORE_STAGES[qk_matmul_output_mode]
        scores = foreign.like(Q, score_matrix(Problem(q, k, v, **options), stage, out.dtype))
    return foreign.like(Q, out), foreign.like(Q, k), foreign.like(Q, v), scores


def _split_heads(name: str, value: Any, attribute: str, heads: int | None) -> Array:
    array = arguments.float_array(name, value)
    if array.ndim != 3:
        return arguments.operand(name, array, "bhsd")
    batch, length, hidden = array.shape
    if heads is None or heads < 1 or hidden % heads:
        raise ArgumentError(
            f"{name} has 3 axes, so {attribute} must divide {hidden}, but it is {heads}"
        )
    return array.reshape(batch, length, heads, hidden // heads).swapaxes(1, 2)


def _after_past(name: str, value: Any, new: Array) -> Array:
    past = arguments.operand(name, value, "bhsd")
    batch, heads, _, dim = new.shape
    if past.shape != (batch, heads, past.shape[2], dim):
        raise ArgumentError(
            f"{name} has shape {past.shape}; it must be ({batch}, {heads}, length, {dim})"
        )
    return np.concatenate([past, new], 2)


def _padded(attn_mask: Any, keys: int) -> Array:
    """A mask may stop short, even at one key, and then hides the rest."""
    mask = np.array(attn_mask, copy=None, ndmin=1)
    if mask.dtype != np.bool_:
        mask = arguments.float_array("attn_mask", mask)
    if mask.shape[-1] >= keys:
        return mask
    hidden = False if mask.dtype == np.bool_ else -np.inf
    rest = np.full((*mask.shape[:-1], keys - mask.shape[-1]), hidden, mask.dtype)
    return np.concatenate([mask, rest], -1)


def _split_keys(cache: Any, past: int) -> tuple[Any, Any]:
    """The first `past` rows of K or V, and the rest, each as a contiguous array of its library."""
    before, rest = np.split(foreign.to_numpy(cache), [past], axis=2)
    return foreign.like(cache, before.copy()), foreign.like(cache, rest.copy())


def from_onnx_attention(kernel: Kernel) -> Adapted:
    """Wrap a kernel with the signature of `onnx_attention` for `check`. It may return Y alone."""

    def call(
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool = False,
        window: Any = None,
        kv_len: Any = None,
        mask: Any = None,
        bias: Any = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> Any:
        options = given(
            attn_mask=one_mask(mask, bias),
            is_causal=int(causal) or None,
            scale=scale,
            softcap=softcap,
        )
        if window:
            options["left_window_size"], options["right_window_size"] = negative_sides(window)
        # ONNX has no past_len. Its queries stand at the end if it is given the count of keys, or
        # the keys before the first query as a past.
        past = k.shape[2] - q.shape[2] if causal or window else 0
        if kv_len is not None or past < 0:
            counts = np.full(
                len(q), k.shape[2] if kv_len is None else foreign.to_numpy(kv_len), np.int64
            )
            options["nonpad_kv_seqlen"] = foreign.like(q, counts)
        elif past:
            options["past_key"], k = _split_keys(k, past)
            options["past_value"], v = _split_keys(v, past)
        returned = kernel(q, k, v, **options)
        return returned[0] if isinstance(returned, tuple | list) else returned

    return Adapted(call, "ONNX's Attention", ("gqa", "v_dim", "batch_past_len"), "end")
