"""Mistakes in what serving engines add: ragged batches, ALiBi, chosen keys and small caches."""

import numpy as np

from attnladder.reference.core.formats import CACHE_FORMATS, E2M1, INT8, Array
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import TILES, mistake

# Sequences of different lengths.


@mistake("K and V are found by cu_seqlens_q, as if queries and keys were as many", "varlen")
class KeysAtQueryOffsets(Flash):
    def starts(self, name: str) -> Array:
        return super().starts("q")


@mistake("sequence b is taken to start at b times the longest length", "varlen")
class OffsetsAssumedEven(Flash):
    def starts(self, name: str) -> Array:
        longest = self.problem.queries if name == "q" else self.problem.keys
        return np.arange(self.problem.batch) * longest


@mistake("a sequence's last tile of {tile} keys runs on into the next", "varlen", tile=TILES)
class NextSequenceLeaks(Flash):
    def kv_len(self) -> Array:
        own, problem = super().kv_len(), self.problem
        if problem.cu_seqlens_k is None:
            return own
        rows_left = problem.cu_seqlens_k[-1] - self.starts("k").reshape(own.shape)
        return np.asarray(np.minimum(-(-own // self.tile) * self.tile, rows_left))


@mistake("causal is aligned by the longest lengths, not by each sequence's own", "varlen", "causal")
class CausalAlignedToLongest(Flash):
    def last_causal_key(self) -> Array:
        if not self.problem.is_packed:
            return super().last_causal_key()
        return np.asarray(self.rows() + self.kv_len().max() - self.problem.queries)


@mistake("the sequences after one that has no queries are not computed", "varlen")
class EmptySequenceEndsBatch(Flash):
    def band(self) -> Array:
        return np.asarray(super().band() & (self.q_len().cumprod(0, dtype=bool)))


@mistake("q_len is ignored: the rows after it are computed, where 0 is right", "q_len")
class QLenIgnored(Flash):
    def q_len(self) -> Array:
        return super().q_len() if self.problem.is_packed else np.array(self.problem.queries)


@mistake("causal is aligned to the last padded query, not to q_len", "q_len", "causal")
class CausalAlignedToPaddedQueries(Flash):
    def last_causal_key(self) -> Array:
        return np.asarray(super().last_causal_key() + self.q_len() - self.problem.queries)


# ALiBi.


@mistake("alibi is ignored", "alibi")
class AlibiIgnored(Flash):
    def slopes(self) -> Array:
        return 0 * super().slopes()


@mistake("alibi has the wrong sign: it favours the distant keys", "alibi")
class AlibiSignFlipped(Flash):
    def slopes(self) -> Array:
        return -super().slopes()


@mistake("alibi is multiplied by the scale, as the scores are", "alibi")
class AlibiScaled(Flash):
    def slopes(self) -> Array:
        return super().slopes() * self.scale()


@mistake("alibi is added to scores in base 2 without being multiplied by log2(e)", "alibi")
class AlibiWithoutLog2e(Flash):
    def slopes(self) -> Array:
        return np.asarray(super().slopes() * np.log(2))


@mistake("alibi's slope is chosen by the KV head, not by the query head", "alibi", "gqa")
class AlibiByKvHead(Flash):
    def slopes(self) -> Array:
        return super().slopes()[:, self.heads_read("k")]


@mistake("every batch uses the first batch's slopes", "alibi")
class AlibiOfFirstBatch(Flash):
    def slopes(self) -> Array:
        return super().slopes()[:1]


@mistake("alibi's distances ignore past_len: query i is taken to stand at key i", "alibi")
class AlibiIgnoresPastLen(Flash):
    def distances(self) -> Array:
        return np.asarray(abs(np.arange(self.problem.keys) - self.rows()))


@mistake("alibi's distance has no abs, so the keys after a query are favoured", "alibi")
class AlibiWithoutAbs(Flash):
    def distances(self) -> Array:
        return np.asarray(self.rows() + self.past_len() - np.arange(self.problem.keys))


@mistake(
    "under causal, alibi adds slope * j, which shifts each row's lse, as in FlashAttention 2",
    *("alibi", "causal", "lse"),
)
class AlibiShiftsLse(Flash):
    def distances(self) -> Array:
        return -np.arange(self.problem.keys) if self.problem.causal else super().distances()


# Chosen keys.


@mistake("key_indices is ignored", "key_indices")
class KeyIndicesIgnored(Flash):
    def lists(self) -> Array:
        return np.arange(self.problem.keys).reshape(1, 1, 1, -1)


@mistake("an index of -1 reads the {which} key", "key_indices", which=("first", "last"))
class MissingIndexReadsAKey(Flash):
    which: str

    def lists(self) -> Array:
        stand_in = 0 if self.which == "first" else self.problem.keys - 1
        return np.where(super().lists() < 0, stand_in, super().lists())


@mistake("a list of keys is taken to end at its first -1", "key_indices")
class ListEndsAtFirstGap(Flash):
    def lists(self) -> Array:
        return np.where((super().lists() >= 0).cumprod(3), super().lists(), -1)


@mistake("the indices after a list's last whole tile of {tile} are lost", "key_indices", tile=TILES)
class ListTailDropped(Flash):
    def lists(self) -> Array:
        return super().lists()[..., : super().lists().shape[3] // self.tile * self.tile]


@mistake("every {what} uses the first one's list of keys", "key_indices", what=("query", "KV head"))
class ListShared(Flash):
    what: str

    def lists(self) -> Array:
        return super().lists()[:, :, :1] if self.what == "query" else super().lists()[:, :1]


@mistake("causal is not applied to the chosen keys", "key_indices", "causal")
class ChosenKeysEscapeCausal(Flash):
    def last_causal_key(self) -> Array:
        return super().last_causal_key() if self.problem.key_indices is None else self.kv_len()


# Small caches.


@mistake("the block scales of {operand} are ignored", "block_scales", operand="VK")
class BlockScalesIgnored(Flash):
    operand: str

    def block_scales(self, name: str, scales: Array) -> Array:
        return np.ones_like(scales) if name.upper() == self.operand else scales


@mistake("a key's first scale is used for all of its blocks", "block_scales")
class FirstBlockScaleOnly(Flash):
    def block_scales(self, name: str, scales: Array) -> Array:
        return scales[..., :1]


@mistake("channel c takes scale c % blocks: the scales are tiled, not repeated", "block_scales")
class BlockScalesTiled(Flash):
    def block_scales(self, name: str, scales: Array) -> Array:
        return np.tile(scales, getattr(self.problem, name).shape[3] // scales.shape[3])


@mistake("all keys use the scales of the first in their sequence or page", "block_scales")
class ScalesOfFirstKey(Flash):
    def block_scales(self, name: str, scales: Array) -> Array:
        return scales[:, :, :1]


@mistake("the scales are not looked up through the page table", "block_scales", "paged")
class ScalesNotPaged(Flash):
    def block_scales(self, name: str, scales: Array) -> Array:
        if self.problem.page_table is None:
            return scales
        table, misread = self.page_table(), scales.copy()
        in_order = np.arange(table.size).reshape(table.shape)
        misread[table.clip(0, len(scales) - 1)] = scales.take(in_order, 0, mode="clip")
        return misread


@mistake("int8 is read as unsigned", dtypes=[INT8])
class Int8ReadAsUnsigned(Flash):
    def stored(self, name: str) -> Array:
        stored = super().stored(name)
        return stored.view(np.uint8) if stored.dtype == INT8 else stored


@mistake("neighbouring channels are swapped, as by the wrong order of nibbles", dtypes=[E2M1])
class NibblesSwapped(Flash):
    def stored(self, name: str) -> Array:
        stored = super().stored(name)
        partners = (np.arange(stored.shape[3]) ^ 1).clip(max=stored.shape[3] - 1)
        return stored[..., partners] if stored.dtype in CACHE_FORMATS else stored


@mistake("only the latent's channels count in q.k: the rotary ones are left out", "latent")
class RotaryChannelsDropped(Flash):
    def cache(self, name: str) -> Array:
        is_latent = np.arange(self.problem.dim) < self.problem.v_dim
        return super().cache(name) * is_latent if name == "k" else super().cache(name)


@mistake("V is taken from K's last channels, not from its first", "latent")
class ValuesFromLastChannels(Flash):
    def cache(self, name: str) -> Array:
        channels = np.arange(-self.problem.v_dim, 0)
        k = super().cache("k")
        return k if name == "k" else k.take(channels, 3, mode="wrap")


@mistake(
    "a sequence's bits depend on what else is in the batch", "batch_invariant", evidence="behaviour"
)
class DependsOnBatch(Flash):
    def attend(self) -> tuple[Array, Array]:
        self.tile = 64 if self.problem.batch < 4 else 256  # a small batch is split to fill a device
        return super().attend()
