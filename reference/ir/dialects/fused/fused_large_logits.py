"""Rows whose logits are all far from 0, as when a model masks padding with a bias of -1e9.

A kernel returns `lse = row_max + log(row_sum)`, so `row_sum = exp(lse - row_max)`. But in f32,
-1e9 + log(8) is -1e9, and a sum of 8 comes back as 1. The sums of such rows are counted again here,
from their logits. The weighted mean of V is always the kernel's own.
"""

from collections.abc import Iterator

import numpy as np

from attnladder.reference.core.formats import F64, Array
from attnladder.reference.core.precision import working_precision
from attnladder.reference.core.scores import finite_or_zero, logits
from attnladder.reference.problem import Problem, Result

LARGE = 256.0  # up to here, an lse in f32 gives the sum to within 2^-16
SCORES_PER_BLOCK = 1 << 18

Rows = tuple[int, int, Array]  # a batch, a head and some of its queries


def is_large(row_max: Array, limit: float = LARGE) -> Array:
    return np.asarray(np.isfinite(row_max) & (np.abs(row_max) >= limit))


def max_and_sum(problem: Problem, result: Result) -> tuple[Array, Array]:
    """Each row's largest logit and its sum of exp(logit - that), as (B, H, M) in float64."""
    row_max = result.row_max.astype(F64)
    row_sum = np.exp(result.lse - finite_or_zero(row_max))
    for rows, row_logits in logits_of(problem, is_large(row_max)):
        # The max is taken again too. Near -1e9 the kernel's may be one step of 64 away from ours,
        # and a sum is of use only beside the max that it was taken against.
        largest = row_logits.max(axis=1, keepdims=True)
        row_max[rows] = largest[:, 0]
        row_sum[rows] = np.exp(row_logits - finite_or_zero(largest)).sum(axis=1, dtype=F64)
    return row_max, row_sum


def logits_of(problem: Problem, wanted: Array) -> Iterator[tuple[Rows, Array]]:
    """The logits of the rows where `wanted` is True, a few rows at a time, as a kernel rounds them.

    `wanted` is (B, H, M). Each array of logits is (rows, keys).
    """
    dtype, keys = working_precision(problem).accumulator, range(problem.keys)
    block_q = max(1, SCORES_PER_BLOCK // max(problem.keys, 1))
    for batch, head in np.argwhere(wanted.any(axis=2)).tolist():
        k = problem.keys_and_values(batch, head, keys)[0].astype(dtype)
        left = np.flatnonzero(wanted[batch, head])
        while left.size:
            queries = left[left < left[0] + block_q]
            left = left[queries.size :]
            span = range(queries[0], queries[-1] + 1)
            q = problem.q[batch, head, span.start : span.stop].astype(dtype)
            scores = (q @ k.T) * problem.score_scale(batch, head)
            in_span = logits(problem, scores, batch, head, span, keys)
            yield (batch, head, queries), in_span[queries - span.start]
