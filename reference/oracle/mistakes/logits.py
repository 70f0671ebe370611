"""Mistakes between `q.k` and the logits: the scale, descales, the cap, the bias and sinks."""

import math

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import TILES, mistake

LN_2 = math.log(2)


@mistake("the scale argument is ignored: 1/sqrt(D) is always used", "scale")
class ScaleIgnored(Flash):
    def scale(self) -> float:
        return 1 / math.sqrt(self.problem.dim)


@mistake("the scores are not scaled: 1/sqrt(D) is missing")
class ScaleMissing(Flash):
    def scale(self) -> float:
        return 1.0


@mistake("the scale is applied twice: 1/D, not 1/sqrt(D)")
class ScaleSquared(Flash):
    def scale(self) -> float:
        return super().scale() ** 2


@mistake("the scale is 1/sqrt(D{step:+d}), not 1/sqrt(D)", step=(-1, 1))
class ScaleOffByOne(Flash):
    step: int

    def scale(self) -> float:
        return super().scale() * math.sqrt(self.problem.dim / (self.problem.dim + self.step or 1))


@mistake("the scale is {factor:.4g} times what it should be", factor=(1.004,))
class ScaleInexact(Flash):
    factor: float  # a diagnosis measures it

    def scale(self) -> float:
        return super().scale() * self.factor


@mistake("the scale comes from the head size padded to a power of two")
class ScaleOfPaddedHead(Flash):
    def scale(self) -> float:
        dim = self.problem.dim
        return super().scale() * math.sqrt(dim / (1 << (dim - 1).bit_length()))


@mistake("the scale comes from V's head size, not from K's", "v_dim")
class ScaleOfValueHead(Flash):
    def scale(self) -> float:
        return super().scale() * math.sqrt(self.problem.dim / self.problem.v_dim)


@mistake("exp2 is used, but the scale lacks the factor log2(e)")
class Exp2WithoutLog2e(Flash):
    def scale(self) -> float:
        return super().scale() * LN_2


@mistake("the scale holds the factor log2(e), but exp is used, not exp2")
class Log2eWithoutExp2(Flash):
    def scale(self) -> float:
        return super().scale() / LN_2


_OPERANDS = ("k", "v", "q")
_IGNORED = (*(f"{name}_descale is" for name in _OPERANDS), "k_descale and v_descale are")


@mistake("{which} ignored", "descale", which=(*_IGNORED, "q_descale, k_descale and v_descale are"))
class DescaleIgnored(Flash):
    which: str

    def descale(self, name: str) -> Array:
        return super().descale(name) ** (f"{name}_descale" not in self.which)


@mistake("{operand}_descale divides, where it should multiply", "descale", operand=_OPERANDS)
class DescaleInverted(Flash):
    operand: str

    def descale(self, name: str) -> Array:
        return 1 / super().descale(name) if name == self.operand else super().descale(name)


@mistake("every {axis} uses the first {axis}'s descale", "descale", axis=("head", "batch"))
class DescaleShared(Flash):
    axis: str

    def descale(self, name: str) -> Array:
        return super().descale(name).take([0], int(self.axis == "head"))


@mistake("softcap is ignored", "softcap")
class SoftcapIgnored(Flash):
    def capped(self, scores: Array) -> Array:
        return scores


@mistake(
    "softcap comes after the mask, so a hidden key's -inf becomes -softcap", "softcap", "causal"
)
class SoftcapAfterMask(Flash):
    def logits(self, visible: Array) -> Array:
        return np.asarray(self.capped(np.where(visible, self.scores(), -np.inf)) + self.bias())

    def values(self, visible: Array) -> Array:
        return super().values(visible | bool(self.problem.softcap))


@mistake("softcap comes before the scale; it must come after", "softcap")
class SoftcapBeforeScale(Flash):
    def capped(self, scores: Array) -> Array:
        scale = self.scale() or 1.0
        return super().capped(scores / scale) * scale


@mistake("softcap clips the scores, where it should be softcap * tanh(score / softcap)", "softcap")
class SoftcapClips(Flash):
    def capped(self, scores: Array) -> Array:
        limit = self.problem.softcap or np.inf
        return scores.clip(-limit, limit)


@mistake(
    "{which} added before softcap; it must come after",
    "softcap",
    "bias",
    which=("the bias is", "the bias, with the mask as -inf, is"),
)
class BiasBeforeSoftcap(Flash):
    which: str

    def logits(self, visible: Array) -> Array:
        biased = self.scores() + self.bias()
        if "mask" in self.which and self.problem.mask is not None and self.problem.softcap:
            biased, visible = np.where(self.mask(), biased, -np.inf), self.band()
        return np.where(visible, self.capped(biased), -np.inf)

    def values(self, visible: Array) -> Array:
        return super().values(visible | self.band())


@mistake("the bias is ignored", "bias")
class BiasIgnored(Flash):
    def bias(self) -> Array:
        return np.zeros((), self.working)


@mistake("the bias is added before the scale, and so is scaled too", "bias")
class BiasScaled(Flash):
    def bias(self) -> Array:
        return super().bias() * self.scale()


@mistake("the bias lacks the factor log2(e) that exp2 needs", "bias")
class BiasWithoutLog2e(Flash):
    def bias(self) -> Array:
        return super().bias() * LN_2


@mistake("every {axis} uses the first {axis}'s bias", "bias", axis=("head", "batch", "query"))
class BiasShared(Flash):
    axis: str

    def bias(self) -> Array:
        bias = np.array(super().bias(), ndmin=4)
        return bias.take([0], ("batch", "head", "query").index(self.axis))


@mistake("the sinks are ignored", "sinks")
class SinksIgnored(Flash):
    def sinks(self) -> Array:
        return super().sinks() - np.inf


@mistake("the sink is counted once for each tile or split of {keys} keys", "sinks", keys=TILES)
class SinkPerSplit(Flash):
    keys: int

    def sinks(self) -> Array:
        return super().sinks() + math.log(-(-self.problem.keys // self.keys))


@mistake(
    "the sink is counted {count} times, as if once for each split", "sinks", count=(2, 3, 4, 8)
)
class SinkRepeated(Flash):
    count: int

    def sinks(self) -> Array:
        return super().sinks() + math.log(self.count)


@mistake("the sinks are multiplied by the scale", "sinks")
class SinksScaled(Flash):
    def sinks(self) -> Array:
        return super().sinks() * self.scale()


@mistake("the sinks lack the factor log2(e) that exp2 needs", "sinks")
class SinksWithoutLog2e(Flash):
    def sinks(self) -> Array:
        return super().sinks() * LN_2


@mistake("the sinks go through softcap", "sinks", "softcap")
class SinksCapped(Flash):
    def sinks(self) -> Array:
        return self.capped(super().sinks())


@mistake("the sinks are indexed by KV head, not by query head", "sinks", "gqa")
class SinksByKvHead(Flash):
    def sinks(self) -> Array:
        return np.asarray(super().sinks()[self.heads_read("k")])
