"""The rules of ONNX's `Attention` and `RotaryEmbedding`."""

import math

from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.frontends.arrays import layers, lookups
from attnladder.reference.ir.frontends.arrays.rearranging import (
    concatenate,
    merge_axes,
    pad,
    reshape,
    sliced,
    split_axis,
    swap_axes,
    unsqueeze,
)
from attnladder.reference.ir.frontends.arrays.traced import Operand, Traced, apply, cast, full
from attnladder.reference.ir.frontends.onnx.onnx_arithmetic import element_numbered
from attnladder.reference.ir.frontends.signatures import Call, Table


def _with_heads(x: Traced, heads: int) -> Traced:
    """(batch, heads, length, head size), from that or from (batch, length, heads * head size)."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1:
        raise Invalid("it needs tensors with four axes, or with three and a count of heads")
    return swap_axes(split_axis(x, -1, [heads, -1]), 1, 2)


def _shaped_as(original: Traced, x: Traced) -> Traced:
    return x if original.rank == 4 else merge_axes(swap_axes(x, 1, 2), 2, 3)


def attention(
    call: Call,
    query: Traced,
    key: Traced,
    value: Traced,
    mask: Traced | None = None,
    past_key: Traced | None = None,
    past_value: Traced | None = None,
    nonpad_kv_seqlen: Traced | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[Traced, ...]:
    """Returns the result, all of K and of V, and the scores at the stage that the mode names."""
    q = _with_heads(query, q_num_heads)
    k, v = _with_heads(key, kv_num_heads), _with_heads(value, kv_num_heads)
    past_len: Operand = 0
    if past_key and past_value:
        past_len = past_key.size(2)
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)

    stages = [scores := layers.scaled_scores(q, k, scale)]
    stages.append(scores := apply("tanh", scores / softcap) * softcap if softcap else scores)
    if mask:
        scores = layers.masked(scores, _for_every_key(mask, scores))
    row, column = layers.positions(scores)
    if nonpad_kv_seqlen:
        kv_len = reshape(nonpad_kv_seqlen, [-1, 1, 1, 1])
        scores, past_len = layers.masked(scores, column < kv_len), kv_len - q.size(2)
    position = row if past_len == 0 else row + past_len
    if is_causal:
        scores = layers.masked(scores, column <= position)
    if right_window_size >= 0:
        scores = layers.masked(scores, column <= position + right_window_size)
    if left_window_size >= 0:
        scores = layers.masked(scores, column >= position - left_window_size)
    stages.append(scores)
    if softmax_precision is not None:
        scores = cast(scores, element_numbered(softmax_precision))
    stages.append(layers.in_f32(layers.safe_softmax, scores, -1))

    if qk_matmul_output_mode not in range(len(stages)):
        raise Invalid(f"there is no qk_matmul_output_mode {qk_matmul_output_mode}")
    out = _shaped_as(query, cast(layers.weighted_values(stages[-1], v), q.element))
    return out, k, v, cast(stages[qk_matmul_output_mode], q.element)


def _for_every_key(mask: Traced, scores: Traced) -> Traced:
    """A mask that is too short hides the keys after it."""
    own, keys = mask.size(-1), scores.size(-1)
    if not isinstance(own, int) or not isinstance(keys, int) or own >= keys:
        return mask
    hidden = full(mask.tracer, [], -math.inf if mask.element.is_float else 0, mask.element)
    return pad(mask, hidden, [0] * mask.rank, [0] * (mask.rank - 1) + [keys - own])


def rotary_embedding(
    call: Call,
    given: Traced,
    cos: Traced,
    sin: Traced,
    position_ids: Traced | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Traced:
    """It turns pairs of channels: neighbours if `interleaved`, and otherwise the two halves."""
    x = _with_heads(given, num_heads)
    turned = rotary_embedding_dim or x.size(-1)
    if position_ids:
        cos, sin = lookups.take(cos, 0, position_ids), lookups.take(sin, 0, position_ids)
    cos, sin = unsqueeze(cos, 1), unsqueeze(sin, 1)
    if interleaved:
        first, second = sliced(x, -1, 0, turned, 2), sliced(x, -1, 1, turned, 2)
    else:
        first, second = sliced(x, -1, 0, turned // 2), sliced(x, -1, turned // 2, turned)
    pairs = [cos * first - sin * second, sin * first + cos * second]
    if interleaved:
        pairs = [merge_axes(concatenate([unsqueeze(each, -1) for each in pairs], -1), -2, -1)]
    return _shaped_as(given, concatenate([*pairs, sliced(x, -1, turned)], -1))


RULES: Table = {"Attention": attention, "RotaryEmbedding": rotary_embedding}
