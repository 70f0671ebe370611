"""`Constraints`: the words in which an op's size rule says what it needs of dynamic sizes.

A rule is a function `(constraints, op)`. The one for a concatenation says that the result's length
is the `total` of the operands' along one axis, and that the other axes are equal. An unknown is an
axis of a tensor, written `(value, axis)`, or an integer scalar, written as its value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.size_solver import Rule, Solver, Term


def axis_terms(value: Value) -> list[Term]:
    """For each axis its size, or the unknown that stands for it."""
    return [(value, axis) if size is None else size for axis, size in enumerate(value.type.shape)]


class Constraints(Solver, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.loops: Sequence[Term] = ()  # the lengths of the loops around the op in hand
        self.loop_ends: dict[Term, Value] = {}  # where each `scf.for`'s index stops

    def same_shape(self, *values: Value) -> None:
        for axis in zip(*map(axis_terms, values), strict=False):  # an unranked tensor has none
            self.equate(*axis)

    def same_values(self, *lists: Sequence[Value]) -> None:
        """Each list holds the same values as the others, as far as the shortest reaches."""
        for values in zip(*lists, strict=False):
            self.same_shape(*values)
            self.equate(*values)

    def require(self, holds: Callable[..., object], *terms: Term) -> None:
        """`holds(*terms)` must be true."""

        def check(*numbers: int) -> list[int]:
            if not holds(*numbers):
                raise Invalid("these sizes do not fit")
            return []

        self.add(Rule(terms, [], check))

    def total(self, function: Callable[..., int], total: Term, parts: Sequence[Term]) -> None:
        """`total` is the sum or the product of `parts`, as `function` is `sum` or `math.prod`."""
        if len(parts) == 1:
            self.equate(total, *parts)
        else:
            self.add(Rule(parts, [total], lambda *numbers: [function(numbers)]))

    @abstractmethod
    def computed(self, op: Op) -> None:
        """The op's results are what it computes from its operands, all of them integer scalars."""


# The rules that many ops share.


def pointwise_sizes(constraints: Constraints, op: Op) -> None:
    """Its tensors have one shape. On integer scalars, it may be computing a size."""
    values = [*op.operands, *op.results]
    if any(value.type.is_tensor for value in values):
        constraints.same_shape(*(value for value in values if value.type.shape))
    elif not any(value.type.is_float for value in values):
        constraints.computed(op)


def passed_on_sizes(constraints: Constraints, op: Op) -> None:
    """Its results are its operands."""
    constraints.same_values(op.results, op.operands)


def sizes_from_operands(constraints: Constraints, op: Op) -> None:
    """Its last operands are the dynamic sizes of its result."""
    dynamic = [size for size in axis_terms(op.result) if not isinstance(size, int)]
    for size, operand in zip(reversed(dynamic), reversed(op.operands), strict=False):
        constraints.equate(size, operand)
