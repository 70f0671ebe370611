"""Getting tensors into FP8: scales, saturation, and a rotation that spreads outliers.

The other half of FP8 attention, the scaling of P, is `Precision.probs_scale`.
"""

import math
from typing import Any

import numpy as np

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import (
    F32,
    F64,
    FORMATS,
    FP8,
    Array,
    DType,
    float_dtype,
    short_name,
    store_as,
)


def quantize(
    x: Any, dtype: Any = "e4m3fn", *, per: str = "tensor", descale: Any = None, layout: str = "bhsd"
) -> tuple[Array, Array]:
    """`(stored, descale)`, such that `stored * descale` is near `x`."""
    dtype, x = float_dtype(dtype), arguments.float_array("x", x).astype(F64)
    if dtype not in FP8:
        raise ArgumentError(
            f"dtype is {short_name(dtype)}; choose from {', '.join(map(short_name, FP8))}"
        )
    if per not in ("tensor", "head"):
        raise ArgumentError(f"per is {per!r}; it must be 'tensor' or 'head'")
    if descale is None:
        descale = _descale_that_fills(dtype, x, per, layout)
    descale = arguments.real_array("descale", descale).astype(F32)
    if not (descale > 0).all():
        raise ArgumentError("descale must be positive")
    return store_as(x / _broadcastable(x, descale, layout), dtype), descale


def _descale_that_fills(dtype: DType, x: Array, per: str, layout: str) -> Array:
    """The descale with which x's largest finite magnitude is stored as the format's largest."""
    size = np.where(np.isfinite(x), np.abs(x), 0)
    if per == "tensor":
        peak = size.max(initial=0)
    else:
        peak = _by_head(size, layout).max(axis=(2, 3), initial=0)
    f32 = FORMATS[F32]
    within_f32 = np.clip(peak / FORMATS[dtype].largest, f32.underflow, f32.largest)
    return np.where(peak > 0, within_f32, 1)


def dequantize(stored: Any, descale: Any = 1.0, *, layout: str = "bhsd") -> Array:
    """`stored * descale`, in f32."""
    stored = arguments.float_array("stored", stored)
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
    return arguments.operand("a tensor with a scale per head", x, layout)


def _broadcastable(x: Array, descale: Array, layout: str) -> Array:
    """A scalar or (batch, heads) descale, shaped to multiply `x`."""
    if descale.ndim == 0:
        arguments.descale_view("descale", descale, 1, 1)  # the rules of `attention`
        return descale
    batch, heads = _by_head(x, layout).shape[:2]
    arguments.descale_view("descale", descale, batch, heads)
    return descale[:, :, None, None] if layout == "bhsd" else descale[:, None, :, None]
