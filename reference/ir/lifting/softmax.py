"""Recognising a softmax over the keys, from its last op backwards.

    weights = exp(s - max(s))      probs = weights / sum(weights),  or  exp(s - max - log(sum))

A division may be a product with a reciprocal, and may wait until after the product with V. Views
may lie anywhere: comparing layouts shows whether each row gets its own max and its own sum.
"""

from dataclasses import dataclass, field

from attnladder.reference.core.formats import FORMATS
from attnladder.reference.ir.core.attributes import DYNAMIC
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.fused_spec import BATCH
from attnladder.reference.ir.dialects.fused.layouts import Axis, Factor
from attnladder.reference.ir.dialects.upstream import slices
from attnladder.reference.ir.lifting import guards
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.rules import Obstacle

_EXPONENTIALS = (Role.EXP, Role.EXP2)


def division(tensor: Tensor, passed: list[Node]) -> tuple[Tensor, Tensor] | None:
    """Match `numerator / sum` or `numerator * (1 / sum)`, and return the numerator and the sum."""
    if tensor.role not in (Role.DIVIDE, Role.MULTIPLY):
        return None
    first, second = (tensor.operand(index).unrounded_source(passed) for index in (0, 1))
    if tensor.role is Role.DIVIDE:
        return (first, second) if second.role is Role.REDUCE_SUM else None
    for numerator, inverse in (first, second), (second, first):
        is_quotient = inverse.role is Role.DIVIDE and inverse.node.operands[0].number == 1
        if is_quotient or inverse.role is Role.RECIPROCAL:
            total = inverse.operand(int(is_quotient)).unrounded_source(passed)
            if total.role is Role.REDUCE_SUM:
                return numerator, total
    return None


def require_neutral_start(node: Node) -> None:
    """A reduction in `linalg` goes on from its `outs`, so these must not change its result."""
    if node.start is None:
        return
    number = node.start.number
    if node.role is not Role.REDUCE_MAX and number != 0:
        raise Obstacle(node.op, "adds to something other than zeros")
    lowest = -FORMATS[node.dtype].largest if node.dtype in FORMATS else 0
    if node.role is Role.REDUCE_MAX and (number is None or number > lowest):
        raise Obstacle(node.op, "starts its max from something other than the lowest number")


@dataclass
class Softmax:
    """A match in progress. Each method returns the logits, or None for what is no softmax."""

    keys: Axis  # the loop over the keys, as one axis
    nodes: list[Node] = field(default_factory=list)  # those matched so far
    row_max: Tensor | None = None
    row_sum: Tensor | None = None
    in_base_2: bool = False
    is_shifted: bool = False  # whether the max was subtracted once more, before the softmax
    subtracts_lse: bool = False
    rounds_lse: bool = False  # whether it forms max + log(sum), and does not subtract them in turn

    def of_probs(self, probs: Tensor) -> Tensor | None:
        """Match a softmax op, `exp(s - lse)`, or weights divided by their sum."""
        self.nodes.append(probs.node)
        if guard := guards.replacement(probs, self.nodes):
            return self._checked(guard, probs, self.of_probs(guard.kept))
        if probs.role is Role.SOFTMAX:
            op = probs.node.op
            operand_axes = OPS[op.name].operand_axes
            assert operand_axes, "the record of a softmax says which axis it runs along"
            summed_axis = operand_axes(op)[0].index(-1)  # see `Axes`
            if probs.layout[summed_axis] != self.keys:
                raise Obstacle(op, "does not run over the keys")
            return probs.operand(0)
        if probs.role is Role.EXP:
            return self._of_log_probs(self._source(probs, 0))
        found = division(probs, self.nodes)
        return found and self.of_weights(*found)

    def of_weights(self, weights: Tensor, total: Tensor) -> Tensor | None:
        """Match `weights = exp(s - max(s))` with `total = sum(weights)`."""
        if weights.role not in _EXPONENTIALS:
            return None
        self.nodes.append(weights.node)
        terms = self._reduced(total)
        guard = guards.replacement(terms, self.nodes)
        if (guard.kept if guard else terms) != weights:
            raise Obstacle(total.node.op, "does not give each row the sum of its own weights")
        shifted = self._source(weights, 0)
        if shifted.role is not Role.SUBTRACT:
            raise Obstacle(weights.node.op, "is not applied to the scores less their row's max")
        subtracted = self._source(shifted, 1)
        row_max = guards.without_finite_check(subtracted, self.nodes)
        if row_max.role is not Role.REDUCE_MAX:
            raise Obstacle(shifted.node.op, "does not subtract the row's max")
        if not guards.same_numbers(self._reduced(row_max), self._source(shifted, 0), self.nodes):
            raise Obstacle(row_max.node.op, "does not give each row the max of its own scores")
        self.row_max, self.row_sum, self.in_base_2 = subtracted, total, weights.role is Role.EXP2
        return self._checked(guard, terms, shifted.operand(0)) if guard else shifted.operand(0)

    def _checked(
        self, guard: guards.Replacement, select: Tensor, logits: Tensor | None
    ) -> Tensor | None:
        """`logits`, if a guard around their softmax is one that kernels have too."""
        if logits and not guards.changes_no_weight(guard, logits, self.keys, self.nodes):
            raise Obstacle(select.node.op, "stands between the softmax and the product with V")
        return logits

    def unshifted(self, logits: Tensor, passed: list[Node]) -> Tensor:
        """`s` for `s - max(s)`, which has the same softmax. Some models take it for safety."""
        on_the_way: list[Node] = []
        shifted = logits.unrounded_source(on_the_way)
        # Its own max and sum would not be the kernel's, so only a softmax op is seen through.
        if shifted.role is not Role.SUBTRACT or self.row_max is not None:
            return logits
        scores, row_max = (shifted.operand(side).unrounded_source(on_the_way) for side in (0, 1))
        if row_max.role is not Role.REDUCE_MAX or self._reduced(row_max) != scores:
            return logits
        passed += on_the_way
        self.is_shifted = True
        return shifted.operand(0)

    def _of_log_probs(self, difference: Tensor) -> Tensor | None:
        """Match `s - (max + log(sum))`, or `(s - max) - log(sum)`."""
        if difference.role is not Role.SUBTRACT:
            return None
        left, right = self._source(difference, 0), self._source(difference, 1)
        row_max, total = log_sum(right, self.nodes)
        if total is None or (weights := self._reduced(total)).role is not Role.EXP:
            return None
        logits = self.of_weights(weights, total)
        assert logits is not None  # `weights` is an exp
        wanted = (logits if row_max else weights.operand(0)).unrounded_source()
        if left != wanted or row_max not in (None, self.row_max):
            raise Obstacle(difference.node.op, "does not take from each row its own log-sum-exp")
        self.subtracts_lse, self.rounds_lse = True, row_max is not None
        return logits

    def _source(self, tensor: Tensor, operand: int) -> Tensor:
        return tensor.operand(operand).unrounded_source(self.nodes)

    def _reduced(self, reduction: Tensor) -> Tensor:
        """The operand of a max or a sum, which must run over every key once."""
        keys = layouts.regrouped(self.keys, reduction.node.reduced)
        if keys is not None and not any(key.loop in reduction.loops for key in self.keys):
            require_neutral_start(reduction.node)
            operand = reduction.operand(0, keys).unrounded_source(self.nodes)
            if all(key.loop in operand.loops for key in self.keys):
                return operand
        raise Obstacle(reduction.node.op, "does not run over the keys")


