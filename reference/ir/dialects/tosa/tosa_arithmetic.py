"""Elementwise ops, casts, comparisons and reductions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.dialects.shared.graph import elementwise, folded, reduction, shape_of
from attnladder.reference.ir.dialects.tosa.tosa_spelling import keyword
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, pointwise

_ROCMLIR_CASTS = ("fp_to_int_cast", "unsigned_cast")


def _require_boolean(*values: Value) -> None:
    for value in values:
        if value.type.element != "i1":
            raise Invalid(f"it needs i1 where it has {value.type.element}")


def _comparison(function: np.ufunc, role: Role) -> OpDefinition:
    def verify(op: Op) -> None:
        graph.require_broadcast(op, op.operands)
        require_same_element(*op.operands)
        _require_boolean(op.result)

    return OpDefinition(pointwise(function), verify, 2, role)


def _verify_select(op: Op) -> None:
    graph.require_broadcast(op, op.operands)
    _require_boolean(op.operands[0])
    require_same_element(*op.operands[1:], op.result)


def _extremes(op: Op) -> tuple[np.ufunc, np.ufunc]:
    """The maximum and the minimum, which treat NaN as the op says."""
    mode = keyword(op, "nan_mode", ("PROPAGATE", "IGNORE"))
    return (np.maximum, np.minimum) if mode == "PROPAGATE" else (np.fmax, np.fmin)


def _extreme(which: int, role: Role) -> OpDefinition:
    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
        return pointwise(_extremes(op)[which])(interpreter, op, *arrays)

    return replace(elementwise(np.maximum, 2, role), evaluate=evaluate)


def _limits(op: Op) -> list[Any]:
    """Before TOSA 1.0, a clamp had one pair of limits for floats and another for integers."""
    kind = "val" if "min_val" in op.attributes else "fp" if op.result.type.is_float else "int"
    given = [op.attribute(f"{side}_{kind}") for side in ("min", "max")]
    limits = [
        each.data.flat[0].item() if isinstance(each, Constant) and each.data.size else each
        for each in given
    ]
    if not all(isinstance(each, int | float) for each in limits) or not limits[0] <= limits[1]:
        raise Invalid(f"`min_{kind}` and `max_{kind}` must be numbers, in that order")
    return limits


def _verify_clamp(op: Op) -> None:
    require_shape(op, shape_of(op))
    require_same_element(op.operands[0], op.result)
    _limits(op)


def _clamp(interpreter: Interpreter, op: Op, array: Array) -> Array:
    (maximum, minimum), (low, high) = _extremes(op), np.array(_limits(op))
    return pointwise(lambda x: minimum(maximum(x, low), high))(interpreter, op, array)


def _cast(interpreter: Interpreter, op: Op, array: Array) -> Array:
    """A float goes to the nearest integer, where `migraphx.convert` truncates."""
    source, target = op.operands[0].type, op.result.type
    if source.is_float and not target.is_float and target.element != "i1":
        return graph.to_integers(array, np.rint, target.dtype)
    return numerics.unsigned(array) if graph.reads_unsigned(op) else array


def _verify_custom(op: Op) -> None:
    """rocMLIR's TOSA has two casts of its own, to keep the meaning of `migraphx.convert`."""
    name = op.attribute("operator_name")
    if op.attributes.get("domain_name") != "rocmlir" or name not in _ROCMLIR_CASTS:
        raise Unsupported(f"of custom operators, only rocMLIR's {' and '.join(_ROCMLIR_CASTS)} run")
    if (len(op.operands), len(op.results)) != (1, 1):
        raise Invalid("a cast has one operand and one result")
    require_shape(op, shape_of(op))
    graph.require_number(op.result)


def _custom(interpreter: Interpreter, op: Op, array: Array) -> Array:
    target = op.result.type
    if not op.operands[0].type.is_float or target.is_float:
        return _cast(interpreter, op, array)
    is_unsigned = op.attributes["operator_name"] == "unsigned_cast"
    dtype = np.dtype(f"uint{target.bits}") if is_unsigned else target.dtype
    return graph.to_integers(array, np.trunc, dtype)


