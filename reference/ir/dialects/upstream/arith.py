"""`arith`: constants, comparisons and arithmetic, on scalars or on whole tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.numerics import signed, unsigned
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.shared.constants import constant
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import pointwise_sizes
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, pointwise
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

Function = Callable[..., Any]


def parse_constant(parser: Parser, op: Op) -> None:
    op.attributes |= parser.dictionary()
    value = parser.attribute()
    if isinstance(value, bool):
        value = Constant(np.broadcast_to(value, ()), Type("i1"))
    if not isinstance(value, Constant):
        raise parser.expected("':' and the constant's type")
    op.attributes["value"] = value
    op.add_result(value.type)


def write_constant(printer: Printer, op: Op) -> list[str]:
    return [printer.dictionary(op, "value"), printer.attribute(op.attributes["value"])]


def require_result_shapes(op: Op, *operands: Value) -> None:
    for operand in operands:
        require_shape(op, operand.type.shape)


# Comparisons. Each table is in the order of MLIR's numbering, which the generic form uses.

_ORDER = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}


def _reading(function: Function, read: Function) -> Function:
    return lambda *arrays: function(*map(read, arrays))


def _unordered(a: Array, b: Array) -> Any:
    return np.isnan(a) | np.isnan(b)


def _or_unordered(function: Function) -> Function:
    return lambda a, b: function(a, b) | _unordered(a, b)


_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    **{name: _ORDER[name] for name in ("gt", "ge", "lt", "le")},
    "ne": lambda a, b: (a < b) | (a > b),
}
FLOAT_PREDICATES: dict[str, Function] = {
    "false": lambda a, b: False,
    **{f"o{name}": function for name, function in _ORDERED.items()},
    "ord": lambda a, b: ~_unordered(a, b),
    **{f"u{name}": _or_unordered(function) for name, function in _ORDERED.items()},
    "uno": _unordered,
    "true": lambda a, b: True,
}
INTEGER_PREDICATES: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **{f"s{name}": _reading(function, signed) for name, function in _ORDER.items()},
    **{f"u{name}": _reading(function, unsigned) for name, function in _ORDER.items()},
}


_PREDICATE_ROLES = {
    "sgt": Role.GREATER,
    "sge": Role.GREATER_OR_EQUAL,
    "slt": Role.LESS,
    "sle": Role.LESS_OR_EQUAL,
    "eq": Role.EQUAL,
    "oeq": Role.EQUAL,
    "ne": Role.NOT_EQUAL,
    "une": Role.NOT_EQUAL,
    "uno": Role.IS_NAN,
}


def predicate(op: Op) -> str:
    """The name of a comparison's predicate, such as "sge"."""
    names = list(FLOAT_PREDICATES if op.operands[0].type.is_float else INTEGER_PREDICATES)
    if op.integer("predicate") not in range(len(names)):
        raise Invalid(f"there is no predicate {op.integer('predicate')}")
    return names[op.integer("predicate")]


def _comparison(predicates: dict[str, Function], require: Callable[..., None]) -> OpDefinition:
    def parse(parser: Parser, op: Op) -> None:
        if (name := parser.token.text.strip('"')) not in predicates:
            raise parser.expected(f"one of {', '.join(predicates)}")
        parser.take()
        parser.expect(",")
        op.attributes["predicate"] = list(predicates).index(name)
        parse_test(parser, op)

    def write(printer: Printer, op: Op) -> list[str]:
        pieces = writers.flags_and_dictionary(printer, op, "predicate")
        type = op.operands[0].type.text
        return [f"{predicate(op)},", printer.names(op.operands), *pieces, ":", type]

    def verify(op: Op) -> None:
        require(*op.operands)
        verify_test(op)
        predicate(op)

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
        return pointwise(predicates[predicate(op)])(interpreter, op, *arrays)

    def role(op: Op) -> Role:
        return _PREDICATE_ROLES.get(predicate(op), Role.OTHER)

    return OpDefinition(
        evaluate, verify, 2, syntax=parse, write=write, refined_role=role, sizes=pointwise_sizes
    )


def parse_test(parser: Parser, op: Op) -> None:
    """`%a, %b : type`, of an op that gives i1."""
    forms.plain(parser, op)
    for result in op.results:
        result.type = replace(result.type, element="i1")


def verify_test(op: Op) -> None:
    require_same_element(*op.operands)
    require_result_shapes(op, *op.operands)
    if op.result.type.element != "i1":
        raise Invalid(f"it gives i1, not {op.result.type.element}")


def _parse_select(parser: Parser, op: Op) -> None:
    op.operands = parser.operands()
    op.attributes |= parser.dictionary()
    parser.expect(":")
    type = parser.separated(parser.type)[-1]
    parser.check_types(op.operands[1:], [type, type])
    op.add_result(type)


def _write_select(printer: Printer, op: Op) -> list[str]:
    typed = op.operands[:2] if op.operands[0].type.is_tensor else op.results
    return [printer.names(op.operands), printer.dictionary(op), ":", printer.types(typed)]


