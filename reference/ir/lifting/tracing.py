"""Following a tensor back through the ops that only move its elements.

A transpose, a broadcast or a reshape changes where the numbers lie, and not the numbers. So the way
back keeps a layout, which says how the attention's loops index each earlier tensor:

    %k     : 2x16x64      "b/4 n d"      the source: four query heads share each head
    %wide  = broadcast    "b/4 b%4 n d"
    %heads = reshape      "b n d"
    %kt    = transpose    "b d n"        as the product of Q and K reads it

Each word of a layout indexes one axis, and `b/4` is `b // 4`. The loop `b` runs over batches and
heads together, `m` over queries, `n` over keys, and `d` and `e` over the head sizes of K and V.
`dialects/fused/layouts.py` has the whole notation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from attnladder.reference.ir.core.types import Shape
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.layouts import Axis, Layout
from attnladder.reference.ir.lifting.nodes import MOVE, Node
from attnladder.reference.ir.ops.definition import Axes, Role

# The number that leaves the other operand as it is. TOSA has no broadcast, and adds zeros instead.
_NEUTRAL = {Role.ADD: 0, Role.MULTIPLY: 1, Role.MAXIMUM: -math.inf}
_NEUTRAL_BITS = {Role.AND: 1, Role.OR: 0}


class Tensor(NamedTuple):
    """A node as the attention's loops index it. Two that are equal hold the same numbers."""

    node: Node
    layout: Layout

    @staticmethod
    def numbered(node: Node) -> Tensor:
        """With a loop of its own for each axis, named by the axis's number."""
        return Tensor(node, tuple(layouts.whole(str(i), n) for i, n in enumerate(node.shape)))

    @property
    def role(self) -> Role:
        return self.node.role

    @property
    def loops(self) -> set[str]:
        return {factor.loop for factor in layouts.factors(self.layout)}

    def operand(self, index: int, reduced: Layout = ()) -> Tensor:
        """One of the node's operands, with its layout.

        A product or a reduction has axes that its result lacks. `reduced` gives their layout.
        """
        return self._through(index, self.node.axes(index), reduced)

    def _through(self, index: int, axes: Axes, reduced: Layout = ()) -> Tensor:
        operand = self.node.operands[index]

        def follow(axis: int | None, size: int | None) -> Axis:
            if axis is None or size == 1:
                return ()
            # A negative axis is one that the node sums over, and so its result lacks.
            return self.layout[axis] if axis >= 0 else reduced[-1 - axis]

        return Tensor(operand, tuple(map(follow, axes, operand.shape)))

    def origins(self, *, through_rounding: bool = False) -> Iterator[Tensor]:
        """This tensor, then each earlier one that holds the same numbers, the earliest last.

        With `through_rounding`, the way also leads through casts to a narrower float.
        """
        tensor: Tensor | None = self
        while tensor:
            yield tensor
            tensor = tensor._one_step_back(through_rounding)

    def source(self) -> Tensor:
        """The earliest tensor with exactly these numbers: for K, the cache as it is stored."""
        return list(self.origins())[-1]

    def unrounded_source(self, passed: list[Node] | None = None) -> Tensor:
        """The earliest tensor with these numbers, before any cast rounded them.

        For `transpose(truncf(exp(x)))` that is `exp(x)`. Every node on the way is appended to
        `passed`, from which the caller learns which ops it has matched and where they round.
        """
        origins = list(self.origins(through_rounding=True))
        if passed is not None:
            passed += [tensor.node for tensor in origins]
        return origins[-1]

    def _one_step_back(self, through_rounding: bool) -> Tensor | None:
        node = self.node
        if node.role is MOVE or node.is_exact_cast or (through_rounding and node.is_float_cast):
            return self.operand(0)
        if node.role is Role.VIEW and node.view_axes is not None:
            return self._through(0, node.view_axes)
        if node.role is Role.RESHAPE:
            layout = self._before_reshape()
            return None if layout is None else Tensor(node.operands[0], layout)
        neutral = _NEUTRAL_BITS if node.type.element == "i1" else _NEUTRAL
        if node.role in neutral:
            for kept, other in (0, 1), (1, 0):
                same_type = node.operands[kept].dtype == node.dtype
                if same_type and node.operands[other].number == neutral[node.role]:
                    return self.operand(kept)
        return None

    def _before_reshape(self) -> Layout | None:
        """The layout of a reshape's operand, or None if no layout can describe it."""
        op, old_shape = self.node.op, self.node.operands[0].shape
        axis_groups = OPS[op.name].axis_groups
        groups = axis_groups(op) if axis_groups else []
        # Each piece pairs some axes of the result with the sizes that they had in the operand.
        # With several dynamic axes, only the op's own groups say which of them belong together.
        pieces: list[tuple[Layout, Shape]] = []
        if old_shape.count(None) < 2 or not groups:
            pieces.append((self.layout, old_shape))
        elif len(old_shape) > len(self.layout):  # the op merged each group into one axis
            for axis, group in zip(self.layout, groups, strict=True):
                pieces.append(((axis,), tuple(old_shape[each] for each in group)))
        else:  # the op split each axis into a group
            for size, group in zip(old_shape, groups, strict=True):
                pieces.append((tuple(self.layout[each] for each in group), (size,)))

        layout: list[Axis] = []
        for axes, sizes in pieces:
            regrouped = layouts.regrouped(layouts.factors(axes), sizes)
            if regrouped is None:
                return None
            layout += regrouped
        return tuple(layout)


def is_one_number(tensor: Tensor) -> bool:
    """Whether every element is the same, though perhaps known only at run time."""
    return not tensor.source().loops or tensor.node.number is not None
