"""`Traced`: a tensor that stands for a value of the new function, and arithmetic on such tensors.

`x * 2` writes a `linalg.generic` that doubles each element. Inside the region of such an op the
same expression writes one `arith.mulf`, so a gather's index is computed with the same operators.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import (
    SEGMENTS,
    AffineMap,
    Constant,
    DenseArray,
    Opaque,
)
from attnladder.reference.ir.core.ssa import Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.upstream.arith import FLOAT_PREDICATES, INTEGER_PREDICATES
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays.size_arithmetic import FOLDS
from attnladder.reference.ir.frontends.arrays.tracer import Size, Symbolic, Tracer, for_builder
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.rewriting.builder import tensor_type
from attnladder.reference.ir.rewriting.scalar_builder import BIT, F32
from attnladder.reference.ir.text.type_parser import MAX_RANK

I64 = Type("i64")
MOST_KNOWN = 2 * MAX_RANK  # elements of a tensor that may be a list of sizes, axes or paddings
Number = bool | int | float | Symbolic
Loops = Sequence[int | None]  # for each axis the loop that indexes it, or None for index 0


def _operator(name: str, *, reflected: bool = False) -> Callable[[Traced, Operand], Traced]:
    return lambda x, other: apply(name, other, x) if reflected else apply(name, x, other)


@dataclass(frozen=True, eq=False)
class Traced:
    tracer: Tracer
    value: Value
    sizes: tuple[Size, ...] = ()
    known: Array | None = None
    """The elements of a short tensor of integers, as Python objects, if each is a `Size`.

    ONNX computes its shapes with tensor ops, and so they are followed through those."""

    @property
    def element(self) -> Type:
        return signless(self.value.type)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front. `extra` is the count of axes that an op is about to add."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise Invalid(f"a tensor of shape {list(self.sizes)} has no axis {axis}")
        return axis % (self.rank + extra)

    def size(self, axis: int) -> Size:
        return self.sizes[self.axis(axis)]

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> Traced:
        return 0 - self if self.element.is_integer else apply("neg", self)

    def __invert__(self) -> Traced:
        return apply("xor", self, -1)


Operand = Traced | Number


def signless(type: Type) -> Type:
    """The element type as `arith` spells it, with `i32` for `si32`."""
    return Type(type.element.removeprefix("s") if type.element[:2] == "si" else type.element)


# Making tensors.


def traced(tracer: Tracer, value: Value) -> Traced:
    """An argument, or the result of an op that was not traced."""
    sizes = [tracer.size(value, axis) for axis in range(len(value.type.shape))]
    symbolic = (size if isinstance(size, int) else Symbolic(tracer, size) for size in sizes)
    return Traced(tracer, value, tuple(symbolic))


def constant(tracer: Tracer, data: Array, element: Type) -> Traced:
    data = numerics.cast(data, element.dtype)
    if tracer.on_scalars:
        if data.ndim:
            raise Unsupported("it makes a tensor in a region that must work on scalars")
        return scalar(tracer, data.item(), element)
    type = tensor_type(data.shape, element)
    op = tracer.add("arith.constant", [], {"%cst": type}, {"value": Constant(data, type)})
    may_be_sizes = element.element in ("i1", "i32", "i64") and data.size <= MOST_KNOWN
    return Traced(tracer, op.result, data.shape, data.astype(object) if may_be_sizes else None)


def holding(tracer: Tracer, sizes: Any, element: Type = I64) -> Traced:
    """A tensor with these elements, each of them a `Size`."""
    known = np.array(sizes, object)
    if not any(isinstance(each, Symbolic) for each in known.flat):
        wrapped = np.array([int(each) % 2**64 for each in known.flat], np.uint64)
        return constant(tracer, wrapped.reshape(known.shape), element)
    elements = [scalar(tracer, each, element).value for each in known.flat]
    op = tracer.add("tensor.from_elements", elements, {"%sizes": tensor_type(known.shape, element)})
    return Traced(tracer, op.result, known.shape, known)


def scalar(tracer: Tracer, number: Number, element: Type) -> Traced:
    """One number as a scalar of the IR, which a region can use."""
    if isinstance(number, Symbolic):
        return _cast_scalar(Traced(tracer, number.value), element)
    if element.is_complex:
        parts = complex(number).real, complex(number).imag
        return _on_scalars("complex", [scalar(tracer, part, element.real) for part in parts])
    if element.is_integer and not math.isfinite(number):
        raise Invalid(f"{number} is not a value of the type {element}")
    data = np.float64(number) if element.is_float else np.uint64(int(number) % 2**64)
    return Traced(tracer, tracer.constant("%cst", data, element))


def empty(tracer: Tracer, sizes: Sequence[Size], element: Type) -> Traced:
    require_shape(sizes)
    return Traced(tracer, tracer.empty(for_builder(sizes), element), tuple(sizes))


def full(tracer: Tracer, sizes: Sequence[Size], number: Number, element: Type) -> Traced:
    require_shape(sizes)
    if tracer.on_scalars and not sizes:
        return scalar(tracer, number, element)
    if element == I64 and _is_short(sizes) and not isinstance(number, float):
        return holding(tracer, np.full(np.array(sizes, int), number, object))
    value = tracer.filled("%full", scalar(tracer, number, element).value, for_builder(sizes))
    return Traced(tracer, value, tuple(sizes))


def require_shape(sizes: Sequence[Size]) -> None:
    if len(sizes) > MAX_RANK or any(isinstance(size, int) and size < 0 for size in sizes):
        raise Invalid(f"a tensor cannot have the shape {list(sizes)}")


def _is_short(sizes: Sequence[Size]) -> bool:
    static = [size or 1 for size in sizes if isinstance(size, int)]
    return len(static) == len(sizes) and math.prod(static) <= MOST_KNOWN


def generic(
    ins: Sequence[tuple[Traced, Loops]],
    outs: Sequence[tuple[Traced, Loops]],
    body: Callable[..., Sequence[Traced]],
) -> list[Traced]:
    """A `linalg.generic`. `body` gets an element of each operand, and returns one for each out."""
    operands, tracer = [*ins, *outs], outs[0][0].tracer
    count = max((loop + 1 for _, own in operands for loop in own if loop is not None), default=0)
    if count > MAX_RANK or tracer.on_scalars:
        raise Unsupported(f"it needs more than {MAX_RANK} loops, or loops in a region of scalars")

    def region(*arguments: Value) -> list[Value]:
        tracer.on_scalars = True
        return [each.value for each in body(*(Traced(tracer, value) for value in arguments))]

    kinds = ("parallel" if loop in outs[0][1] else "reduction" for loop in range(count))
    attributes = {
        "indexing_maps": [AffineMap(count, tuple(loops)) for _, loops in operands],
        "iterator_types": [Opaque(f"#linalg.iterator_type<{kind}>") for kind in kinds],
        SEGMENTS: DenseArray("i32", [len(ins), len(outs)]),
    }
    arguments = [Value(x.element, "%in") for x, _ in ins]
    arguments += [Value(x.element, "%out") for x, _ in outs]
    block = tracer.region(arguments, region, "linalg.yield")
    op = tracer.add("linalg.generic", [x.value for x, _ in operands], {}, attributes, [block])
    return [Traced(tracer, op.add_result(x.value.type), x.sizes) for x, _ in outs]


def loop_index(tracer: Tracer, loop: int) -> Traced:
    """Inside a `generic`: the position along one of its loops."""
    op = tracer.add("linalg.index", [], {"%index": INDEX}, {"dim": loop})
    return cast(Traced(tracer, op.result), I64)


def generate(
    tracer: Tracer, sizes: Sequence[Size], element: Type, at: Callable[[list[Traced]], Traced]
) -> Traced:
    """The tensor whose element at each index is `at(index)`."""
    loops = range(len(sizes))

    def body(_: Traced) -> list[Traced]:
        return [cast(at([loop_index(tracer, loop) for loop in loops]), element)]

    return generic([], [(empty(tracer, sizes, element), loops)], body)[0]


def iota(tracer: Tracer, sizes: Sequence[Size], axis: int, element: Type = I64) -> Traced:
    """0, 1, 2, ... along one axis."""
    return generate(tracer, sizes, element, lambda index: index[axis])


# Arithmetic.


def common_size(sizes: Sequence[Size]) -> Size:
    """The length of axes that broadcast together. A dynamic one is never taken for 1."""
    static = {size for size in sizes if isinstance(size, int)} - {1}
    if len(static) > 1:
        raise Invalid(f"axes of sizes {sorted(static)} do not broadcast")
    return static.pop() if static else next((size for size in sizes if size != 1), 1)


def common_shape(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(map(common_size, zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def following(x: Traced, loops: Sequence[int], sizes: Sequence[Size]) -> tuple[Traced, Loops]:
    """`x` as an operand of `generic`, whose loops have `sizes`. An axis of length 1 repeats."""
    pairs = zip(x.sizes, loops, strict=True)
    return x, [None if size == 1 and sizes[loop] != 1 else loop for size, loop in pairs]


def pointwise(function: Callable[..., Traced], element: Type, *tensors: Traced) -> Traced:
    """`function` of each element, where the tensors broadcast as NumPy's do."""
    tracer = tensors[0].tracer
    if tracer.on_scalars or not any(x.value.type.is_tensor for x in tensors):
        return function(*tensors)
    sizes = common_shape(*(x.sizes for x in tensors))
    loops = range(len(sizes))
    ins = [following(x, loops[len(sizes) - x.rank :], sizes) for x in tensors]
    out = empty(tracer, sizes, element), loops
    return generic(ins, [out], lambda *elements: [function(*elements[:-1])])[0]


