"""The types of values: scalars, and tensors whose sizes may be known only at run time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from attnladder.reference.core import formats
from attnladder.reference.core.formats import DType
from attnladder.reference.ir.errors import Invalid, Unsupported

Shape = tuple[int | None, ...]  # None is a dynamic size, written `?`

_FLOAT_DTYPES: dict[str, DType] = {
    "f64": formats.F64,
    "f32": formats.F32,
    "f16": formats.F16,
    "bf16": formats.BF16,
    "f8E4M3FN": formats.E4M3FN,
    "f8E4M3FNUZ": formats.E4M3FNUZ,
    "f8E5M2": formats.E5M2,
    "f8E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "f8E8M0FNU": np.dtype(ml_dtypes.float8_e8m0fnu),
    "f4E2M1FN": np.dtype(ml_dtypes.float4_e2m1fn),
}
FLOATS = frozenset(_FLOAT_DTYPES.values())  # more than the kernels' `formats.FORMATS`
ELEMENT_DTYPES: dict[str, DType] = {
    **_FLOAT_DTYPES,
    "complex<f32>": np.dtype(np.complex64),
    "complex<f64>": np.dtype(np.complex128),
    "i1": np.dtype(np.bool_),
    "index": np.dtype(np.int64),
    **{
        f"{prefix}{bits}": np.dtype(f"{kind}{bits}")
        for prefix, kind in (("i", "int"), ("si", "int"), ("ui", "uint"))
        for bits in (4, 8, 16, 32, 64)
    },
}
_QUANTISED = re.compile(r"!quant\.uniform<([iu])(\d+)")
SHAPED, TOSA_SHAPE = "!migraphx.shaped", "!tosa.shape"


@dataclass(frozen=True)
class Type:
    element: str  # for a type that we do not model, such as `!hal.device`, its whole text
    shape: Shape = ()
    is_tensor: bool = False
    strides: tuple[int, ...] | None = None  # of `!migraphx.shaped`, counted in elements
    encoding: str = ""  # it places the elements in memory, and changes no value
    ranked: bool = True  # `tensor<*xf32>` is not, and its `shape` is empty
    container: str = "tensor"  # or "vector", or TOSA_SHAPE: each computes as a tensor does

    @property
    def dtype(self) -> DType:
        element = self.element
        if quantised := _QUANTISED.match(element):  # ops see the stored integers
            element = quantised[1].replace("u", "ui") + quantised[2]
        if element not in ELEMENT_DTYPES:
            raise Unsupported(f"the type {self.element[:100]} is not supported")
        return ELEMENT_DTYPES[element]

    @property
    def bits(self) -> int:
        narrow = {"bool": 1, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
        return narrow.get(self.dtype.name, 8 * self.dtype.itemsize)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def is_integer(self) -> bool:
        return not (self.is_float or self.is_complex)

    @property
    def is_unsigned(self) -> bool:
        """An i1 counts: true is 1."""
        return self.dtype.name.startswith(("uint", "bool"))

    @property
    def real(self) -> "Type":
        """That of a complex number's two parts. Any other type is its own."""
        return (
            Type(self.element.removeprefix("complex<").removesuffix(">"))
            if self.is_complex
            else self
        )

    @property
    def static_shape(self) -> tuple[int, ...]:
        sizes = tuple(size for size in self.shape if size is not None)
        if len(sizes) < len(self.shape) or not self.ranked:
            raise Invalid(f"{self} must have no dynamic size")
        return sizes

    def admits(self, shape: Sequence[int | None]) -> bool:
        """Whether a value of this type can have that shape at run time."""
        return not self.ranked or fits(self.shape, shape)

    def holds_same_values(self, other: "Type") -> bool:
        """Equal but for strides, which only place arguments in memory, and `i32` against `si32`."""
        mine, theirs = (each.element.replace("si", "i", 1) for each in (self, other))
        same_kind = (self.is_tensor, self.ranked) == (other.is_tensor, other.ranked)
        return same_kind and (mine, self.shape) == (theirs, other.shape)

    @property
    def text(self) -> str:
        """The whole spelling. `str` leaves out how the elements lie in memory."""
        if self.strides is not None:
            strides = "x".join(map(str, self.strides))
            return f"{SHAPED}<{self._sizes_and_element}{strides and ', '}{strides}>"
        if self.encoding:
            return f"tensor<{self._sizes_and_element}, {self.encoding}>"
        return str(self)

    @property
    def _sizes_and_element(self) -> str:
        return "x".join([*(map(_size, self.shape) if self.ranked else "*"), self.element])

    def __str__(self) -> str:
        if not self.is_tensor:
            return self.element
        if self.container == TOSA_SHAPE:
            return f"{TOSA_SHAPE}<{self.shape[0]}>"
        return f"{self.container}<{self._sizes_and_element}>"


def fits(declared: Sequence[int | None], found: Sequence[int | None]) -> bool:
    """Whether two shapes can be the same at run time."""
    return len(declared) == len(found) and all(
        a is None or b is None or a == b for a, b in zip(declared, found, strict=True)
    )


def same_types(first: Sequence[Type], second: Sequence[Type]) -> bool:
    return len(first) == len(second) and all(map(Type.holds_same_values, first, second))


def types_text(types: Sequence[Type]) -> str:
    return f"({', '.join(map(str, types))})"


def shape_text(shape: Sequence[int | None]) -> str:
    return "x".join(map(_size, shape)) or "scalar"


def _size(size: int | None) -> str:
    return "?" if size is None else str(size)
