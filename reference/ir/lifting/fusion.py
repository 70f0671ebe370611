"""`Fusion` collects the inputs of one fused op, in the order in which they apply:

    %out = attnladder.attention "b=8 m=4 n=16 d=64 e=64"
        query %q "b m d"  key %k "b/4 n d"  value %v "b/4 n e"     from `add`
        multiply %scale  causal 0 plus %past                       from `add_steps`
        -> out "b m e"

`dialects/fused/fused_spec.py` says what each word means.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnladder.reference.core.precision import Precision
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.fused import fused_spec, layouts
from attnladder.reference.ir.dialects.fused.fused_spec import MATRICES, Clause, Kind
from attnladder.reference.ir.dialects.fused.layouts import Loops
from attnladder.reference.ir.lifting import masks, regions, sums
from attnladder.reference.ir.lifting.masks import Mask
from attnladder.reference.ir.lifting.score_steps import Step, require_foldable
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.rewriting.builder import Builder

PENALTY_CEILING = -1000.0  # a bias above this is never negligible, so it is no mask


def loop_names(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{index}" for index in range(count)]


@dataclass
class Fusion:
    last: Op  # the fused op takes its place
    loops: Loops
    precision: Precision = field(default_factory=Precision)  # where the module's own ops round
    log_base_factor: float = 1.0  # they multiply each logit by this: log2(e) in IREE's ops
    rounds_lse: bool = False  # whether they compute the probabilities as exp(logits - lse)
    inputs: list[Clause] = field(default_factory=list)
    results: list[Clause] = field(default_factory=list)
    statistics: list[Clause] = field(default_factory=list)  # results that it may also take over
    attributes: dict[str, Any] = field(default_factory=dict)
    ops: set[Op] = field(default_factory=set)  # the ops that the fused op stands for
    feeding: set[Op] = field(default_factory=set)  # ops in their regions that only compute inputs

    def __post_init__(self) -> None:
        self.constants: dict[Any, Op] = {}
        self.builder = Builder(self.last.location, self.constants)

    @property
    def new_ops(self) -> list[Op]:
        return [*self.constants.values(), *self.builder.ops]

    def add(self, kind: Kind, tensor: Tensor) -> None:
        """Add an input as it is stored: before it is widened, repeated, transposed or reshaped."""
        self._note_feeding(tensor)
        origins = list(tensor.origins())
        if kind in MATRICES:  # the fused op reads the lengths of dynamic loops from their shapes
            needed = layouts.measurable_loops([tensor.layout])
            origins = [x for x in origins if layouts.measurable_loops([x.layout]) >= needed]
        # A node inside a region is no tensor yet, so one outside is better, if there is one.
        stored = [each for each in origins if each.node.value] or origins
        node, layout = stored[-1]
        if kind in (*fused_spec.SCALINGS, Kind.FILL) and (number := node.number) is not None:
            node, layout = sums.literal(np.asarray(number, node.dtype), node.type.element, node.op)
        if node.role is Role.CONSTANT and node.owner is None and node.op not in self.builder.ops:
            # This is a constant of our own making, which still needs a name and a place.
            if kind in fused_spec.SCALINGS:
                node.op.result.name = "%scale"
            else:
                node.op.result.name = "%offsets" if layout else f"%{kind}"
            self.builder.ops.append(node.op)
        self.inputs.append(Clause(kind, node.value or regions.outlined(node, self.builder), layout))

    def _note_feeding(self, tensor: Tensor) -> None:
        """Remember the ops in a region that compute this input. They are no part of attention."""
        self.feeding.update(
            node.op for node in regions.inner_nodes(tensor.node) if node.op is not node.owner
        )

    def add_steps(self, steps: list[Step]) -> None:
        require_foldable(steps)
        for index, (kind, _, operand, fill) in enumerate(steps):
            if operand is None:
                self.inputs.append(Clause(kind))
                continue
            self._note_feeding(operand)
            if kind in (Kind.KEEP, Kind.HIDE):
                is_finite = fill is not None and fill.node.number != -math.inf
                found = masks.explained(operand, kind is Kind.KEEP, self.loops)
                self._add_masks(found, Kind.FILL, fill if is_finite else None)
                continue
            # A bias of -inf is a mask, unless a later scaling may turn it into +inf.
            may_be_a_mask = kind is Kind.ADD and not any(x.may_flip_sign for x in steps[index:])
            if not (may_be_a_mask and self._add_as_mask(operand)):
                self.add(kind, operand)

    def _add_as_mask(self, bias: Tensor) -> bool:
        """Add a bias that holds only 0 and one very low number as masks. Says whether it could."""
        found, low = masks.additive(bias, self.loops, PENALTY_CEILING) or ([], 0.0)
        if low == -math.inf:
            self._add_masks(found, Kind.PENALTY, None)
            return True
        # A penalty is added once for each mask, so no key may be hidden by two.
        kinds = [mask.kind for mask in found if mask.offset]
        is_literal_window = (
            kinds == [Kind.WINDOW, Kind.CAUSAL] and bias.source().role is not Role.SELECT
        )
        if not (is_literal_window or len(kinds) == len(found) == 1):
            return False
        self._add_masks(found, Kind.PENALTY, sums.literal(np.asarray(low), "f64", self.last))
        return True

    def _add_masks(self, found: list[Mask], kind: Kind, finite: Tensor | None) -> None:
        """`finite` is what hidden keys get in place of -inf, and `kind` says how they get it."""
        for mask in found:
            if mask.offset:
                self.inputs.append(Clause(mask.kind, offset=mask.offset.constant))
                for sign, term in mask.offset.terms:
                    self.add(Kind.PLUS if sign > 0 else Kind.MINUS, term)
            elif mask.condition:
                self.add(mask.kind, mask.condition)
            if finite:
                self.add(kind, finite)

    def op(self) -> Op:
        """The fused op. It takes over the values of its results."""
        spec = fused_spec.Spec(self.loops, self.inputs, self.results)
        operands, results = (
            [c.value for c in part if c.value] for part in (self.inputs, self.results)
        )
        attributes = fused_spec.attributes(spec) | self.attributes
        return Op(fused_spec.ATTENTION, self.last.location, operands, attributes, results=results)
