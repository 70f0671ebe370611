"""`Problem`: one validated attention call. It is all that a rung sees."""

import math
from typing import Any, NamedTuple

import numpy as np

from attnladder.reference.core import arguments
from attnladder.reference.core.config import NO_SETTINGS, Config
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import F16, F32, F64, Array, DType, float_dtype
from attnladder.reference.core.memory import require_memory


class Band(NamedTuple):
    """`kv_len`, `causal` and `window` for one batch, reduced to three integers.

    Query `i` sees key `j` when `j < kv_len` and `lowest <= j - i <= highest`. Both diagonals lie
    within [-M, N], so compiled code can add to them without overflow.
    """

    kv_len: int
    lowest: int
    highest: int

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


def _clamp(value: int, floor: int, ceiling: int) -> int:
    return floor if value < floor else ceiling if value > ceiling else value


class Result(NamedTuple):
    """What every rung returns."""

    out: Array  # (B, H, M, Dv)
    lse: Array  # (B, H, M): the natural log of the softmax's denominator
    row_max: Array  # (B, H, M): the largest logit, the sink included; -inf for an empty row


class Problem:
    """Q, K and V as (batch, heads, length, dim) views, and the options, checked once.

    The arguments are those of `attnladder.attention`. A rung may rely on this:
    - arrays are aligned, in native byte order and of a dtype in `FORMATS`, with any strides;
    - `mask` and `bias` are (B, H, M, N) views, and a descale is a (B, its heads) float64 view;
    - `bands` has an entry for each batch, and no band reaches outside K or V;
    - with a `page_table`, K and V are (all pages, heads, page size, dim), and the table is
      contiguous int64 whose entries are in range as far as `kv_len` reaches.
    """

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: Any = None,
        causal: Any = False,
        past_len: Any = None,
        kv_len: Any = None,
        window: Any = None,
        mask: Any = None,
        bias: Any = None,
        softcap: Any = None,
        sinks: Any = None,
        q_descale: Any = None,
        k_descale: Any = None,
        v_descale: Any = None,
        page_table: Any = None,
        layout: str = "bhsd",
        out_dtype: Any = None,
        threads: Any = None,
        config: Any = None,
    ) -> None:
        self.layout = layout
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
        self.page_table = None if page_table is None else arguments.page_indices(page_table, batch)
        if self.page_table is not None:
            self.keys *= self.page_table.shape[1]

        self.requested_dtype = None if out_dtype is None else float_dtype(out_dtype, "out_dtype")
        if self.requested_dtype is not None:
            self.out_dtype: DType = self.requested_dtype
        else:
            self.out_dtype = F16 if self.q.itemsize == 1 else self.q.dtype  # FP8 gives f16
        out_bytes = self.out_dtype.itemsize
        self.needs_float64 = 8 in (self.q.itemsize, self.k.itemsize, self.v.itemsize, out_bytes)
        # The 16 bytes are each row's lse and max. A batch costs its band even when it is empty.
        row_bytes = self.v_dim * out_bytes + 16
        require_memory("the output", (batch, heads or 1, queries or 1), row_bytes)

        self.scale = 1 / math.sqrt(dim or 1)
        if scale is not None:
            self.scale = arguments.finite_number("scale", scale)
        self.softcap = 0.0 if softcap is None else arguments.finite_number("softcap", softcap)
        if self.softcap < 0:
            raise ArgumentError(f"softcap is {softcap}; it must be positive, or 0 or None for off")

        self.causal = arguments.flag("causal", causal)
        self.window = None if window is None else arguments.window_sides(window)
        self.kv_len = None if kv_len is None else arguments.key_counts(kv_len, batch, self.keys)
        if self.page_table is not None:
            arguments.pages_in_pool(self.page_table, self.kv_len, self.k)
        self.past_len = self._positions(past_len)
        self.bands = self._bands()

        scores_shape = (batch, heads, queries, self.keys)
        self.mask = None if mask is None else arguments.mask_view(mask, scores_shape)
        self.bias = None if bias is None else arguments.bias_view(bias, scores_shape)
        self.sinks = None if sinks is None else arguments.sink_logits(sinks, heads)
        self.q_descale = self.k_descale = self.v_descale = None
        if not q_descale is k_descale is v_descale is None:
            self.q_descale = arguments.descale_view("q_descale", q_descale, batch, heads)
            self.k_descale = arguments.descale_view("k_descale", k_descale, batch, self.k.shape[1])
            self.v_descale = arguments.descale_view("v_descale", v_descale, batch, self.v.shape[1])

        self.config: Config = NO_SETTINGS if config is None else config
        if not isinstance(self.config, Config):
            raise ArgumentTypeError(f"config must be an attnladder.Config, not {config!r}")
        self.threads = None if threads is None else arguments.integer("threads", threads)
        if self.threads is not None and self.threads < 1:
            raise ArgumentError(f"threads is {threads}; it must be at least 1")

    def _positions(self, past_len: Any) -> tuple[int, ...]:
        if isinstance(past_len, str):
            if past_len != "end":
                raise ArgumentError(f"past_len is {past_len!r}; the only word it takes is 'end'")
            if self.kv_len is None:
                return (self.keys - self.queries,) * self.batch
            return tuple(count - self.queries for count in self.kv_len)
        if past_len is not None:
            return arguments.per_batch("past_len", past_len, self.batch)
        if (self.causal or self.window) and (self.queries != self.keys or self.kv_len is not None):
            raise ArgumentError(
                f"{'causal' if self.causal else 'window'} needs past_len here, because libraries "
                f"disagree on where {self.queries} queries stand among "
                f"{self.keys if self.kv_len is None else 'kv_len'} keys: pass past_len=0 to start "
                'at the first key (PyTorch), or past_len="end" to end at the last (FlashAttention)'
            )
        return (0,) * self.batch

    def _bands(self) -> list[Band]:
        left, right = self.window or (None, None)
        if self.causal:
            right = 0
        floor, ceiling = -self.queries, self.keys

        def band(count: int, past: int) -> Band:
            lowest = floor if left is None else _clamp(past - left, floor, ceiling)
            highest = ceiling if right is None else _clamp(past + right, floor, ceiling)
            return Band(count, lowest, highest)

        if self.kv_len is None and len(set(self.past_len)) == 1:  # one band serves every batch
            return [band(self.keys, self.past_len[0])] * self.batch
        return list(map(band, self.kv_len or (self.keys,) * self.batch, self.past_len))

    def k_head(self, head: int) -> int:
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
            return k[batch, keys.start : keys.stop], v[batch, keys.start : keys.stop]
        pages, slots = np.divmod(np.arange(keys.start, keys.stop), k.shape[1])
        pages = self.page_table[batch, pages]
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
