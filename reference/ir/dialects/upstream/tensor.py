"""`tensor`: making tensors, and reading their sizes and elements."""

import math
import operator
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.loops import loop_indices
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.shared.concatenation import concatenation
from attnladder.reference.ir.dialects.shared.constants import known_integer
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import Constraints, axis_terms, sizes_from_operands
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    Storage,
    require_same_element,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.ops.indices import INDEX, require_indices, require_tensors
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

EMPTY = "tensor.empty"


def _final_type(parser: Parser, op: Op) -> Type:
    """`{attributes} : type`"""
    op.attributes |= parser.dictionary()
    parser.expect(":")
    return parser.type()


def _require_elements(tensor: Value, *elements: Value) -> None:
    require_tensors(tensor)
    require_same_element(tensor, *elements)
    if any(element.type.is_tensor for element in elements):
        raise Invalid("an element must be a scalar")


def _result_shape(op: Op, sizes: tuple[Array, ...]) -> list[int]:
    return indices.shape_of(indices.sized(op.result.type, sizes))


def _parse_dim(parser: Parser, op: Op) -> None:
    op.attributes |= parser.dictionary()
    op.operands = parser.operands()
    parser.check_types(op.operands[:1], [_final_type(parser, op)])
    op.add_result(INDEX)


def _write_dim(printer: Printer, op: Op) -> list[str]:
    return [printer.dictionary(op), printer.names(op.operands), ":", op.operands[0].type.text]


def _verify_dim(op: Op) -> None:
    require_indices(*op.operands[1:], op.result)


def _dim(interpreter: Interpreter, op: Op, tensor: Array, axis: Array) -> int:
    if indices.number(axis) not in range(tensor.ndim):
        raise Invalid(f"{op.operands[0].name} has no axis {indices.number(axis)}")
    return int(tensor.shape[indices.number(axis)])


def _dim_sizes(constraints: Constraints, op: Op) -> None:
    sizes, axis = axis_terms(op.operands[0]), known_integer(op.operands[1])
    if axis is not None and axis in range(len(sizes)):
        constraints.equate(op.result, sizes[axis])


def _parse_empty(parser: Parser, op: Op) -> None:
    op.operands = parser.bracketed("(", parser.operand)
    op.add_result(_final_type(parser, op))


def _write_empty(printer: Printer, op: Op) -> list[str]:
    return [f"({printer.names(op.operands)})", printer.dictionary(op), ":", op.result.type.text]


def _verify_empty(op: Op) -> None:
    require_tensors(op.result)
    indices.require_sizes(op.result.type, op.operands)


def _empty(interpreter: Interpreter, op: Op, *sizes: Array) -> Array:
    """Its contents are undefined, so one stored zero serves for all of them."""
    return numerics.broadcast(np.zeros((), op.result.type.dtype), _result_shape(op, sizes))


