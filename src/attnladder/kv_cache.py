"""`KVCache`: one layer's keys and values for many requests, in pages that they can share."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.api import attention
from attnladder.reference.core import arguments, quantization
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F32, FP8, Array, float_dtype, short_name
from attnladder.reference.core.memory import require_memory


@dataclass
class _Request:
    pages: list[int] = field(default_factory=list)
    length: int = 0


class KVCache:
    """A fixed pool of pages. A request is a list of them, so appending never moves the past.

    Requests are named by the integers that `new` and `fork` return. Like a list, a cache must not
    be changed while another thread uses it.

    Args:
        heads: The count of KV heads.
        dim: The head size of K, and of V unless `v_dim` is given.
        capacity: The tokens that all requests together may hold, rounded up to whole pages.
        v_dim: The head size of V.
        dtype: How K and V are stored. In FP8, values beyond the format saturate.
        page_size: The tokens in a page.
        k_descale: For FP8: K is divided by this when it is stored. A scalar, or one for each head.
        v_descale: The same for V.
    """

    def __init__(
        self,
        heads: int,
        dim: int,
        capacity: int,
        *,
        v_dim: int | None = None,
        dtype: Any = "f32",
        page_size: int = 16,
        k_descale: Any = None,
        v_descale: Any = None,
    ) -> None:
        v_dim = dim if v_dim is None else v_dim
        sizes = {"heads": heads, "dim": dim, "v_dim": v_dim, "page_size": page_size}
        for name, size in (sizes | {"capacity": capacity}).items():
            arguments.positive_integer(name, size)
        self._dtype, self._page_size = float_dtype(dtype), page_size
        pages = self._pages_for(capacity)
        require_memory("the cache", (pages * page_size, heads, dim + v_dim), self._dtype.itemsize)
        # A head's pages lie together, so that a request that has them in order reads one stream.
        self._pools = {
            name: np.zeros((heads, pages, page_size, size), self._dtype).swapaxes(0, 1)
            for name, size in (("k", dim), ("v", v_dim))
        }
        self._descales = {
            name: self._checked_descale(f"{name}_descale", descale, heads)
            for name, descale in (("k", k_descale), ("v", v_descale))
        }
        self._free = list(reversed(range(pages)))
        self._holders: Counter[int] = Counter()  # for each page, the requests that have it
        self._requests: dict[int, _Request] = {}
        self._names = itertools.count()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def length(self, request: int) -> int:
        """The tokens that a request holds."""
        return self._request(request).length

    def new(self) -> int:
        """Start an empty request."""
        name = next(self._names)
        self._requests[name] = _Request()
        return name

    def fork(self, request: int, length: int | None = None) -> int:
        """Start a request that shares another's first `length` tokens, by default all of them."""
        parent = self._request(request)
        length = parent.length if length is None else arguments.integer("length", length)
        if not 0 <= length <= parent.length:
            raise ArgumentError(f"length is {length}, but the request holds {parent.length} tokens")
        name = self.new()
        self._requests[name] = child = _Request(parent.pages[: self._pages_for(length)], length)
        self._holders.update(child.pages)
        return name

    def free(self, request: int) -> None:
        """End a request. Its pages return to the pool once no other request shares them."""
        for page in reversed(self._request(request).pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        del self._requests[request]

    def append(
        self, requests: int | Sequence[int], k: Any, v: Any, *, layout: str = "bhsd"
    ) -> None:
        """Add tokens: k is (requests, heads, tokens, dim). On an error, nothing has changed."""
        batch = self._batch(requests)
        if len(set(map(id, batch))) < len(batch):
            raise ArgumentError(f"{requests} names a request twice")
        k, v = (
            self._stored(name, array, len(batch), layout)
            for name, array in foreign.operands(k=k, v=v).items()
        )
        tokens = k.shape[2]
        if v.shape[2] != tokens:
            raise ArgumentError(f"k holds {tokens} tokens but v holds {v.shape[2]}")
        if not tokens:
            return
        if (needed := self._pages_needed(batch, tokens)) > len(self._free):
            raise ArgumentError(
                f"the cache is full: this needs {needed} more pages and {len(self._free)} are "
                "free; free a request, or make the cache with a larger capacity"
            )
        for request, new_k, new_v in zip(batch, k, v, strict=True):
            self._own_last_page(request)
            end = request.length + tokens
            first_page = request.length // self._page_size
            while len(request.pages) < self._pages_for(end):
                request.pages.append(self._take_page())
            pages, slots = np.divmod(np.arange(request.length, end), self._page_size)
            pages = np.array(request.pages[first_page:])[pages - first_page]
            for pool, new in zip(self._pools.values(), (new_k, new_v), strict=True):
                pool[pages, :, slots] = new.swapaxes(0, 1)
            request.length = end

    def attend(
        self, requests: int | Sequence[int], q: Any, *, causal: bool = True, **options: Any
    ) -> Any:
        """`attention` for each request's newest tokens, whose K and V were appended first.

        q is (requests, heads, tokens, dim), and `options` are those of `attention`. The keys of a
        `mask` or `bias` must fill the pages of the longest request.
        """
        batch = self._batch(requests)
        if np.shape(q)[:1] != (len(batch),):
            raise ArgumentError(f"q must have a batch of {len(batch)}, one for each request")
        swapped = options.get("layout") == "bshd"
        queries = 0  # if q has the wrong axes, `attention` will say so
        if np.ndim(q) == 4:
            queries = np.shape(q)[1 if swapped else 2]
        if causal and "past_len" not in options and any(each.length < queries for each in batch):
            raise ArgumentError(
                f"q has {queries} tokens, more than a request holds; `append` first"
            )
        table = np.zeros(
            (len(batch), max((len(each.pages) for each in batch), default=0)), np.int64
        )
        for row, request in zip(table, batch, strict=True):
            row[: len(request.pages)] = request.pages
        return attention(
            q,
            *(pool.swapaxes(1, 2) if swapped else pool for pool in self._pools.values()),
            causal=causal,
            page_table=table,
            kv_len=[request.length for request in batch],
            k_descale=self._descales["k"],
            v_descale=self._descales["v"],
            **{"past_len": "end", **options},
        )

    def _checked_descale(self, name: str, descale: Any, heads: int) -> Array | None:
        if descale is None:
            return None
        if self._dtype not in FP8:
            raise ArgumentError(
                f"{name} is for an FP8 cache, and this is {short_name(self._dtype)}"
            )
        row = np.array(arguments.real_array(name, foreign.to_numpy(descale)), F32, ndmin=2)
        if row.shape not in ((1, 1), (1, heads)) or not (np.isfinite(row) & (row > 0)).all():
            raise ArgumentError(
                f"{name} must be one positive number, or {heads}: one for each head"
            )
        return row

    def _stored(self, name: str, value: Any, batch: int, layout: str) -> Array:
        array = arguments.operand(name, value, layout)
        _, heads, _, dim = self._pools[name].shape
        if array.shape != (batch, heads, array.shape[2], dim):
            raise ArgumentError(
                f"{name} must have a batch of {batch}, one for each request, and {heads} heads of "
                f"size {dim}; in layout {layout!r} its shape is {np.shape(value)}"
            )
        if self._dtype not in FP8:
            with np.errstate(over="ignore"):
                stored = array.astype(self._dtype, copy=False)
            if stored is not array and (np.isinf(stored) & np.isfinite(array)).any():
                raise ArgumentError(f"{name} holds a value too large for {short_name(self._dtype)}")
            return stored
        descale = 1 if self._descales[name] is None else self._descales[name]
        return quantization.quantize(array, self._dtype, descale=descale)[0]

    def _request(self, name: int) -> _Request:
        if arguments.integer("a request", name) not in self._requests:
            raise ArgumentError(f"there is no request {name}; it was freed, or never made by `new`")
        return self._requests[name]

    def _batch(self, requests: Any) -> list[_Request]:
        return [self._request(name) for name in (requests if np.ndim(requests) else [requests])]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _pages_needed(self, batch: list[_Request], tokens: int) -> int:
        """The free pages that appending takes: the new ones, and copies of the shared ones."""
        added = sum(self._pages_for(each.length + tokens) - len(each.pages) for each in batch)
        # A request whose last page is part-filled writes into it, and must first have its own copy.
        # If all that hold the page write, the last of them keeps the original.
        writers = Counter(each.pages[-1] for each in batch if each.length % self._page_size)
        copies = sum(min(count, self._holders[page] - 1) for page, count in writers.items())
        return added + copies

    def _take_page(self) -> int:
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def _own_last_page(self, request: _Request) -> None:
        """Copy on write: a part-filled page that is shared is the only past that is ever copied."""
        if request.length % self._page_size and self._holders[shared := request.pages[-1]] > 1:
            self._holders[shared] -= 1
            request.pages[-1] = self._take_page()
            for pool in self._pools.values():
                pool[request.pages[-1]] = pool[shared]
