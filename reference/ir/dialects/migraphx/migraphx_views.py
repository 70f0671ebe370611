"""Literals, and the ops that only rearrange elements."""

import math
from dataclasses import replace
from typing import Any

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import SHAPED, shape_text
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.dialects.shared.constants import constant
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import Role, require_shape
from attnladder.reference.ir.text import writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer


def _parse_literal(parser: Parser, op: Op) -> None:
    parser.expect("(")
    op.attributes["value"] = parser.attribute()
    parser.expect(")")
    parser.attributes_into(op)
    parser.expect(":")
    op.add_result(parser.type())


def _write_literal(printer: Printer, op: Op) -> list[str]:
    value = printer.attribute(op.attributes["value"])
    return [
        f"({value})",
        printer.dictionary(op, "value"),
        ":",
        op.result.type.text.removeprefix(SHAPED),
    ]


def _flatten(op: Op, array: Array) -> Array:
    """A matrix whose rows are the axes before `axis`."""
    axis = op.integer("axis")
    if abs(axis) > array.ndim:
        raise Invalid(f"a {shape_text(array.shape)} tensor has no axis {axis}")
    return numerics.reshape(array, [math.prod(array.shape[:axis]), math.prod(array.shape[axis:])])


def _slice(op: Op, array: Array) -> Array:
    index: list[Any] = [slice(None)] * array.ndim
    axes, starts, ends = graph.axes(op), op.integers("starts"), op.integers("ends")
    if not len(axes) == len(starts) == len(ends):
        raise Invalid("`axes`, `starts` and `ends` must have the same length")
    for axis, start, end in zip(axes, starts, ends, strict=True):
        index[axis] = slice(start, end)
    return array[(*index, ...)]


def _expand(op: Op, array: Array, aligned: list[int]) -> Array:
    """Give `array` the shape `aligned`, then repeat its axes of length 1 up to `out_lens`."""
    lens = op.integers("out_lens")
    require_shape(op, lens)
    if len(aligned) != len(lens) or any(
        a not in (1, n) for a, n in zip(aligned, lens, strict=True)
    ):
        raise Invalid(f"a {shape_text(array.shape)} does not broadcast to {shape_text(lens)}")
    return numerics.broadcast(numerics.reshape(array, aligned), lens)


def _broadcast(op: Op, array: Array) -> Array:
    """The operand's first axis lands at `axis`."""
    before, rank = op.integer("axis"), len(op.integers("out_lens"))
    if before not in range(max(rank, 1)):
        raise Invalid(f"the result has no axis {before}")
    shape = list(array.shape)
    while len(shape) > rank - before and shape[-1] == 1:
        shape.pop()
    return _expand(op, array, [1] * before + shape + [1] * (rank - before - len(shape)))


def _multibroadcast(op: Op, array: Array) -> Array:
    """NumPy's rule, but where the rank grows, the result's zero strides mark the new axes."""
    lens, strides = op.integers("out_lens"), op.result.type.strides
    require_shape(op, lens)
    if strides is not None and len(lens) > array.ndim:
        kept = [size if stride else 1 for size, stride in zip(lens, strides, strict=True)]
        if math.prod(kept) == array.size:
            return _expand(op, array, kept)
    return _expand(op, array, [1] * (len(lens) - array.ndim) + list(array.shape))


_literal = constant(one_fills_any_shape=True)
# Between a strided type and a tensor. Both hold the same logical array.
_same_array = replace(graph.view(lambda op, array: array, Role.RESHAPE), write=writers.cast)

OPS = {
    "literal": replace(_literal, syntax=_parse_literal, write=_write_literal),
    "constant": replace(_literal, write=writers.functional),  # what `literal` once was
    "transpose": graph.transposition(lambda op: op.integers("permutation")),
    "reshape": graph.view(lambda op, x: graph.reshape(x, op.integers("dims")), Role.RESHAPE),
    "flatten": graph.view(_flatten, Role.RESHAPE),
    "slice": graph.view(_slice),
    "broadcast": graph.view(_broadcast),
    "multibroadcast": graph.view(_multibroadcast),
    "mlir.as.logical.shape": _same_array,
    "mlir.as.underlying.shape": _same_array,
}
