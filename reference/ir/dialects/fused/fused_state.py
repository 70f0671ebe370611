"""From a kernel's `Result` to the fused op's results. Every array is (B, H, M, columns).

A kernel returns `out`, which is `acc / row_sum`. IREE's `online_attention` returns `acc`, `row_max`
and `row_sum` apart, merged with those that earlier keys left.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.formats import F64, Array, DType, round_to
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.ir.dialects.fused.fused_large_logits import is_large, max_and_sum
from attnladder.reference.ir.dialects.fused.fused_spec import STATE, Kind
from attnladder.reference.problem import Problem, Result

Arrays = dict[Kind, Array]


@dataclass(frozen=True)
class OnlineSoftmax:
    """The state that earlier keys left, if any, and the units of its max.

    The state holds `max * log_base_factor + max_offset`, where `max` is the largest logit.
    """

    earlier: Arrays
    log_base_factor: float
    max_offset: float

    def results(self, problem: Problem, result: Result, dtypes: Mapping[Kind, DType]) -> Arrays:
        """The results that `dtypes` names. They are yet to be rounded to those dtypes."""
        made = {Kind.OUT: result.out, Kind.LSE: result.lse[..., None]}
        if dtypes.keys() & STATE:
            row_max, row_sum = (each[..., None] for each in max_and_sum(problem, result))
            own_max = self.in_units(row_max)
            if self.earlier:
                # The earlier max was rounded when it was stored. Near -1e9 that moves it by dozens,
                # so an equal max of ours would outweigh it or vanish, unless it is rounded alike.
                stored = round_to(own_max, dtypes[Kind.ROW_MAX])
                own_max = np.where(is_large(own_max), stored, own_max)
            made |= self.merged(result.out, own_max, row_sum)
        return {kind: made[kind] for kind in dtypes}

    def merged(self, out: Array, own_max: Array, own_sum: Array) -> Arrays:
        """The state after the earlier keys and the kernel's own. `own_max` is `in_units`."""
        row_max = np.maximum(own_max, self.earlier_max)
        weight = own_sum * self.rescaling(own_max, row_max)
        state = {Kind.ACC: weight * out, Kind.ROW_MAX: row_max, Kind.ROW_SUM: weight}
        if self.earlier:
            correction = self.rescaling(self.earlier_max, row_max)
            for kind in Kind.ACC, Kind.ROW_SUM:
                state[kind] = state[kind] + correction * self.earlier[kind].astype(F64)
        return state

    @property
    def earlier_max(self) -> Array:
        return self.earlier[Kind.ROW_MAX].astype(F64) if self.earlier else np.asarray(-np.inf)

    def rescaling(self, old_max: Array, new_max: Array) -> Array:
        """The factor that turns a sum relative to `old_max` into one relative to `new_max`."""
        return np.asarray(np.exp((old_max - finite_or_zero(new_max)) / self.log_base_factor))

    def in_units(self, logits: Array) -> Array:
        return np.asarray(logits.astype(F64) * self.log_base_factor + self.max_offset)
