"""Where each variable of a PTX kernel lives."""

import re
from typing import NamedTuple

import numpy as np

from attnladder.optimized.gpu.emulator.ptx import table
from attnladder.optimized.gpu.emulator.ptx.syntax import TYPES, Module, Variable, parse_number
from attnladder.reference.core.formats import Array

SHARED_START = 1024  # as in runtime.h
MAX_BYTES = {"shared": 227 << 10, "local": 512 << 10, "param": 512 << 10}
MAX_BYTES |= {"const": 64 << 10, "global": 1 << 30}
MAX_SHARED_ARRAYS = 256


class Address(NamedTuple):
    base: int  # one of table.py's, whose value is known only when a thread starts
    offset: int


class Memory:
    """Variables are placed when they are first used, so another kernel's take no room."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.parameters: list[tuple[Variable, int]] = []  # each with its offset
        self.shared: list[tuple[Variable, int]] = []
        self.arrays: list[tuple[Variable, Array]] = []  # in global and constant memory
        self.local_bytes = self.parameter_bytes = self._shared_bytes = 0
        self._addresses: dict[int, Address] = {}
        # An overrun of a shared array should land in a gap. But wgmma reaches only 256 KiB.
        has_wgmma = any(each.opcode.startswith("wgmma") for each in module.statements)
        self.gap = 128 if has_wgmma else 64 << 10

    def parameter(self, variable: Variable) -> Address:
        start = round_up(self.parameter_bytes, variable.alignment)
        self.parameter_bytes = self._within_limit(variable, start + variable.bytes, "param")
        self.parameters.append((variable, start))
        return Address(table.PARAMETERS, start)

    def address_of(self, variable: Variable) -> Address:
        if id(variable) not in self._addresses:
            self._addresses[id(variable)] = self._place(variable)
            if variable.space in ("global", "const"):
                self._initialise(variable, self.arrays[-1][1])
        return self._addresses[id(variable)]

    def _place(self, variable: Variable) -> Address:
        if variable.space in ("local", "param"):  # a call's parameters are local too
            start = round_up(self.local_bytes, variable.alignment)
            self.local_bytes = self._within_limit(variable, start + variable.bytes, "local")
            return Address(table.LOCAL, start)
        if variable.space == "reg":
            self._module.refuse(variable.line, "a register outside a function is not modelled")
        if variable.space != "shared":
            array = aligned_zeros(self._within_limit(variable, variable.bytes, variable.space))
            self.arrays.append((variable, array))
            return Address(table.NUMBER, array.ctypes.data)
        if not variable.count:
            return Address(table.NUMBER, SHARED_START)  # dynamic shared memory comes first
        if len(self.shared) == MAX_SHARED_ARRAYS:
            self._module.refuse(variable.line, f"there are over {MAX_SHARED_ARRAYS} shared arrays")
        start = round_up(self._shared_bytes + self.gap, min(max(variable.alignment, 128), 1024))
        self._shared_bytes = start + variable.bytes
        self.shared.append((variable, start))
        self._within_limit(variable, sum(each.bytes for each, _ in self.shared), "shared")
        return Address(table.STATIC_SHARED, start)

    def _within_limit(self, variable: Variable, total: int, space: str) -> int:
        if total > (most := MAX_BYTES[space]):
            self._module.refuse(
                variable.line, f"{space} memory takes {total} bytes; the most is {most}"
            )
        return total

    def _initialise(self, variable: Variable, array: Array) -> None:
        type = TYPES[variable.type]
        if len(variable.initial) > variable.count or type.bytes > 8:
            self._module.refuse(variable.line, f"{variable.name} has too many initial values")
        values = array.view(f"u{type.bytes}")
        for i, text in enumerate(variable.initial):
            bits = parse_number(text, type)
            values[i] = (self._pointer(variable, text) if bits is None else bits) % 256**type.bytes

    def _pointer(self, variable: Variable, text: str) -> int:
        """An initial value that is another variable's address, or one byte of that."""
        found = re.fullmatch(
            r"(?:(0xFF(?:00)*)\()?(?:generic\()?([\w$]+)\)?(?:\+(\d{1,9}))?\)?", text
        )
        earlier = (each for each in self._module.variables if each.line < variable.line)
        other = found and next((each for each in earlier if each.name == found[2]), None)
        if not found or not other or other.space not in ("global", "const"):
            self._module.refuse(variable.line, f"the initial value `{text[:40]}` is not modelled")
        address = self.address_of(other).offset + int(found[3] or 0)
        return address >> 4 * (len(found[1]) - 4) if found[1] else address


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def aligned_zeros(size: int) -> Array:
    """Bytes that start on a multiple of 128."""
    spacious = np.zeros(size + 128, np.uint8)
    start = -spacious.ctypes.data % 128
    return spacious[start : start + size]
