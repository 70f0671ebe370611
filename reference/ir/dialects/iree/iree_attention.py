"""IREE's two attention ops, evaluated in the order in which IREE decomposes them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from attnladder.reference.core.formats import FP8, Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import AffineMap, Constant
from attnladder.reference.ir.core.loops import indexing_maps, loop_sizes
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import FLOATS, Type
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import OpDefinition, Role, Storage, require_float
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser

BLOCK_SCORES = 1 << 22
MAX_SCORES = 1 << 32  # memory sets no limit, and these take minutes

Loops = dict[int, range]


class _Steps:
    """The steps that both ops take, on a block of rows. Each array is (batch, rows, columns)."""

    def __init__(
        self, interpreter: Interpreter, op: Op, arrays: Sequence[Array], loops: Loops
    ) -> None:
        self.interpreter, self.op, self.loops = interpreter, op, loops
        self.values, self.groups = iree_spec.operands(op), iree_spec.loop_groups(op)
        self.maps, self.base_factor = indexing_maps(op), iree_spec.log_base_factor(op)
        self.matrices = iree_spec.by_operand(
            op, list(map(self._matrix, arrays, range(len(arrays))))
        )

    def _layout(self, operand: int) -> tuple[list[int], ...]:
        """The loops behind an operand's batch, rows and columns."""
        batch, queries, dim, keys, v_dim = self.groups
        ins = [(batch, queries, dim), (batch, keys, dim), (batch, keys, v_dim), ()]
        mask = [] if self.values.mask is None else [(batch, queries, keys)]
        outs = [(batch, queries, v_dim), (batch, queries, []), (batch, queries, [])]
        return [*ins, *mask, *outs][operand]

    def _part(self, array: Array, operand: int) -> Array:
        """A view of the operand's elements in this block, with its axes in `_layout`'s order."""
        own = [loop or 0 for loop in self.maps[operand].results]
        order = [loop for group in self._layout(operand) for loop in group]
        index: list[Any] = [slice(self.loops[loop].start, self.loops[loop].stop) for loop in own]
        view = array[(*index, ...)].transpose([own.index(loop) for loop in order if loop in own])
        return np.expand_dims(view, [axis for axis, loop in enumerate(order) if loop not in own])

    def _matrix(self, array: Array, operand: int) -> Array:
        sizes = [[len(self.loops[loop]) for loop in group] for group in self._layout(operand)]
        view = np.broadcast_to(self._part(array, operand), [n for group in sizes for n in group])
        return numerics.reshape(view, list(map(math.prod, sizes)))

    def store(self, results: Sequence[Array], matrices: Sequence[Array]) -> None:
        first = len(self.maps) - len(results)
        for operand, (result, matrix) in enumerate(zip(results, matrices, strict=True), first):
            part = self._part(result, operand)
            part[...] = matrix.reshape(part.shape)

    def rounded(self, array: Array | float, type: Type | None = None) -> Array:
        """With only the digits of `type`, by default the scores', and ready for arithmetic."""
        narrow = self.interpreter.rounded(np.asarray(array), type or iree_spec.score_type(self.op))
        return self.interpreter.widened(narrow)

    def scores(self) -> Array:
        q, k, _, scale, mask, *_ = self.matrices
        q_type, scale_type = self.values.q.type, self.values.scale.type
        factor = self.rounded(self.base_factor, scale_type) * self.interpreter.widened(scale)
        factor = self.rounded(factor, scale_type)
        if q_type.dtype in FP8:  # too narrow to hold the scale
            product = self.rounded(numerics.matmul(self.rounded(q), self.rounded(k).mT))
            scores = self.rounded(product * self.rounded(factor))
        else:
            q = numerics.elementwise(np.multiply, self.interpreter.widened(q), factor)
            q = self.rounded(self.rounded(q, q_type))
            scores = self.rounded(numerics.matmul(q, self.rounded(k).mT))

        scores = self._through_region(scores)
        if offset := iree_spec.fp8_offset(self.op):
            scores = self.rounded(scores + offset)
        if mask is None:
            return scores
        if mask.dtype in FLOATS:
            bias = numerics.elementwise(
                np.multiply, self.rounded(mask), self.rounded(self.base_factor)
            )
        else:  # only the lowest bit counts
            bias = numerics.elementwise(
                lambda x: np.where(numerics.signed(x) & 1, 0, -np.inf), mask
            )
        return self.rounded(scores + self.rounded(bias))

    def _through_region(self, scores: Array) -> Array:
        """The region sees `scale * q.k`, where IREE would show it that times log2(e)."""
        region, groups = self.op.regions[0], self.groups
        if region.yielded == region.arguments:
            return scores
        loops = [self.loops[loop] for loop in groups.batch + groups.queries + groups.keys]
        space = list(map(len, loops))
        natural = scores.reshape(space) / self.base_factor
        (changed,) = self.interpreter.run_region(region, [natural], loops)
        changed = np.broadcast_to(self.rounded(changed), space) * self.base_factor
        return self.rounded(changed.reshape(scores.shape))

    def exp(self, array: Array, row_max: Array) -> Array:
        function = np.exp if self.base_factor == 1 else np.exp2
        return self.rounded(function(self.rounded(array - row_max)))

    def times_v(self, probs: Array) -> Array:
        probs = self.rounded(self.rounded(probs, self.values.v.type))
        return numerics.matmul(probs, self.rounded(self.matrices.v))


def _attention(steps: _Steps) -> list[Array]:
    scores = steps.scores()
    probs = steps.exp(scores, numerics.reduce(np.maximum, scores, [2]))
    probs /= numerics.reduce(np.add, probs, [2])
    return [steps.times_v(probs)]


