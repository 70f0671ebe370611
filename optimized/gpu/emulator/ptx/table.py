"""The table of instructions/, as Python sees it. machine.h explains its rows and these structs."""

import ctypes
import fnmatch
import itertools
import re
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from attnladder.optimized.gpu.emulator import runtime
from attnladder.optimized.gpu.emulator.ptx.syntax import TYPES, Type

MAX_OPERANDS, MAX_TYPES = 10, 4
OP = np.dtype(
    [
        ("run", np.uintp),
        ("guard", np.uint32),
        ("skips_if", np.uint32),
        ("modifiers", np.uint64),
        ("constant", np.intc),
        ("x", np.uint32, MAX_OPERANDS),
        ("types", f"S{5 * MAX_TYPES}"),
    ],
    align=True,
)
PRESET = np.dtype([("slot", np.uint32), ("base", np.intc), ("offset", np.uint64)])
NUMBER, LOCAL, PARAMETERS, STATIC_SHARED = range(4)  # a preset's bases


class Program(ctypes.Structure):
    _fields_ = (
        *runtime.fields(c_void_p, "ops lists presets"),
        *runtime.fields(c_uint64, "preset_count slot_count local_bytes parameters static_shared"),
        *runtime.fields(c_void_p, "slots locals"),
    )


class Row(ctypes.Structure):
    _fields_ = (
        *runtime.fields(c_char_p, "name modifiers operands"),
        ("run", c_void_p),
        ("constant", c_int),
    )


class Form(NamedTuple):
    """One way to read an opcode."""

    operands: list[str]
    run: int
    constant: int


class Opcode(NamedTuple):
    words: list[str]
    forms: list[Form]
    types: list[Type]
    modifiers: int
    vector: int  # the n of .vn or .xn, or 1


def _words(function: str) -> list[str]:
    call = getattr(runtime.library(with_ptx=True), function)
    call.restype = c_char_p
    return [word.decode() for word in call().split()]


@cache
def special_registers() -> dict[str, int]:
    """The slot of each."""
    return {f"%{name}": slot for slot, name in enumerate(_words("ptx_special_registers"), 1)}


@cache
def rows() -> dict[str, list[Row]]:
    """By the first word of their names."""
    call = runtime.library(with_ptx=True).ptx_table
    call.restype = POINTER(Row)
    found: dict[str, list[Row]] = {}
    for row in itertools.takewhile(lambda row: row.name, call()):
        for first in row.name.decode().partition(".")[0].split("|"):
            found.setdefault(first, []).append(row)
    return found


@lru_cache(4096)
def look_up(opcode: str) -> Opcode:
    """It has no forms if it is not in the table."""
    first, *words = opcode.split(".")
    forms = [
        Form(row.operands.decode().split(), row.run, row.constant)
        for row in rows().get(first, ())
        if _matches(words, row)
    ]
    spaces_and_modifiers = {word.partition("::")[0] for word in words}
    bits = (
        1 << i for i, name in enumerate(_words("ptx_modifiers")) if name in spaces_and_modifiers
    )
    vectors = [int(word[1]) for word in words if re.fullmatch(r"[vx]\d", word)]
    if len(vectors) > 1:
        forms = []
    types = [TYPES[word] for word in words if word in TYPES]
    return Opcode([first, *words], forms, types, sum(bits), max(vectors, default=1))


def _matches(words: list[str], row: Row) -> bool:
    """Each part of the row's name needs a word, and each other word must be a modifier of it."""
    needed = [part.split("|") for part in row.name.decode().split(".")[1:]]
    for word in words:
        # The types must come in their order. Assemblers let the other words come in any.
        waiting = [part for part in needed if part[0] in TYPES][:1] if word in TYPES else needed
        if part := next((part for part in waiting if _is_among(word, part)), None):
            needed.remove(part)
        elif not _is_among(word, row.modifiers.decode().split()):
            return False
    return not needed


def _is_among(word: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(word, pattern) for pattern in patterns)


def packed(types: list[Type]) -> bytes:
    return b"".join(bytes([ord(kind), *sizes]) for kind, *sizes in types)
