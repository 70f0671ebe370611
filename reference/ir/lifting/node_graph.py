"""A function's body as `Node`s."""

from collections import defaultdict

from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.core.types import Shape
from attnladder.reference.ir.dialects import OPS, tosa
from attnladder.reference.ir.dialects.shared import graph as tensor_ops
from attnladder.reference.ir.lifting import regions
from attnladder.reference.ir.lifting.nodes import MOVE, Axes, Node
from attnladder.reference.ir.ops.definition import Role

CONTROL_FLOW = ("scf.", "flow.")  # their regions work on tensors, as a function does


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
            for region in op.regions if op.name.startswith(CONTROL_FLOW) else ():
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
        role = OPS[op.name].role if tosa.is_plain(op) else Role.OTHER
        type, operands = op.result.type, [self.nodes[value] for value in op.operands]
        rank = len(type.shape)
        if role is Role.MATMUL and (len(operands) == 2 or op.name.startswith("tosa.")):
            batches = (range(rank - len(each.shape), rank - 2) for each in operands[:2])
            maps: list[Axes] = [(*next(batches), rank - 2, -1), (*next(batches), -1, rank - 1)]
            inner = operands[0].shape[-1] or operands[1].shape[-2]
            return Node(role, op, type, operands[:2], maps, (inner,))
        if role in (Role.REDUCE_MAX, Role.REDUCE_SUM):
            axes = sorted(tensor_ops.axes(op))
            map = tuple(-1 - axes.index(axis) if axis in axes else axis for axis in range(rank))
            reduced: Shape = tuple(operands[0].shape[axis] for axis in axes)
            return Node(role, op, type, operands[:1], [map], reduced)
        if role is Role.TRANSPOSE:
            order = tensor_ops.permutation(op)
            map = tuple(order.index(axis) for axis in range(rank))
            return Node(MOVE, op, type, operands[:1], [map], foldable=True)
        if op.name == "tensor.cast":
            return Node(MOVE, op, type, operands, foldable=True)
        if role in (Role.MATMUL, Role.ATTENTION, Role.INDEX):
            return None
        return Node(role, op, type, operands, foldable=role is not Role.SOFTMAX)
