"""`Band`: where one sequence lies, and which of its keys each of its queries sees."""

from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import Array


class Band(NamedTuple):
    """Every length and offset of one sequence. `kv_len`, `causal` and `window` reduce to this.

    Query `i` sees key `j` when `j < kv_len` and `lowest <= j - i <= highest`, which is a diagonal
    band of the scores. Here it is for q_len = 3, kv_len = 6, lowest = 1 and highest = 3:

             j = 0 1 2 3 4 5
        i = 0    . x x x . .
        i = 1    . . x x x .
        i = 2    . . . x x x

    `i` and `j` count from the start of the sequence, as do the axes of a mask or a bias. Query `i`
    is row `q_start + i` of Q and of the results, and key `j` is row `kv_start + j` of K and V,
    unless a page table places it. A kernel neither reads nor writes the rows from `q_len` on.

    Both diagonals lie within [-M, N], so compiled code can add to them without overflow.
    """

    kv_len: int
    lowest: int
    highest: int
    q_len: int
    q_start: int = 0
    kv_start: int = 0
    past_len: int = 0  # only for ALiBi, whose distances are abs(j - i - past_len)

    def keys_for(self, rows: range) -> range:
        """The keys that at least one of these queries sees."""
        start = max(0, rows.start + self.lowest)
        stop = min(self.kv_len, rows.stop + self.highest)
        return range(start, stop) if rows and start < stop else range(0)

    def visible(self, rows: range, keys: range) -> Array:
        """(rows, keys), True where the query sees the key."""
        i = np.arange(rows.start, rows.stop)[:, None]
        j = np.arange(keys.start, keys.stop)
        return (j >= i + self.lowest) & (j <= np.minimum(i + self.highest, self.kv_len - 1))

    def query_blocks(self, block_q: int) -> list[range]:
        """The sequence's queries, `block_q` at a time."""
        firsts = range(0, self.q_len, block_q)
        return [range(first, min(first + block_q, self.q_len)) for first in firsts]

    def key_tiles(self, rows: range, block_kv: int) -> list[range]:
        """The keys that at least one of these queries sees, `block_kv` at a time."""
        seen = self.keys_for(rows)
        return [seen[first : first + block_kv] for first in range(0, len(seen), block_kv)]

    def q_rows(self, rows: range) -> slice:
        """Where these queries are in Q and in the results."""
        return slice(self.q_start + rows.start, self.q_start + rows.stop)

    def kv_rows(self, keys: range) -> slice:
        """Where these keys are in K and V."""
        return slice(self.kv_start + keys.start, self.kv_start + keys.stop)
