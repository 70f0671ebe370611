"""`Node`: one step of a computation on whole tensors, whichever dialect or region spelled it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from attnladder.reference.core.formats import FORMATS, Array, DType
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Shape, Type
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.ops.definition import Axes, Role
from attnladder.reference.ir.ops.full_interpreter import Interpreter

# Three kinds of node only move elements. A MOVE transposes or repeats them, as its `maps` say. A
# RESHAPE regroups the axes. A VIEW is any other, such as a slice, and has to be tried to be known.
MOVE = Role.TRANSPOSE
VIEWS = (MOVE, Role.RESHAPE, Role.VIEW)
_UNKNOWN = (Role.OTHER, Role.EQUAL, Role.NOT_EQUAL, Role.IS_NAN, Role.IS_FINITE, Role.ABS)
MAX_FOLDED = 1 << 24  # elements of a constant that is computed while lifting


@dataclass(eq=False)
class Node:
    """What one value is, in words that no dialect owns, such as "the sum of these two nodes"."""

    role: Role
    op: Op  # the op that a message names
    type: Type  # in a region: one axis for each loop, of length 1 if the node does not vary there
    operands: list[Node] = field(default_factory=list)
    maps: list[Axes] | None = None  # None: the operands broadcast as in NumPy
    reduced: Shape = ()  # the lengths of the axes that a product or a reduction runs along
    start: Node | None = None  # the first value of a reduction's total, as in linalg's `outs`
    value: Value | None = None  # a node inside a region has none
    owner: Op | None = None  # the op on tensors that it is, or in whose region it lies
    space: list[tuple[Value, int]] = field(default_factory=list)  # a tensor's axis for each loop
    foldable: bool = False  # whether it can be computed from `operands` alone

    def __post_init__(self) -> None:
        self.is_constant: bool = self.foldable and all(
            each.is_constant and None not in each.shape for each in self.operands
        )
        # These are cached, so that the search need not walk the graph again for each candidate.
        self.lead: Node | None = None  # the operand that depends on a product of matrices
        self.product: Node | None = None  # the nearest such product, from lead to lead
        self.since_product: set[Role] = {self.role}  # the roles of all nodes after any product
        self.is_indirect: bool = False  # whether an op of unknown role lies between the two
        if self.role is Role.MATMUL:
            self.product = self
            return
        self.since_product.update(*(each.since_product for each in self.operands))
        if candidates := [each for each in self.operands if each.product]:
            self.lead = min(candidates, key=lambda each: each.is_indirect)
            self.product = self.lead.product
            self.is_indirect = self.lead.is_indirect or self.role in _UNKNOWN

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def axes(self, index: int) -> Axes:
        """For each axis of an operand, the axis of this node that it follows.

        A negative one is not counted from the end: -1 is the first summed axis, -2 the next.
        """
        if self.maps is not None:
            return self.maps[index]
        rank = len(self.shape)
        return tuple(range(rank - len(self.operands[index].shape), rank))

    @property
    def is_float_cast(self) -> bool:
        return self.role is Role.CAST and {self.dtype, self.operands[0].dtype} <= FORMATS.keys()

    @property
    def is_integer_cast(self) -> bool:
        """Whether it converts an integer, and reads it as its type says."""
        if self.role is not Role.CAST or OPS[self.op.name].reads_unsigned:
            return False
        return self.operands[0].dtype.kind in "iu"

    @property
    def is_exact_cast(self) -> bool:
        """Whether it converts to a type that holds every value of the old one."""
        if self.role is not Role.CAST:
            return False
        before, after = self.operands[0].dtype, self.dtype
        if self.is_float_cast:
            return before == after or before.itemsize < after.itemsize
        is_small = after.kind in "iu" or before.itemsize == 1  # kernels read bytes as f16
        return self.is_integer_cast and is_small and np.can_cast(before, after)

    @cached_property
    def array(self) -> Array | None:
        """Its elements, if they are known before the function runs."""
        if not self.is_constant or None in self.shape:
            return None
        arrays = [each.array for each in self.operands]
        known = [array for array in arrays if array is not None]
        shape = [size or 0 for size in self.shape]
        keeps_shape = self.role in VIEWS or any(x.shape == tuple(shape) for x in known)
        is_cheap = not known or (keeps_shape and all(numerics.stored(x).size == 1 for x in known))
        if len(known) < len(arrays) or (math.prod(shape) > MAX_FOLDED and not is_cheap):
            return None
        if self.role is Role.INDEX:
            numerics.make_room(shape, self.dtype)
            return np.arange(math.prod(shape)).reshape(shape)
        if self.role is MOVE:
            axes = list(zip(self.axes(0), known[0].strides, known[0].shape, strict=True))
            strides = {axis: stride for axis, stride, size in axes if size != 1}
            return numerics.strided(known[0], shape, [strides.get(a, 0) for a in range(len(shape))])
        return np.broadcast_to(Interpreter(OPS).run_op(self.op, known)[0], shape)

    @cached_property
    def number(self) -> float | None:
        """The number in every element, if that is known before the function runs."""
        if self.role in VIEWS:
            return self.operands[0].number
        if self.array is None or not self.array.size:
            return None
        stored = numerics.stored(self.array)
        return float(stored.flat[0]) if (stored == stored.flat[0]).all() else None

    @cached_property
    def view_axes(self) -> Axes | None:
        """The `Axes` of a view that only transposes and repeats, or None for any other view.

        Rather than know each dialect's views, we apply the op to a blank array and read the answer
        from the strides: an axis that has kept its length and its stride is the same axis.
        """
        source = self.operands[0].shape
        if set(source) <= {1}:
            return (None,) * len(source)
        if None in source + self.shape or any(x.array is None for x in self.operands[1:]):
            return None
        numerics.make_room(self.operands[0].type.static_shape, np.dtype(bool))
        blank = np.empty(self.operands[0].type.static_shape, bool)  # its memory is never touched
        others = (each.array for each in self.operands[1:])
        view = OPS[self.op.name].evaluate(Interpreter(OPS), self.op, blank, *others)
        before, after = _walked_axes(blank), _walked_axes(view)
        if view.ctypes.data != blank.ctypes.data or before.keys() != after.keys():
            return None  # it skips some elements, as a slice does
        new_axis = {axis: after[length_and_stride] for length_and_stride, axis in before.items()}
        return tuple(new_axis.get(axis) for axis in range(blank.ndim))


def _walked_axes(array: Array) -> dict[tuple[int, int], int]:
    """Each axis that moves through memory, by its length and its stride."""
    pairs = enumerate(zip(array.shape, array.strides, strict=True))
    return {(length, stride): axis for axis, (length, stride) in pairs if length != 1 and stride}
