"""Reading a kernel's weights out, to say which keys it drops, counts twice or misweights.

If row j of V is 1 in column j and 0 elsewhere, then column j of the output is the weight of key j.
V has only Dv columns, so a long row takes several calls.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import ALL_FORMATS, F64, Array
from attnladder.reference.exact import score_matrix
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis.clues import RUNS_SHOWN, listed, runs_of, shown
from attnladder.reference.oracle.diagnosis.experiments import ALLOWANCE, Experiments
from attnladder.reference.oracle.trial import Fault, Trial

MOST_CALLS = 48
ONE = 64.0  # stands for 1 in V, so that small weights are not subnormal in an f16 output
ENOUGH_KEYS = 8  # right weights of fewer keys say little: a lone key's is always 1


class _Row(NamedTuple):
    """One query's weights. Each entry is the sum over `width` neighbouring keys."""

    place: tuple[int, ...]  # batch, head and query
    width: int
    found: Array
    exact: Array
    bound: Array
    wrong: Array


def read_out(experiments: Experiments, smallest: Trial, with_all_keys: Trial) -> Iterator[str]:
    """Describe the weights of the first wrong row, in the first of these calls that shows any."""
    if smallest.fault != Fault.OUT or smallest.case.earlier:
        return
    calls = {"the smallest case": smallest}
    if with_all_keys.case.shape.keys > smallest.case.shape.keys:
        calls[f"the same with {with_all_keys.case.shape.keys} keys"] = with_all_keys
    are_right = False
    for label, trial in calls.items():
        case, wrong = trial.case, trial.wrong()
        index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)[:3]))
        # With Q = 0 the weights are equal, so no key is too light to be missed.
        variants = {" and Q = 0": replace(case, q=np.zeros_like(case.q))}
        if not case.latent:  # where V is part of K, it would change the logits
            variants[""] = case
        for how, variant in variants.items():
            row = _read_row(experiments, variant, index)
            if row is None:
                return
            if row.wrong.any():
                where = f"in {label}, with one-hot V{how}, for out{list(index)}"
                yield f"{where}: {'; '.join(_describe(variant, row))}"
                return
            if variant is case and row.width == 1 and (row.exact > 0.01).sum() >= ENOUGH_KEYS:
                are_right = True
    if are_right:
        yield "with one-hot V the weights come out right, which points to V or the second product"


