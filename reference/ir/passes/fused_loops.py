"""The fused op's layouts as IREE's maps, which know only whole loops.

Each part of a loop that some layout names, such as `b/4` or `b%4`, becomes a loop of its own, and
each tensor is reshaped to one axis for each loop that runs over it.
"""

from itertools import pairwise
from typing import NamedTuple

from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.fused import fused_spec, layouts
from attnladder.reference.ir.dialects.fused.fused_spec import Clause
from attnladder.reference.ir.rewriting.builder import Builder, Indexed, element_type, tensor_type
from attnladder.reference.ir.rewriting.rules import Obstacle


class Part(NamedTuple):
    loop: str
    size: int
    stride: int


class FusedLoops:
    def __init__(self, builder: Builder, op: Op) -> None:
        self.builder, self.spec = builder, fused_spec.read(op)
        self.parts = [part for loop in self.spec.loops for part in self._parts_of(op, loop)]

    def _parts_of(self, op: Op, loop: str) -> list[Part]:
        """Cut the loop wherever some layout does. The outermost part is first."""
        if not (length := self.spec.loops[loop]):
            raise Obstacle(op, f"stays: the length of its loop {loop} is dynamic or 0")
        if length == 1:  # IREE needs a loop over the keys, say, even for one key
            return [] if loop[0] == fused_spec.BATCH else [Part(loop, 1, 1)]
        clauses = self.spec.inputs + self.spec.results
        own = [f for each in clauses for f in layouts.factors(each.layout) if f.loop == loop]
        cuts = {1, length, *(f.stride * n for f in own for n in (1, f.size or 1))}
        pairs = list(pairwise(sorted(cuts, reverse=True)))
        if any(outer % inner for outer, inner in pairs):
            raise Obstacle(op, f"stays: its operands split loop {loop} in ways that do not nest")
        return [Part(loop, outer // inner, inner) for outer, inner in pairs]

    def named(self, *letters: str) -> list[int]:
        """The new loops that the fused op's loops with these letters became."""
        return [loop for loop, part in enumerate(self.parts) if part.loop[0] in letters]

    def over(self, clause: Clause) -> list[int]:
        """The loops that run over a clause's tensor, in the order of its elements."""
        loops = [
            loop
            for name, size, stride in layouts.factors(clause.layout)
            for loop, part in enumerate(self.parts)
            if part.loop == name and stride <= part.stride < stride * (size or 1)
        ]
        letters = fused_spec.MATRIX_LOOPS[clause.kind]
        return loops + [loop for loop in self.named(*letters) if self.parts[loop].size == 1]

    def tensor(self, clause: Clause) -> Indexed:
        assert clause.value
        loops = self.over(clause)
        if not clause.value.type.is_tensor:
            return Indexed(clause.value, ())
        type = tensor_type(self._shape(loops), element_type(clause.value))
        return Indexed(self.builder.reshape(clause.value, type), tuple(loops))

    def empty(self, loops: list[int], element: Type) -> Indexed:
        return Indexed(self.builder.empty(self._shape(loops), element), tuple(loops))

    def _shape(self, loops: list[int]) -> list[int]:
        return [self.parts[loop].size for loop in loops]
