"""Passing over an op whose grammar we do not know.

Nothing marks the end of an op in custom form. It ends where another starts, outside any bracket,
or where the bracket around it closes.
"""

import re
from collections.abc import Callable, Container

from attnladder.reference.ir.text.dense_parser import ELEMENTS
from attnladder.reference.ir.text.lexer import CLOSERS, Lexer

_BARE = ("return", "call", "module", "unrealized_conversion_cast")  # ops whose dialect is implied
_NAME = (
    rf'(?:"\w++\.[\w.$]++"(?=\s*\()|[a-z]\w*+\.[\w.$]++(?!\s*=)|(?:{"|".join(_BARE)})\b(?!\s*=))'
)
OP_NAME = re.compile(_NAME)
_RESULTS = re.compile(rf"(?:%[\w$.-]++(?::\d++)?\s*+,\s*+)*+%[\w$.-]++(?::\d++)?\s*+=\s*+{_NAME}")
_ALIAS = re.compile(r"[#!][\w$.]++\s*+=")


def skip_op(lexer: Lexer, known: Container[str], inside: Callable[[], bool] | None = None) -> None:
    """From the op's name to its end. `inside` may read what it meets in the op's brackets."""
    previous = lexer.take().text
    closers: list[str] = []
    while closers or not _ends_here(lexer, known, previous):
        if lexer.token.kind == "end" or (lexer.at(")", "]", "}") and not lexer.at(closers[-1])):
            raise lexer.expected(repr(closers[-1]))
        if closers and inside and inside():
            continue
        previous = lexer.take().text
        if previous == "dense" and lexer.accept("<"):
            lexer.rescan(ELEMENTS)
        elif previous in ("(", "[", "{"):
            closers.append(CLOSERS[previous])
            lexer.reach(len(closers))
        elif previous in (")", "]", "}"):
            closers.pop()


def _ends_here(lexer: Lexer, known: Container[str], previous: str) -> bool:
    kind, text, offset = lexer.token
    if kind in ("end", "label") or text in (")", "]", "}", "{-#"):
        return True
    if previous in (",", "=", "<", "->", ":"):
        return False
    if kind == "value":
        return lexer.ahead(_RESULTS) is not None
    if kind == "alias":
        return lexer.ahead(_ALIAS) is not None
    starts_a_line = "\n" in lexer.text[lexer.consumed : offset]
    is_known = text.strip('"') in known or text in _BARE
    return (starts_a_line or is_known) and lexer.ahead(OP_NAME) is not None
