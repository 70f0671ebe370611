"""The rules of ATen's ops that make tensors, rearrange them or index them."""

from functools import partial

from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays import layers, lookups, rearranging, traced
from attnladder.reference.ir.frontends.arrays.rearranging import TO_THE_END, along
from attnladder.reference.ir.frontends.arrays.traced import Number, Traced, apply, cast, full, where
from attnladder.reference.ir.frontends.arrays.tracer import Size
from attnladder.reference.ir.frontends.signatures import Call, Rule, Table, named
from attnladder.reference.ir.rewriting.scalar_builder import BIT

RULES: Table = {}
rule = partial(named, RULES)

MOST_PARTS = 4096  # of a split, each of which is an op


# Making tensors.


def _filled_with(number: int) -> dict[str, Rule]:
    def of_shape(call: Call, sizes: list[Size], *_: object) -> Traced:
        return full(call.tracer, sizes, number, call.element)

    def new(call: Call, like: Traced, sizes: list[Size], *_: object) -> Traced:
        return of_shape(call, sizes)

    def shaped_like(call: Call, like: Traced, *_: object) -> Traced:
        return of_shape(call, list(like.sizes))

    return {"{}": of_shape, "new_{}": new, "{}_like": shaped_like}


for _word, _number in ("zeros", 0), ("ones", 1), ("empty", 0):
    RULES |= {name.format(_word): each for name, each in _filled_with(_number).items()}
rule("empty.memory_format", "empty_strided")(RULES.pop("empty"))


@rule("full")
def full_of_shape(call: Call, sizes: list[Size], number: Number, *_: object) -> Traced:
    return full(call.tracer, sizes, number, call.element)


@rule("new_full")
def new_full(call: Call, like: Traced, sizes: list[Size], number: Number, *_: object) -> Traced:
    return full(call.tracer, sizes, number, call.element)


@rule("full_like", "fill.Scalar")
def full_like(call: Call, like: Traced, number: Number, *_: object) -> Traced:
    return full(call.tracer, like.sizes, number, call.element)


@rule("scalar_tensor", "tensor.int", "tensor.float", "torch.prim.NumToTensor.Scalar")
def scalar_tensor(call: Call, number: Number, *_: object) -> Traced:
    return full(call.tracer, [], number, call.element)


@rule("arange")
def arange(call: Call, stop: Number, *_: object) -> Traced:
    return layers.arange(call.tracer, 0, stop, 1, call.element)


@rule("arange.start")
def arange_from(call: Call, start: Number, stop: Number, *_: object) -> Traced:
    return layers.arange(call.tracer, start, stop, 1, call.element)


@rule("arange.start_step")
def arange_in_steps(call: Call, start: Number, stop: Number, step: Number, *_: object) -> Traced:
    return layers.arange(call.tracer, start, stop, step, call.element)


@rule("eye", "eye.m")
def eye(call: Call, rows: Size, *rest: object) -> Traced:
    columns = rest[0] if call.op.name.endswith(".m") and rest else rows
    if not isinstance(columns, Size):
        raise Invalid("its count of columns must be an integer")
    return traced.generate(call.tracer, [rows, columns], call.element, lambda at: apply("eq", *at))


@rule("tril", "triu")
def triangle(call: Call, x: Traced, diagonal: Size) -> Traced:
    return layers.triangle(x, diagonal, upper=call.op.name.endswith("triu"))


# Rearranging them.


@rule("view", "reshape", "_unsafe_view")
def reshape(call: Call, x: Traced, sizes: list[Size]) -> Traced:
    return rearranging.reshape(x, sizes)


@rule("flatten.using_ints", "torch.prims.collapse")
def flatten(call: Call, x: Traced, first: int, last: int) -> Traced:
    return rearranging.merge_axes(x, first, last)


@rule("unflatten.int")
def unflatten(call: Call, x: Traced, dim: int, sizes: list[Size]) -> Traced:
    return rearranging.split_axis(x, dim, sizes)


@rule("unsqueeze")
def unsqueeze(call: Call, x: Traced, dim: int) -> Traced:
    return rearranging.unsqueeze(x, dim)


@rule("squeeze", "squeeze.dim", "squeeze.dims", "torch.prims.squeeze")
def squeeze(call: Call, x: Traced, dims: int | list[int] | None = None) -> Traced:
    """An axis that is longer than 1 stays."""
    axes = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    return rearranging.squeeze(x, *(axis for axis in axes if x.rank and x.size(axis) == 1))


@rule("permute")
def permute(call: Call, x: Traced, order: list[int]) -> Traced:
    return rearranging.permute(x, order)


