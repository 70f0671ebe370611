"""What every pass does: copy a function, and replace each op of some kind by other ops."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value, clone, remove_unused
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.rewriting.builder import Builder

Rule = Callable[[Builder, Op], Sequence[Value]]
"""Builds the values that take the place of an op's results. To leave the op as it is, it
raises `Obstacle`, or returns `op.results` itself."""


class Obstacle(Exception):
    """An op that stands in the way of a pass."""

    def __init__(self, op: Op, reason: str) -> None:
        super().__init__(f"{op.location}: {op.written_as} {reason}")


@dataclass(frozen=True)
class Rewritten:
    function: Function
    notes: list[str] = field(default_factory=list)  # what was left as it is, and why


def rewrite(function: Function, op_names: Container[str], rule: Rule) -> Rewritten:
    """A copy of `function`, and of those that it calls, with `rule` applied at each such op."""
    notes: list[str] = []
    copies: dict[Function, Function] = {}

    def copy_of(function: Function) -> Function:
        if function.body.ops and function not in copies:
            body = clone(function.body, {})
            for op in body.walk():
                if isinstance(op.symbol, Function):
                    op.symbol = copy_of(op.symbol)
            _rewrite_body(body, op_names, rule, notes)
            copies[function] = replace(function, body=body)
        return copies.get(function, function)

    return Rewritten(copy_of(function), notes)


def _rewrite_body(body: Block, op_names: Container[str], rule: Rule, notes: list[str]) -> None:
    constants: dict[tuple[Type, bytes], Op] = {}
    for op in body.ops:
        if op.name == "arith.constant" and not op.result.type.is_tensor:
            value: Constant = op.attributes["value"]
            constants.setdefault((value.type, value.data.tobytes()), op)
    replaced: dict[Value, Value] = {}

    def rewrite_block(block: Block) -> None:
        ops, block.ops, before = block.ops, [], len(replaced)
        for op in ops:
            op.operands = [replaced.get(value, value) for value in op.operands]
            for region in op.regions:
                rewrite_block(region)
            builder = Builder(op.location, constants)
            if op.name in op_names:
                try:
                    if (results := rule(builder, op)) is not op.results:
                        replaced.update(zip(op.results, results, strict=True))
                except Obstacle as obstacle:
                    builder.notes.append(str(obstacle))
            notes.extend(builder.notes)
            block.ops += builder.ops if replaced.keys() & op.results else [op]
        if len(replaced) > before and block is not body:
            remove_unused(block)

    rewrite_block(body)
    if replaced:
        first = dict.fromkeys(constants.values())
        body.ops = [*first, *(op for op in body.ops if op not in first)]
        remove_unused(body)


def substituted(block: Block, replacements: Mapping[Op | Value, Value]) -> Block:
    """A copy of a region, with other values for some of its arguments or in place of some ops."""
    copies = {value: value for op in block.walk() for value in op.operands}  # those from outside
    copy = clone(block, copies)
    values = {
        copies[old.result if isinstance(old, Op) else old]: new for old, new in replacements.items()
    }
    for each in [copy, *(region for op in copy.walk() for region in op.regions)]:
        each.ops = [op for op in each.ops if not values.keys() & op.results]
        for op in each.ops:
            op.operands = [values.get(value, value) for value in op.operands]
    return copy


def holds(function: Function, *op_names: str) -> bool:
    """Whether there is such an op in `function` or in one that it calls."""
    seen, pending = {function}, [function]
    while pending:
        for op in pending.pop().body.walk():
            if op.name in op_names:
                return True
            if isinstance(op.symbol, Function) and op.symbol not in seen:
                seen.add(op.symbol)
                pending.append(op.symbol)
    return False
