"""`arith`'s casts. The rounding that follows every op does most of the work."""

import operator
from collections.abc import Callable
from dataclasses import replace

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.numerics import signed, unsigned
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.upstream.arith import wrapped
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.ops.constraints import passed_on_sizes, pointwise_sizes
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, pointwise, unchanged
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser

_WIDTHS = {"wider than": operator.gt, "narrower than": operator.lt, "as wide as": operator.eq}
_ROUNDING_MODES = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")

Check = Callable[..., None]


def _cast(
    evaluate: Callable[..., Array],
    source: Check,
    target: Check,
    width: str = "",
    role: Role = Role.OTHER,
) -> OpDefinition:
    def verify(op: Op) -> None:
        source(op.operands[0])
        target(op.result)
        before, after = op.operands[0].type, op.result.type
        require_shape(op, before.shape)
        if width and not _WIDTHS[width](after.bits, before.bits):
            raise Invalid(f"{after.element} is not {width} {before.element}")
        if "roundingmode" in op.attributes and op.integer("roundingmode"):
            raise Unsupported(f"it can only round {_ROUNDING_MODES[0]}")

    return OpDefinition(evaluate, verify, 1, role, write=writers.cast, sizes=pointwise_sizes)


def _parse_truncf(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    if parser.at(*_ROUNDING_MODES) and (mode := _ROUNDING_MODES.index(parser.take().text)):
        op.attributes["roundingmode"] = mode
    forms.flags(parser, op)
    parser.attributes_into(op)
    forms.signature(parser, op)


def _from_integer(read: Callable[[Array], Array], target: Check, width: str = "") -> OpDefinition:
    def evaluate(interpreter: Interpreter, op: Op, array: Array) -> Array:
        return wrapped(numerics.elementwise(read, array), op.result.type)

    definition = _cast(evaluate, require_integer, target, width, Role.CAST)
    return replace(definition, reads_unsigned=read is unsigned)


def _to_integer(dtype: str) -> OpDefinition:
    """It cuts towards 0."""
    return _cast(pointwise(lambda floats: floats.astype(dtype)), require_float, require_integer)


def bitcast(interpreter: Interpreter, op: Op, array: Array) -> Array:
    # Even `exact` has to round here, since only a value of the type has these bits.
    return numerics.cast(array, op.operands[0].type.dtype).view(op.result.type.dtype)


def _any_type(*values: object) -> None:
    pass


OPS = {
    "arith.extf": _cast(unchanged, require_float, require_float, "wider than", Role.CAST),
    "arith.truncf": replace(
        _cast(unchanged, require_float, require_float, "narrower than", Role.CAST),
        syntax=_parse_truncf,
    ),
    "arith.convertf": _cast(unchanged, require_float, require_float, "as wide as", Role.CAST),
    "arith.extsi": _from_integer(signed, require_integer, "wider than"),
    "arith.extui": _from_integer(unsigned, require_integer, "wider than"),
    "arith.trunci": _from_integer(signed, require_integer, "narrower than"),
    "arith.index_cast": replace(_from_integer(signed, require_integer), sizes=passed_on_sizes),
    "arith.index_castui": replace(_from_integer(unsigned, require_integer), sizes=passed_on_sizes),
    "arith.sitofp": _from_integer(signed, require_float),
    "arith.uitofp": _from_integer(unsigned, require_float),
    "arith.fptosi": _to_integer("int64"),
    "arith.fptoui": _to_integer("uint64"),
    "arith.bitcast": _cast(bitcast, _any_type, _any_type, "as wide as"),
}
