"""The ops on integers alone: bits, division, tables, and the rescaling of int8 networks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.dialects.tosa.tosa_quantised import old_setting, wide
from attnladder.reference.ir.dialects.tosa.tosa_spelling import keyword
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import OpDefinition, require_integer, require_shape
from attnladder.reference.ir.ops.full_interpreter import Interpreter


def _on_integers(function: Callable[..., Array], operands: int = 2) -> OpDefinition:
    return graph.elementwise(function, operands, require=require_integer)


def _shift(function: Callable[[Op, Array, Array], Array]) -> OpDefinition:
    def evaluate(interpreter: Interpreter, op: Op, array: Array, by: Array) -> Array:
        bits, counts = op.result.type.bits, numerics.stored(by)
        if ((counts < 0) | (counts >= bits)).any():
            raise Invalid(f"it can shift only by 0 to {bits - 1} bits")
        return numerics.elementwise(lambda x, by: function(op, x, by), array, by)

    return replace(graph.elementwise(np.add, 2, require=_require_bits), evaluate=evaluate)


def _require_bits(value: Value) -> None:
    require_integer(value)
    graph.require_number(value)


def _arithmetic_shift(op: Op, x: Array, by: Array) -> Array:
    last_bit_out = (x >> np.maximum(by - 1, 0)) & (by > 0) if op.attributes.get("round") else 0
    return np.asarray((x >> by) + last_bit_out)


def _verify_table(op: Op) -> None:
    require_integer(*op.operands, op.result)
    require_shape(op, graph.shape_of(op))
    if (op.operands[0].type.bits, graph.shape_of(op, 1)) not in ((8, (256,)), (16, (513,))):
        raise Invalid("it looks up an i8 in 256 entries, or an i16 in 513")


def _table(interpreter: Interpreter, op: Op, array: Array, table: Array) -> Array:
    """An i16 falls between two entries, and the result has 7 bits of fraction."""

    def look_up(x: Array) -> Array:
        if len(table) == 256:
            return np.asarray(table[x + 128])
        below, above = (wide(table)[(x >> 7) + 256 + step] for step in (0, 1))
        return np.asarray((below << 7) + (above - below) * (x & 127))

    return numerics.elementwise(look_up, wide(array))


def _verify_rescale(op: Op) -> None:
    require_integer(*op.operands)
    _require_bits(op.result)
    require_shape(op, graph.shape_of(op))
    _rounds_twice(op)


def _rounds_twice(op: Op) -> bool:
    mode = keyword(op, "rounding_mode", ("SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"))
    return mode == "DOUBLE_ROUND" or op.attributes.get("double_round") is True


def _rescale(interpreter: Interpreter, op: Op, array: Array, *settings: Array) -> Array:
    """`(x - input_zp) * multiplier / 2**shift + output_zp`, with a half rounded up."""
    multiplier, shift, zero_in, zero_out = settings or (
        *(np.array(op.integers(name), np.int64) for name in ("multiplier", "shift")),
        *(np.array(old_setting(op, name)) for name in ("input_zp", "output_zp")),
    )
    target = op.result.type.dtype
    if op.attributes.get("input_unsigned"):
        array, zero_in = numerics.unsigned(array), numerics.unsigned(zero_in)
    if op.attributes.get("output_unsigned"):
        target, zero_out = (
            numerics.unsigned(np.zeros((), target)).dtype,
            numerics.unsigned(zero_out),
        )
    if {multiplier.size, shift.size} - {1, *array.shape[-1:]} or zero_in.size * zero_out.size != 1:
        raise Invalid("it needs single zero points, and one scale or one for each channel")
    if ((shift < 2) | (shift > 62)).any():
        raise Invalid("its shift must be from 2 to 62")

    def rescale(x: Array) -> Array:
        x = x - zero_in.item()
        half = 1 << (wide(shift) - 1)
        if _rounds_twice(op):
            half = half + np.where(x < 0, -1, 1) * (shift > 31) * (1 << 30)
        scaled = ((x * wide(multiplier) + half) >> shift) + zero_out.item()
        return np.asarray(np.clip(scaled, *graph.integer_limits(target))).reshape(x.shape)

    return numerics.elementwise(rescale, numerics.contiguous(wide(array)))


OPS = {
    "bitwise_not": _on_integers(np.invert, 1),
    "bitwise_and": _on_integers(np.bitwise_and),
    "bitwise_or": _on_integers(np.bitwise_or),
    "bitwise_xor": _on_integers(np.bitwise_xor),
    "logical_left_shift": _shift(lambda op, x, by: x << by),
    "logical_right_shift": _shift(lambda op, x, by: numerics.unsigned(x) >> numerics.unsigned(by)),
    "arithmetic_right_shift": _shift(_arithmetic_shift),
    **dict.fromkeys(("intdiv", "int_div", "div"), _on_integers(graph.quotient)),
    "table": OpDefinition(_table, _verify_table, 2),
    "rescale": OpDefinition(_rescale, _verify_rescale, (1, 5)),
}