def log_sum(tensor: Tensor, passed: list[Node]) -> tuple[Tensor | None, Tensor | None]:
    """Match `addend + log(sum)` or `log(sum)`. Returns the addend and the sum, None if absent."""
    parts: list[Tensor | None] = [None, tensor]
    if tensor.role is Role.ADD:
        parts = [tensor.operand(index).unrounded_source(passed) for index in (0, 1)]
    for addend, log in parts, parts[::-1]:
        if log and log.role is Role.LOG:
            total = log.operand(0).unrounded_source(passed)
            if total.role is Role.ABS:  # JAX's logsumexp allows for negative weights
                total = total.operand(0).unrounded_source(passed)
            if total.role is Role.REDUCE_SUM:
                return addend, total
    return None, None


# Sinks, which models spell as one more column of scores. It takes its share of each row's weight,
# and has no row of V:    softmax(concatenate([scores, sink], axis=-1))[..., :-1] @ V


def before_slice(probs: Tensor, keys: Axis) -> tuple[Tensor, Axis, int] | None:
    """Match a slice that drops the first or the last key, and nothing else.

    Returns the whole tensor, the loop over its keys, and the position of the first key that stays.
    """
    op = probs.node.op
    if op.name != slices.EXTRACT or len(keys) != 1 or keys not in probs.layout:
        return None
    whole, axis = probs.node.operands[0], probs.layout.index(keys)
    offsets, _, strides = (op.integers(name) for name in slices.LISTS)
    longer = keys[0].size and keys[0].size + 1
    shape = (*probs.node.shape[:axis], longer, *probs.node.shape[axis + 1 :])
    if whole.shape != shape or set(strides) != {1} or DYNAMIC in offsets:
        return None
    if offsets[axis] > 1 or sum(offsets) != offsets[axis]:
        return None
    all_keys = (Factor(keys[0].loop, longer),)
    layout = tuple(all_keys if each == keys else each for each in probs.layout)
    return Tensor(whole, layout), all_keys, offsets[axis]


def scores_and_sink(
    logits: Tensor, all_keys: Axis, keys: Axis, first_key: int, passed: list[Node]
) -> tuple[Tensor, Tensor]:
    """The two parts of a concatenation along `all_keys`. The scores run over `keys`."""
    joined = logits.unrounded_source(passed)
    op, parts = joined.node.op, joined.node.operands
    is_pair = op.name == "tensor.concat" and len(parts) == 2
    if not is_pair or joined.layout[axis := op.integer("dim")] != all_keys:
        raise Obstacle(op, "does not add a sink as the column that is dropped after the softmax")

    def part(index: int, along: Axis) -> Tensor:
        return Tensor(parts[index], (*joined.layout[:axis], along, *joined.layout[axis + 1 :]))

    scores, sink = part(first_key, keys), part(1 - first_key, ())
    if sink.node.shape[axis] != 1 or any(loop[0] != BATCH for loop in sink.source().loops):
        raise Obstacle(op, "adds a column that is not one sink for each head")
    return scores, sink
