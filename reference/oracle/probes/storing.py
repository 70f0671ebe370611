"""From a probe's real values to the numbers that a cache stores."""

import numpy as np

from attnladder.reference.core.formats import (
    ALL_FORMATS,
    CACHE_FORMATS,
    F32,
    F64,
    FORMATS,
    INT8,
    Array,
    DType,
)

# A kernel for a block format keeps its scales in that format, so these have no more digits: a power
# of two for the 32 channels of an MX block, and an e4m3's four bits for the 16 of an NVFP4 one.
_SCALE_BITS = {32: 1, 16: 4}


def store(values: Array, dtype: DType) -> Array:
    if values.dtype == dtype and dtype not in (F32, F64):
        return values  # it is stored already
    largest = min(ALL_FORMATS[dtype].largest, FORMATS[F32].largest)
    if dtype in CACHE_FORMATS:  # which have no NaN
        values = np.nan_to_num(values, nan=largest)
    values = values.round() if dtype == INT8 else values
    return values.clip(-largest, largest).astype(dtype, copy=False)


def in_blocks(
    values: Array, dtype: DType, width: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """What is stored, and an f32 scale for each `width` channels of each key.

    A quantiser's scales are nearly equal, which would hide the use of the wrong one. These differ
    by up to a factor of four more. NaN in a block makes its scale NaN.
    """
    blocks = values.reshape(*values.shape[:-1], -1, width)
    peaks = np.abs(blocks).max(-1)
    least = peaks / ALL_FORMATS[dtype].largest if dtype.itemsize == 1 else 0 * peaks
    scales = np.where(least == 0, 0.5, least) * 4 ** rng.random(least.shape, F32)
    fraction, exponent = np.frexp(scales)
    unit = 2.0 ** -_SCALE_BITS.get(width, 24)
    scales = np.ldexp(np.ceil(fraction / unit) * unit, exponent).astype(F32)
    return store((blocks / scales[..., None]).reshape(values.shape), dtype), scales
