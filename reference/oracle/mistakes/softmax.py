"""Mistakes in the online softmax: the running max, the rescaling, the division and lse."""

import math

import numpy as np

from attnladder.reference.core.formats import Array, float_dtype, round_to
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import TILES, mistake


@mistake("the accumulator is not rescaled when the max rises (tiles of {tile} keys)", tile=TILES)
class AccumulatorNotRescaled(Flash):
    def corrections(self, correction: Array) -> tuple[Array | float, Array | float]:
        return correction, 1.0


@mistake("the running sum is not rescaled when the max rises (tiles of {tile} keys)", tile=TILES)
class SumNotRescaled(Flash):
    def corrections(self, correction: Array) -> tuple[Array | float, Array | float]:
        return 1.0, correction


@mistake("nothing is rescaled when the max rises (tiles of {tile} keys)", tile=TILES)
class NothingRescaled(Flash):
    def corrections(self, correction: Array) -> tuple[Array | float, Array | float]:
        return 1.0, 1.0


@mistake("the max is not subtracted before exp, which overflows or underflows")
class NoMax(Flash):
    def first_max(self) -> float:
        return 0.0

    def raise_max(self, row_max: Array, logits: Array) -> Array:
        return row_max


@mistake("the running max starts at 0, not -inf, so negative logits underflow")
class MaxStartsAtZero(Flash):
    def first_max(self) -> float:
        return 0.0


@mistake("the running max starts at a finite value such as -5e4, so lower logits underflow")
class MaxStartsFinite(Flash):
    def first_max(self) -> float:
        return -5e4


@mistake("the max is that of the first tile of {tile} keys, and never rises", tile=TILES)
class MaxOfFirstTile(Flash):
    def raise_max(self, row_max: Array, logits: Array) -> Array:
        return np.where(row_max == -np.inf, super().raise_max(row_max, logits), row_max)


@mistake("the rows of a tile share one max, so the lower rows underflow")
class MaxSharedByRows(Flash):
    def raise_max(self, row_max: Array, logits: Array) -> Array:
        return np.broadcast_to(
            super().raise_max(row_max, logits).max(2, keepdims=True), row_max.shape
        )


@mistake("the max is taken before the mask, so a hidden key can make a row underflow", "causal")
class MaxBeforeMask(Flash):
    def logits(self, visible: Array) -> Array:
        unmasked = super().logits(np.asarray(True))
        self.highest = np.fmax.reduce(unmasked, 3, keepdims=True)
        return np.where(visible, unmasked, -np.inf)

    def raise_max(self, row_max: Array, logits: Array) -> Array:
        return np.asarray(self.highest)


@mistake(
    "hidden keys are {how} a finite value such as {value:g}, not -inf, so they can gain weight",
    "causal",
    how=("set to", "offset by"),
    value=(-5e4, -1e4, -1e3, -100.0, -1e5),
)
class FiniteMaskValue(Flash):
    how: str
    value: float

    def logits(self, visible: Array) -> Array:
        unmasked = super().logits(np.asarray(True))
        return np.where(
            visible, unmasked, (unmasked if self.how == "offset by" else 0) + self.value
        )

    def values(self, visible: Array) -> Array:
        return np.nan_to_num(self.cache("v"))


@mistake("hidden keys get a logit of 0, not -inf: the mask multiplies the scores", "causal")
class MaskMultipliesScores(Flash):
    def logits(self, visible: Array) -> Array:
        return np.where(visible, super().logits(visible), 0)

    def values(self, visible: Array) -> Array:
        return self.cache("v")


@mistake("the mask is applied after the softmax, so hidden keys stay in the denominator", "causal")
class MaskAfterSoftmax(Flash):
    def attend(self) -> tuple[Array, Array]:
        out, lse = super().attend()
        unmasked = super().logits(np.asarray(True))
        with_hidden = np.logaddexp(
            lse, np.logaddexp.reduce(np.where(self.visible(), -np.inf, unmasked), 3)
        )
        return out * np.exp(lse - finite_or_zero(with_hidden))[..., None], with_hidden


@mistake(
    "a row whose first tile of {tile} keys is fully masked gives NaN: -inf - -inf",
    "mask",
    tile=TILES,
)
class MaskedFirstTileIsNan(Flash):
    def shift(self, row_max: Array) -> Array:
        return row_max

    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return np.where(self.visible().any(3, keepdims=True), super().normalise(acc, row_sum), 0)


