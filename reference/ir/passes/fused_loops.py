"""The fused op's layouts as IREE's maps, which know only whole loops.

Each part of a loop that some layout names, such as `b/4` or `b%4`, becomes a loop of its own, and
each tensor is reshaped to one axis for each loop that runs over it.
"""

import math
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.fused import fused_spec, layouts
from attnladder.reference.ir.dialects.fused.fused_spec import Clause
from attnladder.reference.ir.rewriting.builder import Builder, Indexed, element_type, tensor_type
from attnladder.reference.ir.rewriting.rules import Obstacle
from attnladder.reference.ir.rewriting.scalar_builder import Size, stem


class Part(NamedTuple):
    loop: str
    size: Size  # only the outermost part of a loop can be dynamic
    stride: int


class FusedLoops:
    def __init__(self, builder: Builder, op: Op) -> None:
        self.builder, self.spec = builder, fused_spec.read(op)
        self.parts = [part for loop in self.spec.loops for part in self._parts_of(op, loop)]

    def _parts_of(self, op: Op, loop: str) -> list[Part]:
        """Cut the loop wherever some layout does. The outermost part is first."""
        if (length := self.spec.loops[loop]) == 0:
            raise Obstacle(op, f"stays: the length of its loop {loop} is 0")
        if length == 1:  # IREE needs a loop over the keys, say, even for one key
            return [] if loop[0] == fused_spec.BATCH else [Part(loop, 1, 1)]
        clauses = self.spec.inputs + self.spec.results
        own = [f for each in clauses for f in layouts.factors(each.layout) if f.loop == loop]
        cuts = {1, length or 1, *(f.stride * n for f in own for n in (1, f.size or 1))}
        pairs = list(pairwise(sorted(cuts, reverse=True)))
        if any(outer % inner for outer, inner in pairs):
            raise Obstacle(op, f"stays: its operands split loop {loop} in ways that do not nest")
        parts = [Part(loop, outer // inner, inner) for outer, inner in pairs]
        return parts if length else [Part(loop, self._measured(loop, max(cuts)), max(cuts)), *parts]

    def _measured(self, loop: str, stride: int) -> Value:
        """A dynamic loop's length in units of `stride`, from an axis of Q, K or V."""
        builder = self.builder
        for clause in self.spec.inputs[:3]:
            for axis, factors in enumerate(clause.layout):
                dynamic = [factor for factor in factors if factor.size is None]
                if clause.value and [factor.loop for factor in dynamic] == [loop]:
                    size = builder.index(builder.size(clause.value, axis))
                    others = math.prod(factor.size or 1 for factor in factors)
                    if (unit := others * stride // dynamic[0].stride) == 1:
                        return size
                    return builder.scalar("%length", "arith.divui", size, builder.index(unit))
        raise AssertionError("a fused op is verified to have such an axis")

    def named(self, *letters: str) -> list[int]:
        """The new loops that the fused op's loops with these letters became."""
        return [loop for loop, part in enumerate(self.parts) if part.loop[0] in letters]

    def over(self, clause: Clause) -> list[int]:
        """The loops that run over a clause's tensor, in the order of its elements."""
        loops = self._along(layouts.factors(clause.layout))
        letters = fused_spec.MATRIX_LOOPS[clause.kind]
        return loops + [loop for loop in self.named(*letters) if self.parts[loop].size == 1]

    def _along(self, axis: layouts.Axis) -> list[int]:
        return [
            loop
            for name, size, stride in axis
            for loop, part in enumerate(self.parts)
            if part.loop == name and stride <= part.stride < stride * (size or math.inf)
        ]

    def tensor(self, clause: Clause) -> Indexed:
        assert clause.value
        loops = self.over(clause)
        if not clause.value.type.is_tensor:
            return Indexed(clause.value, ())
        return Indexed(self._reshaped(clause.value, self._shape(loops)), tuple(loops))

    def as_declared(self, clause: Clause, tensor: Value) -> Value:
        """The way back, from an axis for each loop to the shape of one of the op's results."""
        assert clause.value
        if None not in clause.value.type.shape + tensor.type.shape:
            return self.builder.reshape(tensor, clause.value.type)
        sizes = [self._product(self._shape(self._along(axis))) for axis in clause.layout]
        return self.builder.retyped(self._reshaped(tensor, sizes), clause.value.type)

    def _product(self, sizes: list[Size]) -> Size:
        static = [size for size in sizes if isinstance(size, int)]
        if len(static) == len(sizes):
            return math.prod(static)
        multiply = partial(self.builder.scalar, "%size", "arith.muli")
        return reduce(multiply, map(self.builder.index, sizes))

    def _reshaped(self, tensor: Value, sizes: list[Size]) -> Value:
        type = tensor_type(sizes, element_type(tensor))
        if None not in type.shape or type.shape == tensor.type.shape:
            return self.builder.reshape(tensor, type)
        flat = self.builder.collapse(tensor, [len(tensor.type.shape)])
        return self.builder.expand(stem(tensor), flat, [sizes]) if len(sizes) > 1 else flat

    def empty(self, loops: list[int], element: Type) -> Indexed:
        return Indexed(self.builder.empty(self._shape(loops), element), tuple(loops))

    def _shape(self, loops: list[int]) -> list[Size]:
        return [self.parts[loop].size for loop in loops]
