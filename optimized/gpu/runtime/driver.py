"""Tensor maps for TMA, from NVIDIA's driver. CuPy does not wrap the call."""

import ctypes
import sys
from functools import cache, lru_cache

_UINT8, _UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_L2_128, _FILL_ZEROS = 0, 1, 0, 3, 2, 0


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@lru_cache(4096)
def encode_tensor_map(
    address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int
) -> bytes:
    """For boxes of `box_rows` rows by 128 bytes, swizzled. The driver counts axes inside out."""
    room = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(room) // 64) * 64
    status = _driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned),
        _UINT8 if itemsize == 1 else _UINT16,
        4,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 4)(*shape[::-1]),
        (ctypes.c_uint64 * 3)(*strides[2::-1]),
        (ctypes.c_uint32 * 4)(128 // itemsize, box_rows, 1, 1),
        (ctypes.c_uint32 * 4)(1, 1, 1, 1),
        _NO_INTERLEAVE,
        _SWIZZLE_128,
        _PROMOTE_L2_128,
        _FILL_ZEROS,
    )
    if status:
        raise RuntimeError(f"CUDA error {status} in a tensor map of {shape}, strides {strides}")
    return ctypes.string_at(aligned, 128)
