"""The grammar of regions and operations. Each op's own syntax is in its dialect.

An op that we cannot run is left out, and its results stand for the reason. An op that reads one
is left out in turn, so the reason surfaces only if it reaches the end of the function.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.ir.core.attributes import Constant, Opaque
from attnladder.reference.ir.core.ssa import Block, Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import IRError, UnknownOp, Unsupported, UnsupportedIR
from attnladder.reference.ir.ops.definition import OpDefinition, Role
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.skipping import OP_NAME, skip_op

# The torch dialect spells ONNX's ops so, and those of ATen that it has no op for.
_OPERATOR = re.compile(r'torch\.operator\s*+"([\w.]{1,100})"')
_IN_PLACE = re.compile(r"torch\.aten\.\w*[^_]_(\.\w+)?")  # such as `add_.Tensor`


class LeftOut(NamedTuple):
    name: str
    reason: UnsupportedIR
    has_results: bool
    stores: bool  # to a global, itself or in a region, or into one of its operands


class OpParser(Parser):
    def __init__(self, text: str, file: str, ops: Mapping[str, OpDefinition]) -> None:
        super().__init__(text, file)
        self.ops = ops
        self.left_out: list[LeftOut] = []
        self._terminated = True  # whether the regions of the op in hand end in a terminator

    def start_function(self) -> None:
        self.left_out, self._terminated = [], True

    def region(self, arguments: Sequence[Value] = (), implicit: str | None = None) -> Block:
        block, start = Block(list(arguments)), self.token.offset
        self.expect("{")
        if self.token.kind == "label" and not arguments:
            self.take()
            block.arguments = self.bracketed("(", self.argument) if self.at("(") else []
            self.expect(":")
        outer = len(self.values)
        try:
            for argument in block.arguments:
                self._define(argument.name, argument, start)
            with self.nested():
                self._fill(block, implicit)
        finally:
            while len(self.values) > outer:
                self.values.popitem()
        self.expect("}")
        return block

    def _fill(self, block: Block, implicit: str | None) -> None:
        last: Op | LeftOut | None = None
        ended, terminated = False, self._terminated
        while not ended and not self.at("}") and self.token.kind != "label":
            last = self._op_or_reason()
            ended = last.name in self.ops and self.ops[last.name].role is Role.TERMINATOR
            if isinstance(last, Op):
                expand = self.ops[last.name].expand
                block.ops += expand(last) if expand else [last]
            elif not terminated:  # such a region gives nothing but the effects of its ops
                raise last.reason
        self._terminated = terminated
        if isinstance(last, LeftOut) and (ended or not implicit):
            raise last.reason
        if self.token.kind == "label":
            raise UnsupportedIR(self.location(), "a region of several blocks is not supported")
        if implicit and not ended:
            block.ops.append(Op(implicit, self.location()))
        elif last and terminated and not ended:
            raise self.expected("an op, or the `return` that ends a block")

    def _define(self, name: str, value: Value | UnsupportedIR, offset: int) -> None:
        if name in self.values:
            raise self.error(f"{name} is defined twice", offset)
        self.values[name] = value

    def _op_or_reason(self) -> Op | LeftOut:
        start = self.token.offset
        groups = []
        if self.token.kind == "value":
            groups = self.separated(self._result_group)
            self.expect("=")
        if self.token.kind not in ("word", "string"):
            raise self.expected("an op" if groups else "an op, or the `return` that ends a block")
        name, at_name = self.op_name, self.token.offset
        try:
            op = self.op()
        except UnsupportedIR as error:
            reason = error.with_traceback(None)
            self.seek(at_name)
            skip_op(self, self.ops)
            for each, _ in groups:
                self._define(each, reason, start)
            stores = self.text.find("global.store", at_name, self.consumed) >= 0
            stores |= _IN_PLACE.fullmatch(name) is not None
            self.left_out.append(LeftOut(name, reason, bool(groups), stores))
            return self.left_out[-1]
        if (named := sum(count for _, count in groups)) not in (0, len(op.results)):
            raise op.error(f"it has {len(op.results)} results but {named} names")
        names = [f"{stem}#{at}" if at else stem for stem, count in groups for at in range(count)]
        for each, value in zip(names, op.results, strict=False):
            value.name = each
            self._define(each, value, start)
        return op

    @property
    def op_name(self) -> str:
        """The full name of the op at the current token."""
        if operator := self.ahead(_OPERATOR):
            return operator[1]
        name = self.token.text.strip('"')
        return f"func.{name}" if name in ("return", "call") else name

    def op(self) -> Op:
        """One checked op, from its name on."""
        op, is_operator = Op(self.op_name, self.location()), bool(self.ahead(_OPERATOR))
        if op.name not in self.ops:
            if self.cut_off or not self.ahead(OP_NAME):
                raise self.expected("an op")
            raise UnknownOp(op.location, f"unknown op {op.name[:100]}")
        definition = self.ops[op.name]
        self.unsupported, self._terminated = None, definition.terminated
        try:
            if is_operator:  # its name follows in quotes, as in the generic form
                self.take()
            (forms.generic if self.take().kind == "string" else definition.syntax)(self, op)
            self.skip_location()
            _normalise(op, definition)
            definition.check(op)
        except AttnladderError as error:
            raise self._blame(op, error) from None
        return op

    def verify(self, op: Op) -> None:
        if op.name not in self.ops:
            raise Unsupported(f"{op.name[:100]} is not supported")
        self.ops[op.name].check(op)

    def _blame(self, op: Op, error: AttnladderError) -> IRError:
        if self.cut_off and self.depth and "truncated" not in str(error):
            return self.expected("the rest of the function")  # and not what is left of the op
        if self.unsupported and not isinstance(error, UnsupportedIR):
            return self.unsupported
        if isinstance(error, Unsupported):
            return UnsupportedIR(op.location, f"{op.name}: {error}")
        return error if isinstance(error, IRError) else op.error(str(error))

    def _result_group(self) -> tuple[str, int]:
        """`%r` names one result, and `%r:2` names `%r` and `%r#1`."""
        name = self.take("value", "a result's name").text
        count = self.integer() if self.accept(":") else 1
        if count < 1 or "#" in name:
            raise self.error(f"{name} must name one result or more", self.consumed - 1)
        return name, count


def _normalise(op: Op, definition: OpDefinition) -> None:
    """Store the same attributes, whichever form spelled them."""
    for keyword, name in forms.FLAGS.items():
        if op.attributes.get(name) == Opaque(f"#arith.{keyword}<none>"):
            del op.attributes[name]
    value = op.attributes.get("value")
    if definition.role is Role.CONSTANT and isinstance(value, bool):  # `true` has its type unsaid
        op.attributes["value"] = Constant(np.broadcast_to(value, ()), Type("i1"))
