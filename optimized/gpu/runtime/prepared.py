"""Calls made ready for a device, so that each run costs the host very little."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from attnladder.optimized.gpu import backward, call
from attnladder.optimized.gpu.call import Layout
from attnladder.optimized.gpu.launch import Plan
from attnladder.optimized.gpu.runtime import device, driver, tables
from attnladder.optimized.gpu.runtime.memory import CupyMemory, Memory
from attnladder.reference.core.arguments import operand, shape_in_layout
from attnladder.reference.core.backward_problem import BackwardProblem, Gradients
from attnladder.reference.core.formats import F32, Array, DType
from attnladder.reference.core.views import stored
from attnladder.reference.problem import Problem, Result


class Prepared:
    """It serves every call whose arrays have these layouts and whose other options are the same.

    It holds no memory on the device, so a CUDA graph that has captured it needs nothing kept alive.
    The device of its `memory` must be the current one, when it is made and at each call.

    Its problem's arrays may be stand-ins, of which only the shapes and dtypes are used. The
    `layouts` are those of the inputs, with heads before rows, and of any option on the device.
    """

    def __init__(
        self, memory: Memory, results: Mapping[str, tuple[tuple[int, ...], DType]]
    ) -> None:
        self.memory = memory
        self.dtypes = [dtype for _, dtype in results.values()]
        self._sizes = {
            name: dtype.itemsize * math.prod(shape) for name, (shape, dtype) in results.items()
        }
        self._results = [
            (name, shape, memory.own_dtype(dtype)) for name, (shape, dtype) in results.items()
        ]
        self._scratch: dict[str, int] = {}  # the offset of each temporary array in one allocation
        self._scratch_bytes = 0
        self._arguments: set[call.Argument] = set()  # several kernels may take the same one
        self._steps: list[tuple[Any, call.Launch]] = []

    def _add(self, launches: Iterable[call.Launch]) -> None:
        for each in launches:
            self._steps.append((device.compiled(each.kernel, self.memory.index), each))
            self._arguments.update(each.arguments)

    def _add_fills(self, values: Mapping[str, float]) -> None:
        """Add launches that fill results with these values, for the rows that no kernel visits."""
        sizes = self._sizes
        self._add(tables.filling(name, sizes[name], values[name]) for name in values if sizes[name])

    def _add_tables(
        self,
        plan: Plan | None,
        problem: Problem,
        layouts: Mapping[str, Layout],
        pointers: dict[str, str],
    ) -> call.Struct:
        """Add the launches that make the call's tables, and return the `Call` that has them."""
        unseen = {name: layout for name, layout in layouts.items() if name not in backward.INPUTS}
        for name, table in call.tables(problem).items():
            if name not in unseen:
                pointers[name] = self._reserve(f"host's {name}", table.nbytes)
                self._add(tables.writing(pointers[name], table))
        if unseen:
            unfinished = call.call_struct(plan, problem, layouts, pointers)
            self._add([tables.finishing(problem, unfinished, unseen)])
            for name, size in tables.finished_bytes(problem).items():
                pointers[name] = self._reserve(f"finished {name}", size)
        return call.call_struct(plan, problem, layouts, pointers)

    def _reserve(self, name: str, size: int) -> str:
        self._scratch[name] = self._scratch_bytes
        self._scratch_bytes += size // 256 * 256 + 256
        return name

    def __call__(self, addresses: dict[str, int]) -> list[Any]:
        """Queue the kernels, and return the results, in the caller's layout."""
        results = []
        for name, shape, dtype in self._results:
            array, addresses[name] = self.memory.empty(shape, dtype)
            results.append(array)
        if self._scratch:
            # It is freed on return. Its allocator lends it again only to later work on this stream.
            _scratch, start = self.memory.scratch(self._scratch_bytes)
            for name, offset in self._scratch.items():
                addresses[name] = start + offset
        stream = self.memory.stream()
        value_of = {argument: argument.at(addresses) for argument in self._arguments}.get
        for run, (kernel, grid, arguments) in self._steps:
            values = tuple(map(value_of, arguments))
            run(grid, (kernel.threads,), values, kernel.shared_bytes, stream)
        return results


