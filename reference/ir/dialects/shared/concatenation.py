"""Joining tensors along an axis. Dialects differ only in how they name the axis."""

from collections.abc import Callable, Sequence

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Shape, fits, shape_text
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import Constraints, axis_terms
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.ops.indices import require_tensors


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    if axis not in range(len(shapes[0])):
        raise Invalid(f"an operand has no axis {axis}")
    joined = [*shapes[0][:axis], None, *shapes[0][axis + 1 :]]
    for shape in shapes:
        if not fits(joined, shape):
            both = f"a {shape_text(shapes[0])} and a {shape_text(shape)}"
            raise Invalid(f"{both} cannot be joined along axis {axis}")
        joined = [own if size is None else size for size, own in zip(joined, shape, strict=True)]
        joined[axis] = None
    lengths = [shape[axis] for shape in shapes]
    joined[axis] = None if None in lengths else sum(length or 0 for length in lengths)
    return tuple(joined)


def concatenation(axis_of: Callable[[Op], int]) -> OpDefinition:
    def verify(op: Op) -> None:
        require_tensors(*op.operands)
        require_same_element(*op.operands, op.result)
        require_shape(op, _joined_shape([part.type.shape for part in op.operands], axis_of(op)))

    def evaluate(interpreter: Interpreter, op: Op, *parts: Array) -> Array:
        shape = _joined_shape([part.shape for part in parts], axis_of(op))  # now with every size
        rounded = [interpreter.rounded(part, op.result.type) for part in parts]
        numerics.make_room([size or 0 for size in shape], rounded[0].dtype)
        return np.concatenate(rounded, axis_of(op))

    def sizes(constraints: Constraints, op: Op) -> None:
        axes = zip(*map(axis_terms, op.results + op.operands), strict=False)
        for axis, (size, *parts) in enumerate(axes):
            if axis == axis_of(op):
                constraints.total(sum, size, parts)
            else:
                constraints.equate(size, *parts)

    return OpDefinition(evaluate, verify, ANY_NUMBER[1:], sizes=sizes)
