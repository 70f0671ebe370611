"""`Builder`: writes new `tensor` and `linalg` ops, one call an op."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from attnladder.reference.ir.core.attributes import DYNAMIC, SEGMENTS, AffineMap, DenseArray, Opaque
from attnladder.reference.ir.core.ssa import Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.upstream import linalg, reshapes, slices
from attnladder.reference.ir.dialects.upstream.tensor import EMPTY
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.rewriting.scalar_builder import ScalarBuilder, Size, stem

DIM = "tensor.dim"


class Indexed(NamedTuple):
    """A tensor, and for each of its axes the loop that runs over it."""

    value: Value
    loops: tuple[int, ...]


class Builder(ScalarBuilder):
    def size(self, tensor: Value, axis: int) -> Size:
        """It looks behind ops that keep the size, lest a tensor be made only to be measured."""
        op, shape = tensor.producer, tensor.type.shape
        if (size := shape[axis]) is not None:
            return size
        if op and op.name == EMPTY:
            return op.operands[shape[:axis].count(None)]
        if op and op.name.startswith("linalg."):  # shaped as its outs
            return self.size(op.operands[op.results.index(tensor) - len(op.results)], axis)
        name = f"{stem(tensor)}_size{axis}"
        if op and op.name == reshapes.COLLAPSE:
            merged = reshapes.reassociation(op)[axis]
            sizes = [self.index(self.size(op.operands[0], each)) for each in merged]
            return reduce(partial(self.scalar, name, "arith.muli"), sizes)
        return self.add(DIM, [tensor, self.index(axis)], {name: INDEX}).result

    def empty(self, sizes: Sequence[Size], element: Type) -> Value:
        type = tensor_type(sizes, element)
        return self.add(EMPTY, _dynamic(sizes), {"%empty": type}).result

    def filled(self, name: str, number: Value, sizes: Sequence[Size]) -> Value:
        empty = self.empty(sizes, number.type)
        attributes = {SEGMENTS: DenseArray("i32", [1, 1])}
        # The region is not printed, but a later pass may run the op before it is read back.
        scalars = [Value(number.type, "%in"), Value(number.type, "%out")]
        region = self.region(scalars, lambda number, _: [number], "linalg.yield")
        op = self.add(linalg.FILL, [number, empty], {name: empty.type}, attributes, [region])
        return op.result

    def slice(self, name: str, tensor: Value, start: list[Size], sizes: list[Size]) -> Value:
        op = self.add(slices.EXTRACT, [tensor], {name: _resized(tensor, sizes)})
        slices.set_slice(op, start, sizes, [1] * len(sizes))
        return op.result

    def retyped(self, tensor: Value, type: Type) -> Value:
        """The same tensor under a type that says more or less about it."""
        if tensor.type == type:
            return tensor
        return self.add("tensor.cast", [tensor], {f"{stem(tensor)}_cast": type}).result

    def expand(self, name: str, tensor: Value, parts: Sequence[Sequence[Size]]) -> Value:
        """Split each axis into axes of the sizes that `parts` gives for it."""
        sizes, counts = [size for part in parts for size in part], list(map(len, parts))
        type = _resized(tensor, sizes)
        if tensor.type.shape != _merged(type, counts).shape:
            tensor = self.retyped(tensor, _merged(type, counts))  # `?` must split into a `?`
        static = DenseArray("i64", [DYNAMIC if size is None else size for size in type.shape])
        attributes = {"reassociation": _runs(counts), reshapes.OUTPUT_SHAPE: static}
        operands = [tensor, *_dynamic(sizes)]
        return self.add(reshapes.EXPAND, operands, {name: type}, attributes).result

    def collapse(self, tensor: Value, counts: Sequence[int]) -> Value:
        """Merge runs of axes, `counts[i]` of them into axis i."""
        if len(counts) == len(tensor.type.shape):
            return tensor
        results = {f"{stem(tensor)}_merged": _merged(_resized(tensor, tensor.type.shape), counts)}
        attributes = {"reassociation": _runs(counts)}
        return self.add(reshapes.COLLAPSE, [tensor], results, attributes).result

    def reshape(self, tensor: Value, type: Type) -> Value:
        """The same elements in the same order, under a type of static shape."""
        if tensor.type.shape == type.shape:
            return self.retyped(tensor, type)
        shape_type = tensor_type([len(type.shape)], INDEX)
        shape = self.constant(f"{stem(tensor)}_shape", type.static_shape, shape_type)
        return self.add("tensor.reshape", [tensor, shape], {stem(tensor): type}).result

    def converted(
        self, name: str, tensor: Indexed, element: Type, loop_names: Sequence[str] = ()
    ) -> Indexed:
        """The tensor with each element cast to a float of this type."""
        if element_type(tensor.value) == element:
            return tensor
        sizes = [self.size(tensor.value, axis) for axis in range(len(tensor.loops))]
        out = Indexed(self.empty(sizes, element), tensor.loops)
        ins = {"%in": tensor}
        return self.generic(name, ins, out, lambda x, _: self.cast(x, element), loop_names)

    def generic(
        self,
        name: str,
        ins: Mapping[str, Indexed],
        out: Indexed,
        body: Callable[..., Value],
        loop_names: Sequence[str] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> Indexed:
        """`out = body(*ins, out)` at every point. A loop that `out` lacks is a reduction.

        The keys of `ins` name the scalars that `body` gets.
        """
        operands = [*ins.values(), out]
        loops = sorted({loop for operand in operands for loop in operand.loops})
        kinds = ["parallel" if loop in out.loops else "reduction" for loop in loops]
        traits = {
            "indexing_maps": [_map(loops, each.loops, loop_names) for each in operands],
            "iterator_types": [Opaque(f"#linalg.iterator_type<{kind}>") for kind in kinds],
            SEGMENTS: DenseArray("i32", [len(ins), 1]),
        }
        scalars = [
            Value(element_type(operand.value), scalar)
            for scalar, operand in zip([*ins, "%out"], operands, strict=True)
        ]
        region = self.region(scalars, lambda *scalars: [body(*scalars)], "linalg.yield")
        values = [operand.value for operand in operands]
        attributes = {**(attributes or {}), **traits}
        op = self.add(linalg.GENERIC, values, {name: out.value.type}, attributes, [region])
        return Indexed(op.result, out.loops)


def element_type(value: Value) -> Type:
    return Type(value.type.element)


def tensor_type(sizes: Sequence[Size | None], element: Type) -> Type:
    shape = tuple(size if isinstance(size, int) else None for size in sizes)
    return Type(element.element, shape, is_tensor=True)


def _resized(tensor: Value, sizes: Sequence[Size | None]) -> Type:
    return replace(tensor_type(sizes, element_type(tensor)), encoding=tensor.type.encoding)


def _merged(type: Type, counts: Sequence[int]) -> Type:
    runs = ([type.shape[axis] for axis in run] for run in _runs(counts))
    shape = tuple(None if None in run else math.prod(n or 0 for n in run) for run in runs)
    return replace(type, shape=shape)


def _map(loops: list[int], used: tuple[int, ...], loop_names: Sequence[str]) -> AffineMap:
    """Where the loops have names, the map is named after them, as in `#mnd_to_md`."""
    results = tuple(map(loops.index, used))
    if not loop_names:
        return AffineMap(len(loops), results)
    names = tuple(loop_names[loop] for loop in loops)
    ours, theirs = ("".join(dict.fromkeys(loop_names[i][0] for i in x)) for x in (loops, used))
    alias = f"#{ours}_to_{theirs or 'scalar'}"
    return AffineMap(len(loops), results, alias=alias, loop_names=names)


def _runs(counts: Sequence[int]) -> list[list[int]]:
    axes = iter(range(sum(counts)))
    return [[next(axes) for _ in range(count)] for count in counts]


def _dynamic(sizes: Sequence[Size]) -> list[Value]:
    return [size for size in sizes if isinstance(size, Value)]
