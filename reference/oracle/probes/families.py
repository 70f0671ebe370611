"""The probes that are listed one by one. Each family aims at one way in which kernels go wrong."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from attnladder.reference.core.formats import FP8
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes import patterns
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.patterns import (
    comb,
    edges,
    hide,
    identity,
    positive,
    rising,
    shifted,
    spike,
    spread,
)

ONE_HEAD = (1, 1, 1)
# For each key, some query weights it enough to dominate its column of the output.
WEIGHTS = (comb, spread(2))
MIXTURES = 40
TINY_BANDS = 60


def family_probes(contract: Contract, seed: int) -> Iterator[Recipe]:
    yield from _weights(contract)
    yield from _sizes(contract)
    yield from _logits()
    yield from _values(contract)
    yield from _heads()
    yield from _positions()
    yield from _caches(contract)
    yield from _masks()
    yield from _score_options()
    yield from _mixtures(contract, seed)
    yield from _tiny_bands(contract, seed)
    yield from _second_calls(contract)


def _weights(contract: Contract) -> Iterator[Recipe]:
    dim = contract.limits.head_size_near(64, 64)[1]
    yield Recipe("normal", 64, 64, lse=False)
    yield Recipe("normal-sharp", 64, 192, (spread(4),))
    yield Recipe("identity", 4, 8, (identity,))
    slices = -(-261 // dim)
    yield Recipe("identity-every-key", 19, 261, (identity,), heads=(slices, slices, slices))
    yield Recipe("identity-sharp", 64, dim, (identity, spread(5)))
    yield Recipe(
        "identity-drift", 128, dim, (identity, spread(1.5)), heads=(4, 4, 4), statistical=True
    )


def _sizes(contract: Contract) -> Iterator[Recipe]:
    """Lengths on, before and after the likely sizes of vectors, tiles and splits."""
    shapes = [(1, 1), (5, 1), (1, 2), (2, 3), (3, 15), (16, 16), (17, 17), (8, 31), (33, 33)]
    shapes += [(63, 63), (7, 65), (65, 96), (15, 127), (128, 128), (129, 129), (31, 255)]
    shapes += [(32, 256), (48, 257), (257, 9), (515, 20), (1031, 5), (4100, 2), (1, 64), (1, 300)]
    for queries, keys in shapes:
        yield Recipe(f"lengths-{queries}x{keys}", queries, keys, WEIGHTS, lse=keys % 4 != 0)
    for queries, keys in (64, 513), (64, 1024), (65, 1025), (48, 2051), (40, 4099):
        yield Recipe(f"lengths-{queries}x{keys}", queries, keys, WEIGHTS, heads=ONE_HEAD)
    for queries, keys in (1, 1000), (1, 4097), (4, 8195), (1, 16411), (2, 66001):
        dim = 64 if keys < 10000 else 16
        yield Recipe(f"edges-{queries}x{keys}", queries, keys, (edges,), heads=ONE_HEAD, dim=dim)
    for keys in 1, 7, 65, 200:  # padding of zeros would outweigh these keys
        yield Recipe(f"ragged-{keys}-low-logits", 5, keys, (comb, shifted(-24)))
    usual = 1, 7, 8, 16, 24, 32, 40, 48, 72, 80, 88, 96, 100, 112, 128, 160, 192, 224, 256
    for size in dict.fromkeys(contract.limits.head_sizes or usual):
        dim, v_dim = (size, None) if isinstance(size, int) else size
        name = f"head-size-{dim}" if v_dim is None else f"head-size-{dim}x{v_dim}"
        yield Recipe(name, 18, 70, (spread(3),), dim=dim, v_dim=v_dim)
        yield Recipe(f"{name}-weights", 9, 37, WEIGHTS, dim=dim, v_dim=v_dim)
        # A library has other tiles for long calls, for each head size. Few sizes afford more keys.
        keys = 1030 if contract.limits.head_sizes else 140
        inputs = (patterns.many_at_once,)
        yield Recipe(f"{name}-long", 1030, keys, inputs, heads=ONE_HEAD, dim=dim, v_dim=v_dim)
    for dim, v_dim in (64, 32), (32, 128), (192, 128), (24, 40):
        yield Recipe(f"head-sizes-{dim}-{v_dim}", 18, 70, (spread(3),), dim=dim, v_dim=v_dim)


def _logits() -> Iterator[Recipe]:
    for offset in 20, 100, -100, -200, 2000, -1e5, 1e5:
        yield Recipe(f"logits-at-{offset:g}", 17, 131, (comb, shifted(offset)))
    for by in 4.0, 30, -30, 400, -400:
        yield Recipe(f"logits-rise-by-{by:g}", 17, 520, (comb, rising(by)), heads=ONE_HEAD)
    yield Recipe("logits-rise-long", 2, 4200, (comb, rising(12)), heads=ONE_HEAD)
    yield Recipe("logits-rows-apart", inputs=(comb, patterns.rows_apart))
    yield Recipe("logits-very-sharp", inputs=(spread(40),))
    for height, place in (8, 0), (8, 1), (12, 0), (3, 0.7), (120, 0.6):
        inputs = comb, spread(0.5), spike(height, place)
        yield Recipe(f"spike-{height}-at-{place}", 3, 1500, inputs, heads=ONE_HEAD)
    # A large stand-in for -inf shows only when the real logits are lower still.
    lowest = Recipe("huge-logits", 70, 70, (comb, patterns.lowest), convention="huge_logits")
    yield lowest
    yield replace(lowest, name="huge-logits-decode", queries=1, keys=1100)
    for feature in "causal", "window", "kv_len", "mask":
        base = Recipe(feature, 17, 70, uses={feature: None})
        for offset in -200, -1e5:
            yield replace(
                base, name=f"{feature}-logits-at-{offset:g}", inputs=(comb, shifted(offset))
            )
        for by in 900, -900, 2e5:
            yield replace(base, name=f"{feature}-logits-rise-by-{by:g}", inputs=(comb, rising(by)))
        yield replace(lowest, name=f"{feature}-huge-logits", uses=base.uses, batch=2)


def _values(contract: Contract) -> Iterator[Recipe]:
    yield Recipe("flat-long", 4, 8192, (patterns.flat, positive), heads=ONE_HEAD)
    yield Recipe("positive-long", 16, 4096, (spread(0.3), positive), heads=ONE_HEAD)
    huge = spread(0.1), positive, patterns.huge_values
    yield Recipe("huge-values", 4, 1024, huge)
    yield Recipe("huge-values-decode", 1, 300, huge)  # decodes and prefills have sums of their own
    yield Recipe("huge-values-prefill", 70, 70, huge)
    yield Recipe("tiny-values", 8, 5, (positive, patterns.tiny_values))
    yield Recipe("one-key", 4, 1, (patterns.flat,), batch=2, heads=(4, 4, 4))
    yield Recipe("large-q-small-k", inputs=(*WEIGHTS, patterns.lopsided))
    yield Recipe("zeros", inputs=(spread(2), patterns.zeros))
    if contract.kv_dtype in FP8:
        yield Recipe("every-byte", 2, 4, (patterns.flat, patterns.every_byte), heads=(8, 8, 8))


def _heads() -> Iterator[Recipe]:
    for batch, heads in (3, 3), (2, 5), (17, 1), (1, 33), (4, 4), (2, 135):
        yield Recipe(f"batch-{batch}-heads-{heads}", 4, 19, batch=batch, heads=(heads,) * 3)
    # What differs by batch is often staged a warp or a wavefront at a time.
    for feature in "causal", "kv_len", "paged", "mask", "bias", "descale":
        uses = {feature: None}
        yield Recipe(
            f"batch-67-{feature}",
            2,
            19,
            WEIGHTS,
            uses,
            past="any",
            batch=67,
            heads=ONE_HEAD,
            dim=16,
        )
    # With 6 and 2, unlike 4 and 2, the size of a group is not the count of groups.
    grouped = [(6, 2, 2), (6, 3, 3), (4, 1, 1), (14, 2, 2), (32, 8, 8), (36, 2, 2), (40, 1, 1)]
    grouped += [(10, 2, 2), (24, 2, 2), (64, 8, 8), (71, 1, 1), (132, 2, 2)]
    for counts in [*grouped, (6, 2, 3), (6, 6, 2), (4, 1, 4)]:
        name = "heads-" + "-".join(map(str, counts))
        yield Recipe(name, 5, 19, (spread(2),), batch=2, heads=counts)
        yield Recipe(f"{name}-decode", 1, 70, (spread(2),), batch=2, heads=counts)
    # Kernels that pack a group's heads into one tile must unpack them again for the mask.
    for feature in "causal", "window", "mask", "bias", "sinks", "descale":
        yield Recipe(
            f"grouped-{feature}", 7, 21, WEIGHTS, {feature: None}, batch=2, heads=(6, 2, 2)
        )


def _positions() -> Iterator[Recipe]:
    causal = {"causal": None}
    placed: list[tuple[int, int, int | str]] = [(2, 5, 0), (2, 5, "end"), (3, 9, 2), (1, 1, 0)]
    placed += [(8, 8, 0), (64, 64, 0), (1, 65, "end"), (1, 200, 127), (70, 200, 0), (33, 290, 61)]
    placed += [(130, 257, "end"), (64, 256, 128), (259, 259, 0), (4, 1027, "end"), (9, 5, 0)]
    placed += [(150, 70, 0), (5, 70, 100), (5, 2, "end"), (150, 70, "end"), (140, 140, -135)]
    for queries, keys, past in placed:
        yield Recipe(f"causal-{queries}x{keys}-at-{past}", queries, keys, (comb,), causal, past)
    yield Recipe("causal-long", 600, 600, WEIGHTS, causal, heads=ONE_HEAD)
    yield Recipe("causal-normal", 70, 150, (), causal, "any", batch=3, lse=False)

    sides = [(2, 0), (0, 0), (0, 3), (1, 4), (5, None), (None, 2), (31, 0), (64, 0), (70, 33)]
    for left, right in sides:
        name, uses = f"window-{left}-{right}", {"window": (left, right)}
        yield Recipe(name, 12, 12, (comb,), uses)
        yield Recipe(f"{name}-cached", 70, 270, (comb,), uses, heads=ONE_HEAD)
    yield Recipe("window-long", 400, 400, WEIGHTS, {"window": (129, 65)}, heads=ONE_HEAD)
    yield Recipe("window-decode", 1, 1100, WEIGHTS, {"window": (300, 0)})
    yield Recipe("window-wide", 3, 4300, (edges,), {"window": (4200, 0)}, heads=ONE_HEAD, dim=16)
    yield Recipe("window-anywhere", 9, 50, (comb,), {"window": (4, 2)}, "any", batch=3)
    yield Recipe("window-past-the-keys", 40, 9, (comb,), {"window": (3, 1)}, 0)
    # A side that is longer than all the keys still hides some from a query far from them.
    yield Recipe("window-right-outgrows-the-keys", 40, 9, (comb,), {"window": (None, 20)})
    yield Recipe("window-left-outgrows-the-keys", 40, 9, (comb,), {"window": (20, None)}, 0)
    for window in (3, None), (3, 2), (66, 0):
        uses = {"window": window, **causal}  # type: ignore[dict-item]
        yield Recipe(f"causal-window-{window[0]}-{window[1]}", 40, 140, (comb,), uses, "any")


def _caches(contract: Contract) -> Iterator[Recipe]:
    counts = [(5, 9, 1), (64, 65, 63), (128, 3, 200), (70, 0, 33), (0, 0, 0), (16, 32, 17)]
    for kv_len in counts:
        name = "-".join(map(str, kv_len))
        base = Recipe(f"kv-len-{name}", 5, max(*kv_len, 9), (comb,), {"kv_len": kv_len}, batch=3)
        yield base
        for feature in "causal", "window", "paged":
            yield replace(base, name=f"{feature}-{base.name}", uses={**base.uses, feature: None})
    for feature in "causal", "window":  # the queries reach past the last valid key
        uses = {"kv_len": (20, 66), feature: None}
        yield Recipe(f"{feature}-beyond-kv-len", 60, 100, (comb,), uses, 15, batch=2)
    # Most of the splits of the short sequence are empty.
    yield Recipe("kv-len-long", 1, 2100, WEIGHTS, {"kv_len": (2049, 7)}, batch=2, heads=ONE_HEAD)
    limits = contract.limits
    # Powers of two, and sizes between them, which a kernel's tile does not divide.
    usual = sorted({limits.page_size_near(size) for size in (1, 5, 16, 48, 64, 96, 192, 256, 768)})
    for size in limits.page_sizes or usual:
        yield Recipe(f"pages-of-{size}", 9, max(3 * size, 150), WEIGHTS, {"paged": size}, batch=2)
    yield Recipe("page-0-shared", 3, 150, (*WEIGHTS, patterns.page_0), {"paged": None}, batch=2)
    prefix = *WEIGHTS, patterns.shared_prefix
    yield Recipe("prefix-shared", 3, 600, prefix, {"paged": None}, batch=3, heads=ONE_HEAD)
    yield Recipe("many-pages", 1, 4400, WEIGHTS, {"paged": 16}, heads=ONE_HEAD)

    unused = {
        "kv-len": Recipe("", 5, 150, uses={"kv_len": (70, 3)}, batch=2),
        "causal": Recipe("", 5, 150, uses={"causal": None}, past=66),
        "window": Recipe("", 5, 150, uses={"window": (9, 2)}, past=80),
        "pages": Recipe("", 5, 150, uses={"paged": None, "kv_len": (70, 3)}, batch=2),
    }
    for name, base in unused.items():
        yield replace(base, name=f"{name}-garbage-unused", inputs=(patterns.garbage_in_unused,))
        for operand in "kv":
            inputs, convention = (patterns.nan_in_unused(operand),), f"nan_in_unused_{operand}"
            yield replace(
                base, name=f"{name}-nan-in-{operand}", inputs=inputs, convention=convention
            )
    yield replace(
        unused["pages"],
        name="pages-missing",
        inputs=(patterns.missing_pages,),
        convention="unused_pages_read",
    )


def _masks() -> Iterator[Recipe]:
    for option in "mask", "bias":
        for axes in "bhmn", "mn", "bn", "bmn", "hmn", "bhn", "hn":
            yield Recipe(f"{option}-over-{axes}", 9, 37, (comb,), {option: axes}, batch=2)
        yield Recipe(f"{option}-square", 16, 16, (comb,), {option: None})
        yield Recipe(f"{option}-decode", 1, 300, WEIGHTS, {option: None}, batch=2)
        yield Recipe(f"{option}-wide", 2, 4200, WEIGHTS, {option: None}, heads=ONE_HEAD)
        yield Recipe(f"{option}-long", 140, 600, WEIGHTS, {option: None}, heads=ONE_HEAD)
        for shape in "upper triangle", "first tiles", "last tiles", "all but one", "blocks":
            name = f"{option}-hides-{shape.replace(' ', '-')}"
            yield Recipe(name, 70, 330, (comb, hide(option, shape)), {option: None}, heads=ONE_HEAD)
        # Whole splits are hidden, and a max of 0 for them would swamp the keys that are left.
        for shape, queries in product(("left padding", "the middle", "last tiles"), (1, 9)):
            name = f"{option}-hides-{shape.replace(' ', '-')}-{queries}x2100"
            inputs = (
                comb,
                patterns.rows_apart if queries > 1 else shifted(-150),
                hide(option, shape),
            )
            yield Recipe(name, queries, 2100, inputs, {option: "mn"}, heads=ONE_HEAD)
        for shape in "some rows", "everything":
            yield Recipe(
                f"{option}-hides-{shape.replace(' ', '-')}",
                *(5, 70, (positive, hide(option, shape)), {option: None}),
                convention="empty_row_by_bias" if option == "bias" else None,
            )
    for offset, factor in (200, 1), (-1e4, 1), (-5e4, 100):
        moved = comb, patterns.move_bias(offset, factor)
        yield Recipe(f"bias-at-{offset:g}", 9, 70, moved, {"bias": None})
    for shape in "first tiles", "upper triangle":
        buried = comb, hide("bias", shape, finite=True)
        yield Recipe(f"bias-buries-{shape.replace(' ', '-')}", 9, 200, buried, {"bias": None})
    both = {"mask": None, "bias": None}
    yield Recipe("mask-over-bias", 9, 70, (comb, patterns.bias_lifts_hidden_keys), both)
    yield Recipe("mask-and-causal", 40, 70, (comb,), {"mask": None, "causal": None})
    yield Recipe("bias-and-causal", 40, 70, (comb,), {"bias": None, "causal": None})


def _score_options() -> Iterator[Recipe]:
    for scale in 0.02, 0.3, 1.0:
        yield Recipe(f"scale-{scale}", 9, 70, (comb,), {"scale": scale})
    for scale in 0.0, -0.2:
        uses = {"scale": scale}
        yield Recipe(f"scale-{scale}", 9, 70, (comb,), uses, convention="scale_not_positive")
    for cap, width in (1.0, 2), (5.5, 4), (50.0, 1), (30.0, 12), (2.0, 80):
        yield Recipe(f"softcap-{cap}", 9, 70, (comb, spread(width)), {"softcap": cap})
    for other in "causal", "window", "kv_len", "mask", "bias", "scale", "sinks", "descale":
        yield Recipe(f"softcap-and-{other}", 9, 37, WEIGHTS, {"softcap": 1.5, other: None})
    yield Recipe("softcap-and-hiding-bias", 9, 37, (comb, hide("bias", "last tiles")), _CAPPED_BIAS)

    for queries, keys in (3, 4), (35, 131), (2, 1100), (1, 4200):
        yield Recipe(
            f"sinks-{queries}x{keys}", queries, keys, (positive,), {"sinks": None}, batch=2
        )
    for sink, offset in (120, 0), (-120, 0), (0, -200), (104, 100), (-96, -100):
        inputs = positive, shifted(offset)
        yield Recipe(f"sinks-at-{sink}-logits-at-{offset}", 3, 70, inputs, {"sinks": sink})
    yield Recipe("sinks-empty-sequence", 3, 70, (), {"sinks": None, "kv_len": (0, 9)}, batch=2)
    yield Recipe("descale", 9, 70, WEIGHTS, {"descale": None}, batch=2, heads=(3, 3, 3))
    yield Recipe("sinks-on-some-heads", 3, 70, (patterns.some_heads_have_no_sink,), {"sinks": None})
    yield Recipe("descale-small", 9, 70, (patterns.quantised,), {"descale": None}, batch=2)
    yield Recipe("descale-decode", 1, 600, WEIGHTS, {"descale": None}, batch=2)
    for other in "bias", "scale", "sinks":
        yield Recipe(f"descale-and-{other}", 9, 37, WEIGHTS, {"descale": None, other: None})
    yield Recipe("scale-and-bias", 9, 37, WEIGHTS, {"scale": None, "bias": None})


_CAPPED_BIAS = {"softcap": 1.5, "bias": None}


def _mixtures(contract: Contract, seed: int) -> Iterator[Recipe]:
    """Random sizes and random sets of features, for the mistakes that nobody has listed."""
    rng = np.random.default_rng(seed)
    heads = [ONE_HEAD, (2, 2, 2), (3, 3, 3)]
    heads += [(6, 2, 2), (3, 1, 1)] * ("gqa" in contract.features)
    heads += [(6, 3, 2)] * ("v_heads" in contract.features)
    for number in range(MIXTURES):
        share = 1 if number < 2 else 0.4
        queries, keys = (int(longest ** rng.random()) for longest in (100, 60))
        dim, v_dim = rng.choice([16, 32, 48, 64, 128], 2).tolist()
        yield Recipe(
            f"mixture-{number}",
            queries,
            keys * 6 + int(rng.integers(6)),
            (comb, spread(2)) if number % 2 else (spread(3),),
            {name: None for name in contract.option_features if rng.random() < share},
            "any" if number % 3 else "end",
            batch=int(rng.integers(1, 4)),
            heads=heads[rng.integers(len(heads))],
            dim=dim,
            v_dim=v_dim if "v_dim" in contract.features and rng.random() < share else None,
            lse=rng.random() < share,
        )


def _tiny_bands(contract: Contract, seed: int) -> Iterator[Recipe]:
    """Lengths, window sides and positions so small that they often coincide, or pass each other."""
    rng = np.random.default_rng([seed, 1])
    declared = [name for name in ("causal", "window", "kv_len") if name in contract.features]
    sides = [None, None, *range(12)]
    for number in range(TINY_BANDS * len(declared) // 3):
        queries, keys = rng.integers(1, [13, 10]).tolist()
        settings = {
            "causal": None,
            "window": (sides[rng.integers(len(sides))], sides[rng.integers(len(sides))]),
            "kv_len": tuple(rng.integers(1, keys + 1, 2).tolist()),
        }
        chosen = [name for name in declared if rng.random() < 0.5] or declared[-1:]
        uses: dict[str, object] = {name: settings[name] for name in chosen}
        past = "end" if number % 2 else int(rng.integers(-3, keys + 3))
        yield Recipe(
            f"tiny-{number}", queries, keys, (comb,), uses, past, batch=2, heads=ONE_HEAD, dim=16
        )


def _second_calls(contract: Contract) -> Iterator[Recipe]:
    """What a call leaves behind. The shapes are unusual ones, so the first call fills a cache."""
    yield Recipe("second-call", 11, 83, (spread(2),), batch=2, twice=True)
    for number, name in enumerate([*contract.option_features, "lse"]):
        uses = {name: None}
        yield Recipe(
            f"second-call-{name}", 13, 84 + number, WEIGHTS, uses, "any", batch=2, twice=True
        )
    # The scratch of the splits, of which the second call may use fewer.
    yield Recipe("second-call-long", 1, 2303, WEIGHTS, twice=True)
    uses = {"kv_len": None}
    yield Recipe("second-call-long-kv_len", 1, 2305, WEIGHTS, uses, batch=4, twice=True)
