"""Mistakes that only a backward pass can make: in lse, delta, the factors and the three sums."""

import math

import numpy as np

from attnladder.reference.core.formats import Array, float_dtype, round_to
from attnladder.reference.oracle.mistakes.flash_backward import FlashBackward
from attnladder.reference.oracle.mistakes.mistake import TILES, mistake

LN_2 = math.log(2)
_AXES = ("batch", "head")


# It comes first, so that it wins a tie with a mistake that also gives zeros on small calls.
@mistake("the gradient is all zeros")
class GradientIsZero(FlashBackward):
    def factor(self, name: str) -> float:
        return 0.0


# Recomputing P.


@mistake("the causal mask is applied even where causal is off")
class AlwaysCausal(FlashBackward):
    def visible(self) -> Array:
        below_diagonal = np.arange(self.problem.keys) <= self.rows()
        return np.asarray(super().visible() & (below_diagonal | self.problem.causal))


@mistake("lse is taken for a log of base 2, but it is a natural log")
class LseReadAsBase2(FlashBackward):
    def row_lse(self) -> Array:
        return super().row_lse() * LN_2


@mistake("lse is multiplied by log2(e), but exp is used, not exp2")
class LseTimesLog2e(FlashBackward):
    def row_lse(self) -> Array:
        return super().row_lse() / LN_2


@mistake("every {axis} uses the first {axis}'s lse", axis=_AXES[::-1])
class LseShared(FlashBackward):
    axis: str

    def row_lse(self) -> Array:
        return super().row_lse().take([0], _AXES.index(self.axis))


@mistake("lse is indexed by KV head, not by query head", "gqa")
class LseByKvHead(FlashBackward):
    def row_lse(self) -> Array:
        return np.asarray(super().row_lse()[:, self.heads_read("k")])


@mistake("lse passes through {dtype}, and every weight of its row moves", dtype=("bf16", "f16"))
class LseNarrowed(FlashBackward):
    dtype: str

    def row_lse(self) -> Array:
        return round_to(super().row_lse(), float_dtype(self.dtype))


@mistake("the softmax is taken anew, without the sink that lse holds", "sinks")
class SinkLeftOutOfProbs(FlashBackward):
    def probs(self, logits: Array) -> Array:
        probs = super().probs(logits)
        total = probs.sum(3, keepdims=True)
        return np.where(total > 0, probs / total, 0)


@mistake("a row that sees no key gives NaN: its P is exp(-inf - lse), and lse is -inf", "mask")
class EmptyRowSpoilsGradients(FlashBackward):
    def row_lse(self) -> Array:
        return np.asarray(self.given_lse[..., None])


@mistake(
    "the keys that pad the last tile of {tile} are not masked: where lse is very negative their "
    "dS overflows, and infinity times K's zeros is NaN",
    tile=TILES,
)
class PaddedKeysOverflow(FlashBackward):
    def over_keys(self, weights: Array, k: Array) -> Array:
        dq = super().over_keys(weights, k)
        if self.problem.keys % self.tile == 0:
            return dq
        of_padding = np.exp(-self.row_lse()) * self.delta(weights, weights)
        return np.asarray(dq + 0 * round_to(of_padding, self.precision.probs))


# delta, and the cap.


@mistake("delta, the row sum of dO * out, is {how}", how=("left out", "added, not subtracted"))
class DeltaNotSubtracted(FlashBackward):
    how: str

    def delta(self, probs: Array, grad_probs: Array) -> Array:
        return super().delta(probs, grad_probs) * (0 if self.how == "left out" else -1)


@mistake("delta is summed over only the first {width} channels", width=(64, 32, 128, 16))
class DeltaOfFirstChannels(FlashBackward):
    width: int

    def delta(self, probs: Array, grad_probs: Array) -> Array:
        return np.asarray((self.grad_out * self.out)[..., : self.width].sum(3, keepdims=True))


@mistake("delta is summed over K's head size, not over V's", "v_dim")
class DeltaOverKeyChannels(FlashBackward):
    def delta(self, probs: Array, grad_probs: Array) -> Array:
        return np.asarray((self.grad_out * self.out)[..., : self.problem.dim].sum(3, keepdims=True))