@rule("transpose.int", "swapaxes", "mT", "t")
def transpose(call: Call, x: Traced, first: int = -1, second: int = -2) -> Traced:
    return rearranging.swap_axes(x, first, second) if x.rank > 1 else x


@rule("movedim.int")
def move_axis(call: Call, x: Traced, source: int, destination: int) -> Traced:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), source)
    return rearranging.permute(x, order)


@rule("expand", "broadcast_to")
def expand(call: Call, x: Traced, sizes: list[Size], *_: object) -> Traced:
    """-1 keeps an axis as it is."""
    last = len(sizes)
    kept = [x.size(axis - last) if size == -1 else size for axis, size in enumerate(sizes)]
    return rearranging.broadcast(x, kept)


@rule("repeat", "tile")
def repeat(call: Call, x: Traced, times: list[Size]) -> Traced:
    return rearranging.tile(x, times)


@rule("repeat_interleave.self_int")
def repeat_interleave(call: Call, x: Traced, times: Size, dim: int | None, *_: object) -> Traced:
    return rearranging.repeat_each(
        rearranging.reshape(x, [-1]) if dim is None else x, dim or 0, times
    )


@rule("slice.Tensor")
def sliced(
    call: Call, x: Traced, dim: int, start: Size | None, stop: Size | None, step: int
) -> Traced:
    return rearranging.sliced(x, dim, start or 0, TO_THE_END if stop is None else stop, step)


@rule("narrow")
def narrow(call: Call, x: Traced, dim: int, start: Size, length: Size) -> Traced:
    return rearranging.sliced(rearranging.sliced(x, dim, start), dim, 0, length)


def _starts(x: Traced, dim: int, index: Size) -> list[Size]:
    is_negative = x.tracer.least(x.tracer.most(-index, 0), 1)
    return along(x, dim, index + x.size(dim) * is_negative, [0] * x.rank)


@rule("select.int")
def select(call: Call, x: Traced, dim: int, index: Size) -> Traced:
    part = rearranging.window(x, _starts(x, dim, index), along(x, dim, 1, x.sizes))
    return rearranging.squeeze(part, dim)


@rule("select_scatter")
def select_scatter(call: Call, x: Traced, part: Traced, dim: int, index: Size) -> Traced:
    part = rearranging.unsqueeze(cast(part, x.element), x.axis(dim))
    return rearranging.with_window(x, part, _starts(x, dim, index))


@rule("slice_scatter")
def slice_scatter(
    call: Call, x: Traced, part: Traced, dim: int, start: Size | None, stop: object, step: int
) -> Traced:
    first, _ = rearranging.python_bounds(x, dim, start or 0, TO_THE_END, step)
    steps = [step if axis == x.axis(dim) else 1 for axis in range(x.rank)]
    return rearranging.with_window(
        x, cast(part, x.element), along(x, dim, first, [0] * x.rank), steps
    )


def _static_size(x: Traced, dim: int) -> int:
    if not isinstance(size := x.size(dim), int):
        raise Unsupported("the axis that it splits must have a static size")
    return size


@rule("split_with_sizes", "split.sizes")
def split_with_sizes(call: Call, x: Traced, sizes: list[Size], dim: int) -> list[Traced]:
    return rearranging.split(x, dim, sizes)