def _verify_select(op: Op) -> None:
    condition, *choices = op.operands
    require_same_element(*choices, op.result)
    require_result_shapes(op, *(op.operands if condition.type.is_tensor else choices))
    if condition.type.element != "i1":
        raise Invalid(f"its condition must be i1, not {condition.type.element}")


# Arithmetic.


def _same_type(
    evaluate: Function, require: Callable[..., None], operands: int, role: Role
) -> OpDefinition:
    def verify(op: Op) -> None:
        require(op.result)
        require_same_element(*op.operands, op.result)
        require_result_shapes(op, *op.operands)

    return OpDefinition(
        evaluate, verify, operands, role, write=writers.same_type, sizes=pointwise_sizes
    )


def on_floats(function: Function, operands: int = 2, role: Role = Role.OTHER) -> OpDefinition:
    return _same_type(pointwise(function), require_float, operands, role)


def on_integers(
    function: Function, read: Function = signed, operands: int = 2, role: Role = Role.OTHER
) -> OpDefinition:
    """MLIR's integers have no sign. Pass `read=unsigned` for an op that works on their bits."""

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
        return wrapped(numerics.elementwise(_reading(function, read), *arrays), op.result.type)

    return _same_type(evaluate, require_integer, operands, role)


def wrapped(integers: Array, type: Type) -> Array:
    """Ready to be cast to `type`. NumPy keeps the low bits, except where it casts to bool."""
    return numerics.elementwise(lambda x: x & 1, integers) if type.element == "i1" else integers


def _division(function: Function, read: Function) -> OpDefinition:
    definition = on_integers(function, read)

    def evaluate(interpreter: Interpreter, op: Op, a: Array, b: Array) -> Any:
        if interpreter.first_fault(numerics.stored(b) == 0, np.asarray(0)) is not None:
            raise Invalid(f"it divides by {op.operands[1].name}, which is 0")
        return definition.evaluate(interpreter, op, a, b)

    return replace(definition, evaluate=evaluate)


def _combining_floats(function: np.ufunc, role: Role = Role.OTHER) -> OpDefinition:
    """An op for which the order of many terms changes nothing but the rounding."""
    return replace(on_floats(function, role=role), combiner=function)


def _combining_integers(function: np.ufunc, role: Role = Role.OTHER) -> OpDefinition:
    return replace(on_integers(function, role=role), combiner=function)


def _ceil_divide(a: Array, b: Array) -> Any:
    return a // b + (a % b != 0)


OPS = {
    "arith.constant": replace(constant(), syntax=parse_constant, write=write_constant),
    "arith.cmpi": _comparison(INTEGER_PREDICATES, require_integer),
    "arith.cmpf": _comparison(FLOAT_PREDICATES, require_float),
    "arith.select": OpDefinition(
        pointwise(np.where),
        _verify_select,
        3,
        Role.SELECT,
        _parse_select,
        write=_write_select,
        sizes=pointwise_sizes,
    ),
    "arith.addf": _combining_floats(np.add, Role.ADD),
    "arith.subf": on_floats(np.subtract, role=Role.SUBTRACT),
    "arith.mulf": _combining_floats(np.multiply, Role.MULTIPLY),
    "arith.divf": on_floats(np.divide, role=Role.DIVIDE),
    "arith.remf": on_floats(np.fmod),
    "arith.negf": on_floats(np.negative, 1),
    "arith.maximumf": _combining_floats(np.maximum, Role.MAXIMUM),
    "arith.minimumf": _combining_floats(np.minimum),
    "arith.maxnumf": _combining_floats(np.fmax, Role.MAXIMUM),  # these two pass over NaN
    "arith.minnumf": _combining_floats(np.fmin),
    "arith.addi": _combining_integers(np.add, Role.ADD),
    "arith.subi": on_integers(np.subtract, role=Role.SUBTRACT),
    "arith.muli": _combining_integers(np.multiply, Role.MULTIPLY),
    "arith.andi": _combining_integers(np.bitwise_and, Role.AND),
    "arith.ori": _combining_integers(np.bitwise_or, Role.OR),
    "arith.xori": _combining_integers(np.bitwise_xor, Role.XOR),
    "arith.shli": on_integers(np.left_shift, unsigned),
    "arith.shrsi": on_integers(np.right_shift),
    "arith.shrui": on_integers(np.right_shift, unsigned),
    "arith.maxsi": _combining_integers(np.maximum),
    "arith.minsi": _combining_integers(np.minimum),
    "arith.maxui": on_integers(np.maximum, unsigned),
    "arith.minui": on_integers(np.minimum, unsigned),
    "arith.divsi": _division(lambda a, b: (a - np.fmod(a, b)) // b, signed),  # towards 0
    "arith.divui": _division(np.floor_divide, unsigned),
    "arith.floordivsi": _division(np.floor_divide, signed),
    "arith.ceildivsi": _division(_ceil_divide, signed),
    "arith.ceildivui": _division(_ceil_divide, unsigned),
    "arith.remsi": _division(np.fmod, signed),
    "arith.remui": _division(np.remainder, unsigned),
}
