"""Questions about where a value comes from, which look through the ops that only move data."""

import math
from typing import NamedTuple

import numpy as np

from attnladder.reference.formats import Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import OPS, role_of
from attnladder.reference.ir.interpreter import Interpreter
from attnladder.reference.ir.ssa import Op, Value

VIEWS = (Role.RESHAPE, Role.TRANSPOSE, Role.VIEW)


class Obstacle(Exception):
    """An op that stands in the way of lifting."""

    def __init__(self, op: Op, reason: str) -> None:
        super().__init__(f"{op.location}: {op.name} {reason}")


def producer(value: Value) -> Op:
    """The op that made a value whose role is known."""
    assert value.producer is not None
    return value.producer


def is_float_cast(value: Value) -> bool:
    if role_of(value) is not Role.CAST:
        return False
    return value.type.is_float and producer(value).operands[0].type.is_float


def view(op: Op, array: Array) -> Array:
    """Rearrange `array` as the view `op` rearranges its operand."""
    moved: Array = OPS[op.name].evaluate(Interpreter(OPS), op, array)
    return moved


def positions(value: Value) -> Array:
    """The row-major position of each element. Views applied to this show where elements go."""
    shape = value.type.static_shape
    numerics.make_room(shape, np.dtype(np.int64))
    return np.arange(math.prod(shape)).reshape(shape)


class Trail(NamedTuple):
    source: Value
    ops: list[Op]  # from the value back to the source


def trace(value: Value, *also: Role) -> Trail:
    """Go back through views, casts between floats, and one-operand ops of the roles in `also`."""
    ops = []
    while role_of(value) in (*VIEWS, *also) or is_float_cast(value):
        ops.append(producer(value))
        value = ops[-1].operands[0]
    return Trail(value, ops)


def trace_rows(value: Value) -> Trail:
    """Go back through casts between floats, and reshapes that leave each matrix as it is."""
    ops = []
    while is_float_cast(value) or (
        role_of(value) is Role.RESHAPE
        and producer(value).operands[0].type.shape[-2:] == value.type.shape[-2:]
    ):
        ops.append(producer(value))
        value = ops[-1].operands[0]
    return Trail(value, ops)


def uniform_constant(value: Value) -> float | None:
    """The number in every element of `value`, if that is known before the function runs."""
    source, ops = trace(value)
    if role_of(source) is not Role.CONSTANT:
        return None
    data = numerics.stored(producer(source).attributes["value"].data)
    if not data.size or (data != data.flat[0]).any():
        return None
    number = np.asarray(data.flat[0])
    for op in reversed(ops):
        number = number.astype(op.result.type.dtype)
    return float(number)


def is_one_number(value: Value) -> bool:
    """Whether every element is the same, though perhaps known only at run time."""
    return set(trace(value).source.type.shape) <= {1} or uniform_constant(value) is not None
