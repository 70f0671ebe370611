"""As much of CuPy as the launcher uses, on a "device" that is the emulator."""

import contextlib
from types import SimpleNamespace

import numpy as np

from attnladder import emulator
from attnladder.reference.core.formats import FP8


class Device(contextlib.nullcontext):
    id = 0


class FakeCupy:
    def __init__(self, arch, edit=("", "")):
        """`arch` is AMD's name, such as gfx942, or NVIDIA's number, such as 90."""
        is_hip = isinstance(arch, str)
        self.memory, self.launches, self.uploaded, self.downloaded = [], [], 0, 0
        self.edit, self.wave_size = edit, 64 if is_hip else 32
        properties = {"name": b"a fake GPU", "multiProcessorCount": 3}
        if is_hip:
            properties["gcnArchName"] = arch.encode()
        else:
            properties["major"], properties["minor"] = divmod(arch, 10)
        runtime = SimpleNamespace(
            is_hip=is_hip,
            getDevice=lambda: 0,
            setDevice=lambda device: None,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda device: properties,
        )
        stream = SimpleNamespace(ptr=0)
        self.cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda: stream)
        self.__spec__ = None
        cupy = self

        class DeviceArray:
            """Like CuPy's, it has no FP8 and does not become NumPy's unasked."""

            device = Device()

            def __init__(self, array):
                assert array.dtype not in FP8
                self._array, self.data = array, SimpleNamespace(ptr=array.ctypes.data)
                for name in "shape", "strides", "dtype", "itemsize", "size":
                    setattr(self, name, getattr(array, name))

            def __getattr__(self, name):
                if name not in ("view", "swapaxes", "transpose"):
                    raise AttributeError(name)
                return lambda *args: DeviceArray(getattr(self._array, name)(*args))

            def __array__(self, *args, **kwargs):
                raise TypeError("implicit conversion to a NumPy array")

            def get(self):
                cupy.downloaded += self._array.nbytes
                return self._array.copy()

        self.ndarray = DeviceArray

    def empty(self, shape, dtype):
        self.memory.append(np.empty(shape, dtype))
        return self.ndarray(self.memory[-1])

    def asarray(self, array):
        self.uploaded += array.nbytes
        self.memory.append(array.copy())
        return self.ndarray(self.memory[-1])

    def asnumpy(self, array):
        return array.get()

    def broadcast_to(self, array, shape):
        return self.ndarray(np.broadcast_to(array._array, shape))

    def RawKernel(self, code, name, options):
        kernel = emulator.RawKernel(code.replace(*self.edit), name, wave_size=self.wave_size)

        def launch(grid, block, args, shared_mem):
            assert shared_mem <= launch.max_dynamic_shared_size_bytes
            # Only device memory is reachable, so a host pointer is a fault.
            memory = {f"allocation {index}": array for index, array in enumerate(self.memory)}
            self.launches.append(kernel(grid, block, args, shared_mem=shared_mem, reachable=memory))

        launch.max_dynamic_shared_size_bytes = 48 << 10
        return launch
