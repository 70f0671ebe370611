"""The structs of runtime.h and host.h, as ctypes sees them."""

import ctypes
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from attnladder.optimized.gpu.emulator import build
from attnladder.reference.core.formats import E4M3FN, E5M2, F32, Array, DType
from attnladder.reference.lanes.instructions import INSTRUCTIONS, Layout, ldmatrix_x4

MEMORY_COUNTS = (
    "global_bytes_read",
    "global_bytes_written",
    "shared_bytes_read",
    "shared_bytes_written",
)
SECTOR_COUNTS = "global_sectors_read", "global_sectors_written"
COUNTS = (*MEMORY_COUNTS, "barriers", "shuffles", "bank_conflicts", *SECTOR_COUNTS, "instructions")
# The FP8 products that NVIDIA sums at once, by an instruction's lanes: Ada's mma, Hopper's wgmma.
_NARROW_TERMS = {32: 16, 128: 32}
_LEAST_EXPONENTS = {E4M3FN: -6, E5M2: -14}  # of a normal number

# The runtime has one set of fibers, and shared arrays are statics, so launches take turns. A fork
# takes a turn too: its child would otherwise get half a launch, and a lock that nobody releases.
ONE_AT_A_TIME = threading.RLock()
os.register_at_fork(
    before=ONE_AT_A_TIME.acquire,
    after_in_parent=ONE_AT_A_TIME.release,
    after_in_child=ONE_AT_A_TIME.release,
)


def fields(type: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, type) for name in names.split()]


class Outcome(IntEnum):
    BLOCK_DONE, PAUSED, FAULT, START_AGAIN = range(4)


class Earlier(IntEnum):
    """Which of a race's two places comes first in the program."""

    NO_ADVICE, FIRST_PLACE, SECOND_PLACE, UNKNOWN = range(4)


class Parameter(ctypes.Structure):
    _fields_ = (
        ("kind", c_char),
        ("is_pointer", c_bool),
        ("bytes", c_int),
        ("may_be_pointer", c_bool),  # PTX cannot tell one from an integer
    )


class Region(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *fields(c_size_t, "start bytes"),
        *fields(c_int, "is_shared is_writable is_counted is_watched was_read"),
    )


class Instruction(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *fields(c_int, "m n k lanes element_bytes narrow_terms"),
        ("least_exponents", c_int * 2),
        *fields(c_void_p, "a b d a_values b_values"),
        ("count", c_uint64),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "entry arguments"),
        *fields(c_uint * 3, "grid block"),
        *fields(c_int, "wave_size is_traced finds_races is_ptx is_triton"),
        ("max_steps", c_uint64),
        ("regions", POINTER(Region)),
        ("instructions", POINTER(Instruction)),
        ("ldmatrix", c_void_p),
        *fields(c_int, "region_count is_paused"),
        ("counts", c_uint64 * len(COUNTS)),
        ("busiest_bytes", c_uint64 * len(MEMORY_COUNTS)),
        ("message", c_char * 1024),
        ("files", c_char_p * 4),
        ("lines", c_int * 4),
        ("code", c_size_t * 4),
        ("earlier", c_int),
    )


class Bound(NamedTuple):
    """A kernel with the arguments of one launch."""

    arguments: int  # the address that its entry is given
    regions: list[Region]  # its own memory
    kept: object  # what those point into


class Matrix(NamedTuple):
    """A matrix instruction. Unlike one of `reference/lanes`, it may have two formats."""

    name: str
    dtypes: tuple[DType, DType]
    a: Layout
    b: Layout | None
    d: Layout


MATRICES = [
    Matrix(name, (each.dtype, each.dtype), each.a, each.b, each.d)
    for name, each in INSTRUCTIONS.items()
]


@cache
def library(*, with_ptx: bool = False) -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(build.runtime_library(with_ptx=with_ptx)))
    runtime.emu_run.argtypes, runtime.emu_run.restype = (POINTER(Launch), c_uint64), c_int
    return runtime


def address_of(symbol: str, library: ctypes.CDLL) -> int:
    return ctypes.addressof(c_char.in_dll(library, symbol))


@cache
def _values(dtype: DType) -> Array:
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(F32)


def _positions(layout: Layout) -> Array:
    return np.ascontiguousarray(np.ravel_multi_index(layout.coordinates, layout.shape), np.intc)


@cache
def _tables(matrix: Matrix) -> list[Array | None]:
    positions = (
        None if each is None else _positions(each) for each in (matrix.a, matrix.b, matrix.d)
    )
    return [*positions, *(None if dtype == F32 else _values(dtype) for dtype in matrix.dtypes)]


def instructions(matrices: Sequence[Matrix]) -> ctypes.Array[Instruction]:
    """Each with its count at 0."""
    found = (Instruction * len(matrices))()
    for i, each in enumerate(matrices):
        is_narrow = set(each.dtypes) <= set(_LEAST_EXPONENTS)
        found[i] = Instruction(
            each.name.encode(),
            *each.d.shape,
            each.a.shape[1],
            each.d.lanes,
            each.dtypes[0].itemsize,
            _NARROW_TERMS[each.d.lanes] if is_narrow else 0,
            tuple(_LEAST_EXPONENTS.get(dtype, 0) for dtype in each.dtypes),
            *(None if table is None else table.ctypes.data for table in _tables(each)),
        )
    return found


@cache
def ldmatrix_positions() -> Array:
    return np.stack([_positions(ldmatrix_x4(trans=trans)) for trans in (False, True)])
