"""Affine maps: from the indices of a nest of loops to the indices of an operand."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attnladder.reference.ir.errors import Invalid


class Variable(NamedTuple):
    kind: str  # "d" for a loop, "s" for a symbol
    position: int


class Arithmetic(NamedTuple):
    operator: str  # a key of OPERATORS
    left: "Expression"
    right: "Expression"


Expression = int | Variable | Arithmetic

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "ceildiv": lambda a, b: -(-a // b),
    "mod": operator.mod,
}
SUMS, PRODUCTS = ("+", "-"), ("*", "floordiv", "ceildiv", "mod")


@dataclass(frozen=True)
class _Named:
    """What the author called the map and its loops. Only the printer cares."""

    alias: str = field(default="#map", compare=False, repr=False, kw_only=True)
    loop_names: tuple[str, ...] = field(default=(), compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class AffineMap(_Named):
    """For each axis of an operand, the loop that indexes it: `(d0, d1) -> (d1, d0)` is (1, 0).

    None is the constant index 0.
    """

    loops: int
    results: tuple[int | None, ...]
    symbols = 0

    def apply(self, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> list[Any]:
        return [0 if loop is None else dims[loop] for loop in self.results]


@dataclass(frozen=True)
class ComputedMap(_Named):
    """Any other map: one with arithmetic, constants or symbols."""

    loops: int
    symbols: int
    results: tuple[Expression, ...]

    def apply(self, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> list[Any]:
        """The results for these integers, or for these arrays of them."""

        def value(expression: Expression) -> Any:
            if isinstance(expression, Variable):
                return (dims if expression.kind == "d" else symbols)[expression.position]
            if isinstance(expression, Arithmetic):
                left, right = value(expression.left), value(expression.right)
                if expression.operator in PRODUCTS[1:] and right <= 0:
                    raise Invalid(f"its map takes `{expression.operator}` by {right}")
                return OPERATORS[expression.operator](left, right)
            return expression

        return [value(result) for result in self.results]
