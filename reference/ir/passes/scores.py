"""Following the logits back to the product of Q and K, and naming each step on the way."""

import math
from dataclasses import dataclass

from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import role_of
from attnladder.reference.ir.dialects.fused import Kind
from attnladder.reference.ir.passes.tracing import (
    Obstacle,
    is_one_number,
    producer,
    trace_rows,
    uniform_constant,
)
from attnladder.reference.ir.ssa import Block, Op, Value

SCALINGS = (Kind.MULTIPLY, Kind.DIVIDE)
_ARITHMETIC = {
    Role.MULTIPLY: Kind.MULTIPLY,
    Role.DIVIDE: Kind.DIVIDE,
    Role.ADD: Kind.ADD,
    Role.SUBTRACT: Kind.SUBTRACT,
}


@dataclass(frozen=True)
class Step:
    kind: Kind
    op: Op
    operand: Value | None  # the factor, the bias or the condition


@dataclass(frozen=True)
class Scores:
    product: Op
    steps: list[Step]  # in the order in which they run
    ops: list[Op]  # the product, the steps, and the casts and reshapes among them


def nearest_products(block: Block) -> dict[Value, Op]:
    """For each value that is computed from a matrix product, that product."""
    products: dict[Value, Op] = {}
    for op in block.ops[:-1]:
        behind = [products[value] for value in op.operands if value in products]
        if role_of(op.result) is Role.MATMUL:
            products[op.result] = op
        elif behind:
            products.update(dict.fromkeys(op.results, behind[0]))
    return products


def match_scores(logits: Value, softmax: Op, products: dict[Value, Op]) -> Scores:
    if logits not in products:
        raise Obstacle(softmax, "is not applied to a product of Q and K")
    steps: list[Step] = []
    value, ops = trace_rows(logits)
    while role_of(value) is not Role.MATMUL:
        op = producer(value)
        scores, *others = (each for each in op.operands if each in products)
        if scores.type.shape != value.type.shape:
            raise Obstacle(op, "rearranges the scores")
        if any(products[other] is products[scores] for other in others):
            raise Obstacle(op, "combines the scores with themselves")
        steps.insert(0, _step(op, scores))
        value, between = trace_rows(scores)
        ops += [op, *between]
    _require_foldable(steps)
    return Scores(producer(value), steps, [*ops, producer(value)])


def _step(op: Op, scores: Value) -> Step:
    role, position = role_of(op.result), op.operands.index(scores)
    if role is Role.TANH:
        return Step(Kind.TANH, op, None)
    if role is Role.SELECT and position:
        # A finite fill is no mask: it still has weight in a row whose other scores are as low.
        if uniform_constant(op.operands[3 - position]) != -math.inf:
            raise Obstacle(op, "replaces scores with something other than -inf")
        return Step(Kind.KEEP if position == 1 else Kind.HIDE, op, op.operands[0])
    if role in _ARITHMETIC and (position == 0 or role in (Role.ADD, Role.MULTIPLY)):
        kind, operand = _ARITHMETIC[role], op.operands[1 - position]
        if kind in SCALINGS and not is_one_number(operand):
            raise Obstacle(op, "scales the scores by a whole tensor, not by one number")
        return Step(kind, op, operand)
    raise Obstacle(op, "changes the scores in a way that is not a scale, cap, bias or mask")


def may_flip_sign(step: Step) -> bool:
    """Whether the step is a scaling by anything but a positive constant."""
    return step.kind in SCALINGS and ((step.operand and uniform_constant(step.operand)) or 0) <= 0


def _require_foldable(steps: list[Step]) -> None:
    """Kernels scale, then cap, then add, then mask. Other orders must come to the same."""
    only_scaled, sign_matters = True, False
    for step in steps:
        if step.kind is Kind.TANH and not only_scaled:
            raise Obstacle(step.op, "comes after a bias, a mask or another cap")
        if sign_matters and may_flip_sign(step):
            raise Obstacle(step.op, "scales after a mask or cap, by a number that may be negative")
        only_scaled &= step.kind in SCALINGS
        sign_matters |= step.kind in (Kind.TANH, Kind.KEEP, Kind.HIDE)
