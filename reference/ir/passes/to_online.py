"""`to-online`: `attention` becomes `online_attention`, followed by one division.

The softmax is taken apart. The op now carries a row max, a row sum and an undivided `acc`, which
it can take over from an earlier call. That is what lets `tile` hand it a few keys at a time.
"""

from dataclasses import replace
from functools import partial

from attnladder.reference.core.formats import FORMATS
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.fused import fused_spec
from attnladder.reference.ir.dialects.fused.fused_spec import Kind
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.passes.from_fused import restated
from attnladder.reference.ir.passes.fused_loops import FusedLoops
from attnladder.reference.ir.passes.iree_parts import Attention
from attnladder.reference.ir.rewriting.builder import Builder, Indexed, element_type
from attnladder.reference.ir.rewriting.rules import Obstacle
from attnladder.reference.ir.rewriting.scalar_builder import stem


def to_online(builder: Builder, op: Op) -> list[Value]:
    if op.name == fused_spec.ATTENTION:
        return _from_fused(builder, op)
    attention = Attention.of(op)
    acc, _, row_sum = _final_state(builder, attention, iree_spec.score_type(op))
    return [_divided(builder, op.result.name, attention, acc, row_sum, attention.operands.out)]


def _final_state(builder: Builder, attention: Attention, type: Type) -> list[Indexed]:
    """acc, the row max and the row sum after all of the keys."""
    out, groups = attention.operands.out, attention.groups
    rows = tuple(groups.batch + groups.queries)
    lengths = {loop: attention.length(builder, loop) for loop in out.loops}

    def start(name: str, number: Value, loops: tuple[int, ...]) -> Indexed:
        return Indexed(builder.filled(name, number, [lengths[loop] for loop in loops]), loops)

    zero = builder.constant("%zero", 0, type)
    # Not -inf: a tile that hides all of a row's keys would then give -inf - -inf, which is NaN.
    lowest = builder.constant("%lowest", -FORMATS[type.dtype].largest, type)
    operands = attention.operands._replace(
        out=start("%first_acc", zero, out.loops),
        row_max=start("%first_max", lowest, rows),
        row_sum=start("%first_sum", zero, rows),
    )
    state = replace(attention, operands=operands).build(builder, "%acc", "%row_max", "%row_sum")
    return list(map(Indexed, state, (out.loops, rows, rows)))


def _divided(
    builder: Builder, name: str, attention: Attention, acc: Indexed, row_sum: Indexed, out: Indexed
) -> Value:
    def divide(total: Value, weight: Value, out: Value) -> Value:
        return builder.cast(builder.scalar("%mean", "arith.divf", total, weight), out.type)

    ins = {"%total": acc, "%weight": row_sum}
    return builder.generic(name, ins, out, divide, attention.loop_names).value


def _from_fused(builder: Builder, op: Op) -> list[Value]:
    """The fused op may also give lse, or the max and the sum."""
    loops = FusedLoops(builder, op)
    attention = restated(builder, op, loops)
    type = element_type(attention.operands.out.value)
    acc, row_max, row_sum = _final_state(builder, attention, type)

    def statistic(kind: Kind, largest: Value, weight: Value, out: Value) -> Value:
        if kind is not Kind.LSE:
            return builder.cast(largest if kind is Kind.ROW_MAX else weight, out.type)
        log = builder.scalar("%log", "math.log", weight)
        return builder.cast(builder.scalar("%sum", "arith.addf", largest, log), out.type)

    results = []
    for clause, value in zip(loops.spec.results, op.results, strict=True):
        out, name = loops.empty(loops.over(clause), element_type(value)), stem(value)
        if set(out.loops) != set((acc if clause.kind is Kind.OUT else row_sum).loops):
            raise Obstacle(op, f"stays: its result {value.name} leaves out a loop")
        if clause.kind is Kind.OUT:
            made = _divided(builder, name, attention, acc, row_sum, out)
        else:
            ins, body = {"%largest": row_max, "%weight": row_sum}, partial(statistic, clause.kind)
            made = builder.generic(name, ins, out, body, attention.loop_names).value
        results.append(loops.as_declared(clause, made))
    return results