# For each function its op on floats, and on signed and unsigned integers where those have one.
_SCALAR_OPS = {
    **{
        name: (f"arith.{name}f", f"arith.{name}i", f"arith.{name}i")
        for name in ("add", "sub", "mul")
    },
    **{name: (f"arith.{name}f", f"arith.{name}si", f"arith.{name}ui") for name in ("div", "rem")},
    **{name: ("", f"arith.{name}i", f"arith.{name}i") for name in ("and", "or", "xor")},
    "max": ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    "min": ("arith.minimumf", "arith.minsi", "arith.minui"),
    "neg": ("arith.negf", "", ""),
    "abs": ("math.absf", "math.absi", ""),
    "pow": ("math.powf", "math.ipowi", "math.ipowi"),
    "shift_left": ("", "arith.shli", "arith.shli"),
    "shift_right_logical": ("", "arith.shrui", "arith.shrui"),
    "shift_right_arithmetic": ("", "arith.shrsi", "arith.shrsi"),
}
_ON_BITS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _on_scalars(name: str, operands: Sequence[Traced]) -> Traced:
    tracer, element = operands[0].tracer, operands[-1].element
    attributes = {}
    if name == "select":
        op_name = "arith.select"
    elif name == "complex" or element.is_complex:
        op_name = "complex.create" if name == "complex" else f"complex.{name}"
    elif name in COMPARISONS and element.is_float:
        op_name, predicate = "arith.cmpf", "une" if name == "ne" else f"o{name}"
        attributes["predicate"] = list(FLOAT_PREDICATES).index(predicate)
    elif name in COMPARISONS:
        sign = "" if name in ("eq", "ne") else "u" if element.is_unsigned else "s"
        op_name = "arith.cmpi"
        attributes["predicate"] = list(INTEGER_PREDICATES).index(sign + name)
    else:
        name = _ON_BITS.get(name, name) if element == BIT else name
        on_floats, signed, unsigned = _SCALAR_OPS.get(name, (f"math.{name}", "", ""))
        op_name = on_floats if element.is_float else unsigned if element.is_unsigned else signed
    if not op_name:
        raise Invalid(f"it needs `{name}`, which does not work on {element}")
    results = {f"%{name}": _result_element(name, element)}
    return Traced(
        tracer, tracer.add(op_name, [x.value for x in operands], results, attributes).result
    )


