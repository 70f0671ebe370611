"""Following the logits back to the product of Q and K, and naming each step on the way."""

from typing import NamedTuple

from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.fused.fused_spec import BATCH, MASKS, SCALINGS, Kind
from attnladder.reference.ir.lifting.nodes import VIEWS, Node
from attnladder.reference.ir.lifting.tracing import Tensor, is_one_number
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.rules import Obstacle

_ARITHMETIC = {
    Role.MULTIPLY: Kind.MULTIPLY,
    Role.DIVIDE: Kind.DIVIDE,
    Role.ADD: Kind.ADD,
    Role.SUBTRACT: Kind.SUBTRACT,
}


class Step(NamedTuple):
    kind: Kind
    op: Op
    operand: Tensor | None = None  # the factor, the bias or the condition
    fill: Tensor | None = None  # what a mask puts in the place of a score

    @property
    def may_flip_sign(self) -> bool:
        """Whether it is a scaling by anything but a positive constant."""
        if self.kind not in SCALINGS or self.operand is None:
            return False
        number = self.operand.node.number
        return number is None or not number > 0


def match_scores(logits: Tensor, passed: list[Node]) -> tuple[Tensor, list[Step]]:
    """Follow the logits back to the product of Q and K.

    Returns that product, and the steps from it to the logits in the order in which they run. Every
    node on the way is appended to `passed`.
    """
    steps: list[Step] = []
    scores = logits.unrounded_source(passed)
    while scores.role is not Role.MATMUL:
        node = scores.node
        assert node.lead is not None
        if node.role in VIEWS:
            raise Obstacle(node.op, "rearranges the scores in a way that no layout can follow")
        if sum(operand.product is node.product for operand in node.operands) > 1:
            raise Obstacle(node.op, "combines the scores with themselves")
        position = node.operands.index(node.lead)
        steps = _steps(scores, position) + steps
        scores = scores.operand(position).unrounded_source(passed)
    return scores, steps


def _steps(scores: Tensor, position: int) -> list[Step]:
    """What one node does to the scores, which are its operand at `position`."""
    role, op = scores.role, scores.node.op
    is_first = position == 0
    if not scores.node.type.is_float:
        raise Obstacle(op, "changes the scores into integers, or while they are integers")
    if role is Role.TANH:
        return [Step(Kind.TANH, op)]
    if scores.node.is_integer_cast:
        return []
    if role is Role.SELECT and not is_first:
        if position == 1:
            return [Step(Kind.KEEP, op, scores.operand(0), fill=scores.operand(2))]
        return [Step(Kind.HIDE, op, scores.operand(0), fill=scores.operand(1))]
    if role is Role.DEQUANTIZE and is_first:
        zero_points = [scores.operand(2)] if len(scores.node.operands) > 2 else []
        shifts = [Step(Kind.SUBTRACT, op, zero) for zero in zero_points if zero.node.number != 0]
        return [*shifts, _scaling(Step(Kind.MULTIPLY, op, scores.operand(1)))]
    if role in _ARITHMETIC and (is_first or role in (Role.ADD, Role.MULTIPLY)):
        return [_scaling(Step(_ARITHMETIC[role], op, scores.operand(1 - position)))]
    raise Obstacle(op, "changes the scores in a way that is not a scale, cap, bias or mask")


def _scaling(step: Step) -> Step:
    factor = step.operand
    if (
        step.kind in SCALINGS
        and factor
        and not is_one_number(factor)
        and any(loop[0] != BATCH for loop in factor.source().loops)
    ):
        raise Obstacle(step.op, "scales the scores by a whole tensor, not by one number a head")
    return step


def require_foldable(steps: list[Step]) -> None:
    """Kernels scale, then cap, then add, then mask. Other orders must come to the same."""
    only_scaled, sign_matters = True, False
    for step in steps:
        if step.kind is Kind.TANH and not only_scaled:
            raise Obstacle(step.op, "comes after a bias, a mask or another cap")
        if sign_matters and step.may_flip_sign:
            raise Obstacle(step.op, "scales after a mask or cap, by a number that may be negative")
        only_scaled &= step.kind in SCALINGS
        sign_matters |= step.kind in (Kind.TANH, *MASKS)
