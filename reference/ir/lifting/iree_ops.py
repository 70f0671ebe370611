"""IREE's two ops are fused already. Their operands and their score regions need following."""

import math
from dataclasses import replace

from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.formats import FORMATS, FP8, coarsest
from attnladder.reference.ir.core.attributes import AffineMap
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.fused import fused_spec, layouts
from attnladder.reference.ir.dialects.fused.fused_spec import Clause, Kind
from attnladder.reference.ir.dialects.fused.layouts import Layout
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.dialects.iree.lowering_config import config_of
from attnladder.reference.ir.lifting import regions
from attnladder.reference.ir.lifting.fusion import Fusion, loop_names
from attnladder.reference.ir.lifting.node_graph import Graph
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.score_steps import Step, match_scores
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.rules import Obstacle


class IreeAttention:
    def __init__(self, op: Op, graph: Graph) -> None:
        self.op, self.graph, self.groups = op, graph, iree_spec.loop_groups(op)
        batch, queries, dim, keys, v_dim = self.groups
        # A further query loop is a group of heads that share K and V.
        groups = batch + queries[:-1], queries[-1:], keys, dim, v_dim
        self.names = {
            loop: name
            for letter, group in zip(fused_spec.LETTERS, groups, strict=True)
            for loop, name in zip(group, loop_names(letter, len(group)), strict=True)
        }
        self.maps: list[AffineMap] = [map for map in iree_spec.operand_maps(op) if map is not None]
        self.space = regions.loop_space(op.operands, self.maps)
        axes = {name: self.space[loop] for loop, name in self.names.items()}
        self.loops = {name: tensor.type.shape[axis] for name, (tensor, axis) in axes.items()}

    def _layout(self, loops: tuple[int | None, ...]) -> Layout:
        names = [self.names[loop or 0] for loop in loops]
        return tuple(layouts.whole(name, self.loops[name]) for name in names)

    def region_steps(self, passed: list[Node]) -> list[Step]:
        op, loops = self.op, (*self.groups.batch, *self.groups.queries, *self.groups.keys)
        if not op.regions:
            return []
        if op.has_effect:
            raise Obstacle(op, "has a region that prints, checks or calls")
        region = regions.Region(op, [self.space[loop] for loop in loops], self.graph.nodes)
        score = region.define(op.regions[0].arguments[0], Role.MATMUL, None)
        (yielded,) = region.yielded()
        if yielded.product is not score:
            raise Obstacle(yielded.op, "gives its region a result that does not follow the score")
        return match_scores(Tensor(yielded, self._layout(loops)), passed)[1]

    def region_differs_from_irees(self) -> bool:
        """IREE hands its score region the scores times log2(e), and we do not.

        That matters unless the region only scales them, or masks them with -inf.
        """
        if iree_spec.log_base_factor(self.op) == 1 and self.op.operands[0].type.dtype not in FP8:
            return False
        try:
            steps = self.region_steps([])
        except Obstacle:
            return True
        return not all(
            step.kind in fused_spec.SCALINGS or (step.fill and step.fill.node.number == -math.inf)
            for step in steps
        )

    def fuse(self) -> Fusion:
        op, fusion = self.op, Fusion(self.op, self.loops, ops={self.op})
        tensors = [
            Tensor(self.graph.nodes[value], self._layout(map.results))
            for value, map in zip(op.operands, self.maps, strict=True)
        ]
        q, k, v, scale, mask, out, *_ = iree_spec.by_operand(op, tensors)
        passed: list[Node] = []
        steps = [Step(Kind.MULTIPLY, op, scale), *self.region_steps(passed)]
        for node in q.node, k.node, v.node, scale.node, out.node, *passed:
            if node.dtype not in FORMATS:
                raise Obstacle(op, f"works in {node.type.element}, which no kernel does")
        if mask is not None:
            integer_kind = Kind.KEEP if mask.node.type.element == "i1" else Kind.KEEP_IF_ODD
            steps.append(Step(Kind.ADD if mask.node.type.is_float else integer_kind, op, mask))
        for kind, tensor in zip(fused_spec.MATRICES, (q, k, v), strict=True):
            fusion.add(kind, tensor)
        fusion.add_steps(steps)

        outs = tensors[-len(op.results) :]
        kinds = fused_spec.STATE if op.name == iree_spec.ONLINE_ATTENTION else (Kind.OUT,)
        for kind, result, tensor in zip(kinds, op.results, outs, strict=True):
            fusion.results.append(Clause(kind, result, tensor.layout))
            if kind is not Kind.OUT or None in tensor.node.shape:
                fusion.inputs.append(Clause(kind, tensor.node.value, tensor.layout))
        if op.name == iree_spec.ONLINE_ATTENTION:
            units = {
                fused_spec.LOG_BASE: iree_spec.log_base_factor(op),
                fused_spec.MAX_OFFSET: iree_spec.fp8_offset(op),
            }
            fusion.attributes |= {name: number for name, number in units.items() if number}
        if (config := config_of(op)) != NO_SETTINGS:
            fusion.attributes[fused_spec.CONFIG] = fused_spec.config_attribute(config)

        precision, fusion.log_base_factor = iree_spec.precision(op), iree_spec.log_base_factor(op)
        logits = coarsest(precision.logits, *(node.dtype for node in passed))
        roundings = precision.logit_roundings + len(steps) - 1
        fusion.precision = replace(precision, logits=logits, logit_roundings=roundings)
        return fusion
