"""Lifting: each softmax between two products becomes one fused op, which a rung can run.

`softmax` and `scores` recognise the ops, `masks` explains comparisons, and `operands` finds Q, K
and V as they are stored. What comes before and after stays in the interpreter.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attnladder.reference.formats import F32, F64, DType, coarsest
from attnladder.reference.ir.definition import Role
from attnladder.reference.ir.dialects import iree, role_of
from attnladder.reference.ir.dialects.fused import ATTENTION, BROADCAST, Axes, Input, Kind
from attnladder.reference.ir.loops import indexing_maps
from attnladder.reference.ir.passes.masks import band_edge, is_additive_mask
from attnladder.reference.ir.passes.operands import as_stored
from attnladder.reference.ir.passes.scores import (
    SCALINGS,
    Scores,
    Step,
    match_scores,
    may_flip_sign,
    nearest_products,
)
from attnladder.reference.ir.passes.softmax import SoftmaxProduct, match_softmax_product
from attnladder.reference.ir.passes.tracing import Obstacle, is_float_cast
from attnladder.reference.ir.ssa import Function, Op, Value, clone, remove_unused
from attnladder.reference.precision import Precision

# The loops of an attention that was spelled as products: all leading axes together are one.
BATCH, QUERIES, DIM, KEYS, V_DIM = range(5)


@dataclass(frozen=True)
class Site:
    """One attention, before and after."""

    fused: Op  # in the lifted function
    result: Value  # in the original function, as are the ops
    ops: frozenset[Op]
    precision: Precision  # where those ops round


@dataclass(frozen=True)
class Lifted:
    function: Function
    sites: list[Site]
    obstacles: list[str]  # why each other attention was left as it is


def lift_attention(function: Function) -> Lifted:
    """A lifted copy of `function`, which itself is left alone."""
    copies: dict[Any, Any] = {}
    body = clone(function.body, copies)
    originals = {copy: original for original, copy in copies.items()}
    products = nearest_products(body)
    found, obstacles = [], []
    for op in body.ops[:-1]:
        try:
            with np.errstate(all="ignore"):
                fusion = _fuse_iree(op) or _fuse_products(op, products)
        except Obstacle as obstacle:
            obstacles.append(str(obstacle))
        except (ValueError, MemoryError, RecursionError) as error:  # dynamic, or too large
            obstacles.append(f"{op.location}: {op.name} cannot be followed back: {error}")
        else:
            found += [fusion] if fusion else []

    sites = []
    for fusion in found:
        result = fusion.last.result
        fusion.op.results, result.producer = [result], fusion.op
        at = body.ops.index(fusion.last)
        body.ops[at : at + 1] = [*fusion.new_ops, fusion.op]
        replaced = frozenset(originals[op] for op in fusion.replaced)
        sites.append(Site(fusion.op, originals[result], replaced, fusion.precision))
    remove_unused(body)
    sites = [site for site in sites if site.fused in body.ops]
    return Lifted(replace(function, body=body), sites, obstacles)


@dataclass
class _Fusion:
    """A fused op under construction, to stand in the place of `last`."""

    last: Op
    replaced: list[Op]
    precision: Precision
    loops: iree.LoopGroups
    result_loops: list[int]
    new_ops: list[Op] = field(default_factory=list)

    def __post_init__(self) -> None:
        attributes = {"inputs": [], "loops": self.loops, "result_loops": self.result_loops}
        self.op = Op(ATTENTION, self.last.location, attributes=attributes)

    def add(self, kind: Kind, value: Value | None, axes: Axes) -> None:
        if value is not None:
            value, axes = as_stored(value, axes, self.new_ops)
            self.op.operands.append(value)
        self.op.attributes["inputs"].append(Input(kind, axes))


def _fuse_iree(op: Op) -> _Fusion | None:
    """IREE's op is fused already. Only its operands need following."""
    if role_of(op.result) is not Role.ATTENTION:
        return None
    region = op.regions[0]
    if region.yielded != region.arguments:
        raise Obstacle(op, "has a region that changes the scores")
    # A further query loop is a group of heads that share K and V.
    loops = iree.loop_groups(op)
    loops = loops._replace(batch=loops.batch + loops.queries[:-1], queries=loops.queries[-1:])
    *maps, out_map = (
        {loop or 0: (axis,) for axis, loop in enumerate(map.results)} for map in indexing_maps(op)
    )
    fusion = _Fusion(op, [op], iree.precision(op), loops, list(out_map))
    mask = Kind.ADD if op.operands[4].type.is_float else Kind.KEEP_IF_ODD
    kinds = Kind.QUERY, Kind.KEY, Kind.VALUE, Kind.MULTIPLY, mask
    for kind, operand, axes in zip(kinds, op.operands, maps, strict=False):
        fusion.add(kind, operand, axes)
    fusion.add(Kind.DESTINATION, op.operands[-1], out_map)
    return fusion


