"""`lift-attention`: each softmax between two products becomes one fused op, which a rung can run.

What comes before and after stays in the interpreter. `__init__.py` says how the search goes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.core.precision import Precision
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value, clone, remove_unused
from attnladder.reference.ir.dialects.fused import fused_op
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.lifting.fusion import Fusion
from attnladder.reference.ir.lifting.inlining import inlined
from attnladder.reference.ir.lifting.iree_ops import IreeAttention
from attnladder.reference.ir.lifting.node_graph import Graph
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.products import fuse_products
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.rules import Obstacle

IREE_OPS = (iree_spec.ATTENTION, iree_spec.ONLINE_ATTENTION)


@dataclass(frozen=True, eq=False)
class Site:
    """One lifted attention: the ops that lifting replaced, and those that it put in their place.

    Each `Block` is a list of ops that can run alone, on values that the source function computes.
    """

    fused: Op
    original_ops: Block  # those that the fused op stands for
    operand_ops: Block  # the new ops that make the fused op's operands, which it yields
    feeding: set[
        Op
    ]  # ops in the regions of `original_ops` that only compute the attention's inputs
    precision: Precision  # where `original_ops` round
    log_base_factor: float = 1.0  # they multiply each logit by this before they round it
    rounds_lse: bool = False  # whether they compute the probabilities as exp(logits - lse)

    @property
    def is_fused_as_written(self) -> bool:
        return self.original_ops.ops[0].name == fused_op.ATTENTION


@dataclass(frozen=True)
class Lifted:
    source: Function  # the function as it was given, with its calls inlined
    function: Function
    originals: dict[Any, Any]  # from each value and op of `function` to that of `source`
    sites: list[Site] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # why each other attention was left as it is
    notes: list[str] = field(default_factory=list)  # where our meaning is not its compiler's


def lift_attention(function: Function, *, only_unfused: bool = False) -> Lifted:
    """A lifted copy of `function`, which is left alone. `only_unfused` leaves IREE's ops too."""
    source = inlined(function)
    remove_unused(source.body)
    copies: dict[Any, Any] = {}
    body = clone(source.body, copies)
    originals = {copy: original for original, copy in copies.items()}
    lifted = Lifted(source, replace(source, body=body), originals)
    graph = Graph(lifted.function)

    # Find each attention. Nothing changes yet, so that every search sees the same graph.
    fusions: list[tuple[Fusion, Block]] = []
    for block, op in [(each, op) for each in graph.blocks for op in each.ops]:
        try:
            with np.errstate(all="ignore"):
                fusions += [(each, block) for each in _fusions(op, graph, lifted, only_unfused)]
        except Obstacle as obstacle:
            lifted.obstacles.append(str(obstacle))
        except (AttnladderError, MemoryError, RecursionError) as error:  # too large, or too deep
            lifted.obstacles.append(
                f"{op.location}: {op.written_as} cannot be followed back: {error}"
            )
        if op.name == fused_op.ATTENTION:  # as `opt` printed it
            before = _alone([originals[op]], originals[op].results, op)
            lifted.sites.append(Site(op, before, _alone([], op.operands, op), set(), Precision()))

    # Replace each with its fused op.
    for fusion, block in fusions:
        op = _place(fusion, block)
        own = [each for each in source.body.walk() if copies[each] in fusion.ops]
        before = _alone(own, [originals[value] for value in op.results], op)
        after = _alone(fusion.new_ops, op.operands, op)
        feeding = {originals[each] for each in fusion.feeding}
        rounding = fusion.precision, fusion.log_base_factor, fusion.rounds_lse
        lifted.sites.append(Site(op, before, after, feeding, *rounding))
    # Clean up the ops that nothing reads any more.
    for block in reversed(graph.blocks):
        if block.ops:
            remove_unused(block)
    live = set(body.walk())
    lifted.sites[:] = [site for site in lifted.sites if site.fused in live]
    if not lifted.obstacles:
        fused = {op for fusion, _ in fusions for op in fusion.ops} if lifted.sites else None
        lifted.obstacles.extend(map(str, _interruptions(graph, live, fused)))
    return lifted if lifted.sites else replace(lifted, function=function)


