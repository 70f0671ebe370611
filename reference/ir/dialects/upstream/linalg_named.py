"""`linalg`'s named ops. Reading one builds the region that its name implies, as MLIR does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnladder.reference.ir.core.attributes import SEGMENTS, Constant, DenseArray, Opaque
from attnladder.reference.ir.core.ssa import Block, Op, Value, integer_list
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.ops.definition import ANY_NUMBER, OpDefinition
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

ELEMENTWISE = "linalg.elementwise"

# For each function of elements: its op on floats, and its op on integers.
_OF_TWO = {
    "add": ("arith.addf", "arith.addi"),
    "sub": ("arith.subf", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli"),
    "div": ("arith.divf", "arith.divsi"),
    "div_unsigned": ("arith.divui", "arith.divui"),
    "max": ("arith.maximumf", "arith.maxsi"),
    "min": ("arith.minimumf", "arith.minsi"),
    "powf": ("math.powf", "math.powf"),
}
_OF_ONE = {"abs": "math.absf", "negf": "arith.negf"} | {
    name: f"math.{name}"
    for name in ("exp", "log", "ceil", "floor", "round", "sqrt", "rsqrt", "tanh", "erf")
}
_FUNCTIONS = (*_OF_TWO, *_OF_ONE, "reciprocal", "square", "select")


class _Region:
    """A region in the making, with one argument for each operand of `op`."""

    def __init__(self, parser: Parser, op: Op) -> None:
        self.parser, self.op = parser, op
        names = ["%in"] * (len(op.operands) - 1) + ["%out"]
        types = [Type(operand.type.element) for operand in op.operands]
        self.block = Block(list(map(Value, types, names)))
        *self.ins, self.out = self.block.arguments

    def emit(
        self, name: str, *operands: Value, type: Type | None = None, **attributes: Any
    ) -> Value:
        op = Op(name, self.op.location, list(operands), attributes)
        op.add_result(type or self.out.type)
        self.parser.verify(op)
        self.block.ops.append(op)
        return op.result

    def finish(self, value: Value) -> None:
        self.block.ops.append(Op("linalg.yield", self.op.location, [value]))
        self.op.regions = [self.block]

    def cast(self, value: Value) -> Value:
        """To the type of the out."""
        source, target = value.type, self.out.type
        sign = "ui" if "unsigned" in str(self.op.attributes.get("cast")) else "si"
        if source == target:
            return value
        if source.is_float != target.is_float:
            return self.emit(f"arith.fpto{sign}" if source.is_float else f"arith.{sign}tofp", value)
        if "index" in (source.element, target.element):
            return self.emit("arith.index_cast", value)
        if source.is_float and source.bits == target.bits:
            return self.emit("arith.convertf", value)
        wider, narrower = ("extf", "truncf") if source.is_float else (f"ext{sign}", "trunci")
        return self.emit(f"arith.{wider if source.bits < target.bits else narrower}", value)

    def apply(self, function: str, *values: Value) -> Value:
        type = self.out.type
        if function == "square":
            return self.apply("mul", *values, *values)
        if function == "reciprocal":
            one = self.emit("arith.constant", value=Constant(np.ones((), type.dtype), type))
            return self.apply("div", one, *values)
        if function == "add" and type.element == "i1":
            return self.emit("arith.ori", *values)
        if (function := function.removesuffix("_signed")) in _OF_TWO:
            return self.emit(_OF_TWO[function][not type.is_float], *values)
        return self.emit(_OF_ONE.get(function, f"arith.{function}"), *values)


def _named(body: Callable[[_Region], Value], operands: Any) -> OpDefinition:
    def parse(parser: Parser, op: Op) -> None:
        _parse_settings(parser, op)
        forms.structured(parser, op)
        if len(op.results) != 1 or len(op.operands) not in operands:
            raise Invalid(f"it cannot have {len(op.operands)} operands, {len(op.results)} outs")
        region = _Region(parser, op)
        region.finish(body(region))

    return linalg.definition(parse, operands=operands, write=_write_named, expand=_up_to_date)


def _up_to_date(op: Op) -> list[Op]:
    """MLIR has dropped many names for `elementwise` and for maps on `matmul`, so we print those."""
    name, maps = op.name.removeprefix("linalg."), linalg.maps_of(op)
    if name in _FUNCTIONS:
        op.attributes["kind"] = _kind(f"{name}_signed" if name in ("max", "min") else name)
        op.name = ELEMENTWISE
    if op.name == ELEMENTWISE or "_transpose_" in name:
        op.name, op.attributes["indexing_maps"] = op.name.partition("_transpose_")[0], maps
    return [op]


def _kind(function: str) -> Opaque:
    return Opaque(f"#linalg.elementwise_kind<{function}>")


def _parse_settings(parser: Parser, op: Op) -> None:
    """`kind = ...` or `<add>`, and `indexing_maps = [...]`, outside any braces."""
    if op.name == ELEMENTWISE and parser.accept("<"):
        op.attributes["kind"] = _kind(parser.take("word", "a function such as add").text)
        parser.expect(">")
    while parser.at("kind", "indexing_maps"):
        op.attributes |= [parser.entry()]


def _write_named(printer: Printer, op: Op) -> list[str]:
    kind, maps = op.attributes.get("kind"), op.attributes.get("indexing_maps")
    return [
        f"<{kind.body}>" if isinstance(kind, Opaque) else "",
        f"indexing_maps = {printer.attribute(maps)}" if maps else "",
        printer.dictionary(op, SEGMENTS, "kind", "indexing_maps"),
        *writers.operand_lists(printer, op),
        f"-> {op.result.type.text}",
    ]


def _product(region: _Region) -> Value:
    return region.apply("add", region.out, region.apply("mul", *map(region.cast, region.ins)))


def _elementwise(region: _Region) -> Value:
    kind = region.op.attribute("kind")
    return region.apply(kind.body if isinstance(kind, Opaque) else str(kind), *region.ins)


def _function(name: str) -> OpDefinition:
    return _named(lambda region: region.apply(name, *region.ins), (2, 3, 4))


def _with_axes(axes: str | None, **details: Any) -> OpDefinition:
    """`{ short_body } ins(...) outs(...) axes = [...] (%a: type) { body }`, with no `->`."""

    def parse(parser: Parser, op: Op) -> None:
        short = ""
        if op.name not in (linalg.TRANSPOSE, linalg.BROADCAST) and parser.accept("{"):
            short = parser.take("word", "an op's name").text
            parser.dictionary()
            parser.expect("}")
        op.attributes |= parser.dictionary()
        ins, outs = forms.operand_list(parser, "ins"), forms.operand_list(parser, "outs")
        op.operands = ins + outs
        if not outs or not all(out.type.is_tensor for out in outs):
            raise Unsupported("its outs must be tensors")
        for out in outs:
            op.add_result(out.type)
        if axes:
            parser.expect(axes)
            parser.expect("=")
            op.attributes[axes] = DenseArray("i64", integer_list(axes, parser.attribute()))
        op.attributes |= parser.dictionary()
        region = _Region(parser, op)
        if parser.at("("):
            _parse_body(parser, op, region.out)
        elif short:
            old = [region.out] if op.name == linalg.REDUCE else []
            region.finish(region.emit(short, *old, *region.ins))
        else:
            region.finish(region.block.arguments[0])

    def write(printer: Printer, op: Op) -> list[str]:
        listed = f"{axes} = {op.integers(str(axes))}"
        return [*writers.operand_lists(printer, op), listed, printer.dictionary(op, str(axes))]

    return linalg.definition(parse, write=write if details.get("operands") else None, **details)


def _parse_body(parser: Parser, op: Op, out: Value) -> None:
    op.regions = [parser.region(parser.bracketed("(", parser.argument))]
    if len(op.regions[0].arguments) == len(op.operands) - 1:  # `map` once had none for its out
        op.regions[0].arguments.append(out)


OPS = {
    **dict.fromkeys([*linalg.PRODUCTS, "linalg.contract"], _named(_product, (3,))),
    **dict.fromkeys(
        [linalg.FILL, "linalg.copy"], _named(lambda region: region.cast(*region.ins), (2,))
    ),
    **{f"linalg.{name}": _function(name) for name in _FUNCTIONS},
    ELEMENTWISE: _named(_elementwise, (2, 3, 4)),
    linalg.TRANSPOSE: _with_axes("permutation", operands=2),
    linalg.BROADCAST: _with_axes("dimensions", operands=2),
    linalg.REDUCE: _with_axes("dimensions", results=ANY_NUMBER[1:]),
    "linalg.map": _with_axes(None),
}