@mistake("delta is the sum of P * dP over one tile of {tile} keys, not over the row", tile=TILES)
class DeltaPerTile(FlashBackward):
    def delta(self, probs: Array, grad_probs: Array) -> Array:
        keys = self.problem.keys
        sums = np.add.reduceat(probs * grad_probs, np.arange(0, keys, self.tile), 3)
        return np.asarray(sums[..., np.arange(keys) // self.tile])


@mistake("every {axis} uses the first {axis}'s delta", axis=_AXES[::-1])
class DeltaShared(FlashBackward):
    axis: str

    def delta(self, probs: Array, grad_probs: Array) -> Array:
        return super().delta(probs, grad_probs).take([0], _AXES.index(self.axis))


@mistake("delta is never written for the queries after the last whole tile of {tile}", tile=TILES)
class RaggedDeltaUnwritten(FlashBackward):
    def delta(self, probs: Array, grad_probs: Array) -> Array:
        written = self.rows() < self.problem.queries // self.tile * self.tile
        return np.where(written, super().delta(probs, grad_probs), 0)


@mistake("the derivative of softcap, 1 - tanh^2, is left out", "softcap")
class SoftcapSlopeMissing(FlashBackward):
    def slope(self) -> Array:
        return np.ones((), self.working)


@mistake("the derivative of softcap takes tanh of scores that are capped already", "softcap")
class SoftcapSlopeOfCapped(FlashBackward):
    def slope(self) -> Array:
        cap = self.problem.softcap or np.inf
        return np.asarray(1 - np.tanh(self.capped(self.scores()) / cap) ** 2)


@mistake("the derivative of softcap is taken after the bias is added", "softcap", "bias")
class SoftcapSlopeWithBias(FlashBackward):
    def slope(self) -> Array:
        cap = self.problem.softcap or np.inf
        return np.asarray(1 - ((self.capped(self.scores()) + self.bias()) / cap) ** 2)


# The factors.


@mistake("the product with dS is not multiplied by the scale")
class GradientUnscaled(FlashBackward):
    def factor(self, name: str) -> float:
        return 1.0


@mistake("the gradient is multiplied by the scale once too often")
class GradientScaledAgain(FlashBackward):
    def factor(self, name: str) -> float:
        return super().factor(name) * self.scale()


@mistake("the product with dS is multiplied by 1/sqrt(D), not by the scale argument", "scale")
class GradientScaledByDefault(FlashBackward):
    def factor(self, name: str) -> float:
        return 1.0 if name == "v" else 1 / math.sqrt(self.problem.dim)


@mistake("the gradient keeps a factor {kept} from the change to exp2", kept=("log2(e)", "ln(2)"))
class GradientKeepsBase2Factor(FlashBackward):
    kept: str

    def factor(self, name: str) -> float:
        return super().factor(name) * (LN_2 if self.kept == "ln(2)" else 1 / LN_2)


# The sums.


@mistake("each tile of {tile} keys overwrites dq, where it should add to it", tile=TILES)
class KeyTilesOverwrite(FlashBackward):
    def over_keys(self, weights: Array, k: Array) -> Array:
        last = (self.problem.keys - 1) // self.tile * self.tile
        return super().over_keys(weights[..., last:], k[:, :, last:])


class _SomeQueries(FlashBackward):
    def counted(self) -> Array:
        """Broadcasts to (B, H, M, N): whether this query reaches this key's dk and dv."""
        raise NotImplementedError

    def over_queries(self, weights: Array, rows: Array) -> Array:
        return super().over_queries(weights * self.counted(), rows)


@mistake("each tile of {tile} queries overwrites dk and dv, where it should add", tile=TILES)
class QueryTilesOverwrite(_SomeQueries):
    def counted(self) -> Array:
        return self.rows() >= (self.problem.queries - 1) // self.tile * self.tile


@mistake("the queries after the last whole tile of {tile} never reach dk and dv", tile=TILES)
class RaggedQueriesDropped(_SomeQueries):
    def counted(self) -> Array:
        return self.rows() < self.problem.queries // self.tile * self.tile


@mistake(
    "a tile of {tile} keys starts at the query of its own number, and forgets past_len",
    "causal",
    tile=TILES,
)
class FirstQueryIgnoresPastLen(_SomeQueries):
    def counted(self) -> Array:
        first = np.arange(self.problem.keys) // self.tile * self.tile
        return np.asarray(self.rows() >= first * self.problem.causal)


@mistake("a tile of {tile} keys skips the queries on its diagonal", "causal", tile=TILES)
class DiagonalQueriesSkipped(_SomeQueries):
    def counted(self) -> Array:
        below = self.last_causal_key() // self.tile > np.arange(self.problem.keys) // self.tile
        return np.asarray(below | (not self.problem.causal))


@mistake(
    "dk and dv hold only the share of a group's {which} query head, not the sum",
    "gqa",
    which=("last", "first"),
)
class GroupNotSummed(FlashBackward):
    which: str

    def over_group(self, name: str, of_each_head: Array) -> Array:
        group = self.problem.heads // getattr(self.problem, name).shape[1]
        return of_each_head[:, (group - 1) * (self.which == "last") :: group]


@mistake("dk and dv are averaged over a group's query heads, where they must be summed", "gqa")
class GroupAveraged(FlashBackward):
    def over_group(self, name: str, of_each_head: Array) -> Array:
        total = super().over_group(name, of_each_head)
        return np.asarray(total * total.shape[1] / self.problem.heads)


@mistake("head h adds to KV head h % Hk, though it read h // (H // Hk)", "gqa")
class GroupSummedModulo(FlashBackward):
    def over_group(self, name: str, of_each_head: Array) -> Array:
        batch, kv_heads, *rest = getattr(self.problem, name).shape
        return np.asarray(of_each_head.reshape(batch, -1, kv_heads, *rest).sum(1))
