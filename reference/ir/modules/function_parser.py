"""The grammar of `func.func`, `util.func` and `util.initializer`, in custom and in generic form."""

from typing import Any

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.ir.core.attributes import GLOBAL, FunctionType
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value
from attnladder.reference.ir.core.types import Type, same_types, types_text
from attnladder.reference.ir.errors import IRError, UnsupportedIR
from attnladder.reference.ir.modules.op_parser import OpParser
from attnladder.reference.ir.text import forms

KINDS = ("func.func", "util.func")
INITIALIZER = "util.initializer"
VISIBILITY, ARGUMENT_ATTRIBUTES, RESULT_ATTRIBUTES = "sym_visibility", "arg_attrs", "res_attrs"


def function(parser: OpParser) -> Function:
    found = Function("", parser.location(), Block(), kind=parser.op_name)
    parser.start_function()
    (_generic_form if parser.take().kind == "string" else _custom_form)(parser, found)
    parser.skip_location()
    if found.body.ops:
        _check_return(found)
        _check_effects(parser, found)
    return found


def initializer(parser: OpParser) -> Function:
    """As a function that has the name of the one global that it stores, and returns its value."""
    op = Op(INITIALIZER, parser.location())
    parser.start_function()
    if parser.take().kind == "string":
        _read_generic(parser, op)
    else:
        if parser.accept("attributes"):
            parser.dictionary()
        op.regions = [parser.region()]
    parser.skip_location()
    for each in parser.left_out:
        if each.stores:
            raise each.reason
    if len(op.regions) != 1 or op.regions[0].arguments:
        raise op.error("it needs one region, without arguments")
    ops = op.regions[0].ops
    effects = [each for each in ops[:-1] if not each.results]
    if [each.name for each in effects] != ["util.global.store"]:
        raise UnsupportedIR(op.location, f"{op.name}: it may store one global, and do no more")
    (store,) = effects
    ops.remove(store)
    ops[-1].operands = store.operands
    name = store.attributes[GLOBAL].name
    return Function(name, op.location, Block([], ops), "util.func", {VISIBILITY: "private"})


def _custom_form(parser: OpParser, function: Function) -> None:
    """`private @name(%a: type {attributes}) -> (type {attributes}) attributes {...} {body}`"""
    arguments = function.body.arguments
    argument_types: dict[str, Type] = {}
    results: list[Type] = []

    def argument() -> dict[str, Any]:
        is_named = parser.token.kind == "value"  # a declaration may give only the type
        arguments.append(parser.argument() if is_named else Value(parser.type(), ""))
        argument_types[arguments[-1].name] = arguments[-1].type
        attributes = parser.dictionary()
        parser.skip_location()
        return attributes

    def result() -> dict[str, Any]:
        results.append(_result_type(parser, argument_types))
        return parser.dictionary()

    if parser.at("public", "private", "nested"):
        function.attributes[VISIBILITY] = parser.take().text
    function.name = parser.symbol()
    lists = {ARGUMENT_ATTRIBUTES: parser.bracketed("(", argument)}
    if parser.accept("->"):
        if parser.at("("):
            lists[RESULT_ATTRIBUTES] = parser.bracketed("(", result)
        else:
            results.append(_result_type(parser, argument_types))
    function.attributes |= {name: each for name, each in lists.items() if any(each)}
    function.declared_results = tuple(results)
    if parser.accept("attributes"):
        function.attributes |= parser.dictionary()
    if parser.at("{") or not _may_lack_a_body(function):
        if not all(each.name for each in arguments):
            raise parser.error(f"@{function.name} has an argument without a name")
        function.body = parser.region(arguments)
        if not function.body.ops:
            raise parser.error(f"@{function.name} has no `return`", parser.consumed - 1)


def _may_lack_a_body(function: Function) -> bool:
    return function.attributes.get(VISIBILITY) in ("private", "nested")


def _result_type(parser: OpParser, arguments: dict[str, Type]) -> Type:
    """A type. In `util.func`, also `%argument` or `%argument as type`, which share its memory."""
    if parser.token.kind != "value":
        return parser.type()
    if parser.token.text not in arguments:
        raise parser.expected("a type, or one of the arguments")
    tied = arguments[parser.take().text]
    return parser.type() if parser.accept("as") else tied


def _read_generic(parser: OpParser, op: Op) -> None:
    try:
        forms.generic(parser, op)
    except IRError:
        raise
    except AttnladderError as error:
        raise op.error(str(error)) from None


def _generic_form(parser: OpParser, function: Function) -> None:
    op = Op(function.kind, function.location)
    _read_generic(parser, op)
    name, type = op.attributes.pop("sym_name", None), op.attributes.pop("function_type", None)
    if not isinstance(name, str) or not isinstance(type, FunctionType) or len(op.regions) != 1:
        raise op.error("it needs a `sym_name`, a `function_type` and one region")
    op.attributes.pop("tied_operands", None)  # which memory a result shares changes no value
    function.name, function.attributes, function.body = name, op.attributes, op.regions[0]
    function.declared_results = type.results
    if not function.body.ops:
        if not _may_lack_a_body(function):
            raise op.error(f"@{name} has no body, and is not private")
        function.body.arguments = [Value(each, "") for each in type.arguments]
    found = [value.type for value in function.body.arguments]
    if not same_types(found, type.arguments):
        raise op.error(f"it takes {types_text(found)}, but declares {types_text(type.arguments)}")


def _check_return(function: Function) -> None:
    last = function.body.ops[-1]
    if not last.name.endswith(".return"):
        raise last.error(f"it cannot end @{function.name}, which needs a `return`")
    if not same_types(function.result_types, function.declared_results):
        raise last.error(
            f"it returns {types_text(function.result_types)}, "
            f"but @{function.name} declares {types_text(function.declared_results)}"
        )


def _check_effects(parser: OpParser, function: Function) -> None:
    """A function without results gives what it prints, checks or writes, so it needs those ops."""
    shows_nothing = not any(op.has_effect for op in function.body.ops[:-1])
    has_memory = any(op.name.endswith("binding.subspan") for op in function.body.ops)
    for name, reason, has_results, stores in parser.left_out:
        shows = shows_nothing or ((name in parser.ops or has_memory) and not has_results)
        if (shows and not function.result_types) or stores:
            raise reason
