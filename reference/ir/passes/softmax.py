"""Recognising a softmax over the keys and the product with V, from the last op backwards.

    e = exp(s - max(s))        out = (e / sum(e)) @ V,  or  (e @ V) / sum(e)

A division may be spelled as a product with a reciprocal, and casts and reshapes may lie anywhere.
"""

import math
from dataclasses import dataclass

from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import role_of
from attnladder.reference.ir.dialects.migraphx import axes
from attnladder.reference.ir.passes.tracing import (
    VIEWS,
    Obstacle,
    positions,
    producer,
    trace,
    trace_rows,
    view,
)
from attnladder.reference.ir.ssa import Op, Value


@dataclass(frozen=True)
class SoftmaxProduct:
    logits: Value
    softmax_ops: list[Op]
    probs_ops: list[Op]  # between the softmax and the product
    product: Op
    normalised_first: bool


def match_softmax_product(last: Op) -> SoftmaxProduct | None:
    """The softmax and product that end at `last`. None if it is plainly something else."""
    if role_of(last.result) is Role.MATMUL:
        probs, probs_ops = trace_rows(last.operands[0])
        if role_of(probs) is Role.SOFTMAX:
            softmax = producer(probs)
            _require_key_axis(softmax)
            return SoftmaxProduct(softmax.operands[0], [softmax], probs_ops, last, True)
        if division := _match_division(probs):
            numerator, total, ops = division
            weights, weights_ops = trace_rows(numerator)
            if found := _match_weights(weights, total):
                return SoftmaxProduct(found[0], found[1] + ops + weights_ops, probs_ops, last, True)
    elif division := _match_division(last.result):
        numerator, total, ops = division
        unnormalised, out_ops = trace_rows(numerator)
        if role_of(unnormalised) is Role.MATMUL:
            product = producer(unnormalised)
            weights, probs_ops = trace_rows(product.operands[0])
            if found := _match_weights(weights, total):
                ops += [*found[1], *out_ops, product]
                return SoftmaxProduct(found[0], ops, probs_ops, product, False)
    return None


def _match_division(value: Value) -> tuple[Value, Op, list[Op]] | None:
    """`value = numerator / (a sum for each row)`: the numerator, the sum's op, and all the ops."""
    role = role_of(value)
    if role not in (Role.DIVIDE, Role.MULTIPLY):
        return None
    op = producer(value)
    orders = [op.operands] if role is Role.DIVIDE else [op.operands, op.operands[::-1]]
    for numerator, denominator in orders:
        total, ops = trace(denominator, Role.RECIPROCAL)
        reciprocals = sum(role_of(each.result) is Role.RECIPROCAL for each in ops)
        if role_of(total) is Role.REDUCE_SUM and reciprocals == (role is Role.MULTIPLY):
            _require_row_by_row(producer(total), ops, op, numerator)
            return numerator, producer(total), [op, *ops, producer(total)]
    return None


def _match_weights(weights: Value, total: Op) -> tuple[Value, list[Op]] | None:
    """`weights = exp(logits - max(logits))`, and `total` sums them: the logits, and the ops."""
    summed, ops = trace_rows(total.operands[0])
    if role_of(weights) is not Role.EXP:
        return None
    if summed is not weights:
        raise Obstacle(total, "does not sum the weights that it normalises")
    exp = producer(weights)
    shifted, shifted_ops = trace_rows(exp.operands[0])
    if role_of(shifted) is not Role.SUBTRACT:
        raise Obstacle(exp, "is not applied to the scores less their row's max")
    subtract = producer(shifted)
    logits = subtract.operands[0]
    row_max, max_ops = trace(subtract.operands[1])
    if role_of(row_max) is not Role.REDUCE_MAX:
        raise Obstacle(subtract, "does not subtract the row's max")
    reduction = producer(row_max)
    if trace_rows(reduction.operands[0]).source is not trace_rows(logits).source:
        raise Obstacle(reduction, "does not take the max of the scores that it shifts")
    _require_row_by_row(reduction, max_ops, subtract, logits)
    return logits, [*ops, exp, *shifted_ops, subtract, *max_ops, reduction]


def _require_key_axis(op: Op) -> None:
    if axes(op) != [len(op.operands[0].type.shape) - 1]:
        raise Obstacle(op, "does not run over the last axis, where the keys are")


def _require_row_by_row(reduction: Op, between: list[Op], user: Op, other: Value) -> None:
    """Each row of `user` must get its own row's statistic. Shapes alone do not show that."""
    _require_key_axis(reduction)
    shape = user.result.type.static_shape
    arrived = rows = positions(reduction.result)
    if other.type.shape == shape and rows.size == math.prod(shape[:-1]):
        for op in reversed(between):
            arrived = view(op, arrived) if role_of(op.result) in VIEWS else arrived
        if (numerics.stored(arrived) == rows.reshape(*shape[:-1], 1)).all():
            return
    raise Obstacle(user, f"does not give each row its own result of {reduction.name}")