def _result_element(name: str, element: Type) -> Type:
    if name == "complex":
        return Type(f"complex<{element}>")
    if name in ("re", "im", "abs"):
        return element.real
    return BIT if name in (*COMPARISONS, "isinf", "isfinite") else element


def apply(name: str, *operands: Operand, element: Type | None = None) -> Traced:
    """A function such as "add", "lt" or "exp" of each element. A number takes the tensors' type."""
    tensors = [x for x in operands if isinstance(x, Traced)]
    tracer, common = tensors[0].tracer, element or tensors[-1].element
    result = _result_element(name, common)
    if (known := _folded(name, operands)) is not None and common.is_integer:
        return holding(tracer, known, result)

    def function(*elements: Traced) -> Traced:
        left = iter(elements)
        given = [
            next(left) if isinstance(x, Traced) else scalar(tracer, x, common) for x in operands
        ]
        return _on_scalars(name, given)

    return pointwise(function, result, *tensors)


def where(condition: Traced, yes: Operand, no: Operand, element: Type | None = None) -> Traced:
    element = element or next(x.element for x in (yes, no) if isinstance(x, Traced))
    return apply("select", condition, yes, no, element=element)


def _folded(name: str, operands: Sequence[Operand]) -> Array | None:
    """The result's `known`, if the operands' are enough to tell it."""
    known = [x.known if isinstance(x, Traced) else np.array(x, object) for x in operands]
    arrays = [array for array in known if array is not None]
    if name not in FOLDS or len(arrays) < len(known):
        return None
    if not _is_short(common_shape(*(array.shape for array in arrays))):
        return None
    result = np.asarray(np.frompyfunc(FOLDS[name], len(arrays), 1)(*arrays), object)
    return None if any(each is None for each in result.flat) else result


