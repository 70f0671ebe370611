"""The grammar of types, and the aliases that stand for types and attributes."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from attnladder.reference.ir.core.types import SHAPED, TOSA_SHAPE, Type
from attnladder.reference.ir.errors import UnsupportedIR
from attnladder.reference.ir.text.lexer import MAX_CHARACTERS, SPACE, STRING, Lexer

MAX_RANK = 32
_SIZES = re.compile(r"(?:(?:[0-9]{1,18}|\?)\s*x\s*)++")
_UNRANKED = re.compile(r"\*\s*x")
_STRIDES = re.compile(r"(?:[0-9]{1,18}|\?)(?:\s*x\s*(?:[0-9]{1,18}|\?))*+")
_FIXED_VECTOR = re.compile(r"vector\s*<[\dx\s]*+(?!\[)")
_SIMPLE_TYPE = re.compile(r"(?:tensor|!migraphx\.shaped)?<[\w?, ]{1,200}+>")
_TO_RESPELL = re.compile(rf"{STRING}?|(?P<space>{SPACE}++)|(?P<alias>[#!][\w$.]++(?!<))")


class Alias(NamedTuple):
    value: Any
    text: str  # with the aliases in it spelled out
    depth: int
    unsupported: UnsupportedIR | None


class TypeParser(Lexer, ABC):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.aliases: dict[str, Alias] = {}
        # A constant that we cannot read is carried as text. This is why, should an op need it.
        self.unsupported: UnsupportedIR | None = None
        self._spelled_out = 0
        self._seen: dict[str, Type] = {}

    def type(self) -> Type:
        """Most of a module is the same few types, so each spelling is read once."""
        simple = self.ahead(_SIMPLE_TYPE)
        if simple is None:
            return self._any_type()
        if simple[0] in self._seen:
            self.seek(simple.end())
        else:
            self._seen[simple[0]] = self._any_type()
        return self._seen[simple[0]]

    def _any_type(self) -> Type:
        kind, text, start = self.token
        if text in ("tensor", SHAPED, "<") or self.ahead(_FIXED_VECTOR):
            self.accept("tensor", SHAPED, "vector")  # `migraphx`'s ops drop their prefix
            with self.nested():
                return self._shaped(SHAPED if text == "<" else text)
        if self.accept(TOSA_SHAPE):
            self.expect("<")
            if self.token.kind != "integer" or len(self.token.text) > 3:
                raise self.expected("a rank")
            rank = int(self.take().text)
            self.expect(">")
            return Type("index", (rank,), is_tensor=True, container=TOSA_SHAPE)
        if kind != "word" and not (kind == "alias" and text.startswith("!")):
            raise self.expected("a type")
        if self.at_alias:
            aliased: Type = self.aliased()
            return aliased
        return Type(self.name_and_body(start))

    def _shaped(self, container: str) -> Type:
        start = self.token.offset
        self.expect("<")
        ranked = container != "tensor" or not self.rescan(_UNRANKED)
        shape = _numbers(self.rescan(_SIZES)) if ranked else ()
        if len(shape) > MAX_RANK:
            raise self.error(f"this type has more than {MAX_RANK} axes", start)
        if self.token.kind not in ("word", "alias"):
            raise self.expected("a size or an element type")
        element = self.type().text
        if container == SHAPED:
            strides = _numbers(self.rescan(_STRIDES)) if self.accept(",") else ()
            self.expect(">")
            if len(strides) != len(shape):
                reason = f"this type has {len(shape)} axes but {len(strides)} strides"
                raise self.error(reason, start)
            known = tuple(stride for stride in strides if stride is not None)
            if known != strides:
                return Type(SHAPED + self.spelling(start).removeprefix(SHAPED))
            return Type(element, shape, is_tensor=True, strides=known)
        encoding = ""
        if container == "tensor" and self.accept(","):
            start = self.token.offset
            self.attribute()
            encoding = self.spelling(start)
        self.expect(">")
        return Type(element, shape, True, encoding=encoding, ranked=ranked, container=container)

    @abstractmethod
    def attribute(self) -> Any:
        """Types and attributes hold each other. `AttributeParser` adds the other half."""

    def types(self) -> list[Type]:
        """`a, b` or `(a, b)`."""
        return self.bracketed("(", self.type) if self.at("(") else self.separated(self.type)

    def name_and_body(self, start: int) -> str:
        """`name` or `name<anything>`, as text."""
        name = self.take().text
        if not self.at("<") or self.token.offset > self.consumed:
            return name
        self.skip_brackets()
        return self.spelling(start)

    @property
    def at_alias(self) -> bool:
        """Whether this `#name` or `!name` is the file's own. A dialect's has a dot or a body."""
        kind, text, start = self.token
        return (
            kind == "alias" and "." not in text and not self.text.startswith("<", start + len(text))
        )

    def aliased(self) -> Any:
        alias = self._use(self.token.text, self.token.offset)
        self.reach(alias.depth)
        self.unsupported = self.unsupported or alias.unsupported
        self.take()
        return alias.value

    def _use(self, name: str, offset: int) -> Alias:
        if name not in self.aliases:
            if self.cut_off:
                raise self.expected("an alias that is defined")
            raise self.error(f"{name} is not defined; its line belongs above the module", offset)
        alias = self.aliases[name]
        self.spell_out(len(alias.text), offset)
        return alias

    def spell_out(self, characters: int, offset: int) -> None:
        """Count the text that a name stands for. Aliases of aliases can double with each line."""
        self._spelled_out += characters
        if self._spelled_out > MAX_CHARACTERS:
            limit = f"the limit of {MAX_CHARACTERS >> 20} MiB"
            raise self.error(f"with its aliases spelled out, the text is over {limit}", offset)

    def spelling(self, start: int) -> str:
        """What has been read since `start`, on one line, with its aliases spelled out."""

        def respell(match: re.Match[str]) -> str:
            if match["alias"] in self.aliases:
                return self._use(match["alias"], start).text
            return " " if match["space"] else match.group()

        return _TO_RESPELL.sub(respell, self.text[start : self.consumed])


def _numbers(text: str) -> tuple[int | None, ...]:
    return tuple(None if each == "?" else int(each) for each in re.findall(r"\d+|\?", text))
