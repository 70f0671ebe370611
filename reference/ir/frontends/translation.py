"""From a function with StableHLO, torch or ONNX ops to one without them.

It is the loop of `interpreter.py`: walk down the ops, with a dictionary from each value to what it
stands for. Here that is a `Traced` tensor, or a plain Python number, list or None for the torch
dialect's constants. Calls are inlined, and any op of another dialect is copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value, remove_unused
from attnladder.reference.ir.core.types import Type, fits
from attnladder.reference.ir.dialects import OPS as CORE_OPS
from attnladder.reference.ir.dialects.upstream.func import TERMINATOR
from attnladder.reference.ir.errors import Invalid, IRError, Unsupported, UnsupportedIR, counted
from attnladder.reference.ir.frontends import onnx, stablehlo, torch
from attnladder.reference.ir.frontends.arrays.traced import Traced, scalar, signless, traced
from attnladder.reference.ir.frontends.arrays.tracer import Symbolic, Tracer
from attnladder.reference.ir.frontends.signatures import Call, Rule, apply_rule, builtin_type
from attnladder.reference.ir.ops.definition import ANY_NUMBER, OpDefinition
from attnladder.reference.ir.text.lexer import MAX_NESTING

MAX_OPS = 200_000  # calls that each call twice would otherwise double the work at every level

_DIALECTS = {name: each for each in (stablehlo, torch, onnx) for name in each.RULES}
RULES: dict[str, Rule] = {name: dialect.RULES[name] for name, dialect in _DIALECTS.items()}

# What the parser needs. The rules check the ops, and nothing ever runs them.
OPS: dict[str, OpDefinition] = {
    name: OpDefinition(
        evaluate=TERMINATOR.evaluate,
        verify=lambda op: None,
        operands=ANY_NUMBER,
        syntax=dialect.parse,
        results=ANY_NUMBER,
        regions=ANY_NUMBER,
        any_type=True,
    )
    for name, dialect in _DIALECTS.items()
} | {"stablehlo.return": TERMINATOR}


def translated(function: Function, function_named: Callable[[str], Function]) -> Function:
    """`function` itself, if neither it nor any that it calls has an op to translate."""
    if not _needs_translating(function):
        return function
    with np.errstate(all="ignore"):  # a constant may overflow its type
        body = _Translation(function, function_named).body()
    attributes = {name: x for name, x in function.attributes.items() if "torch." not in name}
    return replace(function, body=body, attributes=attributes)


def _needs_translating(function: Function) -> bool:
    seen, pending = {function}, [function]
    while pending:
        body = pending.pop().body
        if any(builtin_type(value.type) != value.type for value in body.arguments):
            return True
        for op in body.walk():
            if op.name in OPS:
                return True
            if isinstance(op.symbol, Function) and op.symbol not in seen:
                seen.add(op.symbol)
                pending.append(op.symbol)
    return False


class _Translation:
    def __init__(self, function: Function, function_named: Callable[[str], Function]) -> None:
        self._function, self._function_named = function, function_named
        self._tracer = Tracer(function.location)
        self._meanings: dict[Value, Any] = {}  # an `UnsupportedIR` stands for what we cannot run
        self._unsupported: list[UnsupportedIR] = []
        self._checked: set[Op] = set()
        self._room, self._depth = MAX_OPS, 0
        self._opset = onnx.opset(function)

    def body(self) -> Block:
        try:
            body = self._copy_block(self._function.body)
        except UnsupportedIR as first:
            found = [(each.line, each.reason) for each in self._unsupported]
            raise UnsupportedIR(first.location, first.reason + counted(found)) from None
        body.ops[:0] = self._tracer.constants.values()
        _tidy(body)
        return body

    def body_of(self, name: str) -> Block:
        return self._function_named(name).body

    def inline(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Translate the block's ops into the current place, and return what it yields."""
        if len(arguments) != len(block.arguments) or not block.ops:
            raise Invalid(f"its region or callee must take {len(arguments)} values, and return")
        if self._depth >= MAX_NESTING:
            raise Invalid(f"calls and regions are nested more than {MAX_NESTING} deep")
        self._meanings.update(zip(block.arguments, arguments, strict=True))
        location = self._tracer.location
        self._depth += 1
        for op in block.ops[:-1]:
            self._step(op)
        self._depth -= 1
        self._tracer.location = location
        return self._read(block.yielded)

    def _read(self, values: Sequence[Value]) -> list[Any]:
        found = [self._meanings[value] for value in values]
        for each in found:
            if isinstance(each, UnsupportedIR):
                raise each.with_traceback(None)
        return found

    def _step(self, op: Op) -> None:
        """An unsupported op is left out with all that reads it, as the parser would leave it."""
        self._room -= 1
        if self._room < 0:
            raise op.error(f"with its calls inlined, the function has over {MAX_OPS} ops")
        tracer, first = self._tracer, len(self._tracer.ops)
        tracer.location = replace(op.location, origin=op.name if op.name in OPS else "")
        try:
            results = self._results(op, self._read(op.operands))
            self._check(tracer.ops[first:])
        except (Unsupported, UnsupportedIR) as reason:
            self._checked.update(tracer.ops[first:])  # nothing will read them
            results = [self._placed(op, reason)] * len(op.results)
            if not op.results and op.name not in torch.HINTS:
                raise self._placed(op, reason) from None
        except IRError:
            raise
        except AttnladderError as error:
            raise op.error(str(error)) from None
        for value, result in zip(op.results, results, strict=True):
            is_missing = isinstance(result, Unsupported)
            self._meanings[value] = self._placed(op, result) if is_missing else result
            if isinstance(result, Traced) and result.value.producer in tracer.ops[-1:]:
                result.value.name = value.name.partition("#")[0]

    def _placed(self, op: Op, reason: Unsupported | UnsupportedIR) -> UnsupportedIR:
        if isinstance(reason, UnsupportedIR):
            return reason
        self._unsupported.append(UnsupportedIR(op.location, f"{op.name}: {reason}"))
        return self._unsupported[-1]

    def _check(self, ops: Sequence[Op]) -> None:
        """Verify the new ops. That is how a rule's operands are found not to fit each other."""
        for op in ops:
            if op not in self._checked:
                self._checked.add(op)
                for region in op.regions:
                    self._check(region.ops)
                if op.name not in CORE_OPS:
                    raise Unsupported(f"it needs {op.name}, which is not supported")
                CORE_OPS[op.name].check(op)

    def _results(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if isinstance(op.symbol, Function) and op.symbol.body.ops:
            return self.inline(op.symbol.body, operands)
        if op.name not in RULES:
            return self._copy(op, operands)
        rule, dialect = RULES[op.name], _DIALECTS[op.name]
        call = Call(op, self._tracer, self, self._opset)
        made = apply_rule(rule, call, operands, dialect.attributes(op, rule))
        results = made if isinstance(made, tuple) else (made,)
        if len(results) < len(op.results):
            raise Unsupported(f"it can give {len(results)} results, not {len(op.results)}")
        # Exported ONNX often has types that are incomplete or wrong, so ours count.
        for value, result in zip(op.results, results, strict=False):
            if dialect is stablehlo and isinstance(result, Traced) and result.value.type.is_tensor:
                _require_type(result, value.type)
        return results[: len(op.results)]

    def _copy(self, op: Op, operands: list[Any]) -> list[Any]:
        values = [self._as_value(x, old.type) for x, old in zip(operands, op.operands, strict=True)]
        regions = [self._copy_block(region) for region in op.regions]
        new = self._tracer.add(op.name, values, {}, op.attributes, regions)
        new.symbol = op.symbol
        for old in op.results:
            new.add_result(builtin_type(old.type)).name = old.name
        return list(map(self._meaning, new.results))

    def _copy_block(self, block: Block) -> Block:
        arguments = [Value(builtin_type(old.type), old.name) for old in block.arguments]
        if not block.ops:
            return Block(arguments)
        last = block.ops[-1]

        def body(*arguments: Value) -> list[Value]:
            try:
                yielded = self.inline(block, list(map(self._meaning, arguments)))
                return list(map(self._as_value, yielded, (old.type for old in block.yielded)))
            except (Invalid, Unsupported) as error:
                raise UnsupportedIR(last.location, f"{last.name}: {error}") from None

        copy = self._tracer.region(arguments, body, last.name)
        copy.ops[-1].attributes, copy.ops[-1].location = last.attributes, last.location
        copy.ops[-1].regions = [self._copy_block(region) for region in last.regions]
        return copy

    def _meaning(self, value: Value) -> Any:
        if value.type.is_tensor and value.type.ranked:
            return traced(self._tracer, value)
        return value

    def _as_value(self, meaning: Any, declared: Type) -> Value:
        """What an op of another dialect gets, where the text has a value of that type."""
        type = builtin_type(declared)
        if isinstance(meaning, Value):
            return meaning
        if isinstance(meaning, Traced):
            if not meaning.value.type.is_tensor or not type.is_tensor:
                return meaning.value
            # The ONNX importer writes a tensor of unknown rank as one without axes.
            if type.shape or not meaning.sizes or not self._opset:
                _require_type(meaning, type)
                own = replace(type, element=meaning.value.type.element)
                return self._tracer.retyped(meaning.value, own)
            return meaning.value
        if isinstance(meaning, int | float | Symbolic):
            return scalar(self._tracer, meaning, torch.SCALAR_TYPES.get(type.element, type)).value
        raise Unsupported(f"a {declared} is supported only between ops of the torch dialect")


def _require_type(x: Traced, declared: Type) -> None:
    if x.element != signless(declared) or not fits(x.value.type.shape, declared.shape):
        raise Invalid(f"it gives a {x.value.type} where the text has a {declared}")


def _tidy(block: Block) -> None:
    """Rules write ops that nothing turns out to read, such as sizes that are never asked for."""
    for region in (region for op in block.ops for region in op.regions if region.ops):
        _tidy(region)
    remove_unused(block)
