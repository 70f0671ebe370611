"""The same values, laid out in memory in the ways that real callers lay them out."""

import math
import tempfile
from collections.abc import Mapping

import numpy as np

from attnladder.reference.core.formats import CACHE_FORMATS, FORMATS, Array

# One layout for Q, K and V alike, or a layout for each array named. The others are contiguous.
Strides = str | Mapping[str, str]

# Each layout, and the values of `Limits.strides` under which a kernel takes it.
LAYOUTS = {
    "contiguous": ("any", "rows", "contiguous"),
    "fenced": ("any", "rows", "contiguous"),  # contiguous, with NaN before and after
    "bshd": ("any", "rows"),  # a transposed view, as a model's projection gives
    "sliced": ("any", "rows"),  # part of a larger buffer, as a cache or a fused QKV is
    "expanded": ("any", "rows"),  # batches or heads that are equal share their memory
    "far": ("any", "rows"),  # the batches or pages lie billions of elements apart
    "far-heads": ("any", "rows"),
    "far-rows": ("any", "rows"),
    "scalar": ("any",),  # all elements are equal, and every stride is 0
    "transposed": ("any",),  # the last axis is not the contiguous one
    "stepped": ("any",),  # every other element, from an address that suits no vector load
}
FAR_AXES = {"far": 0, "far-heads": 1, "far-rows": 2}
INT32_RANGE = 1 << 31
_FENCE = 1 << 15


def layouts_of(strides: Strides) -> dict[str, str]:
    """The layout of each array that is not simply contiguous."""
    named = dict.fromkeys("qkv", strides) if isinstance(strides, str) else strides
    return {name: layout for name, layout in named.items() if layout != "contiguous"}


def lay_out(array: Array, layout: str) -> Array:
    """A writable copy of an array of up to four axes. Most gaps hold NaN, so a stray read shows."""
    padded = array.reshape((1,) * (4 - array.ndim) + array.shape)
    view = _room_for(padded, layout)
    view[...] = padded
    return np.asarray(view[(0,) * (4 - array.ndim)])


def _room_for(array: Array, layout: str) -> Array:
    batch, heads, length, dim = array.shape
    gap = np.nan if array.dtype in FORMATS else 3 * (array.dtype in CACHE_FORMATS)
    match layout:
        case "fenced":
            whole = np.full(array.size + 2 * _FENCE, gap, array.dtype)
            return whole[_FENCE:-_FENCE].reshape(array.shape)
        case "bshd":
            return np.empty((batch, length, heads, dim), array.dtype).swapaxes(1, 2)
        case "sliced":
            buffer = np.full((batch, heads + 1, length + 16, 3 * dim), gap, array.dtype)
            return buffer[:, 1:, :length, dim : 2 * dim]
        case "transposed":
            return np.empty((batch, heads, dim, length), array.dtype).swapaxes(2, 3)
        case "stepped":
            return np.full((batch, heads, length, 2 * dim + 1), gap, array.dtype)[..., 1::2]
        case "expanded":
            return _shared_where_equal(array, gap, axes=(0, 1, 2))
        case "scalar":
            return _shared_where_equal(array, gap, axes=(0, 1, 2, 3))
        case _ if layout in FAR_AXES and array.shape[FAR_AXES[layout]] > 1 and array.size:
            axis = FAR_AXES[layout]
            return np.moveaxis(_far_apart(np.moveaxis(array, axis, 0)), 0, axis)
    return np.empty(array.shape, array.dtype)


def _shared_where_equal(array: Array, gap: float, axes: tuple[int, ...]) -> Array:
    room = np.full(array.shape, gap, array.dtype)
    strides = list(room.strides)
    for axis in axes:
        if array.size and (array == array.take([0], axis)).all():
            strides[axis] = 0
    return np.ndarray(array.shape, array.dtype, room.view(np.uint8), strides=strides)


def _far_apart(array: Array) -> Array:
    """A view of a sparse file, which costs only the pages that are written.

    The first axis reaches past a signed 32-bit offset, and past an unsigned one too if it is long
    enough for its stride still to fit 32 bits.
    """
    count, size = len(array), math.prod(array.shape[1:])
    reach = 2 * INT32_RANGE if count > 3 else INT32_RANGE
    stride = -(-reach // (256 * (count - 1))) * 256
    with tempfile.TemporaryFile() as file:
        # The first part is for an offset that wraps to land in: it reads zeros and does not crash.
        whole = np.memmap(file, array.dtype, "w+", shape=INT32_RANGE + count * stride)
    rows = np.asarray(whole)[INT32_RANGE:].reshape(count, stride)
    return rows[:, :size].reshape(array.shape)
