"""Following a tensor back through the ops that only move its elements."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.layouts import Axis, Layout
from attnladder.reference.ir.lifting.nodes import MOVE, Node
from attnladder.reference.ir.ops.definition import Axes, Role

# TOSA has no broadcast. It adds zeros.
_NEUTRAL = {Role.ADD: 0, Role.MULTIPLY: 1, Role.MAXIMUM: -math.inf}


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
        """`reduced` is the layout of the axes that the node reduces."""
        return self._through(index, self.node.axes(index), reduced)

    def _through(self, index: int, axes: Axes, reduced: Layout = ()) -> Tensor:
        operand = self.node.operands[index]

        def follow(axis: int | None, size: int | None) -> Axis:
            if axis is None or size == 1:
                return ()
            return self.layout[axis] if axis >= 0 else reduced[-1 - axis]

        return Tensor(operand, tuple(map(follow, axes, operand.shape)))

    def trail(self, *, rounding: bool = False) -> Iterator[Tensor]:
        """Itself, then each earlier tensor with the same numbers, perhaps but for `rounding`."""
        tensor: Tensor | None = self
        while tensor:
            yield tensor
            tensor = tensor._behind(rounding)

    def source(self, passed: list[Node] | None = None) -> Tensor:
        """The earliest of those. Given a list for the nodes on the way, it passes roundings too."""
        trail = list(self.trail(rounding=passed is not None))
        if passed is not None:
            passed += [tensor.node for tensor in trail]
        return trail[-1]

    def _behind(self, rounding: bool) -> Tensor | None:
        node = self.node
        if node.role is MOVE or node.is_exact_cast or (rounding and node.is_float_cast):
            return self.operand(0)
        if node.role is Role.VIEW and node.view_axes is not None:
            return self._through(0, node.view_axes)
        if node.role is Role.RESHAPE:
            layout = self._before_reshape()
            return None if layout is None else Tensor(node.operands[0], layout)
        if node.role in _NEUTRAL:
            for kept, other in (0, 1), (1, 0):
                same_type = node.operands[kept].dtype == node.dtype
                if same_type and node.operands[other].number == _NEUTRAL[node.role]:
                    return self.operand(kept)
        return None

    def _before_reshape(self) -> Layout | None:
        op, shape = self.node.op, self.node.operands[0].shape
        axis_groups = OPS[op.name].axis_groups
        groups = axis_groups(op) if axis_groups else []
        # With several dynamic axes, only the op's own groups say which of them belong together.
        if shape.count(None) < 2 or not groups:
            pieces = [(self.layout, shape)]
        elif len(shape) > len(self.layout):
            pieces = [
                ((a,), tuple(shape[i] for i in g)) for a, g in zip(self.layout, groups, strict=True)
            ]
        else:
            pieces = [
                (tuple(self.layout[i] for i in g), (n,)) for n, g in zip(shape, groups, strict=True)
            ]
        found = [layouts.regrouped(layouts.factors(axes), sizes) for axes, sizes in pieces]
        return None if None in found else tuple(axis for axes in found for axis in axes or ())


def is_one_number(tensor: Tensor) -> bool:
    """Whether every element is the same, though perhaps known only at run time."""
    return not tensor.source().loops or tensor.node.number is not None
