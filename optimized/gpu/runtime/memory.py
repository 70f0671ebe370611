"""Where a call's results are allocated and its kernels are queued: with CuPy, or with PyTorch.

A call uses the allocator and the current stream of the library that its Q belongs to. It is then
ordered with that library's own work, and so never has to wait for the device.
"""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from attnladder.optimized.gpu.runtime import device
from attnladder.reference.core.formats import FP8, DType


@dataclass(frozen=True)
class CupyMemory:
    index: int  # of the device

    def own_dtype(self, dtype: DType) -> Any:
        return "u1" if dtype in FP8 else dtype  # CuPy has no FP8

    def empty(self, shape: tuple[int, ...], own_dtype: Any) -> tuple[Any, int]:
        """A new array and its address."""
        array = device.cupy().empty(shape, own_dtype)
        return array, array.data.ptr

    def scratch(self, size: int) -> tuple[Any, int]:
        """What keeps `size` new bytes alive, and their address."""
        block = device.cupy().cuda.alloc(size)  # which takes a quarter of an array's time
        return block, block.ptr

    def stream(self) -> Any:
        return device.cupy().cuda.get_current_stream()


@dataclass(frozen=True)
class TorchMemory:
    index: int

    def own_dtype(self, dtype: DType) -> Any:
        return getattr(sys.modules["torch"], dtype.name)

    def empty(self, shape: tuple[int, ...], own_dtype: Any) -> tuple[Any, int]:
        tensor = sys.modules["torch"].empty(shape, dtype=own_dtype, device=self.index)
        return tensor, tensor.data_ptr()

    def scratch(self, size: int) -> tuple[Any, int]:
        return self.empty((size,), sys.modules["torch"].uint8)

    def stream(self) -> Any:
        # Triton and PyTorch's own compiler ask this way too. `current_stream` is far slower.
        handle = sys.modules["torch"]._C._cuda_getCurrentRawStream(self.index)
        return _cupy_stream(_ForeignStream(handle, self.index))


Memory = CupyMemory | TorchMemory


class _ForeignStream(NamedTuple):
    handle: int
    device_index: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle  # the protocol's version comes first


@lru_cache(256)
def _cupy_stream(stream: _ForeignStream) -> Any:
    return device.cupy().cuda.Stream.from_external(stream)
