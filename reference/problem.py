"""`Problem`: one attention call, with its arguments checked. It is all that a rung sees.

Shapes are written with B batches, H query heads, M queries, N keys, and the head sizes D (of Q and
K) and Dv (of V).

`causal`, `window` and `kv_len` become one `Band` for each batch, which says that query `i` sees key
`j` when `j < kv_len` and `lowest <= j - i <= highest`. core/band.py has a picture.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from attnladder.reference.core import arguments
from attnladder.reference.core.band import Band
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F16, F32, F64, Array, DType
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.options import OPTIONS, POSITIONAL_OPTIONS, Options, Sizes

__all__ = ["Band", "Problem", "Result"]


class Result(NamedTuple):
    """What every rung returns."""

    out: Array  # (B, H, M, Dv)
    lse: Array  # (B, H, M): the natural log of the softmax's denominator
    row_max: Array  # (B, H, M): the largest logit, the sink included; -inf for an empty row


class Problem(Options):
    """Q, K and V as (batch, heads, length, dim) views, and the options, checked once.

    The arguments are those of `attnladder.attention`. Each option in core/options.py becomes an
    attribute of the same name. A rung may rely on this:
    - arrays are aligned, in native byte order and of a dtype in `FORMATS`, with any strides;
    - `mask` and `bias` are (B, H, M, N) views, and a descale is a (B, its heads) float64 view;
    - `bands` has an entry for each batch, and no band reaches outside Q, K or V;
    - with a `page_table`, K and V are (all pages, heads, page size, dim), and the table is
      contiguous int64 whose entries are in range as far as `kv_len` reaches.
    """

    def __init__(self, q: Any, k: Any, v: Any, **options: Any) -> None:
        self._take_operands(q, k, v, options.get("layout"), options.get("page_table"))
        self._take_options(options)
        self._choose_output()
        if self.scale is None:  # the defaults that depend on the shapes are filled in last
            self.scale = 1 / math.sqrt(self.dim or 1)
        if self.page_table is not None:
            arguments.pages_in_pool(self.page_table, self.kv_len, self.k)
        # A GPU needs to know this, where it alone can read the lengths.
        self.ends_at_last_key = isinstance(self.past_len, str)
        self.past_len = self._positions(self.past_len)
        self.bands = self._bands()

    def _take_operands(self, q: Any, k: Any, v: Any, layout: Any, page_table: Any) -> None:
        layout = "bhsd" if layout is None else layout
        self.q = arguments.operand("q", q, layout)
        self.k = arguments.operand("k", k, layout)
        self.v = arguments.operand("v", v, layout)
        arguments.matching_shapes(self.q, self.k, self.v, paged=page_table is not None)
        batch, heads, queries, dim = self.q.shape
        self.batch: int = batch
        self.heads: int = heads
        self.queries: int = queries
        self.keys: int = self.k.shape[2]
        self.dim: int = dim
        self.v_dim: int = self.v.shape[3]
        if page_table is not None:
            self.keys *= arguments.page_indices(page_table, batch).shape[1]

    def _take_options(self, given: dict[str, Any]) -> None:
        k_heads, v_heads = self.k.shape[1], self.v.shape[1]
        sizes = Sizes(self.batch, self.heads, self.queries, self.keys, k_heads, v_heads)
        self.options_in_use: set[str] = set()  # a rung must implement all of these, or refuse
        for name, value in given.items():
            option = OPTIONS.get(name)
            if option is None:
                raise arguments.unknown_option(name, OPTIONS)
            checked = None if value is None else option.check(value, sizes)
            if checked is not None:
                setattr(self, name, checked)
                if not option.for_every_rung:
                    self.options_in_use.add(name)

    def _choose_output(self) -> None:
        self.requested_dtype: DType | None = self.out_dtype
        if self.requested_dtype is None:
            self.out_dtype = F16 if self.q.itemsize == 1 else self.q.dtype  # FP8 gives f16
        out_bytes = self.out_dtype.itemsize
        sizes = self.q.itemsize, self.k.itemsize, self.v.itemsize, out_bytes
        self.needs_float64 = F64.itemsize in sizes
        # The 16 bytes are each row's lse and max. `or 1` counts the Band of a batch with no rows.
        row_bytes = self.v_dim * out_bytes + 16
        require_memory("the output", (self.batch, self.heads or 1, self.queries or 1), row_bytes)

    def _positions(self, past_len: tuple[int, ...] | str | None) -> tuple[int, ...]:
        """For each batch, where its first query stands among the keys."""
        if isinstance(past_len, tuple):
            return past_len
        if past_len == "end":
            if self.kv_len is None:
                return (self.keys - self.queries,) * self.batch
            return tuple(count - self.queries for count in self.kv_len)
        is_ambiguous = self.queries != self.keys or self.kv_len is not None
        if is_ambiguous and (needing := self.options_in_use & POSITIONAL_OPTIONS):
            raise ArgumentError(
                f"{min(needing)} needs past_len here, because libraries "
                f"disagree on where {self.queries} queries stand among "
                f"{self.keys if self.kv_len is None else 'kv_len'} keys: pass past_len=0 to start "
                'at the first key (PyTorch), or past_len="end" to end at the last (FlashAttention)'
            )
        return (0,) * self.batch

    def _bands(self) -> list[Band]:
        left, right = self.window or (None, None)
        if self.causal:  # a window with nothing to the right
            right = 0
        floor, ceiling = -self.queries, self.keys  # diagonals out here hide no key

        def band(kv_len: int, past_len: int) -> Band:
            lowest = floor if left is None else _clamp(past_len - left, floor, ceiling)
            highest = ceiling if right is None else _clamp(past_len + right, floor, ceiling)
            return Band(kv_len, lowest, highest, self.queries)

        if self.kv_len is None and len(set(self.past_len)) == 1:  # one band serves every batch
            return [band(self.keys, self.past_len[0])] * self.batch
        return list(map(band, self.kv_len or (self.keys,) * self.batch, self.past_len))

    def k_head(self, head: int) -> int:
        """The head of K that a query head reads. Neighbouring query heads share one."""
        return int(head // (self.heads // self.k.shape[1]))

    def v_head(self, head: int) -> int:
        return int(head // (self.heads // self.v.shape[1]))

    def score_scale(self, batch: int, head: int) -> float:
        """What turns the product of stored Q and K into a score."""
        scale = self.scale
        if self.q_descale is not None:
            scale *= float(self.q_descale[batch, head])
        if self.k_descale is not None:
            scale *= float(self.k_descale[batch, self.k_head(head)])
        return scale

    def value_scale(self, batch: int, head: int) -> float:
        """What turns stored V into its real value."""
        return 1.0 if self.v_descale is None else float(self.v_descale[batch, self.v_head(head)])

    def keys_and_values(self, batch: int, head: int, keys: range) -> tuple[Array, Array]:
        """The stored rows of K and V that a query head reads."""
        k, v = self.k[:, self.k_head(head)], self.v[:, self.v_head(head)]
        if self.page_table is None:
            rows = self.bands[batch].kv_rows(keys)
            return k[batch, rows], v[batch, rows]
        # Key j is in slot j % page_size of the page that entry j // page_size of the table names.
        page_size = k.shape[1]
        entries, slots = np.divmod(np.arange(keys.start, keys.stop), page_size)
        pages = self.page_table[batch, entries]
        return k[pages, slots], v[pages, slots]

    def empty_result(self, dtype: DType) -> Result:
        """Room for the answer, with `out` contiguous in the caller's layout."""
        rows = (self.batch, self.heads, self.queries)
        if self.layout == "bhsd":
            out = np.empty((*rows, self.v_dim), dtype)
        else:
            out = np.empty((self.batch, self.queries, self.heads, self.v_dim), dtype).swapaxes(1, 2)
        statistics = F64 if dtype.itemsize == 8 else F32
        return Result(out, np.empty(rows, statistics), np.empty(rows, statistics))


def _clamp(value: int, floor: int, ceiling: int) -> int:
    return floor if value < floor else ceiling if value > ceiling else value
