"""The types of values: scalars, and tensors whose sizes may be known only at run time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnladder.reference import formats
from attnladder.reference.formats import DType

Shape = tuple[int | None, ...]  # None is a dynamic size, written `?`

ELEMENT_DTYPES: dict[str, DType] = {
    "f64": formats.F64,
    "f32": formats.F32,
    "f16": formats.F16,
    "bf16": formats.BF16,
    "f8E4M3FN": formats.E4M3FN,
    "f8E4M3FNUZ": formats.E4M3FNUZ,
    "f8E5M2": formats.E5M2,
    "i1": np.dtype(np.bool_),
    "index": np.dtype(np.int64),
    **{
        f"{prefix}{bits}": np.dtype(f"{kind}{bits}")
        for prefix, kind in (("i", "int"), ("si", "int"), ("ui", "uint"))
        for bits in (8, 16, 32, 64)
    },
}


@dataclass(frozen=True)
class Type:
    element: str  # for a type that we do not model, such as `!hal.device`, its whole text
    shape: Shape = ()
    is_tensor: bool = False
    strides: tuple[int, ...] | None = None  # of `!migraphx.shaped`, counted in elements

    @property
    def dtype(self) -> DType:
        if self.element not in ELEMENT_DTYPES:
            raise ValueError(f"the type {self.element} is not supported")
        return ELEMENT_DTYPES[self.element]

    @property
    def is_float(self) -> bool:
        return self.dtype in formats.FORMATS

    @property
    def static_shape(self) -> tuple[int, ...]:
        sizes = tuple(size for size in self.shape if size is not None)
        if len(sizes) < len(self.shape):
            raise ValueError(f"{self} must have no dynamic size")
        return sizes

    def holds_same_values(self, other: "Type") -> bool:
        """Equal but for strides, which only place arguments in memory, and `i32` against `si32`."""
        mine, theirs = (each.element.replace("si", "i", 1) for each in (self, other))
        return (mine, self.shape, self.is_tensor) == (theirs, other.shape, other.is_tensor)

    def __str__(self) -> str:
        if not self.is_tensor:
            return self.element
        return f"tensor<{''.join(f'{_size(size)}x' for size in self.shape)}{self.element}>"


def fits(declared: Sequence[int | None], found: Sequence[int | None]) -> bool:
    """Whether two shapes can be the same at run time."""
    return len(declared) == len(found) and all(
        a is None or b is None or a == b for a, b in zip(declared, found, strict=True)
    )


def shape_text(shape: Sequence[int | None]) -> str:
    return "x".join(map(_size, shape)) or "scalar"


def _size(size: int | None) -> str:
    return "?" if size is None else str(size)
