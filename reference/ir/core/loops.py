"""Indexing maps: an op runs a nest of loops, and a map says which loops index each operand."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.affine_maps import AffineMap, ComputedMap, Variable
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Shape
from attnladder.reference.ir.errors import Invalid

Map = AffineMap | ComputedMap

MAX_LOOPS = 32  # the most axes that NumPy broadcasts
MAX_TRIPS = 1 << 20  # of loops that run one step at a time
INDEX = np.dtype(np.int64)


def checked_maps(op: Op, maps: Any) -> list[Map]:
    if not isinstance(maps, list) or len(maps) != len(op.operands):
        raise Invalid(f"`indexing_maps` must list {len(op.operands)} maps, one an operand")
    for map, operand in zip(maps, op.operands, strict=True):
        if not isinstance(map, Map) or map.symbols:
            raise Invalid(f"the map of {operand.name} must be an affine_map without symbols")
        if map.loops != maps[0].loops:
            raise Invalid("its maps differ in their number of loops")
        if map.loops > MAX_LOOPS:
            raise Invalid(f"it has more than {MAX_LOOPS} loops")
        if not operand.type.ranked:
            raise Invalid(f"{operand.name} must have a known number of axes")
        if len(map.results) != len(operand.type.shape):
            raise Invalid(
                f"{operand.name} has {len(operand.type.shape)} axes, "
                f"but its map has {len(map.results)} results"
            )
    return maps


def indexing_maps(op: Op) -> list[AffineMap]:
    """The maps of an op that allows no arithmetic in them."""
    maps = checked_maps(op, op.attribute("indexing_maps"))
    plain = [map for map in maps if isinstance(map, AffineMap)]
    if len(plain) < len(maps):
        raise Invalid("each of its maps must be an affine_map whose results are loops or 0")
    return plain


def plain_loops(map: Map) -> list[int | None]:
    """For each axis, the loop that is its index as it stands, if one is."""
    if isinstance(map, AffineMap):
        return list(map.results)
    return [each.position if isinstance(each, Variable) else None for each in map.results]


def loop_sizes(op: Op, shapes: Sequence[Shape], maps: Sequence[Map] = ()) -> dict[int, int]:
    """The length of each loop, where an operand's shape gives it. All of them must agree."""
    maps = maps or indexing_maps(op)
    sizes: dict[int, int] = {}
    first_axis: dict[int, str] = {}
    for map, shape, operand in zip(maps, shapes, op.operands, strict=True):
        for axis, (loop, size) in enumerate(zip(plain_loops(map), shape, strict=True)):
            if loop is None or size is None:
                continue
            first_axis.setdefault(loop, f"axis {axis} of {operand.name}")
            if sizes.setdefault(loop, size) != size:
                raise Invalid(
                    f"axis {axis} of {operand.name} has size {size}, but {first_axis[loop]} "
                    f"has size {sizes[loop]}, and loop d{loop} runs over both"
                )
    return sizes


def along_loops(array: Array, map: AffineMap, loops: Sequence[int], sizes: dict[int, int]) -> Array:
    """A view of an operand with one axis for each of `loops`.

    A step along a loop is a step along every axis that it indexes, or none: a broadcast.
    """
    shape = [sizes[loop] for loop in loops]
    if all(shape) and not array.size:
        raise Invalid("it reads index 0 of an empty axis")
    strides = [
        sum(stride for stride, each in zip(array.strides, map.results, strict=True) if each == loop)
        for loop in loops
    ]
    return numerics.strided(array, shape, strides)


def loop_index(loops: Sequence[range], loop: int) -> Array:
    """One loop's index at every point, with an axis for each loop."""
    points = loops[loop]
    numerics.make_room([len(points)], INDEX)
    shape = [len(points) if axis == loop else 1 for axis in range(len(loops))]
    return np.arange(points.start, points.stop).reshape(shape)


def loop_indices(loops: Sequence[range]) -> list[Array]:
    return [loop_index(loops, loop) for loop in range(len(loops))]


def positions(map: Map, loops: Sequence[range], shape: Sequence[int]) -> tuple[Any, ...]:
    """The NumPy index that picks an operand's element for every point of `loops`."""
    sample = map.apply(loop_indices([points[:2] for points in loops]))
    varying = np.broadcast_shapes((1,) * len(loops), *(np.shape(index) for index in sample))
    numerics.make_room([len(x) for x, n in zip(loops, varying, strict=True) if n > 1], INDEX)
    indices = map.apply(loop_indices(loops))
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        for extreme in (np.min(index), np.max(index)):
            if not 0 <= extreme < size:
                raise Invalid(f"a map gives index {extreme} for axis {axis}, of size {size}")
    return (*indices, ...)


def each_point(loops: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """Every point of a nest of loops in turn."""
    counts = [max(0, -((each.start - each.stop) // each.step)) for each in loops]
    require_few_trips(math.prod(counts))
    return itertools.product(*loops) if all(counts) else iter(())


def require_few_trips(trips: int) -> None:
    if trips > MAX_TRIPS:
        raise Invalid(f"it would take more than {MAX_TRIPS:,} steps, one after the other")
