"""The probes of a backward pass: the forward's, each with a `grad_out`, and a few of its own.

dk and dv are sums over the queries, so a random `grad_out` hides one wrong query just as a random V
hides one wrong key. The patterns here isolate the queries.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes.draft import Draft, Recipe
from attnladder.reference.oracle.probes.families import ONE_HEAD
from attnladder.reference.oracle.probes.patterns import positive, shifted, spread
from attnladder.reference.oracle.strides import FAR_AXES, Strides

DEAREST = 5_000_000  # the cost of a forward probe that is still worth a backward pass
LARGEST_CACHE = 1 << 22  # elements of K, whose gradient takes several arrays in float64
FEW_QUERIES = 32  # among so few, one wrong query shows whatever `grad_out` is


def normal(draft: Draft) -> Array:
    return draft.normal(*draft.q.shape[:3], draft.v_dim)


def ones(draft: Draft) -> Array:
    """What `out.sum().backward()` sends."""
    return np.ones_like(normal(draft))


def combed(draft: Draft) -> Array:
    """In half of the channels each query feeds one, so dv holds the weights there."""
    grad_out, half = normal(draft), draft.v_dim // 2
    if half:
        grad_out[..., :half] = np.arange(draft.queries)[:, None] % half == np.arange(half)
    return grad_out


def edge_rows(draft: Draft) -> Array:
    """Zero but for the first and last queries, those beside likely tiles' ends, and a few more."""
    count = draft.queries
    cuts = [1, count, *(1 << power for power in range(4, count.bit_length()))]
    cuts += [count // tile * tile for tile in (16, 64, 128)]
    rows = [row for cut in cuts for row in (cut - 1, cut) if 0 <= row < count]
    kept = np.isin(np.arange(count), [*rows, *draft.rng.integers(count, size=8)])
    return np.asarray(normal(draft) * kept[:, None])


def small(draft: Draft) -> Array:
    """As a loss that is a mean over many tokens gives. In f16, dS is then nearly subnormal."""
    return normal(draft) * 2.0**-9


def large(draft: Draft) -> Array:
    """As under loss scaling."""
    return normal(draft) * 2.0**20


def with_grad_out(forward: Iterable[Recipe], seed: int) -> Iterator[Recipe]:
    """Each of these probes, as a probe of the backward pass."""
    for recipe in forward:
        patterns = (normal, combed) if recipe.queries <= FEW_QUERIES else (edge_rows, combed)
        pattern = patterns[(zlib.crc32(recipe.name.encode()) + seed) % 2]
        yield replace(
            recipe,
            name=f"backward-{recipe.name}",
            grad_out=recipe.grad_out or pattern,
            strides=_for_every_operand(recipe.strides),
            statistical=False,
        )


def _for_every_operand(strides: Strides) -> Strides:
    if isinstance(strides, str) and strides != "contiguous":
        return dict.fromkeys(("q", "k", "v", "out", "grad_out"), strides)
    return strides


def is_affordable(recipe: Recipe, contract: Contract) -> bool:
    shape = recipe.shape(contract.limits)
    cache = shape.batch * shape.k_heads * shape.keys * shape.dim
    return shape.cost <= DEAREST and cache <= LARGEST_CACHE and recipe.period is None


def own_probes() -> Iterator[Recipe]:
    sharp = (spread(2),)
    for pattern in normal, ones, small, large:
        yield Recipe(f"grad-out-{pattern.__name__}", 70, 150, sharp, grad_out=pattern)
    # Where one operand is much larger than its variation, dP and delta nearly cancel.
    yield Recipe("positive-values", 40, 150, (*sharp, positive), grad_out=ones)

    # The loops run over the queries too, so their tiles and splits need the keys' lengths.
    lengths = [(15, 3), (31, 8), (65, 7), (127, 15), (255, 31), (256, 32), (513, 64), (1025, 65)]
    for queries, keys in [*lengths, (2051, 48), (8195, 4)]:
        for pattern in edge_rows, combed:
            name = f"{pattern.__name__.replace('_', '-')}-{queries}x{keys}"
            yield Recipe(name, queries, keys, sharp, heads=ONE_HEAD, grad_out=pattern)
    # exp(0 - lse) overflows for a key that pads a tile, and exp(score - 0) for such a query.
    for offset in -12, -100, 12, 100:
        for queries, keys in (1, 1), (67, 3), (3, 67):
            name = f"ragged-{queries}x{keys}-logits-at-{offset}"
            yield Recipe(name, queries, keys, (shifted(offset),), grad_out=normal)
    for feature in "causal", "window", "mask", "kv_len":  # a group's sum, over several tiles
        uses = {feature: None}
        yield Recipe(f"grouped-{feature}-tiles", 140, 200, sharp, uses, heads=(4, 2, 2), dim=32)

    # Autograd hands over whatever strides the next op left, and `sum` leaves none at all.
    base = Recipe("", 5, 70, sharp, batch=3, grad_out=normal)
    for name in "grad_out", "out":
        for layout in "bshd", "sliced", "transposed", "stepped", *FAR_AXES:
            yield replace(base, name=f"strides-{name}-{layout}", strides={name: layout})
    yield replace(base, name="strides-lse-sliced", strides={"lse": "sliced"})
    for layout in "expanded", "scalar":
        name = f"strides-grad_out-{layout}"
        yield replace(base, name=name, strides={"grad_out": layout}, grad_out=ones)
