"""The NumPy steps that dialects share. Every large allocation of the interpreter is made here.

A broadcast is a view with stride 0, and these functions keep it one: they work on the stored
elements and broadcast the answer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array, DType
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.views import stored as stored

LIVE_COPIES = 4  # an op's operands and temporaries are in memory beside its result


def strided(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A read-only view with these strides in bytes. The caller keeps it within `array`."""
    bits = array.view(f"u{array.itemsize}")  # as_strided cannot describe ml_dtypes' formats
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(array.dtype)


def make_room(shape: Sequence[int], dtype: DType) -> None:
    require_memory("a tensor", shape, LIVE_COPIES * dtype.itemsize)


def cast(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    compact = stored(array)
    make_room(compact.shape, dtype)
    return _expanded(compact.astype(dtype), array.shape)


def elementwise(function: Callable[..., Any], *arrays: Array) -> Array:
    compact = [stored(array) for array in arrays]
    make_room(np.broadcast_shapes(*(array.shape for array in compact)), arrays[-1].dtype)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return _expanded(np.asarray(function(*compact)), shape)


def _expanded(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def reshape_view(array: Array, shape: Sequence[int]) -> Array | None:
    """The reshaped array if that takes no copy."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def reshape(array: Array, shape: Sequence[int]) -> Array:
    view = reshape_view(array, shape)
    if view is not None:
        return view
    make_room(shape, array.dtype)
    return array.reshape(shape)


def contiguous(array: Array) -> Array:
    if not array.flags.c_contiguous:
        make_room(array.shape, array.dtype)
    return np.asarray(array, order="C")


def writable(array: Array) -> Array:
    """A copy to change in place."""
    make_room(array.shape, array.dtype)
    return np.array(array, order="C")


def matmul(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    make_room((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    # BLAS wants a unit stride in each matrix, and NumPy is many times slower without it.
    a, b = (x if x.itemsize in x.strides[-2:] else contiguous(x) for x in (a, b))
    product: Array = a @ b
    return product


def contract(a: Array, b: Array, axes: Sequence[int]) -> Array:
    """The sum of `a * b` over `axes`, kept with length 1, as a product of matrices."""
    shape = a.shape
    a, b = stored(a), stored(b)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = [axis for axis in kept if b.shape[axis] == 1]
    columns = [axis for axis in kept if a.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in kept if axis not in rows + columns]
    terms = [shape[axis] for axis in axes]

    def matrices(array: Array, own: list[int], other: list[int]) -> Array:
        array = array.transpose(*other, *batch, *own, *axes)[(0,) * len(other)]
        array = np.broadcast_to(array, (*array.shape[: -len(axes)], *terms))
        return reshape(array, (*array.shape[: len(batch)], -1, math.prod(terms)))

    product = matmul(matrices(a, rows, columns), matrices(b, columns, rows).mT)
    sizes = [max(a.shape[axis], b.shape[axis]) for axis in batch + rows + columns]
    order = np.argsort([*batch, *rows, *columns, *axes])
    return product.reshape(sizes + [1] * len(axes)).transpose(order)


def reduce(function: np.ufunc, array: Array, axes: Sequence[int]) -> Array:
    """Reduce over `axes`, and keep them with length 1."""
    empty: Any = {"initial": -np.inf} if function is np.maximum and not array.size else {}
    # NumPy sums pairwise only along contiguous memory, and a running sum drifts.
    return np.asarray(function.reduce(contiguous(array), tuple(axes), keepdims=True, **empty))


def softmax(scores: Array, axis: int, rounded: Callable[[Array], Array]) -> Array:
    """The softmax as compilers lower it, `rounded` after each step. A row of -inf gives NaN."""
    shifted = rounded(elementwise(np.subtract, scores, reduce(np.maximum, scores, [axis])))
    weights = rounded(elementwise(np.exp, shifted))
    inverse = rounded(1 / rounded(reduce(np.add, weights, [axis])))
    return elementwise(np.multiply, weights, inverse)


def signed(array: Array) -> Array:
    """MLIR's integers have no sign, and each op says how it reads them. A true i1 is -1 here."""
    if array.dtype == np.bool_:
        return -array.astype(np.int8)
    return array.view(f"i{array.itemsize}") if array.dtype.kind in "iu" else array.astype(np.int8)


def unsigned(array: Array) -> Array:
    bits = array.view(f"u{array.itemsize}")
    return bits if array.dtype.kind in "biu" else bits & 0xF  # an i4 has a byte to itself


def erf(array: Array) -> Array:
    return np.vectorize(math.erf, otypes=[array.dtype])(array)  # type: ignore[no-any-return]
