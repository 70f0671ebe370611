"""Mistakes about which keys a query sees."""

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.mistake import TILES, mistake


def _end_of_tile(index: Array, tile: int) -> Array:
    return np.asarray(index // tile * tile + tile - 1)


@mistake("causal is aligned top-left: past_len is ignored", "causal")
class CausalTopLeft(Flash):
    def last_causal_key(self) -> Array:
        return self.rows()


@mistake("causal is aligned bottom-right, whatever past_len says", "causal")
class CausalBottomRight(Flash):
    def last_causal_key(self) -> Array:
        return np.asarray(self.rows() + self.kv_len() - self.q_len())


@mistake("causal is aligned bottom-right to the whole cache, not to kv_len", "causal", "kv_len")
class CausalAlignedToCapacity(Flash):
    def last_causal_key(self) -> Array:
        return np.asarray(self.rows() + self.problem.keys - self.problem.queries)


@mistake("causal is off by one: a query sees the key after its own", "causal")
class CausalOneTooMany(Flash):
    def last_causal_key(self) -> Array:
        return super().last_causal_key() + 1


@mistake("causal is off by one: a query does not see its own key (< for <=)", "causal")
class CausalOneTooFew(Flash):
    def last_causal_key(self) -> Array:
        return super().last_causal_key() - 1


@mistake("causal is ignored", "causal")
class CausalIgnored(Flash):
    def last_causal_key(self) -> Array:
        return self.kv_len()


@mistake("causal hides whole tiles of {tile} keys, but nothing within one", "causal", tile=TILES)
class DiagonalTileUnmasked(Flash):
    def last_causal_key(self) -> Array:
        return _end_of_tile(super().last_causal_key(), self.tile)


@mistake("causal forgets past_len when it skips tiles of {tile} keys", "causal", tile=TILES)
class TileSkipIgnoresPastLen(Flash):
    def last_causal_key(self) -> Array:
        return np.asarray(
            np.minimum(super().last_causal_key(), _end_of_tile(self.rows(), self.tile))
        )


@mistake("the mask counts queries from the start of their tile of {tile}", "causal", tile=TILES)
class RowsCountedPerTile(Flash):
    def rows(self) -> Array:
        return super().rows() % self.tile


@mistake("the mask counts keys from the start of their tile of {tile}", "causal", tile=TILES)
class KeysCountedPerTile(Flash):
    def columns(self) -> Array:
        return super().columns() % self.tile


@mistake("every batch uses the first batch's past_len", "causal", "batch_past_len")
class PastLenOfFirstBatch(Flash):
    def past_len(self) -> Array:
        return super().past_len()[:1]


class _Resized(Flash):
    side: str
    by: int

    def window(self) -> tuple[float, float]:
        left, right = super().window()
        return left + self.by * (self.side != "the right"), right + self.by * (
            self.side != "the left"
        )


_SIDES = ("the left", "the right", "both sides")


@mistake("the window is one key too wide on {side}", "window", side=_SIDES)
class WindowTooWide(_Resized):
    by = 1


@mistake(
    "the window is one key too narrow on {side}: its ends are inclusive", "window", side=_SIDES
)
class WindowTooNarrow(_Resized):
    by = -1


@mistake("the window's left and right sides are swapped", "window")
class WindowSidesSwapped(Flash):
    def window(self) -> tuple[float, float]:
        return super().window()[::-1]


@mistake("the window is aligned top-left: past_len is ignored", "window")
class WindowTopLeft(Flash):
    def window(self) -> tuple[float, float]:
        (left, right), past_len = super().window(), self.past_len()
        return left + past_len, right - past_len  # type: ignore[return-value]


@mistake("a window side of 0 is taken as open", "window")
class WindowZeroIsOpen(Flash):
    def window(self) -> tuple[float, float]:
        left, right = super().window()
        return left or np.inf, right or np.inf


@mistake("the window is ignored on {side}", "window", side=_SIDES[::-1])
class WindowIgnored(_Resized):
    by = 1 << 40


@mistake("kv_len is ignored: the padding is attended to", "kv_len")
class KvLenIgnored(Flash):
    def kv_len(self) -> Array:
        return np.asarray(self.problem.keys)


@mistake("kv_len is off by one: the first key of the padding is seen (<= for <)", "kv_len")
class KvLenOneTooMany(Flash):
    def kv_len(self) -> Array:
        return super().kv_len() + 1


@mistake("kv_len is off by one: the last valid key is dropped", "kv_len")
class KvLenOneTooFew(Flash):
    def kv_len(self) -> Array:
        return super().kv_len() - (self.problem.kv_len is not None)


@mistake("kv_len is rounded up to a multiple of {tile}", "kv_len", tile=TILES)
class KvLenRoundedUp(Flash):
    def kv_len(self) -> Array:
        return np.asarray(-(-super().kv_len() // self.tile) * self.tile)


@mistake("every batch uses the {which} kv_len", "kv_len", which=("first batch's", "largest"))
class KvLenShared(Flash):
    which: str

    def kv_len(self) -> Array:
        return (
            super().kv_len().max(keepdims=True) if self.which == "largest" else super().kv_len()[:1]
        )


@mistake("the mask is inverted: True must keep a key", "mask")
class MaskInverted(Flash):
    def mask(self) -> Array:
        return ~super().mask()


@mistake("the mask is ignored", "mask")
class MaskIgnored(Flash):
    def mask(self) -> Array:
        return np.asarray(True)


@mistake("every {axis} uses the first {axis}'s mask", "mask", axis=("head", "batch", "query"))
class MaskShared(Flash):
    axis: str

    def mask(self) -> Array:
        return super().mask().take([0], ("batch", "head", "query").index(self.axis))


@mistake("the last key is dropped")
class LastKeyDropped(Flash):
    def kv_len(self) -> Array:
        return np.asarray(np.minimum(super().kv_len(), self.problem.keys - 1))


@mistake("the first key is dropped")
class FirstKeyDropped(Flash):
    def visible(self) -> Array:
        return np.asarray(super().visible() & (np.arange(self.problem.keys) > 0))


@mistake("the keys after the last whole tile of {tile} are dropped", tile=TILES)
class RaggedTileDropped(Flash):
    def kv_len(self) -> Array:
        return np.asarray(super().kv_len() // self.tile * self.tile)
