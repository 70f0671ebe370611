"""How a TOSA op is spelled. Its attributes stand in braces or, in the newest MLIR, in clauses."""

from collections.abc import Sequence

import numpy as np

from attnladder.reference.ir.core.attributes import Constant, DenseArray, Opaque
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser


def parse(parser: Parser, op: Op) -> None:
    """`%a, %b axis(1) nan_mode<IGNORE> {attributes} : (types) -> type`"""
    op.operands = parser.operands()
    while parser.token.kind == "word":
        name = parser.take().text
        if parser.accept("<"):
            op.attributes[name] = Opaque(f"#tosa.{name}<{parser.take('word', 'a mode').text}>")
            parser.expect(">")
            continue
        parser.expect("(")
        value = parser.attribute()
        parser.expect(")")
        # A clause leaves out the i32 that the generic form states.
        if isinstance(value, list) and all(type(item) is int for item in value):
            value = DenseArray("i32", value)
        elif type(value) is int and abs(value) < 2**31:
            value = Constant(np.broadcast_to(np.int32(value), ()), Type("i32"))
        op.attributes[name] = value
    parser.attributes_into(op)
    forms.signature(parser, op)


def keyword(op: Op, name: str, choices: Sequence[str]) -> str:
    """Spelled `"IGNORE"`, `IGNORE` or `#tosa.nan_mode<IGNORE>`. The default is `choices[0]`."""
    given = op.attributes.get(name, choices[0])
    word = (given.body or given.text) if isinstance(given, Opaque) else given
    if word not in choices:
        raise Invalid(f"`{name}` must be {' or '.join(choices)}")
    return str(word)
