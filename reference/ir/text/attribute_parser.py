"""The grammar of attributes."""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.core.formats import Array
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
from attnladder.reference.ir.core.types import ELEMENT_DTYPES, Type
from attnladder.reference.ir.errors import IRError, Unsupported, UnsupportedIR
from attnladder.reference.ir.text import dense_parser
from attnladder.reference.ir.text.lexer import STRING, unquoted
from attnladder.reference.ir.text.map_parser import affine_map
from attnladder.reference.ir.text.type_parser import Alias, TypeParser

_NUMBERS = ("integer", "float", "hex")
_RESOURCE = re.compile(
    rf'[{{,]\s*+({STRING}|[\w$.]++)\s*+:\s*+"0x[0-9a-fA-F]{{8}}((?:[0-9a-fA-F]{{2}})*+)"'
)  # the first four bytes give an alignment


class AttributeParser(TypeParser):
    def define_alias(self) -> None:
        """`#name = attribute` or `!name = type`"""
        name = self.take().text
        self.expect("=")
        start, self.deepest, self.unsupported = self.token.offset, self.depth, None
        if self.at("loc"):  # these refer to each other, and none is kept
            self.aliases[name] = Alias(self.attribute(), "loc(unknown)", 0, None)
            return
        value = self.type() if name.startswith("!") else self.attribute()
        if isinstance(value, AffineMap | ComputedMap):
            value = replace(value, alias=name)
        depth = self.deepest - self.depth
        self.aliases[name] = Alias(value, self.spelling(start), depth, self.unsupported)

    def dictionary(self) -> dict[str, Any]:
        """`{name = attribute, flag}`, if there is one."""
        start = self.token.offset
        entries = self.bracketed("{", self.entry) if self.at("{") else []
        if len(found := dict(entries)) < len(entries):
            raise self.error("this dictionary has two entries of the same name", start)
        return found

    def entry(self) -> tuple[str, Any]:
        if self.token.kind not in ("word", "string"):
            raise self.expected("an attribute's name")
        name = unquoted(self.take().text)
        return name, self.attribute() if self.accept("=") else UNIT

    def attribute(self) -> Any:
        kind, text, start = self.token
        if text == "[":
            return self.bracketed("[", self.attribute)
        if text == "{":
            return self.dictionary()
        if kind in _NUMBERS or text in ("-", "true", "false"):
            return self._typed_number()
        if self.at_alias:
            return self.aliased()
        if self.accept("dense", "dense_resource"):
            return self._dense(start) if text == "dense" else self._resource(start)
        if self.accept("array"):
            return self._array()
        if self.accept("affine_map"):
            return affine_map(self)
        if text == "(":
            return self._function_type()
        if text in ELEMENT_DTYPES or text in ("tensor", "vector") or text.startswith("!"):
            return self.type()
        if kind == "symbol":
            return self._symbol_reference(start)
        if text == "loc":
            self.skip_location()
            return Opaque("loc(unknown)")
        if kind == "string":
            return self.string()
        if kind not in ("word", "alias"):
            raise self.expected("an attribute")
        return self._opaque(start)

    def _opaque(self, start: int) -> Opaque:
        name = self.token.text
        self.name_and_body(start)
        if name == "distinct":  # distinct[0]<attribute>
            self.skip_brackets()
            self.skip_brackets()
        elif self.accept(":"):
            self.type()
        opaque = Opaque(self.spelling(start))
        if name == "opaque":  # how MLIR once elided a constant
            self._cannot_read(dense_parser.NO_DATA, start)
        elif name in ("sparse", "#stream.parameter.named", "#flow.parameter.named"):
            self._cannot_read(f"a constant must be `dense<...>`; {name} is not supported", start)
        return opaque

    def _symbol_reference(self, start: int) -> Symbol | Opaque:
        name = self.symbol()
        if not self.at("::"):
            return Symbol(name)
        while self.accept("::"):
            self.symbol()
        return Opaque(self.spelling(start))

    def _function_type(self) -> FunctionType:
        arguments = self.bracketed("(", self.type)
        self.expect("->")
        results = self.bracketed("(", self.type) if self.at("(") else [self.type()]
        return FunctionType(tuple(arguments), tuple(results))

    def _digits(self) -> str:
        sign = "-" if self.accept("-") else ""
        if self.token.kind not in _NUMBERS and (sign or not self.at("true", "false")):
            raise self.expected("a number")
        if len(self.token.text) > dense_parser.MAX_DIGITS:
            raise self.error(f"this number has more than {dense_parser.MAX_DIGITS} digits")
        return sign + self.take().text

    def _number(self, text: str, start: int) -> bool | int | float:
        if text.isalpha():
            return text == "true"
        if "0x" in text or text.lstrip("-").isdigit():
            integer = int(text, 16 if "0x" in text else 10)
            if -(2**63) <= integer < 2**64:
                return integer
        elif math.isfinite(float(text)):
            return float(text)
        raise self.error(f"{text[:40]} does not fit in 64 bits", start)

    def integer(self) -> int:
        """An integer with no type after it."""
        start = self.token.offset
        number = self._number(self._digits(), start)
        if type(number) is not int:
            raise self.error(f"expected an integer, found {number}", start)
        return number

    def _typed_number(self) -> Any:
        start = self.token.offset
        text = self._digits()
        if not self.at(":"):
            return self._number(text, start)
        return self._constant(lambda type: dense_parser.dense_array(text, type), start)

    def _array(self) -> DenseArray:
        self.expect("<")
        element = self.take("word", "an element type").text
        start = self.token.offset
        texts = self.separated(self._digits) if self.accept(":") else []
        self.expect(">")
        try:
            type = Type(element, (len(texts),), is_tensor=True)
            return DenseArray(
                element, dense_parser.dense_array(f"[{','.join(texts)}]", type).tolist()
            )
        except AttnladderError as error:
            raise self.error(str(error), start) from None

    def _dense(self, start: int) -> Constant | Opaque:
        self.expect("<")
        literal = (
            self.take().text if self.token.kind == "string" else self.rescan(dense_parser.ELEMENTS)
        )
        self.expect(">")
        return self._constant(lambda type: dense_parser.dense_array(literal, type), start)

    def _resource(self, start: int) -> Constant | Opaque:
        """`dense_resource<name>`, whose bytes stand under `dialect_resources` after the module."""
        self.expect("<")
        blobs = self._resources.get(self.entry()[0], [])
        self.expect(">")

        def read(type: Type) -> Array:
            following = bisect.bisect(blobs, (start, start))
            if following == len(blobs) or blobs[following][0] > self.end:
                raise Unsupported(dense_parser.NO_DATA)
            begin, end = blobs[following]
            self.spell_out(end - begin, start)
            return dense_parser.from_bytes(bytes.fromhex(self.text[begin:end]), type)

        return self._constant(read, start)

    @cached_property
    def _resources(self) -> dict[str, list[tuple[int, int]]]:
        spans = defaultdict(list)
        for match in _RESOURCE.finditer(self.text):
            spans[unquoted(match[1])].append(match.span(2))
        return spans

    def _constant(self, read: Callable[[Type], Array], start: int) -> Constant | Opaque:
        self.expect(":")
        type = self.type()
        try:
            return Constant(read(type), type)
        except IRError:
            raise
        except Unsupported as error:
            self._cannot_read(str(error), start)
            return Opaque(self.spelling(start))
        except AttnladderError as error:
            raise self.error(str(error), start) from None

    def _cannot_read(self, reason: str, start: int) -> None:
        self.unsupported = self.unsupported or UnsupportedIR(self.location(start), reason)
