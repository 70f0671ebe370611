"""The same values, laid out in memory in the ways that real callers lay them out."""

import tempfile

import numpy as np

from attnladder.reference.core.formats import Array

# Each layout, and the values of `Limits.strides` under which a kernel takes it.
LAYOUTS = {
    "contiguous": ("any", "rows", "contiguous"),
    "bshd": ("any", "rows"),  # a transposed view, as a model's projection gives
    "sliced": ("any", "rows"),  # part of a larger buffer, as a cache or a fused QKV is
    "far": ("any", "rows"),  # the last batch or page starts 2**31 elements in
    "transposed": ("any",),  # the last axis is not the contiguous one
    "fenced": ("any", "rows", "contiguous"),  # contiguous, with NaN before and after
}
INT32_RANGE = 1 << 31
_FENCE = 1 << 15


def lay_out(array: Array, layout: str) -> Array:
    """A writable copy of a 4-D array. Most gaps hold NaN, so that a stray read shows."""
    batch, heads, length, dim = array.shape
    view: Array
    match layout:
        case "bshd":
            view = np.empty((batch, length, heads, dim), array.dtype).swapaxes(1, 2)
        case "transposed":
            view = np.empty((batch, heads, dim, length), array.dtype).swapaxes(2, 3)
        case "sliced":
            whole = np.full((batch, heads + 1, length + 16, 3 * dim), np.nan, array.dtype)
            view = whole[:, 1:, :length, dim : 2 * dim]
        case "fenced":
            whole = np.full(array.size + 2 * _FENCE, np.nan, array.dtype)
            view = whole[_FENCE:-_FENCE].reshape(array.shape)
        case "far" if batch > 1:
            view = _far_apart(array)
        case _:
            view = np.empty(array.shape, array.dtype)
    view[...] = array
    return view


def _far_apart(array: Array) -> Array:
    """A view of a sparse file, which costs only the pages that are written."""
    batch, size = len(array), array[0].size
    stride = -(-INT32_RANGE // (256 * (batch - 1))) * 256
    with tempfile.TemporaryFile() as file:
        # The first half is for an offset that wraps to land in: it reads zeros and does not crash.
        whole = np.memmap(file, array.dtype, "w+", shape=INT32_RANGE + batch * stride)
    rows = np.asarray(whole)[INT32_RANGE:].reshape(batch, stride)
    return rows[:, :size].reshape(array.shape)
