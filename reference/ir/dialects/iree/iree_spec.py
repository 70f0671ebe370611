"""IREE's `attention` and `online_attention`: what their operands, loops and attributes mean.

The operands are Q, K, V, a scale, perhaps a mask, and the outs. Their indexing maps say which axis
is which. `iree_attention.py` evaluates the two ops.
"""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from attnladder.reference.core.formats import F32, F64, FORMATS, FP8, coarsest
from attnladder.reference.core.precision import Precision
from attnladder.reference.ir.core.attributes import AffineMap
from attnladder.reference.ir.core.loops import indexing_maps
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid

ATTENTION, ONLINE_ATTENTION = "iree_linalg_ext.attention", "iree_linalg_ext.online_attention"
INDEX, YIELD = "iree_linalg_ext.index", "iree_linalg_ext.yield"

CONFIG = "decomposition_config"
QK_ATTRS, PV_ATTRS, USE_EXP2 = "qk_attrs", "pv_attrs", "use_exp2"  # its keys

LOG2_E = math.log2(math.e)

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """Something for each operand. In `online_attention`, the last three are the running state."""

    q: T
    k: T
    v: T
    scale: T
    mask: T | None
    out: T
    row_max: T | None = None
    row_sum: T | None = None


class LoopGroups(NamedTuple):
    """The loops by what they run over. A group may hold several loops, or none."""

    batch: list[int]
    queries: list[int]  # IREE's M
    dim: list[int]  # K1
    keys: list[int]  # K2
    v_dim: list[int]  # N


def by_operand(op: Op, items: Sequence[T]) -> Operands[T]:
    q, k, v, scale, *mask = items[: -len(op.results)]
    return Operands(q, k, v, scale, mask[0] if mask else None, *items[-len(op.results) :])


def operands(op: Op) -> Operands[Value]:
    return by_operand(op, op.operands)


def operand_maps(op: Op) -> Operands[AffineMap]:
    return by_operand(op, indexing_maps(op))


def loop_groups(op: Op) -> LoopGroups:
    sets = []
    for map in indexing_maps(op):
        sets.append({loop for loop in map.results if isinstance(loop, int)})
        if len(sets[-1]) < len(map.results):
            raise Invalid("each of its maps must list distinct loops")
    q, k, v, _, mask, out, row_max, row_sum = by_operand(op, sets)
    batch = (q & v) | (k & out)
    dim = (q & k) - batch
    keys = k - batch - dim
    queries, v_dim = q - batch - dim, v - batch - keys
    if not keys and op.name == ATTENTION:  # a partial reduction keeps a state for each key
        raise Invalid("its maps have no loop over the keys: one that K has and Q has not")
    if out != batch | queries | v_dim:
        raise Invalid("its output's map must list exactly the batch, query and value loops")
    if mask is not None and not mask <= batch | queries | keys:
        raise Invalid("its mask's map may list only batch, query and key loops")
    if row_max is not None and not row_max == row_sum == batch | queries:
        raise Invalid("the maps of its max and sum must list exactly the batch and query loops")
    return LoopGroups(*(sorted(group) for group in (batch, queries, dim, keys, v_dim)))


def decomposition_config(op: Op) -> dict[str, Any]:
    return _dictionary(op.attributes, CONFIG)


def qk_attrs(op: Op) -> dict[str, Any]:
    """The attributes that the product of Q and K gets when the op is decomposed."""
    return _dictionary(decomposition_config(op), QK_ATTRS)


def pv_attrs(op: Op) -> dict[str, Any]:
    """The attributes that the product of P and V gets."""
    return _dictionary(decomposition_config(op), PV_ATTRS)


def _dictionary(owner: dict[str, Any], key: str) -> dict[str, Any]:
    found = owner.get(key, {})
    if not isinstance(found, dict):
        raise Invalid(f"`{key}` must be a dictionary, in braces")
    return found


def score_type(op: Op) -> Type:
    if op.name == ONLINE_ATTENTION:
        return Type(operands(op).out.type.element)
    return Type("f64" if op.operands[0].type.dtype == F64 else "f32")


def log_base_factor(op: Op) -> float:
    """The op's scores and max are the natural ones times this, since exp(x) = exp2(x * log2(e))."""
    natural = op.name == ONLINE_ATTENTION and decomposition_config(op).get(USE_EXP2) is False
    return 1.0 if natural else LOG2_E


def fp8_offset(op: Op) -> float:
    """What IREE adds to each score where Q is FP8. It cancels in P, and shows only in the max."""
    dtype = op.operands[0].type.dtype
    return 1 / FORMATS[dtype].largest if dtype in FP8 else 0.0


def precision(op: Op) -> Precision:
    """Where the op rounds."""
    q, _, v, scale = (operand.type.dtype for operand in op.operands[:4])
    scores = score_type(op).dtype
    return Precision(
        query=None if q in FP8 else coarsest(q, scale),
        logits=coarsest(scale, scores, F32) if q in FP8 else scores,
        logit_roundings=3,  # log2(e) is rounded too
        probs=coarsest(v, scores),
        probs_scale=1.0,
        normalised_probs=op.name == ATTENTION,
        accumulator=scores,
        output=op.result.type.dtype,
    )