def _fuse_products(last: Op, products: dict[Value, Op]) -> _Fusion | None:
    softmax = match_softmax_product(last)
    if softmax is None:
        return None
    scores = match_scores(softmax.logits, softmax.softmax_ops[0], products)
    replaced = [*scores.ops, *softmax.softmax_ops, *softmax.probs_ops, last]
    loops = iree.LoopGroups([BATCH], [QUERIES], [DIM], [KEYS], [V_DIM])
    precision = _precision(scores, softmax, last)
    fusion = _Fusion(last, replaced, precision, loops, [BATCH, QUERIES, V_DIM])

    (q, k), v = scores.product.operands, softmax.product.operands[1]
    fusion.add(Kind.QUERY, q, _matrix_axes(q, scores.product, QUERIES, DIM))
    fusion.add(Kind.KEY, k, _matrix_axes(k, scores.product, DIM, KEYS))
    fusion.add(Kind.VALUE, v, _matrix_axes(v, softmax.product, KEYS, V_DIM))
    for index, step in enumerate(scores.steps):
        _add_step(fusion, step, keeps_sign=not any(map(may_flip_sign, scores.steps[index:])))
    return fusion


def _matrix_axes(value: Value, user: Op, rows: int, columns: int) -> Axes:
    *leading, row_axis, column_axis = range(len(value.type.shape))
    axes: dict[int, tuple[int, ...]] = {rows: (row_axis,), columns: (column_axis,)}
    if value.type.shape[:-2] == user.result.type.shape[:-2]:  # else all batches share one matrix
        axes[BATCH] = tuple(leading)
    return axes


def _add_step(fusion: _Fusion, step: Step, *, keeps_sign: bool) -> None:
    kind, operand, result = step.kind, step.operand, step.op.result
    if operand is None or kind in SCALINGS:
        fusion.add(kind, operand, {})
        return
    hides = kind is Kind.HIDE or (kind is Kind.ADD and keeps_sign and is_additive_mask(operand))
    if (hides or kind is Kind.KEEP) and (edge := band_edge(operand, step.op, hides=hides)):
        kind, offset = edge
        fusion.new_ops.append(offset)
        fusion.add(kind, offset.result, {BATCH: tuple(range(len(offset.result.type.shape)))})
        return
    if operand.type.shape != result.type.shape:
        fusion.new_ops.append(Op(BROADCAST, step.op.location, [operand]))
        operand = fusion.new_ops[-1].add_result(replace(result.type, element=operand.type.element))
    fusion.add(kind, operand, _matrix_axes(operand, step.op, QUERIES, KEYS))


def _precision(scores: Scores, softmax: SoftmaxProduct, last: Op) -> Precision:
    """Read from the types where the unfused ops round."""
    operands = (*scores.product.operands, *softmax.product.operands)
    accumulator = F64 if all(value.type.dtype == F64 for value in operands) else F32

    def narrowest(ops: list[Op]) -> DType:
        return coarsest(accumulator, *(op.result.type.dtype for op in ops))

    narrowings = [
        op
        for op in scores.ops
        if is_float_cast(op.result)
        and op.result.type.dtype.itemsize <= op.operands[0].type.dtype.itemsize
    ]
    arithmetic = [
        step for step in scores.steps if step.kind in (*SCALINGS, Kind.ADD, Kind.SUBTRACT)
    ]
    return Precision(
        logits=narrowest(scores.ops),
        logit_roundings=1 + len(arithmetic) + len(narrowings),
        softmax=narrowest(softmax.softmax_ops),
        probs=narrowest(softmax.softmax_ops + softmax.probs_ops),
        probs_scale=1.0,
        normalised_probs=softmax.normalised_first,
        accumulator=accumulator,
        output=last.result.type.dtype,
    )
