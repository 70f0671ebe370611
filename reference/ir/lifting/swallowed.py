"""Warn when adding a huge bias rounds a row's scores away.

A model masks a padded row by adding -65504 to every score. In f16 the sums are then all equal, and
the module as written gives the plain mean of V. A kernel adds in f32, where the scores survive, and
gives their softmax. Neither is wrong, but the two differ by as much as the values of V do.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from attnladder.reference.core.formats import F64, FORMATS, Array, DType, round_to
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.fused.fused_call import Call
from attnladder.reference.ir.dialects.fused.fused_large_logits import is_large, logits_of
from attnladder.reference.ir.dialects.fused.fused_spec import Kind
from attnladder.reference.ir.errors import RoundingWarning
from attnladder.reference.ir.lifting.lift_attention import Site
from attnladder.reference.problem import Problem, Result

COARSE = 1 / 8  # a row is looked at if rounding can move its largest logit by about this much
NOTICEABLE = 0.02  # and is named if that moves this share of its weight to other keys
MOST_LISTED = 6


class SwallowedRows:
    """Watches the fused ops of one run. Every array is (B, H, M), True for a swallowed row."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = {site.fused: site for site in sites}
        self._found: dict[Op, list[Array]] = defaultdict(list)  # an array for each whole softmax
        self._dtypes: dict[Op, DType] = {}

    def observe(self, op: Op, call: Call, result: Result) -> None:
        site, online, found = self._sites[op], call.online, self._found[op]
        if site.is_fused_as_written:
            return
        self._dtypes[op] = dtype = site.precision.resolve(call.problem).logits
        rows = _swallowed(call.problem, result.row_max, site, dtype)
        if online.earlier:  # a tile of keys matters only if the other tiles leave it weight
            own_max, earlier_max = online.in_units(result.row_max), online.earlier_max[..., 0]
            rows &= online.rescaling(own_max, earlier_max) > NOTICEABLE
            goes_on = online.earlier[Kind.ROW_SUM].any()
            if goes_on and found and found[-1].shape == rows.shape:
                rows |= found.pop() & (online.rescaling(earlier_max, own_max) > NOTICEABLE)
        if rows.any():
            found.append(rows)

    def warn(self, stacklevel: int) -> None:
        for op, found in self._found.items():
            if found:
                warnings.warn(RoundingWarning(self._message(op, found)), stacklevel=stacklevel + 1)

    def _message(self, op: Op, found: list[Array]) -> str:
        rows, name = found[0], FORMATS[self._dtypes[op]].name
        later = f", and rows of {len(found) - 1} later runs" if len(found) > 1 else ""
        return (
            f"{op.location}: in {rows.sum()} of {rows.size} rows the logits are so large, as under "
            f"a finite mask on a padded row, that the module's {name} arithmetic loses the scores. "
            "The kernel rounds differently, so there its result is not that of the module as "
            f"written, which the rung `interpreter` gives. They are {rows_text(rows)}{later}."
        )


def _swallowed(problem: Problem, row_max: Array, site: Site, dtype: DType) -> Array:
    """The rows whose weights change noticeably when the logits are rounded as the module's are."""
    swallowed = np.zeros(row_max.shape, bool)
    suspects = is_large(row_max, COARSE / FORMATS[dtype].roundoff)
    for rows, logits in logits_of(problem, suspects):
        logits, factor = logits.astype(F64), site.log_base_factor
        rounded = round_to(logits * factor, dtype) / factor
        as_written = _softmax(rounded)
        if site.rounds_lse:
            largest = rounded.max(axis=1, keepdims=True)
            lse = largest - np.log(as_written.max(axis=1, keepdims=True))
            as_written = np.exp(rounded - round_to(lse, dtype))
        moved = np.abs(as_written - _softmax(logits)).sum(axis=1) / 2
        swallowed[rows] = ~(moved <= NOTICEABLE)  # NaN counts: the whole row overflowed
    return swallowed


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - finite_or_zero(logits.max(axis=1, keepdims=True)))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def rows_text(rows: Array) -> str:
    """Such as "queries 0-1, 5 of batch 0, heads 0-3". Heads with the same queries go together."""
    heads: dict[tuple[int, str], list[int]] = defaultdict(list)
    for batch, head in np.argwhere(rows.any(axis=2)).tolist():
        heads[batch, _ranges(np.flatnonzero(rows[batch, head]).tolist())].append(head)
    places = [
        f"queries {queries} of batch {batch}, head{'s' * (len(own) > 1)} {_ranges(own)}"
        for (batch, queries), own in heads.items()
    ]
    return _listed(places, "; ")


def _ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] is "0-2, 5"."""
    texts = []
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        texts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return _listed(texts, ", ")


def _listed(texts: list[str], separator: str) -> str:
    return separator.join(texts[:MOST_LISTED] + ["..."] * (len(texts) > MOST_LISTED))
