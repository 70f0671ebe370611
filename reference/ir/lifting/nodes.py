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

MOVE = Role.TRANSPOSE  # here also a broadcast: any view that `Axes` can describe
VIEWS = (MOVE, Role.RESHAPE, Role.VIEW)
MAX_FOLDED = 1 << 24  # elements of a constant that is computed while lifting


@dataclass(eq=False)
class Node:
    role: Role
    op: Op  # the op that a message names
    type: Type  # in a region: one axis for each loop, of length 1 if the node does not vary there
    operands: list[Node] = field(default_factory=list)
    maps: list[Axes] | None = None  # None: the operands broadcast as in NumPy
    reduced: Shape = ()
    start: Node | None = None  # what a reduction adds to, if it says
    value: Value | None = None  # a node inside a region has none
    owner: Op | None = None  # the op on tensors that it is, or in whose region it lies
    space: list[tuple[Value, int]] = field(default_factory=list)  # a tensor's axis for each loop
    foldable: bool = False  # whether it can be computed from `operands` alone

    def __post_init__(self) -> None:
        self.is_constant: bool = self.foldable and all(
            each.is_constant and None not in each.shape for each in self.operands
        )
        # The product that it is computed from. One that only ops with roles lead to comes first.
        behind = [each for each in self.operands if each.product]
        self.lead: Node | None = min(behind, key=lambda each: each.is_indirect, default=None)
        lead = None if self.role is Role.MATMUL else self.lead
        self.product: Node | None = self if self.role is Role.MATMUL else lead and lead.product
        self.is_indirect: bool = bool(lead and (lead.is_indirect or self.role is Role.OTHER))
        earlier = () if self.role is Role.MATMUL else self.operands
        self.since_product: set[Role] = {self.role}.union(*(x.since_product for x in earlier))

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def axes(self, index: int) -> Axes:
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
        """The axes of a view that only transposes and repeats, read from the strides it makes."""
        source = self.operands[0].shape
        if set(source) <= {1}:
            return (None,) * len(source)
        if None in source + self.shape or any(x.array is None for x in self.operands[1:]):
            return None
        numerics.make_room(self.operands[0].type.static_shape, np.dtype(bool))
        blank = np.empty(self.operands[0].type.static_shape, bool)  # its memory is never touched
        others = (each.array for each in self.operands[1:])
        moved = OPS[self.op.name].evaluate(Interpreter(OPS), self.op, blank, *others)
        steps = [
            step if step[0] != 1 else None for step in zip(moved.shape, moved.strides, strict=True)
        ]
        own = [
            step if step[0] != 1 else None for step in zip(blank.shape, blank.strides, strict=True)
        ]
        stepped = sorted(step for step in steps if step and step[1])
        if moved.ctypes.data != blank.ctypes.data or stepped != sorted(filter(None, own)):
            return None
        return tuple(step and steps.index(step) for step in own)
