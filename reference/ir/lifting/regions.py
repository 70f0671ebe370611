"""The scalar ops in a region, as nodes on whole tensors.

A `linalg.generic` is a nest of loops, and its region is the loops' body. This one is NumPy's
`out = a * b[:, None]`:

    linalg.generic {indexing_maps = [(i, j) -> (i, j), (i, j) -> (i), (i, j) -> (i, j)]}
        ins(%a, %b) outs(%out) {
      ^bb0(%x: f32, %y: f32, %old: f32):      // a[i, j], b[i] and out[i, j]
        %z = arith.mulf %x, %y
        linalg.yield %z                       // the new out[i, j]
    }

So a scalar in the region, such as `%z`, is really a tensor with an axis for each loop, and becomes
a node like any other. `outlined` goes the other way, from such a node to an op that makes it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from attnladder.reference.ir.core.attributes import SEGMENTS, AffineMap, DenseArray, Opaque
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Shape, Type
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.lifting.nodes import MOVE, Node
from attnladder.reference.ir.ops.definition import Axes, Role
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.rewriting.builder import Builder
from attnladder.reference.ir.rewriting.rules import Obstacle

_REDUCTIONS = {
    Role.ADD: Role.REDUCE_SUM,
    Role.MAXIMUM: Role.REDUCE_MAX,
    Role.OR: Role.REDUCE_ANY,
    Role.AND: Role.REDUCE_ALL,
}


@dataclass
class Region:
    """The region of `owner`, whose loops run over the axes in `space`."""

    owner: Op
    space: list[tuple[Value, int]]
    outside: Mapping[Value, Node]
    nodes: dict[Value, Node] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return tuple(tensor.type.shape[axis] for tensor, axis in self.space)

    def define(
        self,
        value: Value,
        role: Role,
        loops: Sequence[int | None] | None,
        operands: Sequence[Node] = (),
        maps: list[Axes] | None = None,
        foldable: bool = False,
    ) -> Node:
        """Make the node for a scalar that varies along `loops`, or along all if that is None."""
        shape = tuple(n if loops is None or i in loops else 1 for i, n in enumerate(self.shape))
        op, type = value.producer or self.owner, Type(value.type.element, shape, is_tensor=True)
        self.nodes[value] = Node(
            role,
            op,
            type,
            list(operands),
            maps,
            owner=self.owner,
            space=self.space,
            foldable=foldable,
        )
        return self.nodes[value]

    def index(self, value: Value, loop: int) -> None:
        if loop < len(self.shape):
            self.define(value, Role.INDEX, [loop], foldable=self.shape[loop] is not None)
        else:  # running it gives the error
            self.define(value, Role.OTHER, None)

    def yielded(self) -> list[Node]:
        """Define a node for each op, and return those yielded. Define the arguments first."""
        body = self.owner.regions[0]
        for op in body.ops[:-1]:
            role = OPS[op.name].role_of(op)
            read = [self._node(v) for v in op.values_read() if v in self.nodes or v in self.outside]
            scalars = [node for node in read if not (node.value and node.shape)]
            varying = [i for node in scalars for i, size in enumerate(node.shape) if size != 1]
            if role is Role.INDEX:
                self.index(op.result, op.integer("dim"))
            elif len(op.results) == 1 and not (op.regions or op.symbol or op.result.type.shape):
                self.define(op.result, role, varying, read, foldable=scalars == read)
            else:
                for value in op.results:
                    self.define(value, Role.OTHER, None, read)
        return list(map(self._node, body.yielded))

    def _node(self, value: Value) -> Node:
        return self.nodes.get(value) or self.outside[value]


def loop_space(tensors: Sequence[Value], maps: Sequence[AffineMap]) -> dict[int, tuple[Value, int]]:
    """For each loop, an axis that it runs over: a static one, if there is any."""
    space: dict[int, tuple[Value, int]] = {}
    for tensor, map in zip(tensors, maps, strict=True):
        for axis, loop in enumerate(map.results):
            if loop is not None and (loop not in space or tensor.type.shape[axis] is not None):
                space[loop] = tensor, axis
    return space


def result_nodes(op: Op, outside: Mapping[Value, Node]) -> list[Node | None]:
    """A node for each result of a `linalg` op or a `tensor.generate`, where we can find one."""
    if op.name == "tensor.generate":
        axes = tuple(range(len(op.result.type.shape)))
        region = Region(op, [(op.result, axis) for axis in axes], outside)
        for loop, argument in enumerate(op.regions[0].arguments):
            region.index(argument, loop)
        return [_result(region, op.result, axes, region.yielded()[0], None, None)]
    if not linalg.is_structured(op) or op.has_effect:
        return []
    maps = [map for map in linalg.maps_of(op) if isinstance(map, AffineMap)]
    if len(maps) != len(op.operands) or not all(
        _is_plain(*pair) for pair in zip(maps, op.operands, strict=True)
    ):
        return []
    space = loop_space(op.operands, maps)
    region = Region(op, [space[loop] for loop in sorted(space)], outside)
    outs = range(len(op.operands) - len(op.results), len(op.operands))
    arguments = op.regions[0].arguments
    for index, (argument, map) in enumerate(zip(arguments, maps, strict=False)):
        if index in outs and not set(space) <= set(map.results):  # it changes as the loops go
            region.define(argument, Role.OTHER, None)
        else:
            operand = outside[op.operands[index]]
            region.define(argument, MOVE, map.results, [operand], [map.results], foldable=True)
    so_far = [region.nodes.get(arguments[i]) if i < len(arguments) else None for i in outs]
    return [
        _result(region, result, maps[index].results, yielded, running, outside[op.operands[index]])
        for result, index, yielded, running in zip(
            op.results, outs, region.yielded(), so_far, strict=True
        )
    ]


def _is_plain(map: AffineMap, operand: Value) -> bool:
    """Whether it reads every element of the operand, and no diagonal."""
    loops = [loop for loop in map.results if loop is not None]
    fixed = {
        size for size, loop in zip(operand.type.shape, map.results, strict=True) if loop is None
    }
    return len(set(loops)) == len(loops) and fixed <= {1}


def _result(
    region: Region,
    result: Value,
    loops: Axes,
    yielded: Node,
    running: Node | None,
    start: Node | None,
) -> Node | None:
    """The node for one result, which `loops` index and for which the region gives `yielded`.

    If a loop is missing from `loops`, the op reduces along it: `yielded` must then be the sum or
    the max of a term and the `running` total, which begins as `start`.
    """
    reduced = [loop for loop in range(len(region.space)) if loop not in loops]
    axes = tuple(
        -1 - reduced.index(loop) if loop in reduced else loops.index(loop)
        for loop in range(len(region.space))
    )

    def maps(nodes: list[Node]) -> list[Axes]:
        return [axes if node.shape else () for node in nodes]

    if not reduced:
        return Node(MOVE, region.owner, result.type, [yielded], maps([yielded]), foldable=True)
    terms = [node for node in yielded.operands if node is not running]
    if yielded.role not in _REDUCTIONS or len(terms) != 1 or len(yielded.operands) != 2:
        return None
    role = _REDUCTIONS[yielded.role]
    if role is Role.REDUCE_SUM and terms[0].role is Role.MULTIPLY:
        role, terms = Role.MATMUL, terms[0].operands
    sizes = tuple(region.shape[loop] for loop in reduced)
    return Node(role, region.owner, result.type, terms, maps(terms), sizes, start)


def inner_nodes(node: Node) -> list[Node]:
    """`node` and all that it needs within its region, each after its operands."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node.value is None and node not in found:
            for operand in node.operands:
                visit(operand)
            found[node] = None

    visit(node)
    return list(found)


