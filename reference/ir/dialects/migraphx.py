"""rocMLIR's `migraphx` dialect. Every shape is static.

The strides in a type place a function's arguments in memory. Inside, values are logical arrays,
and hand-written tests carry impossible strides, so only `multibroadcast` looks at them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.formats import F32, F64, Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.dialects import arith
from attnladder.reference.ir.interpreter import Interpreter, pointwise, unchanged
from attnladder.reference.ir.ssa import Op
from attnladder.reference.ir.syntax.parser import Parser
from attnladder.reference.ir.types import shape_text


def _shape(op: Op, operand: int = 0) -> tuple[int, ...]:
    return op.operands[operand].type.static_shape


def axes(op: Op) -> list[int]:
    """The attribute `axes` or `axis`, counted from the front."""
    rank = len(_shape(op))
    given = [op.integer("axis")] if "axis" in op.attributes else op.integers("axes")
    found = [axis % rank for axis in given if -rank <= axis < rank]
    if len(set(found)) != len(given):
        raise ValueError(f"{given} are not distinct axes of a {shape_text(_shape(op))} tensor")
    return found


def _parse_literal(parser: Parser, op: Op) -> None:
    parser.expect("(")
    op.attributes["value"] = parser.attribute()
    parser.expect(")")
    parser.expect(":")
    op.add_result(parser.type())


# Views. Each is a function of (op, array), which is also tried on a blank array to verify it.


def _transpose(op: Op, array: Array) -> Array:
    permutation = op.integers("permutation")
    if sorted(permutation) != list(range(array.ndim)):
        raise ValueError(f"{permutation} is not a permutation of {array.ndim} axes")
    return array.transpose(permutation)


def _reshape(op: Op, array: Array) -> Array:
    dims = op.integers("dims")
    if dims.count(-1) == 1 and (others := -math.prod(dims)) > 0:
        dims[dims.index(-1)] = array.size // others
    if math.prod(dims) != array.size or min(dims, default=0) < 0:
        raise ValueError(f"a {shape_text(array.shape)} cannot be reshaped to {op.integers('dims')}")
    return numerics.reshape(array, dims)


def _slice(op: Op, array: Array) -> Array:
    index: list[Any] = [slice(None)] * array.ndim
    starts, ends = op.integers("starts"), op.integers("ends")
    if not len(axes(op)) == len(starts) == len(ends):
        raise ValueError("`axes`, `starts` and `ends` must have the same length")
    for axis, start, end in zip(axes(op), starts, ends, strict=True):
        index[axis] = slice(start, end)
    return array[(*index, ...)]


def _expand(op: Op, array: Array, aligned: list[int]) -> Array:
    """Give `array` the shape `aligned`, then repeat its axes of length 1 up to `out_lens`."""
    lens = op.integers("out_lens")
    require_shape(op, lens)
    if len(aligned) != len(lens) or any(
        a not in (1, n) for a, n in zip(aligned, lens, strict=True)
    ):
        raise ValueError(f"a {shape_text(array.shape)} does not broadcast to {shape_text(lens)}")
    return np.broadcast_to(numerics.reshape(array, aligned), lens)


def _broadcast(op: Op, array: Array) -> Array:
    """The operand's first axis lands at `axis`."""
    before, rank = op.integer("axis"), len(op.integers("out_lens"))
    if before not in range(max(rank, 1)):
        raise ValueError(f"the result has no axis {before}")
    shape = list(array.shape)
    while len(shape) > rank - before and shape[-1] == 1:
        shape.pop()
    return _expand(op, array, [1] * before + shape + [1] * (rank - before - len(shape)))


def _multibroadcast(op: Op, array: Array) -> Array:
    """NumPy's rule, but where the rank grows, the result's zero strides mark the new axes."""
    lens, strides = op.integers("out_lens"), op.result.type.strides
    require_shape(op, lens)
    if strides is not None and len(lens) > array.ndim:
        kept = [size if stride else 1 for size, stride in zip(lens, strides, strict=True)]
        if math.prod(kept) == array.size:
            return _expand(op, array, kept)
    return _expand(op, array, [1] * (len(lens) - array.ndim) + list(array.shape))


def _view(function: Callable[[Op, Array], Array], role: Role = Role.VIEW) -> OpDefinition:
    def verify(op: Op) -> None:
        require_same_element(op.operands[0], op.result)
        blank = np.broadcast_to(False, _shape(op))  # one stored element, whatever its shape
        require_shape(op, function(op, blank).shape)

    return OpDefinition(lambda interpreter, op, array: function(op, array), verify, 1, role)


# Arithmetic.


def _verify_broadcasting(op: Op) -> None:
    shapes = [operand.type.static_shape for operand in op.operands]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"its operands' shapes differ: {', '.join(map(shape_text, shapes))}"
        ) from None
    require_shape(op, shape)