def cast(x: Traced, element: Type) -> Traced:
    """A float is cut towards 0 to make an integer, and anything but 0 makes a true i1."""
    if x.element == element:
        return x
    if x.known is not None and element.element in ("i32", "i64"):
        return holding(x.tracer, x.known, element)
    return pointwise(lambda each: _cast_scalar(each, element), element, x)


def _cast_scalar(x: Traced, new: Type) -> Traced:
    tracer, old = x.tracer, x.element
    if old == new:
        return x
    if old == INDEX and new != I64:
        return _cast_scalar(_cast_scalar(x, I64), new)
    if new.is_complex:
        parts = [_on_scalars(part, [x]) for part in ("re", "im") if old.is_complex]
        parts = parts or [x, scalar(tracer, 0, old)]
        return _on_scalars("complex", [_cast_scalar(part, new.real) for part in parts])
    if old.is_complex:
        return _cast_scalar(_on_scalars("re", [x]), new)
    if new == BIT:
        return _on_scalars("ne", [x, scalar(tracer, 0, old)])
    if new.is_float or new == INDEX:
        return Traced(tracer, tracer.cast(x.value, new))
    if old == INDEX:
        name = "index_cast"
    elif old.is_float:
        name = "fptoui" if new.is_unsigned else "fptosi"
    elif old.bits < new.bits:
        name = "extui" if old.is_unsigned else "extsi"
    else:
        name = "trunci" if old.bits > new.bits else "bitcast"
    return Traced(tracer, tracer.add(f"arith.{name}", [x.value], {"%cast": new}).result)


def widened(x: Traced) -> Traced:
    """Frameworks compute a layer on narrow floats, or a function of integers, in f32."""
    return cast(x, F32) if x.element.is_integer or x.element.bits < F32.bits else x


def sign(x: Traced) -> Traced:
    return where(x > 0, 1, where(x < 0, -1, x))


def floor_remainder(x: Traced, y: Operand) -> Traced:
    """It has the sign of `y`, as Python's has. That of "rem" has the sign of `x`."""
    left = apply("rem", x, y)
    is_negative = y < 0 if isinstance(y, Traced | float | int) else False
    return where(apply("ne", left, 0) & apply("xor", left < 0, is_negative), left + y, left)
