"""Layouts: how the loops of an attention index a tensor.

    "b0 b1/7 n d"         K[b0, b1 // 7, n, d]: seven heads share one
    "b/10 m (b%10 d)"     the last axis holds ten heads side by side
    "1 n"                 an axis of length 1, then the keys; every other loop is a broadcast

Transposes, broadcasts and reshapes change only the layout, so lifting can follow them without
touching an element.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.types import Shape
from attnladder.reference.ir.errors import Invalid


class Factor(NamedTuple):
    """The index `loop // stride % size`. Only a loop's outermost factor can have a dynamic size."""

    loop: str
    size: int | None
    stride: int = 1


Axis = tuple[Factor, ...]  # the outermost first; an axis of length 1 has none
Layout = tuple[Axis, ...]
Loops = Mapping[str, int | None]  # the length of each
Sizes = Mapping[str, int]  # the same at run time

_FACTOR = r"([a-z]\d{0,2})(?:/([1-9]\d{0,17}))?(?:%([1-9]\d{0,17}))?"


def whole(loop: str, size: int | None) -> Axis:
    return () if size == 1 else (Factor(loop, size),)


def factors(layout: Iterable[Axis]) -> Axis:
    return tuple(factor for axis in layout for factor in axis)


def regrouped(flat: Axis, shape: Shape) -> Layout | None:
    """The same elements in the same order, in `shape`. None if no layout can say that."""
    left = _joined(flat)
    if 0 in shape or shape.count(None) > 1:
        return (tuple(left),) if len(shape) == 1 and [f.size for f in left] == [0] else None
    dynamic = shape.index(None) if None in shape else -1
    # The static axes are cut from the two ends, and a dynamic one gets what is left between them.
    inner = [_take(left, size or 0, innermost=True) for size in reversed(shape[dynamic + 1 :])]
    outer = [_take(left, size or 0, innermost=False) for size in shape[: max(dynamic, 0)]]
    axes = [*outer, *([tuple(left)] if None in shape else []), *reversed(inner)]
    if None in axes or (left and None not in shape):
        return None
    return tuple(axis or () for axis in axes)


def _joined(flat: Axis) -> list[Factor]:
    """Neighbours that are parts of one factor become that factor, so that equal layouts compare."""
    joined: list[Factor] = []
    for factor in flat:
        outer = joined[-1] if joined else None
        is_adjacent = outer and factor.size and outer.stride == factor.stride * factor.size
        if outer and is_adjacent and outer.loop == factor.loop:
            size = outer.size and outer.size * (factor.size or 0)
            joined[-1] = Factor(factor.loop, size, factor.stride)
        else:
            joined.append(factor)
    return joined


def _take(left: list[Factor], wanted: int, *, innermost: bool) -> Axis | None:
    """Remove an axis of length `wanted` from one end of `left`, splitting a factor if need be.

    Taking 4 from the inner end of a loop `b` of 32 gives `b%4`, and leaves `b/4`.
    """
    end = -1 if innermost else 0
    taken: list[Factor] = []
    while wanted > 1:
        if not left:
            return None
        loop, size, stride = left[end]
        if size and wanted % size == 0:  # the whole factor is needed
            taken.append(left.pop(end))
            wanted //= size
            continue
        divides = size % wanted == 0 if size else (size is None and innermost and len(left) == 1)
        if not divides:
            return None
        rest = size and size // wanted
        if innermost:
            taken.append(Factor(loop, wanted, stride))
            left[end] = Factor(loop, rest, stride * wanted)
        else:
            taken.append(Factor(loop, wanted, stride * (rest or 0)))
            left[end] = Factor(loop, rest, stride)
        break
    return tuple(reversed(taken) if innermost else taken)


def to_text(layout: Layout, loops: Loops) -> str:
    def spell(factor: Factor) -> str:
        loop, size, stride = factor
        outermost = size is None or size * stride == loops[loop]
        return loop + (f"/{stride}" if stride > 1 else "") + ("" if outermost else f"%{size}")

    axes = (" ".join(map(spell, axis)) or "1" for axis in layout)
    return " ".join(f"({axis})" if " " in axis else axis for axis in axes)


