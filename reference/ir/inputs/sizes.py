"""What a function's ops require of its dynamic sizes, so that random arguments fit together.

An unknown is an axis of a tensor, or an integer scalar.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.loops import plain_loops
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.iree import flow, iree_gather, iree_spec, util
from attnladder.reference.ir.dialects.upstream import linalg, reshapes, scf, slices
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.definition import Role
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.ops.size_solver import Rule, Solver, Term


def shape(value: Value) -> list[Term]:
    return [(value, axis) if size is None else size for axis, size in enumerate(value.type.shape)]


def constant_integer(value: Value) -> int | None:
    """The number in every element of an integer constant."""
    op = value.producer
    if op is None or OPS[op.name].role is not Role.CONSTANT or value.type.is_float:
        return None
    data = numerics.stored(OPS[op.name].evaluate(Interpreter(OPS), op))
    return int(data.item()) if data.size == 1 else None


class Sizes(Solver):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._seen = {function}
        self._ends: dict[Term, Value] = {}  # where each `scf.for`'s index stops
        self._block(function.body, [])

    def _block(self, block: Block, loops: Sequence[Term]) -> None:
        for op in block.ops:
            inner = self._op(op, loops) or loops
            for region in op.regions:
                self._block(region, inner)

    def _op(self, op: Op, loops: Sequence[Term]) -> Sequence[Term] | None:
        """Add the op's constraints. If it runs its region in loops, give their lengths."""
        values = [*op.operands, *op.results]
        if linalg.is_structured(op) or op.name in (iree_spec.ATTENTION, iree_spec.ONLINE_ATTENTION):
            return self._structured(op)
        if op.name in _RULES:
            _RULES[op.name](self, op)
        elif op.name == "tensor.extract":
            self._extract(op, loops)
        elif op.name == flow.DYNAMIC_CONSTANT:
            self._alike(op.result, Value(op.attributes["value"].type))
        elif isinstance(op.symbol, Function):
            self._call(op, op.symbol)
        elif op.name.startswith(("arith.", "affine.", "math.", "linalg.softmax", "tensor.cast")):
            if any(value.type.is_tensor for value in values):
                self._alike(*(value for value in values if value.type.shape))
            elif not any(value.type.is_float for value in values):
                self.add(Rule(op.operands, op.results, partial(_compute, op)))
        return None

    def _alike(self, *values: Value) -> None:
        """These have one shape."""
        for axis in zip(*map(shape, values), strict=False):  # an unranked tensor has none
            self.equate(*axis)

    def _passed(self, *lists: Sequence[Value]) -> None:
        """Each list holds the same values as the others."""
        for values in zip(*lists, strict=False):
            self._alike(*values)
            self.equate(*values)

    def _call(self, op: Op, callee: Function) -> None:
        if callee.body.ops and callee not in self._seen:  # a second call may have other sizes
            self._seen.add(callee)
            self._passed(op.operands, callee.body.arguments)
            self._block(callee.body, [])
            self._passed(op.results, callee.body.yielded)

    def _structured(self, op: Op) -> list[Term]:
        maps = linalg.maps_of(op)
        for map, operand in zip(maps, op.operands, strict=True):
            for loop, size in zip(plain_loops(map), shape(operand), strict=True):
                if loop is not None:
                    self.equate((op, loop), size)
        self._passed(op.results[::-1], op.operands[::-1])
        return [(op, loop) for loop in range(maps[0].loops)]

    def _extract(self, op: Op, loops: Sequence[Term]) -> None:
        """An axis that a loop's index reads is at least as long as the loop."""
        for size, index in zip(shape(op.operands[0]), op.operands[1:], strict=True):
            source = index.producer
            if source and source.name == "linalg.index" and source.integer("dim") < len(loops):
                self._require(operator.le, loops[source.integer("dim")], size)
            else:
                self._require(operator.lt, index, size)

    def _require(self, holds: Callable[..., object], *terms: Term) -> None:
        def check(*numbers: int) -> list[int]:
            if not holds(*numbers):
                raise ValueError
            return []

        self.add(Rule(terms, [], check))

    def _total(self, function: Callable[..., int], total: Term, parts: Sequence[Term]) -> None:
        if len(parts) == 1:
            self.equate(total, *parts)
        else:
            self.add(Rule(parts, [total], lambda *numbers: [function(numbers)]))

    def _dim(self, op: Op) -> None:
        sizes, axis = shape(op.operands[0]), constant_integer(op.operands[1])
        if axis is not None and axis in range(len(sizes)):
            self.equate(op.result, sizes[axis])

    def _sized(self, op: Op) -> None:
        """Its last operands are the dynamic sizes of its result."""
        dynamic = [size for size in shape(op.result) if not isinstance(size, int)]
        for size, operand in zip(dynamic[::-1], op.operands[::-1], strict=False):
            self.equate(size, operand)

    def _tie_shape(self, op: Op) -> None:
        self._alike(op.result, op.operands[0])
        self._sized(op)

    def _reshape(self, op: Op) -> None:
        merged, split = (op.result, op.operands[0])[:: 1 if op.name == reshapes.COLLAPSE else -1]
        for size, group in zip(shape(merged), reshapes.reassociation(op), strict=True):
            parts = [shape(split)[axis] for axis in group]
            self._total(math.prod, size, parts)
            unknown = [part for part in parts if not isinstance(part, int)]
            known = math.prod(part for part in parts if isinstance(part, int))
            if len(unknown) == 1 and known:  # the rule above refuses a remainder
                self.add(Rule([size], unknown, partial(_quotient, known)), computes=False)
        if reshapes.OUTPUT_SHAPE in op.attributes:
            (sizes,) = indices.mixed_lists(op, [reshapes.OUTPUT_SHAPE], op.operands[1:])
            for pair in zip(shape(split), sizes, strict=True):
                self.equate(*pair)

    def _concat(self, op: Op) -> None:
        axes = zip(*map(shape, op.results + op.operands), strict=True)
        for axis, (size, *parts) in enumerate(axes):
            if axis == op.integer("dim"):
                self._total(sum, size, parts)
            else:
                self.equate(size, *parts)

    def _pad(self, op: Op) -> None:
        amounts = indices.mixed_lists(op, slices.PADDING, op.operands[1:])
        for size, *parts in zip(shape(op.result), shape(op.operands[0]), *amounts, strict=True):
            self._total(sum, size, [part for part in parts if part != 0])

    def _slice(self, op: Op) -> None:
        part, whole, *dynamic = op.results * (op.name == slices.EXTRACT) + op.operands
        lists = indices.mixed_lists(op, slices.LISTS, dynamic)
        for size, axis in zip(shape(part), slices.kept_axes(op), strict=True):
            self.equate(size, lists[1][axis])
        for terms in zip(shape(whole), *lists, strict=True):
            self._require(partial(slices.checked_slice, 0), *terms)
            if (offset := terms[1]) in self._ends:  # a tile of a loop over this axis
                self._require(operator.le, self._ends[offset], terms[0])
        if op.name == slices.INSERT:
            self._alike(op.result, whole)

    def _gather(self, op: Op) -> None:
        source, *batched, out = map(shape, op.operands)
        batch = iree_gather.batch_rank(op)
        self._alike(op.result, op.operands[-1])
        for sizes in zip(out[:batch], *batched, strict=False):
            self.equate(*sizes)
        for sizes in zip(out[batch:][::-1], source[::-1], strict=False):
            self.equate(*sizes)
        if len(batched[0]) > batch:
            self.equate(batched[0][-1], len(op.integers(iree_gather.AXES)))

    def _barrier(self, op: Op) -> None:
        self._passed(op.results, op.operands)

    def _assume(self, op: Op) -> None:
        self._barrier(op)
        for position, operand in enumerate(op.operands):
            self._require(partial(util.assumed, op, position), operand)

    def _loop(self, op: Op) -> None:
        """The tensors that it carries are taken to keep their shapes."""
        if op.name == scf.FOR:
            self._ends[op.regions[0].arguments[0]] = op.operands[1]
        carried = (op.results[::-1], op.operands[::-1], op.regions[0].arguments[::-1])
        for values in zip(*carried, strict=False):
            self._alike(*values)

    def _branches(self, op: Op) -> None:
        yielded = (region.yielded for region in op.regions if region.ops)
        for values in zip(op.results, *yielded, strict=True):
            self._alike(*values)


