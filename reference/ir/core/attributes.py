"""Attributes that Python has no type for. The others are bool, int, float, str, list and dict.

An op stores the attributes of its generic form, under MLIR's names, whichever way it was spelled.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.affine_maps import AffineMap as AffineMap
from attnladder.reference.ir.core.affine_maps import ComputedMap as ComputedMap
from attnladder.reference.ir.core.types import Type

DYNAMIC = -(2**63)  # in a list of sizes or offsets: this one is an operand
CALLEE, GLOBAL = "callee", "global"  # the symbols that `Op.symbol` is found by
SEGMENTS = "operandSegmentSizes"  # how many operands each of an op's lists has


@dataclass(frozen=True, eq=False)
class Constant:
    """`dense<...> : tensor<...>`, or a typed number such as `1.0 : f16`. `data` is read-only."""

    data: Array
    type: Type


class DenseArray(list[Any]):
    """`array<i64: 1, 2>`, which MLIR does not take for `[1, 2]`."""

    def __init__(self, element: str, items: Iterable[Any]) -> None:
        super().__init__(items)
        self.element = element


@dataclass(frozen=True)
class Symbol:
    """`@name`"""

    name: str


@dataclass(frozen=True)
class FunctionType:
    arguments: tuple[Type, ...]
    results: tuple[Type, ...]


@dataclass(frozen=True)
class Opaque:
    """An attribute that we carry along without understanding it. It refers to no alias."""

    text: str

    @property
    def body(self) -> str:
        """`parallel` of `#linalg.iterator_type<parallel>`."""
        return self.text.partition("<")[2].rpartition(">")[0]


UNIT = Opaque("unit")  # the value of a name that stands alone: `{flag}`
