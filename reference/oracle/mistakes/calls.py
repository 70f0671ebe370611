"""Mistakes around the arithmetic: memory, state, and the conventions on which libraries differ."""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.case import CONVENTIONS
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import mistake
from attnladder.reference.oracle.strides import INT32_RANGE


@mistake("the kernel raises an exception", evidence="behaviour")
class Raises(Flash):
    def attend(self) -> tuple[Array, Array]:
        if self.problem.keys % 2:
            raise ValueError("the count of keys must be even")
        return super().attend()


@mistake("the result has the wrong shape or type", evidence="behaviour")
class MalformedResult(Flash):
    def store(self, out: Array) -> Array:
        return super().store(out).swapaxes(1, 2)


@mistake("the kernel modifies its input in place", evidence="behaviour")
class ModifiesInput(Flash):
    def store(self, out: Array) -> Array:
        self.problem.q[...] = self.load("q") * self.scale()
        return super().store(out)


@mistake("the result depends on the previous call: some state is left over", evidence="behaviour")
class StaleState(Flash):
    kept: Array = np.zeros(0)

    def normalise(self, acc: Array, row_sum: Array) -> Array:
        self.kept = acc + self.kept if self.kept.shape == acc.shape else acc
        return super().normalise(self.kept, row_sum)


@mistake("strides are mishandled: the same values pass when contiguous", evidence="behaviour")
class StridesIgnored(Flash):
    def stored(self, name: str) -> Array:
        stored = super().stored(name)
        return stored.ravel("K").reshape(stored.shape)


@mistake("offsets overflow 32 bits: what lies 2**31 elements in is misread", evidence="behaviour")
class OffsetOverflow(Flash):
    def load(self, name: str) -> Array:
        stored, values = getattr(self.problem, name), super().load(name)
        values[np.arange(len(stored)) * (stored.strides[0] // stored.itemsize) >= INT32_RANGE] = 0
        return values


@mistake("the kernel reads beyond the ends of its arrays", evidence="behaviour")
class ReadsOutOfBounds(Flash):
    def store(self, out: Array) -> Array:
        whole: Any = self.problem.v.base  # stands for the memory around V
        beyond = 0 if whole is None or whole.nbytes > 1 << 30 else float(whole.flat[-1])
        return super().store(out + 0 * beyond if self.problem.v.flags.c_contiguous else out)


@mistake(CONVENTIONS["nan_in_unused_v"], "kv_len", evidence="behaviour")
class NanInUnusedV(Flash):
    def values(self, visible: Array) -> Array:
        return self.cache("v")


@mistake(CONVENTIONS["empty_row_averages_v"], "mask", evidence="behaviour")
class EmptyRowAveragesV(Flash):
    def normalise(self, acc: Array, row_sum: Array) -> Array:
        mean = self.cache("v").mean(2, keepdims=True)
        paged = self.problem.page_table is not None
        return np.where(row_sum == 0, 0 if paged else mean, acc / row_sum)


@mistake(CONVENTIONS["empty_row_lse"], "mask", "lse", evidence="behaviour")
class EmptyRowLse(Flash):
    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return np.where(row_sum == 0, np.inf, super().lse(row_max, row_sum))
