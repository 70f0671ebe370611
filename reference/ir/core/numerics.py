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
from attnladder.reference.ir.core.types import shape_text
from attnladder.reference.ir.errors import Invalid

LIVE_COPIES = 4  # an op's operands and temporaries are in memory beside its result


def broadcast(array: Array, shape: Sequence[int]) -> Array:
    """A view that repeats `array`. It takes no memory, but NumPy must be able to count it."""
    if math.prod(size or 1 for size in shape) * array.itemsize >= 2**63:
        raise Invalid(f"a {shape_text(shape)} has too many elements")
    return np.broadcast_to(array, shape)


def strided(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A read-only view with these strides in bytes. The caller keeps it within `array`."""
    bits = array.view(f"V{array.itemsize}")  # as_strided cannot describe ml_dtypes' formats
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(array.dtype)


def make_room(shape: Sequence[int], dtype: DType) -> None:
    require_memory("a tensor", shape, LIVE_COPIES * dtype.itemsize)


def cast(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    compact = stored(array)
    make_room(compact.shape, dtype)
    return _expanded(compact.astype(dtype), array.shape)


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """NumPy's rule. Dynamic sizes that do not fit each other first show here, at run time."""
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        listed = ", ".join(map(shape_text, shapes))
        raise Invalid(f"its operands' shapes do not broadcast: {listed}") from None


def elementwise(function: Callable[..., Any], *arrays: Array) -> Array:
    shape = broadcast_shape(*(array.shape for array in arrays))
    compact = [stored(array) for array in arrays]
    make_room(np.broadcast_shapes(*(array.shape for array in compact)), arrays[-1].dtype)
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
    if math.prod(shape) != array.size and -1 not in shape:
        raise Invalid(f"a {shape_text(array.shape)} cannot be reshaped to {list(shape)}")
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
    if a.shape[-1] != b.shape[-2]:
        raise Invalid(f"a {shape_text(a.shape)} cannot be multiplied by a {shape_text(b.shape)}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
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
    empty: Any = {}
    if function.identity is None and not all(array.shape[axis] for axis in axes):
        if function not in (np.maximum, np.fmax) or array.dtype.kind != "f":
            raise Invalid(f"it reduces a {shape_text(array.shape)} along an empty axis")
        empty = {"initial": -np.inf}  # the max of a row without keys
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
