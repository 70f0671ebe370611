"""From the `@name` in a call or a load to the function or the global that it means."""

from attnladder.reference.ir.core.attributes import CALLEE, GLOBAL, Symbol
from attnladder.reference.ir.core.ssa import Function, Op
from attnladder.reference.ir.core.types import same_types, types_text
from attnladder.reference.ir.errors import Invalid, IRError, UnsupportedIR
from attnladder.reference.ir.modules.boundary import on_tensors
from attnladder.reference.ir.modules.module_parser import Entry
from attnladder.reference.ir.text.lexer import MAX_NESTING


class Linker:
    """Sets `op.symbol` throughout a function and all that it calls, each of them once."""

    def __init__(self) -> None:
        self._depths: dict[Entry, int | IRError] = {}  # of the calls and regions below each
        self._callers: list[Entry] = []

    def linked(self, entry: Entry) -> Function:
        self._depth(entry)
        assert isinstance(entry.content, Function)
        return entry.content

    def named(self, user: Entry, name: str) -> Function:
        """The function that an attribute of one of `user`'s ops names."""
        entry = user.scope.get(name)
        if entry is None or not entry.is_function:
            raise Invalid(f"@{name} is not a function")
        return self.linked(entry)

    def _depth(self, entry: Entry) -> int:
        if entry not in self._depths:
            self._callers.append(entry)
            try:
                if isinstance(entry.content, IRError):
                    raise entry.content
                ops = entry.content.body.ops if isinstance(entry.content, Function) else []
                self._depths[entry] = max((self._link(op, entry) for op in ops), default=0)
            except IRError as error:
                self._depths[entry] = error
            finally:
                self._callers.pop()
        if isinstance(depth := self._depths[entry], IRError):
            raise depth.with_traceback(None)
        return depth

    def _link(self, op: Op, user: Entry) -> int:
        below = [self._link(inner, user) for region in op.regions for inner in region.ops]
        for role in (CALLEE, GLOBAL):
            if isinstance(symbol := op.attributes.get(role), Symbol):
                below.append(self._resolve(op, user, symbol.name, role))
        depth = 1 + max(below, default=0)
        if depth > MAX_NESTING:
            raise _too_deep(op)
        return depth

    def _resolve(self, op: Op, user: Entry, name: str, role: str) -> int:
        target = user.scope.get(name)
        if target is None:
            raise op.error(f"@{name} is not defined")
        if target in self._callers:
            raise op.error(f"@{name} calls itself, and recursion is not supported")
        if len(self._callers) > MAX_NESTING:
            raise _too_deep(op)
        depth = self._depth(target)
        assert not isinstance(target.content, IRError)
        op.symbol = target.content
        if target.is_function != (role == CALLEE):
            raise op.error(f"@{name} is not a {'function' if role == CALLEE else 'global'}")
        if isinstance(op.symbol, Function) and role == GLOBAL:  # a load becomes a call
            if op.operands:
                raise UnsupportedIR(op.location, f"{op.name}: @{name} has an initializer")
            target.content = op.symbol = on_tensors(op.symbol)
            op.name, op.attributes = "util.call", {CALLEE: Symbol(name)}
        if isinstance(op.symbol, Function):
            _check_call(op, op.symbol)
        return depth


def _too_deep(op: Op) -> IRError:
    return op.error(f"calls and regions are nested more than {MAX_NESTING} deep")


def _check_call(op: Op, callee: Function) -> None:
    for verb, values, declared in (
        ("takes", op.operands, [value.type for value in callee.body.arguments]),
        ("returns", op.results, list(callee.result_types)),
    ):
        found = [value.type for value in values]
        if not same_types(found, declared):
            raise op.error(f"@{callee.name} {verb} {types_text(declared)}, not {types_text(found)}")
