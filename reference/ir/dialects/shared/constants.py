"""Constants. Every dialect has its own op, and they differ only in their spelling."""

from collections.abc import Sequence

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import pointwise_sizes
from attnladder.reference.ir.ops.definition import OpDefinition, Role, require_shape
from attnladder.reference.ir.ops.full_interpreter import Interpreter


def _held_by(op: Op) -> Constant | None:
    constant = op.attributes.get("value", op.attributes.get("values"))  # TOSA has used both
    return constant if isinstance(constant, Constant) else None


def known(value: Value) -> Array | None:
    """The elements of `value` as the text gives them, if a constant op makes it."""
    op = value.producer
    constant = _held_by(op) if op and not op.operands else None
    return constant.data if constant else None


def known_integer(value: Value) -> int | None:
    """The number in every element of an integer constant."""
    data = known(value)
    if data is None or value.type.is_float:
        return None
    stored = numerics.stored(data)
    return int(stored.item()) if stored.size == 1 else None


def constant(
    names: Sequence[str] = ("value",), *, one_fills_any_shape: bool = False
) -> OpDefinition:
    """The record of a constant op, to which a dialect adds its `syntax` and `write`.

    `names` are those that the attribute with its elements may have.
    """

    def verify(op: Op) -> None:
        held = _held_by(op)
        if held is None or not op.attributes.keys() & names:
            raise Invalid(
                f"it needs the attribute `{names[0]}`: a number or `dense<...>`, with a type"
            )
        if not (one_fills_any_shape and numerics.stored(held.data).size == 1):
            require_shape(op, held.type.shape)
        if held.type.dtype != op.result.type.dtype:
            raise Invalid(f"its value is {held.type}, but its result is {op.result.type}")

    def evaluate(interpreter: Interpreter, op: Op) -> Array:
        data = known(op.result)
        assert data is not None
        if op.result.type.admits(data.shape):
            return data
        return numerics.broadcast(np.asarray(data[(0,) * data.ndim]), op.result.type.static_shape)

    return OpDefinition(evaluate, verify, 0, Role.CONSTANT, sizes=pointwise_sizes)
