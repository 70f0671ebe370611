"""Quantisation: a stored number `q` stands for `(q - zero) * scale`."""

from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import SEGMENTS, DenseArray
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import SHAPED
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

T = TypeVar("T")


def _in_float64(*arrays: Array) -> list[Array]:
    """MIGraphX's reference works in f64 and rounds once, so an i32 beyond f16's range is safe."""
    return [numerics.cast(array, F64) for array in arrays]


def _verify_quantize(op: Op) -> None:
    graph.require_broadcast(op, op.operands)
    require_float(*op.operands[:2])
    require_same_element(*op.operands[:2])


def _quantize(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    target = op.result.type

    def quantize(x: Array, scale: Array, zero: Any = 0) -> Any:
        if not target.is_float:
            return graph.saturated(np.rint(x / scale) + zero, target.dtype)
        limits = ml_dtypes.finfo(target.dtype)  # type: ignore[no-untyped-call, unused-ignore]
        return np.clip(x / scale + zero, float(limits.min), float(limits.max))

    return numerics.elementwise(quantize, *_in_float64(*arrays))


def _verify_dequantize(op: Op) -> None:
    graph.require_broadcast(op, op.operands)
    require_float(op.result)
    require_same_element(op.operands[1], op.result)


def _dequantize(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    return numerics.elementwise(lambda q, scale, zero=0: (q - zero) * scale, *_in_float64(*arrays))


def _parse_quant_dot(parser: Parser, op: Op) -> None:
    """`%a scaled by %s, %b scaled by %t : type scaled by type, ...`. The scales come last."""

    def scaled(item: Callable[[], T]) -> list[T]:
        def pair() -> list[T]:
            matrix = item()
            if not parser.accept("scaled"):
                return [matrix]
            parser.expect("by")
            return [matrix, item()]

        pairs = parser.bracketed("(", pair) if parser.at("(") else parser.separated(pair)
        return [each[0] for each in pairs] + [each[1] for each in pairs if each[1:]]

    op.operands = scaled(parser.operand)
    count = len(op.operands)
    op.attributes[SEGMENTS] = DenseArray("i32", [1, 1, int(count > 2), int(count > 3)])
    parser.attributes_into(op)
    parser.expect(":")
    parser.check_types(op.operands, scaled(parser.type))
    parser.expect("->")
    op.add_result(parser.type())


def _write_quant_dot(printer: Printer, op: Op) -> list[str]:
    pairs = op.operands[::2], op.operands[1::2]
    names = ", ".join(" scaled by ".join(map(printer.name, pair)) for pair in pairs)
    types = ", ".join(" scaled by ".join(value.type.text for value in pair) for pair in pairs)
    signature = f": {types} -> {op.result.type.text}".replace(SHAPED, "")
    return [names, printer.dictionary(op, SEGMENTS), signature]


def _verify_quant_dot(op: Op) -> None:
    graph.verify_product(op)
    matrices, scales = op.operands[:2], op.operands[2:]
    if len(scales) == 1:
        raise Invalid("it takes a scale for both matrices or for neither")
    for matrix, scale in zip(matrices, scales, strict=False):
        require_float(matrix, scale)
        if scale.type.shape != matrix.type.shape:
            raise Invalid(f"the scale {scale.name} must have the shape of {matrix.name}")


def _quant_dot(interpreter: Interpreter, op: Op, a: Array, b: Array, *scales: Array) -> Array:
    if scales:
        wide = F64 if interpreter.in_float64 else F32
        a, b = (
            numerics.elementwise(np.multiply, numerics.cast(x, wide), numerics.cast(scale, wide))
            for x, scale in zip((a, b), scales, strict=True)
        )
    return graph.product(interpreter, op, a, b)


def _verify_unpack(op: Op) -> None:
    source, target = op.operands[0].type, op.result.type
    require_integer(op.operands[0], op.result)
    if not {source.element[-2:], target.element[-2:]} <= {"i4", "i8"}:
        raise Invalid(f"it works on 8 or 4 bits, not on {source.element} and {target.element}")
    axis, shape = graph.axis(op), list(source.static_shape)
    if source.element.endswith("i8"):
        shape[axis] *= 2
    require_shape(op, shape)


def _unpack(interpreter: Interpreter, op: Op, packed: Array) -> Array:
    """Each byte holds two numbers, the low four bits first."""
    element = op.operands[0].type.element
    if element.endswith("i4"):  # a rewrite has taken the bytes apart already
        return packed
    is_unsigned = op.attributes.get("isUnsigned", element == "ui8")
    bytes_ = packed.view(np.uint8 if is_unsigned else np.int8)
    numerics.make_room(op.result.type.static_shape, bytes_.dtype)
    pairs = np.stack([bytes_ << 4 >> 4, bytes_ >> 4], axis=graph.axis(op) + 1)
    return pairs.reshape(op.result.type.static_shape)


OPS = {
    "quantizelinear": OpDefinition(_quantize, _verify_quantize, (2, 3)),
    "dequantizelinear": OpDefinition(_dequantize, _verify_dequantize, (2, 3), Role.DEQUANTIZE),
    "quant_dot": OpDefinition(
        _quant_dot,
        _verify_quant_dot,
        (2, 3, 4),
        Role.MATMUL,
        _parse_quant_dot,
        write=_write_quant_dot,
        refined_role=lambda op: Role.OTHER if op.operands[2:] else Role.MATMUL,  # with scales
        operand_axes=graph.product_axes,
    ),
    "unpack": OpDefinition(_unpack, _verify_unpack, 1),
}
