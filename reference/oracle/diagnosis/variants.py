"""Calls that differ from a given one in one respect: an option, a size, or the values."""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.core.options import BLOCK_SCALES, OPTIONS
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import FEATURES, Limits
from attnladder.reference.oracle.probes.storing import store

# Options.


def simpler(case: Case, limits: Limits) -> Iterator[tuple[str, Case]]:
    """The call with one thing taken away, and words for that, such as "without causal"."""
    features, options = case.features - set(limits.always), case.options
    for name, keywords in FEATURES.items():
        needed_by_pages = name == "kv_len" and "page_table" in options
        if name in features and keywords and not needed_by_pages:
            yield f"without {name}", _without(case, name)
    if "latent" in features:
        yield "without latent, when V is a copy", replace(case, latent=False)
    if features & {"gqa", "v_heads"} and not case.latent:
        heads = range(case.shape.heads)
        of_k, of_v = ([*map(read, heads)] for read in (case.problem.k_head, case.problem.v_head))
        ungrouped = case.select(heads=(heads, of_k, of_v))
        yield "without gqa, when each head has its own copy of K and V", ungrouped
    if "window" in options and None not in options["window"]:
        left, right = options["window"]
        yield "with the window open on the left", _with(case, window=(None, right))
        yield "with the window open on the right", _with(case, window=(left, None))
    for name in case.layouts:
        others = {other: how for other, how in case.layouts.items() if other != name}
        yield f"with {name} contiguous", replace(case, strides=others)


def equivalent(case: Case) -> Iterator[tuple[str, Case]]:
    """The same problem, stated in another way."""
    if None in case.options.get("window", ()):
        beyond = case.shape.queries + case.shape.keys + max(map(abs, case.problem.past_len))
        window = tuple(beyond if side is None else side for side in case.options["window"])
        yield f"with window={window}, which hides the same keys", _with(case, window=window)


def _with(case: Case, **options: object) -> Case:
    return replace(case, options={**case.options, **options})


def _without(case: Case, feature: str) -> Case:
    keywords, is_paged = {*FEATURES[feature]}, "page_table" in case.options
    block_scales = FEATURES[BLOCK_SCALES] if BLOCK_SCALES in case.features else ()
    if feature == "descale":
        keywords -= {*block_scales}
    if feature == "varlen":  # every sequence is then as long as the longest
        case, keywords = replace(case, packed=False), {"q_len"} if is_paged else {"q_len", "kv_len"}
    options = {name: value for name, value in case.options.items() if name not in keywords}
    if not any(OPTIONS[name].needs_position for name in options.keys() & OPTIONS):
        options.pop("past_len", None)
    if feature != "paged":
        return replace(case, options=options)

    def gathered(pool: Array) -> Array:
        """Its pages, as an ordinary cache."""
        pages = pool.take(case.options["page_table"], 0, mode="clip").swapaxes(1, 2)
        return np.asarray(pages.reshape(*pages.shape[:2], case.shape.keys, -1))

    options |= {name: gathered(options[name]) for name in block_scales}
    return replace(case, k=gathered(case.k), v=gathered(case.v), options=options)


# Sizes.