def _read_row(experiments: Experiments, case: Case, index: tuple[int, ...]) -> _Row | None:
    experiments.renew()
    keys, columns = case.shape.keys, case.shape.v_dim
    calls = min(max(ALLOWANCE // 2 // case.cost, 1), MOST_CALLS)
    width = -(-keys // (calls * columns))
    options = dict(case.options)
    # The kernel may require V's scale, and the weights must not carry it.
    for name in options.keys() & {"v_descale", "k_descale" if case.latent else "v_descale"}:
        options[name] = np.ones_like(options[name])
    one = ONE if ALL_FORMATS[case.v.dtype].largest > ONE else 4
    column_of_row = _key_of_each_row(case, index[0]) // width
    parts = []
    for first in range(0, -(-keys // width), columns):
        one_hot = column_of_row[..., None] == first + np.arange(columns)
        v = np.broadcast_to((one * one_hot).astype(case.v.dtype), case.v.shape)
        trial = experiments.run(replace(case, v=v, options=options, statistical=False))
        if trial is None or not trial.results:
            return None
        expected = trial.case.expected
        arrays = trial.results["out"], expected.out, expected.out_bound
        parts.append([*(x[index] / one for x in arrays), trial.wrong("out")[index]])
    return _Row(
        index, width, *(np.concatenate(x)[: -(-keys // width)] for x in zip(*parts, strict=True))
    )


def _key_of_each_row(case: Case, batch: int) -> Array:
    """For each row of V, (1 or pages, 1, length), its key's number in this batch, or else -1."""
    if "page_table" not in case.options:
        return np.arange(case.shape.keys).reshape(1, 1, -1)
    keys = np.arange(case.options["kv_len"][batch])
    columns, slots = np.divmod(keys, case.shape.page_size)
    numbers = np.full((case.shape.pages, 1, case.shape.page_size), -1)
    numbers[case.options["page_table"][batch, columns], 0, slots] = keys
    return numbers


def _describe(case: Case, row: _Row) -> Iterator[str]:
    def keys(hit: Array) -> str:
        names = listed("key", np.repeat(hit, row.width)[: case.shape.keys])
        return names if row.width == 1 else f"{names} (read {row.width} at a time)"

    visible = case.visible[row.place]
    if not np.isfinite(row.found).all():
        yield "the weights are not finite"
        if not visible.all() and len(runs_of(~visible)) <= RUNS_SHOWN:
            yield f"hidden from this query: {listed('key', ~visible)}"
        return

    should_count = np.logical_or.reduceat(visible, np.arange(0, len(visible), row.width))
    seen, dropped = row.wrong & ~should_count, row.wrong & should_count & (row.found == 0)
    if seen.any():
        yield f"hidden but given weight: {keys(seen)}"
    if dropped.any():
        yield f"visible but given no weight: {keys(dropped)}"

    # A wrong key changes the row's sum, and so all weights. Measure each against the typical one.
    readable = (row.exact > 4 * row.bound) & (row.found > 0)
    if not readable.any():
        return
    factors = np.where(readable, row.found / row.exact, np.nan)
    typical = float(np.sort(factors[readable])[(readable.sum() - 1) // 2])
    differs = np.abs(factors / typical - 1) > 2 * row.bound / row.exact
    twice = differs & (np.abs(factors / typical - 2) < 0.01 + 2 * row.bound / row.exact)
    if differs.any() and (explanation := _whole_row(case, row, readable)):
        yield explanation
    elif differs.any() and (twice == differs).all():
        yield f"counted twice: {keys(twice)}"
    elif 2 * differs.sum() >= readable.sum():
        yield "the weights are out of proportion throughout"
    elif differs.any():
        yield f"out of proportion to the other weights: {keys(differs)}"
    elif not seen.any() and not dropped.any():
        total, right = row.found.sum(), row.exact.sum()
        yield f"the weights keep their proportions, but add up to {shown(total)}, not {right:.4g}"
        if case.problem.sinks is not None and max(total, right) < 1:
            excess = (1 / total - 1) / (1 / right - 1)
            yield f"a sink that weighed {excess:.2g} times as much would do that"


def _whole_row(case: Case, row: _Row, readable: Array) -> str | None:
    """One change that accounts for all of the row's weights, if a simple one does."""
    if row.width > 1:
        return None
    order, exact_order = np.argsort(row.found), np.argsort(row.exact)
    bound = row.bound[exact_order]
    # Two weights change places under any mistake that turns their logits' difference round.
    if readable.sum() > 2 and _close(row.found[order], row.exact[exact_order], bound):
        return f"{listed('key', row.wrong)} have each other's weights, or rows of V"

    _, head, _ = row.place
    kv_heads = case.shape.k_heads
    if 1 < kv_heads <= MOST_CALLS and readable.sum() >= 2:
        for shift in range(1, kv_heads):
            other = replace(case, k=np.roll(case.k, -shift, 1))
            if _close(row.found, _exact_weights(other, row.place), row.bound + row.found / 50):
                own = case.problem.k_head(head)
                read = (own + shift) % kv_heads
                return f"these are the weights that K's head {read} gives, where {own} is meant"

    logits, found = np.log(row.exact[readable]), np.log(row.found[readable])
    if len(np.unique(logits)) >= 4:
        slope, offset = np.polyfit(logits, found, 1)
        if slope > 0 and np.std(found - slope * logits - offset) < 0.2 * np.std(found - logits):
            return f"the logits are {shown(slope)} times what they should be"
    return None


def _exact_weights(case: Case, index: tuple[int, ...]) -> Array:
    batch, head, query = index
    heads = [head], [case.problem.k_head(head)], [case.problem.v_head(head)]
    one_row = case.select(batches=[batch], heads=heads, queries=range(query, query + 1))
    return np.asarray(score_matrix(one_row.problem, "probs", F64).ravel())


def _close(found: Array, exact: Array, bound: Array) -> bool:
    return bool((np.abs(found - exact) <= 2 * bound).all())
