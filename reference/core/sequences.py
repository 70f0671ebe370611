"""The checks of the options that say where a serving batch's sequences and chosen keys lie."""

from itertools import pairwise
from typing import Any

import numpy as np

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import Array
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.views import stored


def offsets(name: str, value: Any) -> tuple[int, ...]:
    """`cu_seqlens_q` or `cu_seqlens_k`, as Python integers, which cannot overflow."""
    array = arguments.as_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}; it must hold integers")
    if array.ndim != 1 or not len(array):
        raise ArgumentError(
            f"{name} has shape {array.shape}; it must be (batch + 1,): the row at which each "
            "sequence starts, and then the row after the last"
        )
    found: tuple[int, ...] = tuple(array.tolist())
    if found[0] < 0:
        raise ArgumentError(f"{name}[0] is {found[0]}; an offset cannot be negative")
    for position, (earlier, later) in enumerate(pairwise(found), start=1):
        if later < earlier:
            raise ArgumentError(
                f"{name}[{position}] is {later}, after {earlier}; offsets cannot fall, since they "
                "are running sums of the lengths"
            )
    return found


def packed_lengths(name: str, value: Any, operand: str, rows: int) -> list[int]:
    """The length of each sequence, which must lie within the `rows` of its operand."""
    if value is None:
        raise ArgumentError(
            f"layout 'thd' needs {name}, which says where {operand}'s sequences lie"
        )
    starts = offsets(name, value)
    if starts[-1] > rows:
        position = next(position for position, start in enumerate(starts) if start > rows)
        raise ArgumentError(
            f"{name}[{position}] is {starts[position]}, but {operand} has {rows} rows"
        )
    return [stop - start for start, stop in pairwise(starts)]


def valid_counts(name: str, value: Any, capacities: list[int], of: str) -> tuple[int, ...]:
    """`q_len` or `kv_len`: how many of each sequence's queries or keys are valid."""
    counts = arguments.per_batch(name, value, len(capacities))
    for batch, (count, capacity) in enumerate(zip(counts, capacities, strict=True)):
        if count < 0:
            raise ArgumentError(f"{name} is {count} in batch {batch}; a count cannot be negative")
        if count > capacity:
            room = "the cache" if of == "keys" else "q"
            raise ArgumentError(
                f"{name} is {count}, beyond {room}, which holds {capacity} {of} in batch {batch}"
            )
    return counts


def sorted_key_indices(value: Any, shape: tuple[int, int, int], keys: int) -> Array:
    """`key_indices` as a (B, Hk, M, count) view of an int64 copy, with each list in rising order.

    A list's -1s then come first, and a kernel can find the keys within a band by bisection.
    """
    given = arguments.as_array("key_indices", value)
    if given.dtype.kind not in "iu" and given.size:
        raise ArgumentTypeError(f"key_indices has dtype {given.dtype}; it must hold integers")
    if given.ndim != 4:
        raise ArgumentError(
            f"key_indices has shape {given.shape}; it needs 4 axes: (batch, 1 or K's heads, "
            "queries, count)"
        )
    full, axes = (*shape, given.shape[3]), "batch, K's heads, queries, count"
    arguments.broadcast("key_indices", given, full, axes)
    if given.shape[3] > 1:  # a list that is one index, broadcast, must still count as repeating it
        given = np.broadcast_to(stored(given), (*stored(given).shape[:3], given.shape[3]))
    require_memory("key_indices", given.shape, 16)
    lists = np.sort(given, axis=3)
    if lists.size and (lists[..., 0].min() < -1 or lists[..., -1].max() >= keys):
        place = np.argwhere((given < -1) | (given >= keys))[0].tolist()
        raise ArgumentError(
            f"key_indices{place} is {given[tuple(place)]}; it must be one of the {keys} keys, "
            "counted from 0, or -1 for none"
        )
    repeats = (lists[..., 1:] == lists[..., :-1]) & (lists[..., 1:] >= 0)
    if repeats.any():
        *row, place = np.argwhere(repeats)[0].tolist()
        key = lists[(*row, place)]
        first, second = np.flatnonzero(given[tuple(row)] == key)[:2].tolist()
        raise ArgumentError(
            f"key_indices{[*row, second]} is {key}, as is key_indices{[*row, first]}; a query's "
            "keys must be distinct, so pad with -1"
        )
    return np.broadcast_to(np.ascontiguousarray(lists, np.int64), full)