def from_text(text: str, loops: Loops) -> Layout:
    def read(word: str) -> Factor:
        found = re.fullmatch(_FACTOR, word)
        if not found or found[1] not in loops:
            raise Invalid(f"`{word[:40]}` is not a loop, or a part of one such as b/4 or b%4")
        length, stride = loops[found[1]], int(found[2] or 1)
        return Factor(found[1], int(found[3]) if found[3] else length and length // stride, stride)

    axes = re.findall(r"\(([^()]*)\)|(\S+)", text)
    return tuple(
        tuple(read(w) for w in (group or word).split() if w != "1") for group, word in axes
    )


def measurable_loops(layouts: Iterable[Layout]) -> set[str]:
    """The dynamic loops whose lengths can be read from tensors with these layouts."""
    dynamic = ([f.loop for f in axis if f.size is None] for layout in layouts for axis in layout)
    return {loops[0] for loops in dynamic if len(loops) == 1}


def measure(layout: Layout, shape: Sequence[int], sizes: dict[str, int]) -> None:
    """Add to `sizes` the dynamic loops whose lengths follow from a tensor's shape."""
    for axis, length in zip(layout, shape, strict=True):
        dynamic = [factor for factor in axis if factor.size is None]
        if len(dynamic) == 1 and (others := math.prod(f.size for f in axis if f.size is not None)):
            sizes.setdefault(dynamic[0].loop, length // others * dynamic[0].stride)


def _sized(layout: Layout, sizes: Sizes) -> list[list[Factor]]:
    return [
        [f._replace(size=sizes[f.loop] // f.stride) if f.size is None else f for f in axis]
        for axis in layout
    ]


def _lengths(parts: Iterable[Factor]) -> list[int]:
    return [part.size or 0 for part in parts]


def _parts(loop: str, flat: Sequence[Factor], sizes: Sizes) -> list[Factor]:
    """All of a loop, outermost first: its factors in `flat`, and the broadcasts between them."""
    parts: list[Factor] = []
    reached = 1
    own = sorted((factor for factor in flat if factor.loop == loop), key=lambda f: f.stride)
    for factor in [*own, Factor(loop, 1, sizes[loop])]:
        if factor.stride != reached:
            if not reached or factor.stride % reached:
                raise Invalid(f"loop {loop} has length {sizes[loop]}, which its parts do not fit")
            parts.append(Factor(loop, factor.stride // reached, reached))
        parts.append(factor)
        reached = factor.stride * (factor.size or 0)
    parts.pop()  # the factor that only marked the end of the loop
    return parts[::-1] or [Factor(loop, 1)]


def arranged(array: Array, layout: Layout, groups: Sequence[Sequence[str]], sizes: Sizes) -> Array:
    """A view as (*leading, rows, columns), for `groups` of loops in that order.

    The leading axes stay apart, so that one which is only repeated keeps its stride of 0.
    """
    axes = _sized(layout, sizes)
    for index, (axis, length) in enumerate(zip(axes, array.shape, strict=True)):
        if (wanted := math.prod(_lengths(axis))) != length:
            loops = " and ".join(f"loop {factor.loop}" for factor in axis) or "its layout"
            raise Invalid(f"axis {index} has size {length}, but for {loops} it needs {wanted}")
    flat = [factor for axis in axes for factor in axis]
    leading, *matrix = ([p for loop in g for p in _parts(loop, flat, sizes)] for g in groups)
    parts = leading + matrix[0] + matrix[1]
    view = array.reshape(_lengths(flat)).transpose([flat.index(p) for p in parts if p in flat])
    view = view.reshape([(part.size or 0) if part in flat else 1 for part in parts])
    shape = _lengths(leading) + [math.prod(_lengths(group)) for group in matrix]
    return numerics.reshape(np.broadcast_to(view, _lengths(parts)), shape)


def laid_out(array: Array, layout: Layout, loops: Sequence[str], sizes: Sizes) -> Array:
    """The way back, from an array that runs over `loops` in that order."""
    axes = _sized(layout, sizes)
    flat = [factor for axis in axes for factor in axis]
    parts = [part for loop in loops for part in _parts(loop, flat, sizes)]
    array = array.reshape(_lengths(parts))[(*(slice(None) if p in flat else 0 for p in parts), ...)]
    kept = [part for part in parts if part in flat]
    shape = [math.prod(_lengths(axis)) for axis in axes]
    return array.transpose(list(map(kept.index, flat))).reshape(shape)
