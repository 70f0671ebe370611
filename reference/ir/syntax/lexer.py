"""Tokens, made one at a time as the parser asks for them.

MLIR cannot be cut into tokens in advance: `0x16` is a number in one place and two strides in
another. So the parser may `rescan` from the current token with a pattern of its own.
"""

import bisect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from attnladder.reference.ir.errors import IRError, Location

MAX_NESTING = 64

T = TypeVar("T")

# Space, a byte-order mark, comments, and the Markdown fence around a pasted module.
_IGNORED = re.compile(r"(?:[\s\ufeff]+|//[^\n]*|```[^\n]*)*+")
_TOKEN = re.compile(
    r"""(?P<value>%[\w$.-]+(?:\#\d+)?)
      | (?P<symbol>@(?:[\w$.]+|"[^"\n]*"))
      | (?P<label>\^[\w$.-]+)
      | (?P<alias>[\#!][\w$.]+)
      | (?P<hex>0x[0-9a-fA-F]+)
      | (?P<float>\d+(?:\.\d*(?:[eE][-+]?\d+)?|[eE][-+]?\d+))
      | (?P<integer>\d+)
      | (?P<word>[A-Za-z_][\w$.]*)
      | (?P<string>"(?:[^"\\\n]++|\\.)*+")
      | (?P<mark>->|>=|[-+*=:,?|()\[\]{}<>])
      | (?P<end>\Z)""",
    re.VERBOSE | re.ASCII,
)
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")  # in IR that was saved from a log
_STRAY = {
    '"': "this string is not closed; is the file truncated?",
    **dict.fromkeys(
        "\ufffd\0", "this is not UTF-8 text; save the module as UTF-8, not as bytecode"
    ),
}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Token(NamedTuple):
    kind: str  # the name of a group above
    text: str
    offset: int


class Lexer:
    def __init__(self, text: str, file: str) -> None:
        self.text = re.sub(r"\r\n?", "\n", _TERMINAL_COLOUR.sub("", text))
        self.file = file
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", self.text))]
        self._end = len(self.text.rstrip())
        self._depth = 0
        self.seek(0)

    def seek(self, offset: int) -> None:
        """Make the first token at or after `offset` the current one."""
        self.consumed = offset
        ignored = _IGNORED.match(self.text, offset)
        start = ignored.end() if ignored else offset
        match = _TOKEN.match(self.text, start)
        if match is None:
            if start + 1 == self._end and self.text[start] in '%@^#!/"':
                raise self.error("the file ends here; is it truncated?", start)
            found = self.text[start]
            raise self.error(_STRAY.get(found, f"unexpected {found!r}"), start)
        self.token = Token(str(match.lastgroup), match.group(), start)

    def location(self, offset: int | None = None) -> Location:
        offset = self.token.offset if offset is None else offset
        line = bisect.bisect_right(self._line_starts, offset)
        return Location(self.file, line, offset - self._line_starts[line - 1] + 1)

    def error(self, reason: str, offset: int | None = None) -> IRError:
        return IRError(self.location(offset), reason)

    @property
    def cut_off(self) -> bool:
        """Whether the text ends at the current token, or perhaps in the middle of it."""
        return self.token.offset + len(self.token.text) >= self._end and not self.at("}")

    def expected(self, what: str) -> IRError:
        if self.cut_off:
            return self.error(f"expected {what}, but the file ends here; is it truncated?")
        return self.error(f"expected {what}, found {self.token.text[:40]!r}")

    def take(self, kind: str | None = None, what: str = "") -> Token:
        token = self.token
        if kind not in (None, token.kind):
            raise self.expected(what)
        self.seek(token.offset + len(token.text))
        return token

    def at(self, *texts: str) -> bool:
        return self.token.text in texts

    def accept(self, *texts: str) -> bool:
        if found := self.at(*texts):
            self.take()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(repr(text))

    def rescan(self, pattern: re.Pattern[str]) -> str:
        """Consume what `pattern` matches from the start of the current token, if anything."""
        match = pattern.match(self.text, self.token.offset)
        if match is None:
            return ""
        self.seek(match.end())
        return match.group()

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
            items = [] if self.at(_CLOSERS[opener]) else self.separated(item)
            self.expect(_CLOSERS[opener])
        return items

    def skip_brackets(self) -> None:
        """Pass over the bracket at the current token and all that it holds."""
        opener = self.take().text
        depth = 1
        while depth:
            if self.token.kind == "end":
                raise self.expected(repr(_CLOSERS[opener]))
            text = self.take().text
            depth += (text == opener) - (text == _CLOSERS[opener])

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth >= MAX_NESTING:
            raise self.error(f"this is nested more than {MAX_NESTING} deep")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
