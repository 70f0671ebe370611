"""`OpDefinition`: all that is known about one op. A dialect is a table of these."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import shape_text
from attnladder.reference.ir.text import forms

if TYPE_CHECKING:
    from attnladder.reference.ir.text.parser import Parser
    from attnladder.reference.ir.text.printer import Printer

ANY_NUMBER = range(1 << 16)


class Role(Enum):
    """What an op does, in words that no dialect owns. Passes match roles, not names."""

    OTHER = auto()
    TERMINATOR = auto()
    CONSTANT = auto()  # its attribute `value` is a Constant
    RESHAPE = auto()  # the same elements in the same row-major order
    TRANSPOSE = auto()  # its attribute `permutation` is NumPy's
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
    TANH = auto()
    GREATER = auto()
    GREATER_OR_EQUAL = auto()
    NOT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    INDEX = auto()  # of the loop `dim` around it
    SELECT = auto()  # condition, value if non-zero, value if zero
    REDUCE_MAX = auto()  # these three have the attribute `axes`, or `axis`
    REDUCE_SUM = auto()
    SOFTMAX = auto()
    MATMUL = auto()
    ATTENTION = auto()


@dataclass(frozen=True)
class OpDefinition:
    evaluate: Callable[..., Any]
    """`(interpreter, op, *operand arrays)`. The interpreter rounds what it returns."""
    verify: Callable[[Op], None]
    """Raises ValueError if the types and attributes do not fit together."""
    operands: int | Container[int]
    role: Role = Role.OTHER
    syntax: Callable[[Parser, Op], None] = forms.plain
    """Reads the custom form, from after the op's name."""
    results: int | Container[int] = 1
    regions: int | Container[int] = 0
    write: Callable[[Printer, Op], list[str]] | None = None
    """The pieces of the custom form after the op's name. Without it, we print the generic."""
    any_type: bool = False
    """Whether it takes types that we cannot compute with."""
    terminated: bool = True
    """Whether its regions end in a terminator."""
    expand: Callable[[Op], list[Op]] | None = None
    """The simpler ops that replace it as it is read. They take over its results."""

    def check(self, op: Op) -> None:
        counts = (
            ("operands", self.operands, len(op.operands)),
            ("results", self.results, len(op.results)),
            ("regions", self.regions, len(op.regions)),
        )
        for what, allowed, found in counts:
            if found not in ((allowed,) if isinstance(allowed, int) else allowed):
                needed = f"; it takes {allowed}" if isinstance(allowed, int) else ""
                raise ValueError(f"it cannot have {found} {what}{needed}")
        for value in () if self.any_type else (*op.operands, *op.results):
            _ = value.type.dtype  # raises for a type that we cannot compute with
        self.verify(op)


def require_shape(op: Op, shape: Sequence[int | None]) -> None:
    declared = op.result.type.shape
    if not op.result.type.admits(shape):
        raise ValueError(
            f"the result has shape {shape_text(shape)}, but is declared {shape_text(declared)}"
        )


def require_same_element(*values: Value) -> None:
    first = values[0]
    for other in values[1:]:
        if other.type.dtype != first.type.dtype:
            raise ValueError(
                f"it mixes {first.type.element} and {other.type.element}; convert one of them"
            )


def require_float(*values: Value) -> None:
    for value in values:
        if not value.type.is_float:
            raise ValueError(f"it works on floats, not on {value.type.element}")


def require_integer(*values: Value) -> None:
    for value in values:
        if value.type.is_float:
            raise ValueError(f"it needs an integer where it has {value.type.element}")
