"""IREE's `flow`: the ops on tensors that its tests use, and dispatch regions, which just run."""

import math
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import SEGMENTS, DenseArray
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type, shape_text
from attnladder.reference.ir.dialects.iree import util
from attnladder.reference.ir.dialects.upstream import arith, scf
from attnladder.reference.ir.dialects.upstream.func import show
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import Constraints, sizes_from_operands
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    require_same_element,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

DYNAMIC_CONSTANT, REGION = "flow.tensor.dynamic_constant", "flow.dispatch.region"
TIE_SHAPE, RESHAPE = "flow.tensor.tie_shape", "flow.tensor.reshape"


def sized_type(parser: Parser, op: Op) -> Type:
    """`tensor<?x4xf32>{%n}`. The sizes become operands."""
    type = parser.type()
    if None in type.shape:
        op.operands += parser.bracketed("{", parser.operand)
    return type


def _parse_dynamic_constant(parser: Parser, op: Op) -> None:
    arith.parse_constant(parser, op)
    parser.expect("->")
    op.result.type = parser.type()


def _write_dynamic_constant(printer: Printer, op: Op) -> list[str]:
    return [*arith.write_constant(printer, op), "->", op.result.type.text]


def _dynamic_constant_sizes(constraints: Constraints, op: Op) -> None:
    constraints.same_shape(op.result, Value(op.attributes["value"].type))


def _parse_same_shape(parser: Parser, op: Op) -> None:
    """`%a : type{sizes}`"""
    op.operands = [parser.operand()]
    parser.expect(":")
    parser.check_types(op.operands[:1], [op.add_result(sized_type(parser, op)).type])
    op.attributes |= parser.dictionary()


def _verify_same_shape(op: Op) -> None:
    scf.require_types("its result is", op.results, op.operands[:1])
    indices.require_sizes(op.result.type, op.operands[1:])


def _same_shape_sizes(constraints: Constraints, op: Op) -> None:
    constraints.same_shape(op.result, op.operands[0])
    sizes_from_operands(constraints, op)


def _parse_new_shape(parser: Parser, op: Op) -> None:
    """`%a : type{sizes} -> type{sizes}`"""
    source = parser.operand()
    op.operands = [source]
    parser.expect(":")
    parser.check_types([source], [sized_type(parser, op)])
    parser.expect("->")
    op.add_result(sized_type(parser, op))
    counts = [value.type.shape.count(None) for value in (source, op.result)]
    op.attributes |= {SEGMENTS: DenseArray("i32", [1, *counts])} | parser.dictionary()


def _result_sizes(op: Op) -> list[Value]:
    """Of a reshape or a bitcast: the operands for the `?` of its result."""
    return op.operands[1 + op.operands[0].type.shape.count(None) :]


def _verify_new_shape(op: Op) -> None:
    indices.require_tensors(op.operands[0], op.result)
    indices.require_sizes(op.result.type, _result_sizes(op))
    if op.name == RESHAPE:
        require_same_element(op.operands[0], op.result)


def _new_shape(op: Op, arrays: tuple[Array, ...]) -> list[int]:
    sizes = arrays[len(arrays) - len(_result_sizes(op)) :]
    return indices.shape_of(indices.sized(op.result.type, sizes))


