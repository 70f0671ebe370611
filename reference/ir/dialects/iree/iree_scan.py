"""`iree_linalg_ext.scan`, a running total. Models count a padded row's positions with one."""

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.loops import each_point
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import fits
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import Constraints
from attnladder.reference.ir.ops.definition import OpDefinition, Storage, require_same_element
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser

SCAN = "iree_linalg_ext.scan"


def _parse(parser: Parser, op: Op) -> None:
    """`dimension(1) inclusive(true) ins(%x : type) outs(%all, %total : types) {region} -> types`"""
    op.attributes |= parser.dictionary()
    for name in "dimension", "inclusive":
        parser.expect(name)
        parser.expect("(")
        op.attributes[name] = parser.attribute()
        parser.expect(")")
    forms.structured(parser, op)


def _verify(op: Op) -> None:
    linalg.require_results_like_outs(op)
    linalg.require_scalar_region(op)
    (x, out, total), body = op.operands, op.regions[0]
    axis, shape = op.integer("dimension"), x.type.shape
    others = shape[:axis] + shape[axis + 1 :]
    if (
        axis not in range(len(shape))
        or not fits(shape, out.type.shape)
        or not fits(others, total.type.shape)
    ):
        raise Invalid(f"its outs must be shaped as {x.name}, with and without axis {axis}")
    if len(body.arguments) != 2 or len(body.yielded) != 1:
        raise Invalid("its region must take a total and a term, and yield the new total")
    require_same_element(*op.operands, *body.arguments, *body.yielded)
    op.attribute("inclusive")


def _scan(interpreter: Interpreter, op: Op, x: Array, out: Array, total: Array) -> list[Array]:
    """An inclusive scan starts from its first term, and an exclusive one from `total`."""
    axis, is_inclusive = op.integer("dimension"), op.attributes["inclusive"]
    terms = np.moveaxis(x, axis, 0)
    if total.shape != terms.shape[1:]:
        raise Invalid(f"its outs must be shaped as {op.operands[0].name}")
    totals = numerics.writable(interpreter.rounded(terms, op.result.type))
    loops = list(map(range, total.shape))
    for (step,) in each_point([range(len(terms))]):
        if step:
            term = np.asarray(terms[step if is_inclusive else step - 1])
            (total,) = interpreter.run_region(op.regions[0], [total, term], loops)
        elif is_inclusive:
            total = np.asarray(terms[0])
        totals[step] = total
    return [np.moveaxis(totals, 0, axis), np.broadcast_to(total, terms.shape[1:])]


def _sizes(constraints: Constraints, op: Op) -> None:
    constraints.same_shape(*op.operands[:2], op.result)


OPS = {
    SCAN: OpDefinition(
        _scan, _verify, 3, syntax=_parse, results=2, regions=1, sizes=_sizes, storage=Storage.OUTS
    )
}
