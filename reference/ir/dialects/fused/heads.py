"""Folding a module's leading axes into (batch, heads) without copying.

A module may spell its heads as one axis or as several, and each operand in its own way. K with
leading axes (4, 8, 16), the last a broadcast, and Q with (32, 16) are both 4 batches of 128 heads,
and K has 8. Every array here is (*leading, rows, columns), with the same count of matrices.
"""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics


def choose_batch(
    q: Array, k: Array, v: Array, over_scores: Sequence[Array], per_batch: Sequence[Array]
) -> int:
    """The batch size that copies least. Of equals, one that leaves `per_batch` one a batch."""
    total = math.prod(q.shape[:-2])
    if total == 0:
        return 0
    as_written = k.shape[0] if min(q.ndim, k.ndim) > 3 else 1
    arrays = (q, k, v, *over_scores)
    splits = {size for x in arrays for size in accumulate(x.shape[:-2], operator.mul, initial=1)}

    def copied_bytes(batch: int) -> int:
        folded = [q, _without_repeats(k, batch), _without_repeats(v, batch)]
        folded += map(_one_of_each_line, over_scores)
        return sum(x.nbytes for x in folded if numerics.reshape_view(x, _bh(x, batch)) is None)

    def varies_by_head(batch: int) -> bool:
        return any((x.reshape(batch, -1) != x.reshape(batch, -1)[:, :1]).any() for x in per_batch)

    return min([as_written, *sorted(splits)], key=lambda n: (copied_bytes(n), varies_by_head(n)))


def fold(array: Array, batch: int) -> Array:
    """(batch, heads, rows, columns)."""
    return numerics.reshape(array, _bh(array, batch))


def fold_grouped(array: Array, batch: int) -> Array:
    """The same for K or V, where a head that is only repeated is kept once."""
    return fold(_without_repeats(array, batch), batch)


def fold_broadcast(array: Array, batch: int) -> Array:
    """The same for a mask or a bias, with length 1 for rows or columns that are only repeated."""
    return fold(_one_of_each_line(array), batch)


def _one_of_each_line(array: Array) -> Array:
    rows, columns = (slice(None if stride else 1) for stride in array.strides[-2:])
    return array[..., rows, columns]


def _bh(array: Array, batch: int) -> tuple[int, ...]:
    return batch, math.prod(array.shape[:-2]) // batch if batch else 1, *array.shape[-2:]


def _without_repeats(array: Array, batch: int) -> Array:
    """Drop the innermost leading axes that are broadcasts, as far as they lie within one batch."""
    if not array.size:
        return array
    heads, repeats = math.prod(array.shape[:-2]) // batch, 1
    while array.ndim > 2 and (array.strides[-3] == 0 or array.shape[-3] == 1):
        repeats *= array.shape[-3]
        array = array[..., 0, :, :]
    across_batches = repeats // math.gcd(repeats, heads)
    shape = (*array.shape[:-2], across_batches, *array.shape[-2:])
    return np.broadcast_to(array[..., None, :, :], shape)
