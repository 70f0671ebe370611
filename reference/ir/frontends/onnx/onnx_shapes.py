"""The rules of ONNX's operators that make tensors, rearrange them or index them."""

from functools import partial

import numpy as np

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.dialects.shared.constants import known
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays import layers, lookups, rearranging, traced
from attnladder.reference.ir.frontends.arrays.traced import I64, Number, Traced, holding
from attnladder.reference.ir.frontends.arrays.tracer import Size, total
from attnladder.reference.ir.frontends.signatures import Call, Table, named
from attnladder.reference.ir.rewriting.scalar_builder import F32

RULES: Table = {}
rule = partial(named, RULES)


@rule("Constant")
def constant(
    call: Call,
    *,
    value: Constant | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Traced:
    if value:
        return traced.constant(call.tracer, value.data, traced.signless(value.type))
    for numbers, element in (
        (value_int, I64),
        (value_ints, I64),
        (value_float, F32),
        (value_floats, F32),
    ):
        if numbers is not None:
            return traced.constant(call.tracer, np.array(numbers), element)
    raise Invalid("it has no value")


@rule("ConstantOfShape")
def constant_of_shape(call: Call, sizes: list[Size], *, value: Constant | None = None) -> Traced:
    if value and value.data.size != 1:
        raise Invalid("its value must be one number")
    element = traced.signless(value.type) if value else F32
    return traced.full(call.tracer, sizes, value.data.item() if value else 0, element)


def _number(x: Traced) -> Number:
    if x.element.is_integer:
        return lookups.as_size(x)
    if (data := known(x.value)) is None or data.size != 1:
        raise Unsupported("a range of floats must have constant limits")
    return float(data.item())


@rule("Range")
def range_(call: Call, start: Traced, stop: Traced, step: Traced, *, stash_type: int = 1) -> Traced:
    return layers.arange(call.tracer, _number(start), _number(stop), _number(step), start.element)


@rule("Shape")
def shape(call: Call, x: Traced, *, start: int = 0, end: int | None = None) -> Traced:
    return holding(call.tracer, x.sizes[start:end])


RULES["Size"] = lambda call, x: holding(call.tracer, total(x.sizes))


@rule("Reshape")
def reshape(call: Call, x: Traced, sizes: list[Size], *, allowzero: bool = False) -> Traced:
    """A size of 0 keeps that of the same axis, unless `allowzero`."""
    kept = [x.size(at) if size == 0 and not allowzero else size for at, size in enumerate(sizes)]
    return rearranging.reshape(x, kept)


@rule("Flatten")
def flatten(call: Call, x: Traced, *, axis: int = 1) -> Traced:
    return rearranging.reshape(x, [total(x.sizes[:axis]), total(x.sizes[axis:])])


@rule("Unsqueeze")
def unsqueeze(call: Call, x: Traced, axes: list[int]) -> Traced:
    return rearranging.unsqueeze(x, *axes)


@rule("Squeeze")
def squeeze(call: Call, x: Traced, axes: list[int] | None = None) -> Traced:
    ones = [axis for axis, size in enumerate(x.sizes) if size == 1]
    return rearranging.squeeze(x, *(ones if axes is None else axes))


@rule("Transpose")
def transpose(call: Call, x: Traced, *, perm: list[int] | None = None) -> Traced:
    return rearranging.permute(x, perm or range(x.rank)[::-1])


@rule("Expand")
def expand(call: Call, x: Traced, sizes: list[Size]) -> Traced:
    return rearranging.broadcast(x, traced.common_shape(x.sizes, sizes))


@rule("Tile")
def tile(call: Call, x: Traced, times: list[Size]) -> Traced:
    return rearranging.tile(x, times)


@rule("Concat")
def concat(call: Call, *parts: Traced, axis: int) -> Traced:
    return rearranging.concatenate(parts, axis)


@rule("Split")
def split_(
    call: Call, x: Traced, split: list[Size] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Traced, ...]:
    """Without lengths the parts are equal, but for a shorter last one."""
    count = len(call.op.results) or 1
    return tuple(
        rearranging.split(x, axis, split or [(x.size(axis) + (count - 1)) // count] * count)
    )


@rule("Slice")
def slice_(
    call: Call,
    x: Traced,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Traced:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Invalid("it needs as many starts, ends, axes and steps")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:  # in the flipped tensor, element `i` is element `-1 - i`
            x, start, end, step = lookups.flip(x, [axis]), -1 - start, -1 - end, -step
        x = rearranging.sliced(x, axis, start, end, step)
    return x


@rule("Pad")
def pad(
    call: Call,
    x: Traced,
    pads: list[Size],
    fill: Traced | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Traced:
    padded = list(map(x.axis, axes or range(x.rank)))
    if mode != "constant" or len(pads) != 2 * len(padded):
        raise Unsupported("it can only pad with a constant, by two counts for each axis")
    before, after = (
        [half[padded.index(axis)] if axis in padded else 0 for axis in range(x.rank)]
        for half in (pads[: len(padded)], pads[len(padded) :])
    )
    fill = rearranging.reshape(fill, []) if fill else traced.full(call.tracer, [], 0, x.element)
    return rearranging.pad(x, fill, before, after)


@rule("Trilu")
def triangle(
    call: Call, x: Traced, diagonal: Traced | None = None, *, upper: bool = True
) -> Traced:
    return layers.triangle(x, diagonal or 0, upper=upper)


@rule("Gather")
def gather(call: Call, x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    return lookups.take(x, axis, indices)


@rule("GatherElements")
def gather_elements(call: Call, x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    return lookups.take_along(x, axis, indices)


def _columns(table: Traced, x: Traced, first_axis: int = 0) -> dict[int, Traced]:
    """Each row of the table is an index into `x`. These are its columns, by the axis of `x`."""
    count = table.size(-1)
    if not isinstance(count, int) or not 0 < count <= x.rank:
        raise Invalid(f"the last axis of its indices must have a static size from 1 to {x.rank}")
    columns = rearranging.split(table, -1, [1] * count)
    return {axis: rearranging.squeeze(each, -1) for axis, each in enumerate(columns, first_axis)}


@rule("GatherND")
def gather_nd(call: Call, x: Traced, table: Traced, *, batch_dims: int = 0) -> Traced:
    if batch_dims not in range(table.rank):
        raise Invalid(f"its indices do not have {batch_dims} batch axes")
    batches = {axis: traced.iota(call.tracer, table.sizes[:-1], axis) for axis in range(batch_dims)}
    return lookups.indexed(x, batches | _columns(table, x, batch_dims))


@rule("ScatterND")
def scatter_nd(
    call: Call, x: Traced, table: Traced, updates: Traced, *, reduction: str = "none"
) -> Traced:
    if reduction not in ("none", "add"):
        raise Unsupported(f"the reduction {reduction!r} is not supported")
    return lookups.put(x, _columns(table, x), updates, add=reduction == "add")


@rule("ScatterElements")
def scatter_elements(
    call: Call,
    x: Traced,
    indices: Traced,
    updates: Traced,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Traced:
    if reduction != "none":
        raise Unsupported(f"the reduction {reduction!r} is not supported")
    return lookups.put_along(x, axis, indices, updates)
