"""`RawKernel`: CuPy's way to call a kernel, on NumPy arrays and with every access checked."""

import ctypes
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import build, progress, runtime
from attnladder.optimized.gpu.emulator.binary import Binary
from attnladder.optimized.gpu.emulator.ptx import nvcc
from attnladder.optimized.gpu.emulator.ptx.program import Program
from attnladder.optimized.gpu.emulator.ptx.resources import Resources, check_arch
from attnladder.optimized.gpu.emulator.runtime import Earlier, Outcome, Parameter, Region
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import BF16, F16, Array

MAX_THREADS = 1024
MAX_STATIC_SHARED = {32: 48 << 10, 64: 64 << 10}  # CUDA's and AMD's, by wave size
MAX_DYNAMIC_SHARED = 227 << 10  # the most that any of our targets has
MAX_STEPS = 1 << 31  # of one block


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
    global_sectors_read: int | None = None  # of 32 bytes, summed over the waves' requests
    global_sectors_written: int | None = None
    instructions: int | None = None  # of PTX, summed over the threads
    # For each count of bytes above 0, the mean thread's over that of its block's busiest.
    thread_shares: Mapping[str, float] = field(default_factory=dict)


class RawKernel:
    """A CUDA or HIP kernel, compiled when it is first called.

    Args:
        code: Its source.
        name: The `__global__` function in it, as written: `softmax` or `attention<half, 64>`.
        options: Compiler options. Without `arch`, only `-D`, `-I` and `-O0` are used.
        wave_size: The lanes in a warp or wave: 32 or 64.
        trace: Check and count every load and store. Without it, a bad access can end the process.
            In PTX, all that it turns off is the search for races and unwritten memory.
        arch: Such as "sm_80". NVIDIA's compiler then reads `code`, and its PTX is run. Without it,
            the host's compiler does, and no NVIDIA package is needed.
    """

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        *,
        wave_size: int = 32,
        trace: bool = True,
        arch: str | None = None,
    ) -> None:
        if wave_size not in (32, 64):
            raise ArgumentError(f"wave_size is {wave_size}; it must be 32 or 64")
        if arch is not None:
            check_arch(arch)
            if wave_size != 32:
                raise ArgumentError(f"wave_size is {wave_size}, but a warp of {arch} has 32 lanes")
        elif trace and (reason := build.why_no_tracing()):
            warnings.warn(f"memory is neither checked nor counted: {reason}", stacklevel=2)
            trace = False
        self.code, self.name, self.wave_size, self.traced = code, name, wave_size, trace
        self.arch, self.is_triton = arch, False
        self._options = [each for each in options if arch or each.startswith(("-D", "-I", "-O0"))]

    @classmethod
    def from_ptx(cls, ptx: str | bytes, name: str, *, trace: bool = True) -> "RawKernel":
        """The entry `name` of some PTX. Running it needs no NVIDIA package."""
        text = ptx.decode(errors="replace") if isinstance(ptx, bytes) else ptx
        kernel = cls(text, name, trace=False)
        with runtime.ONE_AT_A_TIME:
            kernel._binary = program = Program(text, name)
        kernel.arch, kernel.traced = program.module.target, trace
        return kernel

    @property
    def ptx(self) -> str:
        """The text that is run."""
        return self._program.ptx

    @cached_property
    def resources(self) -> Resources:
        """Its registers, spills and static shared memory, from NVIDIA's assembler."""
        program = self._program
        return nvcc.assemble(program.ptx, program.function.name, program.module.target)

    @property
    def variables(self) -> Mapping[str, Array]:
        """The bytes of each `__constant__` or `__device__` variable in use, to read or set."""
        return self._program.variables

    @property
    def _program(self) -> Program:
        if not self.arch:
            raise ArgumentError("this is known only of a kernel in PTX; give RawKernel an `arch`")
        with runtime.ONE_AT_A_TIME:
            assert isinstance(self._binary, Program)
            return self._binary

    @cached_property
    def _binary(self) -> Binary | Program:
        if self.arch:
            return nvcc.compile_kernel(
                self.code.removeprefix("\ufeff"), self.name, self._options, self.arch
            )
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
        max_steps: int = MAX_STEPS,
    ) -> Counts:
        """Run every block. `reachable` names the arrays that it finds by pointers inside `args`.

        A block that takes more than `max_steps` is held to be in an endless loop.
        """
        grid, block = _three("grid", grid), _three("block", block)
        if math.prod(block) > MAX_THREADS:
            raise ArgumentError(f"block has {math.prod(block)} threads; the most is {MAX_THREADS}")
        if not 0 <= shared_mem <= MAX_DYNAMIC_SHARED:
            raise ArgumentError(
                f"shared_mem is {shared_mem}; the most is {MAX_DYNAMIC_SHARED} bytes"
            )
        if not 0 < max_steps < 2**63:
            raise ArgumentError(f"max_steps is {max_steps}; it must be at least 1, and below 2**63")
        with runtime.ONE_AT_A_TIME:  # a fork must not copy half a build either
            binary = self._binary
        if len(args) != len(binary.parameters):
            raise ArgumentTypeError(
                f"{self.name} takes {len(binary.parameters)} arguments, not {len(args)}"
            )
        values = [
            _passed(index, *pair)
            for index, pair in enumerate(zip(args, binary.parameters, strict=True))
        ]
        arrays = {
            f"argument {index}": arg
            for index, arg in enumerate(args)
            if _is_pointer(arg, binary.parameters[index]) and arg is not None
        }
        bound = binary.bind(values, block, shared_mem)
        dynamic_start = runtime.address_of("emu_dynamic_shared", binary.library)
        listed = [
            Region(b"dynamic shared memory", dynamic_start, shared_mem, True, True, True),
            *bound.regions,
            *(_region(name, array) for name, array in {**arrays, **(reachable or {})}.items()),
        ]
        regions = (Region * len(listed))(*listed)
        for region in regions:
            region.is_watched = binary.prints  # so that it never starts again, and prints twice
        is_counted = self.traced or bool(self.arch)
        while True:
            instructions = runtime.instructions(binary.matrices)
            launch = runtime.Launch(
                entry=binary.entry,
                arguments=bound.arguments,
                grid=grid,
                block=block,
                wave_size=self.wave_size,
                is_traced=is_counted,
                finds_races=self.traced,
                is_ptx=bool(self.arch),
                is_triton=self.is_triton,
                max_steps=max_steps,
                regions=regions,
                instructions=instructions,
                ldmatrix=runtime.ldmatrix_positions().ctypes.data,
                region_count=len(regions),
            )
            if self._run(launch, grid):
                break

        counts: dict[str, Any] = dict(zip(runtime.COUNTS, launch.counts, strict=True))
        if not is_counted:
            counts |= dict.fromkeys(
                (*runtime.MEMORY_COUNTS, *runtime.SECTOR_COUNTS, "bank_conflicts")
            )
        if not self.arch:
            counts["instructions"] = None
        shares = {
            name: counts[name] / (math.prod(block) * busiest)
            for name, busiest in zip(runtime.MEMORY_COUNTS, launch.busiest_bytes, strict=True)
            if counts[name]
        }
        used = {each.name.decode(): each.count for each in instructions if each.count}
        return Counts(**counts, matrix_instructions=used, thread_shares=shares)

    def _run(self, launch: runtime.Launch, grid: Sequence[int]) -> bool:
        """False if the launch has been undone, and must start again. memory.cpp says why."""
        done, blocks = 0, math.prod(grid)
        with runtime.ONE_AT_A_TIME, progress.shown(self.name, blocks) as report:
            while done < blocks:
                outcome = self._binary.library.emu_run(ctypes.byref(launch), done)
                if outcome == Outcome.FAULT:
                    raise self._fault(launch, np.unravel_index(done, grid, order="F"))
                if outcome == Outcome.START_AGAIN:
                    return False
                done += outcome == Outcome.BLOCK_DONE
                report(done)
        return True

    def _fault(self, launch: runtime.Launch, block: Sequence[Any]) -> KernelFault:
        found = (
            self._binary.place_of(file, line, code)
            for file, line, code in zip(launch.files, launch.lines, launch.code, strict=True)
            if file or code
        )
        places = [place for place in found if place]
        lines = [f"{launch.message.decode(errors='replace')}, in block {tuple(map(int, block))}"]
        lines += [f"  {file}:{line}: {self._binary.text_of(file, line)}" for file, line in places]
        if launch.earlier != Earlier.NO_ADVICE and len(places) == 2:
            lines.append(_where_the_barrier_belongs(Earlier(launch.earlier), *places))
        return KernelFault("\n".join(lines), *(places[0] if places else ("", 0)))


