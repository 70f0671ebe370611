"""Inlining calls, since an attention, its mask or its score function may be in another function."""

from dataclasses import replace
from typing import Any

from attnladder.reference.ir.core.ssa import Block, Function, Value, clone
from attnladder.reference.ir.dialects.iree import flow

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
    return replace(function, body=body)