class Size(StrEnum):
    """A size that can be changed while the others stay. Its value is the word for it."""

    BATCH = "batches"
    GROUPS = "KV heads"
    GROUP = "query heads for each KV head"
    QUERIES = "queries"
    KEYS = "keys"

    def of(self, case: Case) -> int:
        shape = case.shape
        groups = math.gcd(shape.k_heads, shape.v_heads)
        return {
            Size.BATCH: shape.batch,
            Size.GROUPS: groups,
            Size.GROUP: shape.heads // groups if shape.k_heads == shape.v_heads else 1,
            Size.QUERIES: shape.queries,
            Size.KEYS: shape.keys,
        }[self]

    def step(self, case: Case, limits: Limits) -> int:
        """The kernel takes only multiples of this."""
        if self == Size.QUERIES:  # where M must equal N, the queries are cut with the keys
            return case.shape.queries if limits.square else limits.query_multiple
        if self == Size.KEYS:
            return limits.lengths_near(1, 1, case.shape.page_size)[1]
        return 1

    def keep(self, case: Case, kept: range, limits: Limits) -> Case:
        """The call with only these entries. A range that is too long repeats some of them."""
        head_counts = case.shape.heads, case.shape.k_heads, case.shape.v_heads
        groups = Size.GROUPS.of(case)
        match self:
            case Size.BATCH:
                return case.select(batches=kept)
            case Size.GROUPS:
                sizes = [count // groups for count in head_counts]
                return case.select(heads=tuple(range(kept.start * n, kept.stop * n) for n in sizes))
            case Size.GROUP:
                firsts = range(0, case.shape.heads, self.of(case))
                return case.select(heads=([first + head for first in firsts for head in kept],))
            case Size.QUERIES:
                return case.select(queries=kept)
            case Size.KEYS:
                return case.select(keys=kept, queries=kept if limits.square else None)


def within(case: Case, limits: Limits) -> Case | None:
    """The call with its queries placed as the kernel wants them, or None if it is ruled out."""
    shape, kv_len = case.shape, case.options.get("kv_len")
    lengths = shape.queries, shape.keys
    if limits.lengths_near(*lengths, shape.page_size) != lengths:
        return None
    if shape.batch > (limits.max_batch or math.inf) or shape.heads > (limits.max_heads or math.inf):
        return None
    if kv_len is not None and not limits.empty_rows and not np.all(kv_len):
        return None
    if limits.window_sides == "left" and case.options.get("window", (0, None))[1] is not None:
        return None
    q_len = case.options.get("q_len", shape.queries)
    if not np.any(q_len) or (case.latent and shape.k_heads > 1):
        return None
    if not limits.empty_rows and not np.all(q_len):
        return None
    if limits.alignment == "any" or "past_len" not in case.options:
        return case
    end = np.subtract(case.problem.kv_len or (shape.keys,) * shape.batch, q_len)
    past_len = (end * (limits.alignment == "end")).astype(np.int32)
    return _with(case, past_len=past_len if "batch_past_len" in case.features else int(past_len[0]))


# Values.


def with_ordinary_logits(case: Case, seed: int, head_size: tuple[int, int] | None = None) -> Case:
    """Q and K drawn anew from a normal distribution, in the same head size (D, Dv) or another."""
    dim, v_dim = head_size or (case.shape.dim, case.shape.v_dim)
    rng = np.random.default_rng(seed)
    q = 2 * rng.standard_normal((*case.q.shape[:3], dim), F32)
    k = rng.standard_normal((*case.k.shape[:3], dim), F32)
    v = case.v.take(range(v_dim), 3, mode="wrap")
    if v_dim < case.shape.v_dim:  # V may be sparse, so fold it, or some keys would not show at all
        padded = np.pad(case.v.astype(F32), [*3 * [(0, 0)], (0, -case.shape.v_dim % v_dim)])
        v = _stored(padded.reshape(*v.shape[:3], -1, v_dim).mean(3), like=v)
    grad_out = None if case.grad_out is None else case.grad_out.take(range(v_dim), 3, mode="wrap")
    q, k = q.astype(case.q.dtype), store(k, case.k.dtype)
    return replace(case, q=q, k=k, v=v, grad_out=grad_out, period=None)


def with_fresh_values(case: Case, rng: np.random.Generator) -> Case:
    """Other numbers of the same kind, so that what the probe aimed at is still there."""
    k = case.k.astype(F64)
    k += 0.5 * k.std(2, keepdims=True) * rng.standard_normal(k.shape)
    v = case.v[..., rng.permutation(case.shape.v_dim)]
    per_head = {
        name: _stored(array * rng.uniform(0.7, 1.3, array.shape), like=array)
        for name, array in case.arrays.items()
        if name in (*FEATURES["descale"], *FEATURES["sinks"]) and array.ndim < 4 and not case.latent
    }
    return replace(_with(case, **per_head), k=_stored(k, like=case.k), v=v, period=None)


def _stored(values: Array, like: Array) -> Array:
    """Unlike `store`, this keeps an infinite sink."""
    return np.where(np.isinf(values), values, store(values, like.dtype)).astype(like.dtype)
