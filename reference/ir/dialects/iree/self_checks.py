"""The ops with which a test prints or checks its results: IREE's `check`, and a few others."""

import warnings
from functools import partial

import numpy as np

from attnladder.reference.core.formats import F64, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Constant, Opaque
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Type, fits, shape_text
from attnladder.reference.ir.dialects.upstream import arith
from attnladder.reference.ir.dialects.upstream.func import show
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import Constraints
from attnladder.reference.ir.ops.definition import OpDefinition, require_float, require_integer
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text.parser import Parser

_TOLERANCES = {"atol": 1e-4, "rtol": 0.0}  # IREE's defaults


class CheckFailed(UserWarning):
    """One of the module's own checks failed. It is a warning, so that the results still arrive."""


def _fail(op: Op, reason: str) -> None:
    warnings.warn(CheckFailed(str(op.error(reason))), stacklevel=1)


def _parse(parser: Parser, op: Op) -> None:
    """`(%actual, %expected or a constant, atol 0.1, rtol 0.0) : type`"""

    def item() -> None:
        if parser.token.kind == "value":
            op.operands.append(parser.operand())
        elif parser.at(*_TOLERANCES):
            name = parser.take().text
            op.attributes[name] = parser.attribute()
            op.attributes[name] = Constant(np.asarray(_tolerance(op, name), "f4"), Type("f32"))
        else:
            op.attributes["value"] = parser.attribute()

    parser.bracketed("(", item)
    op.attributes |= parser.dictionary()
    parser.expect(":")
    parser.check_types(op.operands, [parser.type()] * len(op.operands))


def _tolerance(op: Op, name: str) -> float:
    given = op.attributes.get(name, _TOLERANCES[name])
    if isinstance(given, Constant) and not given.type.is_tensor:
        return float(given.data)
    if not isinstance(given, int | float) or not 0 <= given < 1e300:
        raise Invalid(f"`{name}` must be a number that is not negative")
    return float(given)


def _comparison(*, almost: bool, operands: int) -> OpDefinition:
    def verify(op: Op) -> None:
        actual = op.operands[0].type
        expected = op.operands[1] if operands == 2 else op.attribute("value")
        if operands == 1 and not isinstance(expected, Constant):
            raise Invalid("it needs the expected value as `dense<...>`, with a type")
        if expected.type.dtype != actual.dtype or not fits(expected.type.shape, actual.shape):
            raise Invalid(f"it compares a {actual} with a {expected.type}")
        if almost:
            require_float(*op.operands)
        for name in _TOLERANCES:
            _tolerance(op, name)

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
        interpreter.shown.append(arrays[0])
        arrays = arrays if operands == 2 else (*arrays, op.attributes["value"].data)
        # The tolerance is meant for results of the declared type, so `exact` rounds to it here.
        actual, expected = (numerics.cast(x, op.operands[0].type.dtype) for x in arrays)
        if actual.shape != expected.shape:
            _fail(op, f"it got a {shape_text(actual.shape)}, not a {shape_text(expected.shape)}")
        elif almost:
            atol, rtol = (_tolerance(op, name) for name in _TOLERANCES)
            close = partial(np.isclose, rtol=rtol, atol=atol, equal_nan=True)
            wide = (numerics.cast(x, F64) for x in (actual, expected))
            _report(op, numerics.elementwise(close, *wide), actual, expected)
        else:
            _report(op, numerics.elementwise(np.equal, actual, expected), actual, expected)
        return []

    return OpDefinition(evaluate, verify, operands, syntax=_parse, results=0)


def _report(op: Op, passed: Array, actual: Array, expected: Array) -> None:
    if not passed.all():
        first = tuple(map(int, np.unravel_index(passed.argmin(), passed.shape)))
        _fail(
            op,
            f"{passed.size - passed.sum()} of {passed.size} elements differ; the first is "
            f"{list(first)}, which is {actual[first]!s} and should be {expected[first]!s}",
        )


def _truth(*, wanted: bool) -> OpDefinition:
    def evaluate(interpreter: Interpreter, op: Op, array: Array) -> list[Array]:
        truth = numerics.cast(array, np.dtype(bool))
        _report(op, np.asarray(truth == wanted), truth, np.broadcast_to(wanted, array.shape))
        return show(interpreter, op, array)

    return OpDefinition(
        evaluate, lambda op: require_integer(*op.operands), 1, syntax=_parse, results=0
    )


def _parse_assert(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    parser.expect(",")
    op.attributes["msg"] = parser.string()
    op.attributes |= parser.dictionary()


def _assert_sizes(constraints: Constraints, op: Op) -> None:
    test = op.operands[0].producer
    if test and test.name == "arith.cmpi" and arith.predicate(test) == "eq":
        constraints.equate(*test.operands)


def _assert(interpreter: Interpreter, op: Op, condition: Array) -> list[Array]:
    if interpreter.first_fault(condition == 0, condition) is not None:
        raise Invalid(str(op.attribute("msg")))
    return []


def _parse_print(parser: Parser, op: Op) -> None:
    """`%a : type`, `str "text"` or `punctuation <comma>`"""
    if parser.token.kind == "value":
        op.operands = [parser.operand()]
        parser.expect(":")
        parser.check_types(op.operands, [parser.type()])
    if parser.accept("str"):
        op.attributes["stringLiteral"] = parser.string()
    if parser.accept("punctuation"):
        words = parser.bracketed("<", lambda: parser.take("word", "a punctuation").text)
        op.attributes["punctuation"] = Opaque(f"#vector.punctuation<{', '.join(words)}>")
    op.attributes |= parser.dictionary()


OPS = {
    "check.expect_eq": _comparison(almost=False, operands=2),
    "check.expect_eq_const": _comparison(almost=False, operands=1),
    "check.expect_almost_eq": _comparison(almost=True, operands=2),
    "check.expect_almost_eq_const": _comparison(almost=True, operands=1),
    "check.expect_true": _truth(wanted=True),
    "check.expect_all_true": _truth(wanted=True),
    "check.expect_false": _truth(wanted=False),
    "cf.assert": OpDefinition(
        _assert,
        lambda op: require_integer(*op.operands),
        1,
        syntax=_parse_assert,
        results=0,
        sizes=_assert_sizes,
    ),
    "vector.print": OpDefinition(show, lambda op: None, (0, 1), syntax=_parse_print, results=0),
}
