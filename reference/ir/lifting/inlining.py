"""Inlining calls, since an attention, its mask or its score function may be in another function."""

from dataclasses import replace
from typing import Any

from attnladder.reference.ir.core.ssa import Block, Function, Op, Value, clone, remove_unused
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.iree import flow, iree_spec

MAX_OPS = 100_000  # calls that each call twice would otherwise double the function at every level


def inlined(function: Function) -> Function:
    """A copy, in which each call and each dispatch region is replaced by its body."""
    room = MAX_OPS
    results: dict[Value, Value] = {}

    def inline_into(block: Block) -> None:
        nonlocal room
        pending, block.ops = block.ops[::-1], []
        while pending:
            op = pending.pop()
            op.operands = [results.get(value, value) for value in op.operands]
            if isinstance(op.symbol, Function) and op.symbol.body.ops and room > 0:
                copies: dict[Any, Any] = {}
                body = clone(op.symbol.body, copies)
                room -= len(copies)
                results.update(zip(body.arguments, op.operands, strict=True))
                returns[body.ops[-1]] = op.results
                pending += body.ops[::-1]
            elif op.name == flow.REGION and op.regions[0].ops:
                returns[op.regions[0].ops[-1]] = op.results
                pending += op.regions[0].ops[::-1]
            elif op in returns:
                results.update(zip(returns[op], op.operands, strict=True))
            else:
                block.ops.append(op)
                for region in op.regions:
                    inline_into(region)

    returns: dict[object, list[Value]] = {}  # for a callee's last op, the results of the call
    body = clone(function.body, {})
    inline_into(body)
    for op in body.walk():
        if op.name in (iree_spec.ATTENTION, iree_spec.ONLINE_ATTENTION) and op.regions:
            _on_scalars(op.regions[0])
    return replace(function, body=body)


def _on_scalars(region: Block) -> None:
    """Unwrap the scalars of a score region. Flex attention's are each a tensor without axes.

    A `linalg.generic` on such tensors has no loops, and so is just the ops of its body.
    """
    same: dict[Value, Value] = {}
    ops: list[Op] = []

    def new(name: str, beside: Op, operand: Value, type: Type) -> Value:
        ops.append(Op(name, beside.location, [operand]))
        return ops[-1].add_result(type)

    def unwrapped(tensor: Value, beside: Op) -> Value:
        if not tensor.type.is_tensor:
            return tensor
        if tensor.producer and tensor.producer.name == "tensor.from_elements":
            return tensor.producer.operands[0]
        return new("tensor.extract", beside, tensor, Type(tensor.type.element))

    def add(op: Op) -> None:
        for inner in op.walk():
            inner.operands = [same.get(value, value) for value in inner.operands]
        has_no_axes = not any(value.type.shape for value in op.operands)
        if op.name == "tensor.extract" and has_no_axes:
            same[op.result] = unwrapped(op.operands[0], op)
        elif op.name == "linalg.generic" and has_no_axes:
            body = op.regions[0]
            for argument, operand in zip(body.arguments, op.operands, strict=True):
                same[argument] = unwrapped(operand, op)
            for inner in body.ops[:-1]:
                add(inner)
            for result, scalar in zip(op.results, body.yielded, strict=True):
                same[result] = new(
                    "tensor.from_elements", op, same.get(scalar, scalar), result.type
                )
        else:
            ops.append(op)

    for op in region.ops:
        add(op)
    if same:
        region.ops = ops
        remove_unused(region)