def _reshape(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    return numerics.reshape(arrays[0], _new_shape(op, arrays))


def _bitcast(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    """Elements narrower than a byte lie side by side in it, the first in its lowest bits."""
    source, target, shape = op.operands[0].type, op.result.type, _new_shape(op, arrays)
    numerics.make_room((*arrays[0].shape, 8), source.dtype)
    elements = np.ascontiguousarray(arrays[0], source.dtype).reshape(-1, 1).view(np.uint8)
    bits = np.unpackbits(elements, 1, source.bits, "little")
    if bits.size != math.prod(shape) * target.bits:
        raise Invalid(f"{bits.size} bits do not make a {shape_text(shape)} of {target.element}")
    packed = np.packbits(bits.reshape(-1, target.bits), 1, "little")
    return packed.view(target.dtype).reshape(shape)


def _parse_trace(parser: Parser, op: Op) -> None:
    """`"key" = [%a : type{sizes}, ...]`"""

    def tensor() -> Value:
        value = parser.operand()
        parser.expect(":")
        parser.check_types([value], [sized_type(parser, op)])
        return value

    op.attributes["key"] = parser.string()
    parser.expect("=")
    tensors = parser.bracketed("[", tensor)
    op.attributes[SEGMENTS] = DenseArray("i32", [len(tensors), len(op.operands)])
    op.operands[:0] = tensors
    op.attributes |= parser.dictionary()


def _parse_region(parser: Parser, op: Op) -> None:
    """`[workload] -> (type{sizes}) {body} count(...) {...}`. Only the body computes anything."""
    workload = parser.bracketed("[", parser.operand) if parser.at("[") else []
    if parser.accept("->"):
        for type in parser.bracketed("(", lambda: sized_type(parser, op)):
            op.add_result(type)
    op.attributes[SEGMENTS] = DenseArray("i32", [len(op.operands), len(workload)])
    op.operands += workload
    if parser.accept("attributes"):
        op.attributes |= parser.dictionary()
    op.regions = body_and_count(parser, [])


def body_and_count(parser: Parser, arguments: list[Value]) -> list[Block]:
    """A dispatch's two regions. The second only counts workgroups, and is left empty."""
    body = parser.region(arguments)
    if parser.accept("count"):
        parser.skip_brackets()
        parser.expect("->")
        parser.types()
        parser.skip_brackets()
    return [body, Block()]


def _verify_region(op: Op) -> None:
    scf.require_types("its region takes", op.regions[0].arguments, [])
    scf.require_types("its region returns", op.regions[0].yielded, op.results)


def _run_region(interpreter: Interpreter, op: Op, *sizes: Array) -> list[Array]:
    return interpreter.run_block(op.regions[0], [])


def _one_workgroup(interpreter: Interpreter, op: Op, *workload: Array) -> list[Array]:
    return [np.ones((), np.int64)] * len(op.results)


_SAME_SHAPE = OpDefinition(
    util.passed_on,
    _verify_same_shape,
    ANY_NUMBER[1:],
    syntax=_parse_same_shape,
    sizes=_same_shape_sizes,
)

OPS = {
    "flow.tensor.constant": arith.OPS["arith.constant"],
    DYNAMIC_CONSTANT: replace(
        arith.OPS["arith.constant"],
        syntax=_parse_dynamic_constant,
        write=_write_dynamic_constant,
        sizes=_dynamic_constant_sizes,
    ),
    TIE_SHAPE: _SAME_SHAPE,
    "flow.tensor.clone": _SAME_SHAPE,
    RESHAPE: OpDefinition(
        _reshape,
        _verify_new_shape,
        ANY_NUMBER[1:],
        Role.RESHAPE,
        _parse_new_shape,
        sizes=sizes_from_operands,
    ),
    **dict.fromkeys(
        ["flow.tensor.bitcast", "iree_tensor_ext.bitcast"],
        OpDefinition(_bitcast, _verify_new_shape, ANY_NUMBER[1:], syntax=_parse_new_shape),
    ),
    "flow.tensor.trace": OpDefinition(
        show, lambda op: None, ANY_NUMBER, syntax=_parse_trace, results=0
    ),
    REGION: scf.control_flow(
        _run_region,
        _verify_region,
        ANY_NUMBER,
        syntax=_parse_region,
        regions=2,
        sizes=scf.yielded_sizes,
    ),
    # The generic form has no way to pass over the region that holds this.
    "iree_tensor_ext.dispatch.workgroup_count_from_slice": OpDefinition(
        _one_workgroup, lambda op: indices.require_indices(*op.results), ANY_NUMBER, results=3
    ),
}
