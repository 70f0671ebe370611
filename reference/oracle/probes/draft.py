"""From a probe's recipe to a case that fits the kernel's contract."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attnladder.reference.core.band import Band
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.formats import F16, F32, F64, FORMATS, FP8, Array, DType
from attnladder.reference.oracle.case import Case, Shape
from attnladder.reference.oracle.contract import FEATURES, POSITIONED, Contract, Limits
from attnladder.reference.oracle.strides import LAYOUTS, Strides, layouts_of
from attnladder.reference.problem import Problem

LONGEST_SQUARE = 1100  # where M must equal N, a long row would cost N squared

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
        return Shape(
            min(self.batch, limits.max_batch or self.batch),
            *limits.heads_near(self.heads),
            *limits.lengths_near(self.queries, keys, page_size),
            *limits.head_size_near(self.dim, self.v_dim or self.dim),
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

        self.q = self.normal(self.batch, self.heads, self.queries, self.dim)
        self.k = self.normal(self.batch, shape.k_heads, self.keys, self.dim)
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
        return unused

    def _choose_lengths(self) -> None:
        rng, options, alignment = self.rng, self.options, self.contract.limits.alignment
        positioned = not POSITIONED.isdisjoint(self.uses)
        per_batch = "batch_past_len" in self.contract.features
        kv_len = np.full(self.batch, self.keys, np.int32)
        if "kv_len" in self.uses:
            drawn = rng.integers(self.keys // 2 + 1, self.keys + 1, self.batch)
            least = 0 if self.contract.limits.empty_rows else 1
            kv_len[:] = np.resize(self.setting("kv_len", drawn), self.batch).clip(least, self.keys)
            if positioned and alignment == "end" and not per_batch:
                kv_len[:] = kv_len[-1]  # one past_len has to suit every batch
            options["kv_len"] = kv_len
        if "causal" in self.uses:
            options["causal"] = True
        if "window" in self.uses:
            drawn = rng.integers(0, self.keys // 2 + 2, 2)
            options["window"] = self.setting("window", tuple(drawn.tolist()))
        if positioned:
            past = {"start": 0, "end": "end"}.get(alignment, self.recipe.past)
            if isinstance(past, str):
                anywhere = rng.integers(0, max(self.keys - self.queries, 0) + 4, self.batch)
                past = kv_len - self.queries if past == "end" else anywhere
            past = np.full(self.batch, past, np.int32)
            options["past_len"] = past if per_batch else int(past.min())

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
            return np.pad(_store(whole, self.contract.kv_dtype), [(first, 0), *3 * [(0, 0)]])

        self.k, self.v = pool(self.k, self.spare_k), pool(self.v, self.spare_v)
        unused = np.arange(pages) * self.page_size >= self.options["kv_len"][:, None]
        table = np.where(unused, self.spare_page, first + table)
        self.options["page_table"] = table.astype(np.int32)

    def _fitted(self, grad_out: Array) -> Array:
        """In the output's format, and halved as a loss scaler would until dP and its sums fit."""
        dtype = self.precision.output or self.contract.dtype
        longest_v = np.linalg.norm(np.nan_to_num(self.v.astype(F64)), axis=3).max()
        longest = np.linalg.norm(grad_out, axis=3).max() * max(longest_v, 1)
        excess = 16 * longest / min(FORMATS[dtype].largest, FORMATS[self.contract.dtype].largest)
        return _store(grad_out / 2.0 ** math.ceil(math.log2(max(excess, 1))), dtype)

    def finish(self) -> Case:
        recipe, contract, options = self.recipe, self.contract, self.options
        if "paged" in self.uses:
            self._scatter_into_pages()
        if "bias" in options:
            options["bias"] = options["bias"].astype(self.bias_dtype)
        if "lse" in self.uses or (recipe.lse and "lse" in contract.features):
            options["return_lse"] = True
        for feature in self.uses:  # or a kernel that ignores a new option would pass
            if FEATURES[feature] and options.keys().isdisjoint(FEATURES[feature]):
                raise RefusalError(f"the probes have no values for the feature {feature!r} yet")
        grad_out = None if recipe.grad_out is None else self._fitted(recipe.grad_out(self))
        case = Case(
            recipe.name,
            _store(self.q, contract.dtype),
            _store(self.k, contract.kv_dtype),
            _store(self.v, contract.kv_dtype),
            options,
            self.precision,
            recipe.strides,
            recipe.convention,
            recipe.statistical,
            contract.limits.empty_rows,
            grad_out=grad_out,
        )
        if recipe.period is None:
            return case
        repeated = case.select(batches=range(recipe.shape(contract.limits).batch))
        return replace(repeated, period=self.batch if len(repeated.q) > self.batch else None)


def _store(values: Array, dtype: DType) -> Array:
    if values.dtype == dtype and dtype not in (F32, F64):
        return values  # a pool of pages, which is stored already
    largest = min(FORMATS[dtype].largest, FORMATS[F32].largest)
    return values.clip(-largest, largest).astype(dtype, copy=False)
