"""`tensor`: sizes, fresh tensors and reshapes."""

import math
from itertools import chain

import numpy as np

from attnladder.reference.formats import Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.interpreter import Interpreter
from attnladder.reference.ir.ssa import Op, integer_list
from attnladder.reference.ir.syntax import forms
from attnladder.reference.ir.syntax.parser import Parser
from attnladder.reference.ir.types import Shape, Type

EMPTY = "tensor.empty"


def _size(array: Array) -> int:
    if array.size != 1:
        raise ValueError("a size or an axis must be one number")
    return int(array.item())


def _parse_dim(parser: Parser, op: Op) -> None:
    op.operands = parser.operands()
    parser.expect(":")
    parser.check_types(op.operands[:1], [parser.type()])
    op.add_result(Type("index"))


def _dim(interpreter: Interpreter, op: Op, tensor: Array, axis: Array) -> int:
    if _size(axis) not in range(tensor.ndim):
        raise ValueError(f"{op.operands[0].name} has no axis {_size(axis)}")
    return int(tensor.shape[_size(axis)])


def _parse_empty(parser: Parser, op: Op) -> None:
    op.operands = parser.bracketed("(", parser.operand)
    parser.expect(":")
    op.add_result(parser.type())


def _verify_empty(op: Op) -> None:
    require_integer(*op.operands)
    if len(op.operands) != op.result.type.shape.count(None):
        raise ValueError(f"it needs one size for each ? in {op.result.type}")


def _empty(interpreter: Interpreter, op: Op, *sizes: Array) -> Array:
    """Its contents are undefined, so one stored zero serves for all of them."""
    dynamic = map(_size, sizes)
    shape = [next(dynamic) if size is None else size for size in op.result.type.shape]
    return np.broadcast_to(np.zeros((), op.result.type.dtype), shape)


def _parse_collapse(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    op.attributes["reassociation"] = parser.attribute()
    forms.signature(parser, op)


def reassociation(op: Op) -> list[list[int]]:
    """For each axis of a collapsed tensor, the operand's axes that it merges."""
    groups = op.attribute("reassociation")
    if not isinstance(groups, list):
        raise ValueError("`reassociation` must be a list of lists of axes")
    return [integer_list("reassociation", group) for group in groups]


def _collapsed(op: Op, shape: Shape) -> Shape:
    groups = [[shape[axis] for axis in group] for group in reassociation(op)]
    return tuple(None if None in sizes else math.prod(n or 0 for n in sizes) for sizes in groups)


def _verify_collapse(op: Op) -> None:
    shape, groups = op.operands[0].type.shape, reassociation(op)
    to_scalar = not groups and set(shape) <= {1}
    if not to_scalar and (list(chain(*groups)) != list(range(len(shape))) or not all(groups)):
        raise ValueError(f"{groups} must list the operand's {len(shape)} axes in order")
    require_same_element(op.operands[0], op.result)
    require_shape(op, _collapsed(op, shape))


def _collapse(interpreter: Interpreter, op: Op, tensor: Array) -> Array:
    return numerics.reshape(tensor, [size or 0 for size in _collapsed(op, tensor.shape)])


OPS = {
    "tensor.dim": OpDefinition(
        _dim, lambda op: require_integer(op.operands[1]), 2, syntax=_parse_dim
    ),
    EMPTY: OpDefinition(_empty, _verify_empty, ANY_NUMBER, syntax=_parse_empty),
    "tensor.collapse_shape": OpDefinition(
        _collapse, _verify_collapse, 1, Role.RESHAPE, _parse_collapse
    ),
}
