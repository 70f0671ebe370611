"""The ops that lifting creates. `attnladder.attention` is where IR meets the ladder.

Its attribute `inputs` says what each operand is, in the order in which the module applied them.
At run time they become one `Problem`, and a rung does the rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial, reduce
from typing import Any

import numpy as np

from attnladder.reference.formats import F64, Array, DType
from attnladder.reference.ir import heads, numerics
from attnladder.reference.ir.definition import ANY_NUMBER, OpDefinition, Role
from attnladder.reference.ir.dialects.iree import LoopGroups
from attnladder.reference.ir.interpreter import Interpreter
from attnladder.reference.ir.ssa import Op
from attnladder.reference.problem import Problem

ATTENTION, BROADCAST, OFFSET = "attnladder.attention", "attnladder.broadcast", "attnladder.offset"

Axes = Mapping[int, tuple[int, ...]]
"""For each loop, the operand's axes that it runs over. A loop that is missing is a broadcast."""


class Kind(Enum):
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    DESTINATION = auto()  # IREE's `outs`, which must have the result's sizes
    MULTIPLY = auto()  # the scores, by one number
    DIVIDE = auto()
    TANH = auto()  # of the scores; the one kind without an operand
    ADD = auto()  # a bias
    SUBTRACT = auto()
    KEEP = auto()  # a dense mask: the keys where it is not zero
    HIDE = auto()
    KEEP_IF_ODD = auto()  # IREE's integer mask, where only the lowest bit counts
    LOWEST = auto()  # the three integers of a `Band`
    HIGHEST = auto()
    KV_LEN = auto()


BAND_KINDS = (Kind.LOWEST, Kind.HIGHEST, Kind.KV_LEN)
_KEEPS = {
    Kind.KEEP: lambda mask: mask.astype(bool, copy=False),
    Kind.HIDE: lambda mask: mask == 0,
    Kind.KEEP_IF_ODD: lambda mask: mask & 1 == 1,
}


@dataclass(frozen=True)
class Input:
    kind: Kind
    axes: Axes


class Call:
    """One run of the fused op: its `Problem`, and the way back to the op's own shape."""

    def __init__(self, op: Op, arrays: Sequence[Array], out_dtype: DType) -> None:
        self._op = op
        self._loops: LoopGroups = op.attributes["loops"]
        remaining = iter(arrays)
        inputs = [
            (each, np.zeros(()) if each.kind is Kind.TANH else next(remaining))
            for each in op.attributes["inputs"]
        ]
        self._sizes: dict[int, int] = {}
        for each, array in inputs:
            for loop, axes in each.axes.items():
                size = math.prod(array.shape[axis] for axis in axes)
                if self._sizes.setdefault(loop, size) != size:
                    raise ValueError(
                        f"its operands disagree on the length of loop d{loop}: "
                        f"{self._sizes[loop]} and {size}"
                    )

        (_, q), (_, k), (_, v), *steps = [
            (each.kind, self._matrices(each, x)) for each, x in inputs
        ]
        lengths = [x for kind, x in steps if kind in BAND_KINDS]
        dense = [x for kind, x in steps if kind in (Kind.ADD, Kind.SUBTRACT, *_KEEPS)]
        batch = heads.choose_batch(q, k, v, dense, lengths)
        q, k, v = heads.fold(q, batch), heads.fold_grouped(k, batch), heads.fold_grouped(v, batch)
        options = _score_options(steps, batch)
        options |= _mask_options(steps, batch, q.shape[2], k.shape[2])
        self.problem = Problem(q, k, v, out_dtype=out_dtype, **options)

    def _matrices(self, input: Input, array: Array) -> Array:
        """A view of an operand as (*leading axes, rows, columns)."""
        loops = self._loops
        if input.kind is Kind.DESTINATION:
            return array
        if input.kind in (Kind.MULTIPLY, Kind.DIVIDE, Kind.TANH):
            return np.asarray(array.flat[0] if array.size else 1)
        rows, columns = {
            Kind.QUERY: (loops.queries, loops.dim),
            Kind.KEY: (loops.keys, loops.dim),
            Kind.VALUE: (loops.keys, loops.v_dim),
            **{kind: ([], []) for kind in BAND_KINDS},
        }.get(input.kind, (loops.queries, loops.keys))

        order: list[int] = []
        stored_shape: list[int] = []
        full_shape: list[int] = []
        for loop in loops.batch + rows + columns:
            order += input.axes.get(loop, ())
            sizes = [array.shape[axis] for axis in input.axes.get(loop, ())]
            stored_shape += sizes or [1]
            full_shape += sizes or [self._sizes[loop]]
        order += [axis for axis in range(array.ndim) if axis not in order]  # each of length 1
        view = np.broadcast_to(array.transpose(order).reshape(stored_shape), full_shape)
        leading = sum(len(input.axes.get(loop, ())) or 1 for loop in loops.batch)
        matrix = [math.prod(self._sizes[loop] for loop in group) for group in (rows, columns)]
        return numerics.reshape(view, full_shape[:leading] + matrix)

    def shaped_as_heads(self, result: Array) -> Array:
        """From the shape of the op's result to (B, H, M, Dv)."""
        loops, problem = self._op.attributes["result_loops"], self.problem
        result = result.reshape([self._sizes[loop] for loop in loops])
        wanted = self._loops.batch + self._loops.queries + self._loops.v_dim
        result = result.transpose([loops.index(loop) for loop in wanted])
        return result.reshape(problem.batch, problem.heads, problem.queries, problem.v_dim)

    def shaped_as_result(self, out: Array) -> Array:
        """From (B, H, M, Dv) to the shape of the op's result."""
        loops = self._loops.batch + self._loops.queries + self._loops.v_dim
        out = out.reshape([self._sizes[loop] for loop in loops])
        out = out.transpose([loops.index(loop) for loop in self._op.attributes["result_loops"]])
        declared = self._op.result.type
        return out if out.ndim == len(declared.shape) else out.reshape(declared.static_shape)


