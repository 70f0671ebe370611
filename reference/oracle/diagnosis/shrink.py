"""Cutting a failing case down to one that a person can read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import FEATURES, Limits
from attnladder.reference.oracle.probes.draft import fit_lengths
from attnladder.reference.oracle.trial import Subject, Trial

MOST_CALLS = 120
ALL = slice(None)
# For each array, the axes of the scores (batch, head, query, key) that its own axes follow.
_AXES = {
    "q": "bhm",
    "k": "bKn",
    "v": "bVn",
    "mask": "bhmn",
    "bias": "bhmn",
    "sinks": "h",
    "kv_len": "b",
    "past_len": "b",
    "q_descale": "bh",
    "k_descale": "bK",
    "v_descale": "bV",
}


def shrink(subject: Subject, trial: Trial, limits: Limits, alike: Callable[[Trial], bool]) -> Trial:
    """Take each smaller case that still fails in a way that `alike` accepts."""
    calls = 0
    for reductions in 2 * [_fewer_options, _fewer_batches, _fewer_heads, _fewer_rows, _fewer_keys]:
        for candidate in reductions(trial.case, limits):
            # A cut can bring poisoned padding into view, and then no answer is right.
            if calls == MOST_CALLS or np.isnan(candidate.expected.out).any():
                continue
            calls += 1
            smaller = subject.try_on(candidate)
            if smaller.fault and alike(smaller):
                trial = smaller
                break
    return trial


def unpaged(case: Case) -> Case:
    """The same call with its pages gathered into an ordinary cache."""
    options = dict(case.options)
    table = options.pop("page_table")
    k, v = (pool.take(table, 0, mode="clip").swapaxes(1, 2) for pool in (case.k, case.v))
    k, v = (pages.reshape(*pages.shape[:2], case.problem.keys, -1) for pages in (k, v))
    return replace(case, k=k, v=v, options=options)


def _fewer_options(case: Case, limits: Limits) -> Iterator[Case]:
    """Without all of the optional features, then without all but one, then without one."""
    optional = [name for name in FEATURES if name in case.features - set(limits.always)]
    optional = [name for name in optional if FEATURES[name]]
    choices = [optional, *([name for name in optional if name != kept] for kept in optional)]
    for dropped in dict.fromkeys(map(tuple, [*choices, *([name] for name in optional)])):
        plain = unpaged(case) if "paged" in dropped else case
        keywords = {keyword for name in dropped for keyword in FEATURES[name]}
        options = {name: value for name, value in plain.options.items() if name not in keywords}
        if "causal" not in options and "window" not in options:
            options.pop("past_len", None)
        if dropped and ("kv_len" in options or "page_table" not in options):
            yield _aligned(replace(plain, options=options), limits)


def _fewer_batches(case: Case, limits: Limits) -> Iterator[Case]:
    batch = case.problem.batch
    for count in range(1, min(batch, 3)):
        for first in dict.fromkeys([0, 1, batch - count]):
            yield _cut(case, limits, b=slice(first, first + count))


def _fewer_heads(case: Case, limits: Limits) -> Iterator[Case]:
    problem = case.problem
    for head in dict.fromkeys([0, problem.heads - 1]) if problem.heads > 1 else ():
        firsts = head, problem.k_head(head), problem.v_head(head)
        yield _cut(case, limits, **{x: slice(n, n + 1) for x, n in zip("hKV", firsts, strict=True)})
    if problem.heads > 2 and not case.features & {"gqa", "v_heads"}:
        yield _cut(case, limits, **dict.fromkeys("hKV", slice(0, 2)))


def _shorter(length: int, fit: Callable[[int], int]) -> Iterator[slice]:
    """Each end of an axis, shortest first. One past a power of two is where tiles go wrong."""
    sizes = {fit(size) for size in (1, *((1 << power) + 1 for power in range(length.bit_length())))}
    for size in sorted(size for size in sizes if size < length):
        yield slice(0, size)
        yield slice(length - size, length)


def _fewer_rows(case: Case, limits: Limits) -> Iterator[Case]:
    if not limits.square:
        for rows in _shorter(case.problem.queries, lambda size: fit_lengths(size, 1, limits)[0]):
            yield _cut(case, limits, m=rows)


def _fewer_keys(case: Case, limits: Limits) -> Iterator[Case]:
    page = case.k.shape[2] if "page_table" in case.options else 1
    for keys in _shorter(case.problem.keys, lambda size: fit_lengths(1, size, limits, page)[1]):
        yield _cut(case, limits, n=keys, m=keys if limits.square else ALL)


def _cut(case: Case, limits: Limits, **kept: slice) -> Case:
    values: dict[str, Any] = {"q": case.q, "k": case.k, "v": case.v, **case.options}
    rows, keys = (kept.get(axis, ALL) for axis in "mn")
    first_row, first_key = rows.start or 0, keys.start or 0
    axes = dict(_AXES)
    if "page_table" in values:  # the table is cut, and the pools keep their pages
        axes.update(k="-K", v="-V")
        page = case.k.shape[2]
        pages = slice(first_key // page, keys.stop and keys.stop // page)
        values["page_table"] = values["page_table"][kept.get("b", ALL), pages].copy()
    for name in axes.keys() & values.keys():
        if isinstance(array := values[name], np.ndarray):
            sizes = zip(axes[name], array.shape, strict=False)
            values[name] = array[tuple(kept.get(x, ALL) if n > 1 else ALL for x, n in sizes)].copy()
    if "past_len" in values:
        values["past_len"] = values["past_len"] + first_row - first_key
    if "kv_len" in values:
        values["kv_len"] = values["kv_len"].clip(first_key, keys.stop) - first_key
    q, k, v = (values.pop(name) for name in "qkv")
    return _aligned(replace(case, q=q, k=k, v=v, options=values), limits)


def _aligned(case: Case, limits: Limits) -> Case:
    if limits.alignment == "any" or "past_len" not in case.options:
        return case
    problem = case.problem
    end = np.subtract(problem.kv_len or (problem.keys,) * problem.batch, problem.queries)
    past_len = (end * (limits.alignment == "end")).astype(np.int32)
    per_batch = "batch_past_len" in case.features
    options = {**case.options, "past_len": past_len if per_batch else int(past_len[0])}
    return replace(case, options=options)
