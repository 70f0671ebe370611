"""`complex`, in which some models write their rotary position embedding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import OpDefinition
from attnladder.reference.ir.ops.full_interpreter import pointwise
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser


def _op(
    function: Callable[..., Any],
    operands: int,
    *,
    takes_parts: bool = False,
    gives_part: bool = False,
) -> OpDefinition:
    def parse(parser: Parser, op: Op) -> None:
        """`%a, %b : complex<f32>`"""
        op.operands = parser.operands()
        forms.flags(parser, op)
        parser.attributes_into(op)
        parser.expect(":")
        type = parser.type()
        op.add_result(type.real if gives_part else type)

    def verify(op: Op) -> None:
        whole = op.operands[0].type if gives_part else op.result.type
        wanted = [whole.real if takes_parts else whole] * operands + [
            whole.real if gives_part else whole
        ]
        found = [value.type for value in op.operands + op.results]
        if not whole.is_complex or whole.is_tensor or found != wanted:
            raise Invalid("its types must be those of one complex number, or of its parts")

    return OpDefinition(pointwise(function), verify, operands, syntax=parse)


def _create(real: Array, imaginary: Array) -> Array:
    """Not `real + 1j * imaginary`, which makes NaN of an infinite part."""
    pairs = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]


OPS = {
    "complex.create": _op(_create, 2, takes_parts=True),
    "complex.re": _op(np.real, 1, gives_part=True),
    "complex.im": _op(np.imag, 1, gives_part=True),
    "complex.abs": _op(np.abs, 1, gives_part=True),
    "complex.add": _op(np.add, 2),
    "complex.sub": _op(np.subtract, 2),
    "complex.mul": _op(np.multiply, 2),
    "complex.div": _op(np.divide, 2),
    "complex.neg": _op(np.negative, 1),
    "complex.conj": _op(np.conj, 1),
    "complex.exp": _op(np.exp, 1),
}