def _quotient(divisor: int, number: int) -> list[int]:
    return [number // divisor]


def _compute(op: Op, *numbers: int) -> list[int]:
    pairs = zip(numbers, op.operands, strict=True)
    operands = {value: np.asarray(number).astype(value.type.dtype) for number, value in pairs}
    block = Block(list(operands), [op, Op(scf.YIELD, op.location, op.results)])
    with np.errstate(all="ignore"):
        return list(map(int, Interpreter(OPS).run_block(block, list(operands.values()))))


_RULES: dict[str, Callable[[Sizes, Op], None]] = {
    "tensor.dim": Sizes._dim,
    "tensor.concat": Sizes._concat,
    "tensor.pad": Sizes._pad,
    **dict.fromkeys(
        ["tensor.empty", "tensor.splat", "tensor.generate", flow.RESHAPE], Sizes._sized
    ),
    **dict.fromkeys([reshapes.COLLAPSE, reshapes.EXPAND], Sizes._reshape),
    **dict.fromkeys([slices.EXTRACT, slices.INSERT, slices.PARALLEL_INSERT], Sizes._slice),
    **dict.fromkeys([scf.FOR, "scf.forall"], Sizes._loop),
    **dict.fromkeys(["scf.if", "flow.dispatch.region"], Sizes._branches),
    **dict.fromkeys([flow.TIE_SHAPE, "flow.tensor.clone"], Sizes._tie_shape),
    **dict.fromkeys(
        ["util.optimization_barrier", "arith.index_cast", "arith.index_castui"], Sizes._barrier
    ),
    iree_gather.GATHER: Sizes._gather,
    util.ASSUME: Sizes._assume,
}
