"""Attributes that Python has no type for. The others are bool, int, float, str, list and dict."""

from dataclasses import dataclass

from attnladder.reference.formats import Array
from attnladder.reference.ir.types import Type


@dataclass(frozen=True, eq=False)
class Constant:
    """`dense<...> : tensor<...>`, or a typed number such as `1.0 : f16`. `data` is read-only."""

    data: Array
    type: Type


@dataclass(frozen=True)
class AffineMap:
    """For each axis of an operand, the loop that indexes it: `(d0, d1) -> (d1, d0)` is (1, 0).

    None is the constant index 0.
    """

    loops: int
    results: tuple[int | None, ...]


@dataclass(frozen=True)
class Opaque:
    """An attribute that we carry along without understanding it."""

    text: str
