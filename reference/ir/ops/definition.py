"""`OpDefinition`: all that is known about one op. A dialect is a table of these."""

from collections.abc import Callable, Container, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import shape_text
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.constraints import Constraints
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

ANY_NUMBER = range(1 << 16)

Axes = tuple[int | None, ...]
"""For each axis of an operand, the axis of the result that it follows.

An axis that the op sums over, or reduces otherwise, is -1, the next -2, and so on. None is an axis
of length 1 that follows nothing. A product of matrices has (0, -1) and (-1, 1).
"""


class Role(Enum):
    """What an op does, in words that no dialect owns. Passes match roles, not names."""

    OTHER = auto()
    TERMINATOR = auto()
    CONSTANT = auto()  # its attribute `value`, or `values`, is a Constant
    RESHAPE = auto()  # the same elements in the same row-major order
    TRANSPOSE = auto()  # its `operand_axes` say where each axis goes
    VIEW = auto()  # any other rearrangement of its first operand
    CAST = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    RECIPROCAL = auto()
    MAXIMUM = auto()
    DEQUANTIZE = auto()  # (x - zero point) * scale, of the operands x, scale and perhaps zero point
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    ABS = auto()
    TANH = auto()
    GREATER = auto()
    GREATER_OR_EQUAL = auto()
    LESS = auto()
    LESS_OR_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()  # which NaN is, even to itself
    IS_NAN = auto()  # any of its operands
    IS_FINITE = auto()
    NOT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    INDEX = auto()  # of the loop `dim` around it
    SELECT = auto()  # condition, value if non-zero, value if zero
    REDUCE_MAX = auto()  # the `operand_axes` of these four say which axes they run along
    REDUCE_SUM = auto()
    SOFTMAX = auto()
    MATMUL = auto()
    REDUCE_ANY = auto()  # these two are found only in regions
    REDUCE_ALL = auto()
    ATTENTION = auto()


MOVES_DATA = (Role.RESHAPE, Role.TRANSPOSE, Role.VIEW)


class Storage(Enum):
    """Where a compiler would keep an op's result."""

    NEW = auto()  # in a new tensor
    OUTS = auto()  # in a tensor shaped as its last operands, which it may overwrite
    OPERAND = auto()  # in all the memory of its first operand
    NONE = auto()  # nowhere new: it is a part of an operand, or has no contents
    REGIONS = auto()  # its regions work on tensors, as a function does, and their ops decide


@dataclass(frozen=True)
class OpDefinition:
    """Only the first three fields are required. `docs/ops.md` has a recipe for a new op."""

    evaluate: Callable[..., Any]
    """`(interpreter, op, *operand arrays)`. The interpreter rounds what it returns."""
    verify: Callable[[Op], None]
    """Raises `Invalid` if the types and attributes do not fit together."""
    operands: int | Container[int]
    """How many it may have. So too `results` and `regions`."""
    role: Role = Role.OTHER
    syntax: Callable[[Parser, Op], None] = forms.plain
    """Reads the custom form, from after the op's name."""
    results: int | Container[int] = 1
    regions: int | Container[int] = 0
    write: Callable[[Printer, Op], list[str]] | None = None
    """The pieces of the custom form after the op's name. Without it, we print the generic."""
    _: KW_ONLY
    any_type: bool = False
    """Whether it takes types that we cannot compute with."""
    terminated: bool = True
    """Whether its regions end in a terminator."""
    expand: Callable[[Op], list[Op]] | None = None
    """The simpler ops that replace it as it is read. They take over its results."""

    # For lifting.
    refined_role: Callable[[Op], Role] | None = None
    """Its role, where that depends on its attributes or operands, as a comparison's does."""
    operand_axes: Callable[[Op], list[Axes]] | None = None
    """For a product, a reduction, a softmax or a transpose: the `Axes` of each tensor it reads."""
    axis_groups: Callable[[Op], list[list[int]]] | None = None
    """For a reshape that says so: which axes of the longer shape make each of the shorter one."""
    reads_unsigned: bool = False
    """For a cast: whether it takes its operand for unsigned, whatever the type says."""

    # For random arguments.
    sizes: Callable[[Constraints, Op], None] | None = None
    """States how its dynamic sizes depend on each other, so that random ones can fit."""
    indexed_axes: Callable[[Op], list[tuple[Value, int]]] | None = None
    """Each operand that holds indices, and the axis of the first operand that it indexes."""

    # For `linalg`'s reductions, and for the count of bytes.
    combiner: np.ufunc | None = None
    """If it may combine many terms in any order, as a sum may: the function to reduce them with."""
    storage: Storage = Storage.NEW

    def role_of(self, op: Op) -> Role:
        return self.refined_role(op) if self.refined_role else self.role

    def check(self, op: Op) -> None:
        counts = (
            ("operands", self.operands, len(op.operands)),
            ("results", self.results, len(op.results)),
            ("regions", self.regions, len(op.regions)),
        )
        for what, allowed, found in counts:
            if found not in ((allowed,) if isinstance(allowed, int) else allowed):
                needed = f"; it takes {allowed}" if isinstance(allowed, int) else ""
                raise Invalid(f"it cannot have {found} {what}{needed}")
        for value in () if self.any_type else (*op.operands, *op.results):
            _ = value.type.dtype  # raises for a type that we cannot compute with
        self.verify(op)


def along(reduced: Sequence[int], rank: int) -> Axes:
    """The `Axes` of an operand that is reduced along some axes, and keeps the others in place."""
    return tuple(-1 - reduced.index(axis) if axis in reduced else axis for axis in range(rank))


def require_shape(op: Op, shape: Sequence[int | None]) -> None:
    declared = op.result.type.shape
    if not op.result.type.admits(shape):
        raise Invalid(
            f"the result has shape {shape_text(shape)}, but is declared {shape_text(declared)}"
        )


def require_same_element(*values: Value) -> None:
    first = values[0]
    for other in values[1:]:
        if other.type.dtype != first.type.dtype:
            raise Invalid(
                f"it mixes {first.type.element} and {other.type.element}; convert one of them"
            )


def require_float(*values: Value) -> None:
    for value in values:
        if not value.type.is_float:
            raise Invalid(f"it works on floats, not on {value.type.element}")


def require_integer(*values: Value) -> None:
    for value in values:
        if not value.type.is_integer:
            raise Invalid(f"it needs an integer where it has {value.type.element}")
