"""Ops as text. An op's own custom form is its `write`, in its dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from attnladder.reference.ir.core.attributes import CALLEE, GLOBAL, Symbol
from attnladder.reference.ir.core.ssa import Function, Op, Value
from attnladder.reference.ir.ops.definition import OpDefinition
from attnladder.reference.ir.text.printer import INDENT, Printer

WIDTH = 100


class OpPrinter(Printer):
    def __init__(self, ops: Mapping[str, OpDefinition], *, generic: bool) -> None:
        super().__init__()
        self.ops, self.generic = ops, generic
        self.symbols: dict[Function | Op, str] = {}  # modules are merged, so names may change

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


def _laid_out(pieces: list[str]) -> str:
    """Join by spaces. If that is too wide, a piece that starts with a newline gets its own line."""
    pieces = [piece for piece in pieces if piece]
    one_line = " ".join(piece.removeprefix("\n") for piece in pieces)
    too_wide = len(one_line.partition("\n")[0]) > WIDTH
    return " ".join(pieces).replace(" \n", "\n" + 2 * INDENT) if too_wide else one_line