def _score_options(steps: list[tuple[Kind, Array]], batch: int) -> dict[str, Any]:
    """Fold scalings, tanh and biases into `softcap * tanh(scale * s / softcap) + bias`."""
    scale, softcap = 1.0, 0.0
    bias: Array | None = None
    for kind, array in steps:
        if kind is Kind.TANH:
            softcap = 1.0
        elif kind in (Kind.MULTIPLY, Kind.DIVIDE):
            factor = float(array if kind is Kind.MULTIPLY else 1 / array.astype(F64))
            scale, softcap = scale * factor, softcap * factor
            if bias is not None:
                bias = numerics.elementwise(partial(np.multiply, factor, dtype=F64), bias)
        elif kind in (Kind.ADD, Kind.SUBTRACT):
            term = heads.fold_broadcast(array, batch)
            if kind is Kind.SUBTRACT:
                term = numerics.elementwise(np.negative, term)
            if bias is not None:
                term = numerics.elementwise(partial(np.add, dtype=F64), bias, term)
            bias = term
    return {"scale": scale, "softcap": softcap, "bias": bias}


def _mask_options(
    steps: list[tuple[Kind, Array]], batch: int, queries: int, keys: int
) -> dict[str, Any]:
    def tightest(wanted: Kind, of_two: np.ufunc) -> Array | None:
        found = [heads.fold(x, batch)[:, 0, 0, 0] for kind, x in steps if kind is wanted]
        return reduce(of_two, found) if found else None

    options: dict[str, Any] = {}
    masks = [
        numerics.elementwise(_KEEPS[kind], heads.fold_broadcast(array, batch))
        for kind, array in steps
        if kind in _KEEPS
    ]
    if (kv_len := tightest(Kind.KV_LEN, np.minimum)) is not None:
        options["kv_len"] = kv_len.clip(0, keys)
    lowest, highest = tightest(Kind.LOWEST, np.maximum), tightest(Kind.HIGHEST, np.minimum)
    if highest is not None:
        options |= {"causal": True, "past_len": highest}
    if lowest is not None and highest is None:
        options |= {"window": (0, None), "past_len": lowest}
    elif lowest is not None and highest is not None:
        widths = set((highest - lowest).tolist())
        if len(widths) == 1 and min(widths) >= 0:
            options["window"] = (min(widths), None)
        else:  # a window has one width for all batches
            first_key = lowest[:, None, None, None] + np.arange(queries)[:, None]
            masks.append(numerics.elementwise(np.greater_equal, np.arange(keys), first_key))
    if masks:
        options["mask"] = reduce(partial(numerics.elementwise, np.logical_and), masks)
    return options


def _attention(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    call = Call(op, arrays, op.result.type.dtype)
    return call.shaped_as_result(interpreter.attend(call.problem).out)


def _offset(interpreter: Interpreter, op: Op, *sources: Array) -> Array:
    """A constant, plus chosen elements of each operand, each with its sign."""
    total: Array = op.attributes["constant"]
    for source, (sign, positions) in zip(sources, op.attributes["terms"], strict=True):
        total = total + sign * source.flat[positions].astype(np.int64)
    return total


def _broadcast(interpreter: Interpreter, op: Op, array: Array) -> Array:
    return np.broadcast_to(array, op.result.type.static_shape)


def _made_by_a_pass(op: Op) -> None:
    """These ops never come from text, so there is nothing to distrust."""


OPS = {
    ATTENTION: OpDefinition(_attention, _made_by_a_pass, ANY_NUMBER, Role.ATTENTION),
    OFFSET: OpDefinition(_offset, _made_by_a_pass, ANY_NUMBER),
    BROADCAST: OpDefinition(_broadcast, _made_by_a_pass, 1, Role.VIEW),
}
