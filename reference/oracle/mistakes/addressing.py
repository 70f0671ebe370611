"""Mistakes about where things are: heads, batches, pages, rows and channels."""

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import TILES, mistake


@mistake(
    "head h reads KV head h % Hk, not h // (H // Hk): the heads are tiled, not repeated", "gqa"
)
class HeadsModulo(Flash):
    def heads_read(self, name: str) -> Array:
        return np.asarray(np.arange(self.problem.heads) % getattr(self.problem, name).shape[1])


@mistake(
    "head h reads KV head h // Hk: the count of groups is used as their size", "gqa", wraps=(0, 1)
)
class GroupCountAsSize(Flash):
    wraps: int

    def heads_read(self, name: str) -> Array:
        heads, count = np.arange(self.problem.heads), getattr(self.problem, name).shape[1]
        if count == len(heads):
            return heads
        return np.asarray(
            heads // count % count if self.wraps else (heads // count).clip(max=count - 1)
        )


@mistake("every head reads KV head 0", "gqa")
class FirstKvHead(Flash):
    def heads_read(self, name: str) -> Array:
        grouped = getattr(self.problem, name).shape[1] < self.problem.heads
        return super().heads_read(name) * (not grouped)


@mistake("V is read with K's head mapping, though their head counts differ", "v_heads")
class ValuesByKeyHeads(Flash):
    def heads_read(self, name: str) -> Array:
        if name == "v":
            return np.asarray(super().heads_read("k") % self.problem.v.shape[1])
        return super().heads_read(name)


@mistake("every batch reads the first batch's {operands}", operands=("K and V", "K", "V"))
class FirstBatchCache(Flash):
    operands: str

    def cache(self, name: str) -> Array:
        return super().cache(name)[: 1 if name.upper() in self.operands else None]


@mistake(
    "every head of every batch reads the very first head's {operands}: its offset is missing",
    operands=("K and V", "K", "V", "Q"),
)
class HeadOffsetMissing(Flash):
    operands: str

    def load(self, name: str) -> Array:
        stored = super().load(name)
        if name.upper() not in self.operands:
            return stored
        is_pool = name != "q" and self.problem.page_table is not None
        return np.broadcast_to(stored[: None if is_pool else 1, :1], stored.shape)


@mistake(
    "every tile of {tile} keys reads the first tile's {operands}: its offset is missing",
    tile=TILES,
    operands=("K and V", "K", "V"),
)
class TileOffsetMissing(Flash):
    operands: str

    def cache(self, name: str) -> Array:
        keys = np.arange(self.problem.keys)
        return super().cache(name)[
            :, :, keys % self.tile if name.upper() in self.operands else keys
        ]


@mistake("the page table is ignored: pages are read in the pool's order", "paged", per_batch=(1, 0))
class PageTableIgnored(Flash):
    per_batch: int

    def page_table(self) -> Array:
        batch, pages = super().page_table().shape
        return np.asarray(np.arange(batch)[:, None] * pages * self.per_batch + np.arange(pages))


@mistake("every batch uses the first batch's row of the page table", "paged")
class PageTableOfFirstBatch(Flash):
    def page_table(self) -> Array:
        return super().page_table()[:1]


@mistake("a sequence's pages are assumed to follow its first page in the pool", "paged")
class PagesAssumedConsecutive(Flash):
    def page_table(self) -> Array:
        table = super().page_table()
        return np.asarray(table[:, :1] + np.arange(table.shape[1]))


@mistake("the last page is dropped unless it is full", "paged")
class PartialPageDropped(Flash):
    def kv_len(self) -> Array:
        size = 1 if self.problem.page_table is None else self.problem.k.shape[2]
        return np.asarray(super().kv_len() // size * size)


@mistake("V's rows are out of step with K's: key j gets row j ^ {bits}", bits=(1, 2, 4, 8))
class ValueRowsSwapped(Flash):
    bits: int

    def cache(self, name: str) -> Array:
        keys = np.arange(self.problem.keys)
        partners = np.where(keys ^ self.bits < len(keys), keys ^ self.bits, keys)
        return super().cache(name)[:, :, partners if name == "v" else keys]


@mistake(
    "the channels after the last multiple of {width} are left out of q.k", width=(16, 32, 8, 64)
)
class HeadSizeTailDropped(Flash):
    width: int

    def cache(self, name: str) -> Array:
        dim = self.problem.dim
        read = np.arange(dim) < dim // self.width * self.width
        return super().cache(name) * read if name == "k" else super().cache(name)


@mistake("the queries after the last whole tile of {tile} are never written", tile=TILES)
class RaggedRowsUnwritten(Flash):
    def store(self, out: Array) -> Array:
        written = self.problem.queries // self.tile * self.tile
        return super().store(np.where(self.rows() < written, out, 0))


@mistake("out is written as (B, M, H, Dv) and reshaped, not transposed")
class OutputScrambled(Flash):
    def store(self, out: Array) -> Array:
        return super().store(out.swapaxes(1, 2).reshape(out.shape))


@mistake("the output is all zeros")
class ReturnsZeros(Flash):
    def store(self, out: Array) -> Array:
        return super().store(np.zeros_like(out))
