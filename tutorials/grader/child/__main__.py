"""Answer the grader's requests about one file: `python -m child SOCKET FILE`."""

import importlib.util
import os
import resource
import socket
import sys
import tracemalloc
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import cython_build, tampering, wire
from .failures import Missing, explain
from .libraries import StandIn, replace_libraries, restore_libraries

PYTHON = ".py", ".pyx"
LARGEST_FILE = 256 << 20

_load_error = ""  # why the file did not run to its end


class SlowMemory:
    """An array that can only be sliced. Each slice is a copy, and its bytes are counted.

    To take the latest slice again is free, since it would still be in the cache.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        self.__array, self.shape, self.dtype = array, array.shape, array.dtype
        self.bytes_read = self.largest_read = 0
        self.__latest: slice | None = None

    def __len__(self) -> int:
        return len(self.__array)

    def __getitem__(self, index: Any) -> Any:
        copy = self.__array[index].copy()
        if not (isinstance(index, slice) and index == self.__latest):
            self.bytes_read += copy.nbytes
        self.__latest = index if isinstance(index, slice) else None
        self.largest_read = max(self.largest_read, copy.nbytes)
        return copy

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self[:]


# The requests. Each returns the fields of its reply.


def start(file: Path, is_triton: bool) -> dict[str, Any]:
    if is_triton or file.suffix not in PYTHON:
        importlib.import_module("attnladder.emulator")
    if is_triton:
        importlib.import_module("attnladder.optimized.gpu.emulator.ptx.triton_driver")
    return {}


def build(file: Path) -> dict[str, Any]:
    if file.suffix == ".pyx":
        cython_build.build(file)
    return {}


def load(file: Path, is_triton: bool) -> dict[str, Any]:
    """If the file raises, as a student's own test may, what it had defined is still graded."""
    global _load_error
    if file.suffix in PYTHON:
        # A Triton kernel cannot call a library, and nothing else of such a file is graded.
        replace_libraries(but=("triton", "attnladder") if is_triton else ())
        spec: Any = importlib.util.find_spec(file.stem)
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except SyntaxError:
            raise
        except BaseException as error:
            _load_error = f"the file stops as it loads: {explain(error, file)['error']}"
        StandIn.refusing = True
        if is_triton:
            restore_libraries()
    return {}


def call(
    file: Path,
    name: str,
    args: list[Any],
    options: dict[str, Any],
    slow: list[int],
    traced: bool,
    change: list[Any] | None,
    without: str | None,
) -> dict[str, Any]:
    function, before = _function(file, name), _copies(args)
    lines: dict[str, int] = {}
    given = [SlowMemory(arg) if index in slow else arg for index, arg in enumerate(args)]
    if traced:
        tracemalloc.start()
    try:
        with np.errstate(all="ignore"), ExitStack() as stack:  # the probes overflow on purpose
            if without:
                stack.enter_context(cython_build.leaving_out(file, without))
            if change:
                key, values, after_lines = change
                row = args[1][..., key, :]
                lines = stack.enter_context(tampering.changing(file, row, values, after_lines))
            returned = function(*given, **options)
        peak = tracemalloc.get_traced_memory()[1]
    except NameError as error:
        raise (Missing(_load_error) if _load_error else error) from None
    finally:
        tracemalloc.stop()
    counts = {
        "peak_bytes": peak,
        "bytes_read": sum(given[index].bytes_read for index in slow),
        "largest_read": max((given[index].largest_read for index in slow), default=0),
        **lines,
    }
    return {"returned": returned, "written": _written(before, args), "counts": counts}


def drive(
    file: Path, driver: str, name: str, args: list[Any], setting: dict[str, Any]
) -> dict[str, Any]:
    home, function = driver.split(".")
    run = getattr(importlib.import_module(f".drivers.{home}", __package__), function)
    if not hasattr(sys.modules[file.stem], name):
        raise Missing(_load_error or f"the file defines nothing named {name}")
    try:
        with np.errstate(all="ignore"):
            returned = run(getattr(sys.modules[file.stem], name), *args, **setting)
    except NameError as error:
        raise (Missing(_load_error) if _load_error else error) from None
    return {"returned": returned, "written": [None] * len(args), "counts": {}}


def launch(
    file: Path,
    name: str,
    args: list[Any],
    grid: list[int],
    block: int,
    wave_size: int,
    arch: str | None,
    flags: list[str],
) -> dict[str, Any]:
    before = _copies(args)
    counts = _kernel(file, name, wave_size, arch, *flags)(grid, (block,), args)
    return {"returned": None, "written": _written(before, args), "counts": asdict(counts)}


def launch_triton(
    file: Path, name: str, args: list[Any], grid: list[int], arch: str, options: dict[str, int]
) -> dict[str, Any]:
    before = _copies(args)
    integers = (place for place, arg in enumerate(args) if isinstance(arg, int))
    counts = _triton_kernel(file, name, arch, *integers)[grid](*args, **options)
    return {"returned": None, "written": _written(before, args), "counts": asdict(counts)}


def _function(file: Path, name: str) -> Any:
    function = getattr(sys.modules[file.stem], name, None)
    if function is None:
        raise Missing(_load_error or f"the file has no function named {name}")
    return function


@cache
def _triton_kernel(file: Path, name: str, arch: str, *integers: int) -> Any:
    """Triton would compile it again for each integer that is 1, or a multiple of 16."""
    import triton

    from attnladder import emulator

    kernel = _function(file, name)
    while not isinstance(kernel, triton.JITFunction):  # an autotuner: the grader picks the sizes
        if (kernel := getattr(kernel, "fn", None)) is None:
            raise Missing(f"{name} must be a @triton.jit function")
    return emulator.triton(triton.jit(kernel.fn, do_not_specialize=integers), arch)


@cache
def _kernel(file: Path, name: str, wave_size: int, arch: str | None, *flags: str) -> Any:
    from attnladder.emulator import RawKernel

    code = f'#line 1 "{file.name}"\n{file.read_text("utf-8")}'
    with warnings.catch_warnings(action="ignore"):  # the grader says itself that it cannot trace
        return RawKernel(code, name, flags, wave_size=wave_size, arch=arch)


def _copies(args: list[Any]) -> list[bytes | None]:
    return [arg.tobytes() if isinstance(arg, np.ndarray) else None for arg in args]


def _written(before: list[bytes | None], args: list[Any]) -> list[Any]:
    """Each argument that has changed, and None for the rest."""
    pairs = zip(args, before, _copies(args), strict=True)
    return [None if old == new else arg for arg, old, new in pairs]


def main() -> None:
    connection, file = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    os.chdir(file.parent)
    sys.path[0] = str(file.parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[1] < LARGEST_FILE:  # or it is lower yet
        resource.setrlimit(resource.RLIMIT_FSIZE, (LARGEST_FILE, LARGEST_FILE))
    answered = start, build, load, call, drive, launch, launch_triton
    requests: dict[str, Any] = {each.__name__: each for each in answered}
    stream = connection.makefile("rb")
    while True:
        request = wire.read(stream)
        try:
            reply = wire.encode(requests[request.pop("do")](file, **request))
        except BaseException as error:
            reply = wire.encode(explain(error, file))
        connection.sendall(reply)


if __name__ == "__main__":
    main()
