"""Fusing attention that is spelled out: a product, steps on the scores, a softmax and a product."""

import math
from dataclasses import replace
from itertools import takewhile

import numpy as np

from attnladder.reference.core.formats import F32, F64, FORMATS, DType, coarsest
from attnladder.reference.core.precision import Precision
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.fused_spec import (
    BATCH,
    BIASES,
    DIM,
    KEYS,
    LETTERS,
    QUERIES,
    SCALINGS,
    V_DIM,
    Clause,
    Kind,
)
from attnladder.reference.ir.dialects.fused.layouts import Axis, Layout
from attnladder.reference.ir.lifting import statistics, sums
from attnladder.reference.ir.lifting.fusion import Fusion, loop_names
from attnladder.reference.ir.lifting.node_graph import Graph
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.score_steps import Step, match_scores
from attnladder.reference.ir.lifting.softmax import Softmax, division, require_neutral_start
from attnladder.reference.ir.lifting.tracing import Tensor, is_one_number
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.rules import Obstacle


def fuse_products(last: Node, graph: Graph) -> Fusion | None:
    """The attention whose result is `last`, if there is one."""
    numbered = Tensor.numbered(last)
    product = _product_with_v(numbered, [])[0] if last.product else None
    if product is None:
        return None
    exponentials = {Role.SOFTMAX, Role.EXP, Role.EXP2}
    sides = (side for side in (0, 1) if product.node.operands[side].since_product & exponentials)
    fusions = (_fuse(last, _name_loops(numbered, product, side), side, graph) for side in sides)
    return next(filter(None, fusions), None)


def _product_with_v(result: Tensor, passed: list[Node]) -> tuple[Tensor | None, Tensor | None]:
    """The product behind `result`, and the sum that divides it, if that was left for last."""
    owner = result.node.owner
    inside = list(takewhile(lambda each: each.node.owner is owner, result.trail(rounding=True)))
    passed += [each.node for each in inside]
    product, total = division(inside[-1], passed) or (inside[-1], None)
    return (product if product.role is Role.MATMUL else None), total


def _free_axes(product: Node, side: int) -> list[int]:
    """The axes of the product that only this operand runs over."""
    own, other = (
        {
            axis
            for axis, size in zip(product.axes(index), product.operands[index].shape, strict=True)
            if axis is not None and axis >= 0 and (size != 1 or product.shape[axis] == 1)
        }
        for index in (side, 1 - side)
    )
    return sorted(own - other)


def _name_loops(result: Tensor, product: Tensor, side: int) -> list[str]:
    """A loop for each axis of the result. The probabilities are operand `side` of `product`."""
    rows, columns = (
        [int(f.loop) for axis in _free_axes(product.node, each) for f in product.layout[axis]]
        for each in (side, 1 - side)
    )
    letters = [V_DIM if axis in columns else BATCH for axis in range(len(result.layout))]
    if rows:
        letters[rows[-1]] = QUERIES
    for axis, letter in (-1, V_DIM), (-2, QUERIES):  # a last axis of length 1 is no batch
        if letter not in letters and result.node.shape[axis:][:1] == (1,) and len(letters) > 1:
            letters[axis] = letter
    names = {letter: iter(loop_names(letter, letters.count(letter))) for letter in set(letters)}
    return [next(names[letter]) for letter in letters]


def _inner_loop(name: str, product: Node) -> tuple[int | None, Axis, Layout]:
    """The loop that a product sums over: its length, the whole of it, and its layout there."""
    sizes = product.reduced
    length = None if None in sizes else math.prod(size or 0 for size in sizes)
    layout = layouts.regrouped(layouts.whole(name, length), sizes)
    if layout is None:
        raise Obstacle(product.op, "sums over several axes, which are dynamic or empty")
    return length, layouts.whole(name, length), layout


