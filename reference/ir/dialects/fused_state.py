"""From a kernel's `Result` to the fused op's results. Every array is (B, H, M, columns)."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.formats import F64, Array
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.ir.dialects.fused_spec import STATE, Kind
from attnladder.reference.problem import Result

Arrays = dict[Kind, Array]


@dataclass(frozen=True)
class OnlineSoftmax:
    """The state that earlier keys left, if any, and the units of its max."""

    earlier: Arrays
    log_base_factor: float
    max_offset: float

    def results(self, result: Result, kinds: Collection[Kind]) -> Arrays:
        """A kernel returns `acc / row_sum`, and its lse and max give the sum back."""
        made = {Kind.OUT: result.out, Kind.LSE: result.lse[..., None]}
        if any(kind in STATE for kind in kinds):
            row_max = self._in_units(result.row_max[..., None])
            if self.earlier:
                row_max = np.maximum(row_max, self.earlier[Kind.ROW_MAX].astype(F64))
            weight, rescale = self.weights(made[Kind.LSE], row_max)
            made |= {Kind.ACC: weight * result.out, Kind.ROW_MAX: row_max, Kind.ROW_SUM: weight}
            for kind in (Kind.ACC, Kind.ROW_SUM) if self.earlier else ():
                made[kind] = made[kind] + rescale * self.earlier[kind].astype(F64)
        return {kind: made[kind] for kind in kinds}

    def weights(self, lse: Array, row_max: Array) -> tuple[Array, Array]:
        """Relative to `row_max`: the sum over the kernel's keys, and the earlier state's factor."""
        earlier = self.earlier[Kind.ROW_MAX].astype(F64) if self.earlier else -np.inf
        shift, factor = finite_or_zero(row_max), self.log_base_factor
        return np.exp((self._in_units(lse) - shift) / factor), np.exp((earlier - shift) / factor)

    def _in_units(self, logits: Array) -> Array:
        return np.asarray(logits.astype(F64) * self.log_base_factor + self.max_offset)
