"""Sizes, offsets and indices, which MLIR splits between attributes and operands.

`[%n, 4]` is stored as the attribute `[DYNAMIC, 4]` and the operand `%n`. A type's `?` works alike.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import DYNAMIC
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.full_interpreter import Interpreter

INDEX = Type("index")

T = TypeVar("T")


def require_indices(*values: Value) -> None:
    for value in values:
        if value.type != INDEX:
            raise Invalid(f"it needs an index where it has {value.type}")


def require_tensors(*values: Value) -> None:
    for value in values:
        if not (value.type.is_tensor and value.type.ranked):
            raise Invalid(f"it needs a tensor of known rank where it has {value.type}")


def require_sizes(type: Type, sizes: Sequence[Value]) -> None:
    require_indices(*sizes)
    if len(sizes) != type.shape.count(None):
        raise Invalid(f"it needs one size for each ? in {type}")


def number(array: Array | int) -> int:
    if np.size(array) != 1:
        raise Invalid("a size, an offset or an axis must be one number")
    return int(np.asarray(array).item())


def sized(type: Type, sizes: Sequence[T]) -> list[int | T]:
    """The shape of `type`, with `sizes` for its `?`."""
    dynamic = iter(sizes)
    return [next(dynamic) if size is None else size for size in type.shape]


def shape_of(sizes: Sequence[Array | int]) -> list[int]:
    shape = list(map(number, sizes))
    if min(shape, default=0) < 0:
        raise Invalid(f"a size cannot be {min(shape)}")
    return shape


def dynamic_count(op: Op, *names: str) -> int:
    return sum(op.integers(name).count(DYNAMIC) for name in names)


def mixed_lists(op: Op, names: Sequence[str], operands: Sequence[T]) -> list[list[int | T]]:
    """The lists in the attributes `names`, with `operands` in their dynamic places."""
    if len(operands) != (needed := dynamic_count(op, *names)):
        raise Invalid(f"its lists need {needed} index operands, but it has {len(operands)}")
    dynamic = iter(operands)
    return [[next(dynamic) if n == DYNAMIC else n for n in op.integers(name)] for name in names]


def take(interpreter: Interpreter, tensor: Array, indices: Sequence[Array]) -> Array:
    """`tensor[indices]`, for its leading axes. NumPy would read a negative index from the end."""
    safe: list[Any] = []
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    for axis, (index, size) in enumerate(zip(map(numerics.stored, indices), tensor.shape)):  # noqa: B905
        outside = (index < 0) | (index >= size)
        if (found := interpreter.first_fault(outside, index)) is not None:
            raise Invalid(f"index {found} is outside axis {axis}, of size {size}")
        safe.append(np.where(outside, 0, index))
    rest = tensor.shape[len(indices) :]
    if not tensor.size:
        return np.broadcast_to(np.zeros((), tensor.dtype), shape + rest)
    numerics.make_room(np.broadcast_shapes(*(index.shape for index in safe)) + rest, tensor.dtype)
    return np.broadcast_to(tensor[(*safe, ...)], shape + rest)
