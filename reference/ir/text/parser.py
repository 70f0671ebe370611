"""`Parser`: what an op's own syntax is read with. It knows operands, but no op by name."""

from abc import abstractmethod
from collections.abc import Sequence

from attnladder.reference.ir.core.attributes import DYNAMIC, DenseArray
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid, UnsupportedIR
from attnladder.reference.ir.text.attribute_parser import AttributeParser


class Parser(AttributeParser):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        # The names in sight, the innermost region's last. One whose op we cannot run gives why.
        self.values: dict[str, Value | UnsupportedIR] = {}

    @abstractmethod
    def region(self, arguments: Sequence[Value] = (), implicit: str | None = None) -> Block:
        """`{ ^bb0(%argument: type): ops }`. Its names are forgotten at the closing brace.

        Ops hold regions, and regions hold ops. `modules/op_parser.py` adds that other half.

        Args:
            arguments: The block's arguments, if the op has spelled them before the brace.
            implicit: The terminator that the text may leave out.
        """

    @abstractmethod
    def verify(self, op: Op) -> None:
        """Check an op that the text only implies, as if it had been read."""

    def argument(self) -> Value:
        """`%name: type`, for an argument of a function or a region."""
        name = self.take("value", "an argument's name").text
        self.expect(":")
        argument = Value(self.type(), name)
        self.skip_location()
        return argument

    def new_value(self, type: Type) -> Value:
        """`%name`, for an argument of a region that is still to come."""
        return Value(type, self.take("value", "a name such as %i").text)

    def operand(self) -> Value:
        token = self.take("value", "a value such as %0")
        if isinstance(reason := self.values.get(token.text.partition("#")[0]), UnsupportedIR):
            raise reason
        value = self.values.get(token.text.removesuffix("#0"))
        if not isinstance(value, Value):
            raise self.error(f"{token.text} is not defined before this use", token.offset)
        return value

    def operands(self) -> list[Value]:
        """`%a, %b` or `(%a, %b)`, perhaps none."""
        if self.at("("):
            return self.bracketed("(", self.operand)
        return self.separated(self.operand) if self.token.kind == "value" else []

    def typed_operands(self) -> list[Value]:
        """`%a, %b : type, type`, perhaps none."""
        values = self.operands()
        if values:
            self.expect(":")
            self.check_types(values, self.types())
        return values

    def mixed_list(self, op: Op, opener: str = "[") -> DenseArray:
        """`[%a, 4]`. Each value joins the operands, and `DYNAMIC` holds its place."""

        def item() -> int:
            if self.token.kind != "value":
                return self.integer()
            op.operands.append(self.operand())
            return DYNAMIC

        return DenseArray("i64", self.bracketed(opener, item))

    def attributes_into(self, op: Op) -> None:
        """`<{...}>` or `<...>`, then `{...}`. Each is optional."""
        if self.at("<"):
            for item in self.bracketed(
                "<", lambda: self.dictionary() if self.at("{") else dict([self.entry()])
            ):
                op.attributes |= item
        op.attributes |= self.dictionary()

    def check_types(self, values: Sequence[Value], types: Sequence[Type]) -> None:
        """The text repeats each operand's type at each use. The two must agree."""
        if len(values) != len(types):
            raise Invalid(f"it has {len(values)} operands but {len(types)} types for them")
        for value, type in zip(values, types, strict=True):
            if not value.type.holds_same_values(type):
                raise Invalid(f"{value.name} is used as {type}, but it is {value.type}")