def _fusions(op: Op, graph: Graph, lifted: Lifted, only_unfused: bool) -> list[Fusion]:
    if op.name not in IREE_OPS:
        found = (fuse_products(graph.nodes[value], graph) for value in op.results)
        return [fusion for fusion in found if fusion]
    attention = IreeAttention(op, graph)
    if attention.region_differs_from_irees():
        lifted.notes.append(
            f"The score region at line {op.location.line} sees scale * q.k here. IREE shows it "
            "that times log2(e), or for an FP8 Q no scale at all, so its results differ."
        )
    return [] if only_unfused else [attention.fuse()]


def _alone(ops: list[Op], results: list[Value], beside: Op) -> Block:
    """A block of these ops, whose arguments are the values that they read from elsewhere."""
    block = Block([], [*ops, Op("return", beside.location, list(results))])
    own = {value for op in block.walk() for value in op.results}
    own.update(x for op in block.walk() for region in op.regions for x in region.arguments)
    read = (value for op in block.walk() for value in op.operands)
    block.arguments = [value for value in dict.fromkeys(read) if value not in own]
    return block


def _place(fusion: Fusion, body: Block) -> Op:
    """Put the fused op after `last`. Earlier ops that read its statistics move behind it."""
    at = body.ops.index(fusion.last)
    taken = {clause.value for clause in fusion.statistics}
    moved: list[Op] = []
    for op in [*body.ops[:at], *fusion.new_ops]:
        if op not in fusion.ops and taken.intersection(op.values_read()):
            moved.append(op)
            taken.update(op.results)
    if taken.intersection(each.value for each in fusion.inputs) or any(x.has_effect for x in moved):
        moved = []  # they cannot move, so the old ops go on computing the statistics
    else:
        fusion.results += fusion.statistics

    new = fusion.op()
    for value in new.results:  # their readers keep them, and the old producers get unused copies
        assert value.producer
        old = value.producer
        old.results = [Value(x.type, x.name, old) if x is value else x for x in old.results]
        value.producer = new
    before = [op for op in body.ops[: at + 1] if op not in moved]
    body.ops[: at + 1] = [*before, *fusion.new_ops, new, *moved]
    return new


def _elements(node: Node) -> int:
    """Along its static axes."""
    return math.prod(size or 1 for size in node.shape)


def _interruptions(graph: Graph, live: set[Op], fused: set[Op] | None) -> Iterator[Obstacle]:
    """Where a softmax leads to a product, but not as attention's does.

    Beside the ops that were `fused`, a model may have softmaxes that are no attention, such as a
    router's. So there, only one that has as many elements as the product's operand counts.
    """
    softmaxes = {
        (node.product, _elements(node))
        for node in graph.nodes.values()
        if node.owner not in (fused or ())
        and node.since_product & {Role.SOFTMAX, Role.EXP}
        and Tensor.numbered(node).source().role in (Role.SOFTMAX, Role.EXP)
    }
    in_between = "stands between the softmax and the product with V"
    reasons = {Role.DIVIDE: "does not divide each row's weights by their sum"}
    undivided = "gives weights that their sum does not divide, as in a decomposed online softmax"
    reasons |= dict.fromkeys((Role.EXP, Role.EXP2), undivided)
    for node in graph.nodes.values():
        for operand in node.operands if node.role is Role.MATMUL else ():
            if operand.since_product & {Role.SOFTMAX, Role.REDUCE_MAX} and operand.product:
                is_scores = (
                    node.owner in live and (operand.product, _elements(operand)) in softmaxes
                )
                if fused is not None and (node.owner in fused or not is_scores):
                    continue
                between = Tensor.numbered(operand).unrounded_source().node
                yield Obstacle(between.op, reasons.get(between.role, in_between))
