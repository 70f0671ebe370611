"""An integer tensor as `row_step * i + key_step * j + offset`, for query `i` and key `j`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.fused import fused_spec, layouts
from attnladder.reference.ir.dialects.fused.fused_spec import BATCH, KEYS, QUERIES, Kind
from attnladder.reference.ir.dialects.fused.layouts import Factor, Layout, Loops
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role

MAX_DEPTH = 6  # deep enough for any offset, and it keeps the count of terms small
MAX_CONSTANT = 1 << 30  # a sum with a larger one may well wrap around


@dataclass(frozen=True)
class Sum:
    row_step: int = 0
    key_step: int = 0
    constant: int = 0
    terms: tuple[tuple[int, Tensor], ...] = ()  # each with its sign; they vary by batch alone

    def __add__(self, other: Sum) -> Sum:
        return Sum(
            self.row_step + other.row_step,
            self.key_step + other.key_step,
            self.constant + other.constant,
            self.terms + other.terms,
        )

    def __mul__(self, sign: int) -> Sum:
        terms = tuple((sign * own, tensor) for own, tensor in self.terms)
        return Sum(sign * self.row_step, sign * self.key_step, sign * self.constant, terms)


def as_sum(tensor: Tensor, loops: Loops, depth: int = MAX_DEPTH) -> Sum | None:
    """Read an integer tensor as a `Sum`, by following additions back to indices and constants."""
    tensor = tensor.source()
    node = tensor.node
    if node.dtype.kind not in "iu" or not np.can_cast(node.dtype, np.int64):
        return None
    if all(loop[0] == BATCH for loop in tensor.loops) and node.array is None:
        return Sum(terms=((1, tensor),))
    # Narrow and unsigned integers wrap around within the range of real lengths.
    if depth and node.dtype in (np.int32, np.int64):
        if node.role in (Role.ADD, Role.SUBTRACT):
            left, right = (as_sum(tensor.operand(index), loops, depth - 1) for index in (0, 1))
            return left and right and left + right * (1 if node.role is Role.ADD else -1)
        if node.role is Role.CAST and tensor.operand(0).source().role is Role.INDEX:
            return as_sum(tensor.operand(0), loops)
    if node.role is Role.INDEX:
        for loop, step in (QUERIES, Sum(row_step=1)), (KEYS, Sum(key_step=1)):
            if layouts.factors(tensor.layout) == (Factor(loop, loops.get(loop)),):
                return step
    return _constant_sum(tensor, loops)


def _constant_sum(tensor: Tensor, loops: Loops) -> Sum | None:
    """The same for a constant, such as `[0, 1, 2, ...]`, whose elements go up in even steps."""
    array, matrices = tensor.node.array, table(tensor, loops)
    if array is None or matrices is None or not matrices.size:
        return None
    compact = numerics.stored(matrices).astype(np.int64)
    steps = [np.diff(compact, axis=axis) for axis in (-2, -1)]
    is_even = all((step == step.flat[0]).all() for step in steps if step.size)
    if np.abs(compact).max() > MAX_CONSTANT or not is_even:
        return None
    row_step, key_step = (int(step.flat[0]) if step.size else 0 for step in steps)
    # What is left at the first query and key. It differs by batch where the keys are split.
    flat = layouts.factors(tensor.layout)
    by_factor = array.reshape([factor.size or 0 for factor in flat])
    corner = by_factor[(*(slice(None) if f.loop[0] == BATCH else 0 for f in flat), ...)]
    if (corner == corner.flat[0]).all():
        return Sum(row_step, key_step, int(corner.flat[0]))
    layout = tuple((factor,) for factor in flat if factor.loop[0] == BATCH)
    offsets = literal(np.array(corner, np.int64), "i64", tensor.node.op, layout)
    return Sum(row_step, key_step, terms=((1, offsets),))


def literal(array: Array, element: str, beside: Op, layout: Layout = ()) -> Tensor:
    """A new constant. Its op is in no block yet."""
    type = Type(element, array.shape, is_tensor=bool(layout))
    op = Op("arith.constant", beside.location, attributes={"value": Constant(array, type)})
    return Tensor(Node(Role.CONSTANT, op, type, value=op.add_result(type), foldable=True), layout)


def matrix_shape(loops: Loops) -> list[int | None]:
    """The counts of queries and keys."""
    groups = ([loops[loop] for loop in group] for group in fused_spec.groups(loops, Kind.ADD)[1:])
    return [None if None in sizes else math.prod(size or 0 for size in sizes) for sizes in groups]


def table(tensor: Tensor, loops: Loops) -> Array | None:
    """A constant as (*leading, queries, keys), with length 1 for a dynamic loop that it ignores."""
    tensor = tensor.source()
    if any(loops[loop] is None for loop in tensor.loops) or tensor.node.array is None:
        return None
    sizes = {loop: 1 if size is None else size for loop, size in loops.items()}
    groups = fused_spec.groups(loops, Kind.ADD)
    return layouts.arranged(tensor.node.array, tensor.layout, groups, sizes)
