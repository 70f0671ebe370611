"""`PreparedCall`: a plan made ready for a device, so that each run costs the host very little."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from attnladder.optimized.gpu import call
from attnladder.optimized.gpu.call import Layout
from attnladder.optimized.gpu.launch import Plan
from attnladder.optimized.gpu.runtime import device, driver, tables
from attnladder.optimized.gpu.runtime.memory import CupyMemory, Memory
from attnladder.reference.core.formats import F32, Array
from attnladder.reference.core.views import stored
from attnladder.reference.problem import Problem, Result

_BYTES = np.dtype(np.uint8)


class PreparedCall:
    """It serves every call whose arrays have these layouts and whose other options are the same.

    It holds no memory on the device, so a CUDA graph that has captured it needs nothing kept alive.

    Args:
        plan: For the problem.
        problem: Its arrays may be stand-ins, of which only the shapes and dtypes are used.
        layouts: Of the inputs, as (batch, heads, rows, columns), and of any option on the device.
        memory: Its device must be the current one, now and at each call.
        statistics: Those of "lse" and "row_max" that are wanted.
    """

    def __init__(
        self,
        plan: Plan,
        problem: Problem,
        layouts: Mapping[str, Layout],
        memory: Memory,
        statistics: Sequence[str],
    ) -> None:
        self.memory, self.out_dtype = memory, problem.out_dtype
        rows = problem.batch, problem.heads, problem.queries
        axes = (0, 1, 2) if problem.layout == "bhsd" else (0, 2, 1)
        out_shape = *(rows[axis] for axis in axes), problem.v_dim
        self._results = [("out", out_shape, memory.own_dtype(problem.out_dtype))]
        self._results += [(name, rows, memory.own_dtype(F32)) for name in statistics]
        self._scratch: dict[str, int] = {}  # the offset of each temporary array in one allocation
        self._scratch_bytes, self._bytes_dtype = 0, memory.own_dtype(_BYTES)

        strides = [problem.out_dtype.itemsize * math.prod(out_shape[i + 1 :]) for i in (*axes, 3)]
        out = Layout((*rows, problem.v_dim), tuple(strides), problem.out_dtype, is_aligned=True)
        launches = self._launches(plan, problem, layouts, out, statistics) if all(rows) else []
        self._steps = [
            (device.compiled(kernel, memory.index), grid, kernel, arguments)
            for kernel, grid, arguments in launches
        ]

    def _launches(
        self,
        plan: Plan,
        problem: Problem,
        layouts: Mapping[str, Layout],
        out: Layout,
        statistics: Sequence[str],
    ) -> list[call.Launch]:
        tensors = {name: layouts[name] for name in call.INPUTS if name in layouts} | {"out": out}
        unseen = {name: layout for name, layout in layouts.items() if name not in tensors}
        pointers = {name: name for name in statistics}
        if plan.merge:
            pointers["partials"] = self._reserve(
                "partials", F32.itemsize * math.prod(plan.partials_shape(problem))
            )

        launches: list[call.Launch] = []
        for name, table in call.tables(problem).items():
            if name not in unseen:
                pointers[name] = self._reserve(f"host's {name}", table.nbytes)
                launches += tables.writing(pointers[name], table)
        struct = call.call_struct(plan, problem, tensors, pointers)
        if unseen:
            launches.append(tables.finishing(problem, struct, unseen))
            for name, size in tables.finished_bytes(problem).items():
                pointers[name] = self._reserve(f"finished {name}", size)
            struct = call.call_struct(plan, problem, tensors, pointers)
        return launches + call.launches(plan, problem, struct, tensors, driver.encode_tensor_map)

    def _reserve(self, name: str, size: int) -> str:
        self._scratch[name] = self._scratch_bytes
        self._scratch_bytes += size // 256 * 256 + 256
        return name

    def __call__(self, addresses: dict[str, int]) -> list[Any]:
        """Queue the kernels, and return `out`, in the caller's layout, and then the statistics."""
        results = []
        for name, shape, dtype in self._results:
            array, addresses[name] = self.memory.empty(shape, dtype)
            results.append(array)
        if self._scratch:
            # It is freed on return. Its allocator lends it again only to later work on this stream.
            _scratch, start = self.memory.empty((self._scratch_bytes,), self._bytes_dtype)
            for name, offset in self._scratch.items():
                addresses[name] = start + offset
        stream = self.memory.stream()
        for run, grid, kernel, arguments in self._steps:
            values = tuple([argument.at(addresses) for argument in arguments])
            run(grid, (kernel.threads,), values, shared_mem=kernel.shared_bytes, stream=stream)
        return results


def upload(array: Array) -> tuple[Any, Layout]:
    """A host array's bits on the device, on CuPy's current stream. A broadcast stays one."""
    bits = device.cupy().asarray(stored(array).view(f"u{array.itemsize}"))
    axes = zip(bits.shape, bits.strides, strict=True)
    strides = tuple(0 if size == 1 else stride for size, stride in axes)
    return bits, Layout(array.shape, strides, array.dtype, is_aligned=True)


def run_from_host(plan: Plan, problem: Problem) -> Result:
    """Copy the inputs to the current device, and the result back."""
    index = device.current_index()
    device.cupy().cuda.runtime.setDevice(index)  # a new thread has no context yet
    inputs = {name: getattr(problem, name) for name in call.INPUTS}
    copies = {name: upload(array) for name, array in inputs.items() if array is not None}
    layouts = {name: layout for name, (_, layout) in copies.items()}
    prepared = PreparedCall(plan, problem, layouts, CupyMemory(index), ("lse", "row_max"))
    results = prepared({name: bits.data.ptr for name, (bits, _) in copies.items()})
    out, lse, row_max = (array.get() for array in results)
    out = out.view(problem.out_dtype)
    return Result(out if problem.layout == "bhsd" else out.swapaxes(1, 2), lse, row_max)
