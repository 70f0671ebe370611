"""`attnladder.attention`, the op that lifting makes. It is where IR meets the ladder.

`fused_spec` says what its operands mean, and `fused_call` makes one `Problem` of them.
"""

import math
from collections.abc import Callable

from attnladder.reference.core.formats import F64, FORMATS, Array
from attnladder.reference.exact import exact
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.fused import fused_spec as spec
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.fused_call import Call
from attnladder.reference.ir.dialects.fused.fused_spec import ATTENTION as ATTENTION
from attnladder.reference.ir.dialects.fused.fused_spec import Clause, Kind
from attnladder.reference.ir.dialects.fused.layouts import Loops
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    require_float,
    require_integer,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.problem import Result

Observer = Callable[[Op, Call, Result], None]


def evaluate(
    interpreter: Interpreter, op: Op, *arrays: Array, observe: Observer | None = None
) -> list[Array]:
    """Run the op on the interpreter's rung. `observe` is shown the call and the kernel's result."""
    call = Call(op, arrays, F64 if interpreter.in_float64 else None)
    result = (exact if interpreter.in_float64 else interpreter.attend)(call.problem)
    if observe:
        observe(op, call, result)
    dtypes = dict.fromkeys(call.dtypes, F64) if interpreter.in_float64 else call.dtypes
    made = call.online.results(call.problem, result, dtypes)
    return [call.as_declared(clause, made[clause.kind]) for clause in call.spec.results]


def _verify(op: Op) -> None:
    said = spec.read(op)
    for clause in said.inputs + said.results:
        if clause.value:
            _verify_layout(clause, clause.value, said.loops)
    measurable = layouts.measurable_loops(clause.layout for clause in said.inputs[:3])
    for loop, size in said.loops.items():
        if size is None and loop not in measurable:
            raise Invalid(f"no axis of Q, K or V gives the length of loop {loop}")
    _verify_order([clause.kind for clause in said.inputs], [each.kind for each in said.results])
    capped = False
    for clause in said.inputs:
        if capped and clause.kind in spec.SCALINGS and any(clause.layout):
            raise Invalid("a scale for each head must come before `tanh`")
        capped |= clause.kind is Kind.TANH
    require_float(*op.results)
    require_integer(
        *(c.value for c in said.inputs if c.value and c.kind in (*spec.TERMS, Kind.KEEP_IF_ODD))
    )
    if op.result.type.dtype not in FORMATS:
        raise Invalid(f"no kernel returns {op.result.type.element}")
    spec.config(op)
    for name in spec.LOG_BASE, spec.MAX_OFFSET:
        if (
            not isinstance(number := op.attributes.get(name, 1.0), float)
            or not 0 < number < math.inf
        ):
            raise Invalid(f"`{name}` must be a positive number with no type, such as 1.0")


def _verify_layout(clause: Clause, value: Value, loops: Loops) -> None:
    flat, shape = layouts.factors(clause.layout), value.type.shape
    fits = len(shape) == len(clause.layout) and all(
        None in (length, *sizes) or length == math.prod(size or 0 for size in sizes)
        for length, sizes in zip(
            shape, ([f.size for f in axis] for axis in clause.layout), strict=True
        )
    )
    if not fits or len({(factor.loop, factor.stride) for factor in flat}) < len(flat):
        text = layouts.to_text(clause.layout, loops)
        raise Invalid(f'"{text}" is not a layout of {value.name}, a {value.type}')
    for factor in flat:
        if factor.loop[0] not in spec.MATRIX_LOOPS[clause.kind]:
            raise Invalid(f"its `{clause.kind}` cannot run over loop {factor.loop}")


def _verify_order(inputs: list[Kind], results: list[Kind]) -> None:
    if tuple(inputs[:3]) != spec.MATRICES or set(inputs[3:]) & {*spec.MATRICES, Kind.LSE}:
        raise Invalid("its first inputs, and only those, must be query, key and value")
    follows: dict[Kind, tuple[Kind, ...]] = dict.fromkeys(spec.TERMS, spec.EDGES + spec.TERMS)
    follows |= dict.fromkeys(spec.FINITE, spec.MASKS + spec.TERMS)
    for index, kind in enumerate(inputs[3:], 3):
        if kind in follows and inputs[index - 1] not in follows[kind]:
            raise Invalid(f"`{kind}` must follow one of {', '.join(follows[kind])}")
        if kind is Kind.TANH and not set(inputs[3:index]) <= set(spec.SCALINGS):
            raise Invalid("only scalings may come before `tanh`")
        if kind is Kind.SINK and (
            index != len(inputs) - 1 or set(inputs) & set(spec.STATE) or len(results) > 1
        ):
            raise Invalid("a `sink` must be the last input of an op that returns only out")
    state = [kind for kind in inputs if kind in spec.STATE]
    if state and not tuple(state) == tuple(results) == spec.STATE:
        raise Invalid("with a state, it must take and return acc, row_max and row_sum")
    if not state and (results[0] is not Kind.OUT or set(results[1:]) - {Kind.LSE, *spec.STATE[1:]}):
        raise Invalid("it returns out, then any of lse, row_max and row_sum")


def matrices(op: Op) -> list[Value]:
    """Its Q, K and V."""
    return op.operands[:3]


def length_limits(op: Op) -> dict[Value, int]:
    """Each operand that is a length, and the value at which the queries just fill the cache."""
    said = spec.read(op)
    _, queries, keys = ([said.loops[loop] for loop in g] for g in spec.groups(said.loops, Kind.ADD))
    if None in queries + keys:
        return {}
    m, n = (math.prod(size or 0 for size in sizes) for sizes in (queries, keys))
    limits: dict[Value, int] = {}
    for clause in said.inputs:
        if clause.kind in spec.EDGES:
            limit = max(n - (1 if clause.kind is Kind.KV_LEN else min(m, n)), 0)
        elif clause.value and clause.kind in spec.TERMS:
            limits[clause.value] = min(limit, limits.get(clause.value, limit))
    return limits


OPS = {
    ATTENTION: OpDefinition(
        evaluate,
        _verify,
        ANY_NUMBER,
        Role.ATTENTION,
        spec.parse,
        ANY_NUMBER[1:],
        write=spec.write,
    )
}
