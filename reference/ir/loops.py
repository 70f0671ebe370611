"""Indexing maps: an op runs a nest of loops, and a map says which loops index each operand."""

from collections.abc import Sequence

from attnladder.reference.formats import Array
from attnladder.reference.ir import numerics
from attnladder.reference.ir.attributes import AffineMap
from attnladder.reference.ir.ssa import Op
from attnladder.reference.ir.types import Shape


def indexing_maps(op: Op) -> list[AffineMap]:
    maps = op.attribute("indexing_maps")
    if not isinstance(maps, list) or len(maps) != len(op.operands):
        raise ValueError(f"`indexing_maps` must list {len(op.operands)} maps, one an operand")
    for map, operand in zip(maps, op.operands, strict=True):
        if not isinstance(map, AffineMap):
            raise ValueError(
                f"the map of {operand.name} is {getattr(map, 'text', map)}; "
                "it must be an affine_map whose results are loops or 0"
            )
        if map.loops != maps[0].loops:
            raise ValueError("its maps differ in their number of loops")
        if len(map.results) != len(operand.type.shape):
            raise ValueError(
                f"{operand.name} has {len(operand.type.shape)} axes, "
                f"but its map has {len(map.results)} results"
            )
    return maps


def loop_sizes(op: Op, shapes: Sequence[Shape]) -> dict[int, int]:
    """The length of each loop, where an operand's shape tells it. All of them must agree."""
    maps = indexing_maps(op)
    sizes: dict[int, int] = {}
    told_by: dict[int, str] = {}
    for map, shape, operand in zip(maps, shapes, op.operands, strict=True):
        for axis, (loop, size) in enumerate(zip(map.results, shape, strict=True)):
            if loop is None and size == 0:
                raise ValueError(f"it reads index 0 of {operand.name}'s empty axis {axis}")
            if loop is None or size is None:
                continue
            told_by.setdefault(loop, f"axis {axis} of {operand.name}")
            if sizes.setdefault(loop, size) != size:
                raise ValueError(
                    f"axis {axis} of {operand.name} has size {size}, but {told_by[loop]} "
                    f"has size {sizes[loop]}, and loop d{loop} runs over both"
                )
    if unused := set(range(maps[0].loops)).difference(*(map.results for map in maps)):
        raise ValueError(f"loop d{min(unused)} indexes no operand, so it has no length")
    return sizes


def along_loops(array: Array, map: AffineMap, loops: Sequence[int], sizes: dict[int, int]) -> Array:
    """A view of an operand with one axis for each of `loops`.

    A step along a loop is a step along every axis that it indexes, or none: a broadcast.
    """
    strides = [
        sum(stride for stride, each in zip(array.strides, map.results, strict=True) if each == loop)
        for loop in loops
    ]
    return numerics.strided(array, [sizes[loop] for loop in loops], strides)
