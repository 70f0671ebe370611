"""The options of an attention call, each defined once.

All that lists options takes its list from here: the checks in `Problem`, the signature and the
docstring of `attention`, the table in docs/reference.md, and the features of the oracle and of the
adapters. A rung names the options that it implements, and so refuses any that is added later.
"""

# ruff: noqa: RUF009  (`_option` returns a dataclass field)

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypedDict

from attnladder.reference.core import arguments, sequences
from attnladder.reference.core.config import NO_SETTINGS, Config, checked_config
from attnladder.reference.core.formats import Array, DType, float_dtype


class Sizes(NamedTuple):
    """What an option is checked against."""

    batch: int
    heads: int
    queries: int  # of the longest sequence, as is `keys`
    keys: int  # of a paged cache: as many as a row of the page table can hold
    k_heads: int
    v_heads: int
    q_lengths: list[int]  # of each sequence: `queries` and `keys`, unless the batch is packed
    k_lengths: list[int]

    @property
    def scores(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.keys


@dataclass(frozen=True, kw_only=True)
class Option:
    meaning: str
    """Its entry in the docs."""
    check: Callable[[Any, Sizes], Any]
    """From the caller's value to the one that `Problem` holds, or to None if that means "off"."""
    default: Any = None
    """What the signature of `attention` shows. Passing None is the same as leaving it out."""
    feature: str | None = None
    """The name under which `attnladder.check` probes it."""
    axes: str = ""
    """If it is an array, what each axis counts, so that `check` can cut a failing call down: b
    batches, m queries, n keys, p a page table's columns, i the places in a list, and h, K and V the
    heads of Q, K and V."""
    needs_position: bool = False
    """Its meaning depends on where the queries stand, so a call or a probe must say `past_len`."""
    for_every_rung: bool = False
    """No rung has to declare it, because it does not change the formula."""


def _option(*, absent: Any = None, **definition: Any) -> Any:
    """A field of `Options`, which holds `absent` unless the option is given."""
    return field(default=absent, metadata={"option": Option(**definition)})


@dataclass(init=False, repr=False, eq=False)
class Options:
    """The table. `Problem` inherits each entry as an attribute, with the type that is shown."""

    scale: float = _option(
        meaning="Multiplies `q.k`. The default is `1 / sqrt(D)`.",
        check=lambda value, sizes: arguments.finite_number("scale", value),
        feature="scale",
    )
    causal: bool = _option(
        meaning="Query `i` sees the keys `j <= i + past_len`.",
        check=lambda value, sizes: arguments.flag("causal", value) or None,
        default=False,
        absent=False,
        feature="causal",
        needs_position=True,
    )
    past_len: tuple[int, ...] = _option(
        meaning="Query `i` stands at `i + past_len` among the keys: an int, one for each batch, or "
        '"end", which is the count of valid keys less that of queries. It may be negative. '
        "`causal`, `window` and `alibi` need it, because libraries disagree on the default, unless "
        "each sequence has as many queries as keys and there is no `kv_len`.",
        check=lambda value, sizes: arguments.query_positions(value, sizes.batch),
        axes="b",
    )
    kv_len: tuple[int, ...] | None = _option(
        meaning="The count of valid keys: an int, or one for each batch.",
        check=lambda value, sizes: sequences.valid_counts("kv_len", value, sizes.k_lengths, "keys"),
        feature="kv_len",
        axes="b",
    )
    window: arguments.Window | None = _option(
        meaning="`(left, right)` keeps `-left <= j - (i + past_len) <= right`. None leaves a side "
        "open.",
        check=lambda value, sizes: arguments.window_sides(value),
        feature="window",
        needs_position=True,
    )
    mask: Array | None = _option(
        meaning="Boolean, broadcast to `(B, H, M, N)`. True keeps a key.",
        check=lambda value, sizes: arguments.mask_view(value, sizes.scores),
        feature="mask",
        axes="bhmn",
    )
    bias: Array | None = _option(
        meaning="Added to the scores after the cap, broadcast to `(B, H, M, N)`. `-inf` hides a "
        "key.",
        check=lambda value, sizes: arguments.bias_view(value, sizes.scores),
        feature="bias",
        axes="bhmn",
    )
    softcap: float = _option(
        meaning="Scores become `softcap * tanh(score / softcap)`. 0 is off.",
        check=lambda value, sizes: arguments.score_cap(value) or None,
        absent=0.0,
        feature="softcap",
    )
    sinks: Array | None = _option(
        meaning="`(H,)`: one more logit for each head, neither scaled nor capped. It counts in the "
        "denominator and in lse, and has no value.",
        check=lambda value, sizes: arguments.sink_logits(value, sizes.heads),
        feature="sinks",
        axes="h",
    )
    q_descale: Array | None = _option(
        meaning="Stored Q times this is the real Q: a scalar, or 2-D and broadcast to `(B, H)`.",
        check=lambda x, sizes: arguments.descale_view("q_descale", x, sizes.batch, sizes.heads),
        feature="descale",
        axes="bh",
    )
    k_descale: Array | None = _option(
        meaning="The same for K, with `(B, Hk)`. Or block scales: K's own shape, with a last axis "
        "of `blocks`, each of which covers `D / blocks` adjacent channels.",
        check=lambda x, sizes: arguments.descale_view("k_descale", x, sizes.batch, sizes.k_heads),
        feature="descale",
        axes="bK",
    )
    v_descale: Array | None = _option(
        meaning="The same for V, with `(B, Hv)`.",
        check=lambda x, sizes: arguments.descale_view("v_descale", x, sizes.batch, sizes.v_heads),
        feature="descale",
        axes="bV",
    )
    page_table: Array | None = _option(
        meaning="`(B, pages)` of indices. k and v are then `(all pages, heads, page size, dim)`, "
        "`kv_len` is required, and entries past it are ignored.",
        check=lambda value, sizes: arguments.page_table_copy(value, sizes.batch),
        feature="paged",
        axes="bp",
    )
    layout: str = _option(
        meaning='"bshd" swaps axes 1 and 2 of q, k, v, out and block scales. With "thd" those are '
        "`(tokens, heads, dim)` and lse is `(H, tokens)`, except that pages stay as in `bshd`.",
        check=lambda value, sizes: value,  # it was checked with q, whose shape depends on it
        default="bhsd",
        absent="bhsd",
        feature="varlen",
        for_every_rung=True,
    )
    out_dtype: DType = _option(
        meaning="The default is Q's dtype, f16 where Q is FP8, and f64 on the rung `exact`. "
        "A result beyond an FP8 format saturates at its largest value.",
        check=lambda value, sizes: float_dtype(value, "out_dtype"),
        for_every_rung=True,
    )
    threads: int | None = _option(
        meaning="The most threads that the rung `cpu` may use.",
        check=lambda value, sizes: arguments.positive_integer("threads", value),
        for_every_rung=True,
    )
    config: Config = _option(
        meaning="An `al.Config(qk=, pv=)` of two `al.Product(instruction=, block_q=, block_kv=)`: "
        "the matrix instruction and tile sizes of each product. A rung honours it or refuses it.",
        check=lambda value, sizes: checked_config(value),
        absent=NO_SETTINGS,
        for_every_rung=True,  # `Rung.limits` judges the settings themselves
    )
    q_len: tuple[int, ...] | None = _option(
        meaning="The count of valid queries: an int, or one for each batch. The rows after them "
        "give out 0 and lse `-inf`.",
        check=lambda value, sizes: sequences.valid_counts(
            "q_len", value, sizes.q_lengths, "queries"
        ),
        feature="q_len",
        axes="b",
    )
    cu_seqlens_q: tuple[int, ...] | None = _option(
        meaning='`(B + 1,)`, for "thd": sequence `b` is the rows `cu[b]:cu[b + 1]`, and may be '
        "empty. `M` is the longest. Rows outside them all give out 0 and lse `-inf`.",
        check=lambda value, sizes: sequences.offsets("cu_seqlens_q", value),
        feature="varlen",
    )
    cu_seqlens_k: tuple[int, ...] | None = _option(
        meaning="The same for K and V. With a `page_table`, `kv_len` takes its place.",
        check=lambda value, sizes: sequences.offsets("cu_seqlens_k", value),
        feature="varlen",
    )
    alibi: Array | None = _option(
        meaning="Slopes, `(H,)` or `(B, H)`. Adds `-slope * abs(j - (i + past_len))` where `bias` "
        "is added.",
        check=lambda value, sizes: arguments.alibi_slopes(value, sizes.batch, sizes.heads),
        feature="alibi",
        axes="bh",
        needs_position=True,
    )
    key_indices: Array | None = _option(
        meaning="`(B, 1 or Hk, M, count)`: the distinct keys that each query may see, in any "
        "order, with -1 for none. The other masks still apply.",
        check=lambda value, sizes: sequences.sorted_key_indices(
            value, (sizes.batch, sizes.k_heads, sizes.queries), sizes.keys
        ),
        feature="key_indices",
        axes="bKmi",
    )


class Keywords(TypedDict, total=False):
    """The same names with the types that a caller may pass, for editors and type checkers."""

    scale: float | None
    causal: bool
    past_len: Any
    kv_len: Any
    window: arguments.Window | None
    mask: Any
    bias: Any
    softcap: float | None
    sinks: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any
    page_table: Any
    layout: str
    out_dtype: Any
    threads: int | None
    config: Config | None
    q_len: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    alibi: Any
    key_indices: Any


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}
# A descale of K or V that has its cache's axes is another thing to implement, under this name.
BLOCK_SCALES = "block_scales"
POSITIONAL_OPTIONS = frozenset(name for name, option in OPTIONS.items() if option.needs_position)

# For each feature that shows in a call's keywords, those keywords: "paged" is ("page_table",).
OPTION_FEATURES: dict[str, tuple[str, ...]] = {
    option.feature: tuple(name for name in OPTIONS if OPTIONS[name].feature == option.feature)
    for option in OPTIONS.values()
    if option.feature
}
