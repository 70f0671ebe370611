"""`Tracer`, which collects the new ops, and `Symbolic`, an integer known only at run time."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.upstream.arith import INTEGER_PREDICATES
from attnladder.reference.ir.errors import Invalid, Location
from attnladder.reference.ir.rewriting.builder import Builder
from attnladder.reference.ir.rewriting.scalar_builder import BIT


@dataclass(eq=False)
class Symbolic:
    """Python's operators on it write `arith` ops. `==` is true only if it is sure to hold.

    A product remembers its `multiple` and its `factors`. So `batch * 4` and `4 * batch` are one
    object, and `reshape` can tell which axes it merges.
    """

    tracer: Tracer
    value: Value  # an index
    is_natural: bool = True  # whether it is sure to be 0 or more
    multiple: int = 1
    factors: tuple[Symbolic, ...] = ()
    order: int = field(init=False)

    def __post_init__(self) -> None:
        self.factors = self.factors or (self,)
        self.order = next(self.tracer.counter)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else self.tracer.on_sizes("addi", self, other)

    def __sub__(self, other: Size) -> Size:
        if other is self:
            return 0
        return self if other == 0 else self.tracer.on_sizes("subi", self, other)

    def __rsub__(self, other: int) -> Size:
        return self.tracer.on_sizes("subi", other, self)

    def __neg__(self) -> Size:
        return 0 - self

    def __mul__(self, other: Size) -> Size:
        multiple, factors = factored(other)
        return self.tracer.product(self.multiple * multiple, self.factors + factors)

    def __floordiv__(self, other: Size) -> Size:
        multiple, factors = factored(other)
        left = list(self.factors)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        cancels = len(left) + len(factors) == len(self.factors)
        if cancels and multiple and self.multiple % multiple == 0:
            return self.tracer.product(self.multiple // multiple, left)
        return self.tracer.on_sizes("floordivsi", self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return self.tracer.on_sizes("floordivsi", other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        return "?"

    __radd__, __rmul__ = __add__, __mul__


Size = int | Symbolic


def factored(size: Size) -> tuple[int, tuple[Symbolic, ...]]:
    return (size, ()) if isinstance(size, int) else (size.multiple, size.factors)


def is_natural(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else size.is_natural


def total(sizes: Iterable[Size]) -> Size:
    """Their product."""
    found: Size = math.prod(sizes)
    return found


def for_builder(sizes: Iterable[Size]) -> list[int | Value]:
    found = [size if isinstance(size, int) else size.value for size in sizes]
    if any(isinstance(size, int) and abs(size) >= 2**63 for size in found):
        raise Invalid("a size does not fit in 64 bits")
    return found


class Tracer(Builder):
    def __init__(self, location: Location) -> None:
        self.constants: dict[tuple[Type, bytes], Op] = {}
        super().__init__(location, self.constants)
        self.counter = count()
        self.on_scalars = False  # true inside a `linalg.generic`, where each tensor is one element
        self._written: ChainMap[Any, Any] = ChainMap()  # arithmetic on sizes is written only once

    def region(
        self, arguments: list[Value], body: Callable[..., Sequence[Value]], terminator: str
    ) -> Block:
        outer = self.ops, self._written, self.on_scalars
        self._written = self._written.new_child()
        try:
            return super().region(arguments, body, terminator)
        finally:
            self.ops, self._written, self.on_scalars = outer

    def size_value(self, size: Size) -> Value:
        return self.index(*for_builder([size]))

    def on_sizes(self, name: str, left: Size, right: Size) -> Symbolic:
        """The result of the op `arith.<name>`."""
        if (key := (name, left, right)) not in self._written:
            value = self.scalar("%size", f"arith.{name}", *map(self.size_value, (left, right)))
            signs = is_natural(left), is_natural(right)
            natural = any(signs) if name == "maxsi" else all(signs) and name != "subi"
            self._written[key] = Symbolic(self, value, natural)
        found: Symbolic = self._written[key]
        return found

    def product(self, multiple: int, factors: Sequence[Symbolic]) -> Size:
        if not factors or not multiple:
            return multiple
        ordered = tuple(sorted(factors, key=lambda factor: factor.order))
        result = ordered[0]
        for length in range(2, len(ordered) + 1):
            result = self.on_sizes("muli", result, ordered[length - 1])
            result.factors = ordered[:length]
        if multiple != 1:
            result = self.on_sizes("muli", result, multiple)
            result.multiple, result.factors = multiple, ordered
        return result

    def least(self, left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return left if left == right else self.on_sizes("minsi", left, right)

    def most(self, left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        if left == right or (right == 0 and is_natural(left)):
            return left
        return self.on_sizes("maxsi", left, right)

    def require_equal(self, left: Size, right: Size, message: str) -> None:
        """Checked now if both are known, and otherwise as the function runs."""
        if left == right or ("equal", left, right) in self._written:
            return
        if isinstance(left, int) and isinstance(right, int):
            raise Invalid(message)
        self._written["equal", left, right] = True
        predicate = {"predicate": list(INTEGER_PREDICATES).index("eq")}
        sizes = [self.size_value(left), self.size_value(right)]
        same = self.add("arith.cmpi", sizes, {"%same": BIT}, predicate).result
        self.add("cf.assert", [same], {}, {"msg": message})
