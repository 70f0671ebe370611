"""The grammar of modules, functions and operations. Each op's own syntax is in its dialect."""

import difflib
from collections import ChainMap
from collections.abc import Mapping, Sequence

from attnladder.reference.ir.definition import OpDefinition, Role
from attnladder.reference.ir.errors import IRError
from attnladder.reference.ir.ssa import Block, Function, Op, Value
from attnladder.reference.ir.syntax.terms import TermParser
from attnladder.reference.ir.types import Type

_FUNCTIONS = ("func.func", "util.func")


class _UnknownOp(IRError):
    pass


class Parser(TermParser):
    def __init__(self, text: str, file: str, ops: Mapping[str, OpDefinition]) -> None:
        super().__init__(text, file)
        self.ops = ops
        self.values: ChainMap[str, Value] = ChainMap()

    def functions(self, closer: str = "") -> list[Function]:
        """Every function with a body, those in nested modules too. "" closes the file."""
        found = []
        while not self.accept(closer):
            if self.token.kind == "alias":
                name = self.take().text
                self.expect("=")
                self.aliases[name] = self.type() if name.startswith("!") else self.attribute()
            elif self.accept("module", "builtin.module"):
                if self.token.kind == "symbol":
                    self.take()
                self._skip_attributes()
                self.expect("{")
                with self.nested():
                    found += self.functions("}")
            elif self.at(*_FUNCTIONS):
                found += self._function()
            else:
                raise self.expected("a module, a function or an alias" + (closer and ", or '}'"))
            self._skip_location()
        return found

    def _function(self) -> list[Function]:
        location = self.location()
        self.take()
        self.accept("public", "private", "nested")
        name = self.take("symbol", "the function's name").text[1:].strip('"')
        arguments = self.bracketed("(", self._argument)
        result_types = []
        if self.accept("->"):
            result_types = self.bracketed("(", self._result) if self.at("(") else [self.type()]
        self._skip_attributes()
        if not self.at("{"):
            if self.cut_off and (self.token.text or any(each.name for each in arguments)):
                raise self.expected("the function's body")
            return []  # a declaration
        start = self.token.offset
        try:
            body = self.region(arguments)
        except _UnknownOp as unknown:
            error = IRError(*unknown.args)
            try:
                self.seek(start)
                self.skip_brackets()
            except IRError as broken:  # a file cut off inside an op's name is truncated, no more
                raise (broken if "truncated" in broken.reason else error) from None
            return [Function(name, location, Block(arguments), unreadable=error)]
        returned = [value.type for value in body.yielded]
        if not _same_types(returned, result_types):
            raise body.ops[-1].error(
                f"it returns ({_list(returned)}), but @{name} declares ({_list(result_types)})"
            )
        return [Function(name, location, body)]

    def _argument(self) -> Value:
        name = ""
        if self.token.kind == "value":
            name = self.take().text
            self.expect(":")
        argument = Value(self._result(), name)
        self._skip_location()
        return argument

    def _result(self) -> Type:
        type = self.type()
        self.dictionary()
        return type

    def _skip_attributes(self) -> None:
        if self.accept("attributes"):
            self.dictionary()

    def _skip_location(self) -> None:
        if self.accept("loc"):
            self.skip_brackets()

    def region(self, arguments: Sequence[Value] = ()) -> Block:
        """`{ ^bb0(%argument: type): ops }`. Its names are forgotten at the closing brace."""
        block, start = Block(list(arguments)), self.token.offset
        self.expect("{")
        if self.token.kind == "label" and not arguments:
            self.take()
            block.arguments = self.bracketed("(", self._argument) if self.at("(") else []
            self.expect(":")
        self.values = self.values.new_child()
        try:
            for argument in block.arguments:
                self._define(argument, start)
            with self.nested():
                while not block.ops or self.ops[block.ops[-1].name].role is not Role.TERMINATOR:
                    block.ops.append(self._op())
        finally:
            self.values = self.values.parents
        self.expect("}")
        return block

    def _define(self, value: Value, offset: int) -> None:
        if value.name in self.values:
            raise self.error(f"{value.name} is defined twice", offset)
        self.values[value.name] = value

    def _op(self) -> Op:
        start = self.token.offset
        names = []
        if self.token.kind == "value":
            names = [name for group in self.separated(self._result_names) for name in group]
            self.expect("=")
        if self.token.kind not in ("word", "string"):
            raise self.expected("an op" if names else "an op, or the `return` that ends a block")
        token = self.take()
        op = Op(token.text.strip('"'), self.location(token.offset))
        if op.name not in self.ops:
            similar = difflib.get_close_matches(op.name[:100], self.ops, n=1, cutoff=0.9)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            raise _UnknownOp(op.location, f"unknown op {op.name[:100]}{hint}")
        definition = self.ops[op.name]
        try:
            (_generic_form if token.kind == "string" else definition.syntax)(self, op)
            self._skip_location()
            if self.cut_off:  # before any complaint about what is left of the op
                raise self.expected("the rest of the function")
            definition.check(op)
            if len(names) not in (0, len(op.results)):
                raise ValueError(f"it has {len(op.results)} results but {len(names)} names")
        except IRError:
            raise
        except ValueError as error:
            raise op.error(str(error)) from None
        for name, value in zip(names, op.results, strict=False):
            value.name = name
            self._define(value, start)
        return op

    def _result_names(self) -> list[str]:
        """`%r` names one result, and `%r:2` names `%r` and `%r#1`."""
        name = self.take("value", "a result's name").text
        if not self.accept(":"):
            return [name]
        if len(self.token.text) > 3:
            raise self.expected("a count of results below 1000")
        count = int(self.take("integer", "a count of results").text)
        return [name, *(f"{name}#{index}" for index in range(1, count))]

    def operand(self) -> Value:
        token = self.take("value", "a value such as %0")
        name = token.text.removesuffix("#0")
        if name not in self.values:
            if self.token.kind == "end":
                raise self.expected("the rest of the op")
            raise self.error(f"{token.text} is not defined before this use", token.offset)
        return self.values[name]

    def operands(self) -> list[Value]:
        """`%a, %b` or `(%a, %b)`, perhaps none."""
        if self.at("("):
            return self.bracketed("(", self.operand)
        return self.separated(self.operand) if self.token.kind == "value" else []

    def attributes_into(self, op: Op) -> None:
        """`<{...}>` or `<...>`, then `{...}`. Each is optional."""
        if self.at("<"):
            for item in self.bracketed("<", lambda: self.dictionary() or dict([self.entry()])):
                op.attributes |= item
        op.attributes |= self.dictionary()

    def check_types(self, values: Sequence[Value], types: Sequence[Type]) -> None:
        """The text repeats each operand's type at each use. The two must agree."""
        if self.cut_off:
            raise self.expected("the rest of the function")
        if len(values) != len(types):
            raise ValueError(f"it has {len(values)} operands but {len(types)} types for them")
        for value, type in zip(values, types, strict=True):
            if not value.type.holds_same_values(type):
                raise ValueError(f"{value.name} is used as {type}, but it is {value.type}")

    def typed_operands(self) -> list[Value]:
        """`%a, %b : type, type`, perhaps none."""
        values = self.operands()
        if values:
            self.expect(":")
            self.check_types(values, self.types())
        return values


def _generic_form(parser: Parser, op: Op) -> None:
    """`"name"(operands) <{properties}> (regions) {attributes} : (types) -> (types)`"""
    op.operands = parser.bracketed("(", parser.operand)
    parser.attributes_into(op)
    if parser.at("("):
        op.regions = parser.bracketed("(", parser.region)
    op.attributes |= parser.dictionary()
    parser.expect(":")
    parser.check_types(op.operands, parser.bracketed("(", parser.type))
    parser.expect("->")
    for type in parser.types():
        op.add_result(type)


def _same_types(first: Sequence[Type], second: Sequence[Type]) -> bool:
    return len(first) == len(second) and all(map(Type.holds_same_values, first, second))


def _list(types: Sequence[Type]) -> str:
    return ", ".join(map(str, types))
