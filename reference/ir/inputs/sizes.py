"""What a function's ops require of its dynamic sizes, so that random arguments fit together."""

from functools import partial

import numpy as np

from attnladder.reference.ir.core.ssa import Block, Function, Op
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.ops.constraints import Constraints
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.ops.size_solver import Rule


class Sizes(Constraints):
    """The constraints of every op in a function, gathered from the ops' own size rules."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self._seen = {function}
        self._add_block(function.body)

    def _add_block(self, block: Block) -> None:
        around = self.loops
        for op in block.ops:
            if isinstance(op.symbol, Function):
                self._add_call(op, op.symbol)
            elif rule := OPS[op.name].sizes:
                rule(self, op)  # which may set `loops` for the op's regions
            for region in op.regions:
                self._add_block(region)
            self.loops = around

    def _add_call(self, op: Op, callee: Function) -> None:
        if callee.body.ops and callee not in self._seen:  # a second call may have other sizes
            self._seen.add(callee)
            self.same_values(op.operands, callee.body.arguments)
            self.loops = ()
            self._add_block(callee.body)
            self.same_values(op.results, callee.body.yielded)

    def computed(self, op: Op) -> None:
        self.add(Rule(op.operands, op.results, partial(_compute, op)))


def _compute(op: Op, *numbers: int) -> list[int]:
    pairs = zip(numbers, op.operands, strict=True)
    operands = [np.asarray(number).astype(value.type.dtype) for number, value in pairs]
    with np.errstate(all="ignore"):
        return list(map(int, Interpreter(OPS).run_op(op, operands)))