def outlined(node: Node, builder: Builder) -> Value:
    """A new `linalg.generic` that computes one node of a region as a tensor."""
    needed = inner_nodes(node)
    ins = [each for each in needed if each.role is MOVE]
    loops = tuple(range(len(node.shape)))
    sizes = [
        size if size is not None else builder.size(*at)
        for size, at in zip(node.shape, node.space, strict=True)
    ]
    empty = builder.empty(sizes, Type(node.type.element))

    def body(*arguments: Value) -> list[Value]:
        scalars = dict(zip(ins, arguments, strict=False))
        for each in needed:
            op = each.op
            if each.role is Role.INDEX:
                loop = next((i for i, size in enumerate(each.shape) if size != 1), None)
                scalars[each] = (
                    builder.index(0)
                    if loop is None
                    else builder.add("linalg.index", [], {"%index": INDEX}, {"dim": loop}).result
                )
            elif each not in scalars:
                if op.regions or op.symbol or len(op.results) != 1:
                    raise Obstacle(op, "feeds the attention from a region, and cannot be taken out")
                operands = [operand.value or scalars[operand] for operand in each.operands]
                results = {op.result.name: op.result.type}
                scalars[each] = builder.add(op.name, operands, results, op.attributes).result
        return [scalars[node]]

    tensors = [*(each.operands[0].value for each in ins), empty]
    operands = [tensor for tensor in tensors if tensor]
    arguments = [Value(Type(tensor.type.element), "%in") for tensor in operands]
    attributes = {
        "indexing_maps": [AffineMap(len(loops), map) for map in (*(x.axes(0) for x in ins), loops)],
        "iterator_types": [Opaque("#linalg.iterator_type<parallel>") for _ in loops],
        SEGMENTS: DenseArray("i32", [len(ins), 1]),
    }
    region = builder.region(arguments, body, "linalg.yield")
    return builder.add(
        linalg.GENERIC, operands, {"%outlined": empty.type}, attributes, [region]
    ).result
