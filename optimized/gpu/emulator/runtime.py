"""The structs of runtime.h and host.h, as ctypes sees them."""

import ctypes
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import build
from attnladder.reference.formats import F32, Array
from attnladder.reference.lanes.instructions import INSTRUCTIONS

MEMORY_COUNTS = (
    "global_bytes_read",
    "global_bytes_written",
    "shared_bytes_read",
    "shared_bytes_written",
)
COUNTS = (*MEMORY_COUNTS, "barriers", "shuffles", "bank_conflicts")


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
        *_fields(c_int, "m n k element_bytes"),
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
        ("region_count", c_int),
        ("counts", c_uint64 * len(COUNTS)),
        ("message", c_char * 512),
        ("files", c_char_p * 2),
        ("lines", c_int * 2),
        ("code", c_size_t * 2),
    )


@cache
def library() -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(build.runtime_library()))
    runtime.emu_run.argtypes, runtime.emu_run.restype = (POINTER(Launch), c_uint64), c_bool
    return runtime


def address_of(symbol: str) -> int:
    return ctypes.addressof(c_char.in_dll(library(), symbol))


@cache
def _tables() -> dict[str, list[Array]]:
    tables = {}
    for name, instruction in INSTRUCTIONS.items():
        if instruction.b is not None:
            layouts, width = (
                (instruction.a, instruction.b, instruction.d),
                instruction.dtype.itemsize,
            )
            positions = [np.ravel_multi_index(each.coordinates, each.shape) for each in layouts]
            values = np.arange(256**width, dtype=f"u{width}").view(instruction.dtype).astype(F32)
            tables[name] = [*(np.ascontiguousarray(each, np.intc) for each in positions), values]
    return tables


def instructions() -> list[Instruction]:
    """The matrix instructions of `reference/lanes`, each with its count at 0."""
    return [
        Instruction(
            name.encode(),
            *INSTRUCTIONS[name].shape,
            INSTRUCTIONS[name].dtype.itemsize,
            *(table.ctypes.data for table in tables),
        )
        for name, tables in _tables().items()
    ]
