"""IREE's `iree_linalg_ext.attention`, evaluated in the order in which IREE decomposes it.

Its operands are Q, K, V, a scale, perhaps a mask, and the output. Their indexing maps say which
axis is which.
"""

import math
from typing import NamedTuple

import numpy as np

from attnladder.reference.formats import F32, F64, FP8, Array, coarsest
from attnladder.reference.ir import numerics
from attnladder.reference.ir.definition import OpDefinition, Role, require_float, require_shape
from attnladder.reference.ir.dialects import linalg
from attnladder.reference.ir.interpreter import Interpreter
from attnladder.reference.ir.loops import along_loops, indexing_maps, loop_sizes
from attnladder.reference.ir.ssa import Op
from attnladder.reference.ir.syntax import forms
from attnladder.reference.ir.types import Type
from attnladder.reference.precision import Precision

LOG2_E = math.log2(math.e)


class LoopGroups(NamedTuple):
    """The loops by what they run over. A group may hold several loops, or none."""

    batch: list[int]
    queries: list[int]  # IREE's M
    dim: list[int]  # K1
    keys: list[int]  # K2
    v_dim: list[int]  # N


def loop_groups(op: Op) -> LoopGroups:
    maps = [map.results for map in indexing_maps(op)]
    if any(None in loops or len(set(loops)) < len(loops) for loops in maps):
        raise ValueError("each of its maps must list distinct loops")
    q, k, v, *_, out = ({loop for loop in loops if loop is not None} for loops in maps)
    batch = (q & v) | (k & out)
    dim = (q & k) - batch
    keys = k - batch - dim
    queries, v_dim = q - batch - dim, v - batch - keys
    if out != batch | queries | v_dim:
        raise ValueError("its output's map must list exactly the batch, query and value loops")
    if not keys:
        raise ValueError("its maps have no loop over the keys: one that K has and Q has not")
    if len(maps) == 6 and not set(maps[4]) <= batch | queries | keys:
        raise ValueError("its mask's map may list only batch, query and key loops")
    return LoopGroups(*map(sorted, (batch, queries, dim, keys, v_dim)))


def _verify(op: Op) -> None:
    require_float(*op.operands[:4], op.result)
    require_shape(op, op.operands[-1].type.shape)
    if op.operands[3].type.is_tensor:
        raise ValueError(f"its scale must be a scalar, not {op.operands[3].type}")
    loop_sizes(op, [operand.type.shape for operand in op.operands])
    loop_groups(op)
    region = op.regions[0]
    if len(region.arguments) != 1 or len(region.yielded) != 1:
        raise ValueError("its region must take one score and yield one")
    require_float(*region.arguments, *region.yielded)
    linalg.require_scalar_region(op)


def _score_type(op: Op) -> Type:
    return Type("f64" if op.operands[0].type.dtype == F64 else "f32")


def precision(op: Op) -> Precision:
    """Where `_attention` rounds."""
    q, _, v, scale = (operand.type.dtype for operand in op.operands[:4])
    scores = _score_type(op).dtype
    return Precision(
        query=None if q in FP8 else coarsest(q, scale),
        logits=coarsest(scale, F32) if q in FP8 else scores,
        probs=coarsest(v, scores),
        probs_scale=1.0,
        normalised_probs=True,
        accumulator=scores,
        output=op.result.type.dtype,
    )


def _attention(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    maps, groups = indexing_maps(op), loop_groups(op)
    sizes = loop_sizes(op, [array.shape for array in arrays])
    q_type, _, v_type, scale_type = (operand.type for operand in op.operands[:4])

    def as_scores(array: Array) -> Array:
        return interpreter.rounded(array, _score_type(op))

    def matrices(operand: int, rows: list[int], columns: list[int]) -> Array:
        parts = groups.batch, rows, columns
        loops = [loop for part in parts for loop in part]
        view = along_loops(arrays[operand], maps[operand], loops, sizes)
        return numerics.reshape(view, [math.prod(sizes[loop] for loop in part) for part in parts])

    # IREE folds log2(e) into the scale, and the scale into Q, unless Q is too narrow to hold it.
    factor = interpreter.rounded(np.asarray(float(arrays[3]) * LOG2_E), scale_type)
    q = as_scores(matrices(0, groups.queries, groups.dim))
    after_product = 1 / LOG2_E  # back to natural units, in which the region sees the score
    if q_type.dtype in FP8:
        after_product *= float(factor)
    else:
        q = as_scores(
            interpreter.rounded(numerics.elementwise(np.multiply, q, as_scores(factor)), q_type)
        )
    scores = numerics.matmul(q, as_scores(matrices(1, groups.keys, groups.dim)).mT) * after_product

    space = [sizes[loop] for loop in groups.batch + groups.queries + groups.keys]
    (modified,) = interpreter.run_region(op.regions[0], [scores.reshape(space)], space)
    scores = as_scores(numerics.reshape(np.broadcast_to(modified, space), scores.shape))
    if len(arrays) == 6:
        mask = matrices(4, groups.queries, groups.keys)
        if not op.operands[4].type.is_float:  # only the lowest bit counts
            mask = numerics.elementwise(lambda bits: np.where(bits & 1, 0, -np.inf), mask)
        scores = scores + as_scores(mask)

    probs = as_scores(interpreter.rounded(numerics.softmax(scores, 2, as_scores), v_type))
    out = numerics.matmul(probs, as_scores(matrices(2, groups.keys, groups.v_dim)))
    loops = groups.batch + groups.queries + groups.v_dim
    out = out.reshape([sizes[loop] for loop in loops])
    return out.transpose([loops.index(loop or 0) for loop in maps[-1].results])


OPS = {
    "iree_linalg_ext.attention": OpDefinition(
        _attention, _verify, (5, 6), Role.ATTENTION, forms.ins_and_outs, regions=1
    ),
    "iree_linalg_ext.index": linalg.INDEX,
}
