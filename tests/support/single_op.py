"""Functions of one op, in MLIR's generic form, with their types taken from arrays."""

import math
from typing import NamedTuple

import numpy as np

import attnladder as al
from attnladder.reference.ir.core.types import ELEMENT_DTYPES, FLOATS


def typed(element):
    return lambda values: np.asarray(values).astype(ELEMENT_DTYPES[element])


f32, f16, i1, i8, i16, i32, ui8 = map(typed, ("f32", "f16", "i1", "i8", "i16", "i32", "ui8"))


def tensor_type(array):
    element = next(k for k, v in ELEMENT_DTYPES.items() if v == array.dtype and k != "index")
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>"


def shaped_type(array):
    strides = "x".join(str(math.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    return f"!migraphx.shaped{tensor_type(array)[6:-1]}, {strides}>"


class Const(NamedTuple):
    """An operand that `tosa.const` makes. One given as a list is a `tosa.const_shape`."""

    array: np.ndarray


class Case(NamedTuple):
    name: str
    operands: tuple
    result: np.ndarray
    attributes: str = ""

    def __str__(self):
        return self.name

    @property
    def arguments(self):
        return [operand for operand in self.operands if isinstance(operand, np.ndarray)]

    def text(self, type_of=tensor_type):
        lines, arguments, types = [], [], []
        for index, operand in enumerate(self.operands):
            if isinstance(operand, np.ndarray):
                types.append(type_of(operand))
                arguments.append(f"%x{index}: {types[-1]}")
                continue
            if isinstance(operand, Const):
                op, values = "const", operand.array.tolist()
                stored = type = tensor_type(operand.array)
            else:
                op, values = "const_shape", operand
                stored, type = f"tensor<{len(operand)}xindex>", f"!tosa.shape<{len(operand)}>"
            types.append(type)
            dense = f"dense<{values}> : {stored}"
            lines.append(f'%x{index} = "tosa.{op}"() <{{values = {dense}}}> : () -> {type}')
        names, result = ", ".join(f"%x{i}" for i in range(len(types))), type_of(self.result)
        lines.append(
            f'%y = "{self.name}"({names}) {{{self.attributes}}} : ({", ".join(types)}) -> {result}'
        )
        header = f"func.func @f({', '.join(arguments)}) -> {result} {{"
        return "\n  ".join([header, *lines, f"return %y : {result}"]) + "\n}\n"

    def check(self, text):
        """Floats may be off by the rounding of the few steps that make one op."""
        program = al.parse(text)
        (literal,), (exact,) = (
            program.run(*self.arguments, rung=rung) for rung in ("interpreter", "exact")
        )
        assert (literal.dtype, literal.shape) == (self.result.dtype, self.result.shape)
        if self.result.dtype not in FLOATS:
            assert literal.tolist() == exact.tolist() == self.result.tolist()
            return program
        assert exact.dtype == np.float64
        roundoff = 2.0**-24 if self.result.itemsize == 4 else 0  # narrow cases are whole numbers
        for found, steps in ((literal, 4), (exact, 1)):
            wanted = self.result.astype(np.float64)
            np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=steps * roundoff)
        return program
