"""`iree_linalg_ext.gather`, which reads the pages of a KV cache through a table of indices."""

from collections.abc import Sequence

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import DenseArray
from attnladder.reference.ir.core.ssa import Op, integer_list
from attnladder.reference.ir.core.types import Shape, fits, shape_text
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import Constraints, axis_terms
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Storage,
    require_integer,
    require_same_element,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

GATHER = "iree_linalg_ext.gather"
AXES = "dimension_map"  # for each index in a row of the table, the source's axis that it indexes


def batch_rank(op: Op) -> int:
    """How many of the result's axes come from the table. The rest are those of a slice."""
    return len(op.result.type.shape) - len(op.operands[0].type.shape) + len(op.integers(AXES))


def _parse(parser: Parser, op: Op) -> None:
    op.attributes |= parser.dictionary()
    parser.expect(AXES)
    parser.expect("=")
    op.attributes[AXES] = DenseArray("i64", integer_list(AXES, parser.attribute()))
    forms.ins_and_outs(parser, op)


def _write(printer: Printer, op: Op) -> list[str]:
    lists, result = writers.operand_lists(printer, op), op.result.type.text
    return [printer.dictionary(op, AXES), f"{AXES} = {op.integers(AXES)}", *lists, f"-> {result}"]


def _require_shapes(op: Op, shapes: Sequence[Shape]) -> None:
    source, table, *mask, out = shapes
    depth, batch = len(op.integers(AXES)), out[: batch_rank(op)]
    if not (fits(table, (*batch, depth)) or (depth == 1 and fits(table, batch))):
        raise Invalid(f"its indices are {shape_text(table)}, not {shape_text((*batch, depth))}")
    if mask and not fits(mask[0], batch):
        raise Invalid(f"its mask is {shape_text(mask[0])}, not {shape_text(batch)}")
    if not fits(source[depth:], out[len(batch) :]):
        raise Invalid(f"its result does not end in slices of {shape_text(source[depth:])}")


def _verify(op: Op) -> None:
    indices.require_tensors(*op.operands)
    linalg.require_results_like_outs(op)
    require_same_element(op.operands[0], op.result)
    require_integer(*op.operands[1:-1])
    axes = op.integers(AXES)
    if not axes or sorted(axes) != list(range(len(op.operands[0].type.shape)))[: len(axes)]:
        raise Invalid(f"`{AXES}` must be a permutation of the source's first axes, not {axes}")
    if batch_rank(op) < 0:
        raise Invalid("its result has fewer axes than one slice")
    _require_shapes(op, [operand.type.shape for operand in op.operands])


def _gather(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    _require_shapes(op, [array.shape for array in arrays])
    source, table, *mask, out = arrays
    axes, batch = op.integers(AXES), out.shape[: batch_rank(op)]
    table = np.asarray(numerics.signed(table)).reshape(*batch, len(axes))
    wanted = np.asarray(mask[0] & 1 == 1 if mask else True)
    with interpreter.only_where(wanted):
        found = indices.take(interpreter, source, [table[..., n] for n in np.argsort(axes)])
    if not mask:
        return found
    wanted = wanted.reshape(batch + (1,) * (out.ndim - len(batch)))
    return numerics.elementwise(np.where, wanted, *map(interpreter.widened, (found, out)))


def _sizes(constraints: Constraints, op: Op) -> None:
    source, table, *mask, out = map(axis_terms, op.operands)
    batch = batch_rank(op)
    constraints.same_shape(op.result, op.operands[-1])
    for sizes in zip(out[:batch], table, *mask, strict=False):
        constraints.equate(*sizes)
    for sizes in zip(reversed(out[batch:]), reversed(source), strict=False):
        constraints.equate(*sizes)
    if len(table) > batch:  # its last axis has an index for each of `AXES`
        constraints.equate(table[-1], len(op.integers(AXES)))


OPS = {
    GATHER: OpDefinition(
        _gather,
        _verify,
        (3, 4),
        syntax=_parse,
        write=_write,
        sizes=_sizes,
        indexed_axes=lambda op: [(op.operands[1], axis) for axis in op.integers(AXES)],
        storage=Storage.OUTS,
    )
}
