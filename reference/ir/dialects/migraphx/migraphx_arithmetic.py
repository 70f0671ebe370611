"""Elementwise ops, reductions, the matrix product and the softmax."""

import math

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.dialects.shared.graph import elementwise, folded, reduction
from attnladder.reference.ir.ops.definition import (
    OpDefinition,
    Role,
    require_float,
    require_integer,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter, pointwise
from attnladder.reference.ir.text import writers


def _convert(interpreter: Interpreter, op: Op, array: Array) -> Array:
    """The attribute `target_type` may be missing or wrong. The result's type decides."""
    source, target = op.operands[0].type, op.result.type
    if source.is_float and not target.is_float:
        return graph.to_integers(array, np.trunc, target.dtype)
    return numerics.unsigned(array) if graph.reads_unsigned(op) else array


def _clip(x: Array, low: Array, high: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(x, low), high))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else graph.quotient(a, b)


def _verify_where(op: Op) -> None:
    graph.require_broadcast(op, op.operands)
    require_integer(op.operands[0])
    require_same_element(*op.operands[1:], op.result)


def _verify_dot(op: Op) -> None:
    require_same_element(*op.operands)
    graph.verify_product(op)


def _mean(op: Op, array: Array) -> Array:
    total = folded(np.add)(op, array)
    return _divide(total, np.asarray(math.prod(array.shape[axis] for axis in graph.axes(op))))


def _verify_softmax(op: Op) -> None:
    require_shape(op, graph.shape_of(op))
    require_float(op.result)
    require_same_element(op.operands[0], op.result)
    graph.axis(op)


def _softmax(interpreter: Interpreter, op: Op, scores: Array) -> Array:
    def rounded(array: Array) -> Array:
        return interpreter.widened(interpreter.rounded(array, op.result.type))

    return numerics.softmax(interpreter.widened(scores), graph.axis(op), rounded)


OPS = {
    "convert": OpDefinition(
        _convert,
        lambda op: require_shape(op, graph.shape_of(op)),
        1,
        Role.CAST,
        write=writers.cast,
        refined_role=graph.cast_role,
    ),
    "add": elementwise(np.add, 2, Role.ADD),
    "sub": elementwise(np.subtract, 2, Role.SUBTRACT),
    "mul": elementwise(np.multiply, 2, Role.MULTIPLY),
    "div": elementwise(_divide, 2, Role.DIVIDE),
    "max": elementwise(np.maximum, 2, Role.MAXIMUM),
    "pow": elementwise(np.power, 2, require=require_float),
    "abs": elementwise(np.abs, 1),
    "neg": elementwise(np.negative, 1),
    "ceil": elementwise(np.ceil, 1),
    "floor": elementwise(np.floor, 1),
    "relu": elementwise(lambda x: np.maximum(x, 0), 1),
    "clip": elementwise(_clip, 3),
    "recip": elementwise(np.reciprocal, 1, Role.RECIPROCAL, require_float),
    "sqrt": elementwise(np.sqrt, 1, require=require_float),
    "rsqrt": elementwise(graph.rsqrt, 1, require=require_float),
    "exp": elementwise(np.exp, 1, Role.EXP, require_float),
    "log": elementwise(np.log, 1, Role.LOG, require_float),
    "tanh": elementwise(np.tanh, 1, Role.TANH, require_float),
    "sigmoid": elementwise(graph.sigmoid, 1, require=require_float),
    "erf": elementwise(numerics.erf, 1, require=require_float),
    # The dialect has no i1. A comparison gives 0 or 1 in its operands' type.
    "equal": elementwise(np.equal, 2),
    "greater": elementwise(np.greater, 2, Role.GREATER),
    "greater_or_equal": elementwise(np.greater_equal, 2, Role.GREATER_OR_EQUAL),
    "where": OpDefinition(pointwise(np.where), _verify_where, 3, Role.SELECT),
    "dot": OpDefinition(
        graph.product, _verify_dot, 2, Role.MATMUL, operand_axes=graph.product_axes
    ),
    "reduce_max": reduction(folded(np.maximum), Role.REDUCE_MAX),
    "reduce_sum": reduction(folded(np.add), Role.REDUCE_SUM),
    "reduce_mean": reduction(_mean),
    "softmax": OpDefinition(
        _softmax, _verify_softmax, 1, Role.SOFTMAX, operand_axes=graph.reduced_axes
    ),
}
