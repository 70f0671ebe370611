"""`Printer`: what an op's own form is written with. It knows values, but no op by name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from attnladder.reference.ir.core.attributes import DYNAMIC, FunctionType
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.text.attribute_printer import AttributePrinter, Names

INDENT = "  "


class Printer(AttributePrinter, ABC):
    def __init__(self) -> None:
        super().__init__()
        self._names: dict[Value, str] = {}
        self._visible = Names()

    def name(self, value: Value) -> str:
        """The author's name for it, unless another value in sight has that one."""
        if value not in self._names:
            self._names[value] = self._unique(value.name)
        return self._names[value]

    def _unique(self, wanted: str) -> str:
        stem = re.sub(r"[^\w$.-]", "_", wanted.removeprefix("%"), flags=re.ASCII) or "arg"
        # A name that starts with a digit may hold nothing else.
        if stem[0].isdigit() and (not stem.isdigit() or f"%{stem}" in self._visible.taken):
            stem = f"_{stem}"
        return self._visible.unique(f"%{stem}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The names given in here are free again afterwards."""
        outer = len(self._visible.taken)
        yield
        while len(self._visible.taken) > outer:
            self._visible.taken.popitem()

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def types(self, values: Iterable[Value]) -> str:
        return ", ".join(value.type.text for value in values)

    def typed(self, values: Sequence[Value]) -> str:
        """`%a, %b : type, type`, or nothing."""
        return f"{self.names(values)} : {self.types(values)}" if values else ""

    def signature(self, op: Op) -> str:
        """`(types) -> types`"""
        types = (tuple(value.type for value in values) for values in (op.operands, op.results))
        return self.attribute(FunctionType(*types))

    def dictionary(self, op: Op, *elided: str) -> str:
        """`{...}` of the attributes that the form has no other place for, or nothing."""
        rest = {name: value for name, value in op.attributes.items() if name not in elided}
        return self.attribute(rest) if rest else ""

    def properties(self, op: Op, *names: str) -> str:
        """`<{...}>` of those of `names` that the op has, or nothing."""
        found = {name: value for name, value in op.attributes.items() if name in names}
        return f"<{self.attribute(found)}>" if found else ""

    def mixed_list(self, static: Sequence[int], values: Iterator[Value]) -> str:
        """`[%a, 4]`, with the next of `values` for each `DYNAMIC`."""
        items = (self.name(next(values)) if each == DYNAMIC else str(each) for each in static)
        return f"[{', '.join(items)}]"

    def region(self, block: Block, header: bool = True) -> str:
        """`{ ^bb0(%argument: type): ops }`. Without `header`, the op has spelled the arguments."""
        lines = ["{"]
        with self.scope():
            if header and block.arguments:
                arguments = (f"{self.name(each)}: {each.type.text}" for each in block.arguments)
                lines.append(f"^bb0({', '.join(arguments)}):")
            lines += [indented(self.op(op)) for op in block.ops]
        return "\n".join([*lines, "}"])

    @abstractmethod
    def op(self, op: Op) -> str:
        """Ops hold regions, and regions hold ops. `modules/op_printer.py` adds this other half."""


def indented(text: str) -> str:
    return INDENT + text.replace("\n", "\n" + INDENT)
