"""Explaining a mask as edges of the band of visible keys. What is not explained stays dense.

A comparison of integers is followed back to constants, loop indices and run-time values. If the
condition for keeping key `j` in row `i` then reads

    row_step * i + key_step * j + offset >= 0

with an offset that varies over batches and heads alone, the two steps say which edge it is: (1, -1)
is causal, (-1, 1) a window, and (0, -1) a `kv_len`. If the mask is a constant array, we find the
narrowest band around its True entries, and use that if the two are equal.
"""

import math
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.dialects.fused.fused_spec import Kind
from attnladder.reference.ir.dialects.fused.layouts import Loops
from attnladder.reference.ir.lifting import sums
from attnladder.reference.ir.lifting.nodes import MAX_FOLDED
from attnladder.reference.ir.lifting.sums import Sum
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.problem import Band

# Between integers, each is `sign * (left - right) + extra >= 0`. These are the sign and the extra.
_COMPARISONS = {
    Role.GREATER: (1, -1),
    Role.GREATER_OR_EQUAL: (1, 0),
    Role.LESS: (-1, -1),
    Role.LESS_OR_EQUAL: (-1, 0),
}
MAX_DEPTH = 6  # of `and` and `or`


class Mask(NamedTuple):
    """An edge with its offset, or a dense mask with its condition."""

    kind: Kind
    offset: Sum | None = None
    condition: Tensor | None = None


def explained(condition: Tensor, keeps: bool, loops: Loops, depth: int = MAX_DEPTH) -> list[Mask]:
    """The masks that together do what `condition` does: edges if possible, else one dense mask.

    If `keeps`, a key is visible where the condition is true. If not, it is hidden there.
    """
    masks = _from_ops(condition.source(), keeps, loops, depth)
    if masks and any(mask.offset for mask in masks):
        return masks
    if (table := sums.table(condition, loops)) is not None:
        visible = numerics.elementwise(lambda x: (x != 0) == keeps, table)
        if (edges := _band(visible, loops)) is not None:
            return edges
    return [Mask(Kind.KEEP if keeps else Kind.HIDE, None, condition)]


def _from_ops(condition: Tensor, keeps: bool, loops: Loops, depth: int) -> list[Mask] | None:
    """Explain a condition by the op that makes it: a comparison, or logic on other conditions."""
    node, role = condition.node, condition.role

    def of_operand(index: int, keeps: bool) -> list[Mask]:
        return explained(condition.operand(index), keeps, loops, depth - (len(node.operands) > 1))

    if role in _COMPARISONS:
        sign, extra = _COMPARISONS[role]
        left, right = (sums.as_sum(condition.operand(index), loops) for index in (0, 1))
        if left is None or right is None:
            return None
        margin = (left + right * -1) * sign + Sum(constant=extra)
        edge = _edge(margin if keeps else margin * -1 + Sum(constant=-1), loops)
        return edge and [edge]
    if depth == 0:
        return None
    if role is Role.CAST and _is_boolean(condition.operand(0)):
        return of_operand(0, keeps)
    if (
        role in (Role.EQUAL, Role.NOT_EQUAL)
        and node.operands[1].number == 0
        and _is_boolean(condition.operand(0))
    ):
        return of_operand(0, keeps == (role is Role.NOT_EQUAL))
    if role is Role.SELECT:
        when_set, when_clear = (branch.number for branch in node.operands[1:])
        if None not in (when_set, when_clear) and bool(when_set) != bool(when_clear):
            return of_operand(0, keeps == bool(when_set))
    if node.type.element != "i1":
        return None
    if role is Role.NOT or (role is Role.XOR and node.operands[1].number):
        return of_operand(0, not keeps)
    if role is (Role.AND if keeps else Role.OR):
        return of_operand(0, keeps) + of_operand(1, keeps)
    return None


def _is_boolean(tensor: Tensor) -> bool:
    """Whether it holds only 0 and 1, so that no cast can turn one into the other."""
    tensor = tensor.source()
    node = tensor.node
    if node.role is Role.CAST and node.type.element != "i1":
        return _is_boolean(tensor.operand(0))
    if node.role is Role.SELECT:
        return {branch.number for branch in node.operands[1:]} <= {0, 1}
    return node.type.element == "i1" or node.role in _COMPARISONS


def _edge(margin: Sum, loops: Loops) -> Mask | None:
    """The edge that keeps the keys where `margin >= 0`."""
    row_step, key_step = margin.row_step, margin.key_step
    queries, keys = sums.matrix_shape(loops)
    # Along a loop of length 1 the index is 0, so any step will do.
    if keys == 1:
        key_step = -row_step or -1
    if queries == 1 and key_step == 1:
        row_step = -1
    readings = {
        (1, -1): Mask(Kind.CAUSAL, margin),
        (-1, 1): Mask(Kind.WINDOW, margin * -1),
        (0, -1): Mask(Kind.KV_LEN, margin + Sum(constant=1)),
    }
    return readings.get((row_step, key_step))


def _band(visible: Array, loops: Loops) -> list[Mask] | None:
    """The fewest edges that keep just the keys that are True in each matrix of `visible`."""
    if not 0 < math.prod(size or 0 for size in sums.matrix_shape(loops)) <= MAX_FOLDED:
        return None
    first = visible[(0,) * (visible.ndim - 2)]
    if not first.any() or (numerics.stored(visible) != first).any():
        return None
    queries, keys = first.shape
    rows = np.flatnonzero(first.any(1))
    starts, ends = first.argmax(1)[rows], keys - 1 - first[:, ::-1].argmax(1)[rows]
    band = Band(int(ends.max()) + 1, int((starts - rows).min()), int((ends - rows).max()), queries)
    everything = Band(keys, -queries, keys, queries)

    def fits(band: Band) -> bool:
        return bool((band.visible(range(queries), range(keys)) == first).all())

    if not fits(band):
        return None
    # Drop each edge that the others make needless. Where either of two would do, the later one
    # stays: a single query gets a `kv_len`, and several get a causal edge.
    order = ("highest", "kv_len", "lowest") if queries == 1 else ("lowest", "kv_len", "highest")
    for name in order:
        wider = band._replace(**{name: getattr(everything, name)})
        band = wider if fits(wider) else band
    kinds = Kind.KV_LEN, Kind.WINDOW, Kind.CAUSAL
    edges = zip(kinds, band[:3], everything[:3], strict=True)
    return [Mask(kind, Sum(constant=offset)) for kind, offset, limit in edges if offset != limit]


def additive(bias: Tensor, loops: Loops, ceiling: float) -> tuple[list[Mask], float] | None:
    """Match a bias that holds only 0 and one number below `ceiling`, such as -inf or -10000.

    Returns the masks that keep the keys where it is 0, and that number.
    """
    bias = bias.source()
    if bias.role is Role.SELECT:
        when_set, when_clear = (branch.number for branch in bias.node.operands[1:])
        if when_set is not None and when_clear is not None and max(when_set, when_clear) == 0:
            low = min(when_set, when_clear)
            if not low < ceiling:
                return None
            return explained(bias.operand(0), when_set == 0, loops), low
    if (table := sums.table(bias, loops)) is None or not table.size:
        return None
    low = float(numerics.stored(table).min())
    is_two_valued = numerics.elementwise(lambda x: (x == 0) | (x == low), table)
    if not (low < ceiling and numerics.stored(is_two_valued).all()):
        return None
    edges = _band(numerics.elementwise(lambda x: x == 0, table), loops)
    return (edges, low) if edges else None
