"""Tokens, made one at a time as the parser asks for them.

MLIR cannot be cut into tokens in advance: `0x16` is a number in one place and two strides in
another. So the parser may `rescan` from the current token with a pattern of its own.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from attnladder.reference.ir.errors import IRError, Location

MAX_CHARACTERS = 64 << 20
MAX_NESTING = 64

T = TypeVar("T")

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
SPACE = r"(?:[\s\ufeff\u200b]++|//[^\n]*+)"  # with byte-order marks and comments
_TOKEN = re.compile(
    rf"""{SPACE}*+(?a:
        (?P<value>%[\w$.-]+(?:\#\d+)?)
      | (?P<symbol>@(?:[\w$.]+|{STRING}))
      | (?P<label>\^[\w$.-]+)
      | (?P<mark>->|>=|<=|::|\{{-\#|[-+*=:,?|()\[\]{{}}<>])
      | (?P<alias>[\#!][\w$.]+)
      | (?P<hex>0x[0-9a-fA-F]+)
      | (?P<float>\d++(?:\.\d*(?:[eE][-+]?\d+)?|[eE][-+]?\d+))
      | (?P<integer>\d+)
      | (?P<word>[A-Za-z_][\w$.]*)
      | (?P<string>{STRING})
      | (?P<end>\Z)
      | (?P<stray>"[^\n]*|.))""",
    re.VERBOSE,
)
_STRAY = {
    '"': "this string is not closed; is the file truncated?",
    **dict.fromkeys("“”", 'this is a typographic quote; MLIR needs a plain "'),
    **dict.fromkeys("\ufffd\0", "this is not UTF-8 text; save the module as UTF-8"),
}
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Token(NamedTuple):
    kind: str  # the name of a group above
    text: str
    offset: int


class Lexer:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        one_byte_each = np.frombuffer(text.encode("latin-1", "replace"), np.uint8)
        self._newlines = np.flatnonzero(one_byte_each == ord("\n"))
        self.depth = self.deepest = 0
        self.enter(0, len(text))

    def enter(self, start: int, end: int) -> None:
        """Read this span as if it were the whole file."""
        self.end = start + len(self.text[start:end].rstrip())
        self.seek(start)

    def seek(self, offset: int) -> None:
        """Make the first token at or after `offset` the current one."""
        self.consumed = offset
        match = _TOKEN.match(self.text, offset, self.end)
        assert match  # any character is at least a stray one
        kind = str(match.lastgroup)
        self.token = Token(kind, match[kind], match.start(kind))

    def location(self, offset: int | None = None) -> Location:
        offset = self.token.offset if offset is None else offset
        line = int(self._newlines.searchsorted(offset))
        return Location(
            self.file, line + 1, offset - (int(self._newlines[line - 1]) if line else -1)
        )

    def error(self, reason: str, offset: int | None = None) -> IRError:
        return IRError(self.location(offset), reason)

    @property
    def cut_off(self) -> bool:
        """Whether the text ends at the current token, or perhaps in the middle of it."""
        return self.token.offset + len(self.token.text) >= self.end and not self.at("}")

    def expected(self, what: str) -> IRError:
        kind, text, _ = self.token
        if text[:1] in _STRAY and kind == "stray":
            return self.error(_STRAY[text[0]])
        if self.cut_off:
            return self.error(f"expected {what}, but the file ends here; is it truncated?")
        if kind == "stray":
            return self.error(f"unexpected {text!r}; expected {what}")
        return self.error(f"expected {what}, found {text[:40]!r}")

    def take(self, kind: str | None = None, what: str = "") -> Token:
        token = self.token
        if kind not in (None, token.kind):
            raise self.expected(what)
        self.seek(token.offset + len(token.text))
        return token

    def at(self, *texts: str) -> bool:
        return self.token.text in texts

    def accept(self, *texts: str) -> bool:
        if found := self.token.text in texts:
            self.take()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(repr(text))

    def ahead(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.token.offset, self.end)

    def rescan(self, pattern: re.Pattern[str]) -> str:
        """Consume what `pattern` matches from the start of the current token, if anything."""
        match = self.ahead(pattern)
        if match is None:
            return ""
        self.seek(match.end())
        return match.group()

    def string(self) -> str:
        return unquoted(self.take("string", "a string").text)

    def symbol(self) -> str:
        """The name in `@name` or `@"name"`."""
        return unquoted(self.take("symbol", "a name such as @main").text[1:])

    def separated(self, item: Callable[[], T]) -> list[T]:
        """`item, item, ...`, at least one."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def bracketed(self, opener: str, item: Callable[[], T]) -> list[T]:
        """`(item, ...)` in any kind of bracket, perhaps empty."""
        with self.nested():
            self.expect(opener)
            items = [] if self.at(CLOSERS[opener]) else self.separated(item)
            self.expect(CLOSERS[opener])
        return items

    def skip_brackets(self) -> None:
        """Pass over the bracket at the current token and all that it holds."""
        if (opener := self.token.text) not in CLOSERS:
            raise self.expected("a bracket")
        self.take()
        depth = 1
        while depth:
            if self.token.kind == "end":
                raise self.expected(repr(CLOSERS[opener]))
            text = self.take().text
            depth += (text == opener) - (text == CLOSERS[opener])

    def skip_location(self) -> None:
        if self.accept("loc"):
            self.skip_brackets()

    def reach(self, levels: int) -> None:
        """Note that what stands here goes `levels` deeper."""
        if self.depth + levels > MAX_NESTING:
            raise self.error(f"this is nested more than {MAX_NESTING} deep")
        self.deepest = max(self.deepest, self.depth + levels)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.reach(1)
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1


def unquoted(text: str) -> str:
    """A bare name as it is, and a string without its quotes and escapes, which stand for bytes."""
    if not text.startswith('"'):
        return text

    def byte(escape: re.Match[bytes]) -> bytes:
        code = escape[1]
        return bytes([int(code, 16)]) if code[1:] else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(byte, text[1:-1].encode(errors="replace")).decode(errors="surrogateescape")
