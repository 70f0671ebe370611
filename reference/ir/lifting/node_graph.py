"""A function's body as `Node`s."""

from collections import defaultdict

from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.core.types import Shape
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.lifting import regions
from attnladder.reference.ir.lifting.nodes import MOVE, Node
from attnladder.reference.ir.ops.definition import MOVES_DATA, Axes, Role, Storage


class Graph:
    def __init__(self, function: Function) -> None:
        self.nodes: dict[Value, Node] = {}
        self.readers: dict[Value, set[Op]] = defaultdict(set)
        self.blocks: list[Block] = []  # the body, and those of its loops and branches
        self._add(function.body, Op("the argument", function.location))

    def _add(self, block: Block, parent: Op) -> None:
        self.blocks.append(block)
        for value in block.arguments:
            self.nodes[value] = Node(Role.OTHER, parent, value.type, value=value)
        for op in block.ops:
            read = [value for value in op.values_read() if value in self.nodes]
            for value in read:
                self.readers[value].add(op)
            made = regions.result_nodes(op, self.nodes) if op.regions else [self._plain(op)]
            for region in op.regions if OPS[op.name].storage is Storage.REGIONS else ():
                self._add(region, op)
            for index, value in enumerate(op.results):
                node = made[index] if index < len(made) else None
                node = node or Node(Role.OTHER, op, value.type, [self.nodes[each] for each in read])
                node.value, node.owner = value, op
                self.nodes[value] = node

    def _plain(self, op: Op) -> Node | None:
        values = op.operands + op.results
        if len(op.results) != 1 or op.symbol or not all(value.type.ranked for value in values):
            return None
        definition = OPS[op.name]
        role, type = definition.role_of(op), op.result.type
        operands = [self.nodes[value] for value in op.operands]
        if role in (Role.ATTENTION, Role.INDEX):
            return None
        if role in (Role.OTHER, Role.SOFTMAX) or definition.operand_axes is None:
            return Node(role, op, type, operands, foldable=role is not Role.SOFTMAX)
        maps = definition.operand_axes(op)
        operands = operands[: len(maps)]  # the others are settings, such as a zero point of 0
        if role in MOVES_DATA:
            return Node(MOVE, op, type, operands, maps, foldable=True)
        return Node(role, op, type, operands, maps, _reduced_sizes(operands, maps))


def _reduced_sizes(operands: list[Node], maps: list[Axes]) -> Shape:
    """The length of each axis that is reduced, from any operand in which it is static."""
    sizes: dict[int, int | None] = {}
    for operand, axes in zip(operands, maps, strict=True):
        for axis, size in zip(axes, operand.shape, strict=True):
            if axis is not None and axis < 0 and sizes.get(axis) is None:  # see `Axes`
                sizes[axis] = size
    return tuple(sizes[axis] for axis in sorted(sizes, reverse=True))
