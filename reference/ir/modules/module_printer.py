"""A function as a whole file: its maps, then the globals and functions that it needs."""

import re
from collections.abc import Sequence
from typing import Any

from attnladder.reference.ir.core.attributes import FunctionType, Symbol
from attnladder.reference.ir.core.ssa import Block, Function, Op
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.modules.function_parser import (
    ARGUMENT_ATTRIBUTES,
    RESULT_ATTRIBUTES,
    VISIBILITY,
)
from attnladder.reference.ir.modules.op_printer import WIDTH, OpPrinter
from attnladder.reference.ir.text.attribute_printer import Names
from attnladder.reference.ir.text.printer import indented


def to_text(function: Function, *, generic: bool = False) -> str:
    """MLIR that reads back as `function`, which comes first. `generic` uses no custom form."""
    printer, names = OpPrinter(OPS, generic=generic), Names()
    symbols: list[Function | Op] = [function]
    printer.symbols[function] = names.unique(function.name)
    for each in symbols:  # which grows on the way
        for op in each.body.walk() if isinstance(each, Function) else ():
            if op.symbol is not None and op.symbol not in printer.symbols:
                symbols.append(op.symbol)
                printer.symbols[op.symbol] = names.unique(_name_of(op.symbol))
    write = _generic_form if generic else _custom_form
    parts = [printer.op(each) for each in symbols if isinstance(each, Op)]
    for each in symbols:
        if isinstance(each, Function):
            with printer.scope():
                parts.append(write(printer, each))
    aliases = "\n".join(f"{name} = {text}" for text, name in printer.aliases.items())
    return "\n\n".join(filter(None, [aliases, *parts])) + "\n"


def _name_of(symbol: Function | Op) -> str:
    return symbol.name if isinstance(symbol, Function) else str(symbol.attributes["sym_name"])


def _custom_form(printer: OpPrinter, function: Function) -> str:
    attributes, body = dict(function.attributes), function.body

    def annotated(texts: list[str], name: str) -> list[str]:
        each: Any = attributes.get(name)
        if not _one_dictionary_each(each, texts):
            return texts
        del attributes[name]
        return [f"{a} {printer.attribute(b)}" if b else a for a, b in zip(texts, each, strict=True)]

    arguments = [
        f"{printer.name(value)}: {value.type.text}" if body.ops else value.type.text
        for value in body.arguments
    ]
    arguments = annotated(arguments, ARGUMENT_ATTRIBUTES)
    results = annotated([type.text for type in function.result_types], RESULT_ATTRIBUTES)
    words = [function.kind]
    if attributes.get(VISIBILITY) in ("public", "private", "nested"):
        words.append(attributes.pop(VISIBILITY))
    listed = ", ".join(arguments)
    if len(listed) > WIDTH - 30:
        listed = "\n" + indented(indented(",\n".join(arguments))) + "\n"
    words.append(f"{printer.attribute(Symbol(printer.symbols[function]))}({listed})")
    if results:
        is_bare = len(results) == 1 and not results[0].endswith("}")
        words += ["->", results[0] if is_bare else f"({', '.join(results)})"]
    if attributes:
        words += ["attributes", printer.attribute(attributes)]
    if body.ops:
        text = printer.region(body, header=False)
        if function.kind == "func.func":  # whose own dialect goes without saying
            text = re.sub(r"\n  func\.(return\b.*\n}$)", r"\n  \1", text)
        words.append(text)
    return " ".join(words)


def _one_dictionary_each(found: Any, items: Sequence[str]) -> bool:
    is_list = isinstance(found, list) and len(found) == len(items)
    return is_list and any(found) and all(isinstance(each, dict) for each in found)


def _generic_form(printer: OpPrinter, function: Function) -> str:
    arguments = tuple(value.type for value in function.body.arguments)
    attributes = {
        "sym_name": printer.symbols[function],
        "function_type": FunctionType(arguments, function.result_types),
        **function.attributes,
    }
    body = function.body if function.body.ops else Block()
    return printer.op(Op(function.kind, function.location, [], attributes, [body]))
