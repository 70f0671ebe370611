"""The GPU that CuPy finds, for CUDA or for ROCm, and kernels compiled for it."""

import importlib
from functools import cache
from typing import Any

from attnladder.optimized.gpu.launch import Gpu, Kernel


@cache
def cupy() -> Any:
    return importlib.import_module("cupy")


@cache
def why_none() -> str | None:
    """Why there is no GPU to run on, or None if there is one."""
    try:
        if not cupy().cuda.runtime.getDeviceCount():
            return "CuPy finds no GPU"
    except ImportError:
        return "CuPy is not installed (the extras cuda12, cuda13 and rocm have it)"
    except RuntimeError as error:
        return f"CuPy finds no GPU: {error}"
    try:
        if not cupy().cuda.runtime.is_hip:
            cupy().cuda.nvrtc.getVersion()
    except RuntimeError as error:
        return f"CuPy finds no NVRTC (the extras cuda12 and cuda13 have it): {error}".strip()
    return None


def current_index() -> int:
    return int(cupy().cuda.runtime.getDevice())


def current() -> Gpu:
    return _described(current_index())


@cache
def _described(index: int) -> Gpu:
    found = cupy().cuda.runtime.getDeviceProperties(index)
    gpu = Gpu(found["name"].decode(), found["multiProcessorCount"], shared_bytes=64 << 10)
    if cupy().cuda.runtime.is_hip:
        return gpu._replace(gfx=found["gcnArchName"].decode().partition(":")[0])
    return gpu._replace(
        shared_bytes=found["sharedMemPerMultiprocessor"],
        capability=10 * found["major"] + found["minor"],
        compiler=tuple(cupy().cuda.nvrtc.getVersion()),
    )


@cache
def compiled(kernel: Kernel, index: int) -> Any:
    """Its function on the device with this index, which must be the current one."""
    standard = () if cupy().cuda.runtime.is_hip else ("--std=c++17",)  # ROCm is given it anyway
    raw = cupy().RawKernel(kernel.source, kernel.name, (*standard, *kernel.options))
    raw.compile()
    if kernel.shared_bytes:
        raw.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return raw.kernel  # calling `raw` would look this up again for each launch
