"""The rules of StableHLO's ops without regions. Their parameters have the specification's names."""

from collections.abc import Callable

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays import layers, lookups, rearranging, traced
from attnladder.reference.ir.frontends.arrays.lookups import Index, clamp, element_at
from attnladder.reference.ir.frontends.arrays.reducing import contract
from attnladder.reference.ir.frontends.arrays.traced import I64, Traced, apply, cast, where
from attnladder.reference.ir.frontends.arrays.tracer import Size
from attnladder.reference.ir.frontends.signatures import Call, Rule, binary, unary


def constant(call: Call, *, value: Constant) -> Traced:
    return traced.constant(call.tracer, value.data, traced.signless(value.type))


def compare(
    call: Call, a: Traced, b: Traced, *, comparison_direction: str, compare_type: str = ""
) -> Traced:
    if compare_type == "TOTALORDER" or comparison_direction.lower() not in traced.COMPARISONS:
        raise Unsupported(f"it cannot compare by {comparison_direction} {compare_type}")
    return apply(comparison_direction.lower(), a, b)


def dot_general(
    call: Call,
    lhs: Traced,
    rhs: Traced,
    *,
    lhs_batching_dimensions: list[int] | None = None,
    rhs_batching_dimensions: list[int] | None = None,
    lhs_contracting_dimensions: list[int] | None = None,
    rhs_contracting_dimensions: list[int] | None = None,
) -> Traced:
    """The result has the batch axes, then the other axes of `lhs`, then those of `rhs`."""
    batch = _pairs(lhs_batching_dimensions, rhs_batching_dimensions)
    summed = _pairs(lhs_contracting_dimensions, rhs_contracting_dimensions)
    # Each axis of `lhs` is labelled with its number. An axis of `rhs` takes its partner's label.
    partners = {rhs.axis(right): lhs.axis(left) for left, right in batch + summed}
    for right, left in partners.items():
        call.tracer.require_equal(lhs.sizes[left], rhs.sizes[right], "its operands' sizes differ")
    labels = [partners.get(axis, lhs.rank + axis) for axis in range(rhs.rank)]
    others = [label for label in [*range(lhs.rank), *labels] if label not in partners.values()]
    kept = [left for left, _ in batch] + others
    return contract(lhs, range(lhs.rank), rhs, labels, kept, call.element)


def _pairs(left: list[int] | None, right: list[int] | None) -> list[tuple[int, int]]:
    if len(left or []) != len(right or []):
        raise Invalid(f"its axes {left} and {right} do not pair up")
    return list(zip(left or [], right or [], strict=True))


def _sizes(call: Call, shape: list[Size] | None = None) -> list[Size]:
    """The result's. An op for dynamic shapes has them as an operand."""
    return list(call.declared.static_shape) if shape is None else shape


def broadcast_in_dim(
    call: Call, x: Traced, shape: list[Size] | None = None, *, broadcast_dimensions: list[int]
) -> Traced:
    return rearranging.spread(x, broadcast_dimensions, _sizes(call, shape))


def reshape(call: Call, x: Traced, shape: list[Size] | None = None) -> Traced:
    return rearranging.reshape(x, _sizes(call, shape))


def iota(call: Call, shape: list[Size] | None = None, *, iota_dimension: int) -> Traced:
    if iota_dimension not in range(len(sizes := _sizes(call, shape))):
        raise Invalid(f"its result has no axis {iota_dimension}")
    return traced.iota(call.tracer, sizes, iota_dimension, call.element)


def transpose(call: Call, x: Traced, *, permutation: list[int]) -> Traced:
    return rearranging.permute(x, permutation)


def reverse(call: Call, x: Traced, *, dimensions: list[int]) -> Traced:
    return lookups.flip(x, dimensions)


def concatenate(call: Call, *parts: Traced, dimension: int) -> Traced:
    return rearranging.concatenate(parts, dimension)


def get_dimension_size(call: Call, x: Traced, *, dimension: int) -> Traced:
    return traced.holding(call.tracer, x.size(dimension), call.element)


