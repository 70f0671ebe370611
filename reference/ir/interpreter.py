"""An interpreter with nothing but the idea: look each op up, call NumPy, round to its type.

IR is a list of ops. Each reads values that earlier ops made, and makes one more, whose type the
text states. This line multiplies two tensors of f16, element by element:

    %scores = migraphx.mul %products, %scales : <4x16xf16, ...>, <4x16xf16, ...> -> <4x16xf16, ...>

`migraphx` is the dialect, or family of ops, of AMD's compiler rocMLIR. To run such a list is to
walk down it with a dictionary from each value to its array.

This one knows just the ops of `examples/prefix_cache.mlir`, and checks nothing:

    program = attnladder.load("prefix_cache")
    (out,) = interpret(program.function, program.random_inputs())

`ops/full_interpreter.py` is the same loop for every dialect, with regions, checks and float64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.ssa import Function, Op


def broadcast(op: Op, x: Array) -> Array:
    """Repeat `x` to the result's shape, with its first axis at the position `axis`."""
    shape = op.integers("out_lens")
    axes_after = len(shape) - op.integer("axis") - x.ndim
    return np.broadcast_to(x.reshape(x.shape + (1,) * axes_after), shape)


# What each op means, as a function of the op, for its attributes, and of its operands' arrays.
MEANINGS: dict[str, Callable[..., Any]] = {
    "migraphx.literal": lambda op: op.attributes["value"].data,
    "migraphx.reshape": lambda op, x: x.reshape(op.integers("dims")),
    "migraphx.transpose": lambda op, x: x.transpose(op.integers("permutation")),
    "migraphx.broadcast": broadcast,
    "migraphx.multibroadcast": lambda op, x: np.broadcast_to(x, op.integers("out_lens")),
    "migraphx.convert": lambda op, x: x,  # the rounding that follows every op does the work
    "migraphx.add": lambda op, a, b: a + b,
    "migraphx.sub": lambda op, a, b: a - b,
    "migraphx.mul": lambda op, a, b: a * b,
    "migraphx.div": lambda op, a, b: a / b,
    "migraphx.exp": lambda op, x: np.exp(x),
    "migraphx.greater": lambda op, a, b: a > b,
    "migraphx.where": lambda op, condition, a, b: np.where(condition, a, b),
    "migraphx.reduce_max": lambda op, x: x.max(tuple(op.integers("axes")), keepdims=True),
    "migraphx.reduce_sum": lambda op, x: x.sum(tuple(op.integers("axes")), keepdims=True),
    # Matrix hardware sums in f32, whatever the type of its operands.
    "migraphx.dot": lambda op, a, b: a.astype(np.float32) @ b.astype(np.float32),
}


def interpret(function: Function, arguments: Sequence[Array]) -> list[Array]:
    arrays = dict(zip(function.body.arguments, arguments, strict=True))
    *ops, returning = function.body.ops
    for op in ops:
        operands = [arrays[value] for value in op.operands]
        result = MEANINGS[op.name](op, *operands)
        arrays[op.result] = result.astype(op.result.type.dtype)
    return [arrays[value] for value in returning.operands]
