"""Functions that only move elements: reshapes, transposes, broadcasts, slices and joins."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.upstream import slices
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.frontends.arrays.traced import (
    MOST_KNOWN,
    Traced,
    common_size,
    empty,
    following,
    generic,
    holding,
    require_shape,
)
from attnladder.reference.ir.frontends.arrays.tracer import (
    Size,
    factored,
    for_builder,
    is_natural,
    total,
)
from attnladder.reference.ir.rewriting.builder import tensor_type

TO_THE_END = 2**31 - 1  # exporters end an open slice at the largest integer of 32 or 64 bits


def resized(x: Traced, sizes: Sequence[Size]) -> Traced:
    """The same tensor, whose sizes are now known to equal these."""
    value = x.tracer.retyped(x.value, tensor_type(for_builder(sizes), Type(x.value.type.element)))
    return replace(x, value=value, sizes=tuple(sizes))


def reshape(x: Traced, shape: Sequence[Size]) -> Traced:
    """One size may be -1, which stands for what is left."""
    sizes, tracer = list(shape), x.tracer
    if sizes.count(-1) == 1 and (others := total(size for size in sizes if size != -1)) != 0:
        sizes[sizes.index(-1)] = total(x.sizes) // others
    require_shape(sizes)
    if tuple(sizes) == x.sizes:
        return x
    message = f"a tensor of shape {list(x.sizes)} cannot be reshaped to {list(shape)}"
    groups = _groups(x.sizes, sizes)
    for old, new in groups:
        tracer.require_equal(total(old), total(new), message)
    if 0 in sizes:
        return empty(tracer, sizes, x.element)
    if x.known is not None and all(isinstance(size, int) for size in sizes):
        return holding(tracer, x.known.reshape(np.array(sizes, int)), x.element)
    if not x.sizes or not sizes:  # a tensor without axes has no groups
        only = Traced(tracer, tracer.collapse(resized(x, [1] * x.rank).value, []))
        return broadcast(only, sizes)
    value = tracer.collapse(x.value, [len(old) for old, _ in groups])
    if len(sizes) > len(groups):
        value = tracer.expand("%reshaped", value, [for_builder(new) for _, new in groups])
    return resized(Traced(tracer, value), sizes)


def _groups(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[Size], list[Size]]]:
    """Cut both shapes into the shortest runs that hold equally many elements.

    Lifting follows a reshape one run at a time. [?, 4, ?, 16] and [4 * ?, ?, 16] have three.
    """

    def weight(sizes: list[Size]) -> tuple[int, int]:
        multiple, factors = factored(total(sizes))
        return len(factors), multiple

    left, right = list(old), list(new)
    groups: list[tuple[list[Size], list[Size]]] = []
    while left and right:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while weight(ours) != weight(theirs) and (left or right):
            if left and (weight(ours) < weight(theirs) or not right):
                ours.append(left.pop(0))
            else:
                theirs.append(right.pop(0))
        groups.append((ours, theirs))
    ours, theirs = groups.pop() if groups else ([], [])
    groups.append((ours + left, theirs + right))
    # Runs that only look alike may differ, but one run of everything is always right.
    return groups if weight(groups[-1][0]) == weight(groups[-1][1]) else [(list(old), list(new))]


def unsqueeze(x: Traced, *axes: int) -> Traced:
    sizes = list(x.sizes)
    for axis in sorted(x.axis(axis, len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return reshape(x, sizes)


def squeeze(x: Traced, *axes: int) -> Traced:
    dropped = set(map(x.axis, axes))
    return reshape(x, [size for axis, size in enumerate(x.sizes) if axis not in dropped])


def split_axis(x: Traced, axis: int, sizes: Sequence[Size]) -> Traced:
    return reshape(x, [*x.sizes[: x.axis(axis)], *sizes, *x.sizes[x.axis(axis) + 1 :]])


def merge_axes(x: Traced, first: int, last: int) -> Traced:
    start, stop = x.axis(first), x.axis(last) + 1
    return reshape(x, [*x.sizes[:start], total(x.sizes[start:stop]), *x.sizes[stop:]])


def spread(x: Traced, axes: Sequence[int], sizes: Sequence[Size]) -> Traced:
    """Axis `i` of `x` becomes axis `axes[i]` of a tensor of `sizes`. It repeats along the rest."""
    if len(set(axes) & set(range(len(sizes)))) != x.rank or len(axes) != x.rank:
        raise Invalid(f"{list(axes)} does not place {x.rank} axes among {len(sizes)}")
    if tuple(sizes) == x.sizes and list(axes) == sorted(axes):
        return x
    out = empty(x.tracer, sizes, x.element), range(len(sizes))
    return generic([following(x, axes, sizes)], [out], lambda element, _: [element])[0]


def broadcast(x: Traced, sizes: Sequence[Size]) -> Traced:
    return spread(x, range(len(sizes) - x.rank, len(sizes)), sizes)


def permute(x: Traced, order: Sequence[int]) -> Traced:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    axes = list(map(x.axis, order))
    if sorted(axes) != list(range(x.rank)):
        raise Invalid(f"{list(order)} is not a permutation of {x.rank} axes")
    if x.known is not None:
        return holding(x.tracer, x.known.transpose(axes), x.element)
    return spread(x, list(map(axes.index, range(x.rank))), [x.sizes[axis] for axis in axes])


def swap_axes(x: Traced, first: int, second: int) -> Traced:
    swapped = {x.axis(first): second, x.axis(second): first}
    return permute(x, [swapped.get(axis, axis) for axis in range(x.rank)])


def repeat_each(x: Traced, axis: int, times: Size) -> Traced:
    """[a, b] becomes [a, a, b, b], as the heads of K do for grouped queries."""
    if times == 1:
        return x
    axis = x.axis(axis)
    sizes = [*x.sizes[: axis + 1], times, *x.sizes[axis + 1 :]]
    places = [each + (each > axis) for each in range(x.rank)]
    return merge_axes(spread(x, places, sizes), axis, axis + 1)


def tile(x: Traced, times: Sequence[Size]) -> Traced:
    """[a, b] becomes [a, b, a, b], along each axis."""
    x = reshape(x, [1] * (len(times) - x.rank) + list(x.sizes))
    for axis, count in enumerate(times, x.rank - len(times)):
        if count != 1:
            x = merge_axes(repeat_each(unsqueeze(x, axis), axis, count), axis, axis + 1)
    return x


def window(
    x: Traced, starts: Sequence[Size], sizes: Sequence[Size], steps: Sequence[int] = ()
) -> Traced:
    """The part of `x` that has these sizes."""
    require_shape(sizes)
    steps = steps or [1] * x.rank
    if not len(starts) == len(sizes) == len(steps) == x.rank:
        raise Invalid(f"it needs a start and a size for each of {x.rank} axes")
    if tuple(sizes) == x.sizes and set(starts) <= {0} and set(steps) <= {1}:
        return x
    type = tensor_type(for_builder(sizes), x.element)
    op = x.tracer.add(slices.EXTRACT, [x.value], {"%slice": type})
    slices.set_slice(op, for_builder(starts), for_builder(sizes), for_builder(steps))
    return Traced(x.tracer, op.result, tuple(sizes))


def with_window(
    x: Traced, part: Traced, starts: Sequence[Size], steps: Sequence[int] = ()
) -> Traced:
    """`x`, with `part` in place of some of it."""
    if not len(starts) == part.rank == x.rank:
        raise Invalid(f"it needs a start and a size for each of {x.rank} axes")
    op = x.tracer.add(slices.INSERT, [part.value, x.value], {"%updated": x.value.type})
    lists = starts, part.sizes, steps or [1] * x.rank
    slices.set_slice(op, *map(for_builder, lists))
    return Traced(x.tracer, op.result, x.sizes)


def along(x: Traced, axis: int, own: Size, others: Sequence[Size]) -> list[Size]:
    """`others`, with `own` in the place of one axis."""
    return [own if each == x.axis(axis) else other for each, other in enumerate(others)]


def python_bounds(x: Traced, axis: int, start: Size, stop: Size, step: int) -> tuple[Size, Size]:
    """The first index and the length of `start:stop:step`, which Python would clamp to the axis.

    A bound that is known only at run time is not counted from the end unless it is negative.
    """
    length, tracer = x.size(axis), x.tracer
    if step <= 0:
        raise Invalid(f"its step is {step}, and must be positive")

    def clamped(bound: Size) -> Size:
        if isinstance(bound, int) and (bound == 0 or bound >= TO_THE_END):
            return length if bound else 0
        if is_natural(bound):
            return tracer.least(bound, length)
        is_negative = 1 if isinstance(bound, int) else tracer.least(tracer.most(-bound, 0), 1)
        return tracer.most(tracer.least(bound + length * is_negative, length), 0)

    first = clamped(start)
    return first, (tracer.most(clamped(stop) - first, 0) + (step - 1)) // step


def sliced(x: Traced, axis: int, start: Size, stop: Size = TO_THE_END, step: int = 1) -> Traced:
    """`start:stop:step` along one axis."""
    first, length = python_bounds(x, axis, start, stop, step)
    if x.known is not None and isinstance(first, int) and isinstance(length, int):
        chosen = np.array(range(first, first + length * step, step), int)
        return holding(x.tracer, x.known.take(chosen, axis), x.element)
    steps = [step if each == x.axis(axis) else 1 for each in range(x.rank)]
    return window(x, along(x, axis, first, [0] * x.rank), along(x, axis, length, x.sizes), steps)


def split(x: Traced, axis: int, lengths: Sequence[Size]) -> list[Traced]:
    start: Size = 0
    parts = []
    for length in lengths:
        parts.append(sliced(x, axis, start, start + length))
        start += length
    return parts


def concatenate(parts: Sequence[Traced], axis: int) -> Traced:
    if not parts or any(part.rank != parts[0].rank for part in parts):
        raise Invalid("it needs one tensor or more, all of one rank")
    first, axis = parts[0], parts[0].axis(axis)
    parts = [part for part in parts if part.sizes[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    others = [common_size(sizes) if at != axis else 0 for at, sizes in _by_axis(parts)]
    sizes = along(first, axis, sum(part.sizes[axis] for part in parts), others)
    known = [part.known for part in parts if part.known is not None and part.rank == 1]
    if len(known) == len(parts) and sum(map(len, known)) <= MOST_KNOWN:
        return holding(first.tracer, np.concatenate(known), first.element)
    results = {"%joined": tensor_type(for_builder(sizes), first.element)}
    op = first.tracer.add("tensor.concat", [part.value for part in parts], results, {"dim": axis})
    return Traced(first.tracer, op.result, tuple(sizes))


def _by_axis(parts: Sequence[Traced]) -> list[tuple[int, tuple[Size, ...]]]:
    return list(enumerate(zip(*(part.sizes for part in parts), strict=True)))


def pad(
    x: Traced, fill: Traced, before: Sequence[Size], after: Sequence[Size], gaps: Sequence[int] = ()
) -> Traced:
    """Put `fill` around `x`, and `gaps` times between its elements. A negative count crops."""
    tracer, steps = x.tracer, [gap + 1 for gap in gaps] or [1] * x.rank
    if not len(before) == len(after) == len(steps) == x.rank or min(steps, default=1) < 1:
        raise Invalid(f"it needs a padding for each of {x.rank} axes")
    starts = [tracer.most(count, 0) for count in before]
    inner = [
        tracer.most((n - 1) * step + 1, 0) if step > 1 else n
        for n, step in zip(x.sizes, steps, strict=True)
    ]
    grown = [a + n + tracer.most(b, 0) for a, n, b in zip(starts, inner, after, strict=True)]
    padded = with_window(broadcast(fill, grown), x, starts, steps)
    sizes = [a + n + b for a, n, b in zip(before, inner, after, strict=True)]
    return window(padded, [a - b for a, b in zip(starts, before, strict=True)], sizes)
