"""As much of CuPy as the launcher uses, on a "device" that is the emulator."""

import contextlib
from types import SimpleNamespace

import numpy as np

from attnladder import emulator
from attnladder.reference.formats import FP8


class Device(contextlib.nullcontext):
    id = 0


class FakeCupy:
    def __init__(self, arch, edit=("", "")):
        self.memory, self.launches, self.uploaded, self.downloaded = [], [], 0, 0
        self.edit, self.wave_size = edit, 64 if arch else 32
        properties = {"name": b"a fake GPU", **({"gcnArchName": arch.encode()} if arch else {})}
        runtime = SimpleNamespace(
            is_hip=bool(arch),
            getDevice=lambda: 0,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda device: properties,
        )
        self.cuda, self.__spec__ = SimpleNamespace(runtime=runtime), None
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

        def launch(grid, block, args):
            # Only device memory is reachable, so a host pointer is a fault.
            memory = {f"allocation {index}": array for index, array in enumerate(self.memory)}
            self.launches.append(kernel(grid, block, args, reachable=memory))

        return launch
