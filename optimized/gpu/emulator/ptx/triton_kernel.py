"""Running `@triton.jit` functions. Triton itself is imported only when one is run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulator import runtime
from attnladder.optimized.gpu.emulator.build import CompileError
from attnladder.optimized.gpu.emulator.kernel import MAX_STEPS, Counts, RawKernel
from attnladder.optimized.gpu.emulator.ptx.resources import check_arch
from attnladder.reference.core.errors import ArgumentTypeError, RefusalError
from attnladder.reference.core.formats import Array


@dataclass(frozen=True)
class TritonLaunch:
    """What Triton made of one call, and the work that it took."""

    kernel: RawKernel
    grid: tuple[int, ...]
    threads: int
    shared_mem: int
    counts: Counts


def triton_device(
    arch: str = "sm_80", *, trace: bool = True, max_steps: int = MAX_STEPS
) -> AbstractContextManager[list[TritonLaunch]]:
    """Within it, this process's Triton kernels run in the emulator, on tensors on the CPU.

    So a function that launches them needs no change. It gives a list, which gains each launch.
    """
    check_arch(arch)
    _require_triton()
    from attnladder.optimized.gpu.emulator.ptx import triton_driver

    return triton_driver.active(arch, trace, max_steps)


class TritonKernel:
    """`kernel[grid](*args, **constants)`, as in Triton. It returns the launch's `Counts`."""

    def __init__(self, function: Any, arch: str, trace: bool, max_steps: int) -> None:
        self._function, self._arch, self._trace, self._max_steps = function, arch, trace, max_steps
        self.last_launch: TritonLaunch | None = None

    def __getitem__(self, grid: Any) -> Callable[..., Counts]:
        if not callable(grid) and not (isinstance(grid, tuple | list) and 1 <= len(grid) <= 3):
            raise ArgumentTypeError(f"grid must be 1 to 3 sizes or a function, not {grid!r}")
        return lambda *args, **constants: self._launch(grid, args, constants)

    def _launch(self, grid: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Counts:
        from triton.errors import TritonError

        named = {name: _for_triton(value) for name, value in constants.items()}
        device = triton_device(self._arch, trace=self._trace, max_steps=self._max_steps)
        with runtime.ONE_AT_A_TIME, device as launches:
            try:
                self._function[grid](*map(_for_triton, args), **named)
            except TritonError as error:
                raise CompileError(_with_its_causes(error)) from None
        if not launches:  # the grid is empty
            return Counts(
                **dict.fromkeys(runtime.COUNTS, 0), matrix_instructions={}, thread_shares={}
            )
        self.last_launch = launches[-1]
        return self.last_launch.counts


def triton(
    kernel: Any, arch: str = "sm_80", *, trace: bool = True, max_steps: int = MAX_STEPS
) -> TritonKernel:
    """A `@triton.jit` function, to launch on NumPy arrays or on PyTorch's tensors on the CPU.

    Of an autotuned one's configs, the first that fits `arch` is run.
    """
    check_arch(arch)
    _require_triton()
    from triton.runtime import Autotuner, Heuristics, JITFunction

    inner = kernel
    while isinstance(inner, Autotuner | Heuristics):
        inner = inner.fn
    if not isinstance(inner, JITFunction):
        raise ArgumentTypeError(
            f"kernel is {type(inner).__name__}; it must be a @triton.jit function, "
            "made without TRITON_INTERPRET"
        )
    return TritonKernel(kernel, arch, trace, max_steps)


def tensor_descriptor(array: Array, block_shape: Sequence[int]) -> Any:
    """Triton's `TensorDescriptor.from_tensor`, for a NumPy array."""
    _require_triton()
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(_for_triton(array), list(block_shape))


class _Tensor(np.ndarray[Any, Any]):
    """An array with the methods of PyTorch's that Triton and most heuristics call."""

    def data_ptr(self) -> int:
        return self.ctypes.data

    def element_size(self) -> int:
        return self.itemsize

    def stride(self, axis: int | None = None) -> Any:
        strides = tuple(stride // self.itemsize for stride in self.strides)
        return strides if axis is None else strides[axis]


def _for_triton(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.view(_Tensor)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple):
        items = map(_for_triton, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _with_its_causes(error: BaseException) -> str:
    """An error inside a function that the kernel calls is the cause of one at the call."""
    return f"{error}\n{_with_its_causes(error.__cause__)}" if error.__cause__ else str(error)


def _require_triton() -> None:
    if find_spec("triton") is None:
        raise RefusalError(
            "this needs Triton, which the extra `triton` installs: attnladder[triton]"
        )
