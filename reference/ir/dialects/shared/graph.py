"""What `migraphx` and TOSA share. Both are graphs of ops on whole tensors, which broadcast."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import ml_dtypes
import numpy as np

from attnladder.reference.core.formats import F32, F64, Array, DType
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Shape, fits, shape_text
from attnladder.reference.ir.dialects.shared.constants import known
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import (
    Axes,
    OpDefinition,
    Role,
    along,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, pointwise

Requirement = Callable[..., None]  # such as `require_float`


def shape_of(op: Op, operand: int = 0) -> Shape:
    return op.operands[operand].type.shape


def axes(op: Op) -> list[int]:
    """The attribute `axes` or `axis`, counted from the front."""
    rank = len(shape_of(op))
    given = op.integers("axes") if "axes" in op.attributes else [op.integer("axis")]
    found = [axis % rank for axis in given if -rank <= axis < rank]
    if len(set(found)) != len(given):
        raise Invalid(f"{given} are not distinct axes of a {shape_text(shape_of(op))} tensor")
    return found


def axis(op: Op) -> int:
    """The same, of an op that takes only one."""
    found = axes(op)
    if len(found) != 1:
        raise Invalid("it takes one axis")
    return found[0]


def integers(op: Op, name: str, operand: int = 1) -> list[int]:
    """A list that older TOSA holds in an attribute, and newer TOSA in a constant operand."""
    if operand >= len(op.operands):
        return op.integers(name)
    value = op.operands[operand]
    data = known(value)
    if data is None or value.type.is_float or data.size > 64:
        raise Invalid(f"its {name}, {value.name}, must be a short constant list of integers")
    return [int(item) for item in data.flat]


# Views. Each is a function of (op, array), which is also tried on a blank array to verify it.


def view(
    function: Callable[[Op, Array], Array],
    role: Role = Role.VIEW,
    operands: int | Container[int] = 1,
) -> OpDefinition:
    def verify(op: Op) -> None:
        require_same_element(op.operands[0], op.result)
        source = op.operands[0].type
        if None not in source.shape:  # or else the same checks are made as it runs
            blank = numerics.broadcast(np.asarray(False), source.static_shape)  # one stored element
            require_shape(op, function(op, blank).shape)

    def evaluate(interpreter: Interpreter, op: Op, array: Array, *constants: Array) -> Array:
        return function(op, array)

    return OpDefinition(evaluate, verify, operands, role)


def transposition(
    permutation: Callable[[Op], list[int]], operands: int | Container[int] = 1
) -> OpDefinition:
    """Axis `n` of the result is axis `permutation(op)[n]` of the operand, as in NumPy."""

    def transpose(op: Op, array: Array) -> Array:
        return array.transpose(order(op))

    def order(op: Op) -> list[int]:
        given, rank = permutation(op), len(shape_of(op))
        if sorted(given) != list(range(rank)):
            raise Invalid(f"{given} is not a permutation of {rank} axes")
        return given

    def operand_axes(op: Op) -> list[Axes]:
        return [tuple(map(order(op).index, range(len(shape_of(op)))))]

    return replace(view(transpose, Role.TRANSPOSE, operands), operand_axes=operand_axes)


def reshape(array: Array, sizes: Sequence[int]) -> Array:
    """One size may be -1, which stands for what is left."""
    shape, others = list(sizes), math.prod(size for size in sizes if size != -1)
    if shape.count(-1) == 1 and others > 0:
        shape[shape.index(-1)] = array.size // others
    if math.prod(shape) != array.size or min(shape, default=0) < 0:
        raise Invalid(f"a {shape_text(array.shape)} cannot be reshaped to {list(sizes)}")
    return numerics.reshape(array, shape)


# Arithmetic.


def require_broadcast(op: Op, values: Sequence[Value]) -> None:
    """The result has the shape of `values` together, each axis of length 1 being repeated."""
    shapes = [value.type.shape for value in values]
    shape: list[int | None] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        lengths = set(sizes) - {1, None}
        if len(lengths) > 1:
            raise Invalid(f"its operands' shapes differ: {', '.join(map(shape_text, shapes))}")
        shape.insert(0, lengths.pop() if lengths else None if None in sizes else 1)
    require_shape(op, shape)


def require_number(*values: Value) -> None:
    for value in values:
        if value.type.element == "i1" or value.type.is_complex:
            raise Invalid(f"it works on numbers, not on {value.type.element}")


def elementwise(
    function: Callable[..., Any],
    operands: int,
    role: Role = Role.OTHER,
    require: Requirement = require_number,
) -> OpDefinition:
    """An op whose operands and result have one element type."""

    def verify(op: Op) -> None:
        require_broadcast(op, op.operands)
        require_same_element(*op.operands, op.result)
        require(op.result)

    return OpDefinition(pointwise(function), verify, operands, role)


def reduction(
    function: Callable[[Op, Array], Array],
    role: Role = Role.OTHER,
    require: Requirement = require_number,
) -> OpDefinition:
    """An op that leaves its `axes` with length 1."""

    def verify(op: Op) -> None:
        require_same_element(op.operands[0], op.result)
        require(op.result)
        require_shape(op, [1 if axis in axes(op) else n for axis, n in enumerate(shape_of(op))])

    def evaluate(interpreter: Interpreter, op: Op, array: Array) -> Array:
        return function(op, interpreter.widened(array))

    return OpDefinition(evaluate, verify, 1, role, operand_axes=reduced_axes)


def reduced_axes(op: Op) -> list[Axes]:
    """The `operand_axes` of an op that runs along its `axes`."""
    return [along(sorted(axes(op)), len(shape_of(op)))]


def folded(function: np.ufunc) -> Callable[[Op, Array], Array]:
    return lambda op, array: numerics.reduce(function, array, axes(op))


def verify_product(op: Op) -> None:
    """`a @ b` for each batch, where one `b` may serve them all."""
    a, b = shape_of(op, 0), shape_of(op, 1)
    shared_b = len(b) <= len(a) and set(b[:-2]) <= {1}
    if not (
        min(len(a), len(b)) >= 2 and fits(a[-1:], b[-2:-1]) and (shared_b or fits(a[:-2], b[:-2]))
    ):
        raise Invalid(f"a {shape_text(a)} cannot be multiplied by a {shape_text(b)}")
    require_shape(op, (*a[:-1], b[-1]))
    for operand in op.operands[:2]:
        if operand.type.is_float != op.result.type.is_float:
            raise Invalid(f"a product of {operand.type.element} is no {op.result.type.element}")
        if not operand.type.is_float and operand.type.dtype.itemsize > 2:
            raise Invalid(f"it multiplies integers of up to 16 bits, not {operand.type.element}")


def product_axes(op: Op) -> list[Axes]:
    """The `operand_axes` of `a @ b`. The batch axes of each line up with the result's last."""
    rank = len(op.result.type.shape)
    rows, columns = rank - 2, rank - 1
    a_batch, b_batch = (range(rank - len(shape_of(op, index)), rows) for index in (0, 1))
    return [(*a_batch, rows, -1), (*b_batch, -1, columns)]


