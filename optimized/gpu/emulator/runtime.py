"""The structs of runtime.h and host.h, as ctypes sees them."""

import ctypes
import os
import threading
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import build
from attnladder.reference.core.formats import E4M3FN, F32, Array, DType
from attnladder.reference.lanes.instructions import INSTRUCTIONS, Layout, ldmatrix_x4

MEMORY_COUNTS = (
    "global_bytes_read",
    "global_bytes_written",
    "shared_bytes_read",
    "shared_bytes_written",
)
COUNTS = (*MEMORY_COUNTS, "barriers", "shuffles", "bank_conflicts")
# The FP8 products that NVIDIA sums at once, by an instruction's lanes: Ada's mma, Hopper's wgmma.
_NARROW_TERMS = {32: 16, 128: 32}

# The runtime has one set of fibers, and shared arrays are statics, so launches take turns. A fork
# takes a turn too: its child would otherwise get half a launch, and a lock that nobody releases.
ONE_AT_A_TIME = threading.RLock()
os.register_at_fork(
    before=ONE_AT_A_TIME.acquire,
    after_in_parent=ONE_AT_A_TIME.release,
    after_in_child=ONE_AT_A_TIME.release,
)


def _fields(type: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, type) for name in names.split()]


class Parameter(ctypes.Structure):
    _fields_ = (("kind", c_char), ("is_pointer", c_bool), ("bytes", c_int))


class Region(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_size_t, "start bytes"),
        *_fields(c_int, "is_shared is_writable is_counted"),
    )


class Instruction(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_int, "m n k lanes element_bytes narrow_terms"),
        *_fields(c_void_p, "a b d values"),
        ("count", c_uint64),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "entry arguments"),
        *_fields(c_uint * 3, "grid block"),
        *_fields(c_int, "wave_size is_traced"),
        ("regions", POINTER(Region)),
        ("instructions", POINTER(Instruction)),
        ("ldmatrix", c_void_p),
        ("region_count", c_int),
        ("counts", c_uint64 * len(COUNTS)),
        ("message", c_char * 1024),
        ("files", c_char_p * 4),
        ("lines", c_int * 4),
        ("code", c_size_t * 4),
    )


@cache
def library() -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(build.runtime_library()))
    runtime.emu_run.argtypes, runtime.emu_run.restype = (POINTER(Launch), c_uint64), c_bool
    return runtime


def address_of(symbol: str) -> int:
    return ctypes.addressof(c_char.in_dll(library(), symbol))


@cache
def _values(dtype: DType) -> Array:
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(F32)


def _positions(layout: Layout) -> Array:
    return np.ascontiguousarray(np.ravel_multi_index(layout.coordinates, layout.shape), np.intc)


@cache
def _tables(name: str) -> list[Array | None]:
    each = INSTRUCTIONS[name]
    b = None if each.b is None else _positions(each.b)
    return [_positions(each.a), b, _positions(each.d), _values(each.dtype)]


def instructions() -> list[Instruction]:
    """The matrix instructions of `reference/lanes`, each with its count at 0."""
    return [
        Instruction(
            name.encode(),
            *each.shape,
            each.d.lanes,
            each.dtype.itemsize,
            _NARROW_TERMS[each.d.lanes] if each.dtype == E4M3FN else 0,
            *(None if table is None else table.ctypes.data for table in _tables(name)),
        )
        for name, each in INSTRUCTIONS.items()
    ]


@cache
def ldmatrix_positions() -> Array:
    return np.stack([_positions(ldmatrix_x4(trans=trans)) for trans in (False, True)])
