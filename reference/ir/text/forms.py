"""Spellings that many ops share. Each reads what follows the op's name."""

from attnladder.reference.ir.core.attributes import SEGMENTS, DenseArray, Opaque
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.errors import Unsupported
from attnladder.reference.ir.text.parser import Parser

# Licences to optimise, which we carry and never use: from the keyword to the attribute's name.
FLAGS = {"fastmath": "fastmath", "overflow": "overflowFlags"}


def plain(parser: Parser, op: Op) -> None:
    """`%a, %b {attributes} : types -> type`, with `to` for `->`, or one type for everything."""
    op.operands = parser.operands()
    flags(parser, op)
    parser.attributes_into(op)
    signature(parser, op)


def flags(parser: Parser, op: Op) -> None:
    """`fastmath<fast>` or `overflow<nsw>`, if there is one."""
    if parser.at(*FLAGS):
        keyword = parser.take().text
        words = parser.bracketed("<", lambda: parser.take("word", "a flag").text)
        op.attributes[FLAGS[keyword]] = Opaque(f"#arith.{keyword}<{', '.join(words)}>")


def signature(parser: Parser, op: Op) -> None:
    parser.expect(":")
    types = parser.types()
    if parser.accept("->", "to", "into"):
        parser.check_types(op.operands, types)
        for type in parser.types():
            op.add_result(type)
    else:
        parser.check_types(op.operands, types * len(op.operands))
        if types:
            op.add_result(types[0])


def functional_type(parser: Parser, op: Op) -> None:
    """`(types) -> types`"""
    parser.check_types(op.operands, parser.bracketed("(", parser.type))
    parser.expect("->")
    for type in parser.types():
        op.add_result(type)


def generic(parser: Parser, op: Op) -> None:
    """`(operands) <{properties}> (regions) {attributes} : (types) -> types`"""
    op.operands = parser.bracketed("(", parser.operand)
    parser.attributes_into(op)
    if parser.at("("):
        op.regions = parser.bracketed("(", parser.region)
    op.attributes |= parser.dictionary()
    parser.expect(":")
    functional_type(parser, op)


def terminator(parser: Parser, op: Op) -> None:
    """`{attributes} %a, %b : types`"""
    op.attributes |= parser.dictionary()
    op.operands = parser.typed_operands()


def ins_and_outs(parser: Parser, op: Op) -> None:
    """`{attributes} ins(%a : type) outs(%b : type) {region} -> types`

    The operands are the ins, then the outs. Each of the outs gives its shape to one result.
    """
    parser.attributes_into(op)
    ins, outs = operand_list(parser, "ins"), operand_list(parser, "outs")
    op.operands += ins + outs
    if parser.accept("attrs"):
        parser.expect("=")
        op.attributes |= parser.dictionary()
    if parser.at("{"):
        op.regions.append(parser.region())
    if not all(value.type.is_tensor for value in outs):
        raise Unsupported("its outs must be tensors; an op that writes to memory is not supported")
    parser.expect("->")
    types = parser.types()
    parser.check_types(outs, types)
    for type in types:
        op.add_result(type)


def operand_list(parser: Parser, keyword: str) -> list[Value]:
    """`keyword(%a, %b : types)`, if there is one."""
    if not parser.accept(keyword):
        return []
    parser.expect("(")
    values = parser.typed_operands()
    parser.expect(")")
    return values


def structured(parser: Parser, op: Op) -> None:
    """`ins_and_outs`, with the attributes that `linalg` derives from it."""
    ins_and_outs(parser, op)
    outs = len(op.results)
    op.attributes[SEGMENTS] = DenseArray("i32", [len(op.operands) - outs, outs])
    if isinstance(iterators := op.attributes.get("iterator_types"), list):
        op.attributes["iterator_types"] = [
            Opaque(f"#linalg.iterator_type<{each}>") if isinstance(each, str) else each
            for each in iterators
        ]
