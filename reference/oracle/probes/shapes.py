"""Probes in given shapes: those of well-known models, and those that the caller asks for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.memory import require_memory
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes.addresses import in_usual_layouts
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.patterns import many_at_once

SIZES = "batch", "heads", "kv_heads", "queries", "keys", "dim"
LARGEST_FULL_MASK = 1 << 24  # beyond this many scores, the batches and heads share a mask or bias


def model_probes(contract: Contract) -> Iterator[Recipe]:
    """Prefill and decode as a language model calls them, with causal and GQA if it has them."""
    uses = dict.fromkeys(contract.features & {"causal"})
    for name, batch, heads, kv_heads, queries, keys, dim in [
        ("prefill", 1, 4, 1, 1024, 1024, 128),
        ("prefill", 2, 1, 1, 1024, 1024, 64),
        ("prefill", 1, 1, 1, 2100, 2100, 128),
        ("prefill", 1, 1, 1, 4200, 4200, 64),
        ("chunked-prefill", 1, 2, 1, 512, 4500, 128),
        ("more-queries", 1, 2, 1, 1100, 600, 64),
        ("decode", 1, 32, 8, 1, 4100, 128),
        ("decode", 1, 8, 1, 1, 33000, 128),
        ("decode", 33, 8, 2, 1, 600, 64),
    ]:
        if "gqa" not in contract.features:
            heads = kv_heads
        yield Recipe(
            f"{name}-{batch}x{queries}x{keys}",
            *(queries, keys, (many_at_once,), uses),
            batch=batch,
            heads=(heads, kv_heads, kv_heads),
            dim=dim,
        )


def asked_probes(shapes: Any, contract: Contract) -> Iterator[Recipe]:
    """Each shape plain, with each declared option by itself, and with all of them.

    The plain call and the fullest also come in the layouts that models use.
    """
    if isinstance(shapes, Mapping):
        shapes = [shapes]
    if isinstance(shapes, str) or not isinstance(shapes, Iterable):
        raise ArgumentTypeError(f"shapes must be a list of dicts, not {shapes!r}")
    plains = [_plain_probe(f"shapes[{n}]", sizes, contract) for n, sizes in enumerate(shapes)]
    for plain in {recipe.name: recipe for recipe in plains}.values():
        is_large = plain.batch * plain.heads[0] * plain.queries * plain.keys > LARGEST_FULL_MASK
        settings = dict.fromkeys(("mask", "bias"), "mn" if is_large else None)
        options = contract.option_features
        choices = {name: [name] for name in options}
        if len(options) > 1:
            choices["all"] = options
        yield replace(plain, lse=False)
        if "lse" in contract.features:
            yield replace(plain, name=f"{plain.name}-lse")
        fullest = plain
        for name, used in choices.items():
            uses: dict[str, Any] = {each: settings.get(each) for each in used}
            if "paged" in used or "kv_len" in used:  # the last sequence has all of the keys
                step = max(plain.keys // (2 * plain.batch), 1)
                uses["kv_len"] = [max(plain.keys - step * n, 1) for n in range(plain.batch)][::-1]
                if name == "kv_len":
                    uses["kv_len"][-1] = max(plain.keys - 1, 1)
            fullest = replace(plain, name=f"{plain.name}-{name}", uses=uses)
            yield fullest
        for recipe in [plain, fullest] if choices else [plain]:
            yield from (each for each in in_usual_layouts(recipe) if each.suits(contract))
        for feature, variant in _other_shapes_of_v(plain).items():
            if feature in contract.features:
                yield replace(variant, name=f"{plain.name}-{feature}")


def _other_shapes_of_v(plain: Recipe) -> dict[str, Recipe]:
    heads, kv_heads, _ = plain.heads
    return {
        "v_heads": replace(plain, heads=(heads, kv_heads, heads if kv_heads == 1 else 1)),
        "v_dim": replace(plain, v_dim=max(plain.dim // 2, 1)),
    }


def _plain_probe(label: str, given: Any, contract: Contract) -> Recipe:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"{label} must be a dict of {', '.join(SIZES)}, not {given!r}")
    for name in given:
        if name not in SIZES:
            raise ArgumentError(f"{label} has no size {name!r}; choose from {', '.join(SIZES)}")
    for name in "queries", "keys":
        if name not in given:
            raise ArgumentError(f"{label} lacks {name!r}")
    limits = contract.limits
    asked = {name: arguments.positive_integer(f"{label}[{name!r}]", given[name]) for name in given}
    asked.setdefault("heads", asked.get("kv_heads", 1))
    defaults = {"batch": 1, "kv_heads": asked["heads"], "dim": limits.head_size_near(64, 64)[0]}
    batch, heads, kv_heads, queries, keys, dim = ({**defaults, **asked}[name] for name in SIZES)

    if heads % kv_heads:
        raise ArgumentError(f"{label} has {heads} heads, which {kv_heads} kv_heads do not divide")
    if heads != kv_heads and "gqa" not in contract.features:
        raise ArgumentError(f"{label} has fewer kv_heads than heads, so features must have 'gqa'")
    require_memory(label, (batch, heads * queries + kv_heads * keys, dim), 64)
    require_memory(label, (batch, queries, keys), 8)

    taken = [size for size in limits.head_sizes or () if isinstance(size, tuple) and size[0] == dim]
    v_dim = taken[0][1] if taken else None
    name = f"shape-{batch}x{heads}x{kv_heads}x{queries}x{keys}x{dim}"
    counts = heads, kv_heads, kv_heads
    recipe = Recipe(name, queries, keys, (many_at_once,), {}, "end", batch, counts, dim, v_dim)
    fitted = recipe.shape(replace(limits, always=()))  # pages may round the keys up
    wanted = {"batch": batch, "heads": heads, "queries": queries, "keys": keys, "dim": dim}
    for name, size in wanted.items():
        if getattr(fitted, name) != size:
            raise ArgumentError(
                f"{label} has {name}={size}, which the limits rule out; the nearest that they "
                f"allow is {getattr(fitted, name)}"
            )
    return recipe
