"""What `migraphx.attention` means, spelled in the dialect's other ops.

rocMLIR does the same to run it on the host. K arrives transposed, and nothing scales the scores
but the op's region.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type

INDEX = "si32"


@dataclass(frozen=True)
class Attention:
    """The op's operands and features, once they are checked."""

    q: Value
    k: Value
    v: Value
    region_inputs: list[Value]
    last_key: Value | None  # its `currentSeqLen`, which is an index and not a count
    past_len: Value | None  # its `prefixOffset`
    causal: bool
    window: int | None  # how many keys before `last_key` are visible, to every row alike
    splits: int | None
    softmax_element: str


class _Builder:
    def __init__(self, source: Op) -> None:
        self.location = source.location
        self.ops: list[Op] = []

    def op(
        self, name: str, *operands: Value, shape: Sequence[int], element: str, **attributes: Any
    ) -> Value:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.ops.append(Op(f"migraphx.{name}", self.location, list(operands), attributes))
        return self.ops[-1].add_result(Type(element, tuple(shape), True, strides))

    def like(self, name: str, *operands: Value, **attributes: Any) -> Value:
        """An op whose result is typed as its last operand."""
        type = operands[-1].type
        given: dict[str, Any] = {"shape": type.static_shape, "element": type.element} | attributes
        return self.op(name, *operands, **given)

    def convert(self, value: Value, element: str) -> Value:
        same = value.type.dtype == Type(element).dtype
        return value if same else self.like("convert", value, element=element)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        same = value.type.shape == tuple(shape)
        return value if same else self.like("reshape", value, shape=shape, dims=list(shape))

    def expand(self, value: Value, aligned: Sequence[int], shape: Sequence[int]) -> Value:
        """Reshape to `aligned`, then repeat its axes of length 1 up to `shape`."""
        value = self.reshape(value, aligned)
        return self.like("multibroadcast", value, shape=shape, out_lens=list(shape))

    def literal(self, data: Array, element: str, shape: Sequence[int]) -> Value:
        type = Type(element, data.shape, is_tensor=True)
        constant = Constant(np.broadcast_to(data.astype(type.dtype), data.shape), type)
        value = self.op("literal", shape=data.shape, element=element, value=constant)
        return self.expand(value, [1] * (len(shape) - data.ndim) + list(data.shape), shape)

    def count(self, own: Sequence[int], shape: Sequence[int]) -> Value:
        """0, 1, 2, ... in the shape `own`, repeated up to `shape`."""
        numerics.make_room(own, np.dtype(np.int64))
        return self.literal(np.arange(math.prod(own)).reshape(own), INDEX, shape)

    def dot(self, a: Value, b: Value, element: str) -> Value:
        shape = (*a.type.static_shape[:-1], b.type.static_shape[-1])
        return self.op(
            "dot" if a.type.is_float else "quant_dot", a, b, shape=shape, element=element
        )


def decompose(op: Op, attention: Attention) -> list[Op]:
    """The ops that replace `op`. They take over its results and the ops of its region."""
    build = _Builder(op)
    q, k, v = attention.q, attention.k, attention.v
    k, v = (_for_each_head(build, x, q.type.static_shape[:-2]) for x in (k, v))
    if attention.splits:
        q, k, v = _split(build, q, k, v, attention.splits)

    scores = build.dot(q, k, q.type.element if q.type.is_float else "i32")
    region = op.regions[0]
    if region.ops and region.yielded:
        given = dict(zip(region.arguments, [scores, *attention.region_inputs], strict=True))
        for inner in region.ops:
            inner.operands = [given.get(value, value) for value in inner.operands]
        build.ops += region.ops[:-1]
        (scores,) = region.yielded
    scores = _masked(build, build.convert(scores, attention.softmax_element), attention)

    if len(op.results) == 1:
        probs, lse = build.like("softmax", scores, axis=len(scores.type.shape) - 1), []
    else:
        probs, row_lse = _softmax_and_lse(build, scores)
        row_lse = build.reshape(row_lse, op.results[1].type.static_shape)
        lse = [build.convert(row_lse, op.results[1].type.element)]
    out = build.dot(build.convert(probs, v.type.element), v, op.result.type.element)
    for made, result in zip([out, *lse], op.results, strict=True):
        assert made.producer is not None
        made.producer.results, result.producer = [result], made.producer
    return build.ops


def _for_each_head(build: _Builder, value: Value, heads: tuple[int, ...]) -> Value:
    """Grouped heads: each of K's or V's serves a run of Q's."""
    *own, rows, columns = value.type.static_shape
    if tuple(own) == heads:
        return value
    aligned = [size for count in own for size in (count, 1)]
    repeated = [
        size for count, all in zip(own, heads, strict=True) for size in (count, all // count)
    ]
    value = build.expand(value, [*aligned, rows, columns], [*repeated, rows, columns])
    return build.reshape(value, [*heads, rows, columns])


def _split(build: _Builder, q: Value, k: Value, v: Value, splits: int) -> tuple[Value, ...]:
    """Flash decoding: each run of keys is an attention of its own, on a new batch axis."""
    *batch, rows, dim = q.type.static_shape
    keys, axis = k.type.static_shape[-1] // splits, len(batch)
    return (
        build.expand(q, [*batch, 1, rows, dim], [*batch, splits, rows, dim]),
        build.like(
            "transpose",
            build.reshape(k, [*batch, dim, splits, keys]),
            shape=[*batch, splits, dim, keys],
            permutation=[*range(axis), axis + 1, axis, axis + 2],
        ),
        build.reshape(v, [*batch, splits, keys, v.type.static_shape[-1]]),
    )


def _masked(build: _Builder, scores: Value, attention: Attention) -> Value:
    shape = scores.type.static_shape
    if not (attention.causal or attention.last_key):
        return scores

    def per_head(value: Value) -> Value:
        own = value.type.static_shape
        return build.expand(value, own + (1,) * (len(shape) - len(own)), shape)

    key = build.count([attention.splits, 1, shape[-1]] if attention.splits else shape[-1:], shape)
    hidden = []  # pairs (a, b), each hiding the keys where a > b
    if attention.causal:
        row = build.count([shape[-2], 1], shape)
        past_len = attention.past_len
        hidden.append((key, build.like("add", per_head(past_len), row) if past_len else row))
    if attention.last_key:
        last_key = build.convert(per_head(attention.last_key), INDEX)
        hidden.append((key, last_key))
        if attention.window:
            window = build.literal(np.array([attention.window]), INDEX, shape)
            hidden.append((build.like("sub", last_key, window), key))
    fill = build.literal(np.array([-np.inf]), scores.type.element, shape)
    for pair in hidden:
        condition = build.convert(build.like("greater", *pair), "si8")
        scores = build.like("where", condition, fill, scores)
    return scores


def _softmax_and_lse(build: _Builder, scores: Value) -> tuple[Value, Value]:
    shape = scores.type.static_shape
    by_row = {"shape": (*shape[:-1], 1), "axes": [len(shape) - 1]}
    row_max = build.like("reduce_max", scores, **by_row)
    weights = build.like("exp", build.like("sub", scores, row_max, shape=shape))
    row_sum = build.like("reduce_sum", weights, **by_row)
    probs = build.like("mul", weights, build.like("recip", row_sum), shape=shape)
    return probs, build.like("add", build.like("log", row_sum), row_max)
