"""`decompose`: `online_attention` becomes two contractions, with the online softmax between them.

    scores  = scale * Q @ K.T, then the region and the mask
    row_max = max(old_max, scores)
    rescale = exp(old_max - row_max)
    probs   = exp(scores - row_max)
    row_sum = rescale * old_sum + sum(probs)
    acc     = rescale * old_acc + probs @ V

It rounds where the op does. Like IREE, it uses exp2 and so keeps the scores times log2(e).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnladder.reference.core.formats import FP8
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.passes.iree_parts import Attention
from attnladder.reference.ir.rewriting.builder import Builder, Indexed, element_type
from attnladder.reference.ir.rewriting.scalar_builder import BIT, F32


def decompose(builder: Builder, op: Op) -> list[Value]:
    steps = _Steps(builder, op)
    *_, v, _, _, old_acc, old_max, old_sum = steps.attention.operands
    loop_names = steps.attention.loop_names
    assert old_max
    assert old_sum

    scores = steps.scores()
    row_max = steps.combine("%new_max", "arith.maximumf", {"%score": scores}, old_max)
    rescale = steps.exp_below("%rescale", old_max, row_max)
    probs = steps.exp_below("%probs", scores, row_max)

    kept_sum = steps.combine("%kept_sum", "arith.mulf", {"%share": rescale}, old_sum)
    row_sum = steps.combine("%new_sum", "arith.addf", {"%prob": probs}, kept_sum)

    kept_acc = steps.combine("%kept_acc", "arith.mulf", {"%share": rescale}, old_acc)
    probs = builder.converted("%narrow_probs", probs, element_type(v.value), loop_names)
    acc = steps.contract("%new_acc", probs, v, kept_acc, iree_spec.pv_attrs(op))
    return [acc.value, row_max.value, row_sum.value]


class _Steps:
    """Each method adds a `linalg.generic`. Its loops are those that its operands have."""

    def __init__(self, builder: Builder, op: Op) -> None:
        self.builder, self.op, self.attention = builder, op, Attention.of(op)
        self.score_type = iree_spec.score_type(op)
        self.in_base_2 = iree_spec.log_base_factor(op) != 1

    def _generic(
        self,
        name: str,
        ins: dict[str, Indexed],
        out: Indexed,
        body: Callable[..., Value],
        attributes: dict[str, Any] | None = None,
    ) -> Indexed:
        return self.builder.generic(name, ins, out, body, self.attention.loop_names, attributes)

    def combine(self, name: str, op_name: str, ins: dict[str, Indexed], out: Indexed) -> Indexed:
        """`out = op(in, out)`: a reduction if `in` has more loops, a broadcast if it has fewer."""

        def body(number: Value, out: Value) -> Value:
            return self.builder.scalar("%new", op_name, self.builder.cast(number, out.type), out)

        return self._generic(name, ins, out, body)

    def exp_below(self, name: str, scores: Indexed, row_max: Indexed) -> Indexed:
        def body(largest: Value, score: Value) -> Value:
            largest = self.builder.cast(largest, score.type)
            shifted = self.builder.scalar("%shifted", "arith.subf", score, largest)
            return self.builder.scalar(
                "%exp", "math.exp2" if self.in_base_2 else "math.exp", shifted
            )

        return self._generic(name, {"%largest": row_max}, scores, body)

    def contract(
        self, name: str, a: Indexed, b: Indexed, out: Indexed, attributes: dict[str, Any]
    ) -> Indexed:
        def body(a: Value, b: Value, total: Value) -> Value:
            factors = [self.builder.cast(factor, total.type) for factor in (a, b)]
            product = self.builder.scalar("%product", "arith.mulf", *factors)
            return self.builder.scalar("%new", "arith.addf", total, product)

        return self._generic(name, {"%a": a, "%b": b}, out, body, attributes)

    def scores(self) -> Indexed:
        builder, attention = self.builder, self.attention
        q, k, _, scale, mask, *_ = attention.operands
        factor = self._to_base(scale.value, "%factor")
        # Scaling Q costs less than scaling the scores, but FP8 is too narrow for it.
        is_fp8 = q.value.type.dtype in FP8
        if not is_fp8:
            q = self._scaled("%scaled_q", q, factor)

        loops = attention.score_loops
        sizes = [attention.length(builder, loop) for loop in loops]
        zeros = builder.filled("%zeros", builder.constant("%zero", 0, self.score_type), sizes)
        scores = self.contract("%scores", q, k, Indexed(zeros, loops), iree_spec.qk_attrs(self.op))

        if is_fp8:
            scores = self._scaled("%scaled_scores", scores, factor)
        if attention.region.yielded != attention.region.arguments:
            scores = self._generic("%changed_scores", {}, scores, self._through_region)
        if offset := iree_spec.fp8_offset(self.op):
            constant = Indexed(builder.constant("%fp8_offset", offset, self.score_type), ())
            scores = self.combine("%offset_scores", "arith.addf", {"%offset": constant}, scores)
        if mask:
            scores = self._generic("%masked_scores", {"%mask": mask}, scores, self._masked)
        return scores

    def _to_base(self, number: Value, name: str, op_name: str = "arith.mulf") -> Value:
        if not self.in_base_2:
            return number
        # The constant is wide, so that `exact`, which skips each rounding, sees its digits.
        wide = number.type if number.type.bits > F32.bits else F32
        log2_e = self.builder.cast(
            self.builder.constant("%log2_e", iree_spec.LOG2_E, wide), number.type
        )
        return self.builder.scalar(name, op_name, number, log2_e)

    def _scaled(self, name: str, tensor: Indexed, factor: Value) -> Indexed:
        def body(number: Value) -> Value:
            types = number.type, factor.type
            wide = number.type if len(set(types)) == 1 else max(F32, *types, key=lambda t: t.bits)
            factors = [self.builder.cast(each, wide) for each in (number, factor)]
            product = self.builder.scalar("%scaled", "arith.mulf", *factors)
            return self.builder.cast(product, number.type)

        return self._generic(name, {}, tensor, body)

    def _through_region(self, score: Value) -> Value:
        """The region sees `scale * q.k`, so log2(e) is taken out before it and put back after."""
        builder, attention = self.builder, self.attention
        natural = self._to_base(score, "%natural", "arith.divf")
        changed = attention.inline_region(
            builder,
            builder.cast(natural, attention.region.arguments[0].type),
            lambda loop: attention.index(builder, loop, "linalg.index"),
        )
        return self._to_base(builder.cast(changed, score.type), "%base_2")

    def _masked(self, mask: Value, score: Value) -> Value:
        builder = self.builder
        if mask.type.is_float:
            bias = self._to_base(builder.cast(mask, score.type), "%bias")
        else:
            if mask.type.bits > 1:  # only the lowest bit counts
                mask = builder.add("arith.trunci", [mask], {"%bit": BIT}).result
            keep = builder.constant("%zero", 0, score.type)
            hide = builder.constant("%minus_inf", -np.inf, score.type)
            bias = builder.scalar("%bias", "arith.select", mask, keep, hide)
        return builder.scalar("%masked", "arith.addf", score, bias)
