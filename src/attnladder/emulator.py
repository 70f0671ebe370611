"""Run your own CUDA, HIP or Triton kernel without a GPU. See `docs/emulator.md`."""

from attnladder.optimized.gpu.emulator.build import CompileError
from attnladder.optimized.gpu.emulator.kernel import Counts, KernelFault, RawKernel
from attnladder.optimized.gpu.emulator.ptx.triton_kernel import (
    tensor_descriptor,
    triton,
    triton_device,
)
from attnladder.optimized.gpu.emulator.tensor_map import tensor_map

__all__ = [
    "CompileError",
    "Counts",
    "KernelFault",
    "RawKernel",
    "tensor_descriptor",
    "tensor_map",
    "triton",
    "triton_device",
]
