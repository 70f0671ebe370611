"""Telling a narrow float's raw bits from numbers.

NumPy's files have no name for bf16 or FP8, so people save their bits as integers of the same width.
Read as a number, the bf16 1.0 is then 16,256.
"""

import ml_dtypes
import numpy as np

from attnladder.reference.core.errors import ArgumentTypeError
from attnladder.reference.core.formats import BF16, Array, DType

# As 16-bit integers, signed or not, the bf16 values between 2^-63 and 2^64 are at least this large.
_TYPICAL_BITS = 1 << 13


def refuse_raw_bits(name: str, array: Array, wanted: DType) -> None:
    """Raise if integers that are about to be cast to the float type `wanted` could be bits."""
    if array.dtype.kind not in "iu" or array.itemsize > 2:
        return
    sizes = np.abs(array[array != 0].astype(np.int32))
    if not sizes.size:
        return
    if array.itemsize == wanted.itemsize:
        # As bits, the smallest integers would be subnormals and NaNs, so those are numbers.
        info = ml_dtypes.finfo(wanted)  # type: ignore[no-untyped-call, unused-ignore]
        suspect, held = sizes.max() >= 2**info.nmant, wanted
    else:
        suspect, held = array.itemsize == 2 and np.median(sizes) >= _TYPICAL_BITS, BF16
    if suspect:
        library = "np" if held.isbuiltin == 1 else "ml_dtypes"
        raise ArgumentTypeError(
            f"{name} is {array.dtype.name}, and may hold the raw bits of {held.name}. If so, pass "
            f"or save x.view({library}.{held.name}).astype(np.float32); if it holds numbers, "
            "x.astype(np.float32)"
        )
