"""As much of CuPy as the runtime uses, on a "device" that is the emulator."""

import contextlib
from types import SimpleNamespace

import numpy as np

from attnladder import emulator
from attnladder.reference.core.formats import FP8


class Stream(contextlib.nullcontext):
    capturing = False

    def is_capturing(self):
        return self.capturing


class FakeCupy:
    def __init__(self, arch, edit=("", ""), nvrtc=(13, 0)):
        """`arch` is AMD's name, such as gfx942, or NVIDIA's number, such as 90."""
        is_hip = isinstance(arch, str)
        self.memory, self.launches, self.uploaded, self.downloaded = [], [], 0, 0
        self.edit, self.wave_size = edit, 64 if is_hip else 32
        properties = {"name": b"a fake GPU", "multiProcessorCount": 3}
        if is_hip:
            properties["gcnArchName"] = arch.encode()
        else:
            properties["major"], properties["minor"] = divmod(arch, 10)
            properties["sharedMemPerMultiprocessor"] = 228 << 10
        runtime = SimpleNamespace(
            is_hip=is_hip,
            getDevice=lambda: 0,
            setDevice=lambda device: None,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda device: properties,
        )
        self.stream = Stream()
        self.cuda = SimpleNamespace(
            runtime=runtime,
            nvrtc=SimpleNamespace(getVersion=lambda: nvrtc),
            alloc=lambda size: self.empty(size, np.uint8).data,
            get_current_stream=lambda: self.stream,
        )
        self.__spec__ = None
        cupy = self

        class DeviceArray:
            """Like CuPy's, it has no FP8 and does not become NumPy's unasked."""

            device = contextlib.nullcontext()

            def __init__(self, array):
                assert array.dtype not in FP8
                self.on_device = array
                self.data = SimpleNamespace(ptr=array.ctypes.data, device_id=0)
                self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype

            def __array__(self, *args, **kwargs):
                raise TypeError("implicit conversion to a NumPy array")

            def get(self):
                cupy.downloaded += self.on_device.nbytes
                return self.on_device.copy()

        self.ndarray = DeviceArray

    def empty(self, shape, dtype):
        self.memory.append(np.empty(shape, dtype))
        self.memory[-1].reshape(-1).view(np.uint8).fill(0xEE)
        return self.ndarray(self.memory[-1])

    def asarray(self, array):
        self.uploaded += array.nbytes
        self.memory.append(array.copy())
        return self.ndarray(self.memory[-1])

    def RawKernel(self, code, name, options):
        kernel = emulator.RawKernel(code.replace(*self.edit), name, wave_size=self.wave_size)

        def launch(grid, block, args, shared_mem, stream):
            assert shared_mem <= launch.max_dynamic_shared_size_bytes
            assert stream is self.stream
            # Only device memory is reachable, so a host pointer is a fault.
            memory = {f"allocation {index}": array for index, array in enumerate(self.memory)}
            self.launches.append(kernel(grid, block, args, shared_mem=shared_mem, reachable=memory))

        launch.max_dynamic_shared_size_bytes = 48 << 10
        launch.compile, launch.kernel = lambda: None, launch
        return launch
