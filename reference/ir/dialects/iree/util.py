"""IREE's `util`: globals, and the ops that hide a value from the compiler or tell it about one."""

import re
from functools import partial

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.attributes import UNIT, Constant, Opaque, Symbol
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.upstream import arith, scf
from attnladder.reference.ir.dialects.upstream.func import require_symbol
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import Constraints, passed_on_sizes
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Storage,
    require_integer,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser

ASSUME = "util.assume.int"


def passed_on(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    return list(arrays[: len(op.results)])


def _parse_barrier(parser: Parser, op: Op) -> None:
    forms.terminator(parser, op)
    for operand in op.operands:
        op.add_result(operand.type)


def _parse_assume(parser: Parser, op: Op) -> None:
    """`%a<umin = 1, udiv = 8>, %b[<umax = 3>, <umin = 8>] : types`"""

    def assumption() -> Opaque:
        facts = ", ".join(f"{name} = {n}" for name, n in parser.bracketed("<", parser.entry))
        return Opaque(f"#util.int.assumption<{facts}>")

    def assumptions() -> list[Opaque]:
        op.operands.append(parser.operand())
        return parser.bracketed("[", assumption) if parser.at("[") else [assumption()]

    op.attributes["assumptions"] = parser.separated(assumptions)
    parser.expect(":")
    for type in parser.types():
        op.add_result(type)
    op.attributes |= parser.dictionary()


def _verify_assume(op: Op) -> None:
    require_integer(*op.operands)
    scf.require_types("its results are", op.results, op.operands)
    rows = op.attribute("assumptions")
    if not isinstance(rows, list) or len(rows) != len(op.operands):
        raise Invalid("it needs assumptions for each operand")
    for row in rows:
        if not isinstance(row, list) or not all(isinstance(each, Opaque) for each in row):
            raise Invalid("each operand needs a list of assumptions")


def _assumed(op: Op, operand: int, number: int) -> bool:
    """Whether `number` meets one of the assumptions on an operand."""

    def holds(assumption: Opaque) -> bool:
        facts = {name: int(n) for name, n in re.findall(r"(\w+) ?= ?(\d{1,20})", assumption.body)}
        in_range = facts.get("umin", number) <= number <= facts.get("umax", number)
        return in_range and number % (facts.get("udiv") or 1) == 0

    return any(map(holds, op.attributes["assumptions"][operand]))


def _assume_sizes(constraints: Constraints, op: Op) -> None:
    passed_on_sizes(constraints, op)
    for position, operand in enumerate(op.operands):
        constraints.require(partial(_assumed, op, position), operand)


def _parse_global(parser: Parser, op: Op) -> None:
    """`private mutable @name <properties> {attributes} = value : type`, or `@name : type`"""
    if parser.at("public", "private", "nested"):
        op.attributes["sym_visibility"] = parser.take().text
    if parser.accept("mutable"):
        op.attributes["is_mutable"] = UNIT
    op.attributes["sym_name"] = parser.symbol()
    parser.attributes_into(op)
    if parser.accept(":"):
        op.attributes["type"] = parser.type()
    if parser.accept("="):
        op.attributes["initial_value"] = value = parser.attribute()
        if isinstance(value, Constant):
            op.attributes.setdefault("type", value.type)


def _parse_load(parser: Parser, op: Op) -> None:
    if parser.accept("immutable"):
        op.attributes["is_immutable"] = UNIT
    op.attributes["global"] = Symbol(parser.symbol())
    op.attributes |= parser.dictionary()
    parser.expect(":")
    op.add_result(parser.type())


def _parse_store(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    parser.expect(",")
    op.attributes["global"] = Symbol(parser.symbol())
    op.attributes |= parser.dictionary()
    parser.expect(":")
    parser.check_types(op.operands, [parser.type()])


def _load(interpreter: Interpreter, op: Op) -> Array:
    """A global starts anew in each run."""
    name = op.attributes["global"].name
    if op.symbol in interpreter.globals:
        return interpreter.globals[op.symbol]
    initial = op.symbol.attributes.get("initial_value") if isinstance(op.symbol, Op) else None
    if not isinstance(initial, Constant):
        raise Invalid(f"the value of @{name} is not in the text")
    return initial.data


def _store(interpreter: Interpreter, op: Op, array: Array) -> list[Array]:
    interpreter.globals[op.symbol] = array
    return []


def _verify_access(op: Op) -> None:
    require_symbol(op, "global")


OPS = {
    "util.unfoldable_constant": arith.OPS["arith.constant"],
    "util.optimization_barrier": OpDefinition(
        passed_on,
        lambda op: scf.require_types("its results are", op.results, op.operands),
        ANY_NUMBER,
        syntax=_parse_barrier,
        results=ANY_NUMBER,
        write=writers.terminator,
        sizes=passed_on_sizes,
        storage=Storage.NONE,
    ),
    ASSUME: OpDefinition(
        passed_on,
        _verify_assume,
        ANY_NUMBER,
        syntax=_parse_assume,
        results=ANY_NUMBER,
        sizes=_assume_sizes,
    ),
    "util.global": OpDefinition(passed_on, lambda op: None, 0, syntax=_parse_global, results=0),
    "util.global.load": OpDefinition(_load, _verify_access, 0, syntax=_parse_load),
    "util.global.store": OpDefinition(_store, _verify_access, 1, syntax=_parse_store, results=0),
}
