"""`KVCache`: one layer's keys and values for many requests, in pages that they can share."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.api import attention
from attnladder.reference.core import arguments, sequences
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F32, Array
from attnladder.reference.core.memory import require_memory
from attnladder.stored_format import StoredFormat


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
        dtype: How K and V are stored: any float format, or any that `quantize` makes. In those,
            values beyond the format saturate.
        page_size: The tokens in a page.
        k_descale: For a narrow format: K is divided by this when it is stored. A scalar, or one
            for each head. For "nvfp4" it is the scale of the whole tensor, by default 1.
        v_descale: The same for V.
        per: With "token", each token of each head gets a scale of its own as it is appended. That
            is the default for int8 and e2m1, unless a descale is given.
        latent: V is K's first `v_dim` channels, as in MLA. It takes no room, and is not appended.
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
        per: str | None = None,
        latent: bool = False,
    ) -> None:
        v_dim = dim if v_dim is None else v_dim
        sizes = {"heads": heads, "dim": dim, "v_dim": v_dim, "page_size": page_size}
        for name, size in (sizes | {"capacity": capacity}).items():
            arguments.positive_integer(name, size)
        self._page_size, self._v_dim = page_size, v_dim
        self._latent = arguments.flag("latent", latent)
        if latent and (v_dim > dim or v_descale is not None):
            raise ArgumentError("a latent cache needs v_dim <= dim, and V shares K's descale")
        self._formats = {"k": StoredFormat.checked("k", dtype, per, k_descale, heads, dim)}
        if not latent:
            self._formats["v"] = StoredFormat.checked("v", dtype, per, v_descale, heads, v_dim)
        elif (blocks := self._formats["k"].blocks) > 1 and v_dim % (dim // blocks):
            raise ArgumentError(f"v_dim is {v_dim}, which blocks of {dim // blocks} do not divide")

        pages = self._pages_for(capacity)
        columns = {name: (each.dim, each.dtype) for name, each in self._formats.items()}
        for name, each in self._formats.items():
            if each.blocks:
                columns[f"{name}_scales"] = each.blocks, F32
        token_bytes = sum(size * own.itemsize for size, own in columns.values())
        require_memory("the cache", (pages * page_size, heads), token_bytes)
        # A head's pages lie together, so that a request that has them in order reads one stream.
        self._pools = {
            name: np.zeros((heads, pages, page_size, size), own).swapaxes(0, 1)
            for name, (size, own) in columns.items()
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
        self,
        requests: int | Sequence[int],
        k: Any,
        v: Any = None,
        *,
        layout: str = "bhsd",
        cu_seqlens: Any = None,
    ) -> None:
        """Add tokens: k is (requests, heads, tokens, dim). On an error, nothing has changed.

        With layout "thd", k is (tokens, heads, dim), and `cu_seqlens` says whose each token is.
        """
        batch = self._batch(requests)
        if len(set(map(id, batch))) < len(batch):
            raise ArgumentError(f"{requests} names a request twice")
        if (v is None) != self._latent:
            raise ArgumentError("a latent cache takes k alone, and any other takes k and v")
        if (layout == "thd") != (cu_seqlens is not None):
            raise ArgumentError("cu_seqlens and layout='thd' come together")
        given = foreign.operands(k=k, v=v, cu_seqlens=cu_seqlens)
        new: dict[str, Array] = {}
        for name, format in self._formats.items():
            new |= format.store(given[name], 1 if layout == "thd" else len(batch), layout)
        tokens = new["k"].shape[2]
        if "v" in new and new["v"].shape[2] != tokens:
            raise ArgumentError(f"k holds {tokens} tokens but v holds {new['v'].shape[2]}")

        counts, starts = [tokens] * len(batch), [(index, 0) for index in range(len(batch))]
        if layout == "thd":
            counts = self._packed_lengths("cu_seqlens", given["cu_seqlens"], "k", tokens, batch)
            starts = [(0, int(start)) for start in given["cu_seqlens"][:-1]]
        if (needed := self._pages_needed(batch, counts)) > len(self._free):
            raise ArgumentError(
                f"the cache is full: this needs {needed} more pages and {len(self._free)} are "
                "free; free a request, or make the cache with a larger capacity"
            )
        for request, count, (index, start) in zip(batch, counts, starts, strict=True):
            if count:
                places = self._grow(request, count)
                for name, pool in self._pools.items():
                    rows = new[name][index, :, start : start + count]
                    pool.swapaxes(1, 2)[places] = rows.swapaxes(0, 1)

    def _grow(self, request: _Request, count: int) -> tuple[int, slice] | tuple[Array, Array]:
        """Make room for `count` more tokens, and return their pages and their slots."""
        self._own_last_page(request)
        start, end = request.length, request.length + count
        first_page, first_slot = divmod(start, self._page_size)
        while len(request.pages) < self._pages_for(end):
            request.pages.append(self._take_page())
        request.length = end
        if first_slot + count <= self._page_size:  # as in decode, where arrays would cost the most
            return request.pages[first_page], slice(first_slot, first_slot + count)
        pages, slots = np.divmod(np.arange(start, end), self._page_size)
        return np.array(request.pages[first_page:])[pages - first_page], slots

    def attend(
        self, requests: int | Sequence[int], q: Any, *, causal: bool = True, **options: Any
    ) -> Any:
        """`attention` for each request's newest tokens, whose K and V were appended first.

        q is (requests, heads, tokens, dim), or packed, and `options` are those of `attention`. The
        keys of a `mask` or `bias` must fill the pages of the longest request.
        """
        batch, layout = self._batch(requests), options.get("layout") or "bhsd"
        counts: Sequence[int] = [0] * len(batch)  # if q has the wrong axes, `attention` will say so
        if layout == "thd":
            offsets = foreign.to_numpy(options.get("cu_seqlens_q"))
            counts = self._packed_lengths("cu_seqlens_q", offsets, "q", len(q), batch)
        elif (shape := np.shape(q))[:1] != (len(batch),):
            raise ArgumentError(f"q must have a batch of {len(batch)}, one for each request")
        elif len(shape) == 4:
            counts = [shape[1 if layout == "bshd" else 2]] * len(batch)
        if options.get("q_len") is not None:
            counts = arguments.per_batch("q_len", foreign.to_numpy(options["q_len"]), len(batch))
        for request, count in zip(batch, counts, strict=True):
            if causal and "past_len" not in options and request.length < count:
                raise ArgumentError(
                    f"q has {count} tokens, more than a request holds; `append` first"
                )
        stored = self.arguments(requests, layout=layout)
        return attention(q, **stored, causal=causal, **{"past_len": "end", **options})

    def arguments(self, requests: int | Sequence[int], *, layout: str = "bhsd") -> dict[str, Any]:
        """The keywords of `attention` that describe these requests' keys and values.

        They are `k`, `v`, `page_table`, `kv_len` and the descales, for the oracle or for a kernel
        of your own. The arrays are views of the cache, and hold until it next changes.
        """
        batch = self._batch(requests)
        table = np.zeros(
            (len(batch), max((len(each.pages) for each in batch), default=0)), np.int64
        )
        for row, request in zip(table, batch, strict=True):
            row[: len(request.pages)] = request.pages
        found: dict[str, Any] = {"page_table": table, "kv_len": [each.length for each in batch]}
        pools = {
            name: pool if layout == "bhsd" else pool.swapaxes(1, 2)
            for name, pool in self._pools.items()
        }
        for name, format in self._formats.items():
            found[name] = pools[name]
            found[f"{name}_descale"] = pools.get(f"{name}_scales", format.descale)
        if self._latent:
            found["v"], found["v_descale"] = found["k"][..., : self._v_dim], found["k_descale"]
            if (format := self._formats["k"]).blocks > 1:
                found["v_descale"] = found["k_descale"][
                    ..., : format.blocks * self._v_dim // format.dim
                ]
        return found

    def _packed_lengths(
        self, name: str, offsets: Any, operand: str, rows: int, batch: list[_Request]
    ) -> list[int]:
        counts = sequences.packed_lengths(name, offsets, operand, rows)
        if len(counts) != len(batch):
            raise ArgumentError(f"{name} has {len(counts)} sequences, for {len(batch)} requests")
        return counts

    def _request(self, name: int) -> _Request:
        if arguments.integer("a request", name) not in self._requests:
            raise ArgumentError(f"there is no request {name}; it was freed, or never made by `new`")
        return self._requests[name]

    def _batch(self, requests: Any) -> list[_Request]:
        are_several = type(requests) is list or (type(requests) is not int and np.ndim(requests))
        return [self._request(name) for name in (requests if are_several else [requests])]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _pages_needed(self, batch: list[_Request], counts: list[int]) -> int:
        """The free pages that appending takes: the new ones, and copies of the shared ones."""
        needed = 0
        holders: dict[int, int] = {}  # of a page, once the requests so far have left it
        for request, count in zip(batch, counts, strict=True):
            needed += self._pages_for(request.length + count) - len(request.pages)
            # A request writes into a part-filled last page, and must first have its own copy.
            # If all that hold the page write, the last of them keeps the original.
            if count and request.length % self._page_size:
                page = request.pages[-1]
                holders[page] = holders.get(page, self._holders[page]) - 1
                needed += holders[page] > 0
        return needed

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
