"""The torch dialect's spelling, and its ops on what is no tensor: constants, lists and sizes."""

import operator
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays import traced
from attnladder.reference.ir.frontends.arrays.lookups import as_size
from attnladder.reference.ir.frontends.arrays.traced import Traced
from attnladder.reference.ir.frontends.arrays.tracer import Size, total
from attnladder.reference.ir.frontends.signatures import Call, Rule, Table, named
from attnladder.reference.ir.text.parser import Parser

SCALAR_TYPES = {"!torch.int": Type("i64"), "!torch.float": Type("f64"), "!torch.bool": Type("i1")}
_CONSTANT_TYPES = {"int": "int", "float": "float", "bool": "bool", "str": "str", "device": "Device"}

RULES: Table = {}
rule = partial(named, RULES)


def parse(parser: Parser, op: Op) -> None:
    if op.name.startswith("torch.constant."):
        _parse_constant(parser, op)
    elif op.name == "torch.vtensor.literal":
        parser.expect("(")
        op.attributes["value"] = parser.attribute()
        parser.expect(")")
        parser.expect(":")
        op.add_result(parser.type())
    elif op.name in _CONVERSIONS:
        op.operands = [parser.operand()]
        op.add_result(Type(_CONVERSIONS[op.name]))
    else:
        _parse_usual(parser, op)


def _parse_constant(parser: Parser, op: Op) -> None:
    kind = op.name.rpartition(".")[2]
    if kind == "float" and parser.token.kind == "hex":  # the bits of an infinity or a NaN
        op.attributes["value"] = struct.unpack("d", struct.pack("Q", parser.integer()))[0]
    elif kind != "none":
        op.attributes["value"] = parser.attribute()
    op.attributes |= parser.dictionary()
    op.add_result(Type(f"!torch.{_CONSTANT_TYPES.get(kind, kind)}"))


def _parse_usual(parser: Parser, op: Op) -> None:
    """`%a, %b {attributes} : types -> types`, with no arrow if there is no result."""
    op.operands = parser.operands()
    op.attributes |= parser.dictionary()
    parser.expect(":")
    types = [] if parser.at("->") else parser.types()
    if parser.accept("->", "to"):
        parser.check_types(op.operands, types)
        types = parser.types()
    else:
        types = []
    for type in types:
        op.add_result(type)


@rule(*(f"torch.constant.{kind}" for kind in (*_CONSTANT_TYPES, "none")))
def constant(call: Call, *, value: bool | int | float | str | None = None) -> Any:
    return value


@rule("torch.vtensor.literal")
def literal(call: Call, *, value: Constant) -> Traced:
    return traced.constant(call.tracer, value.data, traced.signless(value.type))


@rule("torch.prim.ListConstruct")
def list_construct(call: Call, *items: object) -> list[object]:
    return list(items)


@rule("torch.prim.ListUnpack")
def list_unpack(call: Call, items: list[object]) -> tuple[object, ...]:
    return tuple(items)


@rule("torch.aten.__getitem__.t")
def get_item(call: Call, items: list[object], at: int) -> object:
    if not -len(items) <= at < len(items):
        raise Invalid(f"a list of {len(items)} has no item {at}")
    return items[at]


# These change only the type that a value is known under.
_CONVERSIONS = {
    **{f"torch_c.from_{type}": name for name, type in SCALAR_TYPES.items()},
    **{f"torch_c.to_{type}": str(type) for type in SCALAR_TYPES.values()},
}


@rule("torch_c.from_builtin_tensor", "torch_c.to_builtin_tensor", "torch.tensor_static_info_cast")
@rule(*_CONVERSIONS)
def same_value(call: Call, value: object) -> object:
    return value


# These only state what holds anyway. So they may read a value that we cannot compute.
HINTS = ("torch.aten._assert_tensor_metadata", "torch.aten._assert_scalar")


@rule(*HINTS)
def hint(call: Call, *_: object) -> tuple[()]:
    return ()


@rule("torch.aten.size.int", "torch.aten.sym_size.int")
def size(call: Call, x: Traced, dim: int) -> Size:
    return x.size(dim)


RULES["torch.aten.size"] = lambda call, x: list(x.sizes)
RULES["torch.aten.numel"] = lambda call, x: total(x.sizes)


@rule("torch.aten.item", "torch.aten._local_scalar_dense", "torch.aten.Int.Tensor")
def item(call: Call, x: Traced) -> Size:
    if not x.element.is_integer:
        raise Unsupported("only an integer can be taken out of a tensor")
    return as_size(x)


@rule("torch.aten.Int.bool")
def bool_as_int(call: Call, flag: bool) -> int:
    return int(flag)


def _on_sizes(function: Callable[[Any, Any], Size]) -> Rule:
    def on_sizes(call: Call, a: Size, b: Size) -> Size:
        if b == 0 and function in (operator.floordiv, operator.mod):
            raise Invalid("it divides by 0")
        return function(a, b)

    return on_sizes


for _name in "add", "sub", "mul", "floordiv":
    RULES[f"torch.aten.{_name}.int"] = _on_sizes(getattr(operator, _name))
RULES["torch.aten.remainder.int"] = _on_sizes(operator.mod)


@rule("torch.aten.neg.int")
def negated(call: Call, a: Size) -> Size:
    return -a


@rule("torch.prim.min.int")
def least(call: Call, a: Size, b: Size) -> Size:
    return call.tracer.least(a, b)


@rule("torch.prim.max.int")
def most(call: Call, a: Size, b: Size) -> Size:
    return call.tracer.most(a, b)
