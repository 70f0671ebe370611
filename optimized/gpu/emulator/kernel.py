"""`RawKernel`: CuPy's way to call a kernel, on NumPy arrays and with every access checked."""

import ctypes
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import build, runtime
from attnladder.optimized.gpu.emulator.binary import Binary
from attnladder.optimized.gpu.emulator.runtime import Parameter, Region
from attnladder.reference.core.formats import Array

MAX_THREADS = 1024
MAX_STATIC_SHARED = {32: 48 << 10, 64: 64 << 10}  # CUDA's and AMD's, by wave size
MAX_DYNAMIC_SHARED = 227 << 10  # the most that any of our targets has


class KernelFault(RuntimeError):
    """A kernel did something that is undefined on a device. `file` and `line` say where."""

    def __init__(self, message: str, file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.file, self.line = file, line


@dataclass(frozen=True)
class Counts:
    """The work of one launch. What needs tracing is None without it."""

    global_bytes_read: int | None
    global_bytes_written: int | None
    shared_bytes_read: int | None
    shared_bytes_written: int | None
    barriers: int  # one for each block that passes one
    shuffles: int  # one for each wave that makes one
    bank_conflicts: int | None  # extra cycles, modelled
    matrix_instructions: Mapping[str, int]  # by name, one for each wave or warpgroup


class RawKernel:
    """A CUDA or HIP kernel, compiled for the host when it is first called.

    Args:
        code: Its source.
        name: The `__global__` function in it.
        options: Compiler options. `-D` and `-I` are used, and those for a device are ignored.
        wave_size: The lanes in a warp or wave: 32 or 64.
        trace: Check and count every load and store. Without it, a bad access can end the process.
    """

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        *,
        wave_size: int = 32,
        trace: bool = True,
    ) -> None:
        if wave_size not in (32, 64):
            raise ValueError(f"wave_size is {wave_size}; it must be 32 or 64")
        if trace and (reason := build.why_no_tracing()):
            warnings.warn(f"memory is neither checked nor counted: {reason}", stacklevel=2)
            trace = False
        self.code, self.name, self.wave_size, self.traced = code, name, wave_size, trace
        self._options = [option for option in options if option.startswith(("-D", "-I"))]

    @cached_property
    def _binary(self) -> Binary:
        path = build.kernel_library(self.code, self.name, self._options, traced=self.traced)
        binary = Binary(path, self.code, traced=self.traced)
        shared = sum(region.bytes for region in binary.regions if region.is_shared)
        if shared > (most := MAX_STATIC_SHARED[self.wave_size]):
            raise build.CompileError(
                f"its __shared__ arrays take {shared} bytes; the most is {most}"
            )
        return binary

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        *,
        shared_mem: int = 0,
        reachable: Mapping[str, Array] | None = None,
    ) -> Counts:
        """Run every block. `reachable` names the arrays that it finds by pointers inside `args`."""
        grid, block = _three("grid", grid), _three("block", block)
        if math.prod(block) > MAX_THREADS:
            raise ValueError(f"block has {math.prod(block)} threads; the most is {MAX_THREADS}")
        if not 0 <= shared_mem <= MAX_DYNAMIC_SHARED:
            raise ValueError(f"shared_mem is {shared_mem}; the most is {MAX_DYNAMIC_SHARED} bytes")
        with runtime.ONE_AT_A_TIME:  # a fork must not copy half a build either
            binary = self._binary
        if len(args) != len(binary.parameters):
            raise TypeError(
                f"{self.name} takes {len(binary.parameters)} arguments, not {len(args)}"
            )
        values = [
            _passed(index, *pair)
            for index, pair in enumerate(zip(args, binary.parameters, strict=True))
        ]
        arrays = {
            f"argument {index}": arg
            for index, arg in enumerate(args)
            if binary.parameters[index].is_pointer and arg is not None
        }
        dynamic_start = runtime.address_of("emu_dynamic_shared")
        regions = [
            Region(b"dynamic shared memory", dynamic_start, shared_mem, True, True, True),
            *binary.regions,
            *(_region(name, array) for name, array in {**arrays, **(reachable or {})}.items()),
        ]
        instructions = runtime.instructions()
        pointers = np.array([value.ctypes.data for value in values], np.uintp)
        launch = runtime.Launch(
            entry=binary.entry,
            arguments=pointers.ctypes.data,
            grid=grid,
            block=block,
            wave_size=self.wave_size,
            is_traced=self.traced,
            regions=(Region * len(regions))(*regions),
            instructions=(runtime.Instruction * len(instructions))(*instructions),
            ldmatrix=runtime.ldmatrix_positions().ctypes.data,
            region_count=len(regions),
        )
        with runtime.ONE_AT_A_TIME:
            for index in range(math.prod(grid)):
                if not runtime.library().emu_run(ctypes.byref(launch), index):
                    raise self._fault(launch, np.unravel_index(index, grid, order="F"))

        counts: dict[str, Any] = dict(zip(runtime.COUNTS, launch.counts, strict=True))
        if not self.traced:
            counts |= dict.fromkeys((*runtime.MEMORY_COUNTS, "bank_conflicts"))
        used = (each for each in launch.instructions[: len(instructions)] if each.count)
        return Counts(
            **counts, matrix_instructions={each.name.decode(): each.count for each in used}
        )

    def _fault(self, launch: runtime.Launch, block: Sequence[Any]) -> KernelFault:
        places = [
            (file.decode(), line) if file else self._binary.line_of(code)
            for file, line, code in zip(launch.files, launch.lines, launch.code, strict=True)
            if file or (code and self.traced)
        ]
        lines = [f"{launch.message.decode()}, in block {tuple(map(int, block))}"]
        lines += [f"  {file}:{line}: {self._binary.text_of(file, line)}" for file, line in places]
        return KernelFault("\n".join(lines), *(places[0] if places else ("", 0)))


