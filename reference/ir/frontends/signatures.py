"""`Rule`: what one op of an exported model means, written as a Python function.

    def softmax(call: Call, x: Traced, dim: int, dtype: int | None = None) -> Traced: ...

After `call`, the parameters get the op's operands in order, and its attributes by name. Each is
checked against its annotation first, so a rule can trust its arguments. A parameter without an
annotation, as a lambda's is, takes a tensor.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, Protocol, get_args, get_origin

from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Block, Op
from attnladder.reference.ir.core.types import ELEMENT_DTYPES, Type
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays.lookups import as_sizes
from attnladder.reference.ir.frontends.arrays.traced import Traced, apply, signless
from attnladder.reference.ir.frontends.arrays.tracer import Tracer
from attnladder.reference.ir.text.type_parser import MAX_RANK

Rule = Callable[..., Any]
"""It returns the op's result, or a tuple of them. One that it cannot give is an `Unsupported`."""

_TORCH_TENSOR = re.compile(r"!torch\.v?tensor<\s*\[([\d?, ]{0,999})\]\s*,\s*(\w+(?:<\w+>)?)\s*>")


class Walker(Protocol):
    """What a rule may ask of the translation."""

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[Any]: ...
    def body_of(self, name: str) -> Block: ...


@dataclass(frozen=True)
class Call:
    op: Op
    tracer: Tracer
    walker: Walker
    opset: int  # ONNX's version of its operators

    @property
    def declared(self) -> Type:
        """The type that the text gives the first result."""
        type = builtin_type(self.op.result.type) if self.op.results else None
        if type is None or not type.is_tensor:
            raise Unsupported("its result must be a tensor of a known rank and element type")
        return type

    @property
    def element(self) -> Type:
        return signless(self.declared)

    def region(self, number: int, *arguments: Traced) -> list[Traced]:
        """What one of the op's regions returns for these arguments."""
        if number >= len(self.op.regions):
            raise Invalid(f"it needs {number + 1} regions")
        return tensors_only(self.walker.inline(self.op.regions[number], arguments))


def tensors_only(values: Sequence[Any]) -> list[Traced]:
    if not values or not all(isinstance(each, Traced) for each in values):
        raise Invalid("its region or function must return tensors")
    return list(values)


def builtin_type(type: Type) -> Type:
    """`tensor<2x?xi64>` for `!torch.vtensor<[2,?],si64>`. Any other type stays as it is."""
    found = _TORCH_TENSOR.fullmatch(type.element)
    if not found or found[2] not in ELEMENT_DTYPES:
        return type
    words = re.findall(r"\d{1,18}|\?", found[1])
    if len(words) > MAX_RANK:
        return type
    shape = tuple(None if word == "?" else int(word) for word in words)
    return Type(signless(Type(found[2])).element, shape, is_tensor=True)


_signature = cache(inspect.signature)


def takes(rule: Rule, name: str) -> bool:
    return name in _signature(rule).parameters


def apply_rule(rule: Rule, call: Call, operands: Sequence[Any], named: Mapping[str, Any]) -> Any:
    signature = _signature(rule)
    try:
        bound = signature.bind(call, *operands, **named)
    except TypeError as mismatch:
        raise Invalid(f"its operands and attributes do not fit: {mismatch}") from None
    for name, value in list(bound.arguments.items())[1:]:
        parameter = signature.parameters[name]
        wanted = Traced if parameter.annotation is parameter.empty else parameter.annotation
        is_list = parameter.kind is parameter.VAR_POSITIONAL
        fitted = [_fitted(each, wanted) for each in (value if is_list else [value])]
        if any(each is _MISFIT for each in fitted):
            kind = getattr(wanted, "__name__", "") if isinstance(wanted, type) else str(wanted)
            kind = re.sub(r"[\w.]*Traced", "tensor", re.sub(r" \| [\w.]*Symbolic", "", kind))
            raise Unsupported(f"its `{name}` must be a {kind}; only a tensor or a size may vary")
        bound.arguments[name] = tuple(fitted) if is_list else fitted[0]
    return rule(*bound.args, **bound.kwargs)


_MISFIT = object()


def _fitted(value: Any, wanted: Any) -> Any:
    """`value` as the annotation wants it. ONNX gives a list of sizes, or one, as a tensor."""
    if wanted is None or wanted is object:
        return value if wanted is object or value is None else _MISFIT
    if isinstance(wanted, UnionType):
        if type(value) in get_args(wanted):
            return value
        options = (_fitted(value, option) for option in get_args(wanted))
        return next((each for each in options if each is not _MISFIT), _MISFIT)
    known = value.known if isinstance(value, Traced) and wanted is not Traced else None
    if get_origin(wanted) is list:
        items = as_sizes(value) if isinstance(value, Traced) else value
        if not isinstance(items, list):
            return _MISFIT
        fitted = [_fitted(item, get_args(wanted)[0]) for item in items]
        return _MISFIT if any(each is _MISFIT for each in fitted) else fitted
    if known is not None and known.size == 1:
        value = known.item()
    if wanted in (float, bool) and isinstance(value, int):
        return wanted(value)
    return value if isinstance(value, wanted) else _MISFIT


def plain(attribute: Any) -> Any:
    """An attribute as a rule gets it: a typed number, such as `1 : si64`, is Python's."""
    if isinstance(attribute, list):
        return list(map(plain, attribute))
    if isinstance(attribute, Constant) and not attribute.type.is_tensor:
        return attribute.data.item()
    return attribute


def unary(name: str) -> Rule:
    """The rule of an op that is the function `name` of each element."""
    return lambda call, x: apply(name, x)


def binary(name: str) -> Rule:
    return lambda call, x, y: apply(name, x, y)


Table = dict[str, Rule]


def named(table: Table, *names: str) -> Callable[[Rule], Rule]:
    """A decorator that enters a rule in `table` under each of these names."""

    def enter(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names, rule))
        return rule

    return enter
