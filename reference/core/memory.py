"""Refusing a tensor that cannot fit, before it is allocated.

NumPy's own MemoryError is not enough: the system lends address space freely, and then kills the
process that touches it.
"""

import math
import os
from collections.abc import Sequence

from attnladder.reference.core.errors import ArgumentError

PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(what: str, shape: Sequence[int], bytes_per_element: int) -> None:
    """Raise `ArgumentError` unless `shape` fits in memory at this cost for each element."""
    needed = math.prod(shape) * bytes_per_element
    if needed > PHYSICAL_BYTES:
        raise ArgumentError(
            f"{what} is too large for memory: {'x'.join(map(str, shape))} needs about "
            f"{needed >> 30:,} GiB, and this machine has {PHYSICAL_BYTES >> 30} GiB"
        )