def _parse_splat(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    if parser.at("["):
        op.operands += parser.bracketed("[", parser.operand)
    op.add_result(_final_type(parser, op))


def _verify_splat(op: Op) -> None:
    _require_elements(op.result, op.operands[0])
    indices.require_sizes(op.result.type, op.operands[1:])


def _splat(interpreter: Interpreter, op: Op, element: Array, *sizes: Array) -> Array:
    return (
        numerics.broadcast(element, _result_shape(op, sizes)) if op.result.type.shape else element
    )


def _parse_from_elements(parser: Parser, op: Op) -> None:
    op.operands = parser.operands()
    op.add_result(_final_type(parser, op))


def _verify_from_elements(op: Op) -> None:
    _require_elements(op.result, *op.operands)
    if len(op.operands) != math.prod(op.result.type.static_shape):
        raise Invalid(f"{len(op.operands)} elements do not fill a {op.result.type}")


def _from_elements(interpreter: Interpreter, op: Op, *elements: Array) -> Array:
    shape = op.result.type.static_shape
    return np.reshape(list(map(interpreter.widened, elements)), shape) if shape else elements[0]


def _parse_generate(parser: Parser, op: Op) -> None:
    op.operands = parser.operands()
    op.regions = [parser.region()]
    op.add_result(_final_type(parser, op))


def verify_element_region(op: Op) -> None:
    """A region from an element's indices to its value."""
    body = op.regions[0]
    if len(body.arguments) != len(op.result.type.shape) or len(body.yielded) != 1:
        raise Invalid("its region must take one index an axis, and yield one element")
    require_indices(*body.arguments)
    _require_elements(op.result, *body.yielded)


def generated(interpreter: Interpreter, op: Op, shape: list[int]) -> Array:
    loops = list(map(range, shape))
    (elements,) = interpreter.run_region(op.regions[0], loop_indices(loops), loops)
    return numerics.broadcast(elements, shape)


def _verify_generate(op: Op) -> None:
    _verify_empty(op)
    verify_element_region(op)


def _generate(interpreter: Interpreter, op: Op, *sizes: Array) -> Array:
    return generated(interpreter, op, _result_shape(op, sizes))


def _parse_element(parser: Parser, op: Op) -> Type:
    """`%tensor[%i, %j] : type`"""
    tensor = parser.operand()
    op.operands += [tensor, *parser.bracketed("[", parser.operand)]
    parser.check_types([tensor], [_final_type(parser, op)])
    return tensor.type


def _verify_element(element: Value, tensor: Value, *where: Value) -> None:
    _require_elements(tensor, element)
    require_indices(*where)
    if len(where) != len(tensor.type.shape):
        raise Invalid(f"it has {len(where)} indices for a {tensor.type}")


def _parse_extract(parser: Parser, op: Op) -> None:
    op.add_result(Type(_parse_element(parser, op).element))


def _write_extract(printer: Printer, op: Op) -> list[str]:
    tensor, *where = op.operands
    element = f"{printer.name(tensor)}[{printer.names(where)}]"
    return [element, printer.dictionary(op), ":", tensor.type.text]


def _extract(interpreter: Interpreter, op: Op, tensor: Array, *where: Array) -> Array:
    return indices.take(interpreter, tensor, where) if where else tensor


def _extract_sizes(constraints: Constraints, op: Op) -> None:
    """An index lies within its axis. So an axis is at least as long as a loop that indexes it."""
    for size, index in zip(axis_terms(op.operands[0]), op.operands[1:], strict=True):
        source, loops = index.producer, constraints.loops
        if source and source.name == "linalg.index" and source.integer("dim") < len(loops):
            constraints.require(operator.le, loops[source.integer("dim")], size)
        else:
            constraints.require(operator.lt, index, size)


def _parse_insert(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    parser.expect("into")
    op.add_result(_parse_element(parser, op))


def _insert(interpreter: Interpreter, op: Op, element: Array, tensor: Array, *at: Array) -> Array:
    indices.take(interpreter, tensor, at)  # to check the bounds
    result = numerics.writable(interpreter.rounded(tensor, op.result.type))
    result[tuple(map(indices.number, at))] = element
    return result


def parse_axis(parser: Parser) -> int:
    """`(1)`"""
    parser.expect("(")
    axis = parser.integer()
    parser.expect(")")
    return axis


def _parse_concat(parser: Parser, op: Op) -> None:
    parser.expect("dim")
    op.attributes["dim"] = parse_axis(parser)
    op.operands = parser.operands()
    op.attributes |= parser.dictionary()
    parser.expect(":")
    forms.functional_type(parser, op)


OPS = {
    "tensor.dim": OpDefinition(
        _dim, _verify_dim, 2, syntax=_parse_dim, write=_write_dim, sizes=_dim_sizes
    ),
    "tensor.rank": OpDefinition(
        lambda interpreter, op, tensor: tensor.ndim, _verify_dim, 1, syntax=_parse_dim
    ),
    EMPTY: OpDefinition(
        _empty,
        _verify_empty,
        ANY_NUMBER,
        syntax=_parse_empty,
        write=_write_empty,
        sizes=sizes_from_operands,
        storage=Storage.NONE,
    ),
    "tensor.splat": OpDefinition(
        _splat, _verify_splat, ANY_NUMBER[1:], Role.VIEW, _parse_splat, sizes=sizes_from_operands
    ),
    "tensor.from_elements": OpDefinition(
        _from_elements, _verify_from_elements, ANY_NUMBER, syntax=_parse_from_elements
    ),
    "tensor.generate": OpDefinition(
        _generate,
        _verify_generate,
        ANY_NUMBER,
        syntax=_parse_generate,
        regions=1,
        sizes=sizes_from_operands,
    ),
    "tensor.extract": OpDefinition(
        _extract,
        lambda op: _verify_element(op.result, *op.operands),
        ANY_NUMBER[1:],
        syntax=_parse_extract,
        write=_write_extract,
        sizes=_extract_sizes,
        indexed_axes=lambda op: [(index, axis) for axis, index in enumerate(op.operands[1:])],
    ),
    "tensor.insert": OpDefinition(
        _insert, lambda op: _verify_element(*op.operands), ANY_NUMBER[2:], syntax=_parse_insert
    ),
    "tensor.concat": replace(concatenation(lambda op: op.integer("dim")), syntax=_parse_concat),
}
