"""Moving a `collapse_shape` from before an attention op to after it, by splitting its loops.

If K's axes (4, 8) were merged into one of 32, the op gets a loop of 4 and a loop of 8 instead. It
can then read K as it was before, and the other operands are reshaped to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.dialects.upstream import reshapes
from attnladder.reference.ir.passes.iree_parts import Attention
from attnladder.reference.ir.rewriting.builder import Builder, Indexed
from attnladder.reference.ir.rewriting.scalar_builder import Size, stem


@dataclass(frozen=True)
class Split:
    attention: Attention  # until `build`, its region still counts the original loops
    origins: tuple[int, ...]  # for each loop, the original one that it is a part of

    @staticmethod
    def of(op: Op) -> "Split":
        attention = Attention.of(op)
        return Split(attention, tuple(range(len(attention.loop_names))))

    def with_input(self, name: str, operand: Indexed) -> "Split":
        change: dict[str, Any] = {name: operand}
        operands = self.attention.operands._replace(**change)
        return replace(self, attention=replace(self.attention, operands=operands))

    def through(self, builder: Builder, name: str, collapse: Op) -> "Split":
        """With input `name` read from before `collapse`, the op that made it."""
        leader, source = getattr(self.attention.operands, name), collapse.operands[0]
        parts = {
            loop: [builder.size(source, axis) for axis in axes]
            for loop, axes in zip(leader.loops, reshapes.reassociation(collapse), strict=True)
            if len(axes) > 1
        }
        olds = [old for old in range(len(self.origins)) for _ in parts.get(old, [None])]

        def split(operand: Indexed) -> Indexed:
            loops = (new for loop in operand.loops for new, old in enumerate(olds) if old == loop)
            value = source if operand is leader else _expanded(builder, operand, parts)
            return Indexed(value, tuple(loops))

        split_all: list[Any] = [each and split(each) for each in self.attention.operands]
        attention = replace(self.attention, operands=iree_spec.Operands(*split_all))
        return Split(attention, tuple(self.origins[old] for old in olds))

    def _parts(self, original: int) -> list[int]:
        return [loop for loop, origin in enumerate(self.origins) if origin == original]

    def build(self, builder: Builder, op: Op) -> list[Value]:
        """The new op, and the values that stand for the results of the original `op`."""
        old, new = Attention.of(op), self.attention

        def original_index(original: int) -> Value:
            parts = self._parts(original)
            digits = [new.index(builder, loop) for loop in parts]
            return builder.linear_index(digits, [new.length(builder, loop) for loop in parts[1:]])

        region = old.moved_region(builder, original_index)
        results = replace(new, region=region).build(builder, *(x.name for x in op.results))
        outs = [each for each in old.operands if each][-len(results) :]
        return [
            builder.retyped(
                builder.collapse(result, [len(self._parts(loop)) for loop in out.loops]),
                out.value.type,
            )
            for result, out in zip(results, outs, strict=True)
        ]


def _expanded(builder: Builder, operand: Indexed, parts: dict[int, list[Size]]) -> Value:
    value, loops = operand
    if not parts.keys() & loops:
        return value
    sizes = [parts.get(loop) or [builder.size(value, axis)] for axis, loop in enumerate(loops)]
    op = value.producer
    if op and op.name == reshapes.COLLAPSE:
        shape = op.operands[0].type.shape
        had = [[shape[axis] for axis in axes] for axes in reshapes.reassociation(op)]
        if all(map(_surely_equal, had, sizes)):
            return op.operands[0]
    return builder.expand(f"{stem(value)}_split", value, sizes)


def _surely_equal(had: Sequence[int | None], wanted: Sequence[Size]) -> bool:
    """Their products are equal, which settles one dynamic size but not two."""
    static = [size if isinstance(size, int) else None for size in wanted]
    return list(had) == static and static.count(None) <= 1
