"""Probes at real sizes, by pairwise testing, which is also called a covering design.

A kernel is several kernels: it decodes by one path, splits long rows by another, and has a variant
for each head size and option. A bug often lives where two of those choices meet. All combinations
would be millions of calls, but a few hundred can hold every pair of choices.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np

from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.patterns import many_at_once
from attnladder.reference.oracle.strides import LAYOUTS, Strides

# The sizes at which kernels change path: the ranges of M and of N. None means that M equals N.
SIZE_CLASSES: dict[str, tuple[tuple[int, int] | None, tuple[int, int]]] = {
    "one-tile": ((2, 16), (16, 64)),
    "several-tiles": ((17, 128), (129, 500)),
    "split-keys": ((9, 64), (1025, 2200)),
    "query-blocks": ((257, 400), (513, 800)),
    "square": (None, (129, 520)),
    "more-queries": ((130, 400), (5, 128)),
    "decode": ((1, 1), (65, 512)),
    "long-decode": ((1, 1), (2049, 8400)),
    "few-queries": ((2, 8), (513, 2200)),
}
HEAD_SIZES = 32, 64, 80, 96, 128, 256
GROUPS = 1, 2, 4, 8, 16, "odd"  # of query heads that share a KV head
WINDOWS = "behind", "both-sides", "open-right", "open-left"
USUAL_SCORES = 400_000  # a probe stays below this many, as far as its size class allows

Row = dict[str, Any]


def covering_rows(
    factors: Mapping[str, Sequence[Hashable]],
    together: Sequence[tuple[str, ...]],
    rng: np.random.Generator,
) -> Iterator[Row]:
    """Rows that give each factor, such as the head size, one of its levels, such as 64.

    For each group of factors in `together`, every combination of their levels is in some row.

    It is greedy. A row starts from a combination that is still missing, and each other factor then
    takes the level that completes the most missing ones.
    """
    missing = {
        group: dict.fromkeys(product(*(factors[name] for name in group))) for group in together
    }
    groups_of = {name: [group for group in together if name in group] for name in factors}

    def completed(row: Row, name: str) -> int:
        chosen = (group for group in groups_of[name] if all(each in row for each in group))
        return sum(tuple(row[each] for each in group) in missing[group] for group in chosen)

    while any(missing.values()):
        group = max(missing, key=lambda group: len(missing[group]))
        row = dict(zip(group, _pick(list(missing[group]), rng), strict=True))
        for name in _shuffled([name for name in factors if name not in row], rng):
            levels = _shuffled(factors[name], rng)  # so that ties fall at random
            row[name] = max(levels, key=lambda level: completed({**row, name: level}, name))
        for group, combinations_left in missing.items():
            combinations_left.pop(tuple(row[name] for name in group), None)
        yield row


def covering_probes(contract: Contract, seed: int) -> Iterator[Recipe]:
    rng = np.random.default_rng([seed, 2])
    factors, options = _shape_factors(contract), contract.option_features

    # Each option by itself, since a kernel's fast paths are open only to plain calls.
    alone: list[Hashable] = [None, *(name for name in options if name != "window")]
    alone += WINDOWS if "window" in options else ()
    together: list[tuple[str, ...]] = [*combinations([*factors, "option"], 2)]
    if len(alone) <= 3:  # with few options there is room for triples
        together += [("size", "option", other) for other in ("group", "dim")]
    for number, row in enumerate(covering_rows({**factors, "option": alone}, together, rng)):
        window = row["option"] if row["option"] in WINDOWS else None
        used = ["window"] if window else [row["option"]] if row["option"] else []
        yield _recipe(f"{row['size']}-{number}", row, used, window, contract, rng)

    # Each two options in each size class: both on, both off, and either without the other.
    if len(options) > 1:
        switches = dict.fromkeys(options, (False, True))
        together = [("size", *pair) for pair in combinations(options, 2)]
        together += product(options, ["group", "dim", "batch"])
        for number, row in enumerate(covering_rows({**factors, **switches}, together, rng)):
            used = [name for name in options if row[name]]
            name = f"{row['size']}-mixed-{number}"
            yield _recipe(name, row, used, _pick(WINDOWS, rng), contract, rng, mixed=True)


def _shape_factors(contract: Contract) -> dict[str, Sequence[Hashable]]:
    features, limits = contract.features, contract.limits
    dims = [*(limits.head_sizes or HEAD_SIZES)]
    if "v_dim" in features:
        dims.append(limits.head_size_near(192, 128))
    groups = [*(GROUPS if "gqa" in features else [1]), *["v_heads"] * ("v_heads" in features)]
    return {
        "size": list(SIZE_CLASSES),
        "dim": list(dict.fromkeys(dims)),
        "group": groups,
        "batch": (1, 2),
        "whole tiles": (False, True),  # many kernels drop their bounds checks then
        "past": ("end", 0, "any"),
        "return lse": (False, True),
    }


def _recipe(
    name: str,
    row: Row,
    used: list[str],
    window: str | None,
    contract: Contract,
    rng: np.random.Generator,
    mixed: bool = False,
) -> Recipe:
    group = _pick((3, 5, 7), rng) if row["group"] == "odd" else row["group"]
    heads = (6, 3, 2) if group == "v_heads" else (2 * group, 2, 2)
    dim, v_dim = (row["dim"], None) if isinstance(row["dim"], int) else row["dim"]
    queries, keys = _lengths(row, row["batch"] * heads[0], dim, rng)
    if group != "v_heads" and row["batch"] * heads[0] * queries * keys > 4 * USUAL_SCORES:
        heads = group, 1, 1

    uses: dict[str, Any] = dict.fromkeys(used)
    if "window" in uses:
        left, right = (int(length ** rng.uniform(0.4, 1)) for length in (keys, queries + keys))
        sides = (left, 0), (left, right), (left, None), (None, right)
        uses["window"] = dict(zip(WINDOWS, sides, strict=True))[window or "behind"]
    if "paged" in uses:
        uses["paged"] = _pick((1, 8, 16, 16, 32, 48, 64, 128, 256), rng)
    if "kv_len" in uses or "paged" in uses:
        # The last sequence is nearly as long as the size class asks, and any other may be short.
        short, long = int(keys ** rng.uniform(0.3, 1)), keys - int(rng.integers(keys // 16 + 1))
        if row["whole tiles"]:
            short, long = -(-short // 64) * 64, keys
        uses["kv_len"] = (short, long)[-row["batch"] :]
    for over_scores in sorted(uses.keys() & {"mask", "bias"}):
        uses[over_scores] = _pick(("bhmn", "bmn", "hmn", "mn", "bn"), rng)

    strides: Strides = "contiguous"
    if mixed and rng.random() < 0.4:
        common = "contiguous", "bshd", "sliced"
        allowed = [each for each in common if contract.limits.strides in LAYOUTS[each]]
        strides = {operand: _pick(allowed, rng) for operand in "qkv"}
    batch = row["batch"] + ("varlen" in uses or "varlen" in contract.limits.always)
    if batch > row["batch"] and "kv_len" in uses:
        uses["kv_len"] = (-(-keys // 9), *uses["kv_len"])
    recipe = Recipe(name, queries, keys, (many_at_once,), uses, row["past"], batch, heads)
    return replace(recipe, dim=dim, v_dim=v_dim, lse=row["return lse"], strides=strides)


def _lengths(row: Row, heads_in_all: int, dim: int, rng: np.random.Generator) -> tuple[int, int]:
    """M and N within the row's size class: the first draw that is cheap enough, or the cheapest."""
    query_range, key_range = SIZE_CLASSES[row["size"]]

    def draw(least: int, most: int) -> int:
        length: int = round(least * (most / least) ** rng.random())
        tile = 1 << max(min(int(math.log2(length)) - 1, 8), 0)
        return -(-length // tile) * tile if row["whole tiles"] else length

    def cost(lengths: tuple[int, int]) -> int:
        return max(heads_in_all * (lengths[0] + dim // 8) * lengths[1], USUAL_SCORES)

    key_counts = [draw(*key_range) for _ in range(12)]
    return min(((draw(*query_range) if query_range else n, n) for n in key_counts), key=cost)


def _pick(choices: Sequence[Any], rng: np.random.Generator) -> Any:
    return choices[int(rng.integers(len(choices)))]


def _shuffled(choices: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    return [choices[index] for index in rng.permutation(len(choices))]
