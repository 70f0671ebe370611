"""The grammar of types and attributes."""

import re
from typing import Any

from attnladder.reference.ir.attributes import AffineMap, Constant, Opaque
from attnladder.reference.ir.syntax.lexer import Lexer
from attnladder.reference.ir.syntax.literals import Nested, dense_array
from attnladder.reference.ir.types import Type

MAX_RANK = 32
_SIZES = re.compile(r"(?:(?:[0-9]{1,18}|\?)\s*x\s*)+")
_STRIDES = re.compile(r"[0-9]{1,18}(?:\s*x\s*[0-9]{1,18})*")
_NUMBERS = ("integer", "float", "hex")


class TermParser(Lexer):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.aliases: dict[str, Any] = {}

    def type(self) -> Type:
        start = self.token.offset
        if self.token.kind == "alias" and isinstance(self.aliases.get(self.token.text), Type):
            aliased: Type = self.aliases[self.take().text]
            return aliased
        unranked = self.text.startswith("tensor<*", start)
        if not unranked and self.accept("tensor"):
            return self._shaped(strided=False)
        if self.accept("!migraphx.shaped") or self.at("<"):  # its ops drop the prefix
            return self._shaped(strided=True)
        if self.token.kind != "word" and not self.token.text.startswith("!"):
            raise self.expected("a type")
        return Type(self._name_and_body(start))

    def _shaped(self, *, strided: bool) -> Type:
        start = self.token.offset
        self.expect("<")
        sizes = re.findall(r"\d+|\?", self.rescan(_SIZES))
        if len(sizes) > MAX_RANK:
            raise self.error(f"this type has more than {MAX_RANK} axes", start)
        shape = tuple(None if size == "?" else int(size) for size in sizes)
        element = self.take("word", "a size or an element type").text
        strides = None
        if strided:
            found = self.rescan(_STRIDES) if self.accept(",") else ""
            strides = tuple(map(int, re.findall(r"\d+", found)))
        elif self.accept(","):
            self.attribute()  # an encoding places the elements in memory, and changes no value
        self.expect(">")
        if strides is not None and len(strides) != len(shape):
            raise self.error(f"this type has {len(shape)} axes but {len(strides)} strides", start)
        return Type(element, shape, is_tensor=True, strides=strides)

    def types(self) -> list[Type]:
        """`a, b` or `(a, b)`."""
        return self.bracketed("(", self.type) if self.at("(") else self.separated(self.type)

    def _name_and_body(self, start: int) -> str:
        self.take()
        if self.at("<") and self.token.offset == self.consumed:
            self.skip_brackets()
        return self.text[start : self.consumed]

    def dictionary(self) -> dict[str, Any]:
        """`{name = attribute, flag}`, if there is one."""
        return dict(self.bracketed("{", self.entry)) if self.at("{") else {}

    def entry(self) -> tuple[str, Any]:
        if self.token.kind not in ("word", "string"):
            raise self.expected("an attribute's name")
        name = self.take().text.strip('"')
        return name, self.attribute() if self.accept("=") else True

    def attribute(self) -> Any:
        kind, text, start = self.token
        if text == "[":
            return self.bracketed("[", self.attribute)
        if text == "{":
            return self.dictionary()
        if kind == "string":
            return self.take().text[1:-1]
        if kind in _NUMBERS or text in ("-", "true", "false"):
            return self._number()
        if self.accept("dense"):
            return self._dense(start)
        if self.accept("affine_map"):
            return self._affine_map()
        if text == "dense_resource":
            raise self.error("this constant's data is not in the text; print it without eliding")
        if text in self.aliases:
            return self.aliases[self.take().text]
        if self.accept("loc"):
            self.skip_brackets()
        elif kind in ("word", "alias", "symbol"):
            self._name_and_body(start)
            while self.accept(":"):  # @outer::@inner, or a type
                if self.accept(":"):
                    self.take("symbol", "a symbol")
                else:
                    self.type()
        else:
            raise self.expected("an attribute")
        return Opaque(self.text[start : self.consumed])

    def _scalar(self) -> str:
        sign = "-" if self.accept("-") else ""
        if self.token.kind not in _NUMBERS and (sign or not self.at("true", "false")):
            raise self.expected("a number")
        if len(self.token.text) > 400:
            raise self.error("this number has more than 400 digits")
        return sign + self.take().text

    def _number(self) -> Any:
        start = self.token.offset
        text = self._scalar()
        if self.accept(":"):
            return self._constant(text, self.type(), start)
        if text.isalpha():
            return text == "true"
        if "0x" in text:
            return int(text, 16)
        return int(text) if text.lstrip("-").isdigit() else float(text)

    def _elements(self) -> Nested:
        return self.bracketed("[", self._elements) if self.at("[") else self._scalar()

    def _dense(self, start: int) -> Constant:
        self.expect("<")
        literal = self.take().text if self.token.kind == "string" else self._elements()
        self.expect(">")
        self.expect(":")
        return self._constant(literal, self.type(), start)

    def _constant(self, literal: Nested, type: Type, start: int) -> Constant:
        try:
            return Constant(dense_array(literal, type), type)
        except ValueError as error:
            if self.cut_off:
                raise self.expected("the rest of the constant") from None
            raise self.error(str(error), start) from None

    def _affine_map(self) -> AffineMap | Opaque:
        start = self.token.offset
        self.expect("<")
        loops = self.bracketed("(", lambda: self.take("word", "a loop's name").text)
        results: list[int | None] = []
        if self.accept("->") and self.accept("("):
            while self.at("0", *loops):
                name = self.take().text
                results.append(None if name == "0" else loops.index(name))
                if not self.accept(","):
                    break
            if self.accept(")"):
                self.expect(">")
                return AffineMap(len(loops), tuple(results))
        self.seek(start)  # it has symbols or arithmetic, which matter only if an op needs it
        self.skip_brackets()
        return Opaque("affine_map" + self.text[start : self.consumed])