def _online_attention(steps: _Steps) -> list[Array]:
    """One step of the online softmax, over all of the op's keys. It leaves `acc` undivided."""
    acc, old_max, row_sum = (steps.rounded(x) for x in steps.matrices[-3:] if x is not None)
    scores = steps.scores()
    row_max = np.maximum(old_max, numerics.reduce(np.maximum, scores, [2]))
    rescale, probs = steps.exp(old_max, row_max), steps.exp(scores, row_max)
    row_sum = steps.rounded(rescale * row_sum) + numerics.reduce(np.add, probs, [2])
    acc = steps.rounded(rescale * acc) + steps.times_v(probs)
    return [acc, row_max, row_sum]


def _blocks(sizes: dict[int, int], groups: iree_spec.LoopGroups) -> Iterator[Loops]:
    """Whole rows, so few at a time that their scores take little memory."""
    rows = BLOCK_SCORES // (math.prod(sizes[loop] for loop in groups.keys) or 1)
    pieces = {loop: [range(size)] for loop, size in sizes.items()}
    for loop in reversed(groups.batch + groups.queries):
        whole, step = range(sizes[loop]), max(rows, 1)
        pieces[loop] = [whole[start : start + step] for start in whole[::step]]
        rows //= len(whole) or 1
    return (dict(zip(pieces, block, strict=True)) for block in product(*pieces.values()))


def _evaluate(
    formula: Callable[[_Steps], list[Array]], interpreter: Interpreter, op: Op, *arrays: Array
) -> list[Array]:
    sizes = loop_sizes(op, [array.shape for array in arrays])
    groups = iree_spec.loop_groups(op)
    scores = math.prod(sizes[loop] for loop in groups.batch + groups.queries + groups.keys)
    if scores > MAX_SCORES:
        raise Invalid(
            f"it has {scores:,} scores, and `exact` and `interpreter` stop at {MAX_SCORES:,}; "
            "make it smaller, or run it on a rung such as cpu"
        )
    results = [
        numerics.writable(interpreter.rounded(out, result.type))
        for out, result in zip(arrays[-len(op.results) :], op.results, strict=True)
    ]
    for block in _blocks(sizes, groups) if any(x.size for x in results) else ():
        steps = _Steps(interpreter, op, arrays, block)
        steps.store(results, formula(steps))
    return results


def _verify(op: Op) -> None:
    require_float(*op.operands[:4], *op.results)
    linalg.require_results_like_outs(op)
    if op.operands[3].type.is_tensor:
        raise Invalid(f"its scale must be a scalar, not {op.operands[3].type}")
    loop_sizes(op, [operand.type.shape for operand in op.operands])
    iree_spec.loop_groups(op)
    iree_spec.qk_attrs(op), iree_spec.pv_attrs(op)
    region = op.regions[0]
    if len(region.arguments) != 1 or len(region.yielded) != 1:
        raise Invalid("its region must take one score and yield one")
    require_float(*region.arguments, *region.yielded)
    linalg.require_scalar_region(op)


def _parse(parser: Parser, op: Op) -> None:
    """Also the op as it was in 2024, when it gained a scale, maps, and then a region."""
    forms.ins_and_outs(parser, op)
    if len(op.operands) == 3 + len(op.results):
        type = Type(op.operands[0].type.element)
        one = Op(
            "arith.constant", op.location, [], {"value": Constant(np.ones((), type.dtype), type)}
        )
        op.operands.insert(3, one.add_result(type))
    if "indexing_maps" not in op.attributes and len(op.operands) == 5:
        batch = (0,) * (len(op.operands[0].type.shape) - 2)
        queries, dim, keys, v_dim = range(len(batch), len(batch) + 4)
        v = (v_dim, keys) if op.attributes.pop("transpose_v", False) else (keys, v_dim)
        matrices = (queries, dim), (keys, dim), v, (queries, v_dim)
        op.attributes["indexing_maps"] = [AffineMap(v_dim + 1, batch + each) for each in matrices]
    maps = op.attribute("indexing_maps")
    are_maps = isinstance(maps, list) and all(isinstance(map, AffineMap) for map in maps)
    if are_maps and 4 <= len(maps) == len(op.operands) - 1 and maps[3].results:
        op.attributes["indexing_maps"] = [*maps[:3], AffineMap(maps[0].loops, ()), *maps[3:]]
    if not op.regions:
        score = Value(Type("f32"), "%score")
        op.regions = [Block([score], [Op(iree_spec.YIELD, op.location, [score])])]


def _with_its_scale(op: Op) -> list[Op]:
    """The op, after the constant that `_parse` made up if the text gave no scale."""
    scale = op.operands[3].producer
    return [scale, op] if scale and scale.location is op.location else [op]


def _definition(formula: Callable[[_Steps], list[Array]], results: int) -> OpDefinition:
    return OpDefinition(
        partial(_evaluate, formula),
        _verify,
        (4 + results, 5 + results),
        Role.ATTENTION,
        _parse,
        results,
        regions=1,
        write=writers.ins_and_outs("indexing_maps", iree_spec.CONFIG),
        expand=_with_its_scale,
        sizes=linalg.structured_sizes,
        storage=Storage.OUTS,
    )


OPS = {
    iree_spec.ATTENTION: _definition(_attention, 1),
    iree_spec.ONLINE_ATTENTION: _definition(_online_attention, 3),
    iree_spec.INDEX: linalg.INDEX,
}
