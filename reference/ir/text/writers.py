"""The spellings of `forms`, the other way round. Each gives the pieces after the op's name."""

from collections.abc import Callable

from attnladder.reference.ir.core.attributes import SEGMENTS, Opaque
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import SHAPED
from attnladder.reference.ir.text.forms import FLAGS
from attnladder.reference.ir.text.printer import Printer


def flags_and_dictionary(printer: Printer, op: Op, *elided: str) -> list[str]:
    """`fastmath<fast> {attributes}`"""
    flags = {
        name: f"{keyword}<{flag.body}>"
        for keyword, name in FLAGS.items()
        if isinstance(flag := op.attributes.get(name), Opaque)
        and flag.text.startswith(f"#arith.{keyword}<")
    }
    return [*flags.values(), printer.dictionary(op, *flags, *elided)]


def same_type(printer: Printer, op: Op) -> list[str]:
    """`%a, %b : type`"""
    return [
        printer.names(op.operands),
        *flags_and_dictionary(printer, op),
        ":",
        op.result.type.text,
    ]


def cast(printer: Printer, op: Op) -> list[str]:
    """`%a : type to type`"""
    types = f": {printer.types(op.operands)} to {op.result.type.text}"
    return [printer.names(op.operands), *flags_and_dictionary(printer, op), types]


def functional(printer: Printer, op: Op) -> list[str]:
    """`%a, %b {attributes} : (types) -> types`"""
    return [printer.names(op.operands), printer.dictionary(op), ":", printer.signature(op)]


def arrow(printer: Printer, op: Op) -> list[str]:
    """`%a, %b {attributes} : types -> type`, with the short spelling of `migraphx`'s types."""
    types = f": {printer.types(op.operands)} -> {printer.types(op.results)}"
    return [printer.names(op.operands), printer.dictionary(op), types.replace(SHAPED, "")]


def terminator(printer: Printer, op: Op) -> list[str]:
    """`%a, %b : types`"""
    return [printer.dictionary(op), printer.typed(op.operands)]


def operand_lists(printer: Printer, op: Op) -> list[str]:
    """`ins(%a : type) outs(%b : type)`, with one of the outs for each result."""
    count = len(op.operands) - len(op.results)
    lists = {"ins": op.operands[:count], "outs": op.operands[count:]}
    return [f"\n{word}({printer.typed(values)})" for word, values in lists.items() if values]


def ins_and_outs(*properties: str) -> Callable[[Printer, Op], list[str]]:
    """`<{properties}> {attributes} ins(...) outs(...) {region} -> types`"""

    def write(printer: Printer, op: Op) -> list[str]:
        return [
            printer.properties(op, *properties),
            printer.dictionary(op, *properties),
            *operand_lists(printer, op),
            *map(printer.region, op.regions),
            f"-> {printer.types(op.results)}",
        ]

    return write


def structured(printer: Printer, op: Op) -> list[str]:
    """`{maps, iterators} ins(...) outs(...) attrs = {...} {region} -> types`"""
    results = printer.result_types([value.type for value in op.results])
    traits = {
        "indexing_maps": op.attributes["indexing_maps"],
        "iterator_types": [each.body for each in op.attributes["iterator_types"]],
    }
    others = printer.dictionary(op, SEGMENTS, *traits)
    return [
        printer.attribute(traits),
        *operand_lists(printer, op),
        others and f"\nattrs = {others}",
        *map(printer.region, op.regions),
        "->",
        results,
    ]
