"""The emulator's counterpart of the driver's `cuTensorMapEncodeTiled`. copies.cpp reads it."""

import struct
from collections.abc import Sequence

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array

# As PTX numbers them. Only a copy that adds, or takes a maximum, needs more than their size.
_ELEMENTS = {"uint16": 1, "uint32": 2, "int32": 3, "uint64": 4, "int64": 5}
_ELEMENTS |= {"float16": 6, "float32": 7, "float64": 9, "bfloat16": 10}


def tensor_map(array: Array, box: Sequence[int], *, swizzle: int = 0) -> Array:
    """A `CUtensorMap` of `array`, to pass to a kernel. Name `array` in its `reachable` too.

    `box` is the shape that TMA copies, with its axes in the array's order. `swizzle` is 0, or the
    32, 64 or 128 bytes of a row of the box.
    """
    layout = array.itemsize, array.shape, array.strides
    encoded = encode(
        array.ctypes.data, *layout, box, swizzle, element=_ELEMENTS.get(array.dtype.name, 0)
    )
    return np.frombuffer(encoded, "V128")


def encode_tensor_map(
    address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int
) -> bytes:
    """The rungs' `TensorMap`, for boxes of `box_rows` rows of 128 bytes, with that swizzle.

    `shape`, and `strides` in bytes, are (batch, head, row, column).
    """
    return encode(address, itemsize, shape, strides, (1, 1, box_rows, 128 // itemsize), 128)


def encode(
    address: int,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    *,
    fills_with_nan: bool = False,
    rounds_to_tf32: bool = False,
    element: int = 0,
) -> bytes:
    """The innermost axis is last, and strides are in bytes. The limits are the driver's."""
    rank = len(box)
    if not 1 <= rank <= 5 or not all(1 <= size <= 256 for size in box):
        raise ArgumentError(f"the box is {box}; it must be 1 to 5 sizes, each from 1 to 256")
    if not len(shape) == len(strides) == rank or not all(0 < size <= 2**32 for size in shape):
        raise ArgumentError(
            f"shape is {shape}; it must be {rank} sizes from 1 to 2**32, with {rank} strides"
        )
    if itemsize not in (1, 2, 4, 8) or strides[-1] != itemsize:
        raise ArgumentError(f"itemsize is {itemsize}; it must be 1, 2, 4 or 8, and the last stride")
    if address % 16 or not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides[:-1]):
        raise ArgumentError(
            f"the address is {address:#x} and the strides are {strides}; "
            "rows must start on 16-byte boundaries, with strides from 0 to below 2**40"
        )
    row_bytes = box[-1] * itemsize
    if swizzle not in (0, 32, 64, 128) or row_bytes % 16 or row_bytes > (swizzle or row_bytes):
        raise ArgumentError(
            f"a row of the box has {row_bytes} bytes, and the swizzle is {swizzle}; a row must be "
            "a multiple of 16 bytes, and no longer than a swizzle of 32, 64 or 128"
        )
    axes = [size for sizes in (box, shape, strides) for size in (*sizes[::-1], 0, 0, 0, 0)[:5]]
    flags = rank, itemsize, swizzle, fills_with_nan, rounds_to_tf32, element
    return struct.pack("=8sQ6B5H10q16x", b"emulated", address, *flags, *axes)
