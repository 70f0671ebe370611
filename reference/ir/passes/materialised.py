"""The bytes of the tensors that a function makes on the way from its arguments to its results.

This is a model of a compiler that fuses nothing further: each op makes a new tensor, unless it only
reshapes or slices, or can overwrite its outs. The function runs on shapes alone, so that any size
costs nothing.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.upstream import scf
from attnladder.reference.ir.inputs import random_inputs
from attnladder.reference.ir.ops.constraints import axis_terms
from attnladder.reference.ir.ops.definition import Role, Storage
from attnladder.reference.ir.ops.full_interpreter import Interpreter


def materialised(function: Function, dims: random_inputs.Dims) -> dict[str, int]:
    """The bytes of each value, by name. One inside a loop counts once, as in the first trip."""
    found: dict[Value, int] = {}

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Any:
        if not (op.results or op.regions or op.symbol):  # it checks or prints; there are no numbers
            return []
        if op.name == scf.FOR:
            start, end, step, *carried = arrays
            arrays = start, np.minimum(end, start + step), step, *carried
        if not _stores(op):
            return OPS[op.name].evaluate(interpreter, op, *arrays)
        shapes = _result_shapes(interpreter, op, arrays)
        for value, shape in zip(op.results, shapes, strict=True):
            found[value] = math.prod(shape) * value.type.dtype.itemsize
        return list(map(_placeholder, op.results, shapes))

    ops = {name: replace(definition, evaluate=evaluate) for name, definition in OPS.items()}
    sizes = random_inputs.chosen_sizes(function, dims, lengths=())
    arguments = [
        _placeholder(value, [sizes[size] or 0 for size in axis_terms(value)], sizes[value] or 1)
        for value in function.body.arguments
    ]
    Interpreter(ops).run(function, arguments)

    free = {*map(_before_reshapes, function.body.yielded), *_in_place(function.body)}
    by_name: Counter[str] = Counter()
    for value, size in found.items():
        if value not in free:
            by_name[value.name] += size
    return dict(by_name)


def _in_place(block: Block, carried: Sequence[Value] = ()) -> Iterator[Value]:
    """The results that take over the memory of an outs which no later op reads."""
    spare = {*carried, *(value for op in block.ops if _stores(op) for value in op.results)}
    last_reader = {value: op for op in block.ops for value in op.values_read()}
    for op in block.ops:
        if op.name == scf.FOR:
            yield from _in_place(op.regions[0], op.regions[0].arguments)
        elif OPS[op.name].storage is Storage.OUTS and _stores(op):
            for out, result in zip(op.operands[-len(op.results) :], op.results, strict=True):
                if out in spare and last_reader[out] is op:
                    yield result


def _placeholder(value: Value, shape: Sequence[int], number: int = 1) -> Array:
    """An array of any shape that holds one element."""
    return numerics.broadcast(np.asarray(number).astype(value.type.dtype), shape)


def _reshapes(op: Op) -> bool:
    return OPS[op.name].role is Role.RESHAPE or OPS[op.name].storage is Storage.OPERAND


def _stores(op: Op) -> bool:
    definition = OPS[op.name]
    if definition.role is Role.CONSTANT or _reshapes(op) or definition.any_type or op.symbol:
        return False
    makes_tensors = op.results and all(value.type.is_tensor for value in op.results)
    return bool(makes_tensors) and definition.storage in (Storage.NEW, Storage.OUTS)


def _result_shapes(
    interpreter: Interpreter, op: Op, arrays: Sequence[Array]
) -> list[tuple[int, ...]]:
    if OPS[op.name].storage is Storage.OUTS:
        return [array.shape for array in arrays[-len(op.results) :]]
    if all(None not in value.type.shape for value in op.results):
        return [value.type.static_shape for value in op.results]
    made = OPS[op.name].evaluate(interpreter, op, *arrays)
    return list(map(np.shape, made if isinstance(made, list) else [made]))


def _before_reshapes(value: Value) -> Value:
    while value.producer and _reshapes(value.producer):
        value = value.producer.operands[0]
    return value
