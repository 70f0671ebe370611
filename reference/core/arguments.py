"""One check for each kind of argument."""

import difflib
import math
import operator
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import (
    CACHE_FORMATS,
    F32,
    F64,
    FORMAT_NAMES,
    FORMATS,
    Array,
    DType,
)
from attnladder.reference.core.memory import require_memory

Window = tuple[int | None, int | None]

LAYOUTS_AXES = {
    "bhsd": "batch, heads, length, dim",
    "bshd": "batch, length, heads, dim",
    "thd": "tokens, heads, dim",
}
LAYOUTS = tuple(LAYOUTS_AXES)


def unknown_option(name: str, known: Iterable[str]) -> ArgumentTypeError:
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
    return ArgumentTypeError(f"unexpected keyword argument {name!r}; {advice}")


def as_array(name: str, value: Any) -> Array:
    """`np.asarray`, except that it never drops the mask of a masked array."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ArgumentTypeError(
            f"{name} is a NumPy masked array with masked elements, which attention cannot skip one "
            "by one. Hide keys with `mask` or `kv_len`, and pass a plain array, such as x.filled(0)"
        )
    try:
        return np.asarray(value)
    except ValueError as error:  # lists of unequal lengths
        raise ArgumentError(f"{name} is not an array: {error}") from None


def float_array(name: str, value: Any) -> Array:
    """An array in one of our formats, aligned and in native byte order for compiled code."""
    array = as_array(name, value)
    if array.dtype in FORMATS and array.flags.aligned:
        return array
    native = array.dtype.newbyteorder("=")
    if native not in FORMATS:
        raise ArgumentTypeError(
            f"{name} has dtype {array.dtype}; it must be one of {FORMAT_NAMES}"
            + _raw_bits_advice(array.dtype)
        )
    return array.astype(native)


def _raw_bits_advice(dtype: DType) -> str:
    """Libraries and files that lack bf16 or FP8 carry their bits as integers or as raw bytes."""
    if dtype.kind not in "iuV" or dtype.itemsize > 2:
        return ""
    what, like = ("bf16", "bfloat16") if dtype.itemsize == 2 else ("FP8", "float8_e4m3fn")
    return f". If these are the raw bits of {what}, pass a view such as x.view(ml_dtypes.{like})"


def cache_array(name: str, value: Any) -> Array:
    """`float_array` for K or V, which may also be int8 or e2m1."""
    array = as_array(name, value)
    return array if array.dtype in CACHE_FORMATS else float_array(name, array)


def operand(name: str, value: Any, layout: str, *, is_cache: bool = False) -> Array:
    """Q, K or V as a (batch, heads, length, dim) view. Packed sequences are one long batch."""
    if layout not in LAYOUTS:
        raise ArgumentError(
            f"layout is {layout!r}; it must be 'bhsd' or 'bshd', or 'thd' if packed"
        )
    array: Array = value
    if not (type(value) is np.ndarray and value.dtype in FORMATS and value.flags.aligned):
        array = cache_array(name, value) if is_cache else float_array(name, value)
    if array.ndim != len(layout):
        axes = LAYOUTS_AXES[layout]
        raise ArgumentError(
            f"{name} has shape {array.shape}; it needs {len(layout)} axes: ({axes})"
        )
    if layout == "bhsd":
        return array
    return (array[None] if layout == "thd" else array).swapaxes(1, 2)


def in_layout(array: Array, layout: str) -> Array:
    """The reverse of `operand`."""
    if layout == "bhsd":
        return array
    return array[0].swapaxes(0, 1) if layout == "thd" else array.swapaxes(1, 2)


def shape_in_layout(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """The same for a shape."""
    batch, heads, length, dim = shape
    return shape if layout == "bhsd" else (batch, length, heads, dim)[-len(layout) :]


def matching_shapes(q: Array, k: Array, v: Array, *, paged: bool) -> None:
    batch, heads, _, dim = q.shape
    k_batch, k_heads, keys, k_dim = k.shape
    v_batch, v_heads, values, _ = v.shape
    if k_dim != dim:
        raise ArgumentError(f"q has head size {dim} but k has {k_dim}; they must be equal")
    if keys != values:
        raise ArgumentError(f"k holds {keys} keys but v holds {values}; check `layout`")
    if paged and len(k) != len(v):
        raise ArgumentError(f"k has {len(k)} pages but v has {len(v)}; they must be equal")
    for name, own_batch, own_heads in ("k", k_batch, k_heads), ("v", v_batch, v_heads):
        if own_batch != batch and not paged:
            raise ArgumentError(f"q has batch size {batch} but {name} has {own_batch}")
        divides = heads % own_heads == 0 if own_heads else heads == 0
        if not divides:
            raise ArgumentError(
                f"{name} has {own_heads} heads, which does not divide q's {heads}; "
                "check the head counts and `layout`"
            )


def integer(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")


def positive_integer(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 1:
        raise ArgumentError(f"{name} is {number}; it must be at least 1")
    return number


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def finite_number(name: str, value: Any) -> float:
    if type(value) is not float:
        array = as_array(name, value)
        if array.ndim or not (array.dtype in FORMATS or array.dtype.kind in "iu"):
            raise ArgumentTypeError(f"{name} must be one real number, not {value!r}")
    if not math.isfinite(value):
        raise ArgumentError(f"{name} is {value}; it must be finite")
    return float(value)


def score_cap(value: Any) -> float:
    softcap = finite_number("softcap", value)
    if softcap < 0:
        raise ArgumentError(f"softcap is {value}; it must be positive, or 0 or None for off")
    return softcap


def per_batch(name: str, value: Any, batch: int) -> tuple[int, ...]:
    """An integer, or one for each batch, as Python integers, which cannot overflow."""
    if type(value) is int:
        return (value,) * batch
    array = as_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(
            f"{name} must be an integer or one integer per batch, not {value!r}"
        )
    if array.shape not in ((), (batch,)):
        raise ArgumentError(
            f"{name} has shape {array.shape}; give one integer, or {batch}: one a batch"
        )
    return tuple(array.tolist()) if array.ndim else (array.item(),) * batch


def query_positions(value: Any, batch: int) -> tuple[int, ...] | str:
    """`past_len` for each batch, or the word "end", which waits until `kv_len` is known."""
    if not isinstance(value, str):
        return per_batch("past_len", value, batch)
    if value != "end":
        raise ArgumentError(f"past_len is {value!r}; the only word it takes is 'end'")
    return value


def window_sides(value: Any) -> Window:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"window must be a pair (left, right), not {value!r}")
    left, right = (None if side is None else integer("a side of window", side) for side in value)
    if any(side is not None and side < 0 for side in (left, right)):
        raise ArgumentError(
            f"window is {value}; a side cannot be negative, and None leaves it open"
        )
    return left, right


def page_indices(value: Any, batch: int) -> Array:
    table = as_array("page_table", value)
    if table.dtype.kind not in "iu" and table.size:
        raise ArgumentTypeError(f"page_table has dtype {table.dtype}; it must hold integers")
    if table.ndim != 2 or len(table) != batch:
        raise ArgumentError(f"page_table has shape {table.shape}; it must be ({batch}, pages)")
    return table


def page_table_copy(value: Any, batch: int) -> Array:
    table = page_indices(value, batch)
    require_memory("page_table", table.shape, 8)
    return np.array(table, np.int64, order="C")  # a copy, so that it cannot change once checked


def pages_in_pool(table: Array, kv_len: tuple[int, ...] | None, pool: Array) -> None:
    """Every entry that holds a valid key must name a page. The entries after those are ignored."""
    if kv_len is None:
        raise ArgumentError("page_table needs kv_len, the count of valid keys in each batch")
    all_pages, _, page_size, _ = pool.shape
    outside = table.view(np.uint64) >= all_pages  # unsigned, so that negative is outside too
    if not np.count_nonzero(outside):
        return
    in_use = np.arange(table.shape[1]) * page_size < np.array(kv_len)[:, None]
    wrong = np.argwhere(outside & in_use)
    if len(wrong):
        batch, entry = wrong[0]
        raise ArgumentError(
            f"page_table[{batch}, {entry}] is {table[batch, entry]}, "
            f"but k and v hold {all_pages} pages"
        )


def broadcast(name: str, array: Array, shape: tuple[int, ...], axes: str) -> Array:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ArgumentError(
            f"{name} has shape {array.shape}, which does not broadcast to ({axes}) = {shape}"
        ) from None


def mask_view(value: Any, shape: tuple[int, ...]) -> Array:
    array = as_array("mask", value)
    if array.dtype != np.bool_:
        raise ArgumentTypeError(
            f"mask has dtype {array.dtype}; it must be boolean, with True for a key that is kept. "
            "Pass an additive mask as `bias`"
        )
    return broadcast("mask", array, shape, "batch, heads, queries, keys")


def bias_view(value: Any, shape: tuple[int, ...]) -> Array:
    if as_array("bias", value).dtype == np.bool_:
        raise ArgumentTypeError(
            "bias is boolean; it is added to the scores, so pass booleans as `mask`"
        )
    return broadcast("bias", float_array("bias", value), shape, "batch, heads, queries, keys")


def real_array(name: str, value: Any) -> Array:
    """Floats or whole numbers, as float64. Short unsigned integers are taken for raw bits."""
    array = as_array(name, value)
    may_be_bits = array.ndim > 0 and array.dtype in (np.uint8, np.uint16)
    if array.dtype.kind not in "iu" or may_be_bits:
        array = float_array(name, array)
    return array.astype(F64)


def sink_logits(value: Any, heads: int) -> Array:
    sinks = real_array("sinks", value)
    if sinks.shape != (heads,):
        raise ArgumentError(f"sinks has shape {sinks.shape}; it needs one logit a head: ({heads},)")
    if not (sinks < np.inf).all():
        raise ArgumentError("sinks holds NaN or +inf; each must be finite, or -inf for no sink")
    return sinks


def alibi_slopes(value: Any, batch: int, heads: int) -> Array:
    slopes = real_array("alibi", value)
    if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
        raise ArgumentError(
            f"alibi has shape {slopes.shape}; it needs a slope for each head: ({heads},) or "
            f"({batch}, {heads})"
        )
    if not np.isfinite(slopes).all():
        place = np.argwhere(~np.isfinite(slopes))[0].tolist()
        raise ArgumentError(f"alibi{place} is {slopes[tuple(place)]}; a slope must be finite")
    return np.broadcast_to(slopes, (batch, heads))


def descale_view(name: str, value: Any, batch: int, heads: int) -> Array:
    descale = real_array(name, value)
    if descale.ndim not in (0, 2):  # one axis could mean batches or heads
        raise ArgumentError(f"{name} has shape {descale.shape}; give a scalar or (batch, heads)")
    if not np.isfinite(descale).all():
        raise ArgumentError(f"{name} holds NaN or infinity; it must be finite")
    return broadcast(name, descale, (batch, heads), "batch, heads")


def block_scales(name: str, value: Any, cache_shape: tuple[int, ...], layout: str) -> Array:
    """A descale with its cache's axes, as a (batch or pages, heads, length, blocks) view.

    It is part of the cache: it is not copied, and what belongs to an unused key may be anything.
    """
    array = as_array(name, value)
    if array.dtype == ml_dtypes.float8_e8m0fnu:  # the powers of two in which MX scales are kept
        array = array.astype(F32)
    scales = operand(name, array, layout)
    blocks, dim = scales.shape[3], cache_shape[3]
    if blocks == 0 or dim % blocks or blocks > max(dim, 1):
        raise ArgumentError(
            f"{name} has {blocks} blocks along its last axis, which does not divide the head "
            f"size, {dim}"
        )
    shape = *cache_shape[:3], blocks
    if any(size not in (1, whole) for size, whole in zip(scales.shape, shape, strict=True)):
        raise ArgumentError(
            f"{name} has shape {array.shape}; with {blocks} blocks it must have its operand's "
            f"other axes, {shape_in_layout(shape, layout)}, or 1 in place of any of them"
        )
    return np.broadcast_to(scales, shape)
