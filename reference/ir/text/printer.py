"""Ops and regions as text. An op's own custom form is its `write`, in its dialect."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from attnladder.reference.ir.core.attributes import CALLEE, DYNAMIC, GLOBAL, FunctionType, Symbol
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.ops.definition import OpDefinition
from attnladder.reference.ir.text.attribute_printer import Names, TermPrinter

INDENT = "  "
WIDTH = 100


class Printer(TermPrinter):
    def __init__(self, ops: Mapping[str, OpDefinition], *, generic: bool) -> None:
        super().__init__()
        self.ops, self.generic = ops, generic
        self.symbols: dict[Function | Op, str] = {}  # modules are merged, so names may change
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

    def op(self, op: Op) -> str:
        results = self._results(op.results)
        op = self._with_symbols_renamed(op)
        write = None if self.generic else self.ops[op.name].write
        with self.scope():
            if write is None:
                return _laid_out(
                    [f'{results}"{op.name}"({self.names(op.operands)})', *self._rest(op)]
                )
            pieces = [piece for piece in write(self, op) if piece]
            hugging = pieces.pop(0) if pieces and pieces[0].startswith("(") else ""
            return _laid_out([results + op.name + hugging, *pieces])

    def _rest(self, op: Op) -> list[str]:
        """MLIR picks an op's properties out of its dictionary, so we need not know them."""
        regions = ", ".join(map(self.region, op.regions))
        return [regions and f"({regions})", self.dictionary(op), ":", self.signature(op)]

    def _results(self, values: Sequence[Value]) -> str:
        if not values:
            return ""
        stem = values[0].name
        grouped = [f"{stem}#{at}" for at in range(1, len(values))]
        if not grouped or grouped != [value.name for value in values[1:]]:
            return f"{self.names(values)} = "
        stem = self._unique(stem)
        self._names |= {value: f"{stem}#{at}" for at, value in enumerate(values)}
        return f"{stem}:{len(values)} = "

    def _with_symbols_renamed(self, op: Op) -> Op:
        if op in self.symbols:
            return replace(op, attributes=op.attributes | {"sym_name": self.symbols[op]})
        if op.symbol not in self.symbols:
            return op
        role = CALLEE if isinstance(op.symbol, Function) else GLOBAL
        return replace(op, attributes=op.attributes | {role: Symbol(self.symbols[op.symbol])})


def indented(text: str) -> str:
    return INDENT + text.replace("\n", "\n" + INDENT)


def _laid_out(pieces: list[str]) -> str:
    """Join by spaces. If that is too wide, a piece that starts with a newline gets its own line."""
    pieces = [piece for piece in pieces if piece]
    one_line = " ".join(piece.removeprefix("\n") for piece in pieces)
    too_wide = len(one_line.partition("\n")[0]) > WIDTH
    return " ".join(pieces).replace(" \n", "\n" + 2 * INDENT) if too_wide else one_line
