"""Getting tensors into 8 or 4 bits: scales, saturation, and a rotation that spreads outliers.

The other half of FP8 attention, the scaling of P, is `Precision.probs_scale`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import (
    ALL_FORMATS,
    CACHE_FORMATS,
    E2M1,
    E4M3FN,
    F32,
    F64,
    FORMATS,
    FP8,
    INT8,
    Array,
    DType,
    cache_dtype,
    round_to,
    short_name,
    store_as,
)


class BlockFormat(NamedTuple):
    """Narrow elements, of which each `block` along the last axis share a scale."""

    dtype: DType
    block: int


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(E4M3FN, 32),
    "mxfp4": BlockFormat(E2M1, 32),
    "nvfp4": BlockFormat(E2M1, 16),
}
NARROW = *FP8, *CACHE_FORMATS


def quantize(
    x: Any, dtype: Any = "e4m3fn", *, per: str = "tensor", descale: Any = None, layout: str = "bhsd"
) -> tuple[Array, Array]:
    """`(stored, descale)`, such that `stored * descale` is near `x`."""
    x = arguments.float_array("x", x)
    if per not in ("tensor", "head", "token"):
        raise ArgumentError(f"per is {per!r}; it must be 'tensor' or 'head', or 'token'")
    if isinstance(dtype, str) and dtype in BLOCK_FORMATS:
        if per != "tensor":
            raise ArgumentError(f"{dtype} has a scale for each block, so it takes no per={per!r}")
        return _in_blocks(x, dtype, descale)

    dtype, x = cache_dtype(dtype), x.astype(F64)
    if dtype not in NARROW:
        names = ", ".join([*map(short_name, NARROW), *BLOCK_FORMATS])
        raise ArgumentError(f"dtype is {short_name(dtype)}; choose from {names}")
    if descale is None:
        descale = _descale_that_fills(dtype, x, per, layout)
    descale = arguments.real_array("descale", descale).astype(F32)
    if not (descale > 0).all():
        raise ArgumentError("descale must be positive")
    return _stored(x / _broadcastable(x, descale, layout), dtype), descale


def _stored(values: Array, dtype: DType) -> Array:
    """Rounded to the nearest, with ties to even. int8 stops at -127, so that it is symmetric."""
    if dtype in FP8:
        return store_as(values, dtype)
    if np.isnan(values).any():
        raise ArgumentError(f"x holds NaN, which {short_name(dtype)} cannot store")
    largest = CACHE_FORMATS[dtype].largest
    values = values.clip(-largest, largest)
    return (np.rint(values) if dtype == INT8 else values).astype(dtype)


def _finite_sizes(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)


def _descale_that_fills(dtype: DType, x: Array, per: str, layout: str) -> Array:
    """The descale with which x's largest finite magnitude is stored as the format's largest."""
    size = _finite_sizes(x)
    if per == "tensor":
        peak = size.max(initial=0)
    elif per == "head":
        peak = _by_head(size, layout).max(axis=(2, 3), initial=0)
    else:
        _by_head(size, layout)  # with fewer axes, the descale would be taken for one per head
        peak = size.max(axis=-1, keepdims=True, initial=0)
    f32 = FORMATS[F32]
    within_f32 = np.clip(peak / ALL_FORMATS[dtype].largest, f32.underflow, f32.largest)
    return np.where(peak > 0, within_f32, 1)


def _in_blocks(x: Array, name: str, tensor_scale: Any) -> tuple[Array, Array]:
    """The arithmetic is in f32, as it is in the libraries whose bits these match."""
    dtype, block = BLOCK_FORMATS[name]
    if x.ndim < 3 or x.shape[-1] % block:
        raise ArgumentError(
            f"x has shape {x.shape}; {name} needs K or V, with a head size that its blocks of "
            f"{block} divide"
        )
    if tensor_scale is not None and name != "nvfp4":
        raise ArgumentError(f"{name} derives every scale from its block, so it takes no descale")
    blocks = x.astype(F32).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    peaks, largest = _finite_sizes(blocks).max(-1), ALL_FORMATS[dtype].largest
    if name == "nvfp4":
        descale, factor = _nvfp4_scales(peaks, tensor_scale)
        scaled = blocks * factor[..., None]
    else:
        # A power of two, which gives the block's peak the largest exponent that an element has.
        # Its mantissa may still be too large, and then it saturates.
        exponent = np.where(peaks > 0, np.frexp(peaks)[1] - math.frexp(largest)[1], -127)
        descale = np.ldexp(np.ones_like(peaks), exponent.clip(-127, 127))
        scaled = blocks / descale[..., None].astype(F64)
    # The scale's format has a NaN, which stands for the whole block.
    has_nan = np.isnan(blocks).any(-1)
    descale[has_nan], scaled[has_nan] = np.nan, 0
    return _stored(scaled, dtype).reshape(x.shape), descale


def _nvfp4_scales(peaks: Array, tensor_scale: Any) -> tuple[Array, Array]:
    """Each block's descale, which is an e4m3 times the tensor's f32 scale, and its reciprocal."""
    element, e4m3 = CACHE_FORMATS[E2M1].largest, FORMATS[E4M3FN].largest
    if tensor_scale is None:  # with this one, the largest block gets the largest e4m3
        tensor_scale = max(peaks.max(initial=0) / F32.type(element * e4m3), 2.0**-120)
    scale = F32.type(arguments.finite_number("descale", tensor_scale))
    if not scale > 0:
        raise ArgumentError("descale must be positive")
    smallest_normal = 2.0**-6
    own = round_to((peaks / F32.type(element) / scale).clip(smallest_normal, e4m3), E4M3FN)
    return own * scale, 1 / scale / own


def dequantize(stored: Any, descale: Any = 1.0, *, layout: str = "bhsd") -> Array:
    """`stored * descale`, in f32."""
    stored = arguments.cache_array("stored", stored)
    descale = arguments.real_array("descale", descale).astype(F32)
    return np.asarray(stored.astype(F32) * _broadcastable(stored, descale, layout))


def hadamard_rotate(x: Any, *, seed: int = 0) -> Array:
    """Random signs, then a Hadamard transform of the last axis. f32, or f64 if `x` is."""
    x = arguments.float_array("x", x)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ArgumentError(f"x has shape {x.shape}; its last axis must be of even size")
    dim, working = x.shape[-1], F64 if x.dtype == F64 else F32
    rotated = x.astype(working) * np.random.default_rng(seed).choice([-1, 1], dim).astype(working)
    # The transform needs a power of two, so take the largest that divides the size: 96 is three
    # blocks of 32. Each level replaces pairs that lie 2**level apart by their sum and difference.
    block = math.gcd(dim, 1 << dim.bit_length())
    for level in range(block.bit_length() - 1):
        pairs = rotated.reshape(-1, 2, 1 << level)
        rotated = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return np.asarray(rotated.reshape(x.shape) / math.sqrt(block))


def _by_head(x: Array, layout: str) -> Array:
    return arguments.operand("a tensor with more than one scale", x, layout, is_cache=True)


def _broadcastable(x: Array, descale: Array, layout: str) -> Array:
    """A descale in any of the shapes that `attention` takes, shaped to multiply `x`."""
    if descale.ndim == 0:
        arguments.descale_view("descale", descale, 1, 1)
        return descale
    if descale.ndim > 2:
        layout = "thd" if x.ndim == 3 else layout
        blocks = arguments.block_scales("descale", descale, _by_head(x, layout).shape, layout)
        return descale.repeat(x.shape[-1] // blocks.shape[3], axis=-1)
    batch, heads = _by_head(x, layout).shape[:2]
    arguments.descale_view("descale", descale, batch, heads)
    return arguments.in_layout(descale[:, :, None, None], layout)
