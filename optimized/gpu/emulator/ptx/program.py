"""A kernel in PTX, as `RawKernel` needs it: parameters, memory, and the line behind a fault."""

import ctypes
import linecache
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import build, runtime
from attnladder.optimized.gpu.emulator.binary import source_line
from attnladder.optimized.gpu.emulator.build import CompileError
from attnladder.optimized.gpu.emulator.ptx import resources, table
from attnladder.optimized.gpu.emulator.ptx.decode import Decoder
from attnladder.optimized.gpu.emulator.ptx.memory import SHARED_START, aligned_zeros, round_up
from attnladder.optimized.gpu.emulator.ptx.syntax import PTX_FILE, TYPES, Function, Module, Variable
from attnladder.optimized.gpu.emulator.runtime import Parameter, Region
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array


class Program:
    """`name` is an entry of `ptx`. `code` is the CUDA that it came from, if that is known."""

    def __init__(self, ptx: str, name: str, code: str = "") -> None:
        self.ptx, self._code = ptx, code
        self.module = Module(ptx)
        self.function = _entry(self.module, name)
        for limit in "reqnctapercluster", "maxclusterrank":
            if math.prod(self.function.limits.get(limit, ())) > 1:
                self.module.refuse(self.function.line, "clusters of blocks are not modelled")
        self._decoded = Decoder(self.module, self.function)
        self.library = runtime.library(with_ptx=True)
        self.entry = ctypes.cast(self.library.ptx_entry, ctypes.c_void_p).value or 0
        self.matrices = self._decoded.matrices
        self.parameters = [_parameter(each) for each in self.function.parameters]
        self.prints = any(
            each.opcode.startswith("call") and "vprintf" in each.operands
            for each in self._decoded.statements
        )
        self.variables = {
            written_name(each.name): array for each, array in self._decoded.memory.arrays
        }

    def bind(self, values: Sequence[Array], block: Sequence[int], shared_mem: int) -> runtime.Bound:
        """The memory of one launch."""
        decoded, memory, threads = self._decoded, self._decoded.memory, math.prod(block)
        self._check_launch(block, shared_mem + sum(each.bytes for each, _ in memory.shared))
        local_bytes, local_start = (
            round_up(each, 128) for each in (memory.local_bytes, memory.parameter_bytes)
        )
        near = aligned_zeros(
            local_start + threads * local_bytes
        )  # machine.h says why they are together
        parameters = near[: memory.parameter_bytes]
        for (variable, start), value in zip(memory.parameters, values, strict=True):
            parameters[start : start + variable.bytes] = list(value.tobytes()[: variable.bytes])
        slots = np.zeros((threads, decoded.slot_count), np.uint64)
        static_start = round_up(shared_mem, 1024)
        program = table.Program(
            *(each.ctypes.data for each in (decoded.ops, decoded.lists, decoded.presets)),
            len(decoded.presets),
            decoded.slot_count,
            local_bytes,
            near.ctypes.data,
            SHARED_START + static_start,
            slots.ctypes.data,
            near.ctypes.data + local_start,
        )

        static_start += runtime.address_of("emu_dynamic_shared", self.library)
        regions = [
            Region(
                f"shared `{written_name(each.name)}`".encode(),
                static_start + start,
                each.bytes,
                True,
                True,
                True,
            )
            for each, start in memory.shared
        ]
        regions.append(Region(b"the kernel's parameters", parameters.ctypes.data, parameters.size))
        for each, array in memory.arrays:
            is_variable = each.space == "global" and not re.match(
                r"\$|_\$|__cudart|__unnamed", each.name
            )
            name = f"`{written_name(each.name)}`".encode()
            regions.append(
                Region(name, array.ctypes.data, array.size, False, is_variable, is_variable)
            )
        return runtime.Bound(ctypes.addressof(program), regions, (program, near, slots))

    def _check_launch(self, block: Sequence[int], shared_bytes: int) -> None:
        """A device would refuse these launches too."""
        limits, threads = self.function.limits, math.prod(block)
        if "reqntid" in limits and tuple(block) != (*limits["reqntid"], 1, 1)[:3]:
            raise ArgumentError(
                f"block is {tuple(block)}, and the kernel needs {limits['reqntid']}"
            )
        if threads > (most := math.prod(limits.get("maxntid", [threads]))):
            raise ArgumentError(f"block has {threads} threads, and __launch_bounds__ allows {most}")
        if shared_bytes > (most := resources.most_shared_bytes(self.module.target)):
            raise ArgumentError(
                f"a block takes {shared_bytes} bytes of shared memory; "
                f"the most on {self.module.target} is {most}"
            )

    def place_of(self, file: bytes | None, line: int, code: int) -> tuple[str, int]:
        """The user's own line if the PTX says which that is, and otherwise the line of PTX."""
        index = line if file else (code - self._decoded.ops.ctypes.data) // table.OP.itemsize
        statement = self._decoded.statements[index]
        return self.module.users_place(statement.origin) or (PTX_FILE, statement.line)

    def text_of(self, file: str, line: int) -> str:
        if file == PTX_FILE:
            return " ".join(self.module.lines[line - 1].split())
        return source_line(self._code, file, line) or _line_of_file(Path(file), line)


def _line_of_file(path: Path, line: int) -> str:
    if path.name == build.KERNEL_FILE and not path.is_absolute():
        return ""
    if not path.is_file():  # a notebook's cell has no file, and keeps its lines in this cache
        return linecache.getline(str(path), line).strip() if str(path) in linecache.cache else ""
    return "".join(path.read_text("utf-8", "replace").split("\n")[line - 1 : line]).strip()


def written_name(symbol: str) -> str:
    """The last name in a C++ symbol, without templates' arguments: `tile` in `_ZZ1fPfE4tile`.

    Each name in a symbol follows its length.
    """
    if symbol.startswith("_ZZ"):  # a function's own variable comes last, but for a number
        for length in re.finditer(r"E(\d{1,3})(?=[A-Za-z_])", symbol):
            if found := re.fullmatch(
                rf"(.{{{int(length[1])}}})(_+\d+_?)?(_?\$.*)?", symbol[length.end() :]
            ):
                return found[1]
    if not (start := re.match(r"_ZN?L?", symbol)):
        return symbol
    name, position = symbol, start.end()
    while found := re.match(r"L?(\d{1,3})", symbol[position:]):
        position += found.end() + int(found[1])
        name = symbol[position - int(found[1]) : position]
        if not symbol.startswith("_ZN"):  # with no namespace, the parameters come next
            break
    return name


def _entry(module: Module, name: str) -> Function:
    entries = {key: each for key, each in module.functions.items() if each.is_entry}
    if name in entries:
        return entries[name]
    alike = [key for key in entries if written_name(key) == name.rpartition("::")[2]]
    if len(alike) != 1:
        problem = "several kernels" if alike else "no kernel"
        choices = ", ".join(alike or entries) or "none"
        raise CompileError(f"the PTX has {problem} named {name}; its entries are {choices}")
    return entries[alike[0]]


def _parameter(variable: Variable) -> Parameter:
    """PTX gives little more than a size. Any integer of 64 bits may be a pointer."""
    kind: Any = TYPES[variable.type].kind
    kind = "V" if variable.is_array else "f" if kind == "f" else "b" if kind == "b" else "i"
    return Parameter(
        kind.encode(), False, variable.bytes, may_be_pointer=kind in "bi" and variable.bytes == 8
    )
