"""The floating-point formats that attention is stored in, and how much each one rounds."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnladder.reference.core.errors import ArgumentTypeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

F64: DType = np.dtype(np.float64)
F32: DType = np.dtype(np.float32)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3FN: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E4M3FNUZ: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
INT8: DType = np.dtype(np.int8)
E2M1: DType = np.dtype(ml_dtypes.float4_e2m1fn)  # one value in a byte


@dataclass(frozen=True)
class Format:
    """Rounding `x` to a format moves it by at most `roundoff * |x| + underflow`."""

    name: str
    roundoff: float
    underflow: float
    largest: float


def _describe(name: str, dtype: DType, *, flushes: bool) -> Format:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    # Hardware may flush the subnormals of the wide-range formats, which loses all of them.
    underflow = float(info.smallest_normal) if flushes else float(info.smallest_subnormal) / 2
    return Format(name, float(info.eps) / 2, underflow, float(info.max))


FORMATS: dict[DType, Format] = {
    F64: _describe("f64", F64, flushes=True),
    F32: _describe("f32", F32, flushes=True),
    F16: _describe("f16", F16, flushes=False),
    BF16: _describe("bf16", BF16, flushes=True),
    E4M3FN: _describe("e4m3fn", E4M3FN, flushes=False),
    E4M3FNUZ: _describe("e4m3fnuz", E4M3FNUZ, flushes=False),
    E5M2: _describe("e5m2", E5M2, flushes=False),
}
FP8 = (E4M3FN, E4M3FNUZ, E5M2)
# Only K and V are stored in these. No kernel rounds to them, so all that matters is their range.
CACHE_FORMATS = {
    INT8: Format("int8", roundoff=0, underflow=0.5, largest=127),
    E2M1: _describe("e2m1", E2M1, flushes=False),
}
ALL_FORMATS = FORMATS | CACHE_FORMATS
FORMAT_NAMES = ", ".join(format.name for format in FORMATS.values())

# Keyed by our short names ("bf16") and by NumPy's ("bfloat16").
_BY_NAME = {name: dtype for dtype, each in ALL_FORMATS.items() for name in (each.name, dtype.name)}


def float_dtype(spelling: Any, argument: str = "dtype") -> DType:
    """The dtype for a name such as "bf16", or for a NumPy, JAX or PyTorch dtype."""
    return _dtype_among(FORMATS, spelling, argument)


def cache_dtype(spelling: Any, argument: str = "dtype") -> DType:
    """The same for K or V, which may also be int8 or e2m1."""
    return _dtype_among(ALL_FORMATS, spelling, argument)


def _dtype_among(formats: dict[DType, Format], spelling: Any, argument: str) -> DType:
    if isinstance(spelling, type):
        name = np.dtype(spelling).name
    else:
        name = str(spelling).removeprefix("torch.")
    if name not in _BY_NAME or _BY_NAME[name] not in formats:
        names = ", ".join(format.name for format in formats.values())
        raise ArgumentTypeError(f"{argument} is {name}; it must be one of {names}")
    return _BY_NAME[name]


def short_name(dtype: DType) -> str:
    return ALL_FORMATS[dtype].name if dtype in ALL_FORMATS else dtype.name


def coarsest(*dtypes: DType) -> DType:
    """The format that keeps the fewest digits."""
    return max(dtypes, key=lambda dtype: FORMATS[dtype].roundoff)


def saturate(values: Array, dtype: DType) -> Array:
    """`values` as far as `dtype` reaches, still in their own type and not yet rounded.

    FP8 saturates, as the conversion of a GPU does: whatever lies beyond the format, infinity too,
    becomes its largest value, and NaN stays NaN. A plain cast turns 500 into NaN in e4m3fn. The
    wider formats are left to overflow to infinity.
    """
    if dtype not in FP8:
        return values
    largest = FORMATS[dtype].largest
    return np.asarray(values.clip(-largest, largest))


def store_as(values: Array, dtype: DType) -> Array:
    """A result in the format that it is returned in."""
    return saturate(values, dtype).astype(dtype, copy=False)


def round_to(values: Array, dtype: DType) -> Array:
    """`values` with only the digits that `dtype` keeps, still in their own type."""
    return values.astype(dtype, copy=False).astype(values.dtype, copy=False)
