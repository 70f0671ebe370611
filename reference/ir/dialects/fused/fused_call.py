"""One run of the fused op: from its operands to a `Problem`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.core.formats import F16, F32, F64, FORMATS, Array, DType
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.fused import fused_fills, fused_spec, heads, layouts
from attnladder.reference.ir.dialects.fused.fused_scores import Step, mask_options, score_options
from attnladder.reference.ir.dialects.fused.fused_spec import Clause, Kind
from attnladder.reference.ir.dialects.fused.fused_state import OnlineSoftmax
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.problem import Problem

MAX_TERM = 1 << 55  # the largest i64 may stand for "no limit", and must not wrap in our own sum


class Call:
    def __init__(self, op: Op, arrays: Sequence[Array], out_dtype: DType | None = None) -> None:
        self.spec = spec = fused_spec.read(op)
        self.dtypes = {each.kind: each.value.type.dtype for each in spec.results if each.value}
        remaining = iter(arrays)
        given = [(each, next(remaining) if each.value else np.zeros(())) for each in spec.inputs]
        self._sizes = {loop: size for loop, size in spec.loops.items() if size is not None}
        for clause, array in given:
            layouts.measure(clause.layout, array.shape, self._sizes)

        (_, q), (_, k), (_, v), *inputs = self._inputs(given)
        dense = [x for kind, x in inputs if fused_spec.MATRIX_LOOPS[kind][2] == fused_spec.KEYS]
        batch = heads.choose_batch(
            q, k, v, dense, [x for kind, x in inputs if kind in fused_spec.EDGES]
        )
        sinks = next((array for kind, array in inputs if kind is Kind.SINK), None)
        if sinks is not None and batch:
            sinks = sinks.reshape(batch, -1)
            if not np.array_equal(sinks[1:], sinks[:-1], equal_nan=True):
                batch = 1  # a kernel's batches share their sinks, so these all become heads
            sinks = sinks.reshape(batch, -1)[0]
        q, k, v = heads.fold(q, batch), heads.fold_grouped(k, batch), heads.fold_grouped(v, batch)
        steps: list[Step] = []
        state = {}
        for kind, array in inputs:
            if kind in fused_spec.STATE:
                state[kind] = heads.fold(array, batch)
            elif kind not in (Kind.OUT, Kind.SINK):
                step = Step(kind, heads.fold_broadcast(array, batch) if array.ndim > 2 else array)
                steps.append(
                    steps.pop()._replace(finite=step) if kind in fused_spec.FINITE else step
                )
        units = (
            op.attributes.get(fused_spec.LOG_BASE, 1.0),
            op.attributes.get(fused_spec.MAX_OFFSET, 0.0),
        )
        self.online = OnlineSoftmax(state, *units)

        # A state is a sum that goes on, so it is never rounded before the op's own results are.
        declared = op.result.type.dtype
        common: dict[str, Any] = {
            "out_dtype": out_dtype or (declared if not state or declared == F64 else F32),
            "config": fused_spec.config(op),
            "sinks": sinks if batch else None,
        }
        options = score_options(steps) | mask_options(steps, q.shape[2], k.shape[2])
        self.problem = Problem(q, k, v, **options, **common)
        self.fills_count = any(step.finite for step in steps) and not fused_fills.are_negligible(
            steps, self.problem
        )
        if self.fills_count:
            only_out = list(self.dtypes) == [Kind.OUT] and sinks is None and k.size > 0
            arguments = fused_fills.spelled_out(q, k, v, steps, may_shift=only_out and q.size > 0)
            self.problem = Problem(**arguments, **common)

    def _inputs(self, given: list[tuple[Clause, Array]]) -> list[tuple[Kind, Array]]:
        """Each input as (*leading, rows, columns), with an edge's terms added up."""
        inputs: list[tuple[Kind, Array]] = []
        for clause, array in given:
            kind = clause.kind
            if kind in fused_spec.EDGES:
                offsets = self._arranged(Clause(Kind.PLUS), np.asarray(clause.offset))
                inputs.append((kind, offsets.reshape(-1, 1, 1)))
            elif kind in fused_spec.TERMS:
                edge, offsets = inputs.pop()
                term = self._arranged(clause, array).reshape(-1, 1, 1).astype(np.int64)
                term = term.clip(-MAX_TERM, MAX_TERM)
                inputs.append((edge, offsets + (term if kind is Kind.PLUS else -term)))
            elif kind is Kind.TANH or (kind in fused_spec.SCALINGS and not any(clause.layout)):
                inputs.append((kind, numerics.reshape(array, ())))
            else:
                array = array if kind in fused_spec.MASKS else _as_floats(array)
                inputs.append((kind, self._arranged(clause, array)))
        return inputs

    def _arranged(self, clause: Clause, array: Array) -> Array:
        groups = fused_spec.groups(self.spec.loops, clause.kind)
        try:
            return layouts.arranged(array, clause.layout, groups, self._sizes)
        except AttnladderError as error:
            name = clause.value.name if clause.value else clause.kind
            raise Invalid(f"in {name}, {error}") from None

    def as_heads(self, result: Clause, array: Array) -> Array:
        """From the shape of one of the op's results to (B, H, M, columns)."""
        return heads.fold(self._arranged(result, array), self.problem.batch)

    def as_declared(self, result: Clause, array: Array) -> Array:
        """The other way."""
        loops = [
            loop for group in fused_spec.groups(self.spec.loops, result.kind) for loop in group
        ]
        return layouts.laid_out(array, result.layout, loops, self._sizes)


def _as_floats(array: Array) -> Array:
    """Kernels read `FORMATS`. f16 holds each 8-bit integer exactly, and f32 each odd float."""
    if array.dtype in FORMATS:
        return array
    is_integer = array.dtype.kind in "iu"
    return numerics.cast(array, (F16 if array.itemsize == 1 else F64) if is_integer else F32)
