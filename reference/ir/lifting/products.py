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
from attnladder.reference.ir.lifting.softmax import (
    Softmax,
    before_slice,
    division,
    require_neutral_start,
    scores_and_sink,
)
from attnladder.reference.ir.lifting.tracing import Tensor, is_one_number
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.rules import Obstacle


def fuse_products(last: Node, graph: Graph) -> Fusion | None:
    """The attention whose result is `last`, if there is one."""
    numbered = Tensor.numbered(last)
    product = _product_with_v(numbered, [])[0] if last.product else None
    if product is None:
        return None
    for side in 0, 1:  # the probabilities may be either operand, since JAX writes V first
        roles = product.node.operands[side].since_product
        if not roles & {Role.SOFTMAX, Role.EXP, Role.EXP2}:
            continue
        if fusion := _fuse(last, _name_loops(numbered, product, side), side, graph):
            return fusion
    return None


def _product_with_v(result: Tensor, passed: list[Node]) -> tuple[Tensor | None, Tensor | None]:
    """Match `result = product` or `result = product / sum`, and return the product and the sum.

    FlashAttention divides last, so some modules do too. The nodes on the way join `passed`.
    """
    # Only views within the last op are passed, so that one attention is not matched at each of
    # the reshapes that follow it.
    owner, origins = result.node.owner, result.origins(through_rounding=True)
    inside = list(takewhile(lambda each: each.node.owner is owner, origins))
    passed += [each.node for each in inside]
    product, total = division(inside[-1], passed) or (inside[-1], None)
    return (product if product.role is Role.MATMUL else None), total


def _free_axes(product: Node, side: int) -> list[int]:
    """The axes of the product that only this operand runs over."""

    def axes_of(index: int) -> set[int]:
        pairs = zip(product.axes(index), product.operands[index].shape, strict=True)
        kept = [(axis, size) for axis, size in pairs if axis is not None and axis >= 0]
        return {axis for axis, size in kept if size != 1 or product.shape[axis] == 1}

    return sorted(axes_of(side) - axes_of(1 - side))


def _name_loops(result: Tensor, product: Tensor, side: int) -> list[str]:
    """Name the loop over each axis of the result, such as ["b0", "b1", "m", "e"].

    The probabilities are operand `side` of `product`. An axis that only V has is the head size.
    The last axis that only the probabilities have is the queries, and all others are batches.
    """

    def result_axes(operand: int) -> list[int]:  # `numbered` names each loop by its axis
        free = _free_axes(product.node, operand)
        return [int(factor.loop) for axis in free for factor in product.layout[axis]]

    rows, columns, shape = result_axes(side), result_axes(1 - side), result.node.shape
    letters = [V_DIM if axis in columns else BATCH for axis in range(len(shape))]
    if rows:
        letters[rows[-1]] = QUERIES
    # With one query, or a head size of 1, no axis has that letter yet. The usual axis gets it.
    for axis, letter in (-1, V_DIM), (-2, QUERIES):
        if letter not in letters and len(shape) > 1 and shape[axis] == 1:
            letters[axis] = letter
    names = {letter: iter(loop_names(letter, letters.count(letter))) for letter in set(letters)}
    return [next(names[letter]) for letter in letters]


def _inner_loop(name: str, product: Node) -> tuple[int | None, Axis, Layout]:
    """Name the loop that a product sums over.

    Returns its length, the loop as one axis, and its layout over the product's summed axes.
    """
    sizes = product.reduced
    length = None if None in sizes else math.prod(size or 0 for size in sizes)
    layout = layouts.regrouped(layouts.whole(name, length), sizes)
    if layout is None:
        raise Obstacle(product.op, "sums over several axes, which are dynamic or empty")
    return length, layouts.whole(name, length), layout


