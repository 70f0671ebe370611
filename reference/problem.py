"""`Problem`: one attention call, with its arguments checked. It is all that a rung sees.

Shapes are written with B batches, H query heads, M queries, N keys, and the head sizes D (of Q and
K) and Dv (of V).

`causal`, `window` and `kv_len` become one `Band` for each batch, which says that query `i` sees key
`j` when `j < kv_len` and `lowest <= j - i <= highest`. core/band.py has a picture.
"""

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnladder.reference.core import arguments, sequences
from attnladder.reference.core.band import Band
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F16, F32, F64, Array, DType
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.options import (
    BLOCK_SCALES,
    OPTIONS,
    POSITIONAL_OPTIONS,
    Options,
    Sizes,
)

__all__ = ["Band", "Problem", "Result"]

LONGEST_ALIBI = 1 << 29  # kernels hold its distances in 32 bits

Counts = Sequence[int]  # one for each batch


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
    - `mask` and `bias` are (B, H, M, N) views, and a descale or `alibi` is a (B, its heads) float64
      view. Block scales are not in `k_descale` but in `k_scales`, which is shaped like K;
    - `bands` has an entry for each batch, and no band reaches outside Q, K or V;
    - packed sequences share the one batch of Q, K, V and the results, and M and N are the longest;
    - with a `page_table`, K and V are (all pages, heads, page size, dim), and the table is
      contiguous int64 whose entries are in range as far as `kv_len` reaches;
    - `key_indices` is (B, Hk, M, count), and each list is contiguous, int64 and in rising order.
    """

    k_scales: Array | None = None
    v_scales: Array | None = None

    def __init__(self, q: Any, k: Any, v: Any, **options: Any) -> None:
        self.options_in_use: set[str] = set()  # a rung must implement all of these, or refuse
        self._take_operands(q, k, v, options)
        sizes = self._measure(options)
        self._take_options(options, sizes)
        self._choose_output()
        if self.scale is None:  # the defaults that depend on the shapes are filled in last
            self.scale = 1 / math.sqrt(self.dim or 1)
        if self.page_table is not None:
            arguments.pages_in_pool(self.page_table, self.kv_len, self.k)
        # A GPU needs to know this, where it alone can read the lengths.
        self.ends_at_last_key = isinstance(self.past_len, str)
        q_counts, k_counts = self.q_len or sizes.q_lengths, self.kv_len or sizes.k_lengths
        self.past_len = self._positions(self.past_len, q_counts, k_counts)
        self.bands = self._bands(q_counts, k_counts)

    def _take_operands(self, q: Any, k: Any, v: Any, options: dict[str, Any]) -> None:
        """Q, K and V, and their block scales, which leave `options`."""
        layout = "bhsd" if options.get("layout") is None else options["layout"]
        is_paged = options.get("page_table") is not None
        self.q = arguments.operand("q", q, layout)
        self.is_packed: bool = layout == "thd"
        self.cache_layout: str = "bshd" if self.is_packed and is_paged else layout
        self.k = arguments.operand("k", k, self.cache_layout, is_cache=True)
        self.v = arguments.operand("v", v, self.cache_layout, is_cache=True)
        self._took_operands_as_given = self.q is q and self.k is k and self.v is v
        arguments.matching_shapes(self.q, self.k, self.v, paged=is_paged)
        for cache, name in (self.k, "k_descale"), (self.v, "v_descale"):
            if options.get(name) is not None and arguments.as_array(name, options[name]).ndim > 2:
                scales = arguments.block_scales(
                    name, options.pop(name), cache.shape, self.cache_layout
                )
                setattr(self, f"{name[0]}_scales", scales)
                self.options_in_use.add(BLOCK_SCALES)

    def _measure(self, options: dict[str, Any]) -> Sizes:
        batch, heads, queries, dim = self.q.shape
        keys, page_table = self.k.shape[2], options.get("page_table")
        cu_q, cu_k = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
        if not self.is_packed and (cu_q is not None or cu_k is not None):
            raise ArgumentError("cu_seqlens_q and cu_seqlens_k need layout='thd'")
        if page_table is not None and cu_k is not None:
            raise ArgumentError("with a page_table, give kv_len in place of cu_seqlens_k")

        if self.is_packed:
            q_lengths = sequences.packed_lengths("cu_seqlens_q", cu_q, "q", queries)
            batch, queries = len(q_lengths), max(q_lengths, default=0)
        else:
            require_memory("the output", (batch,), 64)  # a Band for each, even with no rows
            q_lengths = [queries] * batch
        if page_table is not None:
            keys *= arguments.page_indices(page_table, batch).shape[1]
        k_lengths = [keys] * batch
        if self.is_packed and page_table is None:
            k_lengths = sequences.packed_lengths("cu_seqlens_k", cu_k, "k", keys)
            keys = max(k_lengths, default=0)
            if len(k_lengths) != batch:
                raise ArgumentError(
                    f"cu_seqlens_q has {batch} sequences, but cu_seqlens_k has {len(k_lengths)}"
                )

        self.batch: int = batch
        self.heads: int = heads
        self.queries: int = queries
        self.keys: int = keys
        self.dim: int = dim
        self.v_dim: int = self.v.shape[3]
        k_heads, v_heads = self.k.shape[1], self.v.shape[1]
        return Sizes(batch, heads, queries, keys, k_heads, v_heads, q_lengths, k_lengths)

    def _take_options(self, given: dict[str, Any], sizes: Sizes) -> None:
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
        row_bytes = self.v_dim * out_bytes + 16  # with the row's lse and max
        require_memory("the output", self.q.shape[:3], row_bytes)

    def _positions(
        self, past_len: tuple[int, ...] | str | None, q_counts: Counts, k_counts: Counts
    ) -> tuple[int, ...]:
        """For each batch, where its first query stands among the keys."""
        if isinstance(past_len, tuple):
            return past_len
        if past_len == "end":
            return tuple(map(operator.sub, k_counts, q_counts))
        needing = self.options_in_use & POSITIONAL_OPTIONS
        if needing and (self.kv_len is not None or list(q_counts) != k_counts):
            queries = "a sequence's" if self.is_ragged else self.queries
            keys = "kv_len" if self.kv_len is not None else "its" if self.is_packed else self.keys
            raise ArgumentError(
                f"{min(needing)} needs past_len here, because libraries disagree on where "
                f"{queries} queries stand among {keys} keys: pass past_len=0 to start at the "
                'first key (PyTorch), or past_len="end" to end at the last (FlashAttention)'
            )
        return (0,) * self.batch

    def _bands(self, q_counts: Counts, k_counts: Counts) -> list[Band]:
        left, right = self.window or (None, None)
        if self.causal:  # a window with nothing to the right
            right = 0
        floor, ceiling = -self.queries, self.keys  # diagonals out here hide no key

        def band(batch: int) -> Band:
            past_len = self.past_len[batch]
            lowest = floor if left is None else _clamp(past_len - left, floor, ceiling)
            highest = ceiling if right is None else _clamp(past_len + right, floor, ceiling)
            q_start = self.cu_seqlens_q[batch] if self.cu_seqlens_q else 0
            kv_start = self.cu_seqlens_k[batch] if self.cu_seqlens_k else 0
            if self.alibi is None:
                past_len = 0
            elif max(abs(past_len), self.queries, self.keys) > LONGEST_ALIBI:
                raise ArgumentError(f"alibi takes lengths and a past_len up to {LONGEST_ALIBI}")
            return Band(
                k_counts[batch], lowest, highest, q_counts[batch], q_start, kv_start, past_len
            )

        if self.kv_len is None and not self.is_ragged and len(set(self.past_len)) == 1:
            return [band(0)] * self.batch
        return list(map(band, range(self.batch)))

    def without_operands(self) -> "Problem":
        """A copy that keeps no large array alive, and is of use only for `with_operands`."""
        bare = copy.copy(self)
        del bare.q, bare.k, bare.v
        return bare

    def with_operands(self, q: Array, k: Array, v: Array) -> "Problem":
        """The same call on other arrays, which have the shapes and dtypes that were checked."""
        same = Problem.__new__(Problem)
        same.__dict__ = self.__dict__.copy()  # several times as fast as `copy.copy`
        if self._took_operands_as_given and q.flags.aligned and k.flags.aligned and v.flags.aligned:
            same.q, same.k, same.v = q, k, v
            return same
        same.q = arguments.operand("q", q, self.layout)
        same.k = arguments.operand("k", k, self.cache_layout, is_cache=True)
        same.v = arguments.operand("v", v, self.cache_layout, is_cache=True)
        return same

    @property
    def is_ragged(self) -> bool:
        """Whether the sequences may differ in their queries, so that some rows belong to none."""
        return self.is_packed or self.q_len is not None

    def row_index(self, batch: int, head: int, rows: range) -> tuple[int, int, slice]:
        """Where some queries of a sequence are, in Q and in the results."""
        return 0 if self.is_packed else batch, head, self.bands[batch].q_rows(rows)

    def key_index(self, batch: int, kv_head: int, keys: range) -> tuple[Any, int, Any]:
        """Where some keys of a sequence are, in K, in V, and in their scales and gradients."""
        if self.page_table is None:
            return 0 if self.is_packed else batch, kv_head, self.bands[batch].kv_rows(keys)
        # Key j is in slot j % page_size of the page that entry j // page_size of the table names.
        entries, slots = np.divmod(np.arange(keys.start, keys.stop), self.k.shape[2])
        return self.page_table[batch, entries], kv_head, slots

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
        """The rows of K and V that a query head reads: as stored, or times their block scales."""
        k_index = self.key_index(batch, self.k_head(head), keys)
        v_index = self.key_index(batch, self.v_head(head), keys)
        k, v = self.k[k_index], self.v[v_index]
        if self.k_scales is not None:
            k = times_block_scales(k, self.k_scales[k_index], F64)
        if self.v_scales is not None:
            v = times_block_scales(v, self.v_scales[v_index], F64)
        return k, v

    def empty_result(self, dtype: DType) -> Result:
        """Room for the answer, with `out` contiguous in the caller's layout.

        The rows that belong to no sequence are already filled in, since no kernel visits them.
        """
        batch, heads, length = rows = self.q.shape[:3]
        if self.layout == "bhsd":
            out = np.empty((*rows, self.v_dim), dtype)
        else:
            out = np.empty((batch, length, heads, self.v_dim), dtype).swapaxes(1, 2)
        statistics = F64 if dtype.itemsize == 8 else F32
        result = Result(out, np.empty(rows, statistics), np.empty(rows, statistics))
        if self.has_unused_rows:
            result.out[...], result.lse[...], result.row_max[...] = 0, -np.inf, -np.inf
        return result

    @property
    def has_queries(self) -> bool:
        return bool(self.batch and self.heads and self.queries)

    @property
    def has_unused_rows(self) -> bool:
        return (
            self.is_ragged
            and sum(band.q_len for band in self.bands) < len(self.q) * self.q.shape[2]
        )

    def for_the_caller(self, out: Array, lse: Array) -> tuple[Array, Array]:
        """Arrays that are shaped as a `Result` has them, in the caller's layout."""
        return arguments.in_layout(out, self.layout), lse[0] if self.is_packed else lse


def times_block_scales(stored: Array, scales: Array, dtype: DType) -> Array:
    """Each scale covers as many adjacent elements of the last axis."""
    each = scales.astype(dtype).repeat(stored.shape[-1] // scales.shape[-1], axis=-1)
    return np.asarray(stored.astype(dtype) * each)


def _clamp(value: int, floor: int, ceiling: int) -> int:
    return floor if value < floor else ceiling if value > ceiling else value
