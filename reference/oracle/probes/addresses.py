"""Probes of a kernel's index arithmetic: strides, and numbers that outgrow a narrow integer."""

from collections.abc import Iterator
from dataclasses import replace

from attnladder.reference.oracle.contract import FEATURES, Contract
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.families import ONE_HEAD, WEIGHTS
from attnladder.reference.oracle.probes.patterns import comb, edges, same_along, spread
from attnladder.reference.oracle.strides import FAR_AXES, LAYOUTS

PAST_8_BITS = (1 << 8) + 5
PAST_16_BITS = (1 << 16) + 467
LONG_CONTEXT = (1 << 17) + 1003
LONGEST_CONTEXT = (1 << 20) + 1003
LONGEST_CACHE = 1 << 24  # elements of K, which shortens the longest context under a large head
LARGEST_POOL = 1 << 27  # elements of K, which leaves out the highest numbers of large pages
NEAR_LAYOUTS = "bshd", "sliced", "transposed", "stepped"


def in_usual_layouts(recipe: Recipe) -> Iterator[Recipe]:
    """The probe with Q, K and V as models pass them: transposed, sliced, and K and V expanded."""
    for layout in "bshd", "sliced":
        yield replace(recipe, name=f"{recipe.name}-strides-{layout}", strides=layout)
    yield replace(
        recipe,
        name=f"{recipe.name}-strides-expanded",
        inputs=(*recipe.inputs, same_along(1, "k", "v")),
        strides=dict.fromkeys("kv", "expanded"),
    )


def stride_probes(contract: Contract) -> Iterator[Recipe]:
    # A layout may pick another path, so each meets each option, with a last tile of one row.
    for feature in contract.option_features:
        tails = Recipe(f"tails-{feature}", 129, 257, WEIGHTS, {feature: None}, past=0, dim=32)
        yield from in_usual_layouts(tails)

    for layout in LAYOUTS:
        if layout not in ("contiguous", "expanded", "scalar"):
            base = Recipe(f"strides-{layout}", 5, 37, (spread(2),), batch=3, strides=layout)
            base = _long_enough(base, layout)
            yield base
            yield replace(base, name=f"{base.name}-paged", uses={"paged": None})

    # One array at a time, so that a kernel cannot use another's strides for it.
    for layout in NEAR_LAYOUTS:
        for name in "qkv":
            base = Recipe(f"strides-{name}-{layout}", 5, 70, (spread(2),), batch=2)
            base = replace(base, strides={name: layout})
            yield base
            yield replace(base, name=f"{base.name}-decode", queries=1, keys=600, dim=32)
            yield replace(base, name=f"{base.name}-paged", uses={"paged": None})
    for feature in "mask", "bias":
        for layout in *NEAR_LAYOUTS, *FAR_AXES:
            base = Recipe(f"strides-{feature}-{layout}", 5, 70, WEIGHTS, {feature: None}, batch=3)
            yield _long_enough(replace(base, strides={feature: layout}), layout)
    for feature in "paged", "kv_len", "descale", "sinks":  # the small arrays are often views too
        for layout in "sliced", "stepped":
            strides = dict.fromkeys(FEATURES[feature], layout)
            name = f"strides-of-{feature}-{layout}"
            yield Recipe(name, 3, 70, WEIGHTS, {feature: None}, batch=3, strides=strides)

    for axis, across in enumerate(("batches", "heads")):
        for names in ("q",), ("k", "v"), ("mask",), ("bias",):
            yield Recipe(
                f"strides-{names[0]}-expanded-over-{across}",
                *(5, 37, (spread(2), same_along(axis, *names))),
                {name: None for name in names if name in FEATURES},
                batch=2,
                strides=dict.fromkeys(names, "expanded"),
            )


def _long_enough(recipe: Recipe, layout: str) -> Recipe:
    """With five entries on a far axis, the last offset exceeds 2**32 but the stride does not."""
    if layout == "far":
        return replace(recipe, batch=5)
    return replace(recipe, heads=(5, 5, 5)) if layout == "far-heads" else recipe