def _three(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"{name} must be a tuple of 1 to 3 sizes, not {sizes!r}")
    if not all(0 < operator.index(size) < 2**31 for size in sizes):
        raise ValueError(f"{name} is {sizes}; each size must be at least 1, and below 2**31")
    return (*map(operator.index, sizes), 1, 1)[:3]


def _passed(index: int, arg: Any, parameter: Parameter) -> Array:
    """An argument's bytes. CuPy passes them unchecked, so a mismatch is garbage on a device."""
    kind = parameter.kind.decode()
    wanted = {"f": "float", "i": "int", "V": "struct of "}[kind] + str(8 * parameter.bytes)
    if parameter.is_pointer:
        if arg is None:
            return np.zeros((), np.uintp)
        if not isinstance(arg, np.ndarray) or arg.dtype.hasobject:
            raise TypeError(f"argument {index} is a pointer, so it takes a NumPy array of numbers")
        # A pointer to bytes may hold anything, and f16 may travel as 16-bit integers.
        as_integers = kind == "i" and parameter.bytes > 1
        wrong = arg.itemsize != parameter.bytes or arg.dtype in ("float32", "float64")
        if (kind == "f" and arg.dtype != wanted) or (as_integers and wrong):
            raise TypeError(f"argument {index} points to {wanted}, but the array is {arg.dtype}")
        return np.array(arg.ctypes.data, np.uintp)
    value = np.array(arg)
    # A Python int arrives as int64, whose low bytes are right for a narrower integer.
    is_integer = kind == "i" and value.dtype.kind in "iub" and value.nbytes >= parameter.bytes
    is_exact = value.nbytes == parameter.bytes and kind in ("V", value.dtype.kind)
    if value.size != 1 or value.dtype.hasobject or not (is_integer or is_exact):
        hint = f"{wanted} bits" if kind == "V" else f"np.{wanted}"
        raise TypeError(f"argument {index} must be one {hint}, not {value.dtype} {value.shape}")
    return value


def _region(name: str, array: Array) -> Region:
    start, stop = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    return Region(name.encode(), start, stop - start, False, array.flags.writeable, True)