class PreparedCall(Prepared):
    """The forward pass. It gives `out`, and then `statistics`: any of "lse" and "row_max"."""

    def __init__(
        self,
        plan: Plan,
        problem: Problem,
        layouts: Mapping[str, Layout],
        memory: Memory,
        statistics: Sequence[str],
    ) -> None:
        rows = problem.q.shape[:3]
        out = Layout.contiguous((*rows, problem.v_dim), problem.out_dtype, problem.layout != "bhsd")
        results = {"out": (shape_in_layout(out.shape, problem.layout), problem.out_dtype)}
        results |= dict.fromkeys(statistics, (rows[1:] if problem.is_packed else rows, F32))
        super().__init__(memory, results)
        if problem.has_unused_rows:
            self._add_fills({"out": 0} | dict.fromkeys(statistics, -math.inf))
        if not problem.has_queries:
            return
        layouts = {**layouts, "out": out}
        pointers = {name: name for name in statistics}
        if plan.merge:
            size = F32.itemsize * math.prod(plan.partials_shape(problem))
            pointers["partials"] = self._reserve("partials", size)
        struct = self._add_tables(plan, problem, layouts, pointers)
        self._add(call.launches(plan, problem, struct, layouts, driver.encode_tensor_map))


class PreparedBackward(Prepared):
    """The backward pass of a problem that has queries. It gives the gradients in `wrt`."""

    def __init__(
        self,
        passes: Sequence[backward.Pass],
        problem: BackwardProblem,
        layouts: Mapping[str, Layout],
        memory: Memory,
    ) -> None:
        dtypes = problem.gradient_dtypes
        results = {f"grad_{name}": (problem.caller_shape(name), dtypes[name]) for name in dtypes}
        super().__init__(memory, results)
        if problem.is_ragged:
            self._add_fills(dict.fromkeys(results, 0))
        self._reserve("rows", backward.ROW_BYTES * problem.lse.size)
        struct = self._add_tables(None, problem, layouts, {})
        self._add(backward.launches(passes, problem, struct, layouts))


def upload(array: Array) -> tuple[Any, Layout]:
    """A host array's bits on the device, on CuPy's current stream. A broadcast stays one."""
    bits = device.cupy().asarray(stored(array).view(f"u{array.itemsize}"))
    axes = zip(bits.shape, bits.strides, strict=True)
    strides = tuple(0 if size == 1 else stride for size, stride in axes)
    return bits, Layout(array.shape, strides, array.dtype, is_aligned=True)


def run_from_host(plan: Plan, problem: Problem) -> Result:
    """Copy the inputs to the current device, and the result back."""
    prepare = partial(PreparedCall, plan, problem, statistics=("lse", "row_max"))
    out, lse, row_max = _there_and_back(prepare, call.arrays_of(problem, call.INPUTS))
    rows = problem.q.shape[:3]
    return Result(operand("out", out, problem.layout), lse.reshape(rows), row_max.reshape(rows))


def run_backward_from_host(passes: Sequence[backward.Pass], problem: BackwardProblem) -> Gradients:
    prepare = partial(PreparedBackward, passes, problem)
    found = _there_and_back(prepare, call.arrays_of(problem, backward.INPUTS))
    gradients = problem.zero_gradients()
    for in_callers_shape, gradient in zip(problem.for_caller(gradients), found, strict=True):
        in_callers_shape[...] = gradient
    return gradients


def _there_and_back(
    prepare: Callable[[Mapping[str, Layout], Memory], Prepared], inputs: Mapping[str, Array]
) -> list[Array]:
    index = device.current_index()
    device.cupy().cuda.runtime.setDevice(index)  # a new thread has no context yet
    copies = {name: upload(array) for name, array in inputs.items()}
    prepared = prepare({name: layout for name, (_, layout) in copies.items()}, CupyMemory(index))
    results = prepared({name: bits.data.ptr for name, (bits, _) in copies.items()})
    return [array.get().view(dtype) for array, dtype in zip(results, prepared.dtypes, strict=True)]
