"""`arith` and `math`: constants, casts and arithmetic, on scalars or on whole tensors."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from attnladder.reference.formats import Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.attributes import Constant
from attnladder.reference.ir.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.interpreter import Interpreter, pointwise, unchanged
from attnladder.reference.ir.ssa import Op
from attnladder.reference.ir.syntax.parser import Parser
from attnladder.reference.ir.types import Type

# In the order of MLIR's numbering, which the generic form uses.
_PREDICATES = {
    "eq": np.equal,
    "ne": np.not_equal,
    "slt": np.less,
    "sle": np.less_equal,
    "sgt": np.greater,
    "sge": np.greater_equal,
    "ult": np.less,
    "ule": np.less_equal,
    "ugt": np.greater,
    "uge": np.greater_equal,
}


def _parse_constant(parser: Parser, op: Op) -> None:
    op.attributes |= parser.dictionary()
    value = parser.attribute()
    if isinstance(value, bool):
        value = Constant(np.broadcast_to(value, ()), Type("i1"))
    if not isinstance(value, Constant):
        raise parser.expected("':' and the constant's type")
    op.attributes["value"] = value
    op.add_result(value.type)


def verify_constant(op: Op) -> None:
    value = op.attribute("value")
    if not isinstance(value, Constant):
        raise ValueError("its value must be a number or `dense<...>`, with a type")
    require_shape(op, value.type.shape)
    if value.type.dtype != op.result.type.dtype:
        raise ValueError(f"its value is {value.type}, but its result is {op.result.type}")


def constant(interpreter: Interpreter, op: Op) -> Array:
    value: Constant = op.attributes["value"]
    return value.data


def _parse_compare(parser: Parser, op: Op) -> None:
    if (predicate := parser.token.text.strip('"')) not in _PREDICATES:
        raise parser.expected(f"one of {', '.join(_PREDICATES)}")
    parser.take()
    parser.expect(",")
    op.attributes["predicate"] = list(_PREDICATES).index(predicate)
    op.operands = parser.operands()
    parser.expect(":")
    type = parser.type()
    parser.check_types(op.operands, [type, type])
    op.add_result(replace(type, element="i1"))


def _verify_compare(op: Op) -> None:
    require_integer(*op.operands)
    require_same_element(*op.operands)
    if op.integer("predicate") not in range(len(_PREDICATES)):
        raise ValueError(f"there is no predicate {op.integer('predicate')}")


def _compare(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    name, function = list(_PREDICATES.items())[op.integer("predicate")]
    if name.startswith("u"):
        return numerics.elementwise(function, *(x.view(f"u{x.itemsize}") for x in arrays))
    return numerics.elementwise(function, *map(_signed, arrays))


def _signed(array: Array) -> Array:
    """Read as signed, the one bit of a true i1 is -1."""
    return -array.astype(np.int8) if array.dtype == np.bool_ else array


def _parse_select(parser: Parser, op: Op) -> None:
    op.operands = parser.operands()
    parser.expect(":")
    type = parser.separated(parser.type)[-1]
    parser.check_types(op.operands[1:], [type, type])
    op.add_result(type)


def _verify_select(op: Op) -> None:
    require_same_element(*op.operands[1:], op.result)
    if op.operands[0].type.element != "i1":
        raise ValueError(f"its condition must be i1, not {op.operands[0].type.element}")


def _arithmetic(
    function: np.ufunc, require: Callable[..., None], role: Role = Role.OTHER
) -> OpDefinition:
    def verify(op: Op) -> None:
        require(op.result)
        require_same_element(*op.operands, op.result)
        if op.result.type.element == "i1" and function in (np.add, np.subtract):
            raise ValueError("arithmetic on i1 is not supported")
        for operand in op.operands:
            require_shape(op, operand.type.shape)

    return OpDefinition(pointwise(function), verify, function.nin, role)


def _verify_resize(op: Op, *, widens: bool) -> None:
    source, target = op.operands[0].type, op.result.type
    require_float(op.operands[0], op.result)
    require_shape(op, source.shape)
    narrow, wide = (source, target) if widens else (target, source)
    if narrow.dtype.itemsize >= wide.dtype.itemsize:
        wanted = "wider" if widens else "narrower"
        raise ValueError(f"{target.element} is not {wanted} than {source.element}")


def _from_integer(require_result: Callable[..., None]) -> OpDefinition:
    def verify(op: Op) -> None:
        require_integer(op.operands[0])
        require_result(op.result)
        require_shape(op, op.operands[0].type.shape)

    return OpDefinition(pointwise(_signed), verify, 1)


OPS = {
    "arith.constant": OpDefinition(constant, verify_constant, 0, Role.CONSTANT, _parse_constant),
    "arith.extf": OpDefinition(unchanged, lambda op: _verify_resize(op, widens=True), 1, Role.CAST),
    "arith.truncf": OpDefinition(
        unchanged, lambda op: _verify_resize(op, widens=False), 1, Role.CAST
    ),
    "arith.index_cast": _from_integer(require_integer),
    "arith.sitofp": _from_integer(require_float),
    "arith.cmpi": OpDefinition(_compare, _verify_compare, 2, syntax=_parse_compare),
    "arith.select": OpDefinition(
        pointwise(np.where), _verify_select, 3, Role.SELECT, _parse_select
    ),
    "arith.addf": _arithmetic(np.add, require_float, Role.ADD),
    "arith.subf": _arithmetic(np.subtract, require_float, Role.SUBTRACT),
    "arith.mulf": _arithmetic(np.multiply, require_float, Role.MULTIPLY),
    "arith.divf": _arithmetic(np.divide, require_float, Role.DIVIDE),
    "arith.negf": _arithmetic(np.negative, require_float),
    "arith.maximumf": _arithmetic(np.maximum, require_float),
    "arith.minimumf": _arithmetic(np.minimum, require_float),
    "arith.addi": _arithmetic(np.add, require_integer, Role.ADD),
    "arith.subi": _arithmetic(np.subtract, require_integer, Role.SUBTRACT),
    "arith.muli": _arithmetic(np.multiply, require_integer, Role.MULTIPLY),
    "arith.andi": _arithmetic(np.bitwise_and, require_integer),
    "arith.ori": _arithmetic(np.bitwise_or, require_integer),
    "math.exp": _arithmetic(np.exp, require_float, Role.EXP),
    "math.exp2": _arithmetic(np.exp2, require_float),
    "math.log": _arithmetic(np.log, require_float),
    "math.tanh": _arithmetic(np.tanh, require_float, Role.TANH),
}
