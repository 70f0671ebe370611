"""The layers that PyTorch and ONNX each have as one op. Narrow floats are computed in f32."""

import math
from collections.abc import Callable, Sequence
from operator import add
from typing import Any

import ml_dtypes

from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays.lookups import Index, gather
from attnladder.reference.ir.frontends.arrays.rearranging import (
    merge_axes,
    pad,
    repeat_each,
    reshape,
    split_axis,
    swap_axes,
)
from attnladder.reference.ir.frontends.arrays.reducing import (
    contract,
    matmul,
    mean,
    reduce,
    running,
)
from attnladder.reference.ir.frontends.arrays.traced import (
    I64,
    Number,
    Operand,
    Traced,
    apply,
    cast,
    empty,
    full,
    iota,
    where,
    widened,
)
from attnladder.reference.ir.frontends.arrays.tracer import Size, Symbolic, Tracer
from attnladder.reference.ir.rewriting.scalar_builder import BIT, F32


def in_f32(function: Callable[..., Traced], x: Traced, *others: Any) -> Traced:
    """`function(x, *others)`, rounded only once. A function of integers stays a float."""
    result = function(widened(x), *others)
    return result if x.element.is_integer else cast(result, x.element)


def sigmoid(x: Traced) -> Traced:
    return 1 / (1 + apply("exp", -x))


def softplus(x: Traced) -> Traced:
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def gelu(x: Traced, approximate: str) -> Traced:
    if approximate == "tanh":
        return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def softmax(x: Traced, axis: int) -> Traced:
    operands = [x.value, empty(x.tracer, x.sizes, x.element).value]
    attributes = {"dimension": x.axis(axis)}
    op = x.tracer.add("linalg.softmax", operands, {"%probs": x.value.type}, attributes)
    return Traced(x.tracer, op.result, x.sizes)


def safe_softmax(x: Traced, axis: int) -> Traced:
    """A row of nothing but -inf gives zeros, where the plain softmax gives NaN."""
    sees_no_key = reduce("and", apply("eq", x, -math.inf), [axis], keep=True)
    return where(sees_no_key, 0, softmax(x, axis))


def log_sum_exp(x: Traced, axes: Sequence[int], keep: bool = True) -> Traced:
    largest = reduce("max", x, axes, keep=True)
    largest = where(apply("isfinite", largest), largest, 0)
    sums = reduce("add", apply("exp", x - largest), axes, keep)
    return apply("log", sums) + reshape(largest, sums.sizes)


def log_softmax(x: Traced, axis: int) -> Traced:
    shifted = x - reduce("max", x, [axis], keep=True)
    return shifted - apply("log", reduce("add", apply("exp", shifted), [axis], keep=True))


def normalised(
    x: Traced,
    first_axis: int,
    weight: Traced | None,
    bias: Traced | None,
    epsilon: float,
    *,
    centred: bool = True,
) -> list[Traced]:
    """Layer norm, or RMS norm if not `centred`. Returns the result, the mean and 1 / deviation."""
    wide, axes = widened(x), range(x.axis(first_axis), x.rank)
    centre = mean(wide, axes, keep=True)
    wide = wide - centre if centred else wide
    inverse = apply("rsqrt", mean(wide * wide, axes, keep=True) + epsilon)
    result = wide * inverse
    result = result * cast(weight, wide.element) if weight else result
    result = result + cast(bias, wide.element) if bias else result
    return [cast(result, x.element), centre, inverse]


def positions(scores: Traced) -> tuple[Traced, Traced]:
    """The number of each row, as a column, and of each column."""
    rows, columns = scores.size(-2), scores.size(-1)
    return iota(scores.tracer, [rows, 1], 0), iota(scores.tracer, [columns], 0)


def triangle(x: Traced, diagonal: Operand, *, upper: bool) -> Traced:
    row, column = positions(x)
    return where(column >= row + diagonal if upper else column <= row + diagonal, x, 0)


