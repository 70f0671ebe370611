"""The grammar of a file: aliases, modules, and the functions and globals in them.

A function that cannot be read spoils only itself, and any other fault only its section.
"""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from attnladder.reference.ir.core.ssa import Function, Op
from attnladder.reference.ir.errors import IRError, UnsupportedIR
from attnladder.reference.ir.modules import function_parser
from attnladder.reference.ir.modules.op_parser import OpParser
from attnladder.reference.ir.ops.definition import OpDefinition
from attnladder.reference.ir.text import sections
from attnladder.reference.ir.text.lexer import STRING, unquoted
from attnladder.reference.ir.text.skipping import OP_NAME, skip_op

_MODULES = ("module", "builtin.module")
_NAME = rf"({STRING}|[\w$.]++)"
_SYMBOL = re.compile(rf"\S++\s++(?:\w++\s++){{0,3}}@{_NAME}")
_GENERIC_SYMBOL = re.compile(rf"sym_name\s*+=\s*+{_NAME}")
_STORED = re.compile(rf"global\.store[^@\n]{{0,200}}+@{_NAME}")
_RESOURCES = re.compile(r"\{-#.*?#-\}", re.DOTALL)


@dataclass(eq=False)
class Entry:
    """A function or a global, or why it cannot be read."""

    name: str
    content: Function | Op | IRError
    span: sections.Span
    scope: "ChainMap[str, Entry]"  # the symbols of its module, then of those around it
    is_function: bool = True


class ModuleParser(OpParser):
    def __init__(self, text: str, file: str, ops: Mapping[str, OpDefinition]) -> None:
        text, self._sections = sections.sections(sections.cleaned(text))
        super().__init__(text, file, ops)
        self._entries: list[Entry] = []
        self._scope: ChainMap[str, Entry] = ChainMap()

    def entries(self) -> list[Entry]:
        """All of them, in the order of the text. A broken section is one without a name."""
        # A comment that only looks like a separator must not hide a callee.
        anywhere: dict[str, Entry] = {}
        for span in self._sections:
            self.enter(*span)
            self._scope, first = ChainMap({}, anywhere), len(self._entries)
            try:
                while self.token.kind != "end":
                    self._item()
            except IRError as error:
                self._spoil(self._entries[first:], error, span)
        anywhere |= {entry.name: entry for entry in reversed(self._entries)}
        return self._entries

    def _spoil(self, entries: list[Entry], error: IRError, span: sections.Span) -> None:
        # A brace too many ends a function early, and what goes wrong after that is not the cause.
        if entries and type(entries[-1].content) is IRError:
            error = entries[-1].content
        for entry in entries:
            if type(entry.content) is not IRError:
                entry.content = error
        self._entries.append(Entry("", error, span, self._scope))

    def _item(self) -> None:
        if self.token.kind == "alias":
            self.define_alias()
        elif self.at("{-#"):  # resources, which their constants have looked up already
            if not self.rescan(_RESOURCES):
                raise self.error("these resources are not closed; is the file truncated?")
        elif not self._module_or_function():
            if self.cut_off or not self.ahead(OP_NAME):
                raise self.expected(
                    "a module, a function or an alias" + ", or '}'" * bool(self.depth)
                )
            self._symbol(is_function=False)

    def _module_or_function(self) -> bool:
        if not self.ahead(OP_NAME):
            return False
        if self.op_name in _MODULES:
            self._module()
        elif self.op_name in function_parser.KINDS:
            self._symbol(is_function=True)
        else:
            return False
        return True

    def _module(self) -> None:
        """Its name and attributes say nothing about the numbers, and are not kept."""
        is_generic = self.take().kind == "string"
        if is_generic:
            self.expect("(")
            self.expect(")")
            if self.at("<"):
                self.skip_brackets()
            self.expect("(")
        elif self.token.kind == "symbol":
            self.take()
        if self.accept("attributes"):
            self.skip_brackets()
        self.expect("{")
        if self.token.kind == "label":
            self.take()
            self.expect(":")
        self._scope = self._scope.new_child()
        with self.nested():
            while not self.accept("}"):
                self._item()
        self._scope = self._scope.parents
        if is_generic:
            self.expect(")")
            if self.at("{"):
                self.skip_brackets()
            self.expect(":")
            self.attribute()
        self.skip_location()

    def _symbol(self, *, is_function: bool) -> None:
        """A function, a global, or an op that we do not know, which may hold modules."""
        start, is_initializer = self.token.offset, self.op_name == function_parser.INITIALIZER
        content: Function | Op | IRError
        try:
            if is_function:
                content = function_parser.function(self)
            elif is_initializer:
                content = function_parser.initializer(self)
            else:
                content = self.op()
                if self.unsupported:
                    raise self.unsupported
        except IRError as error:
            content = error.with_traceback(None)
            self._skip(start, content, is_function)
        named = _SYMBOL.match(self.text, start, self.consumed) or _GENERIC_SYMBOL.search(
            self.text, start, self.consumed
        )
        name = unquoted(named[1]) if named else ""
        if isinstance(content, Function):
            name = content.name
        entry = Entry(name, content, (start, self.consumed), self._scope, is_function)
        self._entries.append(entry)
        self._scope.maps[0].setdefault(name, entry)
        if is_initializer and isinstance(content, Function):  # it takes the place of its global
            self._scope[name] = entry
        elif isinstance(content, IRError) and not is_function:
            for stored in _STORED.finditer(self.text, *entry.span):
                self._scope[unquoted(stored[1])] = entry

    def _skip(self, start: int, error: IRError, is_function: bool) -> None:
        self.seek(start)
        try:
            with self.nested():
                skip_op(
                    self, function_parser.KINDS, None if is_function else self._module_or_function
                )
        except IRError as unbalanced:
            raise (unbalanced if isinstance(error, UnsupportedIR) else error) from None