def _position(find: Callable[..., Any], ignored: float) -> OpDefinition:
    """The index of the first greatest or least element along an axis, which goes away."""

    def verify(op: Op) -> None:
        require_integer(op.result)
        require_shape(op, [n for axis, n in enumerate(shape_of(op)) if axis not in graph.axes(op)])

    def evaluate(interpreter: Interpreter, op: Op, array: Array) -> Any:
        if not array.shape[graph.axis(op)]:
            raise Invalid("its axis is empty")
        array = numerics.contiguous(interpreter.widened(array))
        if np.fmax in _extremes(op) and array.dtype.kind == "f":
            array = np.where(np.isnan(array), ignored, array)
        return find(array, graph.axis(op))

    return OpDefinition(evaluate, verify, 1)


OPS = {
    "cast": OpDefinition(
        _cast,
        lambda op: require_shape(op, shape_of(op)),
        1,
        Role.CAST,
        refined_role=graph.cast_role,
    ),
    "custom": OpDefinition(
        _custom,
        _verify_custom,
        ANY_NUMBER,
        Role.CAST,
        results=ANY_NUMBER,
        refined_role=graph.cast_role,
    ),
    "add": elementwise(np.add, 2, Role.ADD),
    "sub": elementwise(np.subtract, 2, Role.SUBTRACT),
    "maximum": _extreme(0, Role.MAXIMUM),
    "minimum": _extreme(1, Role.OTHER),
    "clamp": OpDefinition(_clamp, _verify_clamp, 1),
    "abs": elementwise(np.abs, 1),
    "reciprocal": elementwise(np.reciprocal, 1, Role.RECIPROCAL, require_float),
    "exp": elementwise(np.exp, 1, Role.EXP, require_float),
    "log": elementwise(np.log, 1, Role.LOG, require_float),
    "tanh": elementwise(np.tanh, 1, Role.TANH, require_float),
    "pow": elementwise(np.power, 2, require=require_float),
    "rsqrt": elementwise(graph.rsqrt, 1, require=require_float),
    "sigmoid": elementwise(graph.sigmoid, 1, require=require_float),
    "erf": elementwise(numerics.erf, 1, require=require_float),
    "sin": elementwise(np.sin, 1, require=require_float),
    "cos": elementwise(np.cos, 1, require=require_float),
    "ceil": elementwise(np.ceil, 1, require=require_float),
    "floor": elementwise(np.floor, 1, require=require_float),
    "equal": _comparison(np.equal, Role.OTHER),
    "greater": _comparison(np.greater, Role.GREATER),
    "greater_equal": _comparison(np.greater_equal, Role.GREATER_OR_EQUAL),
    "select": OpDefinition(pointwise(np.where), _verify_select, 3, Role.SELECT),
    "logical_not": elementwise(np.logical_not, 1, Role.NOT, _require_boolean),
    "logical_and": elementwise(np.logical_and, 2, Role.AND, _require_boolean),
    "logical_or": elementwise(np.logical_or, 2, Role.OR, _require_boolean),
    "logical_xor": elementwise(np.logical_xor, 2, Role.XOR, _require_boolean),
    "reduce_max": reduction(lambda op, x: folded(_extremes(op)[0])(op, x), Role.REDUCE_MAX),
    "reduce_min": reduction(lambda op, x: folded(_extremes(op)[1])(op, x)),
    "reduce_sum": reduction(folded(np.add), Role.REDUCE_SUM),
    "reduce_all": reduction(folded(np.logical_and), require=_require_boolean),
    "reduce_any": reduction(folded(np.logical_or), require=_require_boolean),
    **dict.fromkeys(("reduce_product", "reduce_prod"), reduction(folded(np.multiply))),
    "argmax": _position(np.argmax, -np.inf),
    "argmin": _position(np.argmin, np.inf),
}
