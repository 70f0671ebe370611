"""Constants, and the ops that move elements without changing them."""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Shape, fits, shape_text
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.dialects.shared.concatenation import concatenation
from attnladder.reference.ir.dialects.shared.constants import constant
from attnladder.reference.ir.dialects.shared.graph import integers, shape_of, view
from attnladder.reference.ir.dialects.tosa.tosa_quantised import old_setting, wide
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter


def _reshape(op: Op, array: Array) -> Array:
    reshaped = graph.reshape(array, integers(op, "new_shape"))
    declared = op.result.type
    # Old MLIR went by the result's type, so files exist whose attribute leaves out a 1.
    if len(op.operands) == 1 and declared.ranked and None not in declared.shape:
        squeezed = [[size for size in x if size != 1] for x in (declared.shape, reshaped.shape)]
        if squeezed[0] == squeezed[1]:
            return reshaped.reshape(declared.static_shape)
    return reshaped


def _slice(op: Op, array: Array) -> Array:
    """A size of -1 runs to the end of its axis."""
    starts, sizes = integers(op, "start"), integers(op, "size", 2)
    if not len(starts) == len(sizes) == array.ndim:
        raise Invalid(f"it needs a start and a size for each of {array.ndim} axes")
    index: list[Any] = []
    for start, size, length in zip(starts, sizes, array.shape, strict=True):
        end = length if size == -1 else start + size
        if not 0 <= start <= end <= length:
            raise Invalid(f"{sizes} from {starts} is outside a {shape_text(array.shape)}")
        index.append(slice(start, end))
    return array[(*index, ...)]


def _tile(op: Op, array: Array) -> Array:
    """Repeating an axis of length 1 is a broadcast, and stays a view."""
    multiples = integers(op, "multiples")
    if len(multiples) != array.ndim or min(multiples, default=0) < 0:
        raise Invalid(f"{multiples} is not a count for each of {array.ndim} axes")
    pairs = list(zip(multiples, array.shape, strict=True))
    spaced = array[(None, slice(None)) * array.ndim + (...,)]
    repeated = numerics.broadcast(spaced, [size for pair in pairs for size in pair])
    return numerics.reshape(repeated, [count * size for count, size in pairs])


def _pad_widths(op: Op) -> list[tuple[int, int]]:
    """How many elements go before and after each axis."""
    flat, rank = integers(op, "padding"), len(shape_of(op))
    if len(flat) != 2 * rank or min(flat, default=0) < 0:
        raise Invalid(f"it needs two widths, neither negative, for each of {rank} axes")
    return list(zip(flat[::2], flat[1::2], strict=True))


def _verify_pad(op: Op) -> None:
    require_same_element(op.operands[0], *op.operands[2:], op.result)
    pairs = zip(shape_of(op), _pad_widths(op), strict=True)
    require_shape(op, [None if size is None else size + sum(pair) for size, pair in pairs])
    if len(op.operands) == 3 and set(shape_of(op, 2)) - {1}:
        raise Invalid("it pads with one number")


def _pad(interpreter: Interpreter, op: Op, array: Array, padding: Array, *fill: Array) -> Array:
    pairs = list(zip(array.shape, _pad_widths(op), strict=True))
    shape = [size + sum(pair) for size, pair in pairs]
    number = fill[0].reshape(()) if fill else np.asarray(old_setting(op, "input_zp"))
    padded = numerics.writable(
        numerics.broadcast(interpreter.rounded(number, op.result.type), shape)
    )
    padded[tuple(slice(before, before + size) for size, (before, _) in pairs)] = array
    return padded


def _rows_shape(values: Shape, indices: Shape, *new: Shape) -> Shape:
    """Of the rows that are read or written. Dynamic sizes are checked again at run time."""
    if len(values) != 3 or not fits((values[0], None), indices):
        shapes = f"{shape_text(values)} and {shape_text(indices)}"
        raise Invalid(f"it takes NxKxC values and NxW indices, not {shapes}")
    rows = (*indices, values[2])
    if new and not fits(rows, new[0]):
        raise Invalid(f"its new rows must be a {shape_text(rows)}")
    return rows


def _verify_rows(op: Op) -> None:
    require_integer(op.operands[1])
    require_same_element(op.operands[0], *op.operands[2:], op.result)
    rows = _rows_shape(*(operand.type.shape for operand in op.operands))
    require_shape(op, rows if op.name == "tosa.gather" else shape_of(op))


def _rows(values: Array, indices: Array) -> tuple[Array, Array]:
    """The index of the rows `values[n, indices[n, w]]`."""
    indices = wide(indices)
    outside = (indices < 0) | (indices >= values.shape[1])
    if outside.any():
        raise Invalid(f"the index {indices[outside][0]} is not one of {values.shape[1]} rows")
    return np.arange(len(values))[:, None], indices


def _gather(interpreter: Interpreter, op: Op, values: Array, indices: Array) -> Array:
    _rows_shape(values.shape, indices.shape)
    numerics.make_room((*indices.shape, values.shape[2]), values.dtype)
    return values[_rows(values, indices)]


def _scatter(interpreter: Interpreter, op: Op, values: Array, indices: Array, new: Array) -> Array:
    _rows_shape(values.shape, indices.shape, new.shape)
    if (np.diff(np.sort(indices)) == 0).any():
        raise Invalid("it writes one row twice, which TOSA leaves undefined")
    result = numerics.writable(interpreter.rounded(values, op.result.type))
    result[_rows(values, indices)] = new
    return result


OPS = {
    "const": constant(("values", "value")),
    "const_shape": constant(("values", "value")),
    "identity": view(lambda op, x: x, Role.RESHAPE),
    "reshape": view(_reshape, Role.RESHAPE, (1, 2)),
    "transpose": graph.transposition(lambda op: integers(op, "perms"), (1, 2)),
    "slice": view(_slice, operands=(1, 3)),
    "tile": view(_tile, operands=(1, 2)),
    "reverse": view(lambda op, x: np.flip(x, tuple(graph.axes(op)))),
    "concat": concatenation(graph.axis),
    "pad": OpDefinition(_pad, _verify_pad, (2, 3)),
    "gather": OpDefinition(_gather, _verify_rows, 2, indexed_axes=lambda op: [(op.operands[1], 1)]),
    "scatter": OpDefinition(_scatter, _verify_rows, 3),
}
