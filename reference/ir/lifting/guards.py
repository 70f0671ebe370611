"""Seeing through what frameworks put around a softmax to keep NaN out of it.

A row that sees no key has only scores of -inf, and its softmax is 0 / 0. Kernels give zeros for
such a row, and so do these, which therefore change nothing that a kernel computes:

    where(all(s == -inf), 0, softmax(s))             PyTorch's safe softmax
    where(isnan(softmax(s)), 0, softmax(s))          the same in ONNX, and `nan_to_num`
    where(keep, softmax(where(keep, s, -inf)), 0)    JAX's `softmax(s, where=keep)`
"""

import math
from typing import NamedTuple

from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.layouts import Axis
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role


class Replacement(NamedTuple):
    """A `select` that puts `number` in place of `kept`, wherever `test` is `when`."""

    kept: Tensor
    number: float
    test: Tensor
    when: bool


def replacement(tensor: Tensor, passed: list[Node]) -> Replacement | None:
    """Match a `select` between a tensor and one constant number."""
    if tensor.role is not Role.SELECT:
        return None
    for constant, kept in (1, 2), (2, 1):
        if (number := tensor.node.operands[constant].number) is not None:
            test, when = _without_negations(tensor.operand(0), constant == 1, passed)
            return Replacement(tensor.operand(kept).unrounded_source(passed), number, test, when)
    return None


def _without_negations(test: Tensor, when: bool, passed: list[Node]) -> tuple[Tensor, bool]:
    """`not x` is true when `x` is false. Compilers also write it as `x == false` or `x ^ true`."""
    test = test.unrounded_source(passed)
    operands = test.node.operands
    if test.role is Role.NOT:
        return _without_negations(test.operand(0), not when, passed)
    if (
        test.role in (Role.XOR, Role.EQUAL, Role.NOT_EQUAL)
        and operands[0].type.element == "i1"
        and operands[1].number is not None
    ):
        negates = bool(operands[1].number) != (test.role is Role.EQUAL)
        return _without_negations(test.operand(0), when != negates, passed)
    return test, when


def _compared_with(test: Tensor, when: bool, passed: list[Node]) -> tuple[Tensor, float] | None:
    """Match `x == number`, and return the two."""
    if test.role is not (Role.EQUAL if when else Role.NOT_EQUAL):
        return None
    number = test.node.operands[1].number
    return None if number is None else (test.operand(0).unrounded_source(passed), number)


def changes_no_weight(guard: Replacement, logits: Tensor, keys: Axis, passed: list[Node]) -> bool:
    """Whether a replacement in the softmax of `logits` only turns an empty row's NaN into 0."""
    test, when = guard.test, guard.when
    if _compared_with(test, when, passed) in ((guard.kept, math.inf), (guard.kept, -math.inf)):
        return True  # no probability is infinite
    if guard.number != 0:
        return False
    if test.role in (Role.NOT_EQUAL, Role.IS_NAN) and when:
        sides = range(len(test.node.operands))
        if all(test.operand(side).unrounded_source(passed) == guard.kept for side in sides):
            return True
    if test.role is (Role.REDUCE_ALL if when else Role.REDUCE_ANY):
        along = layouts.regrouped(keys, test.node.reduced)
        start = test.node.start
        if along is None or start is None or start.number != when:
            return False
        each = _without_negations(test.operand(0, along), when, passed)
        return _compared_with(*each, passed) == (logits.unrounded_source(), -math.inf)
    mask = replacement(logits.unrounded_source(), [])
    return mask is not None and mask[1:] == (-math.inf, test, when)


def same_numbers(first: Tensor, second: Tensor, passed: list[Node]) -> bool:
    """Whether they are one tensor, or the same mask applied twice to one tensor."""
    if first == second:
        return True
    masked = replacement(first, passed)
    return masked is not None and masked == replacement(second, passed)


def without_finite_check(row_max: Tensor, passed: list[Node]) -> Tensor:
    """The max itself, for a logsumexp's `where(isfinite(max), max, 0)`."""
    guard = replacement(row_max, passed)
    if (
        guard
        and guard.test.role is Role.IS_FINITE
        and not guard.when
        and guard.number == 0
        and guard.test.operand(0).unrounded_source(passed) == guard.kept
    ):
        return guard.kept
    return row_max