def _fuse(last: Node, names: list[str], side: int, graph: Graph) -> Fusion | None:
    result = Tensor(last, tuple(map(layouts.whole, names, last.shape)))
    after: list[Node] = []
    second, total = _product_with_v(result, after)
    if second is None or last.owner is None:
        return None
    keys, all_keys, keys_layout = _inner_loop(KEYS, second.node)
    softmax, between = Softmax(all_keys, list(after) if total else []), list[Node]()
    probs = second.operand(side, keys_layout).source(between)
    logits = softmax.of_weights(probs, total) if total else softmax.of_probs(probs)
    if logits is None:
        return None
    if logits.node.product is None:
        raise Obstacle(probs.node.op, "is not applied to a product of Q and K")

    scores: list[Node] = []
    first, steps = match_scores(logits, scores)
    require_neutral_start(first.node)
    require_neutral_start(second.node)
    dim, _, dim_layout = _inner_loop(DIM, first.node)
    q, k = _queries_and_keys(first, dim_layout)
    v = second.operand(1 - side, keys_layout)
    if QUERIES in v.loops:
        raise Obstacle(second.node.op, "gives each query a V of its own")
    path = [*scores, *softmax.nodes, *between, *after]
    if any(each.node in path for each in v.trail(rounding=True)):
        raise Obstacle(second.node.op, "takes the attention's own scores or weights for V")
    _require_types(path, first.node, second.node)

    loops = {QUERIES: 1, KEYS: keys, DIM: dim} | dict(zip(names, last.shape, strict=True))
    fusion = Fusion(last.owner, dict(sorted(loops.items(), key=lambda x: LETTERS.index(x[0][0]))))
    (q, q_scaling), (k, k_scaling) = (_before_scaling(each, graph, path) for each in (q, k))
    for kind, tensor in (Kind.QUERY, q), (Kind.KEY, k), (Kind.VALUE, v):
        fusion.add(kind, tensor)
    if softmax.in_base_2:
        ln_2 = sums.literal(np.asarray(math.log(2)), "f64", last.op)
        steps.append(Step(Kind.MULTIPLY, last.op, ln_2))
    fusion.add_steps([*q_scaling, *k_scaling, *steps])
    fusion.results = [Clause(Kind.OUT, last.value, result.layout)]
    fusion.rounds_lse = softmax.rounds_lse
    fusion.ops = {node.owner for node in path if node.owner}
    statistics.find(fusion, softmax, first.node, graph)

    precision = _precision(
        scores, steps, softmax, between, [*first.node.operands, *second.node.operands]
    )
    query, key = (
        scaling[0].op.result.type.dtype if scaling else None for scaling in (q_scaling, k_scaling)
    )
    output = coarsest(*(node.dtype for node in after))
    fusion.precision = replace(
        precision, query=query, key=key, normalised_probs=not total, output=output
    )
    return fusion


def _queries_and_keys(product: Tensor, dim_layout: Layout) -> tuple[Tensor, Tensor]:
    operands = product.operand(0, dim_layout), product.operand(1, dim_layout)
    for q, k in operands, operands[::-1]:
        q_letters, k_letters = ({loop[0] for loop in each.loops} for each in (q, k))
        if not (q_letters & {KEYS, V_DIM} or k_letters & {QUERIES, V_DIM}):
            return q, k
    raise Obstacle(product.node.op, "does not pair each query with each key")


def _require_types(path: list[Node], first: Node, second: Node) -> None:
    for node in path:
        if node.dtype not in FORMATS and (node.type.is_float or node is second):
            raise Obstacle(node.op, f"works in {node.type.element}, which no kernel does")
    stored = [Tensor.numbered(x).source().node for x in first.operands]
    if not first.type.is_float and (first.type.bits < 32 or any(x.type.bits > 8 for x in stored)):
        raise Obstacle(first.op, "multiplies integers whose sum may wrap around")


def _before_scaling(matrix: Tensor, graph: Graph, path: list[Node]) -> tuple[Tensor, list[Step]]:
    """Q or K before it is scaled, since a kernel scales for free, and that step."""
    trail = list(matrix.trail())
    scaled = trail[-1]
    shared = any(each.node.value and len(graph.readers[each.node.value]) > 1 for each in trail)
    kinds = {Role.MULTIPLY: Kind.MULTIPLY, Role.DIVIDE: Kind.DIVIDE}
    if scaled.role in kinds and scaled.node.dtype in FORMATS and not shared:
        for kept in (0, 1) if scaled.role is Role.MULTIPLY else (0,):
            unscaled, factor = scaled.operand(kept), scaled.operand(1 - kept)
            tells_lengths = layouts.told([unscaled.layout]) >= layouts.told([matrix.layout])
            if is_one_number(factor) and tells_lengths:
                path += [each.node for each in trail]
                return unscaled, [Step(kinds[scaled.role], scaled.node.op, factor)]
    return matrix, []


def _precision(
    scores: list[Node],
    steps: list[Step],
    softmax: Softmax,
    between: list[Node],
    matrices: list[Node],
) -> Precision:
    """Read from the types where the unfused ops round."""
    accumulator = F64 if all(node.dtype == F64 for node in matrices) else F32

    def narrowest(nodes: list[Node]) -> DType:
        return coarsest(accumulator, *(node.dtype for node in nodes if node.type.is_float))

    narrowings = sum(node.role is Role.CAST and not node.is_exact_cast for node in scores)
    arithmetic = sum(step.kind in SCALINGS + BIASES for step in steps)
    own = [node for node in softmax.nodes if node not in scores]  # its trails reach the logits
    # An lse that is subtracted is as large as the logits, and is rounded twice in its own type.
    return Precision(
        logits=narrowest(scores + softmax.nodes if softmax.subtracts_lse else scores),
        logit_roundings=1 + arithmetic + narrowings + 2 * softmax.subtracts_lse,
        softmax=narrowest(own),
        probs=narrowest(own + between),
        probs_scale=1.0,
        accumulator=accumulator,
    )
