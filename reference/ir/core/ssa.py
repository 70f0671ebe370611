"""The SSA form: a function is a block of operations, and each value is defined exactly once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid, IRError, Location


@dataclass(eq=False)
class Value:
    type: Type
    name: str = "%new"
    producer: "Op | None" = field(default=None, repr=False)  # None for a block's argument


@dataclass(eq=False)
class Op:
    name: str
    location: Location
    operands: list[Value] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list["Block"] = field(default_factory=list)  # structured IR has one block a region
    results: list[Value] = field(default_factory=list)
    symbol: "Function | Op | None" = field(default=None, repr=False)  # its callee, or its global

    @property
    def result(self) -> Value:
        return self.results[0]

    def add_result(self, type: Type) -> Value:
        self.results.append(Value(type, producer=self))
        return self.results[-1]

    @property
    def written_as(self) -> str:
        """Its name for a message: that of the op in the text, which this may be a part of."""
        return self.location.origin or self.name

    def error(self, reason: str) -> IRError:
        return IRError(self.location, f"{self.written_as}: {reason}")

    def attribute(self, name: str) -> Any:
        if name not in self.attributes:
            raise Invalid(f"the attribute `{name}` is missing")
        return self.attributes[name]

    def integer(self, name: str) -> int:
        return _integer(name, self.attribute(name))

    def integers(self, name: str) -> list[int]:
        return integer_list(name, self.attribute(name))

    def values_read(self) -> Iterator[Value]:
        """The operands, and those of the ops in its regions, which may reach outside."""
        for op in self.walk():
            yield from op.operands

    def walk(self) -> Iterator["Op"]:
        """This op, then every op in its regions, in the order of the text."""
        yield self
        for region in self.regions:
            yield from region.walk()

    @property
    def has_effect(self) -> bool:
        """Whether it may print, check or store, and so matters even if nothing reads a result."""
        inner = (op for region in self.regions for op in region.ops[:-1])
        calls = isinstance(self.symbol, Function)
        return not self.results or calls or any(op.has_effect for op in inner)


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # the last one returns or yields

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands if self.ops else []

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()


@dataclass(eq=False)
class Function:
    name: str
    location: Location
    body: Block  # a declaration's has arguments and no ops
    kind: str = "func.func"  # or "util.func"
    # As in the generic form, `sym_visibility`, `arg_attrs` and `res_attrs` are among them.
    attributes: dict[str, Any] = field(default_factory=dict)
    declared_results: tuple[Type, ...] = ()

    @property
    def result_types(self) -> tuple[Type, ...]:
        if not self.body.ops:
            return self.declared_results
        return tuple(value.type for value in self.body.yielded)


def integer_list(name: str, attribute: Any) -> list[int]:
    if not isinstance(attribute, list):
        raise Invalid(f"`{name}` must be a list of integers")
    return [_integer(name, item) for item in attribute]


def _integer(name: str, attribute: Any) -> int:
    if isinstance(attribute, Constant) and not attribute.type.is_tensor:
        attribute = attribute.data.item()
    if type(attribute) is not int:
        raise Invalid(f"`{name}` must hold integers")
    return attribute


def clone(block: Block, copies: dict[Any, Any]) -> Block:
    """A copy that shares no op or value with `block`. `copies` learns what became of each."""
    copy = Block([Value(argument.type, argument.name) for argument in block.arguments])
    copies.update(zip(block.arguments, copy.arguments, strict=True))
    for op in block.ops:
        operands = [copies[value] for value in op.operands]
        regions = [clone(region, copies) for region in op.regions]
        copies[op] = new = Op(op.name, op.location, operands, dict(op.attributes), regions)
        new.symbol = op.symbol
        for value in op.results:
            copies[value] = new.add_result(value.type)
            copies[value].name = value.name
        copy.ops.append(new)
    return copy


def remove_unused(block: Block) -> None:
    """Drop each op whose results nothing reads, unless it has an effect."""
    needed = set(block.ops[-1].values_read())
    kept = [block.ops[-1]]
    for op in reversed(block.ops[:-1]):
        if needed.intersection(op.results) or op.has_effect:
            needed.update(op.values_read())
            kept.append(op)
    block.ops = kept[::-1]
