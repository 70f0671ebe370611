"""The probes of what serving engines add: ragged batches, ALiBi, chosen keys and small caches.

Each of these options also meets every size and every other option, in covering.py.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import ALL_FORMATS, CACHE_FORMATS, F32
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes import patterns
from attnladder.reference.oracle.probes.addresses import PAST_8_BITS, PAST_16_BITS
from attnladder.reference.oracle.probes.draft import Draft, Pattern, Recipe
from attnladder.reference.oracle.probes.families import ONE_HEAD, WEIGHTS
from attnladder.reference.oracle.probes.patterns import comb, many_at_once, shifted, spread

GROUPED = (6, 2, 2)
# The queries and the keys of each sequence.
BATCHES = {
    "two": ((2, 3), (5, 4)),
    "prefills": ((5, 70, 33), (5, 70, 33)),
    "whole-tiles": ((64, 128, 64), (128, 256, 64)),
    "tile-edges": ((63, 65, 1, 129), (129, 65, 64, 191)),
    "decodes": ((1, 1, 1, 1), (70, 1, 300, 17)),
    "drafts": ((4, 2, 4, 3), (70, 9, 600, 130)),
    "prefill-then-decodes": ((150, 1, 1, 1), (150, 33, 260, 2)),
    "decodes-then-prefill": ((1, 1, 70), (520, 40, 200)),
    "more-queries": ((70, 9, 20), (3, 40, 19)),
    "no-queries-first": ((0, 5, 0, 9), (30, 70, 8, 9)),
    "no-queries-last": ((9, 20, 0), (70, 20, 33)),
    "idle-decodes": ((0, 1, 0, 1), (0, 70, 0, 5)),
    "as-many-tokens-as-sequences": ((2, 0, 1), (20, 9, 70)),
    "no-keys": ((3, 5, 2), (0, 70, 0)),
    "one-is-long": ((1, 1, 1), (7, 4200, 130)),
}


def serving_probes(contract: Contract) -> Iterator[Recipe]:
    for feature in "varlen", "q_len":
        yield from _ragged(feature, contract)
    yield from _alibi()
    yield from _chosen_keys()
    yield from _small_caches(contract)
    yield from _latent()
    yield from _invariance(contract)


def _batch(name: str, feature: str, q_len: tuple[int, ...], kv_len: tuple[int, ...]) -> Recipe:
    uses = {"varlen": (q_len, kv_len)} if feature == "varlen" else {"q_len": q_len}
    queries = max(q_len) + 2 * (feature == "q_len")
    name = f"{feature}-{name}"
    return Recipe(name, queries, max(kv_len), WEIGHTS, uses, batch=len(q_len), dim=32)


def _with(recipe: Recipe, *features: str) -> Recipe:
    uses = {**dict.fromkeys(features), **recipe.uses}
    return replace(recipe, name="-".join([recipe.name, *features]), uses=uses)


def _ragged(feature: str, contract: Contract) -> Iterator[Recipe]:
    for name, lengths in BATCHES.items():
        base = _batch(name, feature, *lengths)
        yield base
        for others in ["causal"], ["window"], ["causal", "paged"], ["causal", "alibi"], ["kv_len"]:
            if feature == "q_len" or others != ["kv_len"]:
                yield _with(base, *others)
        if base.queries <= 9:  # a group's heads may then stand in for queries
            yield replace(base, name=f"{base.name}-grouped", heads=GROUPED)
            yield _with(replace(base, name=f"{base.name}-grouped", heads=GROUPED), "causal")
    mixed = _batch("mixed", feature, (3, 1, 18), (70, 40, 18))
    yield from (_with(mixed, other) for other in contract.option_features if other != feature)
    # The neighbour's keys would outweigh a sequence's own, and its values swamp them.
    yield replace(mixed, name=f"{mixed.name}-apart", inputs=(comb, _sequences_apart))
    yield replace(mixed, name=f"{mixed.name}-second-call", twice=True)
    yield replace(mixed, name=f"{mixed.name}-low-logits", inputs=(comb, shifted(-24)))

    counts = np.arange(PAST_8_BITS)
    many = _batch("many", feature, tuple(counts * 7 % 4), tuple(1 + counts * 5 % 19))
    yield from (replace(each, heads=ONE_HEAD, dim=16) for each in (many, _with(many, "causal")))
    for name, lengths in {
        "offsets-past-16-bits-in-k": ((2, 1, 3), (PAST_16_BITS, 70, 40)),
        "offsets-past-16-bits-in-q": ((PAST_16_BITS, 5, 3), (4, 9, 7)),
    }.items():
        yield replace(_batch(name, feature, *lengths), heads=ONE_HEAD, dim=16)
    if feature == "varlen":  # as when a captured graph pads the batch
        name, convention = f"{mixed.name}-spare-rows", "rows_after_last_sequence"
        yield replace(mixed, name=name, spare_rows=3, convention=convention)


def _sequences_apart(draft: Draft) -> None:
    draft.k *= np.resize([0.2, 4], draft.batch).reshape(-1, 1, 1, 1)


def _alibi() -> Iterator[Recipe]:
    shapes: list[tuple[int, int, int | str]] = [(5, 5, 0), (2, 9, "end"), (9, 70, 20)]
    shapes += [(70, 70, 0), (1, 300, "end"), (140, 200, "end"), (40, 9, "end"), (4, 2100, "any")]
    for queries, keys, past in shapes:
        base = Recipe(f"alibi-{queries}x{keys}", queries, keys, (comb,), {"alibi": None}, past, 2)
        yield from (base, _with(base, "causal"))
    base = Recipe("alibi", 9, 70, WEIGHTS, {"alibi": None}, batch=2)
    for other in "window", "kv_len", "paged", "scale", "softcap", "bias", "sinks", "descale":
        yield from (_with(base, other), _with(base, other, "causal"))
    for queries in 1, 7:
        yield replace(base, name=f"alibi-grouped-{queries}", queries=queries, heads=GROUPED)
    # Slope times position is huge here, though slope times distance is small for the keys that
    # count. A kernel that forms the first loses digits.
    far = Recipe("alibi-far", 2, PAST_16_BITS, (comb,), {"alibi": 0.7}, heads=ONE_HEAD, dim=16)
    yield from (far, _with(far, "causal"), replace(far, name="alibi-at-3000", keys=3000))


def _chosen_keys() -> Iterator[Recipe]:
    for queries, keys, count in [
        *[(1, 9, 1), (3, 9, 4), (5, 40, 64), (70, 200, 33), (2, 300, 128), (9, 600, 257)],
        *[(1, 5000, 2048), (2, PAST_16_BITS, 70)],
    ]:
        name, uses = f"chosen-{count}-of-{keys}", {"key_indices": count}
        base = Recipe(name, queries, keys, WEIGHTS, uses, "any", batch=2, dim=32)
        yield from (base, _with(base, "causal"), _with(base, "paged"))
    base = Recipe("chosen", 5, 400, WEIGHTS, {"key_indices": 200}, batch=2, dim=32)
    for other in "window", "kv_len", "mask", "bias", "alibi", "sinks", "block_scales":
        yield _with(base, other)
    for heads in GROUPED, (40, 2, 2):
        yield replace(base, name=f"chosen-heads-{heads[0]}", queries=2, heads=heads)
    for where in "first", "last", "middle", "nowhere", "some rows":
        name = f"chosen-none-{where.replace(' ', '-')}"
        yield replace(base, name=name, inputs=(comb, shifted(-30), _no_key(where)))
    yield replace(base, name="chosen-rising", inputs=(*WEIGHTS, _in_rising_order))
    few = replace(base, uses={"key_indices": 9})
    yield replace(few, name="chosen-garbage-unused", inputs=(patterns.garbage_in_unused,))
    for operand in "kv":
        inputs, convention = (patterns.nan_in_unused(operand),), f"nan_in_unused_{operand}"
        yield replace(few, name=f"chosen-nan-in-{operand}", inputs=inputs, convention=convention)


def _no_key(where: str) -> Pattern:
    """Where the -1s stand in each list. Whole tiles of it then hold no key."""

    def pattern(draft: Draft) -> None:
        lists = draft.options["key_indices"] = draft.full_lists()
        place = np.arange(lists.shape[3]) / lists.shape[3]
        absent = {
            "first": place < 0.7,
            "last": place > 0.1,
            "middle": (place > 0.1) & (place < 0.9),
            "nowhere": False,
            "some rows": np.arange(draft.queries)[:, None] % 3 == 1 % draft.queries,
        }[where]
        np.copyto(lists, -1, where=absent)

    return pattern


def _in_rising_order(draft: Draft) -> None:
    draft.options["key_indices"].view(np.uint32).sort(3)  # as unsigned numbers the -1s come last


def _small_caches(contract: Contract) -> Iterator[Recipe]:
    for size in contract.limits.block_sizes or ("token", 32, 16):
        uses = {"block_scales": size}
        for queries, keys, dim in (2, 3, 64), (1, 300, 128), (70, 150, 96), (1, 2100, 64):
            name = f"blocks-of-{size}-{queries}x{keys}"
            base = Recipe(name, queries, keys, (spread(2),), uses, batch=2, dim=dim)
            yield from (base, _with(base, "paged"))
        base = Recipe(f"blocks-of-{size}", 5, 70, WEIGHTS, uses, batch=2)
        yield replace(base, name=f"{base.name}-grouped", heads=GROUPED)
        yield replace(base, name=f"{base.name}-v-dim", dim=128, v_dim=64)
        yield replace(base, name=f"{base.name}-outliers", inputs=(_outliers,))
        yield from (_with(base, other) for other in ("softcap", "bias", "sinks", "window"))
        for layout in "sliced", "stepped", "bshd":
            strides = dict.fromkeys(("k_descale", "v_descale"), layout)
            yield replace(base, name=f"{base.name}-strides-{layout}", strides=strides)
        for operand in "kv":  # a scale that was never written
            yield replace(
                _with(base, "kv_len"),
                name=f"{base.name}-nan-in-{operand}",
                inputs=(patterns.nan_in_unused(operand),),
                convention=f"nan_in_unused_{operand}",
            )
    if contract.kv_dtype in CACHE_FORMATS:
        yield Recipe("every-value", 2, 4, (patterns.flat, _every_value), heads=(4, 4, 4))


def _outliers(draft: Draft) -> None:
    """Scales that differ by thousands from key to key, and from block to block."""
    draft.v *= 2.0 ** draft.rng.integers(-8, 5, (*draft.v.shape[:3], 1))
    factors = 2.0 ** draft.rng.integers(-5, 6, -(-draft.k.shape[3] // 32)).repeat(32)
    draft.k *= factors[: draft.k.shape[3]]
    draft.q /= factors[: draft.k.shape[3]]


def _every_value(draft: Draft) -> None:
    dtype = draft.contract.kv_dtype
    count = 256 if ALL_FORMATS[dtype].largest > 6 else 16
    values = np.arange(count, dtype=np.uint8).view(dtype).astype(F32)
    draft.v[...] = np.resize(values, draft.v[:, :, :1].shape)


def _latent() -> Iterator[Recipe]:
    """DeepSeek's sizes, with all of its heads or with one device's share of them."""
    for heads, queries, keys in (128, 1, 700), (16, 1, 2100), (8, 2, 130), (20, 4, 70), (4, 70, 70):
        name, counts = f"latent-{heads}x{queries}x{keys}", (heads, 1, 1)
        base = Recipe(name, queries, keys, (many_at_once,), {"latent": None}, batch=2, heads=counts)
        base = replace(base, dim=576, v_dim=512)
        yield from (base, _with(base, "causal"), _with(base, "causal", "paged", "scale"))
    yield Recipe("latent-small", 3, 9, (spread(2),), {"latent": None})


def _invariance(contract: Contract) -> Iterator[Recipe]:
    """Kernels choose their splits and tiles by the batch's size and by its longest sequence."""
    uses, inputs = {"batch_invariant": None}, (spread(2), _cancelling_pairs)
    for batch, queries, keys in (
        (2, 3, 70),
        (3, 70, 300),
        (5, 1, 2100),
        (40, 1, 1100),
        (300, 1, 520),
    ):
        name = f"invariant-{batch}x{queries}x{keys}"
        base = Recipe(name, queries, keys, inputs, uses, batch=batch, dim=32)
        yield from (base, _with(base, "causal"), _with(base, "kv_len"), _with(base, "paged"))
    for name in "drafts", "prefill-then-decodes", "decodes-then-prefill", "one-is-long":
        q_len, kv_len = BATCHES[name]
        for feature in "varlen", "q_len":
            base = replace(_batch(name, feature, q_len, kv_len), inputs=inputs)
            yield from (_with(base, *uses), _with(base, "causal", *uses))
    uneven = {**uses, "kv_len": (300, 8300, 1100)}
    yield Recipe("invariant-beside-a-long-one", 1, 8300, inputs, uneven, batch=3, dim=32)
    every = Recipe("invariant", 2, 1100, inputs, uses, batch=9, dim=32)
    yield from (_with(every, other) for other in contract.option_features)
    yield replace(every, name="invariant-grouped", queries=1, heads=(8, 1, 1), dim=128)
    # Each option may have a decode kernel of its own, which splits only where there is much work.
    decodes = Recipe("invariant-decodes", 1, 1100, inputs, uses, batch=40, dim=32)
    for other in contract.option_features:
        setting = decodes.keys if other == "key_indices" else None
        yield replace(decodes, name=f"{decodes.name}-{other}", uses={**uses, other: setting})
    yield replace(decodes, name="invariant-one-head", keys=4000, batch=16, heads=(1, 1, 1), dim=128)


def _cancelling_pairs(draft: Draft) -> None:
    """Each key has a twin whose value is opposite in every other channel.

    The output there is nothing but rounding, so another order of the sums shows even in bf16.
    """
    for batch, band in enumerate(draft.bands()):
        half = band.kv_len // 2
        twins = half + draft.rng.permutation(half)
        draft.k[batch][:, twins] = draft.k[batch, :, :half]
        draft.v[batch][:, twins, ::2] = -draft.v[batch, :, :half, ::2]
