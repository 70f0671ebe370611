"""`Attention`: one of IREE's two attention ops, taken apart so that a pass can build another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.ir.core.attributes import SEGMENTS, AffineMap
from attnladder.reference.ir.core.loops import indexing_maps
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.errors import Location
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.rewriting.builder import Builder, Indexed
from attnladder.reference.ir.rewriting.rules import substituted
from attnladder.reference.ir.rewriting.scalar_builder import Size

_ALIASES = "#q_map", "#k_map", "#v_map", "#scale_map", "#mask_map", "#out_map", "#row", "#row"


@dataclass(frozen=True)
class Attention:
    operands: iree_spec.Operands[Indexed]
    region: Block  # what happens to each score
    attributes: Mapping[str, Any]  # all but the maps, which `operands` hold
    location: Location

    @staticmethod
    def of(op: Op) -> "Attention":
        loops = [tuple(loop or 0 for loop in map.results) for map in indexing_maps(op)]
        derived = "indexing_maps", SEGMENTS
        attributes = {key: value for key, value in op.attributes.items() if key not in derived}
        operands = iree_spec.by_operand(op, list(map(Indexed, op.operands, loops)))
        return Attention(operands, op.regions[0], attributes, op.location)

    @cached_property
    def groups(self) -> iree_spec.LoopGroups:
        """Raises `Invalid` if the maps do not describe an attention."""
        return iree_spec.loop_groups(self._op(loop_names=()))

    @property
    def inner_groups(self) -> tuple[list[int], ...] | None:
        """The loops over the head size, the keys and V's size, if this is an attention at all.

        A batch loop may turn into a query loop with no change of meaning, as in GQA. These may not.
        """
        try:
            return self.groups.dim, self.groups.keys, self.groups.v_dim
        except AttnladderError:
            return None

    @property
    def score_loops(self) -> tuple[int, ...]:
        """The axes of the scores, as the region's `index` ops count them."""
        groups = self.groups
        return *groups.batch, *groups.queries, *groups.keys

    @property
    def loop_names(self) -> list[str]:
        """b for batches, m for queries, n for keys, d and e for the last axes of Q and V."""
        names = {
            loop: f"{letter}{place if len(group) > 1 else ''}"
            for letter, group in zip("bmdne", self.groups, strict=True)
            for place, loop in enumerate(group)
        }
        return [names[loop] for loop in sorted(names)]

    def _axis_along(self, loop: int) -> tuple[Value, int]:
        """An operand's axis that the loop runs over, and one of static size if there is one."""
        axes = [
            (each.value, each.loops.index(loop))
            for each in self.operands
            if each and loop in each.loops
        ]
        return min(axes, key=lambda found: found[0].type.shape[found[1]] is None)

    def length(self, builder: Builder, loop: int) -> Size:
        return builder.size(*self._axis_along(loop))

    def static_length(self, loop: int) -> int | None:
        tensor, axis = self._axis_along(loop)
        return tensor.type.shape[axis]

    def inline_region(self, builder: Builder, score: Value, index: Callable[[int], Value]) -> Value:
        """Add the region's ops for one score. `index(loop)` is where that score lies."""
        replacements: dict[Op | Value, Value] = {self.region.arguments[0]: score}
        for op in self.region.walk():
            if op.name == iree_spec.INDEX:
                if op.integer("dim") >= len(self.score_loops):
                    raise op.error(f"the scores have no axis {op.integer('dim')}")
                replacements[op] = index(self.score_loops[op.integer("dim")])
        copy = substituted(self.region, replacements)
        builder.ops += copy.ops[:-1]
        return copy.yielded[0]

    def moved_region(self, builder: Builder, index: Callable[[int], Value]) -> Block:
        """The region for an op whose loops are not these, so that its `index` ops must change."""
        (score,) = self.region.arguments
        return builder.region(
            [Value(score.type, score.name)],
            lambda score: [self.inline_region(builder, score, index)],
            iree_spec.YIELD,
        )

    def index(self, builder: Builder, loop: int, op_name: str = iree_spec.INDEX) -> Value:
        """The position along a loop, inside the region or a `linalg.generic` over the scores."""
        axes = self.score_loops if op_name == iree_spec.INDEX else sorted(self.score_loops)
        results = {f"%{self.loop_names[loop]}": INDEX}
        return builder.add(op_name, [], results, {"dim": axes.index(loop)}).result

    def build(self, builder: Builder, *result_names: str) -> list[Value]:
        op = self._op(tuple(self.loop_names))
        for result, name in zip(op.results, result_names, strict=True):
            result.name = name
        builder.ops.append(op)
        return op.results

    def _op(self, loop_names: tuple[str, ...]) -> Op:
        present = [each for each in self.operands if each]
        loops = 1 + max(loop for each in present for loop in each.loops)
        maps = [
            AffineMap(loops, each.loops, alias=alias, loop_names=loop_names)
            for each, alias in zip(self.operands, _ALIASES, strict=True)
            if each
        ]
        name, outs = (
            (iree_spec.ONLINE_ATTENTION, 3) if self.operands.row_max else (iree_spec.ATTENTION, 1)
        )
        attributes = {"indexing_maps": maps, **self.attributes}
        op = Op(name, self.location, [each.value for each in present], attributes, [self.region])
        for out in op.operands[-outs:]:
            op.add_result(out.type)
        return op