def slice_(
    call: Call, x: Traced, start_indices: list[Size], limit_indices: list[Size], strides: list[int]
) -> Traced:
    if not len(start_indices) == len(limit_indices) == len(strides) or min([1, *strides]) < 1:
        raise Invalid("it needs a start, a limit and a positive stride for each axis")
    ranges = zip(start_indices, limit_indices, strides, strict=True)
    sizes = [(limit - start + (stride - 1)) // stride for start, limit, stride in ranges]
    return rearranging.window(x, start_indices, sizes, strides)


def _starts(x: Traced, starts: tuple[Traced, ...], sizes: list[Size]) -> list[Size]:
    """Each is moved as far as it takes for a part of these sizes to lie within `x`."""
    if not len(starts) == len(sizes) == x.rank:
        raise Invalid(f"it needs a start and a size for each of {x.rank} axes")
    tracer, axes = x.tracer, zip(map(lookups.as_size, starts), x.sizes, sizes, strict=True)
    return [tracer.least(tracer.most(start, 0), whole - part) for start, whole, part in axes]


def dynamic_slice(call: Call, x: Traced, *starts: Traced, slice_sizes: list[Size]) -> Traced:
    return rearranging.window(x, _starts(x, starts, slice_sizes), slice_sizes)


def dynamic_update_slice(call: Call, x: Traced, update: Traced, *starts: Traced) -> Traced:
    return rearranging.with_window(x, update, _starts(x, starts, list(update.sizes)))


def pad(
    call: Call,
    x: Traced,
    fill: Traced,
    *,
    edge_padding_low: list[int],
    edge_padding_high: list[int],
    interior_padding: list[int],
) -> Traced:
    return rearranging.pad(x, fill, edge_padding_low, edge_padding_high, interior_padding)


def window_starts(
    x: Traced,
    table: Traced,
    vector_axis: int,
    indexed_axes: list[int] | None,
    batches: tuple[list[int] | None, list[int] | None],
) -> tuple[list[Size], Callable[[Index], dict[int, Traced]]]:
    """What `gather` and `scatter` share: a table with the start of one window of `x` in each row.

    A row runs along `vector_axis`, and holds a position for each of `indexed_axes`. `batches` pairs
    further axes of `x` with axes of the table, whose index is then the position.

    Returns the table's shape without `vector_axis`, and a function from an index into that shape to
    the start along each of those axes.
    """
    rows = [axis for axis in range(table.rank) if axis != vector_axis]
    shared = _pairs(*batches)
    if any(own not in rows for _, own in shared):
        raise Invalid("its batching dimensions are not among those of its indices")

    def starts(row: Index) -> dict[int, Traced]:
        found = {x.axis(axis): row[rows.index(own)] for axis, own in shared}
        for column, axis in enumerate(indexed_axes or []):
            index: list[Traced | int] = [*row[:vector_axis], column, *row[vector_axis:]]
            found[x.axis(axis)] = cast(element_at(table, index[: table.rank]), I64)
        return found

    return [table.sizes[axis] for axis in rows], starts


def gather(
    call: Call,
    x: Traced,
    table: Traced,
    slice_sizes: list[Size],
    *,
    index_vector_dim: int = 0,
    offset_dims: list[int] | None = None,
    collapsed_slice_dims: list[int] | None = None,
    start_index_map: list[int] | None = None,
    operand_batching_dims: list[int] | None = None,
    start_indices_batching_dims: list[int] | None = None,
) -> Traced:
    """Each row of the table gives a window of `x`, whose axes are the result's `offset_dims`."""
    batches = operand_batching_dims, start_indices_batching_dims
    shape, starts = window_starts(x, table, index_vector_dim, start_index_map, batches)
    dropped = (collapsed_slice_dims or []) + (operand_batching_dims or [])
    kept = dict(_pairs(offset_dims, [axis for axis in range(x.rank) if axis not in dropped]))
    rank = len(shape) + len(kept)
    if len(slice_sizes) != x.rank or not set(kept) <= set(range(rank)):
        raise Invalid("its slice sizes or offset dimensions do not fit its operands")
    rows = iter(shape)
    sizes = [slice_sizes[kept[axis]] if axis in kept else next(rows) for axis in range(rank)]

    def source(index: Index) -> Index:
        found = starts([own for axis, own in enumerate(index) if axis not in kept])
        positions = [
            clamp(found[axis], 0, size - slice_sizes[axis]) if axis in found else zero
            for axis, size in enumerate(x.sizes)
        ]
        for own, axis in kept.items():
            positions[axis] = positions[axis] + index[own] if axis in found else index[own]
        return positions

    zero = traced.scalar(call.tracer, 0, I64)
    return lookups.gather(x, sizes, source)


def _part(name: str) -> Rule:
    """A real number is its own real part, and has an imaginary part of 0."""
    return lambda call, x: apply(name, cast(x, Type(f"complex<{x.element.real}>")))


def optimization_barrier(call: Call, *tensors: Traced) -> tuple[Traced, ...]:
    return tensors


_UNARY = {
    **{
        name: name
        for name in ("abs", "cbrt", "ceil", "floor", "log", "rsqrt", "sqrt", "tan", "tanh")
    },
    "cosine": "cos",
    "sine": "sin",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "is_finite": "isfinite",
    "round_nearest_afz": "round",
    "round_nearest_even": "roundeven",
}
_BINARY = {
    **{name: name for name in ("add", "and", "or", "xor", "atan2", "complex", "shift_left")},
    **{name: name for name in ("shift_right_logical", "shift_right_arithmetic")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "remainder": "rem",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
}
_STABLEHLO: dict[str, Rule] = {
    **{name: unary(function) for name, function in _UNARY.items()},
    **{name: binary(function) for name, function in _BINARY.items()},
    "negate": lambda call, x: -x,
    "not": lambda call, x: ~x,
    "sign": lambda call, x: traced.sign(x),
    "logistic": lambda call, x: layers.in_f32(layers.sigmoid, x),
    "real": _part("re"),
    "imag": _part("im"),
    "convert": lambda call, x: cast(x, call.element),
    "select": lambda call, condition, yes, no: where(condition, yes, no),
    "clamp": lambda call, low, x, high: clamp(x, low, high),
    "optimization_barrier": optimization_barrier,
    "constant": constant,
    "compare": compare,
    "dot_general": dot_general,
    "broadcast_in_dim": broadcast_in_dim,
    "dynamic_broadcast_in_dim": broadcast_in_dim,
    "reshape": reshape,
    "dynamic_reshape": reshape,
    "iota": iota,
    "dynamic_iota": iota,
    "transpose": transpose,
    "reverse": reverse,
    "concatenate": concatenate,
    "get_dimension_size": get_dimension_size,
    "slice": slice_,
    "real_dynamic_slice": slice_,
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "pad": pad,
    "gather": gather,
    "dynamic_gather": gather,
}
_CHLO: dict[str, Rule] = {
    **{name: unary(name) for name in ("erf", "erfc", "sinh", "cosh", "asin", "acos", "atan")},
    "square": lambda call, x: x * x,
}
RULES = {f"stablehlo.{name}": rule for name, rule in _STABLEHLO.items()} | {
    f"chlo.{name}": rule for name, rule in _CHLO.items()
}
