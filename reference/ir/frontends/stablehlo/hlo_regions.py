"""The rules of StableHLO's ops that hold other ops: reductions, scatters, loops and branches."""

from collections.abc import Sequence

from attnladder.reference.ir.core.attributes import Constant, Symbol
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays import lookups, reducing
from attnladder.reference.ir.frontends.arrays.lookups import Index, clamp, element_at
from attnladder.reference.ir.frontends.arrays.traced import Traced, apply, traced, where
from attnladder.reference.ir.frontends.signatures import Call, Rule, tensors_only
from attnladder.reference.ir.frontends.stablehlo.hlo_arrays import window_starts


def reduce(call: Call, *operands: Traced, dimensions: list[int]) -> tuple[Traced, ...]:
    count = len(operands) // 2
    if not count or len(operands) % 2:
        raise Invalid("it needs a first value for each tensor")
    tensors, starts = operands[:count], operands[count:]
    return tuple(reducing.fold(tensors, starts, dimensions, lambda *each: call.region(0, *each)))


def reduce_window(
    call: Call,
    x: Traced,
    start: Traced,
    *,
    window_dimensions: list[int],
    padding: Constant | None = None,
    window_strides: list[int] | None = None,
    base_dilations: list[int] | None = None,
    window_dilations: list[int] | None = None,
) -> Traced:
    """Only as JAX writes a cumulative sum or max: a window as long as one axis, that slides in."""
    steps = {*(window_strides or []), *(base_dilations or []), *(window_dilations or [])}
    pads = padding.data.tolist() if padding and padding.type.shape == (x.rank, 2) else None
    for axis, length in enumerate(x.sizes):
        window = [length if each == axis else 1 for each in range(x.rank)]
        if steps <= {1} and window_dimensions == window and pads == [[n - 1, 0] for n in window]:
            return reducing.running(x, axis, lambda total, term: call.region(0, total, term)[0])
    raise Unsupported("it is supported only as a running total along one axis")


def scatter(
    call: Call,
    x: Traced,
    table: Traced,
    updates: Traced,
    *,
    index_vector_dim: int = 0,
    update_window_dims: list[int] | None = None,
    inserted_window_dims: list[int] | None = None,
    scatter_dims_to_operand_dims: list[int] | None = None,
    input_batching_dims: list[int] | None = None,
    scatter_indices_batching_dims: list[int] | None = None,
) -> Traced:
    """Each row of the table gives a window of `x` to update. What falls outside `x` is dropped."""
    batches = input_batching_dims, scatter_indices_batching_dims
    shape, starts = window_starts(x, table, index_vector_dim, scatter_dims_to_operand_dims, batches)
    dropped = (inserted_window_dims or []) + (input_batching_dims or [])
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    # For each axis of `x` that the window spans, its axis in `updates`.
    spans = dict(zip(kept, map(updates.axis, update_window_dims or []), strict=False))
    if len(set(spans.values())) != len(kept) or updates.rank != len(shape) + len(kept):
        raise Invalid("its window dimensions do not fit its operands")

    def updated(index: Index, row: Index, old: Traced) -> Traced:
        found, tests, offsets = starts(row), [], {}
        for axis, position in enumerate(index):
            offset = position - found[axis] if axis in found else position
            inside = clamp(offset, 0, updates.sizes[spans[axis]] - 1 if axis in spans else 0)
            tests.append(apply("eq", offset, inside))
            offsets[spans.get(axis)] = inside
        rows = iter(row)
        new = element_at(updates, [offsets.get(axis) or next(rows) for axis in range(updates.rank)])
        return where(lookups.all_of(x, tests), call.region(0, old, new)[0], old)

    return lookups.scatter(x, shape, updated)


def _with_results(call: Call, op: Op) -> tuple[Traced, ...]:
    """An op of `scf`, given the results of the op that it stands for."""
    results = [op.add_result(value.type) for value in call.op.results]
    return tuple(traced(call.tracer, value) for value in results)


def _as_declared(call: Call, tensors: Sequence[Traced]) -> list[Value]:
    if len(tensors) != len(call.op.results):
        raise Invalid(f"it needs a value for each of its {len(call.op.results)} results")
    pairs = zip(tensors, call.op.results, strict=True)
    return [call.tracer.retyped(x.value, result.type) for x, result in pairs]


def while_(call: Call, *first: Traced) -> tuple[Traced, ...]:
    tracer = call.tracer

    def condition(*carried: Value) -> list[Value]:
        goes_on = call.region(0, *(traced(tracer, value) for value in carried))[0]
        return [element_at(goes_on, []).value, *carried]

    def body(*carried: Value) -> list[Value]:
        return _as_declared(call, call.region(1, *(traced(tracer, value) for value in carried)))

    regions = [
        tracer.region([Value(value.type, "%carried") for value in call.op.results], build, end)
        for build, end in ((condition, "scf.condition"), (body, "scf.yield"))
    ]
    return _with_results(call, tracer.add("scf.while", _as_declared(call, first), {}, {}, regions))


def case(call: Call, choice: Traced) -> tuple[Traced, ...]:
    """A choice that is out of range takes the last branch."""
    tracer, last = call.tracer, len(call.op.regions) - 1
    if last >= 64:
        raise Unsupported("it has more than 64 branches")

    def from_branch(number: int) -> Sequence[Traced]:
        if number >= last:
            return call.region(number)
        taken = tracer.region([], lambda: _as_declared(call, call.region(number)), "scf.yield")
        other = tracer.region([], lambda: _as_declared(call, from_branch(number + 1)), "scf.yield")
        condition = element_at(apply("eq", choice, number), []).value
        return _with_results(call, tracer.add("scf.if", [condition], {}, {}, [taken, other]))

    return tuple(from_branch(0))


def composite(call: Call, *operands: Traced, decomposition: Symbol) -> tuple[Traced, ...]:
    body = call.walker.body_of(decomposition.name)
    return tuple(tensors_only(call.walker.inline(body, operands)))


_RULES: dict[str, Rule] = {
    "reduce": reduce,
    "reduce_window": reduce_window,
    "scatter": scatter,
    "while": while_,
    "case": case,
    "composite": composite,
}
RULES = {f"stablehlo.{name}": rule for name, rule in _RULES.items()}
