"""The emulator in the place of the GPU that Triton expects.

Triton does all that it would do for a device: it specialises a kernel on its arguments, compiles it
and computes the grid. Then it asks its driver to launch, and this driver runs the PTX.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import TensorWrapper

from attnladder.optimized.gpu.emulator import tensor_map
from attnladder.optimized.gpu.emulator.kernel import MAX_THREADS, RawKernel
from attnladder.optimized.gpu.emulator.ptx import resources
from attnladder.optimized.gpu.emulator.ptx.memory import aligned_zeros
from attnladder.optimized.gpu.emulator.ptx.triton_kernel import TritonLaunch
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import BF16, Array

_SCALARS: dict[str, Any] = {"i1": np.int8, "u1": np.uint8, "bf16": BF16, "f32": np.float32}
_SCALARS |= {f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
_SCALARS |= {f"fp{8 * size}": f"f{size}" for size in (2, 4, 8)}
_MULTIPROCESSORS = 4  # few, so that a persistent kernel's blocks each take several tiles


@contextmanager
def active(arch: str, trace: bool, max_steps: int) -> Iterator[list[TritonLaunch]]:
    emulated = Driver(arch, trace, max_steps)
    # Reading `driver.active` would look for a GPU, so the attribute behind it is swapped.
    with (
        mock.patch.object(driver, "_active", emulated),
        mock.patch.object(Autotuner, "run", _run_first_config_that_fits),
        mock.patch.object(ASTSource, "hash", _hash_with_file),
    ):
        yield emulated.launches


def _hash_with_file(source: Any, of_text: Any = ASTSource.hash) -> str:
    """A build names its file. Triton would reuse it for a copy, and a fault name the original."""
    return f"{of_text(source)}-{source.fn.fn.__code__.co_filename!a}"


def _run_first_config_that_fits(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Time means nothing here. Nor is the choice kept, since a device would make another."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    for config in configs:
        tuner.best_config, settings = config, kwargs | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(tuner.nargs | settings)
        try:
            return tuner.fn.run(*args, **settings)
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            if config is configs[-1]:
                raise
    raise ArgumentError(f"no config of {tuner.base_fn.__name__} is left after pruning")


class Driver:
    """As much of Triton's `CudaDriver` and of its `utils` as a launch needs."""

    def __init__(self, arch: str, trace: bool, max_steps: int) -> None:
        self.arch, self.trace, self.max_steps = arch, trace, max_steps
        self.launches: list[TritonLaunch] = []
        self.utils = self

    def get_current_device(self) -> str:
        """Triton keeps its builds by device, so these never meet a real one."""
        return f"emulated {self.arch}"

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", int(self.arch.removeprefix("sm_").rstrip("a")), resources.WARP)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        return {
            "max_shared_mem": resources.most_shared_bytes(self.arch),
            "max_num_regs": 4 * resources.REGISTERS_IN_A_QUARTER,
            "multiprocessor_count": _MULTIPROCESSORS,
            "warpSize": resources.WARP,
        }

    def load_binary(self, *_: object) -> tuple[None, None, int, int, int]:
        """A module, a function, its registers, its spills, and the most threads."""
        return None, None, 0, 0, MAX_THREADS

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        # Triton keeps this for later launches, which may be under another `Driver`.
        return lambda *launch: driver.active.launch(source, metadata, launch[:3], launch[9:])

    def launch(self, source: Any, metadata: Any, grid: tuple[int, ...], args: Any) -> None:
        if not math.prod(grid):
            return
        kernel = _kernel(metadata.hash, source.name, metadata.name, self.trace)
        arguments = _Arguments(getattr(metadata, "tensordesc_meta", None) or [])
        for (name, type), value in zip(source.signature.items(), args, strict=True):
            arguments.add(name, type, value)
        for name in "global_scratch", "profile_scratch":
            size = math.prod(grid) * getattr(metadata, f"{name}_size")
            arguments.add(name, "*u8", aligned_zeros(size) if size else None)
        threads = resources.WARP * metadata.num_warps
        counts = kernel(
            grid,
            (threads,),
            arguments.values,
            shared_mem=metadata.shared,
            reachable=arguments.arrays,
            max_steps=self.max_steps,
        )
        self.launches.append(TritonLaunch(kernel, grid, threads, metadata.shared, counts))


@lru_cache(64)
def _kernel(build: str, function: str, entry: str, trace: bool) -> RawKernel:
    """A driver is handed only machine code. The PTX lies beside that in Triton's cache."""
    files = get_cache_manager(build).get_group(f"{function[:150]}.json")
    paths = [path for name, path in files.items() if name.endswith(".ptx")]
    if not paths:
        raise ArgumentError("Triton has kept no PTX; unset TRITON_STORE_BINARY_ONLY")
    kernel = RawKernel.from_ptx(Path(paths[0]).read_bytes(), entry, trace=trace)
    kernel.is_triton = True
    return kernel


class _Arguments:
    """A launch's arguments as its PTX takes them, and by name the arrays that they point to."""

    def __init__(self, tensor_maps: list[dict[str, Any]]) -> None:
        self.values: list[Any] = []
        self.arrays: dict[str, Array] = {}
        self._tensor_maps = iter(tensor_maps)

    def add(self, name: str, type: str | tuple[Any, ...], value: Any) -> None:
        if isinstance(type, tuple):
            for index, each in enumerate(zip(type, value, strict=True)):
                self.add(f"{name}[{index}]", *each)
        elif type.startswith("*"):
            self.values.append(np.uint64(0 if value is None else self._address(name, value)))
        elif type.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif type != "constexpr":
            with np.errstate(over="ignore"):  # as in C, a double may be too large for a float
                self.values.append(np.array(value).astype(_SCALARS[type]))

    def _address(self, name: str, tensor: Any) -> int:
        if isinstance(tensor, TensorWrapper):  # from `triton.reinterpret`
            tensor = tensor.base
        torch = sys.modules.get("torch")
        if torch and isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            # Its bits alone matter, and NumPy lacks some of PyTorch's dtypes.
            integers = getattr(torch, f"int{8 * tensor.element_size()}")
            tensor = tensor.detach().view(integers).numpy()
        if not isinstance(tensor, np.ndarray):
            raise ArgumentTypeError(f"{name} must be a NumPy array, or a tensor on the CPU")
        self.arrays[f"`{name}`"] = tensor
        return tensor.ctypes.data

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        address = self._address(name, descriptor.base)
        shape, strides = (
            np.array(descriptor.shape, np.int64),
            np.array(descriptor.strides, np.int64),
        )
        flags = {"fills_with_nan": descriptor.padding == "nan"}
        if hasattr(descriptor, "round_f32_to_tf32"):  # only newer versions have it
            flags["rounds_to_tf32"] = descriptor.round_f32_to_tf32
        if not (layout := next(self._tensor_maps, None)):  # before sm_90, it is ordinary loads
            self.values += np.uint64(address), *shape, *strides, *map(np.int8, flags.values())
        elif layout["fp4_padded"] or layout.get("is_im2col"):
            raise ArgumentError(
                f"{name} is a descriptor of FP4 or for im2col, which is not modelled"
            )
        else:
            itemsize = layout["elem_size"]
            encoded = tensor_map.encode(
                address,
                itemsize,
                shape.tolist(),
                (strides * itemsize).tolist(),
                layout["block_size"],
                (0, 32, 64, 128)[layout["swizzle"]],
                element=layout["elem_type"],
                **flags,
            )
            self.values.append(np.frombuffer(encoded, "V128"))
        self.values += *shape.astype(np.int32), *strides