def product(interpreter: Interpreter, op: Op, a: Array, b: Array) -> Array:
    """Floats are summed in f32 at least. Narrow integers sum exactly in f64, where BLAS works."""
    is_float = op.result.type.is_float
    wide = not is_float or interpreter.in_float64 or F64 in (a.dtype, b.dtype)
    total = numerics.matmul(*(numerics.cast(x, F64 if wide else F32) for x in (a, b)))
    return total if is_float else total.astype(np.int64)


def integer_limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind in "bc":
        raise Invalid(f"it works on numbers, not on {'i1' if dtype == np.bool_ else dtype}")
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    return int(limits.min), int(limits.max)


def saturated(whole: Array, dtype: DType) -> Array:
    """Whole f64 as integers. What is out of range becomes the nearest limit, and NaN 0."""
    lowest, highest = integer_limits(dtype)
    whole = np.nan_to_num(whole)
    too_high = whole >= highest  # a float cannot hold the largest 64-bit integers
    in_range = np.where(too_high, 0, np.maximum(whole, lowest)).astype(dtype)
    return np.where(too_high, np.asarray(highest, dtype), in_range)


def to_integers(floats: Array, rounding: np.ufunc, dtype: DType) -> Array:
    return numerics.elementwise(lambda x: saturated(rounding(x), dtype), numerics.cast(floats, F64))


def reads_unsigned(op: Op) -> bool:
    """Whether a cast takes its operand's bits for an unsigned number, whatever their type says."""
    said = any(op.attributes.get(name) for name in ("zeroExtend", "input_unsigned"))
    is_custom = op.attributes.get("operator_name") == "unsigned_cast"
    return (said or is_custom) and not op.operands[0].type.is_float


def cast_role(op: Op) -> Role:
    return Role.OTHER if reads_unsigned(op) else Role.CAST


def quotient(a: Array, b: Array) -> Array:
    """Integer division, which rounds towards zero where NumPy's rounds down."""
    if not b.all():
        raise Invalid("it divides an integer by zero")
    return np.asarray((a - np.fmod(a, b)) // b)


def rsqrt(x: Array) -> Array:
    return np.asarray(1 / np.sqrt(x))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))
