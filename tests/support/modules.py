"""Writing `migraphx` modules for tests, without spelling out each type and stride."""

import math
from typing import NamedTuple

import numpy as np


class Val(NamedTuple):
    name: str
    shape: tuple
    element: str
    strides: tuple

    @property
    def type(self):
        sizes = "".join(f"{size}x" for size in self.shape)
        return f"<{sizes}{self.element}, {'x'.join(map(str, self.strides))}>"


def _row_major(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Module:
    def __init__(self):
        self.arguments, self.lines = [], []

    def arg(self, shape, element, strides=None):
        self.arguments.append(
            Val(f"%arg{len(self.arguments)}", tuple(shape), element, strides or _row_major(shape))
        )
        return self.arguments[-1]

    def _new(self, shape, element, strides=None):
        return Val(f"%{len(self.lines)}", tuple(shape), element, strides or _row_major(shape))

    def op(self, name, *operands, shape=None, element=None, strides=None, **attributes):
        shape = shape or np.broadcast_shapes(*(operand.shape for operand in operands))
        result = self._new(shape, element or operands[-1].element, strides)
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        self.lines.append(
            f"{result.name} = migraphx.{name} {', '.join(operand.name for operand in operands)}"
            f"{f' {{{listed}}}' if listed else ''} : "
            f"{', '.join(operand.type for operand in operands)} "
            f"{'to' if name == 'convert' else '->'} {result.type}"
        )
        return result

    def literal(self, values, element, shape=None):
        shape = shape or np.shape(values) or (1,)
        if not isinstance(values, str):
            values = np.asarray(values).tolist()
        result = self._new(shape, element)
        tensor = f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"
        self.lines.append(
            f"{result.name} = migraphx.literal(dense<{values}> : {tensor}) : {result.type}"
        )
        return result

    def minus_infinity(self, element):
        bits = {"f16": "0xFC00", "bf16": "0xFF80", "f32": "0xFF800000", "f64": "0xFFF" + "0" * 13}
        return self.literal(bits[element], element)

    def convert(self, x, element):
        return x if x.element == element else self.op("convert", x, element=element)

    def reshape(self, x, *dims):
        return self.op("reshape", x, shape=dims, dims=list(dims))

    def transpose(self, x, *order):
        shape = [x.shape[axis] for axis in order]
        return self.op("transpose", x, shape=shape, permutation=list(order))

    def broadcast(self, x, shape):
        aligned = (1,) * (len(shape) - len(x.shape)) + x.shape
        strides = [
            0 if size < wanted else stride
            for size, wanted, stride in zip(aligned, shape, _row_major(aligned), strict=True)
        ]
        return self.op("multibroadcast", x, shape=shape, strides=strides, out_lens=list(shape))

    def dot(self, a, b):
        return self.op("dot", a, b, shape=(*a.shape[:-1], b.shape[-1]))

    def reduce(self, name, x, axis=-1):
        axis %= len(x.shape)
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return self.op(f"reduce_{name}", x, shape=shape, axes=[axis])

    def softmax(self, x):
        return self.op("softmax", x, axis=len(x.shape) - 1)

    def text(self, *results, name="main"):
        arguments = ", ".join(f"{x.name}: !migraphx.shaped{x.type}" for x in self.arguments)
        types = ", ".join(f"!migraphx.shaped{x.type}" for x in results)
        body = [*self.lines, f"return {', '.join(x.name for x in results)} : {types}"]
        return f"func.func @{name}({arguments}) -> ({types}) {{\n  " + "\n  ".join(body) + "\n}\n"