def for_each_head(x: Traced, q: Traced) -> Traced:
    """K or V, with each of its heads repeated for the queries' heads that share it."""
    if min(x.rank, q.rank) < 3 or x.size(-3) in (1, q.size(-3)):
        return x
    own, all = x.size(-3), q.size(-3)
    if not isinstance(own, int) or not isinstance(all, int):
        return x  # dynamic counts of heads must then be equal
    if not own or all % own:
        raise Invalid(f"{all} heads of queries cannot share {own} of keys")
    return repeat_each(x, -3, all // own)


def scaled_scores(q: Traced, k: Traced, scale: float | None) -> Traced:
    """`scale * q @ k.T`, in f32 at least. The default scale is 1 / sqrt(head size)."""
    element, dim = q.element if q.element.bits > F32.bits else F32, q.size(-1)
    scores = matmul(q, swap_axes(for_each_head(k, q), -1, -2), element)
    if scale is None and isinstance(dim, int):
        scale = 1 / math.sqrt(dim or 1)
    return scores * (apply("rsqrt", full(q.tracer, [], dim, element)) if scale is None else scale)


def masked(scores: Traced, mask: Traced) -> Traced:
    """A mask of booleans keeps the keys where it is true, and any other is added."""
    if mask.element == BIT:
        return where(mask, scores, -math.inf)
    return scores + cast(mask, scores.element)


def weighted_values(probs: Traced, v: Traced) -> Traced:
    """As in a fused kernel, the probabilities are rounded to V's type for this product."""
    return matmul(cast(probs, v.element), for_each_head(v, probs))


def convolution(
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    steps: Sequence[int],
    padding: Sequence[Size],
    dilations: Sequence[int],
    groups: int,
) -> Traced:
    """`x` is (batch, channels, *image), and `weight` (outputs, channels of a group, *kernel).

    `padding` has the counts before each axis of the image, then those after.
    """
    count, kernel = x.rank - 2, weight.sizes[2:]
    if not len(steps) == len(dilations) == len(kernel) == len(padding) / 2 == count:
        raise Unsupported(f"it needs a step, a dilation and two paddings for each of {count} axes")
    if min([*steps, *dilations, groups]) < 1:
        raise Invalid("its steps, dilations and groups must be positive")
    zero = full(x.tracer, [], 0, x.element)
    x = pad(x, zero, [0, 0, *padding[:count]], [0, 0, *padding[count:]])
    axes = range(count)
    image = [(x.sizes[2 + a] - (kernel[a] - 1) * dilations[a] - 1) // steps[a] + 1 for a in axes]

    def source(index: Index) -> Index:
        place, offset = index[2 : 2 + count], index[2 + count :]
        return index[:2] + [place[a] * steps[a] + offset[a] * dilations[a] for a in axes]

    patches = split_axis(gather(x, [*x.sizes[:2], *image, *kernel], source), 1, [groups, -1])
    places, offsets = list(axes), [-1 - axis for axis in axes]
    weight = split_axis(weight, 0, [groups, -1])
    result = contract(
        patches, [*"ngc", *places, *offsets], weight, [*"goc", *offsets], [*"ngo", *places]
    )
    result = merge_axes(result, 1, 2)
    return result + reshape(bias, [-1] + [1] * count) if bias else result


def norm(x: Traced, axes: Sequence[int], keep: bool, *, squared: bool) -> Traced:
    if squared:
        return apply("sqrt", reduce("add", x * x, axes, keep))
    return reduce("add", apply("abs", x), axes, keep)


def cumulative_sum(x: Traced, axis: int) -> Traced:
    return running(x, axis, add) if x.element.is_integer else in_f32(running, x, axis, add)


def without_nan(x: Traced, nan: float, lowest: float | None, highest: float | None) -> Traced:
    """NaN and the infinities become these numbers. None is the type's own limit."""
    largest = float(ml_dtypes.finfo(x.element.dtype).max)  # type: ignore[no-untyped-call, unused-ignore]
    x = where(apply("ne", x, x), nan, x)
    x = where(apply("eq", x, math.inf), largest if highest is None else highest, x)
    return where(apply("eq", x, -math.inf), -largest if lowest is None else lowest, x)


def arange(tracer: Tracer, start: Number, stop: Number, step: Number, element: Type) -> Traced:
    if isinstance(step, Symbolic) or not step:
        raise Unsupported("its step must be a constant other than 0")
    count: Size
    if isinstance(start, int | float) and isinstance(stop, int | float):
        if not math.isfinite((stop - start) / step):
            raise Invalid("its range has no end")
        count = math.ceil((stop - start) / step)
    elif isinstance(start, float) or isinstance(stop, float) or isinstance(step, float):
        raise Unsupported("a range that is known only at run time must be one of integers")
    else:
        count = ((stop - start if step > 0 else start - stop) + (abs(step) - 1)) // abs(step)
    wide = Type("f64") if float in map(type, (start, step)) else I64
    numbers = iota(tracer, [tracer.most(count, 0)], 0, wide)
    numbers = numbers if step == 1 else numbers * step
    return cast(numbers if start == 0 else numbers + start, element)