@rule("split.Tensor")
def split(call: Call, x: Traced, length: int, dim: int) -> list[Traced]:
    if length < 1 or (count := -(-_static_size(x, dim) // length)) > MOST_PARTS:
        raise Invalid(f"it must split its tensor into at most {MOST_PARTS} parts")
    return rearranging.split(x, dim, [length] * count)


@rule("chunk")
def chunk(call: Call, x: Traced, count: int, dim: int) -> list[Traced]:
    parts: list[Traced] = split(call, x, -(-_static_size(x, dim) // max(count, 1)), dim)
    return parts


@rule("unbind.int")
def unbind(call: Call, x: Traced, dim: int) -> list[Traced]:
    return [rearranging.squeeze(part, dim) for part in split(call, x, 1, dim)]


@rule("cat", "concat")
def cat(call: Call, parts: list[Traced], dim: int) -> Traced:
    """A tensor of shape [0] joins any other. An empty KV cache is one."""
    parts = [part for part in parts if part.sizes != (0,)] or parts
    return rearranging.concatenate([cast(part, call.element) for part in parts], dim)


@rule("diff")
def differences(
    call: Call, x: Traced, times: int, dim: int, before: Traced | None, after: Traced | None
) -> Traced:
    """Each element less the one before. `transformers` finds packed sequences with it."""
    if not 0 <= times <= MOST_PARTS:
        raise Invalid(f"it takes differences {times} times")
    if times:
        x = cat(call, [part for part in (before, x, after) if part is not None], dim)
    for _ in range(times):
        later, earlier = rearranging.sliced(x, dim, 1), rearranging.sliced(x, dim, 0, -1)
        x = apply("ne" if x.element == BIT else "sub", later, earlier)
    return x


@rule("stack")
def stack(call: Call, parts: list[Traced], dim: int) -> Traced:
    parts = [rearranging.unsqueeze(cast(part, call.element), dim) for part in parts]
    return rearranging.concatenate(parts, dim)


@rule("flip")
def flip(call: Call, x: Traced, dims: list[int]) -> Traced:
    return lookups.flip(x, dims)


@rule("roll")
def roll(call: Call, x: Traced, shifts: list[Size], dims: list[int]) -> Traced:
    if len(shifts) != len(dims):
        raise Unsupported("it needs an axis for each shift")
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % (x.size(dim) or 1)
        x = rearranging.concatenate(
            [rearranging.sliced(x, dim, cut), rearranging.sliced(x, dim, 0, cut)], dim
        )
    return x


@rule("constant_pad_nd")
def constant_pad(call: Call, x: Traced, counts: list[Size], number: Number | None) -> Traced:
    """`counts` has one before and one after for each axis, from the last axis backwards."""
    counts = counts + [0] * (2 * x.rank - len(counts))
    fill = full(call.tracer, [], number or 0, x.element)
    return rearranging.pad(x, fill, counts[-2::-2], counts[::-2])


@rule("pad")
def pad(call: Call, x: Traced, counts: list[Size], mode: str, number: Number | None) -> Traced:
    if mode != "constant":
        raise Unsupported(f"it can pad with a constant, but not in the mode {mode!r}")
    padded: Traced = constant_pad(call, x, counts, number)
    return padded


@rule("view_as_complex")
def view_as_complex(call: Call, x: Traced) -> Traced:
    return apply("complex", select(call, x, -1, 0), select(call, x, -1, 1))


@rule("view_as_real")
def view_as_real(call: Call, x: Traced) -> Traced:
    pairs: Traced = stack(call, [apply("re", x), apply("im", x)], -1)
    return pairs


RULES |= {
    "view_as": lambda call, x, like: rearranging.reshape(x, like.sizes),
    "reshape_as": lambda call, x, like: rearranging.reshape(x, like.sizes),
    "expand_as": lambda call, x, like: rearranging.broadcast(x, like.sizes),
    "numpy_T": lambda call, x: rearranging.permute(x, range(x.rank)[::-1]),
}


# Indexing them.


@rule("embedding")
def embedding(call: Call, table: Traced, indices: Traced, *_: object) -> Traced:
    return lookups.take(table, 0, indices)


@rule("index_select")
def index_select(call: Call, x: Traced, dim: int, indices: Traced) -> Traced:
    return lookups.take(x, dim, rearranging.reshape(indices, [-1]))


@rule("gather")
def gather(call: Call, x: Traced, dim: int, indices: Traced, *_: object) -> Traced:
    return lookups.take_along(x, dim, indices)


def _by_axis(indices: list[Traced | None]) -> dict[int, Traced]:
    if any(each and each.element == BIT for each in indices):
        raise Unsupported("a mask as an index gives a shape that depends on the data")
    return {axis: each for axis, each in enumerate(indices) if each}


@rule("index.Tensor", "index.Tensor_hacked_twin", "_unsafe_index.Tensor")
def index(call: Call, x: Traced, indices: list[Traced | None]) -> Traced:
    return lookups.indexed(x, _by_axis(indices))


@rule("index_put", "index_put.hacked_twin")
def index_put(
    call: Call, x: Traced, indices: list[Traced | None], values: Traced, accumulate: bool
) -> Traced:
    mask = indices[0] if len(indices) == 1 else None
    if mask and mask.element == BIT and not values.rank and not accumulate:  # x[mask] = number
        mask = rearranging.reshape(mask, [*mask.sizes, *[1] * (x.rank - mask.rank)])
        return where(mask, cast(values, x.element), x)
    return lookups.put(x, _by_axis(indices), values, add=accumulate)


@rule("index_copy")
def index_copy(call: Call, x: Traced, dim: int, indices: Traced, values: Traced) -> Traced:
    return lookups.put(x, {x.axis(dim): indices}, values)


@rule("scatter.src", "scatter.value")
def scatter(call: Call, x: Traced, dim: int, indices: Traced, values: Traced | Number) -> Traced:
    if not isinstance(values, Traced):
        values = full(call.tracer, indices.sizes, values, x.element)
    return lookups.put_along(x, dim, indices, values)
