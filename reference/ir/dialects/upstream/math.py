"""`math`: functions of floats, each as good as NumPy's in f32."""

from math import erfc
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F64, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.upstream import arith
from attnladder.reference.ir.ops.constraints import pointwise_sizes
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
)
from attnladder.reference.ir.ops.full_interpreter import pointwise
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) == 0.5, whole + np.sign(x), np.rint(x))


def _integer_power(base: Array, exponent: Array) -> Any:
    """Under a negative exponent, only 1 and -1 keep a whole part."""
    power = base ** np.where(exponent < 0, exponent & 1, exponent)
    return power * ((exponent >= 0) | (np.abs(base) == 1))


def _parse_fpowi(parser: Parser, op: Op) -> None:
    op.operands = parser.separated(parser.operand)
    forms.flags(parser, op)
    parser.attributes_into(op)
    parser.expect(":")
    parser.check_types(op.operands, parser.types())
    op.add_result(op.operands[0].type)


def _verify_fpowi(op: Op) -> None:
    require_float(op.result)
    require_same_element(op.operands[0], op.result)
    require_integer(op.operands[1])
    arith.require_result_shapes(op, *op.operands)


def _verify_class(op: Op) -> None:
    require_float(*op.operands)
    arith.verify_test(op)


_OF_ONE: dict[str, arith.Function] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "trunc": np.trunc,
    "round": _round_half_away,
    "roundeven": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "expm1": np.expm1,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": numerics.erf,
}

_OPS: dict[str, OpDefinition] = {
    **{name: arith.on_floats(function, 1) for name, function in _OF_ONE.items()},
    "absf": arith.on_floats(np.abs, 1, Role.ABS),
    "exp": arith.on_floats(np.exp, 1, Role.EXP),
    "exp2": arith.on_floats(np.exp2, 1, Role.EXP2),
    "log": arith.on_floats(np.log, 1, Role.LOG),
    "tanh": arith.on_floats(np.tanh, 1, Role.TANH),
    "erfc": arith.on_floats(np.vectorize(erfc, otypes=[F64]), 1),
    "powf": arith.on_floats(np.power),
    "atan2": arith.on_floats(np.arctan2),
    "copysign": arith.on_floats(np.copysign),
    "fma": arith.on_floats(lambda a, b, c: np.multiply(a, b, dtype=F64) + c, 3),
    "fpowi": OpDefinition(
        pointwise(np.float_power), _verify_fpowi, 2, syntax=_parse_fpowi, sizes=pointwise_sizes
    ),
    "absi": arith.on_integers(np.abs, operands=1),
    "ipowi": arith.on_integers(_integer_power),
    **{
        f"is{kind}": OpDefinition(
            pointwise(test), _verify_class, 1, role, syntax=arith.parse_test, sizes=pointwise_sizes
        )
        for kind, test, role in [
            ("nan", np.isnan, Role.IS_NAN),
            ("inf", np.isinf, Role.OTHER),
            ("finite", np.isfinite, Role.IS_FINITE),
        ]
    },
}
OPS = {f"math.{name}": definition for name, definition in _OPS.items()}
