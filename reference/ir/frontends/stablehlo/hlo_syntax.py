"""StableHLO's custom forms. Each is read into the attributes of the generic form."""

import re
from typing import Any

from attnladder.reference.ir.core.attributes import Opaque
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.upstream.arith import parse_constant
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.frontends.signatures import Rule, plain, takes
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser

# From an op and a keyword of its custom form to the attribute's name. "" is a bare word.
_NAMES = {
    ("broadcast_in_dim", "dims"): "broadcast_dimensions",
    ("dynamic_broadcast_in_dim", "dims"): "broadcast_dimensions",
    ("transpose", "dims"): "permutation",
    ("reverse", "dims"): "dimensions",
    ("iota", "dim"): "iota_dimension",
    ("dynamic_iota", "dim"): "iota_dimension",
    ("concatenate", "dim"): "dimension",
    ("get_dimension_size", "dim"): "dimension",
    ("dynamic_slice", "sizes"): "slice_sizes",
    ("pad", "low"): "edge_padding_low",
    ("pad", "high"): "edge_padding_high",
    ("pad", "interior"): "interior_padding",
}
_FIELD = re.compile(r"(\w++) ?= ?(\[[-\d, ]*+\]|\d{1,18})")


def parse(parser: Parser, op: Op) -> None:
    special = {"constant": parse_constant, "reduce": _parse_reduce, "while": _parse_while}
    special.get(op.name.partition(".")[2], _parse_usual)(parser, op)


def _parse_usual(parser: Parser, op: Op) -> None:
    """`WORD, %a, %b, keyword = attribute {attributes} : types`"""
    name = op.name.partition(".")[2]
    while not parser.at(":", "{"):
        if parser.token.kind == "value":
            op.operands.append(parser.operand())
        elif parser.token.kind == "string":
            op.attributes["name"] = parser.string()
        elif parser.at("["):
            ranges = parser.bracketed("[", lambda: _parse_range(parser))
            for at, key in enumerate(("start_indices", "limit_indices", "strides")):
                op.attributes[key] = [each[at] for each in ranges]
        else:
            word = parser.take("word", "an operand, an attribute or ':'").text
            if parser.accept("="):
                _parse_setting(parser, op, _NAMES.get((name, word), word))
            else:
                op.attributes["compare_type" if op.operands else "comparison_direction"] = word
        parser.accept(",")
    op.attributes |= parser.dictionary()
    parser.expect(":")
    types = parser.types()
    if parser.accept("->"):
        parser.check_types(op.operands, types)
        types = parser.types()
    elif name != "optimization_barrier":  # the last type is the result's, as in `select`
        types = types[-1:]
    for type in types:
        op.add_result(type)


def _parse_range(parser: Parser) -> list[int]:
    """`start:limit` or `start:limit:stride`"""
    start = parser.integer()
    parser.expect(":")
    return [start, parser.integer(), parser.integer() if parser.accept(":") else 1]


def _parse_setting(parser: Parser, op: Op, name: str) -> None:
    if parser.at("<"):  # a product's `algorithm`, which only allows it to be less exact
        parser.skip_brackets()
        return
    # The colon after `dim = 0` starts the op's types, and not the number's.
    value = parser.integer() if parser.token.kind == "integer" else parser.attribute()
    if parser.accept("x"):  # `batching_dims = [0] x [0]`
        name = name.replace("_dims", "_dimensions")
        op.attributes |= {f"lhs_{name}": value, f"rhs_{name}": parser.attribute()}
    else:
        op.attributes[name] = value


def _parse_reduce(parser: Parser, op: Op) -> None:
    """`(%x init: %zero) applies op across dimensions = [1] : types`, or with a `reducer`."""

    def with_start() -> list[Value]:
        parser.expect("(")
        tensor = parser.operand()
        parser.expect("init")
        parser.expect(":")
        start = parser.operand()
        parser.expect(")")
        return [tensor, start]

    pairs = parser.separated(with_start)
    op.operands = [pair[side] for side in (0, 1) for pair in pairs]
    applied = parser.take("word", "an op").text if parser.accept("applies") else None
    for word in "across", "dimensions", "=":
        parser.expect(word)
    op.attributes |= {"dimensions": parser.attribute()} | parser.dictionary()
    parser.expect(":")
    forms.functional_type(parser, op)
    if applied:
        op.regions = [_applying(applied, op, pairs[0][1].type)]
        parser.verify(op.regions[0].ops[0])
        return
    parser.expect("reducer")
    pairs = [parser.bracketed("(", parser.argument) for _ in pairs]
    if any(len(pair) != 2 for pair in pairs):
        raise Invalid("its reducer must take its arguments in pairs")
    op.regions = [parser.region([pair[side] for side in (0, 1) for pair in pairs])]


def _applying(name: str, parent: Op, type: Type) -> Block:
    arguments = [Value(type, "%total"), Value(type, "%term")]
    op = Op(name, parent.location, list(arguments))
    return Block(arguments, [op, Op("stablehlo.return", parent.location, [op.add_result(type)])])


def _parse_while(parser: Parser, op: Op) -> None:
    """`(%carried = %first, ...) : types cond {...} do {...}`"""

    def carried() -> str:
        name = parser.take("value", "a name").text
        parser.expect("=")
        op.operands.append(parser.operand())
        return name

    names = parser.bracketed("(", carried)
    types = parser.types() if parser.accept(":") else []
    parser.check_types(op.operands, types)
    if parser.accept("attributes"):
        op.attributes |= parser.dictionary()
    for keyword in "cond", "do":
        parser.expect(keyword)
        op.regions.append(parser.region(list(map(Value, types, names))))
    for type in types:
        op.add_result(type)


def attributes(op: Op, rule: Rule) -> dict[str, Any]:
    """Those that the rule takes. The others are hints, such as `indices_are_sorted`.

    The fields of `#stablehlo.gather<offset_dims = [2], ...>` count as attributes themselves.
    """
    found: dict[str, Any] = {}
    for name, value in op.attributes.items():
        if not isinstance(value, Opaque):
            found[name] = plain(value)
        elif name.endswith("dimension_numbers"):
            for field, text in _FIELD.findall(value.body):
                numbers = list(map(int, re.findall(r"-?\d{1,18}", text)))
                found[field] = numbers if text.startswith("[") else numbers[0]
        else:  # `#stablehlo<comparison_direction GE>`
            found[name] = value.body.rpartition(" ")[2]
    return {name: value for name, value in found.items() if takes(rule, name)}
