"""Run your own CUDA or HIP kernel without a GPU. See `docs/emulator.md`."""

from attnladder.optimized.gpu.emulator.build import CompileError
from attnladder.optimized.gpu.emulator.kernel import Counts, KernelFault, RawKernel

__all__ = ["CompileError", "Counts", "KernelFault", "RawKernel"]
