"""The real CuPy and NVRTC over a stand-in for CUDA, whose kernels run as PTX in the emulator.

It needs Linux on x86-64, CuPy for CUDA 13, NVRTC and the extra `ptx`. `make stand-in` runs it.
As a plugin of pytest, `-p support.gpu.stand_in`, it is in place before any test is collected.
"""

import ctypes
import importlib.metadata
import mmap
import os
import struct
import subprocess
import traceback
from collections import defaultdict
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import build, tensor_map
from attnladder.optimized.gpu.emulator.kernel import RawKernel


class Device:
    """The hooks of cuda.cpp."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.memory: dict[str, np.ndarray] = {}  # all that a kernel may touch
        self._kernels: list[RawKernel] = []
        self._graphs: dict[int, list[Callable[[], object]]] = defaultdict(list)
        self._callbacks: list[Any] = []
        sizes, box = POINTER(c_uint64), POINTER(c_uint)
        self._hook(self.on_memory, c_void_p, c_size_t)
        self._hook(self.on_function, c_char_p, c_char_p)
        self._hook(self.on_launch, c_int, POINTER(c_uint), POINTER(c_void_p), c_void_p)
        self._hook(self.on_replay, c_void_p)
        self._hook(self.on_tensor_map, c_void_p, c_void_p, c_int, c_int, sizes, sizes, box, c_int)

    def set(self, name: str, value: int) -> None:
        """Set `multiprocessors`, or `does_nothing`, which makes a launch return at once."""
        c_int.in_dll(self.library, name).value = value

    def _hook(self, method: Callable[..., int | None], *types: Any) -> None:
        def guarded(*arguments: Any) -> int:
            try:
                return method(*arguments) or 0
            except Exception:  # it cannot pass through C
                traceback.print_exc()
                return -1

        self._callbacks.append(callback := ctypes.CFUNCTYPE(c_int, *types)(guarded))
        c_void_p.in_dll(self.library, method.__name__).value = _address(callback)

    def on_memory(self, start: int | None, size: int) -> None:
        name = f"the allocation at {start or 0:#x}"
        if start and size:
            self.memory[name] = np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8)
        else:
            self.memory.pop(name, None)

    def on_function(self, ptx: bytes, name: bytes) -> int:
        kernel = RawKernel.from_ptx(ptx, name.decode(), trace=False)
        self._kernels.append(kernel)
        return self._kernels.index(kernel)

    def on_launch(self, function: int, sizes: Any, arguments: Any, graph: int | None) -> None:
        """Like a driver, it takes as many bytes of each argument as the PTX declares."""
        kernel, values = self._kernels[function], []
        for index, parameter in enumerate(kernel._program.parameters):
            kind = parameter.kind.decode().replace("b", "u")
            given = ctypes.string_at(arguments[index], parameter.bytes)
            values.append(np.frombuffer(given, f"{kind}{parameter.bytes}").reshape(()))
        run = partial(
            kernel, sizes[:3], sizes[3:6], values, shared_mem=sizes[6], reachable=self.memory
        )
        if graph:
            self._graphs[graph].append(run)
        else:
            run()

    def on_replay(self, graph: int) -> None:
        for run in self._graphs[graph]:
            run()

    def on_tensor_map(self, to: int, address: int, itemsize: int, rank: int, *layout: Any) -> None:
        """The driver counts axes inside out, and is not given the innermost stride."""
        shape, strides, box, swizzle = layout
        axes = shape[:rank][::-1], [*strides[: rank - 1][::-1], itemsize], box[:rank][::-1]
        ctypes.memmove(to, tensor_map.encode(address, itemsize, *axes, swizzle), 128)


@cache
def install() -> Device:
    """Call it before CuPy is imported."""
    path = _compiled()
    # A library that is loaded answers to its own name, so this is the driver that CuPy will find.
    device = Device(ctypes.CDLL(str(path)))
    device.set("multiprocessors", 2)  # few, so that small problems already share them
    # The user's own cache must never get PTX in the place of machine code.
    os.environ["CUPY_CACHE_DIR"] = str(path.parent / "cupy-stand-in")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB has a copy of the runtime to itself

    from cupy_backends.cuda.api import runtime
    from cupy_backends.cuda.libs import nvrtc

    nvrtc.getCUBIN = nvrtc.getPTX  # of the same compilation, whose assembler has run too
    _divert_runtime(runtime, device.library)
    return device


def pytest_configure() -> None:
    install()


def _compiled() -> Path:
    source = Path(__file__).with_name("cuda.cpp")
    headers = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13")
    command = [*build.compiler(), "-std=c++17", "-O2", "-shared", "-fPIC", f"-I{headers}/include"]
    command += "-Wl,-soname,libcuda.so.1,-Bsymbolic", str(source)
    return build.cached(
        (command, source.read_bytes()),
        ".so",
        lambda path: subprocess.run([*command, "-o", path], check=True),
    )


def _divert_runtime(module: Any, library: ctypes.CDLL) -> None:
    """CuPy links CUDA's runtime statically, so no other library can take its place.

    Instead, the first bytes of each of its functions become a jump to ours, in this process alone.
    """
    listed = subprocess.check_output(["nm", "--defined-only", module.__file__], text=True)
    symbols = [line.split() for line in listed.splitlines()]
    offsets = {name: int(offset, 16) for offset, kind, name in symbols if kind in "tT"}
    base = _address(ctypes.CDLL(module.__file__).PyInit_runtime) - offsets["PyInit_runtime"]
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = c_size_t, c_size_t, c_int
    for name in [name for name in offsets if name.startswith("cuda")]:
        start, ours = base + offsets[name], getattr(library, name, library.not_modelled)
        jump = b"\x49\xbb" + struct.pack("<Q", _address(ours)) + b"\x41\xff\xe3"  # through r11
        page = start - start % mmap.PAGESIZE
        access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        if protect(page, start + len(jump) - page, access):
            raise OSError(f"this system does not allow {name} to be diverted")
        ctypes.memmove(start, jump, len(jump))


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
