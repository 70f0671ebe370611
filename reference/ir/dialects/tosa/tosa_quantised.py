"""The ops that take a zero point or a shift. For floats, both must be 0."""

import re
from collections.abc import Callable

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Opaque
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import shape_text
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.dialects.shared.constants import known
from attnladder.reference.ir.dialects.shared.graph import shape_of
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, pointwise

# For each op: how many tensors it takes, and the names of the single numbers that follow them.
_SETTINGS = {
    "tosa.mul": (2, ["shift"]),
    "tosa.matmul": (2, ["a_zp", "b_zp"]),
    "tosa.negate": (1, ["input_zp", "output_zp"]),
}


def old_setting(op: Op, name: str) -> int:
    """From an attribute of that name, or from `quantization_info = #tosa.x_quant<a_zp = 1>`."""
    if name in op.attributes:
        return op.integer(name)
    info = op.attributes.get("quantization_info")
    found = isinstance(info, Opaque) and re.search(rf"\b{name} ?= ?(-?\d{{1,9}})\b", info.text)
    return int(found[1]) if found else 0


def _settings(op: Op, arrays: tuple[Array, ...]) -> list[int]:
    """The op's shift or zero points, from the operands after its tensors if it has them."""
    names = _SETTINGS[op.name][1]
    numbers = [x.flat[0].item() for x in arrays] or [old_setting(op, name) for name in names]
    for name, number in zip(names, numbers, strict=True):
        if number and op.result.type.is_float:
            raise Invalid(f"its {name} is {number}, but for floats it must be 0")
        if name == "shift" and number not in range(64):
            raise Invalid(f"its shift, {number}, is not from 0 to 63")
    return [int(number) for number in numbers]


def _constant_settings(op: Op) -> list[int] | None:
    """None if they are known only at run time."""
    operands = op.operands[_SETTINGS[op.name][0] :]
    for value in operands:
        if set(value.type.shape) - {1}:
            raise Invalid(f"{value.name} must be one number, not a {value.type}")
    arrays = tuple(array for array in map(known, operands) if array is not None)
    return _settings(op, arrays) if len(arrays) == len(operands) else None


def _if_plain(role: Role) -> Callable[[Op], Role]:
    """The op has its role only where its shift or zero points are known to be 0."""

    def refined_role(op: Op) -> Role:
        numbers = _constant_settings(op)
        return Role.OTHER if numbers is None or any(numbers) else role

    return refined_role


def _verify_mul(op: Op) -> None:
    a, b = op.operands[:2]
    graph.require_broadcast(op, [a, b])
    require_same_element(a, b)
    if a.type.is_float:
        require_same_element(a, op.result)
    else:  # the product of narrow integers is an i32
        require_integer(op.result)
    _constant_settings(op)


def _mul(interpreter: Interpreter, op: Op, a: Array, b: Array, *rest: Array) -> Array:
    """A shift divides an integer product by a power of two, and rounds a half up."""
    (shift,) = _settings(op, rest)
    if op.result.type.is_float:
        return pointwise(np.multiply)(interpreter, op, a, b)
    return numerics.elementwise(lambda a, b: (wide(a) * wide(b) + (1 << shift >> 1)) >> shift, a, b)


def wide(array: Array) -> Array:
    return numerics.cast(array, np.dtype(np.int64))


def _verify_matmul(op: Op) -> None:
    if len(shape_of(op, 0)) < 3 or len(shape_of(op, 1)) < 3:
        shapes = " and ".join(shape_text(shape_of(op, index)) for index in (0, 1))
        raise Invalid(f"each matrix needs a batch axis, but they are {shapes}")
    graph.verify_product(op)
    _constant_settings(op)


def _matmul(interpreter: Interpreter, op: Op, a: Array, b: Array, *rest: Array) -> Array:
    zeros = _settings(op, rest)
    a, b = (wide(x) - zero if zero else x for x, zero in zip((a, b), zeros, strict=True))
    return graph.product(interpreter, op, a, b)


def _verify_negate(op: Op) -> None:
    require_shape(op, shape_of(op))
    require_same_element(*op.operands, op.result)
    graph.require_number(op.result)
    _constant_settings(op)


def _negate(interpreter: Interpreter, op: Op, array: Array, *rest: Array) -> Array:
    before, after = _settings(op, rest)
    if op.result.type.is_float:
        return pointwise(np.negative)(interpreter, op, array)
    limits = graph.integer_limits(op.result.type.dtype)
    return numerics.elementwise(lambda x: np.clip(before - wide(x) + after, *limits), array)


OPS = {
    "mul": OpDefinition(
        _mul, _verify_mul, (2, 3), Role.MULTIPLY, refined_role=_if_plain(Role.MULTIPLY)
    ),
    "matmul": OpDefinition(
        _matmul,
        _verify_matmul,
        (2, 4),
        Role.MATMUL,
        refined_role=_if_plain(Role.MATMUL),
        operand_axes=graph.product_axes,
    ),
    "negate": OpDefinition(_negate, _verify_negate, (1, 3)),
}