def _elementwise(
    function: np.ufunc, role: Role = Role.OTHER, *, floats: bool = False
) -> OpDefinition:
    def verify(op: Op) -> None:
        _verify_broadcasting(op)
        require_same_element(*op.operands, op.result)  # a comparison gives 0 or 1 in that type
        if floats:
            require_float(op.result)
        if op.result.type.element == "i1":
            raise ValueError("the dialect has no i1; its booleans are si8")

    return OpDefinition(pointwise(function), verify, function.nin, role)


def _verify_where(op: Op) -> None:
    _verify_broadcasting(op)
    require_integer(op.operands[0])
    require_same_element(*op.operands[1:], op.result)


def _verify_dot(op: Op) -> None:
    a, b = _shape(op, 0), _shape(op, 1)
    require_same_element(*op.operands)
    require_float(*op.operands, op.result)
    shared_b = len(b) <= len(a) and set(b[:-2]) <= {1}
    if min(len(a), len(b)) < 2 or a[-1] != b[-2] or not (a[:-2] == b[:-2] or shared_b):
        raise ValueError(f"a {shape_text(a)} cannot be multiplied by a {shape_text(b)}")
    require_shape(op, (*a[:-1], b[-1]))


def _dot(interpreter: Interpreter, op: Op, a: Array, b: Array) -> Array:
    accumulator = F64 if interpreter.in_float64 or F64 in (a.dtype, b.dtype) else F32
    return numerics.matmul(numerics.cast(a, accumulator), numerics.cast(b, accumulator))


def _reduction(function: np.ufunc, role: Role) -> OpDefinition:
    def verify(op: Op) -> None:
        require_same_element(op.operands[0], op.result)
        require_shape(op, [1 if axis in axes(op) else n for axis, n in enumerate(_shape(op))])

    def evaluate(interpreter: Interpreter, op: Op, array: Array) -> Array:
        return numerics.reduce(function, interpreter.widened(array), axes(op))

    return OpDefinition(evaluate, verify, 1, role)


def _verify_softmax(op: Op) -> None:
    _verify_broadcasting(op)
    require_float(op.result)
    require_same_element(op.operands[0], op.result)
    if len(axes(op)) != 1:
        raise ValueError("it takes one axis")


def _softmax(interpreter: Interpreter, op: Op, scores: Array) -> Array:
    def rounded(array: Array) -> Array:
        return interpreter.widened(interpreter.rounded(array, op.result.type))

    return numerics.softmax(interpreter.widened(scores), axes(op)[0], rounded)


_OPS = {
    "literal": OpDefinition(
        arith.constant, arith.verify_constant, 0, Role.CONSTANT, _parse_literal
    ),
    "transpose": _view(_transpose, Role.TRANSPOSE),
    "reshape": _view(_reshape, Role.RESHAPE),
    "slice": _view(_slice),
    "broadcast": _view(_broadcast),
    "multibroadcast": _view(_multibroadcast),
    # Its attribute `target_type` may be missing or wrong. The result's type decides.
    "convert": OpDefinition(unchanged, _verify_broadcasting, 1, Role.CAST),
    "add": _elementwise(np.add, Role.ADD),
    "sub": _elementwise(np.subtract, Role.SUBTRACT),
    "mul": _elementwise(np.multiply, Role.MULTIPLY),
    "div": _elementwise(np.divide, Role.DIVIDE, floats=True),
    "recip": _elementwise(np.reciprocal, Role.RECIPROCAL, floats=True),
    "exp": _elementwise(np.exp, Role.EXP, floats=True),
    "log": _elementwise(np.log, floats=True),
    "tanh": _elementwise(np.tanh, Role.TANH, floats=True),
    "greater": _elementwise(np.greater, Role.GREATER),
    "greater_or_equal": _elementwise(np.greater_equal, Role.GREATER_OR_EQUAL),
    "where": OpDefinition(pointwise(np.where), _verify_where, 3, Role.SELECT),
    "dot": OpDefinition(_dot, _verify_dot, 2, Role.MATMUL),
    "reduce_max": _reduction(np.maximum, Role.REDUCE_MAX),
    "reduce_sum": _reduction(np.add, Role.REDUCE_SUM),
    "softmax": OpDefinition(_softmax, _verify_softmax, 1, Role.SOFTMAX),
}


def _with_static_shapes(definition: OpDefinition) -> OpDefinition:
    def verify(op: Op) -> None:
        if None in op.result.type.shape:
            raise ValueError(f"its result, {op.result.type}, must have no dynamic size")
        definition.verify(op)

    return replace(definition, verify=verify)


OPS = {f"migraphx.{name}": _with_static_shapes(definition) for name, definition in _OPS.items()}
