"""Functions that combine many elements: reductions, running totals and products of matrices."""

import math
from collections.abc import Callable, Hashable, Sequence

from attnladder.reference.ir.core.attributes import SEGMENTS, DenseArray
from attnladder.reference.ir.core.ssa import Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.iree.iree_scan import SCAN
from attnladder.reference.ir.dialects.shared.graph import integer_limits
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.frontends.arrays.rearranging import along, broadcast, unsqueeze
from attnladder.reference.ir.frontends.arrays.traced import (
    Number,
    Traced,
    apply,
    cast,
    common_size,
    empty,
    following,
    full,
    generic,
    holding,
    iota,
    where,
    widened,
)
from attnladder.reference.ir.frontends.arrays.tracer import total
from attnladder.reference.ir.rewriting.scalar_builder import BIT


def fold(
    tensors: Sequence[Traced],
    starts: Sequence[Traced],
    axes: Sequence[int],
    step: Callable[..., Sequence[Traced]],
) -> list[Traced]:
    """Along `axes`, `totals = step(*totals, *elements)`. Each of `starts` is one number."""
    first, count = tensors[0], len(tensors)
    dropped = set(map(first.axis, axes))
    kept = [axis for axis in range(first.rank) if axis not in dropped]
    outs = [(broadcast(start, [first.sizes[axis] for axis in kept]), kept) for start in starts]
    ins = [(x, range(x.rank)) for x in tensors]
    return generic(ins, outs, lambda *elements: step(*elements[count:], *elements[:count]))


def _neutral(name: str, element: Type) -> Number:
    """The number that changes no total."""
    if name not in ("max", "min") or element == BIT:
        return int(name in ("mul", "and", "min"))
    lowest, highest = integer_limits(element.dtype) if element.is_integer else (-math.inf, math.inf)
    return lowest if name == "max" else highest


def reduce(name: str, x: Traced, axes: Sequence[int], keep: bool = False) -> Traced:
    """`name` is "add", "mul", "max", "min", "and" or "or". `keep` leaves the axes with length 1."""
    if name == "mul" and x.known is not None and x.rank == 1 and axes:
        result = holding(x.tracer, total(x.known), x.element)
    else:
        start = full(x.tracer, [], _neutral(name, x.element), x.element)
        (result,) = fold([x], [start], axes, lambda so_far, term: [apply(name, so_far, term)])
    return unsqueeze(result, *set(map(x.axis, axes))) if keep else result


def mean(x: Traced, axes: Sequence[int], keep: bool = False) -> Traced:
    return cast(reduce("add", widened(x), axes, keep) / total(map(x.size, axes)), x.element)


def position_of(name: str, x: Traced, axis: int, keep: bool = False) -> Traced:
    """Where the first "max" or "min" lies. NaN beats every number."""
    is_best = apply("eq", x, reduce(name, x, [axis], keep=True)) | apply("ne", x, x)
    positions = where(is_best, iota(x.tracer, x.sizes, x.axis(axis)), x.size(axis))
    return reduce("min", positions, [axis], keep)


def running(x: Traced, axis: int, step: Callable[[Traced, Traced], Traced]) -> Traced:
    """Each element becomes the total of those up to it, as in a cumulative sum."""
    tracer, axis = x.tracer, x.axis(axis)

    def region(so_far: Value, term: Value) -> list[Value]:
        tracer.on_scalars = True
        return [step(Traced(tracer, so_far), Traced(tracer, term)).value]

    others = [size for size in along(x, axis, -1, x.sizes) if size != -1]
    outs = [empty(tracer, sizes, x.element).value for sizes in (x.sizes, others)]
    arguments = [Value(x.element, "%total"), Value(x.element, "%term")]
    block = tracer.region(arguments, region, "iree_linalg_ext.yield")
    attributes = {"dimension": axis, "inclusive": True, SEGMENTS: DenseArray("i32", [1, 2])}
    results = {"%running": outs[0].type, "%total": outs[1].type}
    op = tracer.add(SCAN, [x.value, *outs], results, attributes, [block])
    return Traced(tracer, op.result, x.sizes)


Labels = Sequence[Hashable]


def contract(
    a: Traced, a_axes: Labels, b: Traced, b_axes: Labels, kept: Labels, element: Type | None = None
) -> Traced:
    """`np.einsum` of two tensors, with a label for each axis. The result has those in `kept`."""
    element = element or a.element
    labels = list(dict.fromkeys([*kept, *a_axes, *b_axes]))
    if (len(a_axes), len(b_axes)) != (a.rank, b.rank) or len(set(kept)) < len(kept):
        raise Invalid(f"its axes do not fit tensors of shapes {list(a.sizes)} and {list(b.sizes)}")
    pairs = list(zip([*a_axes, *b_axes], a.sizes + b.sizes, strict=True))
    sizes = [common_size([size for own, size in pairs if own == label]) for label in labels]
    ins = [
        following(x, list(map(labels.index, axes)), sizes) for x, axes in ((a, a_axes), (b, b_axes))
    ]
    out = full(a.tracer, sizes[: len(kept)], 0, element), range(len(kept))

    def step(left: Traced, right: Traced, so_far: Traced) -> list[Traced]:
        return [so_far + cast(left, element) * cast(right, element)]

    return generic(ins, [out], step)[0]


def matmul(a: Traced, b: Traced, element: Type | None = None) -> Traced:
    """NumPy's `a @ b`."""
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    a_axes, b_axes = [*range(2 - a.rank, 0), *rows, "k"], [*range(2 - b.rank, 0), "k", *columns]
    if a.size(-1) != b.size(-1 - len(columns)) and 1 in (a.size(-1), b.size(-1 - len(columns))):
        a.tracer.require_equal(a.size(-1), b.size(-1 - len(columns)), "its inner sizes differ")
    batch = range(2 - max(a.rank, b.rank), 0)
    return contract(a, a_axes, b, b_axes, [*batch, *rows, *columns], element)


def einsum(equation: str, tensors: Sequence[Traced]) -> Traced:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise Invalid(f"{equation!r} does not name {len(tensors)} tensors")

    def labels(term: str, hidden: int) -> list[Hashable]:
        """The axes that `...` stands for are numbered from the last."""
        before, dots, after = term.partition("...")
        return [*before, *(range(-hidden, 0) if dots else ()), *after]

    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)]
    axes = list(map(labels, terms, hidden))
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    wanted = labels(output, max(hidden))
    if len(tensors) == 1:  # a product with 1 transposes, sums and takes diagonals alike
        tensors, axes = [*tensors, full(tensors[0].tracer, [], 1, tensors[0].element)], [*axes, []]
    result, own = tensors[0], axes[0]
    for at in range(1, len(tensors)):
        later = {label for each in [*axes[at + 1 :], wanted] for label in each}
        kept = [label for label in dict.fromkeys(own + axes[at]) if label in later]
        kept = wanted if at == len(tensors) - 1 else kept
        result, own = contract(result, own, tensors[at], axes[at], kept), kept
    return result