def _fuse(last: Node, names: list[str], side: int, graph: Graph) -> Fusion | None:
    """Match the attention that ends at `last`, whose axes have these `names`, and fuse it.

    It returns None where there is no softmax, and raises `Obstacle` for one that cannot be fused.
    Three lists collect the nodes on the way: `scores` before the softmax, `between` from there to
    the product with V, and `after` from that product on.
    """
    result = Tensor(last, tuple(map(layouts.whole, names, last.shape)))
    after: list[Node] = []
    second, total = _product_with_v(result, after)
    if second is None or last.owner is None:
        return None
    keys, all_keys, keys_layout = _inner_loop(KEYS, second.node)
    between: list[Node] = []
    probs = second.operand(side, keys_layout).unrounded_source(between)
    with_sink = None if total else before_slice(probs, all_keys)
    if with_sink:
        probs = with_sink[0].unrounded_source(between)
    softmax = Softmax(with_sink[1] if with_sink else all_keys, list(after) if total else [])
    logits = softmax.of_weights(probs, total) if total else softmax.of_probs(probs)
    if logits is None:
        return None
    scores: list[Node] = []
    logits, sink = softmax.unshifted(logits, scores), None
    if with_sink:
        logits, sink = scores_and_sink(logits, softmax.keys, all_keys, with_sink[2], scores)
    if logits.node.product is None:
        raise Obstacle(probs.node.op, "is not applied to a product of Q and K")
    first, steps = match_scores(logits, scores)
    require_neutral_start(first.node)
    require_neutral_start(second.node)
    dim, _, dim_layout = _inner_loop(DIM, first.node)
    q, k = _queries_and_keys(first, dim_layout)
    v = second.operand(1 - side, keys_layout)
    if QUERIES in v.loops:
        raise Obstacle(second.node.op, "gives each query a V of its own")
    path = [*scores, *softmax.nodes, *between, *after]
    if any(each.node in path for each in v.origins(through_rounding=True)):
        raise Obstacle(second.node.op, "takes the attention's own scores or weights for V")
    _require_types(path, first.node, second.node)

    loops = {QUERIES: 1, KEYS: keys, DIM: dim} | dict(zip(names, last.shape, strict=True))
    in_order = sorted(loops, key=lambda name: LETTERS.index(name[0]))
    fusion = Fusion(last.owner, {name: loops[name] for name in in_order})
    (q, q_scaling), (k, k_scaling) = (_before_scaling(each, graph, path) for each in (q, k))
    for kind, tensor in (Kind.QUERY, q), (Kind.KEY, k), (Kind.VALUE, v):
        fusion.add(kind, tensor)
    if softmax.in_base_2:
        if sink:
            raise Obstacle(probs.node.op, "has a sink, and works in base 2")
        ln_2 = sums.literal(np.asarray(math.log(2)), "f64", last.op)
        steps.append(Step(Kind.MULTIPLY, last.op, ln_2))
    fusion.add_steps([*q_scaling, *k_scaling, *steps])
    if sink:
        fusion.add(Kind.SINK, sink)
    fusion.results = [Clause(Kind.OUT, last.value, result.layout)]
    fusion.rounds_lse = softmax.rounds_lse
    fusion.ops = {node.owner for node in path if node.owner}
    if not sink:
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
    """The operands of the first product, Q first: it is the one that does not vary by key."""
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
    """If Q or K is `x * number`, return `x` and that step, since a kernel scales for free.

    Otherwise, or if another op reads the scaled matrix too, return it as it is and no step.
    """
    origins = list(matrix.origins())
    scaled = origins[-1]
    shared = any(each.node.value and len(graph.readers[each.node.value]) > 1 for each in origins)
    kinds = {Role.MULTIPLY: Kind.MULTIPLY, Role.DIVIDE: Kind.DIVIDE}
    if scaled.role in kinds and scaled.node.dtype in FORMATS and not shared:
        for kept in (0, 1) if scaled.role is Role.MULTIPLY else (0,):
            unscaled, factor = scaled.operand(kept), scaled.operand(1 - kept)
            needed = layouts.measurable_loops([matrix.layout])
            if is_one_number(factor) and layouts.measurable_loops([unscaled.layout]) >= needed:
                path += [each.node for each in origins]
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
    arithmetic = sum(step.kind in SCALINGS + BIASES for step in steps) + 2 * softmax.is_shifted
    own = [node for node in softmax.nodes if node not in scores]  # the two lists overlap
    # An lse that is subtracted is as large as the logits, and is rounded twice in its own type.
    return Precision(
        logits=narrowest(scores + softmax.nodes if softmax.subtracts_lse else scores),
        logit_roundings=1 + arithmetic + narrowings + 2 * softmax.subtracts_lse,
        softmax=narrowest(own),
        probs=narrowest(own + between),
        probs_scale=1.0,
        accumulator=accumulator,
    )
