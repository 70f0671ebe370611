"""Attributes and types as text. An affine map becomes an alias, to stand above the module."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnladder.reference.ir.core.affine_maps import SUMS, Arithmetic, Expression, Variable
from attnladder.reference.ir.core.attributes import (
    UNIT,
    AffineMap,
    ComputedMap,
    Constant,
    DenseArray,
    FunctionType,
    Opaque,
    Symbol,
)
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.text import literal_printer


class Names:
    """Hands out each name once: `%sum`, then `%sum_1`."""

    def __init__(self) -> None:
        self.taken: dict[str, None] = {}  # a set that keeps its order
        self._suffixes: Counter[str] = Counter()

    def unique(self, wanted: str, joint: str = "_") -> str:
        name = wanted
        while name in self.taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}{joint}{self._suffixes[wanted]}"
        self.taken[name] = None
        return name


class AttributePrinter:
    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}  # from a map's text to its name
        self._alias_names = Names()

    def attribute(self, value: Any) -> str:
        match value:
            case bool():
                return str(value).lower()
            case int() | np.integer():
                return str(value)
            case float():
                return literal_printer.decimal(float(value))
            case str():
                return literal_printer.quoted(value)
            case DenseArray():
                dtype = Type(value.element).dtype
                items = ", ".join(literal_printer.element(np.array(item, dtype)) for item in value)
                return f"array<{value.element}{items and ': '}{items}>"
            case list() | tuple():
                return f"[{', '.join(map(self.attribute, value))}]"
            case dict():
                return f"{{{', '.join(self._entry(*item) for item in value.items())}}}"
            case Constant():
                return _constant(value)
            case AffineMap() | ComputedMap():
                text = _map(value)
                if text not in self.aliases:
                    self.aliases[text] = self._alias_names.unique(value.alias, joint="")
                return self.aliases[text]
            case Symbol():
                return "@" + literal_printer.bare_or_quoted(value.name)
            case FunctionType():
                arguments = ", ".join(type.text for type in value.arguments)
                return f"({arguments}) -> {self.result_types(value.results)}"
            case Type() | Opaque():
                return value.text
        raise TypeError(f"a {type(value).__name__} is not an attribute that MLIR has")

    def _entry(self, name: str, value: Any) -> str:
        name = literal_printer.bare_or_quoted(name)
        return name if value == UNIT else f"{name} = {self.attribute(value)}"

    def result_types(self, types: Sequence[Type]) -> str:
        """`type`, or `(types)` for any other number than one."""
        text = ", ".join(type.text for type in types)
        return text if len(types) == 1 else f"({text})"


def _constant(constant: Constant) -> str:
    data, type = constant.data, constant.type
    if type.is_tensor:
        return f"dense<{literal_printer.dense(data, type.bits)}> : {type.text}"
    return literal_printer.element(data) + ("" if type.element == "i1" else f" : {type.text}")


def _map(map: AffineMap | ComputedMap) -> str:
    symbols = [f"s{at}" for at in range(map.symbols)]
    loops = list(map.loop_names)
    if len(loops) != map.loops or set(loops) & set(symbols):
        loops = [f"d{at}" for at in range(map.loops)]

    def text(expression: Expression, binding: int = 0) -> str:
        """In brackets if its operator binds less than `binding`: 0 for a sum, 1 for a product."""
        if isinstance(expression, Variable):
            return (loops if expression.kind == "d" else symbols)[expression.position]
        if not isinstance(expression, Arithmetic):
            return str(expression)
        operator, left, right = expression
        own = int(operator not in SUMS)
        whole = f"{text(left, own)} {operator} {text(right, own + 1)}"
        return f"({whole})" if own < binding else whole

    if isinstance(map, AffineMap):
        results = [str(each) for each in map.apply(loops)]
    else:
        results = [text(each) for each in map.results]
    symbol_list = f"[{', '.join(symbols)}]" if symbols else ""
    return f"affine_map<({', '.join(loops)}){symbol_list} -> ({', '.join(results)})>"
