"""The rubric of `paged_serving`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.merge import merge as exact_merge
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.assignments.rubrics import tiling
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Student, Wrong

LARGEST_SPLIT = 2048  # keys
MOST_BYTES = 3 << 19
NO_PAGE = 1 << 30  # in a table past its request's end. Unlike -1, it cannot be read by accident


class Batch:
    """Requests of so many (queries, keys), in shuffled pages. What is unused has scales of NaN."""

    def __init__(
        self,
        seed: int,
        lengths: Sequence[tuple[int, int]],
        *,
        heads: tuple[int, int] = (6, 2),
        dim: int = 16,
        page_size: int = 16,
        spare_pages: int = 3,
        sharpness: float = 1,
    ) -> None:
        rng = np.random.default_rng([seed, *np.ravel(lengths)])
        queries, self.kv_lens = np.array(lengths).T
        self.cu_seqlens = np.r_[0, queries.cumsum()]
        self.q = sharpness * rng.standard_normal((queries.sum(), heads[0], dim), F32)
        needed = -(-self.kv_lens // page_size)
        shape = needed.sum() + spare_pages, page_size, heads[1]
        pools = rng.integers(-127, 128, (2, *shape, dim), np.int8)
        scales = np.full((2, *shape), np.nan, F32)
        self.cache = pools[0], scales[0], pools[1], scales[1]
        self.tables = np.full((len(lengths), needed.max() + 1), NO_PAGE)
        self.tables[np.arange(needed.max() + 1) < needed[:, None]] = rng.permutation(shape[0])[
            : needed.sum()
        ]
        for request, kv_len in enumerate(self.kv_lens):
            drawn = rng.uniform(0.005, 0.03, (2, kv_len, heads[1]))
            scales[:, *self._slots(request, range(kv_len))] = drawn

    @property
    def arguments(self) -> list[Array]:
        return [self.q, self.cu_seqlens, *self.cache, self.tables, self.kv_lens]

    def rows(self, request: int) -> slice:
        return slice(*self.cu_seqlens[request : request + 2])

    def past_len(self, request: int) -> int:
        return int(self.kv_lens[request] - len(self.q[self.rows(request)]))

    def case(self, request: int, keys: range, **options: Any) -> Case:
        """One request over some of its keys, as plain attention on the values that are stored."""
        where = self._slots(request, keys)
        k_pool, k_scales, v_pool, v_scales = (each[where] for each in self.cache)
        k, v = k_pool * k_scales[..., None], v_pool * v_scales[..., None]
        options |= {"causal": True, "past_len": self.past_len(request) - keys.start}
        q, k, v = map(_heads_first, (self.q[self.rows(request)], k, v))
        return Case("request", q, k, v, options)

    def require_right(self, returned: Any, preface: str = "") -> None:
        out = judging.as_array(returned, "the result", self.q.shape)
        for request, kv_len in enumerate(self.kv_lens):
            if len(rows := out[self.rows(request)]):
                what = (
                    f"{preface}request {request}, which has {len(rows)} queries and {kv_len} keys"
                )
                _require_close(self.case(request, range(kv_len)), _heads_first(rows), what)

    def _slots(self, request: int, keys: range) -> tuple[Array, Array]:
        place, slot = np.divmod(np.array(keys, int), self.cache[0].shape[1])
        return self.tables[request, place], slot


def _heads_first(array: Array) -> Array:
    return array.swapaxes(0, 1)[None]


def _require_close(case: Case, returned: Any, what: str) -> None:
    trial = Subject(lambda *args, **options: returned).try_on(case)
    if trial.fault:
        hint = "The indices there are [0, head, query, channel]"
        if any(np.isnan(result).any() for result in trial.results.values()):
            hint += ". NaN may come from an unused slot, or from a query that sees no key"
        raise Wrong(f"{what}: {trial.detail}\n{hint}")
    if trial.conventions:
        raise Wrong(f"{what}: a query that sees none of the keys must have out 0 and lse -inf")


def store(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for page_size, length, count in (16, 0, 3), (16, 13, 40), (4, 8, 1), (5, 7, 8), (16, 4000, 2):
        table = rng.permutation((length + count) // page_size + 4)
        pool = rng.integers(-127, 128, (len(table), page_size, 3, 64), np.int8)
        scales = rng.uniform(1, 2, pool.shape[:3]).astype(F32)
        x = rng.standard_normal((count, 3, 64), F32) * 10 ** rng.uniform(-3, 3, (count, 3, 1))
        x, before = x.astype(F32), (pool.copy(), scales.copy())
        x[-1, 1] = 0
        reply = student.call("store", pool, scales, table, length, x, writes=(0, 1), traced=True)
        pool, scales = reply.written
        position = length + np.arange(count)
        where = table[position // page_size], position % page_size

        step = np.abs(x).max(2, keepdims=True).astype(F64) / 127
        hint = (
            f"It was to write {count} tokens after {length}, in pages of {page_size}. Each head of "
            "each token has its own scale, max(abs(x)) / 127, and values are rounded to nearest"
        )
        found = pool[where] * scales[where][..., None].astype(F64)
        judging.require_close(found, x, "what is stored for x", hint, 0.5001 * step)
        for old, new in zip(before, (pool, scales), strict=True):
            old[where] = new[where]
            if not np.array_equal(old, new):
                raise Wrong(f"it changes slots other than those of the new tokens\n{hint}")
    hint = "To add two tokens, touch two slots: leave the request's earlier tokens where they are"
    return judging.require_at_most(reply.counts["peak_bytes"], 128 << 10, "peak bytes", hint)


def split(student: Student, seed: int) -> str:
    def call(batch: Batch, keys: range, watch: bool = False) -> int:
        args = batch.q, *batch.cache, batch.tables[0], batch.past_len(0), keys.start, keys.stop
        if watch:
            returned, reads = _watched(student, "attend_split", args, batch)
        else:
            returned, reads = student.call("attend_split", *args).returned, 0
        out, lse = judging.as_tuple(returned, "out", "lse")
        out = judging.as_array(out, "out", batch.q.shape)
        lse = judging.as_array(lse, "lse", batch.q.shape[:2])
        what = f"with past_len={batch.past_len(0)} and the keys {keys.start} to {keys.stop - 1}"
        case = batch.case(0, keys, return_lse=True)
        _require_close(case, (_heads_first(out), _heads_first(lse)), what)
        return reads

    call(Batch(seed, [(1, 16)], heads=(1, 1)), range(16))
    for keys in range(75), range(21, 59), range(70, 75):  # only later queries see the last
        call(Batch(seed, [(9, 75)]), keys)
    call(Batch(seed, [(5, 33)], heads=(4, 4), dim=24, page_size=7, sharpness=60), range(3, 33))
    reads = call(Batch(seed, [(2, 4000)]), range(1600, 1920), watch=True)
    hint = "Read only the pages that hold the split's 320 keys"
    return judging.require_at_most(reads, 4 * 320, "tokens of K and V read", hint)


def merge(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for splits, offset, unseen, hint in (
        (3, 0, 0, "A split counts in proportion to its sum of weights, which is exp(lse)"),
        (1, 0, 0, "One split alone is the answer"),
        (4, 200, 0, "Each lse is near 200, where exp overflows unless the largest is taken off"),
        (4, -200, 0, "Each lse is near -200, where exp gives 0 unless the largest is taken off"),
        (2, 0, 0.5, "Some splits saw no key. Where none saw any, out is 0 and lse is -inf"),
    ):
        outs = rng.standard_normal((splits, 5, 6, 8), F32)
        lses = offset + 2 * rng.standard_normal(outs.shape[:3], F32)
        empty = rng.random(lses.shape) < unseen
        empty[:, 0, 0] = unseen > 0
        outs[empty], lses[empty] = 0, -np.inf
        out, lse = judging.as_tuple(student.call("merge", outs, lses).returned, "out", "lse")
        expected = exact_merge(list(outs[:, None].astype(F64)), list(lses[:, None].astype(F64)))
        judging.require_close(out, expected[0][0], "out", hint, 1e-4 * np.abs(outs).max(0))
        judging.require_close(lse, expected[1][0], "lse", hint, 1e-4)
    return "right on every set of splits"


def packed(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    drawn = [(int(m), int(m + past)) for m, past in rng.integers(0, (12, 90), (6, 2))]
    shared = Batch(seed, [(2, 50), (3, 41)])
    shared.tables[1, :2] = shared.tables[0, :2]
    batches = (
        Batch(seed, [(1, 20), (1, 3)]),
        Batch(seed, [(23, 23), (0, 40), (1, 1), (0, 0), (7, 64)], heads=(4, 1), dim=8),
        Batch(seed, drawn, heads=(3, 3), page_size=5, sharpness=60),
        Batch(seed, [(20, 2058), (1, 2500)], heads=(4, 2), page_size=24, sharpness=3),
        shared,
    )
    for batch in batches:
        batch.require_right(student.call("attend", *batch.arguments).returned)
    return f"right on {len(batches)} batches"


def _watched(student: Student, name: str, args: Sequence[Any], batch: Batch) -> tuple[Any, int]:
    pools = batch.cache[0], batch.cache[2]
    places = [place for place, arg in enumerate(args) if any(arg is pool for pool in pools)]
    sizes = dict.fromkeys(places, pools[0][0, 0].size)
    return tiling.watched(student, name, args, sizes, LARGEST_SPLIT + 2 * pools[0].shape[1])


_ONLY_IF_RIGHT = "work is counted only for a right result, and this is wrong for "


def traffic(student: Student, seed: int) -> str:
    batch = Batch(seed, [(1, 4500), (4, 1500), (0, 2500), (1, 40)], heads=(8, 2), spare_pages=300)
    returned, reads = _watched(student, "attend", batch.arguments, batch)
    batch.require_right(returned, _ONLY_IF_RIGHT)
    needed = 2 * int(batch.kv_lens[np.diff(batch.cu_seqlens) > 0].sum())
    hint = (
        f"The requests that have queries hold {needed:,}. Read each once, for all of its queries "
        "and for all the heads of a group"
    )
    return judging.require_at_most(reads, needed * 5 // 4, "tokens of K and V read", hint)


def memory(student: Student, seed: int) -> str:
    batch = Batch(seed, [(1, 32768)], heads=(16, 1), page_size=64)
    reply = student.call("attend", *batch.arguments, traced=True)
    batch.require_right(reply.returned, _ONLY_IF_RIGHT)
    hint = "The request's scores take 2 MiB, and so does its K in float32. Take the keys in splits"
    return judging.require_at_most(reply.counts["peak_bytes"], MOST_BYTES, "peak bytes", hint)


ASSIGNMENT = Assignment(
    "paged_serving.py",
    (
        *(Part(store, 2), Part(split, 2), Part(merge, 1)),
        *(Part(packed, 2), Part(traffic, 2), Part(memory, 1)),
    ),
)