@mistake("a fully masked row gives NaN (0/0), not 0", "mask")
class EmptyRowIsNan(Flash):
    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return np.asarray(acc / row_sum)


@mistake("a fully masked row attends to its hidden keys; it must give 0", "mask")
class EmptyRowSeesHiddenKeys(Flash):
    def visible(self) -> Array:
        visible = super().visible()
        return np.asarray(visible | ~visible.any(3, keepdims=True))


@mistake(
    "a fully masked row is not 0: look for a finite stand-in for -inf, or an unwritten row",
    "mask",
    evidence="behaviour",
)
class EmptyRowNotZero(Flash):
    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return np.where(row_sum == 0, self.cache("v")[:, :, :1], acc / row_sum)


@mistake("the zeros that pad the last tile of {tile} keys count in the denominator", tile=TILES)
class PaddingInDenominator(Flash):
    def attend(self) -> tuple[Array, Array]:
        out, lse = super().attend()
        padded = np.logaddexp(lse, np.log(-self.problem.keys % self.tile))
        return out * np.exp(lse - finite_or_zero(padded))[..., None], padded


@mistake("{epsilon:g} is added to the denominator", epsilon=(1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5))
class EpsilonInDenominator(Flash):
    epsilon: float

    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return np.asarray(acc / (row_sum + self.epsilon))


@mistake("the output is not divided by the row's sum")
class NotNormalised(Flash):
    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return acc


@mistake("the output is {factor:.3g} times what it should be", factor=(1 / 128,))
class OutputScaled(Flash):
    factor: float  # a diagnosis measures it

    def normalise(self, acc: Array, row_sum: Array) -> Array:
        return super().normalise(acc, row_sum) * self.factor


@mistake("only the last tile of {tile} keys counts: the sums start again at each", tile=TILES)
class OnlyLastTile(Flash):
    def raise_max(self, row_max: Array, logits: Array) -> Array:
        return np.asarray(logits.max(3, keepdims=True))

    def corrections(self, correction: Array) -> tuple[Array | float, Array | float]:
        return 0, 0


@mistake(
    "splits of {keys} keys are averaged, not weighted by their lse", keys=(256, 512, 128, 64, 1024)
)
class SplitsAveraged(Flash):
    keys: int

    def logits(self, visible: Array) -> Array:
        logits = super().logits(visible)
        for first in (
            range(0, self.problem.keys, self.keys) if self.problem.keys > self.keys else ()
        ):
            split = logits[..., first : first + self.keys]
            split -= finite_or_zero(np.logaddexp.reduce(split, 3, keepdims=True))
        return logits


@mistake("lse is base 2; it must be the natural log", "lse")
class LseBase2(Flash):
    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return super().lse(row_max, row_sum) / math.log(2)


@mistake("lse mixes bases: its {part} is in base 2", "lse", part=("max", "log of the sum"))
class LseMixesBases(Flash):
    part: str

    def lse(self, row_max: Array, row_sum: Array) -> Array:
        if self.part == "max":
            return super().lse(row_max / math.log(2), row_sum)
        return np.asarray(row_max + np.log2(row_sum))


@mistake("lse lacks the row's max: it is only log(sum)", "lse")
class LseWithoutMax(Flash):
    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return np.asarray(np.log(row_sum))


@mistake("lse is only the row's max: it lacks log(sum)", "lse")
class LseWithoutSum(Flash):
    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return row_max


@mistake("lse is rounded to {dtype} on its way out", "lse", dtype=("bf16", "f16"))
class LseNarrowed(Flash):
    dtype: str

    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return round_to(super().lse(row_max, row_sum), float_dtype(self.dtype))


@mistake("lse leaves out the sink", "lse", "sinks")
class LseWithoutSink(Flash):
    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return np.asarray(np.logaddexp.reduce(self.logits(self.visible()), 3))


@mistake("lse is written as (B, M, H) and reshaped, not transposed", "lse")
class LseScrambled(Flash):
    def lse(self, row_max: Array, row_sum: Array) -> Array:
        return super().lse(row_max, row_sum).swapaxes(1, 2).reshape(row_max.shape)
