"""`scf`: loops and branches.

Inside a region that runs on all of its points at once, the points may disagree on a condition. Then
each side runs, and each point keeps the result of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import UNIT
from attnladder.reference.ir.core.loops import require_few_trips
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type, same_types, types_text
from attnladder.reference.ir.dialects.upstream.func import TERMINATOR
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import Constraints
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Storage,
    require_integer,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

FOR, YIELD, CONDITION = "scf.for", "scf.yield", "scf.condition"


def require_types(what: str, values: Sequence[Value], wanted: Sequence[Value]) -> None:
    types, needed = ([value.type for value in each] for each in (values, wanted))
    if not same_types(types, needed):
        raise Invalid(f"{what} {types_text(types)}, but must be {types_text(needed)}")


def parse_carried(parser: Parser, op: Op) -> list[Value]:
    """`(%argument = %initial, ...)`. The initial values become operands."""

    def pair() -> Value:
        argument = parser.new_value(INDEX)
        parser.expect("=")
        op.operands.append(parser.operand())
        argument.type = op.operands[-1].type
        return argument

    return parser.bracketed("(", pair)


def parse_results(parser: Parser, op: Op) -> None:
    """`-> (types)`, if there are any."""
    for type in parser.types() if parser.accept("->") else []:
        op.add_result(type)


def _run_where(
    interpreter: Interpreter,
    taken: Array,
    block: Block,
    arguments: Sequence[Array],
    old: list[Array],
) -> list[Array]:
    """What `block` yields at the points that have `taken` it, and `old` at the others."""
    if taken.all():
        return interpreter.run_block(block, arguments)
    with interpreter.only_where(taken):
        new = interpreter.run_block(block, arguments)
    return [
        numerics.elementwise(np.where, taken, *map(interpreter.widened, pair))
        for pair in zip(new, old, strict=True)
    ]


def _parse_for(parser: Parser, op: Op) -> None:
    if parser.accept("unsigned"):
        op.attributes["unsignedCmp"] = UNIT
    index = parser.new_value(INDEX)
    for word in ("=", "to", "step"):
        parser.expect(word)
        op.operands.append(parser.operand())
    carried = parse_carried(parser, op) if parser.accept("iter_args") else []
    parse_results(parser, op)
    if parser.accept(":"):
        index.type = parser.type()
    op.regions = [parser.region([index, *carried], implicit=YIELD)]
    op.attributes |= parser.dictionary()


def _write_for(printer: Printer, op: Op) -> list[str]:
    index, *carried = op.regions[0].arguments
    start, stop, step, *initial = map(printer.name, op.operands)
    pairs = ", ".join(map(" = ".join, zip(map(printer.name, carried), initial, strict=True)))
    return [
        "unsigned" if "unsignedCmp" in op.attributes else "",
        f"{printer.name(index)} = {start} to {stop} step {step}",
        pairs and f"\niter_args({pairs})",
        pairs and f"\n-> ({printer.types(op.results)})",
        "" if index.type == INDEX else f": {index.type.text}",
        printer.region(op.regions[0], header=False),
        printer.dictionary(op, "unsignedCmp"),
    ]


def _verify_for(op: Op) -> None:
    body, bounds = op.regions[0], op.operands[:3]
    require_integer(*bounds)
    if bounds[0].type.is_tensor:
        raise Invalid("its bounds must be scalars")
    require_types("its bounds and step are", bounds, bounds[:1] * 3)
    require_types("its region takes", body.arguments, op.operands[2:])
    require_types("its region yields", body.yielded, op.operands[3:])
    require_types("its results are", op.results, op.operands[3:])


def _for(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    read = numerics.unsigned if "unsignedCmp" in op.attributes else numerics.signed
    start, stop, step = map(read, arrays[:3])
    if (found := interpreter.first_fault(step <= 0, step)) is not None:
        raise Invalid(f"its step is {found}, and must be positive")
    span = stop.astype(np.uint64) - start.astype(np.uint64)  # which may not fit a signed integer
    trips = np.where(
        interpreter.active & (start < stop), (span - 1) // step.astype(np.uint64) + 1, 0
    )
    require_few_trips(longest := int(trips.max(initial=0)))
    index, carried = arrays[0], list(arrays[3:])
    for trip in range(longest):
        taken = np.asarray(trip < trips)
        carried = _run_where(interpreter, taken, op.regions[0], [index, *carried], carried)
        index = np.asarray(index + arrays[2])
    return carried


def _parse_if(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    parse_results(parser, op)
    op.regions = [parser.region(implicit=YIELD)]
    op.regions.append(parser.region(implicit=YIELD) if parser.accept("else") else Block())
    op.attributes |= parser.dictionary()


def _write_if(printer: Printer, op: Op) -> list[str]:
    then, otherwise = op.regions
    return [
        printer.name(op.operands[0]),
        f"-> ({printer.types(op.results)})" if op.results else "",
        printer.region(then),
        *(["else", printer.region(otherwise)] if otherwise.ops else []),
        printer.dictionary(op),
    ]


def _require_condition(values: Sequence[Value]) -> None:
    require_types("its condition is", values[:1], [Value(Type("i1"))])


def _verify_if(op: Op) -> None:
    _require_condition(op.operands)
    for branch in op.regions:
        require_types("a branch takes", branch.arguments, [])
        require_types("a branch yields", branch.yielded if branch.ops else [], op.results)


def _if(interpreter: Interpreter, op: Op, condition: Array) -> list[Array]:
    then, otherwise = op.regions
    results = []
    if otherwise.ops and not condition.all():
        with interpreter.only_where(~condition):
            results = interpreter.run_block(otherwise, [])
    if then.ops and (condition.any() or not condition.size):
        results = _run_where(interpreter, condition, then, [], results)
    return results


def _parse_while(parser: Parser, op: Op) -> None:
    carried = parse_carried(parser, op) if parser.at("(") else []
    parser.expect(":")
    parser.check_types(op.operands, parser.bracketed("(", parser.type))
    parse_results(parser, op)
    op.regions = [parser.region(carried)]
    parser.expect("do")
    op.regions.append(parser.region())
    if parser.accept("attributes"):
        op.attributes |= parser.dictionary()


def _parse_condition(parser: Parser, op: Op) -> None:
    op.operands = parser.bracketed("(", parser.operand)
    op.attributes |= parser.dictionary()
    op.operands += parser.typed_operands()


def _verify_while(op: Op) -> None:
    before, after = op.regions
    _require_condition(before.yielded)
    require_types("its first region takes", before.arguments, op.operands)
    require_types("its first region passes on", before.yielded[1:], op.results)
    require_types("its second region takes", after.arguments, op.results)
    require_types("its second region yields", after.yielded, op.operands)


def _while(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    before, after = op.regions
    carried = list(arrays)
    for trip in count():
        require_few_trips(trip)
        condition, *passed = interpreter.run_block(before, carried)
        if not (taken := condition & interpreter.active).any():
            break
        carried = _run_where(interpreter, taken, after, passed, carried)
    return passed


def carried_sizes(constraints: Constraints, op: Op) -> None:
    """The tensors that a loop carries, which come last, are taken to keep their shapes."""
    carried = op.results, op.operands, op.regions[0].arguments
    for values in zip(*map(reversed, carried), strict=False):
        constraints.same_shape(*values)


def _for_sizes(constraints: Constraints, op: Op) -> None:
    constraints.loop_ends[op.regions[0].arguments[0]] = op.operands[1]
    carried_sizes(constraints, op)


def yielded_sizes(constraints: Constraints, op: Op) -> None:
    """Each result is shaped as what every one of the regions yields for it."""
    yielded = (region.yielded for region in op.regions if region.ops)
    for values in zip(op.results, *yielded, strict=False):
        constraints.same_shape(*values)


# What all ops have in common whose regions work on tensors.
control_flow = partial(OpDefinition, results=ANY_NUMBER, storage=Storage.REGIONS)

OPS = {
    FOR: control_flow(
        _for,
        _verify_for,
        ANY_NUMBER[3:],
        syntax=_parse_for,
        regions=1,
        write=_write_for,
        sizes=_for_sizes,
    ),
    "scf.if": control_flow(
        _if, _verify_if, 1, syntax=_parse_if, regions=2, write=_write_if, sizes=yielded_sizes
    ),
    "scf.while": control_flow(_while, _verify_while, ANY_NUMBER, syntax=_parse_while, regions=2),
    CONDITION: replace(TERMINATOR, syntax=_parse_condition, write=None),
}
