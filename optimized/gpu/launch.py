"""A `Plan`, and the launches that carry it out, on a device or in the emulator."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnladder.optimized.gpu import call
from attnladder.reference.core.formats import Array, DType
from attnladder.reference.problem import Problem

# (address, item size, shape, strides in bytes, rows in a box) -> the 128 bytes of a tensor map
EncodeMap = Callable[[int, int, tuple[int, ...], tuple[int, ...], int], bytes]

# The struct `Maps` of kernels/wgmma_producer.cuh.
_MAPS = np.dtype({"names": ["map", "has"], "formats": ["(3,)V128", "3i4"], "itemsize": 448})


@dataclass(frozen=True)
class Plan:
    source: str
    grid: tuple[int, int]
    threads: int
    wave_size: int
    shared_bytes: int = 0  # dynamic
    box_rows: tuple[int, int, int] | None = None  # of Q, K and V, if the kernel takes tensor maps
    options: tuple[str, ...] = ()  # for the device's compiler
    pack: int = 1  # query heads that share a block
    merge: "Plan | None" = None  # follows a kernel whose second grid axis splits the keys

    def partials_shape(self, problem: Problem) -> tuple[int, ...]:
        return problem.batch, problem.heads, problem.queries, self.grid[1], 2 + problem.v_dim


def launches(
    plan: Plan,
    problem: Problem,
    arrays: Mapping[str, Any],
    dtypes: Mapping[str, DType],
    address_of: Callable[[Any], int],
    encode_map: EncodeMap,
) -> Iterator[tuple[Plan, tuple[Array, ...]]]:
    """Each kernel to run, with its arguments."""
    packed = call.pack(problem, arrays, dtypes, address_of, plan.pack, plan.grid[1])
    if plan.box_rows is None:
        yield plan, (packed,)
    else:
        maps = np.zeros(1, _MAPS)
        for index, (name, box_rows) in enumerate(zip("qkv", plan.box_rows, strict=True)):
            array = arrays[name]
            is_paged = name != "q" and problem.page_table is not None
            if packed[name]["is_wide"] and not is_paged and (strides := _map_strides(array)):
                layout = array.itemsize, array.shape, strides
                maps["map"][0, index] = encode_map(address_of(array), *layout, box_rows)
                maps["has"][0, index] = 1
        yield plan, (packed, maps)
    if plan.merge:
        yield plan.merge, (packed,)


def _map_strides(array: Any) -> tuple[int, ...] | None:
    """A tensor map's strides must be positive, even those of axes that have one element."""
    outer = zip(array.shape[:3], array.strides[:3], strict=True)
    strides = *(16 if size == 1 else stride for size, stride in outer), array.itemsize
    return strides if array.size and min(strides) > 0 else None
