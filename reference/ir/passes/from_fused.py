"""The fused op that `lift-attention` leaves, restated as IREE's so that the other passes take it.

The first scalings become the op's scale, and a final bias its mask. Whatever else happens to a
score goes into the op's region, where a causal mask is a comparison of two indices.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

import numpy as np

from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.fused import fused_spec
from attnladder.reference.ir.dialects.fused.fused_spec import Clause, Kind
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.dialects.upstream import arith
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.passes.fused_loops import FusedLoops
from attnladder.reference.ir.passes.iree_parts import Attention
from attnladder.reference.ir.rewriting.builder import Builder, Indexed, element_type
from attnladder.reference.ir.rewriting.rules import Obstacle
from attnladder.reference.ir.rewriting.scalar_builder import BIT, F32, stem

_ARITHMETIC = {
    Kind.MULTIPLY: ("%scaled", "arith.mulf"),
    Kind.DIVIDE: ("%scaled", "arith.divf"),
    Kind.ADD: ("%biased", "arith.addf"),
    Kind.SUBTRACT: ("%biased", "arith.subf"),
    Kind.PLUS: ("%edge", "arith.addi"),
    Kind.MINUS: ("%edge", "arith.subi"),
}
_KEEPS_KEY_IF = {Kind.CAUSAL: "sle", Kind.WINDOW: "sge", Kind.KV_LEN: "slt"}


def restated(builder: Builder, op: Op, loops: FusedLoops) -> Attention:
    """An `attention` whose out has the type of the scores. It stays in natural logarithms."""
    matrices, steps = loops.spec.inputs[:3], loops.spec.inputs[3:]
    of_iree = Kind.OUT, Kind.KEEP_IF_ODD, *fused_spec.STATE
    if any(step.kind in of_iree for step in steps) or fused_spec.LOG_BASE in op.attributes:
        raise Obstacle(op, "stays: it stands for one of IREE's ops, which the pass takes as it is")
    if any(step.kind is Kind.SINK for step in steps):
        raise Obstacle(op, "stays: IREE's op has no sinks")
    type = max(F32, *map(element_type, op.results), key=lambda type: type.bits)

    # IREE's op rounds the scaled Q to Q's type, and P to V's, so those must not be too narrow.
    wide = element_type(op.result) if op.result.type.bits >= 16 else F32
    q, k, v = (_as_floats(builder, loops.tensor(clause), wide) for clause in matrices)

    scalings = list(takewhile(_scales_by_one_number, steps))
    steps, scale = steps[len(scalings) :], builder.constant("%one", 1, type)
    for step in scalings:
        number = builder.cast(_element(builder, loops.tensor(step).value, []), type)
        is_the_scale = step is scalings[0] and step.kind is Kind.MULTIPLY
        op_name = _ARITHMETIC[step.kind][1]
        scale = number if is_the_scale else builder.scalar("%scale", op_name, scale, number)
    mask = None
    if steps and steps[-1].kind is Kind.ADD:
        mask = _as_floats(builder, loops.tensor(steps.pop()), wide)

    out = loops.empty(loops.named(*fused_spec.MATRIX_LOOPS[Kind.OUT]), type)
    operands = iree_spec.Operands(q, k, v, Indexed(scale, ()), mask, out)
    attention = Attention(
        operands, Block(), {iree_spec.CONFIG: {iree_spec.USE_EXP2: False}}, op.location
    )
    summed_over = fused_spec.DIM, fused_spec.KEYS, fused_spec.V_DIM
    if attention.inner_groups != tuple(map(loops.named, summed_over)):
        raise Obstacle(op, "stays: it repeats Q, K or V in a way that IREE's maps cannot express")
    return replace(attention, region=_region(builder, attention, loops, steps))


def _scales_by_one_number(step: Clause) -> bool:
    return step.kind in fused_spec.SCALINGS and not any(step.layout)


def _as_floats(builder: Builder, tensor: Indexed, wide: Type) -> Indexed:
    type = tensor.value.type
    if type.is_float and type.bits >= wide.bits:
        return tensor
    return builder.converted(f"{stem(tensor.value)}_wide", tensor, wide if type.is_float else F32)


def _element(builder: Builder, tensor: Value, where: Sequence[Value]) -> Value:
    if not tensor.type.is_tensor:
        return tensor
    results = {f"{stem(tensor)}_here": element_type(tensor)}
    return builder.add("tensor.extract", [tensor, *where], results).result


def _region(
    builder: Builder, attention: Attention, loops: FusedLoops, steps: list[Clause]
) -> Block:
    tensors = {step: loops.tensor(step) for step in steps if step.value}  # outside the region
    type = element_type(attention.operands.out.value)

    @cache
    def index(loop: int) -> Value:
        return attention.index(builder, loop)

    def position(letter: str) -> Value:
        own = loops.named(letter)
        return builder.linear_index(list(map(index, own)), [loops.parts[i].size for i in own[1:]])

    def read(step: Clause) -> Value:
        return _element(builder, tensors[step].value, list(map(index, tensors[step].loops)))

    def is_kept(mask: Clause, terms: list[Clause]) -> Value:
        if mask.kind not in fused_spec.EDGES:
            flag = read(mask)
            zero = builder.constant("%zero", 0, flag.type)
            same, different = ("oeq", "une") if flag.type.is_float else ("eq", "ne")
            return _compare(builder, same if mask.kind is Kind.HIDE else different, flag, zero)
        edge = builder.constant("%offset", mask.offset, INDEX)
        if mask.kind is not Kind.KV_LEN:
            query = position(fused_spec.QUERIES)
            edge = builder.scalar("%edge", "arith.addi", query, edge) if mask.offset else query
        for term in terms:
            edge = builder.scalar(*_ARITHMETIC[term.kind], edge, builder.cast(read(term), INDEX))
        return _compare(builder, _KEEPS_KEY_IF[mask.kind], position(fused_spec.KEYS), edge)

    def when_hidden(score: Value, finite: list[Clause]) -> Value:
        if not finite:
            return builder.constant("%minus_inf", -np.inf, type)
        number = builder.cast(read(finite[0]), type)
        if finite[0].kind is Kind.FILL:
            return number
        return builder.scalar("%penalised", "arith.addf", score, number)

    def body(score: Value) -> list[Value]:
        details = fused_spec.TERMS + fused_spec.FINITE  # each belongs to the mask before it
        for at, step in enumerate(steps):
            if step.kind is Kind.TANH:
                score = builder.scalar("%capped", "math.tanh", score)
            elif step.kind in fused_spec.MASKS:
                own = list(takewhile(lambda later: later.kind in details, steps[at + 1 :]))
                keep = is_kept(step, [each for each in own if each.kind in fused_spec.TERMS])
                hidden = when_hidden(
                    score, [each for each in own if each.kind in fused_spec.FINITE]
                )
                score = builder.scalar("%masked", "arith.select", keep, score, hidden)
            elif step.kind not in details:
                score = builder.scalar(
                    *_ARITHMETIC[step.kind], score, builder.cast(read(step), type)
                )
        return [score]

    return builder.region([Value(type, "%score")], body, iree_spec.YIELD)


def _compare(builder: Builder, predicate: str, a: Value, b: Value) -> Value:
    floats = a.type.is_float
    known = list(arith.FLOAT_PREDICATES if floats else arith.INTEGER_PREDICATES)
    op_name, attributes = (
        "arith.cmpf" if floats else "arith.cmpi",
        {"predicate": known.index(predicate)},
    )
    return builder.add(op_name, [a, b], {"%keep": BIT}, attributes).result
