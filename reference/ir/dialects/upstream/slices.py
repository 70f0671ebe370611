"""`tensor`'s slices and padding. A slice has an offset, a size and a stride for each axis."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import DYNAMIC, SEGMENTS, UNIT, DenseArray
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Shape, fits, shape_text
from attnladder.reference.ir.dialects.upstream import tensor
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import Constraints, axis_terms
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    Storage,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

EXTRACT, INSERT = "tensor.extract_slice", "tensor.insert_slice"
PARALLEL_INSERT = "tensor.parallel_insert_slice"
LISTS = ("static_offsets", "static_sizes", "static_strides")
PADDING = ("static_low", "static_high")


def set_slice(op: Op, *lists: Sequence[int | Value]) -> None:
    """Give a slicing op, which has its tensors already, its offsets, sizes and strides."""
    tensors = len(op.operands)
    for name, items in zip(LISTS, lists, strict=True):
        op.attributes[name] = DenseArray(
            "i64", [n if isinstance(n, int) else DYNAMIC for n in items]
        )
        op.operands += [item for item in items if isinstance(item, Value)]
    _set_segments(op, tensors, LISTS)


def _set_segments(op: Op, tensors: int, names: Sequence[str]) -> None:
    counts = [indices.dynamic_count(op, name) for name in names]
    op.attributes[SEGMENTS] = DenseArray("i32", [1] * tensors + counts)


def _parse(parser: Parser, op: Op) -> None:
    """`%whole[offsets] [sizes] [strides] : type to type`, or `%part into %whole[...`"""
    op.operands = [parser.operand()]
    if op.name != EXTRACT:
        parser.expect("into")
        op.operands.append(parser.operand())
    tensors = list(op.operands)
    op.attributes |= {name: parser.mixed_list(op) for name in LISTS} | parser.dictionary()
    _set_segments(op, len(tensors), LISTS)
    parser.expect(":")
    types = [parser.type()]
    parser.expect("to" if op.name == EXTRACT else "into")
    types.append(parser.type())
    parser.check_types(tensors, types[: len(tensors)])
    if op.name != PARALLEL_INSERT:
        op.add_result(types[1])


def _write(printer: Printer, op: Op) -> list[str]:
    tensors = op.operands[: 1 if op.name == EXTRACT else 2]
    dynamic = iter(op.operands[len(tensors) :])
    lists = " ".join(printer.mixed_list(op.integers(name), dynamic) for name in LISTS)
    word, last = ("to", op.result) if op.name == EXTRACT else ("into", tensors[1])
    return [
        " into ".join(map(printer.name, tensors)) + lists,
        printer.dictionary(op, SEGMENTS, *LISTS),
        f"\n: {tensors[0].type.text} {word} {last.type.text}",
    ]


def _kept_axes(sizes: Sequence[int | None], part: Shape) -> list[int]:
    """The axes of a slice that its type has. The type may drop any of size 1."""
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        left = part[len(kept) :]
        must_keep = len(left) == len(sizes) - axis
        if left and (size == left[0] or (must_keep and fits([size], left[:1]))):
            kept.append(axis)
        elif size != 1:
            break
    else:
        if len(kept) == len(part):
            return kept
    raise Invalid(f"its slice is {shape_text(sizes)}, but is declared {shape_text(part)}")


def kept_axes(op: Op) -> list[int]:
    part = op.result if op.name == EXTRACT else op.operands[0]
    sizes = [None if size == DYNAMIC else size for size in op.integers(LISTS[1])]
    return _kept_axes(sizes, part.type.shape)


def checked_slice(axis: int, length: int, offset: int, size: int, stride: int) -> slice:
    last = offset + (size - 1) * stride
    if (
        size < 0
        or not stride
        or (size and not 0 <= min(offset, last) <= max(offset, last) < length)
    ):
        raise Invalid(
            f"a slice of {size} from {offset} in steps of {stride} "
            f"does not fit axis {axis}, of size {length}"
        )
    return (
        slice(offset, last + stride if last + stride >= 0 else None, stride) if size else slice(0)
    )


def _part_whole_and_indices(op: Op) -> list[Value]:
    return [op.result, *op.operands] if op.name == EXTRACT else op.operands


def _verify(op: Op) -> None:
    part, whole, *dynamic = _part_whole_and_indices(op)
    indices.require_tensors(part, whole)
    indices.require_indices(*dynamic)
    require_same_element(part, whole, *op.results)
    lists = indices.mixed_lists(op, LISTS, [None] * len(dynamic))
    if any(len(each) != len(whole.type.shape) for each in lists):
        raise Invalid(f"it needs an offset, a size and a stride for each axis of {whole.type}")
    kept_axes(op)
    for axis, numbers in enumerate(zip(whole.type.shape, *lists, strict=True)):
        if None not in numbers:
            checked_slice(axis, *numbers)
    if op.name == INSERT:
        require_shape(op, whole.type.shape)


def _sizes(constraints: Constraints, op: Op) -> None:
    part, whole, *dynamic = _part_whole_and_indices(op)
    offsets, sizes, strides = indices.mixed_lists(op, LISTS, dynamic)
    for size, axis in zip(axis_terms(part), kept_axes(op), strict=True):
        constraints.equate(size, sizes[axis])
    for length, offset, size, stride in zip(
        axis_terms(whole), offsets, sizes, strides, strict=True
    ):
        constraints.require(partial(checked_slice, 0), length, offset, size, stride)
        if offset in constraints.loop_ends:  # a tile of a loop over this axis
            constraints.require(operator.le, constraints.loop_ends[offset], length)
    if op.name == INSERT:
        constraints.same_shape(op.result, whole)


def _part_of(op: Op, whole: Array, dynamic: Sequence[Array]) -> Array:
    lists = indices.mixed_lists(op, LISTS, list(map(indices.number, dynamic)))
    axes = zip(range(whole.ndim), whole.shape, *lists, strict=True)
    index: list[Any] = [checked_slice(*numbers) for numbers in axes]
    part = whole[(*index, ...)]
    return part.reshape([part.shape[axis] for axis in kept_axes(op)])


def _extract(interpreter: Interpreter, op: Op, whole: Array, *dynamic: Array) -> Array:
    return _part_of(op, whole, dynamic)


def insert_in_place(op: Op, part: Array, whole: Array, *dynamic: Array) -> Array:
    place = _part_of(op, whole, dynamic)
    if place.shape != part.shape:
        raise Invalid(f"it puts a {shape_text(part.shape)} in a {shape_text(place.shape)}")
    place[...] = part
    return whole


def _insert(interpreter: Interpreter, op: Op, part: Array, whole: Array, *dynamic: Array) -> Array:
    if not op.results:
        raise Invalid("it belongs in an scf.forall.in_parallel")
    copy = numerics.writable(interpreter.rounded(whole, op.result.type))
    return insert_in_place(op, part, copy, *dynamic)


def _parse_pad(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    if parser.accept("nofold"):
        op.attributes["nofold"] = UNIT
    for name in PADDING:
        parser.expect(name.removeprefix("static_"))
        op.attributes[name] = parser.mixed_list(op)
    _set_segments(op, 1, PADDING)
    op.regions = [parser.region()]
    op.attributes |= parser.dictionary()
    parser.expect(":")
    parser.check_types(op.operands[:1], [parser.type()])
    parser.expect("to")
    op.add_result(parser.type())


def _padded(op: Op, shape: Shape, dynamic: Sequence[Any]) -> list[Any]:
    low, high = indices.mixed_lists(op, PADDING, dynamic)
    if not len(low) == len(high) == len(shape):
        raise Invalid(f"it needs a low and a high padding for each of {len(shape)} axes")
    if any(amount is not None and amount < 0 for amount in low + high):
        raise Invalid("a padding cannot be negative")
    return [None if None in parts else sum(parts) for parts in zip(low, shape, high, strict=True)]


def _verify_pad(op: Op) -> None:
    source, *dynamic = op.operands
    indices.require_tensors(source)
    indices.require_indices(*dynamic)
    require_same_element(source, op.result)
    require_shape(op, _padded(op, source.type.shape, [None] * len(dynamic)))
    tensor.verify_element_region(op)


def _pad_sizes(constraints: Constraints, op: Op) -> None:
    low, high = indices.mixed_lists(op, PADDING, op.operands[1:])
    padded, source = axis_terms(op.result), axis_terms(op.operands[0])
    for size, *parts in zip(padded, source, low, high, strict=False):  # unranked, it has no axes
        constraints.total(sum, size, [part for part in parts if part != 0])


def _pad(interpreter: Interpreter, op: Op, source: Array, *dynamic: Array) -> Array:
    amounts = list(map(indices.number, dynamic))
    shape, (low, _) = _padded(op, source.shape, amounts), indices.mixed_lists(op, PADDING, amounts)
    inside = tuple(slice(n, n + size) for n, size in zip(low, source.shape, strict=True))
    border = numerics.writable(numerics.broadcast(np.asarray(True), shape))
    border[inside] = False
    with interpreter.only_where(border):
        padding = tensor.generated(interpreter, op, shape)
    result = numerics.writable(interpreter.rounded(padding, op.result.type))
    result[inside] = source
    return result


_INSERT = OpDefinition(_insert, _verify, ANY_NUMBER[2:], syntax=_parse, write=_write, sizes=_sizes)

OPS = {
    EXTRACT: OpDefinition(
        _extract,
        _verify,
        ANY_NUMBER[1:],
        Role.VIEW,
        _parse,
        write=_write,
        sizes=_sizes,
        storage=Storage.NONE,
    ),
    INSERT: _INSERT,
    PARALLEL_INSERT: replace(_INSERT, results=0),
    "tensor.pad": OpDefinition(
        _pad, _verify_pad, ANY_NUMBER[1:], syntax=_parse_pad, regions=1, sizes=_pad_sizes
    ),
}
