"""`tensor`'s reshapes and casts: the same elements in the same order, under another type."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import DYNAMIC, DenseArray
from attnladder.reference.ir.core.ssa import Op, Value, integer_list
from attnladder.reference.ir.core.types import Shape, fits, shape_text
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import Constraints, axis_terms, pointwise_sizes
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    Storage,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, unchanged
from attnladder.reference.ir.ops.size_solver import Rule
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

COLLAPSE, EXPAND = "tensor.collapse_shape", "tensor.expand_shape"
OUTPUT_SHAPE = "static_output_shape"


def reassociation(op: Op) -> list[list[int]]:
    """For each axis of the collapsed tensor, the axes of the expanded one that it stands for."""
    groups = op.attribute("reassociation")
    if not isinstance(groups, list):
        raise Invalid("`reassociation` must be a list of lists of axes")
    return [integer_list("reassociation", group) for group in groups]


def _parse(parser: Parser, op: Op) -> None:
    """`%a [[0, 1], [2]] output_shape [%n, 2, 4] : type into type`"""
    source = parser.operand()
    op.operands = [source]
    op.attributes["reassociation"] = parser.attribute()
    if op.name == EXPAND and parser.accept("output_shape"):
        op.attributes[OUTPUT_SHAPE] = parser.mixed_list(op)
    op.attributes |= parser.dictionary()
    parser.expect(":")
    parser.check_types([source], [parser.type()])
    parser.expect("into")
    shape = op.add_result(parser.type()).type.shape
    if op.name == EXPAND and None not in shape:
        op.attributes.setdefault(OUTPUT_SHAPE, DenseArray("i64", shape))


def _write(printer: Printer, op: Op) -> list[str]:
    source, *sizes = op.operands
    pieces = [printer.name(source), str(reassociation(op))]
    if OUTPUT_SHAPE in op.attributes:
        pieces += ["output_shape", printer.mixed_list(op.integers(OUTPUT_SHAPE), iter(sizes))]
    types = f": {source.type.text} into {op.result.type.text}"
    return [*pieces, printer.dictionary(op, "reassociation", OUTPUT_SHAPE), f"\n{types}"]


def _collapsed(op: Op, shape: Sequence[int | None]) -> Shape:
    groups = [[shape[axis] for axis in group] for group in reassociation(op)]
    return tuple(None if None in sizes else math.prod(n or 0 for n in sizes) for sizes in groups)


def _verify_groups(op: Op, expanded: Value) -> None:
    indices.require_tensors(op.operands[0], op.result)
    require_same_element(op.operands[0], op.result)
    shape, groups = expanded.type.shape, reassociation(op)
    to_scalar = not groups and set(shape) <= {1}
    if not to_scalar and (list(chain(*groups)) != list(range(len(shape))) or not all(groups)):
        raise Invalid(f"{groups} must list the {len(shape)} axes in order")


def _verify_collapse(op: Op) -> None:
    _verify_groups(op, op.operands[0])
    require_shape(op, _collapsed(op, op.operands[0].type.shape))


def _collapse(interpreter: Interpreter, op: Op, tensor: Array) -> Array:
    return numerics.reshape(tensor, [size or 0 for size in _collapsed(op, tensor.shape)])


def _require_split(op: Op, before: Shape, after: Sequence[int | None]) -> None:
    if not fits(before, _collapsed(op, after)):
        raise Invalid(f"a {shape_text(before)} cannot be split into a {shape_text(after)}")


def _verify_expand(op: Op) -> None:
    _verify_groups(op, op.result)
    _require_split(op, op.operands[0].type.shape, op.result.type.shape)
    indices.require_indices(*op.operands[1:])
    if OUTPUT_SHAPE in op.attributes:
        indices.mixed_lists(op, [OUTPUT_SHAPE], op.operands[1:])
        require_shape(op, [None if n == DYNAMIC else n for n in op.integers(OUTPUT_SHAPE)])


def _expand(interpreter: Interpreter, op: Op, tensor: Array, *sizes: Array) -> Array:
    if OUTPUT_SHAPE in op.attributes:
        shape = indices.shape_of(*indices.mixed_lists(op, [OUTPUT_SHAPE], sizes))
    else:  # before MLIR 19, a group could have one `?`, which took what was left
        shape = [1 if size is None else size for size in op.result.type.shape]
        for group, total in zip(reassociation(op), tensor.shape, strict=True):
            for axis in group:
                if op.result.type.shape[axis] is None:
                    shape[axis] = total // (math.prod(shape[each] for each in group) or 1)
    _require_split(op, tensor.shape, shape)
    return numerics.reshape(tensor, shape)


def _group_sizes(constraints: Constraints, op: Op) -> None:
    """Each axis of the collapsed tensor is the product of its group in the expanded one."""
    if op.name == COLLAPSE:
        expanded, collapsed = axis_terms(op.operands[0]), axis_terms(op.result)
    else:
        collapsed, expanded = axis_terms(op.operands[0]), axis_terms(op.result)
    for size, group in zip(collapsed, reassociation(op), strict=True):
        parts = [expanded[axis] for axis in group]
        constraints.total(math.prod, size, parts)
        unknown = [part for part in parts if not isinstance(part, int)]
        known = math.prod(part for part in parts if isinstance(part, int))
        if len(unknown) == 1 and known:  # the other way round; `total` refuses a remainder
            constraints.add(Rule([size], unknown, partial(_quotient, known)), computes=False)
    if op.name == EXPAND and OUTPUT_SHAPE in op.attributes:
        (stated,) = indices.mixed_lists(op, [OUTPUT_SHAPE], op.operands[1:])
        for pair in zip(expanded, stated, strict=True):
            constraints.equate(*pair)


def _quotient(divisor: int, number: int) -> list[int]:
    return [number // divisor]


def _parse_reshape(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand(), *parser.bracketed("(", parser.operand)]
    op.attributes |= parser.dictionary()
    parser.expect(":")
    forms.functional_type(parser, op)


def _verify_reshape(op: Op) -> None:
    require_same_element(op.operands[0], op.result)
    require_integer(op.operands[1])


def _reshape(interpreter: Interpreter, op: Op, tensor: Array, shape: Array) -> Array:
    return numerics.reshape(tensor, indices.shape_of(shape.ravel().tolist()))


def _verify_cast(op: Op) -> None:
    require_same_element(op.operands[0], op.result)
    if op.operands[0].type.ranked:
        require_shape(op, op.operands[0].type.shape)


_COLLAPSE = OpDefinition(
    _collapse,
    _verify_collapse,
    1,
    Role.RESHAPE,
    _parse,
    write=_write,
    axis_groups=reassociation,
    sizes=_group_sizes,
)

OPS = {
    COLLAPSE: _COLLAPSE,
    EXPAND: replace(_COLLAPSE, evaluate=_expand, verify=_verify_expand, operands=ANY_NUMBER[1:]),
    "tensor.reshape": OpDefinition(
        _reshape, _verify_reshape, 2, syntax=_parse_reshape, storage=Storage.OPERAND
    ),
    "tensor.cast": OpDefinition(
        unchanged,
        _verify_cast,
        1,
        Role.RESHAPE,
        write=writers.cast,
        operand_axes=lambda op: [tuple(range(len(op.result.type.shape)))],  # each stays in place
        sizes=pointwise_sizes,
    ),
}
