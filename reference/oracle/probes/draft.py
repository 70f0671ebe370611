"""From a probe's recipe to a case that fits the kernel's contract."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attnladder.reference.core.band import Band
from attnladder.reference.core.errors import ArgumentError, RefusalError
from attnladder.reference.core.formats import CACHE_FORMATS, F16, F32, F64, FORMATS, FP8, Array
from attnladder.reference.core.options import BLOCK_SCALES
from attnladder.reference.core.scores import chosen
from attnladder.reference.oracle.case import Case, Shape
from attnladder.reference.oracle.contract import FEATURES, POSITIONED, Contract, Limits
from attnladder.reference.oracle.probes.storing import in_blocks, store
from attnladder.reference.oracle.strides import LAYOUTS, Strides, layouts_of
from attnladder.reference.problem import Problem

LONGEST_SQUARE = 1100  # where M must equal N, a long row would cost N squared
LONGEST_LIST = 2048  # of chosen keys, unless a probe asks for more

Pattern = Callable[["Draft"], None]


@dataclass(frozen=True)
class Recipe:
    """A probe, in the sizes that it would like to have. A contract's limits may change them."""

    name: str
    queries: int = 35
    keys: int = 131
    inputs: tuple[Pattern, ...] = ()  # applied in turn to normal Q, K and V
    # The features to turn on, each with its setting. None picks a setting at random.
    uses: Mapping[str, Any] = field(default_factory=dict)
    past: int | str = "end"  # `past_len`: a number, "end", or "any", which is drawn at random
    batch: int = 1
    heads: tuple[int, int, int] = (2, 2, 2)  # of Q, K and V
    dim: int = 64
    v_dim: int | None = None
    lse: bool = True  # ask for it, if the kernel has it
    strides: Strides = "contiguous"
    convention: str | None = None  # as in `Case`
    statistical: bool = False  # as in `Case`
    period: int | None = None  # as in `Case`
    twice: bool = False  # follows a call of the same shapes, with other values
    spare_pages: int = 0  # so many unused pages come first in the pool
    spare_rows: int = 0  # as in `Case`
    grad_out: "Callable[[Draft], Array] | None" = None  # with one, it probes the backward pass

    def suits(self, contract: Contract) -> bool:
        """Whether the kernel has the features and takes the strides that this probe needs."""
        q_heads, k_heads, v_heads = self.heads
        needs = set(self.uses)
        if q_heads != k_heads or k_heads != v_heads:
            needs.add("gqa" if k_heads == v_heads else "v_heads")
        if self.v_dim not in (None, self.dim):
            needs.add("v_dim")
        layouts = layouts_of(self.strides).values()
        return needs <= contract.features and all(
            contract.limits.strides in LAYOUTS[layout] for layout in layouts
        )

    def shape(self, limits: Limits) -> Shape:
        """The sizes nearest to this probe's that the limits allow."""
        paged = "paged" in self.uses or "paged" in limits.always
        page_size = self._page_size(limits) if paged else 1
        keys = min(self.keys, max(self.queries, LONGEST_SQUARE)) if limits.square else self.keys
        heads, head_size_near = self.heads, limits.head_size_near
        if "latent" in self.uses or "latent" in limits.always:  # which all the heads share
            heads, head_size_near = (heads[0], 1, 1), limits.latent_size_near
        return Shape(
            min(self.batch, limits.max_batch or self.batch),
            *limits.heads_near(heads),
            *limits.lengths_near(self.queries, keys, page_size),
            *head_size_near(self.dim, self.v_dim or self.dim),
            page_size,
            self.spare_pages + self.batch * -(-keys // page_size) if paged else 0,
        )

    def _page_size(self, limits: Limits) -> int:
        wanted = self.uses.get("paged") or 16
        longest = min(limits.max_keys or wanted, (limits.square and limits.max_queries) or wanted)
        fitting = max(longest - longest % limits.page_multiple, 1)
        return limits.page_size_near(min(wanted, fitting))

    def case(self, contract: Contract, seed: int) -> Case:
        rng = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        case = Draft(self, contract, rng).finish()
        return replace(case, earlier=Draft(self, contract, rng).finish()) if self.twice else case


class Draft:
    """A case in the making. Patterns edit `q`, `k`, `v` and `options`; `finish` rounds them."""

    def __init__(self, recipe: Recipe, contract: Contract, rng: np.random.Generator) -> None:
        self.recipe, self.contract, self.rng = recipe, contract, rng
        self.uses = {**dict.fromkeys(contract.limits.always), **recipe.uses}
        if "paged" in self.uses:
            self.uses.setdefault("kv_len", None)
        shape = recipe.shape(contract.limits)
        self.batch, self.heads = min(shape.batch, recipe.period or shape.batch), shape.heads
        self.queries, self.keys, self.page_size = shape.queries, shape.keys, shape.page_size
        self.dim, self.v_dim = shape.dim, shape.v_dim

        # In a latent cache, the patterns of logits get only the channels that V does not.
        own = max(self.dim - self.v_dim, 1) if "latent" in self.uses else self.dim
        self.q = self.normal(self.batch, self.heads, self.queries, own) * (self.dim / own) ** 0.5
        self.k = self.normal(self.batch, shape.k_heads, self.keys, own)
        self.v = self.normal(self.batch, shape.v_heads, self.keys, self.v_dim)
        self.precision = contract.precision
        if (self.precision.probs or contract.dtype) == F16:
            # Probes read out weights that are subnormal in f16. A sound kernel may round those
            # after dividing by the sum, as JAX does.
            self.precision = replace(self.precision, normalised_probs=True)
        self.bias_dtype = F32 if contract.dtype in FP8 else contract.dtype
        self.options: dict[str, Any] = {}
        self.spare_k, self.spare_v = 8.0, 100.0  # what unused pages hold
        self.spare_page = 0  # what unused entries of the page table hold
        self.shares_page_0 = False
        self.shared_pages = 0  # every sequence begins with so many of the first one's pages
        self._choose_lengths()
        self._choose_scores()
        self._choose_serving_options()
        for pattern in recipe.inputs:
            pattern(self)

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, F64 if self.contract.dtype == F64 else F32)

    def setting(self, feature: str, otherwise: Any) -> Any:
        return otherwise if self.uses[feature] is None else self.uses[feature]

    @property
    def scale(self) -> float:
        return float(self.options.get("scale", self.dim**-0.5))

    def bands(self) -> list[Band]:
        return Problem(self.q, self.k, self.v, **self.options).bands

    def unused_keys(self) -> Array:
        """(B, 1, N, 1), True outside the range that a batch's queries see."""
        unused = np.ones((self.batch, 1, self.keys, 1), bool)
        for batch, band in enumerate(self.bands()):
            used = band.keys_for(range(self.queries))
            unused[batch, :, used.start : used.stop] = False
        if "key_indices" in self.options:
            lists = self.options["key_indices"].reshape(self.batch, 1, -1)
            unused |= ~chosen(lists, range(self.keys))[..., None]
        return unused

    def _choose_lengths(self) -> None:
        rng, options, alignment = self.rng, self.options, self.contract.limits.alignment
        positioned = not POSITIONED.isdisjoint(self.uses)
        is_ragged = "varlen" in self.uses or "q_len" in self.uses
        per_batch = "batch_past_len" in self.contract.features or (is_ragged and alignment == "end")
        q_len = np.full(self.batch, self.queries, np.int32)
        kv_len = np.full(self.batch, self.keys, np.int32)
        if "varlen" in self.uses:
            q_len, kv_len = options["q_len"], options["kv_len"] = self._packed_lengths()
        elif "q_len" in self.uses:
            drawn = rng.integers(self.queries // 2, self.queries + 1, self.batch)
            q_len = options["q_len"] = self._counts(self.setting("q_len", drawn), self.queries)
            q_len[0] += not q_len.any()
        if "kv_len" in self.uses and "varlen" not in self.uses:
            drawn = rng.integers(self.keys // 2 + 1, self.keys + 1, self.batch)
            kv_len = self._counts(self.setting("kv_len", drawn), self.keys)
            if positioned and alignment == "end" and not per_batch:
                kv_len[:] = kv_len[-1]  # one past_len has to suit every batch
            options["kv_len"] = kv_len
        if "causal" in self.uses:
            options["causal"] = True
        if "window" in self.uses:
            drawn = rng.integers(0, self.keys // 2 + 2, 2)
            left, right = self.setting("window", drawn.tolist())
            if self.contract.limits.window_sides == "left":
                left, right = right if left is None else left, None
            options["window"] = left, right
        if positioned:
            past = {"start": 0, "end": "end"}.get(alignment, self.recipe.past)
            if isinstance(past, str):
                anywhere = rng.integers(0, max(self.keys - self.queries, 0) + 4, self.batch)
                past = kv_len - q_len if past == "end" else anywhere
            past = np.full(self.batch, past, np.int32)
            options["past_len"] = past if per_batch else int(past.min())

    def _counts(self, wanted: Any, most: int, multiple: int = 1) -> Array:
        """A length for each batch."""
        least = 0 if self.contract.limits.empty_rows else 1
        counts = -(-np.resize(wanted, self.batch).clip(least) // multiple) * multiple
        return np.asarray(counts.clip(max=most), np.int32)

    def _packed_lengths(self) -> tuple[Array, Array]:
        """By default the last sequence has the probe's sizes, and the others are shorter."""
        limits = self.contract.limits
        # Two calls in the same buffers must have as many tokens, so they share this generator.
        rng = np.random.default_rng(self.keys) if self.recipe.twice else self.rng
        shares = np.append(rng.random((2, self.batch - 1)), [[1], [1]], axis=1)
        queries, keys = np.ceil([[self.queries], [self.keys]] ** shares)
        queries, keys = self.setting("varlen", (queries, keys))
        if self.uses["varlen"] is None and self.uses.get("kv_len") is not None:
            keys = self.uses["kv_len"]
        q_len = self._counts(queries, self.queries, limits.query_multiple)
        kv_len = self._counts(keys, self.keys, 1 if "paged" in self.uses else limits.key_multiple)
        if limits.square:
            q_len = kv_len = self._counts(kv_len, self.keys, limits.lengths_near(1, 1)[0])
        order = self.rng.permutation(self.batch) if self.recipe.twice else np.arange(self.batch)
        return q_len[order], kv_len[order]

    def _choose_scores(self) -> None:
        rng, options, contract = self.rng, self.options, self.contract
        if "mask" in self.uses:
            options["mask"] = rng.random(self._over_scores("mask")) < 0.7
        if "bias" in self.uses:
            options["bias"] = 2 * self.normal(*self._over_scores("bias"))
        if "softcap" in self.uses:
            options["softcap"] = self.setting("softcap", float(rng.choice([2, 5, 30])))
        if "scale" in self.uses:
            options["scale"] = self.setting("scale", float(self.scale * rng.uniform(0.4, 2.5)))
        if "sinks" in self.uses:  # by default, about as heavy as all the keys together
            sinks = self.setting("sinks", math.log(self.keys)) + 1.5 * self.normal(self.heads)
            options["sinks"] = sinks.astype(F32)
        if "descale" in self.uses:
            only_a_cache = contract.dtype != contract.kv_dtype and contract.dtype not in FP8
            for name in "kv" if only_a_cache else "qkv":
                shape = getattr(self, name).shape[:2]
                options[f"{name}_descale"] = rng.uniform(0.4, 1.8, shape).astype(F32)

    def _choose_serving_options(self) -> None:
        if "alibi" in self.uses:  # by default gentle enough for the furthest keys still to count
            shape = (self.batch, self.heads)[int(self.rng.integers(2)) :]
            steepest = self.setting("alibi", min(1, 12 / max(self.queries, self.keys)))
            self.options["alibi"] = (steepest * 8 ** -self.rng.random(shape)).astype(F32)
        if "key_indices" in self.uses:
            lists = self.full_lists()
            self.options["key_indices"] = np.where(self.rng.random(lists.shape) < 0.1, -1, lists)

    def full_lists(self) -> Array:
        """`key_indices` in a random order, with -1 only where the keys have run out."""
        count = self.setting("key_indices", min(-(-2 * self.keys // 3), LONGEST_LIST))
        heads = self.k.shape[1] if self.rng.random() < 0.6 else 1
        keys = np.arange(max(self.keys, count), dtype=np.int32)
        keys[self.keys :] = -1
        every = np.broadcast_to(keys, (self.batch, heads, self.queries, len(keys)))
        return np.ascontiguousarray(self.rng.permuted(every, axis=3)[..., :count])

    def _over_scores(self, feature: str) -> tuple[int, ...]:
        """The shape of a mask or bias, whose setting names the axes that are not broadcast."""
        sizes = {"b": self.batch, "h": self.heads, "m": self.queries, "n": self.keys}
        return tuple(sizes[axis] if axis in self.setting(feature, "bhmn") else 1 for axis in sizes)

    def _scatter_into_pages(self) -> None:
        pages = self.keys // self.page_size
        # Page 0 and one other stay spare.
        table = 1 + self.rng.permutation(self.batch * pages + 1)[1:].reshape(self.batch, pages)
        if self.shares_page_0:
            table[:, pages // 3] = 0
        table[:, : self.shared_pages] = table[0, : self.shared_pages]
        first = self.recipe.spare_pages

        def pool(cache: Array, spare: float) -> Array:
            _, heads, _, dim = cache.shape
            whole = spare * self.normal(table.size + 2, heads, self.page_size, dim)
            whole[table] = cache.reshape(self.batch, heads, pages, -1, dim).swapaxes(1, 2)
            return whole

        self.k, self.v = pool(self.k, self.spare_k), pool(self.v, self.spare_v)
        unused = np.arange(pages) * self.page_size >= self.options["kv_len"][:, None]
        table = np.where(unused, self.spare_page, first + table)
        self.options["page_table"] = table.astype(np.int32)

    def _join_latent(self) -> None:
        """Put V in front of K, and before Q channels that add about 1 to each logit with it."""
        size = np.median(np.linalg.norm(np.nan_to_num(self.v.astype(F64)), axis=3))
        factor = min(1 / max(abs(self.scale) * size, 1e-30), 32)
        is_flat = ~self.q.any(3, keepdims=True)
        front = np.where(is_flat, 0, factor * self.normal(*self.q.shape[:3], self.v_dim))
        self.q = np.concatenate([front, self.q], axis=3)[..., : self.dim]
        self.k = np.concatenate([self.v, self.k], axis=3)[..., : self.dim]

    def _store_cache(self) -> None:
        """Round K and V, and give them their scales."""
        dtype, options = self.contract.kv_dtype, self.options
        width = self._block_width() if BLOCK_SCALES in self.uses else None
        for name in "kv":
            values, descale = getattr(self, name), f"{name}_descale"
            if width is not None:
                own_width = values.shape[3] if width == "token" else int(width)
                values, options[descale] = in_blocks(values, dtype, own_width, self.rng)
            elif descale in options and dtype in CACHE_FORMATS:  # spread them over the format
                factor = 2.0 ** math.floor(math.log2(CACHE_FORMATS[dtype].largest / 3))
                values, options[descale] = values * factor, options[descale] / F32.type(factor)
            setattr(self, name, store(values, dtype))
        if "latent" in self.uses:
            self.v = self.k[..., : self.v_dim]
            if (scales := options.get("k_descale")) is not None:
                blocks = None if width in (None, "token") else self.v_dim // int(width or 1)
                options["v_descale"] = scales[..., :blocks]

    def _block_width(self) -> int | str:
        sizes = self.contract.limits.block_sizes or ("token", 32, 16)
        both = math.gcd(self.dim, self.v_dim)
        fitting = [size for size in sizes if isinstance(size, str) or both % size == 0]
        if not fitting:
            raise ArgumentError(
                f"none of limits.block_sizes divides the head sizes {self.dim} and {self.v_dim}"
            )
        wanted = self.uses[BLOCK_SCALES]
        return wanted if wanted in fitting else fitting[int(self.rng.integers(len(fitting)))]

    def _put_spare_pages_first(self) -> None:
        spare = [(self.recipe.spare_pages, 0), *3 * [(0, 0)]]
        self.k, self.v = np.pad(self.k, spare), np.pad(self.v, spare)
        for name in FEATURES[BLOCK_SCALES] if BLOCK_SCALES in self.uses else ():
            self.options[name] = np.pad(self.options[name], spare)

    def _fitted(self, grad_out: Array) -> Array:
        """In the output's format, and halved as a loss scaler would until dP and its sums fit."""
        dtype = self.precision.output or self.contract.dtype
        longest_v = np.linalg.norm(np.nan_to_num(self.v.astype(F64)), axis=3).max()
        longest = np.linalg.norm(grad_out, axis=3).max() * max(longest_v, 1)
        excess = 16 * longest / min(FORMATS[dtype].largest, FORMATS[self.contract.dtype].largest)
        return store(grad_out / 2.0 ** math.ceil(math.log2(max(excess, 1))), dtype)

    def finish(self) -> Case:
        recipe, contract, options = self.recipe, self.contract, self.options
        if "latent" in self.uses:
            self._join_latent()
        if "paged" in self.uses:
            self._scatter_into_pages()
        self._store_cache()
        if "paged" in self.uses:
            self._put_spare_pages_first()
        if "bias" in options:
            options["bias"] = options["bias"].astype(self.bias_dtype)
        if "lse" in self.uses or (recipe.lse and "lse" in contract.features):
            options["return_lse"] = True
        for feature in self.uses.keys() - {
            "varlen"
        }:  # or a kernel that ignores a new option would pass
            if FEATURES[feature] and options.keys().isdisjoint(FEATURES[feature]):
                raise RefusalError(f"the probes have no values for the feature {feature!r} yet")
        grad_out = None if recipe.grad_out is None else self._fitted(recipe.grad_out(self))
        case = Case(
            recipe.name,
            store(self.q, contract.dtype),
            self.k,
            self.v,
            options,
            self.precision,
            recipe.strides,
            recipe.convention,
            recipe.statistical,
            contract.limits.empty_rows,
            grad_out=grad_out,
            packed="varlen" in self.uses,
            spare_rows=recipe.spare_rows,
            latent="latent" in self.uses,
            invariant="batch_invariant" in self.uses and recipe.period is None,
        )
        if recipe.period is None:
            return case
        repeated = case.select(batches=range(recipe.shape(contract.limits).batch))
        return replace(repeated, period=self.batch if len(repeated.q) > self.batch else None)
