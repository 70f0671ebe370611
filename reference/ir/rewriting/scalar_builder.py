"""`ScalarBuilder`: writes new ops of any kind, regions, and arithmetic on single numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Location
from attnladder.reference.ir.ops.indices import INDEX

BIT, F32 = Type("i1"), Type("f32")
Size = int | Value  # a Value where it is known only at run time


class ScalarBuilder:
    def __init__(self, location: Location, constants: dict[tuple[Type, bytes], Op]) -> None:
        self.location = location  # of the op that the new ones replace
        self.ops: list[Op] = []
        self.notes: list[str] = []
        self._constants = constants  # they go to the top of the function, once each

    def add(
        self,
        op_name: str,
        operands: Sequence[Value],
        results: Mapping[str, Type],
        attributes: Mapping[str, Any] | None = None,
        regions: Sequence[Block] = (),
    ) -> Op:
        op = Op(op_name, self.location, list(operands), dict(attributes or {}), list(regions))
        for name, type in results.items():
            op.add_result(type).name = name
        self.ops.append(op)
        return op

    def region(
        self, arguments: list[Value], body: Callable[..., Sequence[Value]], terminator: str
    ) -> Block:
        """A block of the ops that `body(*arguments)` adds, which yields what `body` returns."""
        outer, self.ops = self.ops, []
        self.add(terminator, body(*arguments), {})
        inner, self.ops = self.ops, outer
        return Block(arguments, inner)

    def constant(self, name: str, number: ArrayLike, type: Type) -> Value:
        data = np.broadcast_to(np.asarray(number).astype(type.dtype), type.static_shape)
        if (key := (type, data.tobytes())) not in self._constants:
            self.add("arith.constant", [], {name: type}, {"value": Constant(data, type)})
            self._constants[key] = self.ops.pop()
        return self._constants[key].result

    def index(self, size: Size) -> Value:
        return size if isinstance(size, Value) else self.constant(f"%c{size}", size, INDEX)

    def scalar(self, name: str, op_name: str, *operands: Value) -> Value:
        """An op whose result has the type of its last operand."""
        return self.add(op_name, operands, {name: operands[-1].type}).result

    def cast(self, number: Value, type: Type) -> Value:
        """A number as a float, or an integer as an index."""
        if number.type == type:
            return number
        if not number.type.is_float:
            unsigned = number.type.dtype.kind in "ub"
            if type.is_float:
                op_name = "uitofp" if unsigned else "sitofp"
            else:
                op_name = "index_castui" if unsigned else "index_cast"
        else:
            if number.type.bits == type.bits:  # f16 and bf16: neither holds the other
                number = self.cast(number, F32)
            op_name = "extf" if number.type.bits < type.bits else "truncf"
        results = {f"{stem(number)}_{type.element}": type}
        return self.add(f"arith.{op_name}", [number], results).result

    def linear_index(self, digits: Sequence[Value], inner_sizes: Sequence[Size]) -> Value:
        """The position along several loops as along one. The first is outermost."""
        index = digits[0] if digits else self.index(0)
        for digit, size in zip(digits[1:], inner_sizes, strict=True):
            index = self.scalar("%before", "arith.muli", index, self.index(size))
            index = self.scalar("%index", "arith.addi", index, digit)
        return index


def stem(value: Value) -> str:
    """A value's name as the start of another's. In MLIR, `%17` is a name and `%17_tile` is not."""
    name = value.name[1:].partition("#")[0]
    return f"%v{name}" if name[:1].isdigit() else f"%{name}"
