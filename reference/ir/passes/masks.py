"""Explaining a mask: from a comparison of integers to an edge of the band of visible keys.

Both sides of the comparison are followed back to constants and to run-time values. If the
condition for keeping key `j` in row `i` then reads

    row_step * i + key_step * j + offset >= 0

with an offset that varies over batches and heads alone, the two steps say what it is. The
constants themselves are put through the module's own views, so a mask that only looks causal is
not taken for one.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from attnladder.reference.formats import Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import role_of
from attnladder.reference.ir.dialects.fused import OFFSET, Kind
from attnladder.reference.ir.passes.tracing import (
    VIEWS,
    positions,
    producer,
    trace,
    uniform_constant,
    view,
)
from attnladder.reference.ir.ssa import Op, Value
from attnladder.reference.ir.types import Type

MAX_SUMS = 4  # deep enough for any offset, and it keeps the count of terms small
MAX_OFFSETS = 1 << 20  # a larger run-time value is a mask in its own right


@dataclass(frozen=True)
class Term:
    """`sign * array` for a constant, or `sign * source.flat[array]` for a run-time value."""

    sign: int
    array: Array
    source: Value | None = None


Sum = list[Term]  # as a condition, it means `sum >= 0`


def band_edge(condition: Value, user: Op, *, hides: bool) -> tuple[Kind, Op] | None:
    """The edge that `condition` draws on the result of `user`, and a new op that computes it."""
    shape = user.result.type.static_shape
    try:
        terms = _where_nonzero(condition) if math.prod(shape) else None
    except ValueError:  # a dynamic shape, or too large to follow
        return None
    if terms is None:
        return None
    terms = _broadcast(_negated(terms) if hides else terms, shape)

    row_step = key_step = 0
    for term in terms:
        steps = _steps(term.array)
        if steps is None or (term.source is not None and steps != (0, 0)):
            return None
        row_step, key_step = row_step + term.sign * steps[0], key_step + term.sign * steps[1]
    # Along an axis of length 1 the index is 0, so any step will do.
    if shape[-1] == 1:
        key_step = -row_step or -1
    if shape[-2] == 1 and key_step == 1:
        row_step = -1
    readings = {
        (1, -1): (Kind.HIGHEST, 1, 0),  # j - i <= offset
        (-1, 1): (Kind.LOWEST, -1, 0),  # j - i >= -offset
        (0, -1): (Kind.KV_LEN, 1, 1),  # j < offset + 1
    }
    if (row_step, key_step) not in readings:
        return None
    kind, sign, extra = readings[row_step, key_step]

    numerics.make_room(shape[:-2], np.dtype(np.int64))
    corners = [replace(term, sign=sign * term.sign, array=term.array[..., 0, 0]) for term in terms]
    constants = [term.sign * term.array.astype(np.int64) for term in corners if term.source is None]
    offset = Op(OFFSET, user.location, [term.source for term in corners if term.source])
    offset.attributes["constant"] = sum(constants, np.broadcast_to(extra, shape[:-2]))
    # The value at which the queries just fill the cache, for drawing random arguments.
    offset.attributes["full"] = shape[-1] - (1 if kind is Kind.KV_LEN else min(shape[-2:]))
    offset.attributes["terms"] = [(term.sign, term.array) for term in corners if term.source]
    offset.add_result(Type("i64", shape[:-2], is_tensor=True))
    return kind, offset


def is_additive_mask(bias: Value) -> bool:
    """Whether `bias` is chosen between 0 and -inf, so that it hides exactly where it is not 0."""
    source = trace(bias).source
    if role_of(source) is not Role.SELECT:
        return False
    return set(map(uniform_constant, producer(source).operands[1:])) == {0, -math.inf}


def _steps(array: Array) -> tuple[int, int] | None:
    """What one step down a row and along a key adds, if that is the same everywhere."""
    compact = numerics.stored(array).astype(np.int64)
    row_steps, key_steps = (np.unique(np.diff(compact, axis=axis)) for axis in (-2, -1))
    if row_steps.size > 1 or key_steps.size > 1:
        return None
    return int(row_steps.sum()), int(key_steps.sum())


def _where_nonzero(value: Value) -> Sum | None:
    """The condition under which `value` is not 0, if it comes from a comparison of integers."""
    role = role_of(value)
    if role is Role.OTHER:
        return None
    op = producer(value)
    shape = value.type.static_shape
    if role in (Role.GREATER, Role.GREATER_OR_EQUAL) and not value.type.is_float:
        left, right = (_broadcast(_terms(side, MAX_SUMS), shape) for side in op.operands)
        if role is Role.GREATER:
            return _negated(right + _minus(left))
        return left + _minus(right)
    if role is Role.CAST and op.operands[0].type.is_float and not value.type.is_float:
        return None  # as an integer, -inf may be anything
    if role in (*VIEWS, Role.CAST):
        terms = _where_nonzero(op.operands[0])
        return terms if terms is None or role is Role.CAST else _moved(terms, op)
    if role is Role.SELECT:
        chosen = [uniform_constant(branch) for branch in op.operands[1:]]
        # These stay what they are, zero or not, through the casts above.
        if set(chosen) in ({0, 1}, {0, -math.inf}) and (terms := _where_nonzero(op.operands[0])):
            return _broadcast(terms if chosen[0] else _negated(terms), shape)
    return None


def _terms(value: Value, sums_left: int) -> Sum:
    """An integer tensor as a sum. What cannot be taken apart is one run-time term."""
    role, dtype, shape = role_of(value), value.type.dtype, value.type.static_shape
    if role is Role.CONSTANT:
        return [Term(1, producer(value).attributes["value"].data)]
    if role in VIEWS:
        return _moved(_terms(producer(value).operands[0], sums_left), producer(value))
    if role is Role.CAST:
        source = producer(value).operands[0]
        if not source.type.is_float and np.can_cast(source.type.dtype, dtype):
            return _terms(source, sums_left)
    # Narrow and unsigned sums wrap around within the range of real lengths.
    if role in (Role.ADD, Role.SUBTRACT) and sums_left and dtype in (np.int32, np.int64):
        left, right = (_terms(side, sums_left - 1) for side in producer(value).operands)
        return _broadcast(left + (right if role is Role.ADD else _minus(right)), shape)
    if math.prod(shape) > MAX_OFFSETS:
        raise ValueError("too many offsets")
    return [Term(1, positions(value), value)]


def _moved(terms: Sum, op: Op) -> Sum:
    return [replace(term, array=view(op, term.array)) for term in terms]


def _broadcast(terms: Sum, shape: tuple[int, ...]) -> Sum:
    return [replace(term, array=np.broadcast_to(term.array, shape)) for term in terms]


def _minus(terms: Sum) -> Sum:
    return [replace(term, sign=-term.sign) for term in terms]


def _negated(terms: Sum) -> Sum:
    """For integers, `not (x >= 0)` is `-x - 1 >= 0`."""
    return [*_minus(terms), Term(-1, np.broadcast_to(1, terms[0].array.shape))]
