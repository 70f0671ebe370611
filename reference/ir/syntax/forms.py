"""Spellings that many ops share. Each reads what follows the op's name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attnladder.reference.ir.ssa import Op

if TYPE_CHECKING:
    from attnladder.reference.ir.syntax.parser import Parser


def plain(parser: Parser, op: Op) -> None:
    """`%a, %b {attributes} : types -> type`, with `to` for `->`, or one type for everything."""
    op.operands = parser.operands()
    if parser.accept("fastmath", "overflow"):  # licences to optimise, which we never use
        parser.skip_brackets()
    parser.attributes_into(op)
    signature(parser, op)


def signature(parser: Parser, op: Op) -> None:
    parser.expect(":")
    types = parser.types()
    if parser.accept("->", "to", "into"):
        parser.check_types(op.operands, types)
        op.add_result(parser.type())
    else:
        parser.check_types(op.operands, types * len(op.operands))
        if types:
            op.add_result(types[0])


def terminator(parser: Parser, op: Op) -> None:
    """`%a, %b : types`"""
    op.operands = parser.typed_operands()


def ins_and_outs(parser: Parser, op: Op) -> None:
    """`{attributes} ins(%a : type) outs(%b : type) {region} -> types`

    The operands are the ins, then the outs. Each of the outs gives its shape to one result.
    """
    parser.attributes_into(op)
    outs = []
    for keyword in ("ins", "outs"):
        if parser.accept(keyword):
            parser.expect("(")
            outs = parser.typed_operands()
            op.operands += outs
            parser.expect(")")
    if parser.accept("attrs"):
        parser.expect("=")
        op.attributes |= parser.dictionary()
    if parser.at("{"):
        op.regions.append(parser.region())
    parser.expect("->")
    types = parser.types()
    parser.check_types(outs, types)
    for type in types:
        op.add_result(type)