def _where_the_barrier_belongs(
    earlier: Earlier, one: tuple[str, int], other: tuple[str, int]
) -> str:
    if one == other:
        return "Both are on one line. Leave it to one thread, use an atomic, or add a barrier."
    before, after = (one, other) if earlier == Earlier.FIRST_PLACE else (other, one)
    before_text, after_text = (f"{file}:{line}" for file, line in (before, after))
    if earlier == Earlier.UNKNOWN:
        return f"A barrier belongs between {before_text} and {after_text}."
    again = " runs again" if after[0] == before[0] and after[1] < before[1] else ""
    return f"A barrier belongs after {before_text}, and before {after_text}{again}."


def _three(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= 3:
        raise ArgumentTypeError(f"{name} must be a tuple of 1 to 3 sizes, not {sizes!r}")
    if not all(0 < operator.index(size) < 2**31 for size in sizes):
        raise ArgumentError(f"{name} is {sizes}; each size must be at least 1, and below 2**31")
    return (*map(operator.index, sizes), 1, 1)[:3]


def _is_pointer(arg: Any, parameter: Parameter) -> bool:
    is_array = arg is None or (isinstance(arg, np.ndarray) and arg.ndim > 0)
    return bool(parameter.is_pointer or (parameter.may_be_pointer and is_array))


def _passed(index: int, arg: Any, parameter: Parameter) -> Array:
    """An argument's bytes. CuPy passes them unchecked, so a mismatch is garbage on a device."""
    kind, bits = parameter.kind.decode(), 8 * parameter.bytes
    names = {"f": f"float{bits}", "i": f"int{bits}", "h": str(F16), "H": str(BF16)}
    wanted = names.get(kind, f"struct of {bits}" if kind == "V" else f"value of {bits}")
    if _is_pointer(arg, parameter):
        if arg is None:
            return np.zeros((), np.uintp)
        if not isinstance(arg, np.ndarray) or arg.dtype.hasobject:
            raise ArgumentTypeError(
                f"argument {index} is a pointer, so it takes a NumPy array of numbers"
            )
        # A pointer to bytes may hold anything, and f16 may travel as 16-bit integers.
        if kind == "i":
            is_wrong = arg.itemsize != parameter.bytes or arg.dtype in ("float32", "float64")
            is_wrong &= parameter.bytes > 1
        else:
            is_wrong = kind in "fhH" and arg.dtype != wanted
            is_wrong &= kind == "f" or arg.dtype not in ("uint16", "int16")
        if is_wrong and parameter.is_pointer:
            raise ArgumentTypeError(
                f"argument {index} points to {wanted}, but the array is {arg.dtype}"
            )
        return np.array(arg.ctypes.data, np.uintp)
    value = np.array(arg)
    # A Python int arrives as int64, whose low bytes are right for a narrower integer.
    is_integer = kind in "ib" and value.dtype.kind in "iub" and value.nbytes >= parameter.bytes
    is_exact = value.nbytes == parameter.bytes and (kind in "Vb" or value.dtype == wanted)
    if value.size != 1 or value.dtype.hasobject or not (is_integer or is_exact):
        hint = f"{wanted} bits" if kind in "Vb" else wanted if kind == "H" else f"np.{wanted}"
        raise ArgumentTypeError(
            f"argument {index} must be one {hint}, not {value.dtype} {value.shape}"
        )
    return value


def _region(name: str, array: Array) -> Region:
    start, stop = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    return Region(name.encode(), start, stop - start, False, array.flags.writeable, True)
