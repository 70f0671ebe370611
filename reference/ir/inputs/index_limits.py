"""Which integer arguments are indices, such as a page table, and how large they may be."""

from collections.abc import Iterator

from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.shared.constants import known_integer
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.inputs.sizes import Sizes
from attnladder.reference.ir.ops.constraints import axis_terms
from attnladder.reference.ir.ops.definition import MOVES_DATA, Role
from attnladder.reference.ir.ops.indices import INDEX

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
    definition = OPS[op.name]
    for index, axis in definition.indexed_axes(op) if definition.indexed_axes else ():
        yield index, (sizes[axis_terms(op.operands[0])[axis]] or 1) - 1
    for limit in [limits[result] for result in op.results if result in limits]:
        constants = [n for value in op.operands if (n := known_integer(value)) is not None]
        if constants and definition.role is Role.ADD:
            limit -= constants[0]
        elif constants and definition.role is Role.MULTIPLY:
            limit //= max(constants[0], 1)
        for operand in _holding_elements(op):
            yield operand, limit


def _holding_elements(op: Op) -> list[Value]:
    """The operands that the result's elements come from, without any sizes, offsets or indices."""
    definition = OPS[op.name]
    if definition.role in MOVES_DATA or definition.indexed_axes:
        return op.operands[:1]
    if any(operand.type.is_tensor for operand in op.operands):
        return [operand for operand in op.operands if operand.type != INDEX]
    return op.operands
