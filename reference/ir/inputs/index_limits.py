"""Which integer arguments are indices, such as a page table, and how large they may be."""

from collections.abc import Iterator

from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.dialects.iree import iree_gather
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.inputs.sizes import Sizes, constant_integer, shape

Limits = dict[Value, int]  # the largest that each may hold


def index_limits(function: Function, sizes: Sizes) -> Limits:
    limits: Limits = {}
    _follow(function.body, sizes, limits)
    return limits


def _follow(block: Block, sizes: Sizes, limits: Limits) -> None:
    """Go back from each use of an index to what it is computed from."""
    for op in reversed(block.ops):
        for value, limit in _sources(op, sizes, limits):
            if not value.type.is_float:
                limits[value] = min(max(limit, 0), limits.get(value, max(limit, 0)))


def _sources(op: Op, sizes: Sizes, limits: Limits) -> Iterator[tuple[Value, int]]:
    def pairs(targets: list[Value], sources: list[Value]) -> Iterator[tuple[Value, int]]:
        for target, source in zip(targets, sources, strict=True):
            if target in limits:
                yield source, limits[target]

    callee = op.symbol.body if isinstance(op.symbol, Function) and op.symbol.body.ops else None
    if body := op.regions[0] if linalg.is_structured(op) else callee:
        yield from pairs(op.results, body.yielded)
        _follow(body, sizes, limits)
        yield from pairs(body.arguments, op.operands)
        return
    for region in op.regions:
        _follow(region, sizes, limits)
    if op.name == iree_gather.GATHER:
        for size in shape(op.operands[0])[: len(op.integers(iree_gather.AXES))]:
            yield op.operands[1], (sizes[size] or 1) - 1
    elif op.name == "tensor.extract":
        for size, index in zip(shape(op.operands[0]), op.operands[1:], strict=True):
            yield index, (sizes[size] or 1) - 1
    for limit in [limits[result] for result in op.results if result in limits]:
        constants = [n for value in op.operands if (n := constant_integer(value)) is not None]
        if constants and op.name == "arith.addi":
            limit -= constants[0]
        elif constants and op.name == "arith.muli":
            limit //= max(constants[0], 1)
        moves_data = op.name.startswith(("tensor.", "flow.", iree_gather.GATHER))
        for operand in op.operands[:1] if moves_data else op.operands:
            yield operand, limit
