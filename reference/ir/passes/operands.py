"""Finding Q, K and V as they are stored: before they are widened, and before heads are repeated.

A broadcast is free in the interpreter, but two things after it cost a copy: widening, and merging
the repeated axis into another. The fused op can do both itself, a tile at a time.
"""

from dataclasses import replace

from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import linalg, role_of, tensor
from attnladder.reference.ir.dialects.fused import Axes
from attnladder.reference.ir.passes.tracing import VIEWS, is_float_cast, producer
from attnladder.reference.ir.ssa import Block, Op, Value


def as_stored(value: Value, axes: Axes, new_ops: list[Op]) -> tuple[Value, Axes]:
    """An earlier value with the same numbers, and where its axes go. It may add to `new_ops`."""
    value = _before_widening(value, new_ops)
    while (merged := _axes_behind(value)) is not None:
        value = producer(value).operands[0]
        axes = {
            loop: tuple(old for new in own for old in merged[new]) for loop, own in axes.items()
        }
    return value, axes


def _axes_behind(value: Value) -> list[list[int]] | None:
    """For a transpose or a merge of axes: the operand's axes behind each axis of `value`."""
    role = role_of(value)
    if role is Role.TRANSPOSE:
        return [[axis] for axis in producer(value).integers("permutation")]
    if role is not Role.RESHAPE:
        return None
    op = producer(value)
    if "reassociation" in op.attributes:
        return tensor.reassociation(op)
    sizes = list(enumerate(op.operands[0].type.static_shape))
    groups: list[list[int]] = []
    for wanted in value.type.static_shape:
        groups.append([])
        found = 1
        while sizes and (found < wanted or (not groups[-1] and sizes[0][1] == 1)):
            axis, size = sizes.pop(0)
            groups[-1].append(axis)
            found *= size
        if found != wanted or not wanted:
            return None  # an axis is split, which never costs a copy
    return groups


def _before_widening(value: Value, new_ops: list[Op]) -> Value:
    """`view(widen(x))` is `widen(view(x))`, so repeat the views on the narrow value."""
    if _widens(value):
        return _before_widening(producer(value).operands[0], new_ops)
    op = value.producer
    if op is None or not (role_of(value) in VIEWS or _only_moves_and_widens(op)):
        return value
    source = _before_widening(op.operands[0], new_ops)
    if source.type.dtype == value.type.dtype:
        return value
    element = source.type.element
    narrow = Op(op.name, op.location, [source], dict(op.attributes))
    if op.name == linalg.GENERIC:
        empty = producer(op.operands[1])
        new_ops.append(Op(empty.name, empty.location, list(empty.operands)))
        narrow.operands.append(new_ops[-1].add_result(replace(empty.result.type, element=element)))
        narrow.operands[1].name = empty.result.name
        body = op.regions[0]
        scalars = [Value(replace(argument.type, element=element)) for argument in body.arguments]
        narrow.regions = [Block(scalars, [Op(body.ops[-1].name, op.location, scalars[:1])])]
    new_ops.append(narrow)
    narrow.add_result(replace(value.type, element=element)).name = value.name
    return narrow.result


def _widens(value: Value) -> bool:
    if not is_float_cast(value):
        return False
    before, after = producer(value).operands[0].type.dtype, value.type.dtype
    return before == after or before.itemsize < after.itemsize


def _only_moves_and_widens(op: Op) -> bool:
    if op.name != linalg.GENERIC or (len(op.operands), len(op.results)) != (2, 1):
        return False
    body, out = op.regions[0], op.operands[1].producer
    yielded = body.yielded[0]
    while _widens(yielded):
        yielded = producer(yielded).operands[0]
    return yielded is body.arguments[0] and out is not None and out.name == tensor.EMPTY
