"""Gathers and scatters: reading and writing at positions that are computed as the function runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np

from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.frontends.arrays.rearranging import broadcast, reshape
from attnladder.reference.ir.frontends.arrays.traced import (
    I64,
    MOST_KNOWN,
    Operand,
    Traced,
    apply,
    cast,
    common_shape,
    empty,
    generate,
    generic,
    holding,
    loop_index,
    scalar,
    where,
)
from attnladder.reference.ir.frontends.arrays.tracer import Size, Symbolic, total
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.rewriting.scalar_builder import BIT

Index = list[Traced]  # a scalar for each axis


def element_at(x: Traced, index: Sequence[Traced | int]) -> Traced:
    positions = [
        cast(each, INDEX).value if isinstance(each, Traced) else x.tracer.index(each)
        for each in index
    ]
    op = x.tracer.add("tensor.extract", [x.value, *positions], {"%element": x.element})
    return Traced(x.tracer, op.result)


def as_sizes(x: Traced) -> list[Size] | None:
    """The elements of a short list of integers, or None for any other tensor."""
    if x.known is not None:
        return list(x.known.flat)
    count = total(x.sizes)
    if not x.element.is_integer or not isinstance(count, int) or count > MOST_KNOWN:
        return None
    elements = (element_at(reshape(x, [count]), [at]) for at in range(count))
    return [Symbolic(x.tracer, cast(each, INDEX).value, is_natural=False) for each in elements]


def as_size(x: Traced) -> Size:
    if len(sizes := as_sizes(x) or []) != 1:
        raise Invalid(f"it needs one integer where it has a {x.value.type}")
    return sizes[0]


def clamp(x: Traced, low: Operand, high: Operand) -> Traced:
    return apply("min", apply("max", x, low), high)


def position_at(indices: Traced, index: Sequence[Traced | int], length: Size) -> Traced:
    """An element of `indices`, for an axis of this length. A negative one counts from the end."""
    if not indices.element.is_integer or indices.element == BIT:
        raise Invalid(f"its indices must be integers, not {indices.element}")
    position = cast(element_at(indices, index), I64)
    return position + where(position < 0, length, 0, I64)


def gather(x: Traced, sizes: Sequence[Size], source: Callable[[Index], Sequence[Traced]]) -> Traced:
    """The tensor whose element at each index is `x[source(index)]`."""
    return generate(x.tracer, sizes, x.element, lambda index: element_at(x, source(index)))


def flip(x: Traced, axes: Sequence[int]) -> Traced:
    last = {x.axis(axis): x.size(axis) - 1 for axis in axes}
    if x.known is not None:
        return holding(x.tracer, np.flip(x.known, tuple(last)), x.element)

    def source(index: Index) -> Index:
        return [last[axis] - own if axis in last else own for axis, own in enumerate(index)]

    return gather(x, x.sizes, source)


def take(x: Traced, axis: int, indices: Traced) -> Traced:
    """`np.take`."""
    length = x.size(axis)
    if x.known is not None and indices.known is not None and isinstance(length, int):
        numbers = [each for each in indices.known.flat if isinstance(each, int)]
        if len(numbers) == indices.known.size and all(-length <= n < length for n in numbers):
            return holding(x.tracer, x.known.take(indices.known.astype(int), axis), x.element)
    return indexed(x, {x.axis(axis): indices})


def take_along(x: Traced, axis: int, indices: Traced) -> Traced:
    """`np.take_along_axis`."""
    axis = x.axis(axis)

    def source(index: Index) -> Index:
        return [*index[:axis], position_at(indices, index, x.sizes[axis]), *index[axis + 1 :]]

    return gather(x, indices.sizes, source)


class _FancyIndex:
    """NumPy's `x[:, a, b]`, for `{1: a, 2: b}`.

    The tensors broadcast to one `shape`. In the result, its axes stand where the indexed axes
    stood if those are neighbours, and otherwise first.
    """

    def __init__(self, x: Traced, indices: Mapping[int, Traced]) -> None:
        if not indices or max(indices) >= x.rank:
            raise Invalid(f"it needs from 1 to {x.rank} tensors of indices")
        self.x, self.shape = x, common_shape(*(each.sizes for each in indices.values()))
        self.indices = {axis: broadcast(each, self.shape) for axis, each in indices.items()}
        self.others = [axis for axis in range(x.rank) if axis not in indices]
        self.at = min(indices) if max(indices) - min(indices) < len(indices) else 0
        others = [x.sizes[axis] for axis in self.others]
        self.sizes = [*others[: self.at], *self.shape, *others[self.at :]]

    def positions(self, index: Index) -> dict[int, Traced]:
        """For an index into `shape`, the position along each indexed axis."""
        return {
            axis: position_at(each, index, self.x.sizes[axis])
            for axis, each in self.indices.items()
        }


def indexed(x: Traced, indices: Mapping[int, Traced]) -> Traced:
    fancy = _FancyIndex(x, indices)
    start, stop = fancy.at, fancy.at + len(fancy.shape)

    def source(index: Index) -> Index:
        found = dict(zip(fancy.others, index[:start] + index[stop:], strict=True))
        found |= fancy.positions(index[start:stop])
        return [found[axis] for axis in range(x.rank)]

    return gather(x, fancy.sizes, source)


def scatter(
    x: Traced, steps: Sequence[Size], updated: Callable[[Index, Index, Traced], Traced]
) -> Traced:
    """At each point `step` of a nest of loops, every element becomes `updated(index, step, old)`.

    `linalg` cannot write to a computed position, so each element asks whether it is the one meant.
    """
    tracer, loops = x.tracer, range(x.rank + len(steps))

    def body(_: Traced, old: Traced) -> list[Traced]:
        index = [loop_index(tracer, loop) for loop in loops]
        return [updated(index[: x.rank], index[x.rank :], old)]

    counter = empty(tracer, steps, BIT), loops[x.rank :]  # it only gives those loops their lengths
    return generic([counter], [(x, loops[: x.rank])], body)[0]


def all_of(x: Traced, conditions: Sequence[Traced]) -> Traced:
    return reduce(Traced.__and__, conditions, scalar(x.tracer, True, BIT))


def put(x: Traced, indices: Mapping[int, Traced], values: Traced, *, add: bool = False) -> Traced:
    """NumPy's `x[:, a, b] = values`, or `np.add.at`."""
    fancy = _FancyIndex(x, indices)
    values = broadcast(cast(values, x.element), fancy.sizes)

    def updated(index: Index, step: Index, old: Traced) -> Traced:
        positions = fancy.positions(step).items()
        is_meant = all_of(x, [apply("eq", index[axis], each) for axis, each in positions])
        others = [index[axis] for axis in fancy.others]
        new = element_at(values, [*others[: fancy.at], *step, *others[fancy.at :]])
        return where(is_meant, old + new if add else new, old)

    return scatter(x, fancy.shape, updated)


def put_along(x: Traced, axis: int, indices: Traced, values: Traced) -> Traced:
    """`np.put_along_axis`, where `indices` may cover only the start of each other axis."""
    axis = x.axis(axis)
    if indices.rank != x.rank:
        raise Invalid(f"its indices must have {x.rank} axes")
    if x.known is not None and values.known is not None and x.rank == 1:  # a shape is edited
        edited, places = list(x.known), as_sizes(indices) or []
        if places and all(place in range(len(edited)) for place in places):
            new = dict(zip(places, values.known.flat, strict=False))
            return holding(x.tracer, [new.get(at, old) for at, old in enumerate(edited)], x.element)

    def updated(index: Index, step: Index, old: Traced) -> Traced:
        source = [*index[:axis], *step, *index[axis + 1 :]]
        inside = [
            apply("min", own, size - 1) for own, size in zip(source, indices.sizes, strict=True)
        ]
        tests = [apply("eq", *pair) for pair in zip(source, inside, strict=True)]
        tests.append(apply("eq", position_at(indices, inside, x.sizes[axis]), index[axis]))
        return where(all_of(x, tests), element_at(values, inside), old)

    return scatter(x, [indices.sizes[axis]], updated)
