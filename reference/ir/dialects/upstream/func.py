"""Calls, and the ops that end a block, in every dialect."""

import re
import time

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.attributes import Symbol
from attnladder.reference.ir.core.ssa import Function, Op
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import ANY_NUMBER, OpDefinition, Role
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

# What MLIR's runner library gives a test that only declares it.
_CLOCK = "rtclock"
_PRINTERS = re.compile(r"print(Memref\w*|_memref_\w+|[FIU]\d+|BF16|Newline|Open|Close|Comma|Flops)")


def require_symbol(op: Op, name: str) -> None:
    if not isinstance(op.attribute(name), Symbol):
        raise Invalid(f"its `{name}` must be a symbol, such as @name")


def _parse_call(parser: Parser, op: Op) -> None:
    op.attributes["callee"] = parser.attribute()
    op.operands = parser.bracketed("(", parser.operand)
    op.attributes |= parser.dictionary()
    parser.expect(":")
    forms.functional_type(parser, op)


def _write_call(printer: Printer, op: Op) -> list[str]:
    call = f"{printer.attribute(op.attributes['callee'])}({printer.names(op.operands)})"
    return [call, printer.dictionary(op, "callee"), ":", printer.signature(op)]


def _call(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    callee = op.symbol
    assert isinstance(callee, Function)
    if callee.body.ops:
        return interpreter.run_block(callee.body, arrays)
    if callee.name == _CLOCK and len(op.results) == 1:
        return [np.asarray(time.time())]
    if _PRINTERS.fullmatch(callee.name) and not op.results:
        return show(interpreter, op, *arrays)
    raise Invalid(f"@{callee.name} is only declared, so there is nothing to run")


def show(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    """The `evaluate` of an op that prints. Its tensors are kept, as the function's results."""
    pairs = zip(arrays, op.operands, strict=True)
    interpreter.shown += [array for array, value in pairs if value.type.is_tensor]
    return []


TERMINATOR = OpDefinition(
    evaluate=lambda interpreter, op, *arrays: [],
    verify=lambda op: None,  # the op that owns the block knows which types it needs
    operands=ANY_NUMBER,
    role=Role.TERMINATOR,
    syntax=forms.terminator,
    results=0,
    write=writers.terminator,
    any_type=True,
)
_CALL = OpDefinition(
    _call,
    lambda op: require_symbol(op, "callee"),
    ANY_NUMBER,
    syntax=_parse_call,
    results=ANY_NUMBER,
    write=_write_call,
    any_type=True,  # its callee is checked when it is linked, and may be in the torch dialect
)

OPS = {
    **{f"{dialect}.call": _CALL for dialect in ("func", "util")},
    **{f"{dialect}.return": TERMINATOR for dialect in ("func", "util", "flow")},
    **{f"{name}.yield": TERMINATOR for name in ("linalg", "iree_linalg_ext", "scf", "tensor")},
}
