"""Keeps the capstone's `Cache` objects between the grader's requests."""

import tracemalloc
from typing import Any

import numpy as np
from numpy.typing import NDArray

_caches: dict[int, Any] = {}


def new_cache(cache_class: Any, heads: int, dim: int, capacity: int, *, number: int) -> None:
    _caches[number] = cache_class(heads, dim, capacity)


def append_and_attend(
    _: Any, q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], *, number: int
) -> tuple[Any, int]:
    """The result, and the most bytes that were allocated at once on the way to it."""
    tracemalloc.start()
    try:
        _caches[number].append(k, v)
        k[...] = v[...] = np.nan  # a model may reuse its buffers, so a cache must hold copies
        return _caches[number].attend(q), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
