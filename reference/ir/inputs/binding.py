"""Checking the arguments that a caller gives a function, and casting them to its types."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.arguments import as_array
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import Array
from attnladder.reference.core.raw_bits import refuse_raw_bits
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Function
from attnladder.reference.ir.core.types import FLOATS, Type, shape_text


def bind(function: Function, given: Sequence[Any]) -> list[Array]:
    """Logical arrays of the declared types. One that is so already is not copied."""
    declared = [argument.type for argument in function.body.arguments]
    if len(given) != len(declared):
        raise ArgumentTypeError(
            f"@{function.name} takes {len(declared)} arguments but got {len(given)}: "
            f"({', '.join(map(str, declared))})"
        )
    names = [f"arg{index}" for index in range(len(given))]
    return [
        _shaped(name, _converted(name, as_array(name, value), type), type)
        for name, value, type in zip(names, given, declared, strict=True)
    ]


def _converted(name: str, array: Array, type: Type) -> Array:
    if array.dtype == type.dtype:
        return array
    if type.is_complex and array.dtype.kind in "fc":
        return numerics.cast(array, type.dtype)
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        hint = "; save bf16 and FP8 as float32" if array.dtype.kind == "V" else ""
        raise ArgumentTypeError(
            f"{name} has dtype {array.dtype}, which does not hold real numbers{hint}"
        )
    if type.is_float:
        refuse_raw_bits(name, array, type.dtype)
    with np.errstate(all="ignore"):
        converted = numerics.cast(array, type.dtype)
        before = numerics.stored(array)
        after = converted[tuple(map(slice, before.shape))]
        if type.is_float:  # rounding is what a cast is for, but overflow is not
            changed = ~np.isfinite(after) & ~np.isnan(before) & (after != before)
        else:
            changed = after != before
    if changed.any():
        raise ArgumentError(f"{name} holds {before[changed][0]}, which does not fit {type.element}")
    return converted


def _shaped(name: str, array: Array, type: Type) -> Array:
    if type.admits(array.shape):
        return array
    if array.size == 1 and set(type.shape) <= {1}:  # a length, given as a plain number
        return array.reshape(type.static_shape)
    flat = ""
    if type.strides is not None and None not in type.shape:
        if array.ndim == 1 and array.size >= buffer_size(type):
            return in_buffer(np.ascontiguousarray(array), type)
        flat = f", or a flat buffer of at least {buffer_size(type)} elements"
    raise ArgumentError(
        f"{name} has shape {shape_text(array.shape)}, but must be {shape_text(type.shape)}{flat}"
    )


def buffer_size(type: Type) -> int:
    shape = type.static_shape
    reach = sum((size - 1) * stride for size, stride in zip(shape, type.strides or (), strict=True))
    return reach + 1 if math.prod(shape) else 0


def in_buffer(buffer: Array, type: Type) -> Array:
    strides = [stride * buffer.itemsize for stride in type.strides or ()]
    return numerics.strided(buffer, type.static_shape, strides)
