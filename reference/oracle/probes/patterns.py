"""Inputs that make a mistake show. Each pattern edits a draft whose Q, K and V start out normal.

Random inputs hide mistakes, because one key in N moves the output by about 1/N, which is soon less
than P's rounding. Most patterns here either isolate the keys or drive a stage to its extremes.
"""

import math
from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import ALL_FORMATS, F16, F32, FORMATS, FP8, Array
from attnladder.reference.oracle.probes.draft import Draft, Pattern

# V chosen so that the output is the weights.


def _mark(draft: Draft) -> float:
    """What marks a key in V: 1, or in f16 64, to keep small weights out of the subnormals."""
    return 64.0 if draft.contract.dtype == F16 else 1.0


def identity(draft: Draft) -> None:
    """Each head's V is another slice of the N x N identity, so each column is one key's weight."""
    batch, heads, keys, dim = draft.v.shape
    first = np.arange(batch * heads).reshape(batch, heads, 1, 1) % -(-keys // dim) * dim
    draft.v[...] = _mark(draft) * (np.arange(keys)[:, None] == first + np.arange(dim))


def comb(draft: Draft) -> None:
    """Each key feeds one column. Shuffling the columns makes a misplaced row or tile of V show.

    With 4 keys and 2 columns, V may be [[1, 0], [0, 1], [0, 1], [1, 0]], and the output is then
    [p0 + p3, p1 + p2].
    """
    _comb(draft, draft.v)


def _comb(draft: Draft, v: Array) -> None:
    batch, heads, keys, dim = v.shape
    columns = draft.rng.random((batch, heads, -(-keys // dim), dim), F32).argsort(3)
    v[...] = 0
    np.put_along_axis(v, columns.reshape(batch, heads, -1, 1)[:, :, :keys], _mark(draft), 3)


def edges(draft: Draft) -> None:
    """One column each for the keys beside the ends of what is visible, and of likely splits."""
    _edges(draft, draft.v)
    draft.q[:, :, 1::2] = 0  # the sum of these rows is N, which f16 may not hold


def _edges(draft: Draft, v: Array) -> None:
    keys, dim = v.shape[2:]
    v[...] = 0
    for batch, band in enumerate(draft.bands()):
        first, last = (band.keys_for(range(row, row + 1)) for row in (0, draft.queries - 1))
        cuts = [last.stop, last.start, first.stop, first.start, band.kv_len]
        cuts += [1 << power for power in range(keys.bit_length() - 1, 6, -1)]
        cuts += [last.stop * part // splits for splits in (2, 4, 3, 8) for part in range(1, splits)]
        beside = [key for cut in cuts for key in (cut - 1, cut) if 0 <= key < keys]
        anywhere = draft.rng.integers(keys, size=(dim,)).tolist()
        chosen = list(dict.fromkeys([*beside, *anywhere]))[:dim]
        v[batch][:, chosen, range(len(chosen))] = _mark(draft)


def many_at_once(draft: Draft) -> None:
    """Several patterns side by side, for a probe that is too large to run once with each.

    A quarter of V's columns are `edges`, half are a `comb`, and the rest stay normal. Each row of
    logits is nearly flat or is sharp, and lies near 0, far below it or far above it.
    """
    quarter = draft.v_dim // 4
    _comb(draft, draft.v[..., quarter : draft.v_dim - quarter])
    if quarter:
        _edges(draft, draft.v[..., :quarter])
    rows = (*draft.q.shape[:3], 1)
    draft.q *= draft.rng.choice([0.3, 2, 2, 4], rows)
    signs = np.resize([-1, 0, 0, 1, 0], math.prod(rows))
    _add_to_scores(draft, draft.rng.permutation(signs).reshape(rows), np.full(draft.keys, 120.0), 8)


def positive(draft: Draft) -> None:
    """V in [1, 2): nothing cancels, so the bound is relative, and so is any loss of weight."""
    draft.v[...] = 1 + draft.rng.random(draft.v.shape, F32)


# Logits.


def spread(factor: float) -> Pattern:
    """Logits of this standard deviation. With a wide one, a few keys rule each row."""

    def pattern(draft: Draft) -> None:
        draft.q *= factor

    return pattern


def flat(draft: Draft) -> None:
    """Equal logits. Every P is then 1, which FP8 holds exactly, so only the sums can be wrong."""
    draft.q[...] = 0
    probs = draft.precision.probs or draft.contract.dtype
    if probs in FP8 and not draft.precision.normalised_probs and not draft.uses:
        draft.precision = replace(draft.precision, probs="bf16", probs_scale=None)


def _add_to_scores(draft: Draft, per_query: Array | float, per_key: Array, step: int = 2) -> None:
    """Overwrite every `step`th column of Q and K so that they add `per_query * per_key`."""
    q, k = draft.q[..., ::step], draft.k[..., ::step]
    product = per_key / (draft.scale * q.shape[3])
    # Q and K each take about the square root, so that neither leaves a narrow format's range.
    balance = 2.0 ** round(math.log2(max(np.abs(product).max(), 1e-3)) / 2)
    q[...], k[...] = per_query * balance, product[:, None] / balance


def shifted(offset: float) -> Pattern:
    return lambda draft: _add_to_scores(draft, 1, np.full(draft.keys, offset))


def lowest(draft: Draft) -> None:
    """Key 0 scores about -4e9 and the others twice that, which is below what padding is given.

    All are powers of two, so a kernel that folds the scale into exp's argument rounds nothing.
    """
    contract = draft.contract
    q, k = (
        min(2.0**15, 2.0 ** math.floor(math.log2(ALL_FORMATS[dtype].largest)))
        for dtype in (contract.dtype, contract.kv_dtype)
    )
    columns = 2 ** math.floor(math.log2(draft.q.shape[3]))
    draft.q[...], draft.k[...] = 0, -k
    draft.q[..., :columns], draft.k[:, :, 0] = q, -k / 2


def rising(by: float) -> Pattern:
    """The max moves in every tile, and the keys that a causal mask hides are the largest."""
    return lambda draft: _add_to_scores(draft, 1, np.linspace(0, by, draft.keys))


def rows_apart(draft: Draft) -> None:
    """Neighbouring rows lie hundreds apart, so they cannot share a max."""
    signs = draft.rng.integers(-1, 2, (*draft.q.shape[:3], 1))
    _add_to_scores(draft, signs, np.full(draft.keys, 150.0))


def spike(height: float, place: float) -> Pattern:
    """One key stands this far above the rest, at a place from 0 (first) to 1 (last)."""

    def pattern(draft: Draft) -> None:
        key = round(place * (draft.keys - 1))
        _add_to_scores(draft, 1, height * (np.arange(draft.keys) == key))

    return pattern


# The ends of the formats.


def _roomy(draft: Draft) -> float:
    """A large value that V and the output can hold, whatever the descale."""
    dtype = draft.precision.output or (F16 if draft.contract.dtype in FP8 else draft.contract.dtype)
    return min(ALL_FORMATS[draft.contract.kv_dtype].largest / 4, FORMATS[dtype].largest / 4, 1e12)


def huge_values(draft: Draft) -> None:
    draft.v *= _roomy(draft)


def tiny_values(draft: Draft) -> None:
    """Subnormal in f16 and FP8, and far below those in the wider formats."""
    format = ALL_FORMATS[draft.contract.kv_dtype]
    draft.v *= max(format.underflow / (format.roundoff or 0.25) / 2, 1e-12)


def lopsided(draft: Draft) -> None:
    """A large Q and a small K, with the usual product."""
    largest = min(
        FORMATS[draft.contract.dtype].largest, ALL_FORMATS[draft.contract.kv_dtype].largest
    )
    factor = 2.0 ** min(math.floor(math.log2(largest / 6)), 20)
    draft.q *= factor
    draft.k /= factor


def zeros(draft: Draft) -> None:
    """Zeros of both signs, and whole rows of them. The byte of -0 is NaN in e4m3fnuz."""
    for array in draft.q, draft.k, draft.v:
        array *= draft.rng.random(array.shape) < 0.7
        array[:, :, ::5] *= 0


def quantised(draft: Draft) -> None:
    """As a quantiser leaves them: the values fill FP8's range, and the descales are small."""
    for name in "qkv":
        is_spread = name != "q" and draft.contract.kv_dtype not in FORMATS  # by the draft itself
        if f"{name}_descale" in draft.options and not is_spread:
            getattr(draft, name)[...] *= 48
            draft.options[f"{name}_descale"] /= 48


def every_byte(draft: Draft) -> None:
    """Each column of V is one FP8 value throughout, so the output is that value."""
    values = np.arange(256, dtype=np.uint8).view(draft.contract.kv_dtype).astype(F32)
    values = values[np.abs(values) <= 4 * _roomy(draft) / (2 if "descale" in draft.uses else 1)]
    draft.v[...] = np.resize(values, draft.v[:, :, :1].shape)


# Keys that must not count.


def garbage_in_unused(draft: Draft) -> None:
    unused = draft.unused_keys()
    draft.k *= np.where(unused, 40, 1)
    draft.v[...] = np.where(unused, min(_roomy(draft), 1e4) * (1 + np.abs(draft.v)), draft.v)


def nan_in_unused(operand: str) -> Pattern:
    def pattern(draft: Draft) -> None:
        np.copyto(getattr(draft, operand), np.nan, where=draft.unused_keys())
        setattr(draft, f"spare_{operand}", np.nan)

    return pattern


def missing_pages(draft: Draft) -> None:
    draft.spare_page = draft.batch * draft.keys // draft.page_size + 2  # one past the pool's end


def page_0(draft: Draft) -> None:
    """Every sequence uses page 0, which elsewhere is what unused entries of the table hold."""
    draft.shares_page_0 = True


def shared_prefix(draft: Draft) -> None:
    """The sequences begin with the same pages, as requests with one system prompt do."""
    draft.shared_pages = draft.keys // draft.page_size // 2


def same_along(axis: int, *names: str) -> Pattern:
    """These arrays are equal in every batch (axis 0) or head (axis 1), so they can be expanded."""

    def pattern(draft: Draft) -> None:
        for name in names:
            array = draft.options[name] if name in draft.options else getattr(draft, name)
            array[...] = array.take([0], axis)

    return pattern


def some_heads_have_no_sink(draft: Draft) -> None:
    draft.options["sinks"][::2] = -np.inf


def hide(option: str, shape: str, *, finite: bool = False) -> Pattern:
    """Hide a region of the scores, by the mask, or a bias of -inf or the least finite value."""

    def pattern(draft: Draft) -> None:
        i, j = np.ogrid[: draft.queries, : draft.keys]
        blocks = draft.rng.random((i.size // 32 + 1, j.size // 32 + 1)) < 0.5
        blocks[:, draft.rng.integers(-(-j.size // 32))] = False
        hidden = {
            "upper triangle": j > i,
            "first tiles": j < draft.keys - 1 - i % 70,
            "last tiles": j > i % 70,
            "all but one": j != draft.rng.integers(draft.keys, size=i.shape),
            "left padding": j < 2 * draft.keys // 3,
            "the middle": (j >= 4) & (j < draft.keys - 1 - i % 70),
            "blocks": blocks[i // 32, j // 32],
            "some rows": i % 3 == 1 % draft.queries,
            "everything": i >= 0,
        }[shape]
        if option == "mask":
            draft.options["mask"][...] = ~hidden
        else:
            lowest = -min(FORMATS[draft.bias_dtype].largest, FORMATS[F32].largest)
            np.copyto(draft.options["bias"], lowest if finite else -np.inf, where=hidden)

    return pattern


def move_bias(offset: float, factor: float) -> Pattern:
    def pattern(draft: Draft) -> None:
        draft.options["bias"] = offset + factor * draft.options["bias"]

    return pattern


def bias_lifts_hidden_keys(draft: Draft) -> None:
    draft.options["bias"] += 300 * ~draft.options["mask"]
