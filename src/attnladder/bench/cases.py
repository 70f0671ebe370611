"""What is timed: shapes, options, and the work that each needs."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, F16, F32, Array, DType
from attnladder.reference.core.formats import short_name as dtype_name
from attnladder.reference.core.quantization import quantize
from attnladder.reference.problem import Problem


@dataclass(frozen=True)
class Case:
    name: str
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False  # the last query stands at the last key
    batch: int = 1
    dtype: DType = F32
    kv_dtype: DType = F32
    layout: Literal["bhsd", "bshd", "sliced"] = "bhsd"
    extra: Literal["mask", "bias", "softcap", "peaked", "subnormal", "alibi"] | None = None
    window: int | None = None  # how many earlier keys a query sees
    kv_len: int | None = None
    page_size: int | None = None
    backward: bool = False  # time the backward pass alone
    sequences: tuple[tuple[int, int], ...] = ()  # the queries and keys of each, packed end to end
    chosen: int | None = None  # how many of the keys each query has in its list
    quantized: str | None = None  # how K and V are stored, with block scales
    latent_dim: int | None = None  # V is K's first so many channels
    threads: int | None = None  # in place of the run's
    baseline: "Case | None" = None  # time `cpu` on that case, in place of the peers

    def varied(self, change: str, **fields: Any) -> "Case":
        return replace(self, name=f"{self.name}/{change}", **fields)

    def against_itself(self, change: str, **fields: Any) -> "Case":
        return self.varied(change, baseline=self, **fields)


@dataclass(frozen=True)
class Inputs:
    arrays: tuple[Array, Array, Array]
    options: dict[str, Any]
    grad_out: Array | None = None  # for a backward pass

    def problem(self) -> Problem:
        return Problem(*self.arrays, **self.options)


SQUARE = Case("square", 1, 1, 4096, 4096, 64)
PREFILL = Case("prefill", 12, 2, 1024, 1024, 128, causal=True)
PREFIX = Case("prefix", 14, 2, 256, 4096, 64, causal=True)
DECODE = Case("decode", 12, 2, 1, 1024, 128)
LONG_DECODE = Case("long-decode", 32, 8, 1, 32768, 128)
TINY = Case("tiny", 14, 2, 4, 16, 64, causal=True)
LADDER = Case("ladder", 4, 2, 1024, 1024, 64, causal=True)  # small enough for the slowest rung
TILE_CASES = [SQUARE, PREFILL, PREFIX, DECODE]


def _on_one_thread(case: Case) -> Case:
    return case.varied("threads", baseline=case.varied("1-thread", threads=1))


def _variants() -> list[Case]:
    """One change each, timed against `cpu` without the change."""
    return [
        *(PREFILL.against_itself(dtype_name(x), dtype=x, kv_dtype=x) for x in (F16, BF16)),
        *(
            LONG_DECODE.against_itself(dtype_name(x), kv_dtype=x)
            for x in (F16, BF16, E4M3FN, E4M3FNUZ, E5M2)
        ),
        *(
            case.against_itself("paged", page_size=16)
            for case in (PREFILL, PREFIX, DECODE, LONG_DECODE)
        ),
        PREFIX.against_itself("window-1024", window=1023),
        PREFIX.against_itself("window-256", window=255),
        LONG_DECODE.against_itself("half-full", kv_len=16384),
        SQUARE.against_itself("10x-length", queries=40960, keys=40960),
        _on_one_thread(PREFILL),
        _on_one_thread(Case("one-head-prefill", 1, 1, 4096, 4096, 128, causal=True)),
        _on_one_thread(Case("one-head-decode", 8, 1, 1, 32768, 128)),
    ]


def _sweep() -> list[Case]:
    """Where a kernel tuned on a few shapes tends to fall off a cliff."""
    chunk = Case("chunk", 8, 8, 1, 2048, 128, causal=True)
    grouped = Case("grouped-chunk", 16, 4, 1, 2048, 64, causal=True)
    medium = Case("medium", 8, 8, 512, 512, 64)
    step = Case("step", 16, 4, 1, 4096, 64)
    cases = [
        case.varied(f"{queries}-queries", queries=queries)
        for case in (chunk, grouped)
        for queries in (1, 2, 3, 4, 5, 8, 12, 13, 16, 17, 24, 32, 33, 48, 49, 64)
    ]
    for case in medium, step:
        cases += [case.varied(f"dim-{dim}", dim=dim) for dim in (32, 64, 80, 96, 128, 192, 256)]
        cases += [case.varied(layout, layout=layout) for layout in ("bshd", "sliced")]
        extras = "mask", "bias", "softcap", "peaked", "subnormal"
        cases += [case.varied(extra, extra=extra) for extra in extras]
    for length in 4, 8, 16, 32, 64, 128:
        cases.append(Case(f"batch/length-{length}", 8, 8, length, length, 64, batch=4096 // length))
    return [*cases, Case("batch/decode", 8, 2, 1, 64, 64, batch=256)]


def _backward() -> list[Case]:
    cases = [
        Case("square", 2, 2, 2048, 2048, 64),
        PREFILL,
        Case("gpt2", 12, 12, 1024, 1024, 64, causal=True, batch=2),
        Case("small", 4, 4, 256, 256, 32, causal=True, batch=12),
    ]
    return [replace(case, name=f"backward/{case.name}", backward=True) for case in cases]


def _serving() -> list[Case]:
    sequences = (*((1, 512 + 48 * index) for index in range(32)), (256, 256), (384, 1024))
    queries, keys = map(sum, zip(*sequences, strict=True))
    short_decode = replace(LONG_DECODE, name="decode-2048", keys=2048)
    return [
        Case("packed", 16, 4, queries, keys, 128, causal=True, sequences=sequences),
        PREFILL.against_itself("alibi", extra="alibi"),
        replace(DECODE, causal=True).against_itself("alibi", extra="alibi"),
        replace(LONG_DECODE, name="top-2048", keys=65536, chosen=2048, baseline=short_decode),
        *(LONG_DECODE.against_itself(name, quantized=name) for name in ("int8", "mxfp4", "nvfp4")),
        Case("mla-decode", 128, 1, 1, 4096, 576, latent_dim=512),
    ]


SUITES = {
    "main": [SQUARE, PREFILL, PREFIX, DECODE, LONG_DECODE, TINY],
    "variants": _variants(),
    "sweep": _sweep(),
    "backward": _backward(),
    "serving": _serving(),
    "bf16": [
        replace(case, name=f"bf16/{case.name}", dtype=BF16, kv_dtype=BF16)
        for case in (SQUARE, PREFILL, PREFIX, DECODE, LONG_DECODE)
    ],
}


def select(names: list[str]) -> list[Case]:
    """A name is a suite, a case, or the start of some cases' names up to a slash, as "medium/"."""
    every = [case for suite in SUITES.values() for case in suite]
    chosen = []
    for name in names:
        family = name.endswith("/")
        matches = SUITES.get(name) or [
            case for case in every if case.name == name or (family and case.name.startswith(name))
        ]
        if not matches:
            families = dict.fromkeys("".join(case.name.partition("/")[:2]) for case in every)
            raise ArgumentError(
                f"there is no case {name!r}; choose a suite ({', '.join(SUITES)}), "
                f"or one of {', '.join(families)}"
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def build(case: Case) -> Inputs:
    rng = np.random.default_rng(0)
    q = rng.standard_normal((case.batch, case.heads, case.queries, case.dim), np.float32)
    k, v = rng.standard_normal((2, case.batch, case.kv_heads, case.keys, case.dim), np.float32)
    options: dict[str, Any] = {}
    if case.causal:
        options |= {"causal": True, "past_len": (case.kv_len or case.keys) - case.queries}
    if case.window is not None:
        options["window"] = (case.window, None)
    if case.kv_len is not None:
        options["kv_len"] = case.kv_len

    match case.extra:
        case "mask":
            options["mask"] = rng.random((case.queries, case.keys)) < 0.7
        case "bias":
            options["bias"] = rng.standard_normal((case.heads, case.queries, case.keys), np.float32)
        case "softcap":
            options["softcap"] = 30.0
        case "peaked":  # logits spread so far that exp gives subnormals
            q *= 30
        case "subnormal":  # probs times V does
            v *= 1e-37
        case "alibi":
            options["alibi"] = 2 ** (-8 * np.arange(1, case.heads + 1) / case.heads)
    q = q.astype(case.dtype, copy=False)
    k, v = (cache.astype(case.kv_dtype, copy=False) for cache in (k, v))

    if case.chosen:
        orders = rng.random((case.batch, case.kv_heads, case.queries, case.keys)).argsort()
        options["key_indices"] = orders[..., : case.chosen].astype(np.int32)
    if case.quantized:
        per = "token" if case.quantized == "int8" else "tensor"
        k, options["k_descale"] = quantize(k, case.quantized, per=per)
        v, options["v_descale"] = quantize(v, case.quantized, per=per)
    if case.latent_dim:
        v = k[..., : case.latent_dim]
    if case.sequences:
        q, k, v = (array[0].swapaxes(0, 1).copy() for array in (q, k, v))
        offsets = np.cumsum([(0, 0), *case.sequences], axis=0).T
        options |= dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=True))
        options |= {"layout": "thd", "past_len": "end"}
    if case.page_size:
        order = rng.permutation(case.batch * case.keys // case.page_size)
        k, v = (_as_pages(cache, case.page_size)[order] for cache in (k, v))
        options["page_table"] = order.argsort().reshape(case.batch, -1)
        options.setdefault("kv_len", case.keys)
    if case.layout == "bshd":
        q, k, v = (array.swapaxes(1, 2).copy() for array in (q, k, v))
        options["layout"] = "bshd"
    elif case.layout == "sliced":  # as if cut from a fused projection
        q, k, v = (np.tile(array, 3)[..., case.dim : 2 * case.dim] for array in (q, k, v))
    grad_out = rng.standard_normal(q.shape, np.float32).astype(q.dtype) if case.backward else None
    return Inputs((q, k, v), options, grad_out)


def _as_pages(cache: Array, page_size: int) -> Array:
    batch, heads, _, dim = cache.shape
    pages = cache.reshape(batch, heads, -1, page_size, dim).swapaxes(1, 2)
    return pages.reshape(-1, heads, page_size, dim)


def flops(problem: Problem) -> int:
    """Two for each multiply-add of both products, over the (query, key) pairs in the band."""
    pairs = 0
    for kv_len, lowest, highest, q_len, *_ in problem.bands:
        query = np.arange(q_len)
        seen = np.minimum(query + highest + 1, kv_len) - np.maximum(query + lowest, 0)
        pairs += int(seen.clip(0, _most_keys(problem)).sum())
    return 2 * pairs * problem.heads * (problem.dim + problem.v_dim)


def bytes_moved(problem: Problem) -> int:
    """The least traffic: Q, the output, and the keys in use, once each."""
    seen = (len(band.keys_for(range(band.q_len))) for band in problem.bands)
    keys = sum(min(count, problem.queries * _most_keys(problem)) for count in seen)
    is_latent = np.may_share_memory(problem.k, problem.v) and problem.v_dim < problem.dim
    stored = problem.k, None if is_latent else problem.v, problem.k_scales, problem.v_scales
    per_key = sum(x.shape[1] * x.shape[3] * x.itemsize for x in stored if x is not None)
    per_row = problem.dim * problem.q.itemsize + problem.v_dim * problem.out_dtype.itemsize
    return int(keys * per_key + sum(band.q_len for band in problem.bands) * problem.heads * per_row)


def _most_keys(problem: Problem) -> int:
    """That one query sees."""
    return problem.keys if problem.key_indices is None else problem.key_indices.shape[3]