def narrow_integer_probes(contract: Contract) -> Iterator[Recipe]:
    """Each length, position and index, taken past 8 or 16 bits, up to a serving engine's sizes."""
    long = Recipe("", 3, LONG_CONTEXT, (edges,), heads=ONE_HEAD, dim=16)
    dim = max(long.shape(contract.limits).dim, long.shape(contract.limits).v_dim)
    longest = min(LONGEST_CONTEXT, LONGEST_CACHE // dim + 1003)
    yield replace(long, name="longest-context", queries=2, keys=longest)
    if LONG_CONTEXT * dim > LONGEST_CACHE // 2:
        long = replace(long, keys=PAST_16_BITS)
    for feature in "causal", "mask", "bias":
        yield replace(long, name=f"{feature}-far", uses={feature: None})
    # So few queries may take a kernel's path for decoding, so its other path gets long rows too.
    prefill = replace(long, queries=33, keys=PAST_16_BITS)
    for feature in "causal", "mask", "bias":
        yield replace(prefill, name=f"{feature}-far-prefill", uses={feature: None})
    uses_pages = {"paged": None, "kv_len": prefill.keys - 2}
    yield replace(prefill, name="pages-far-prefill", uses=uses_pages)
    yield replace(long, name="window-far", uses={"window": (5, 1)})
    yield replace(long, name="window-far-and-wide", uses={"window": (PAST_16_BITS - 400, 0)})
    yield replace(long, name="kv-len-far", uses={"kv_len": long.keys - 2})
    # With pages of one key, the table's columns and its entries both pass 16 bits.
    yield replace(long, name="pages-far", uses={"paged": 1, "kv_len": long.keys - 2})
    for spare in (1 << 8), (1 << 15), (1 << 16):
        name, uses = f"page-numbers-past-{spare}", {"paged": 1}
        pooled = Recipe(name, 2, 40, WEIGHTS, uses, heads=ONE_HEAD, dim=16, spare_pages=spare)
        if spare * pooled.shape(contract.limits).page_size * dim <= LARGEST_POOL:
            yield pooled

    # A huge position or side needs no long row. In 8 or 16 bits these would be small ones.
    for power in 8, 15, 16, 20:
        huge, short = 1 << power, Recipe("", 5, 40, (comb,), heads=ONE_HEAD)
        yield replace(short, name=f"causal-at-{huge + 3}", uses={"causal": None}, past=huge + 3)
        uses_window = {"window": (huge + 2, huge + 1)}
        yield replace(short, name=f"window-of-{huge + 2}", uses=uses_window, past=9)
        name = f"window-of-{huge + 2}-at-{huge + 21}"
        yield replace(short, name=name, uses=uses_window, past=huge + 21)

    tall = Recipe("many-queries", PAST_16_BITS, 9, (spread(2),), past=0, heads=ONE_HEAD, dim=8)
    yield tall
    for feature in "causal", "mask", "bias":
        yield replace(tall, name=f"many-queries-{feature}", uses={feature: None})

    wide = Recipe("", 1, 19, WEIGHTS, past="any", batch=PAST_8_BITS, heads=ONE_HEAD, dim=16)
    for feature in "causal", "kv_len", "paged", "mask", "bias", "descale":
        yield replace(wide, name=f"batch-{wide.batch}-{feature}", uses={feature: None})
    yield replace(wide, name=f"heads-{PAST_8_BITS}", batch=1, heads=(PAST_8_BITS,) * 3)
    # The batches repeat, so these are cheap to judge. A CUDA grid's y and z end at 65,535.
    yield replace(wide, name="batch-4101", keys=3, batch=4101, period=3)
    yield replace(wide, name="batch-515-heads-128", keys=2, batch=515, heads=(128,) * 3, period=3)
    widest = replace(wide, name="batch-65537", keys=2, batch=(1 << 16) + 1, period=3)
    shape = widest.shape(contract.limits)
    if shape.batch * max(shape.queries, shape.keys) * dim <= 2 * LONGEST_CACHE:
        yield widest
