"""Running a plan in the emulator."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from attnladder.optimized.gpu import backward, call
from attnladder.optimized.gpu.emulator.kernel import Counts, RawKernel
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.optimized.gpu.launch import Kernel, Plan
from attnladder.reference.core.backward_problem import BackwardProblem, Gradients
from attnladder.reference.core.formats import F32, Array
from attnladder.reference.problem import Problem, Result


@lru_cache(256)
def _built(kernel: Kernel) -> RawKernel:
    return RawKernel(kernel.source, kernel.name, wave_size=kernel.wave_size)


def emulate(problem: Problem, plan: Plan) -> tuple[Result, Counts | None]:
    """The result, and what its main kernel cost. An empty problem launches nothing."""
    result = problem.empty_result(problem.out_dtype)
    if not problem.has_queries:
        return result, None
    tensors = call.arrays_of(problem, call.INPUTS) | {"out": result.out}
    others = {"lse": result.lse, "row_max": result.row_max} | call.tables(problem)
    if plan.merge:
        others["partials"] = np.full(plan.partials_shape(problem), np.nan, F32)

    layouts = _layouts(tensors)
    struct = call.call_struct(plan, problem, layouts, {name: name for name in others})
    launches = call.launches(plan, problem, struct, layouts, encode_tensor_map)
    return result, _run(launches, tensors | others)[0]


def emulate_backward(problem: BackwardProblem, passes: Sequence[backward.Pass]) -> Gradients:
    """For a problem that has queries."""
    gradients = problem.zero_gradients()
    if not problem.is_ragged:  # only then does a device clear them first
        for gradient in gradients.values():
            gradient[...] = np.nan
    inputs, tables = call.arrays_of(problem, backward.INPUTS), call.tables(problem)
    rows = np.full(problem.lse.size * backward.ROW_BYTES // F32.itemsize, np.nan, F32)
    results = {f"grad_{name}": gradient for name, gradient in gradients.items()} | {"rows": rows}

    layouts = _layouts(inputs)
    struct = call.call_struct(None, problem, layouts, {name: name for name in tables})
    _run(backward.launches(passes, problem, struct, layouts), inputs | tables | results)
    return gradients


def _layouts(arrays: Mapping[str, Array]) -> dict[str, call.Layout]:
    return {
        name: call.Layout(array.shape, array.strides, array.dtype, array.ctypes.data % 16 == 0)
        for name, array in arrays.items()
    }


def _run(launches: Iterable[call.Launch], arrays: Mapping[str, Array]) -> list[Counts]:
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    counts = []
    for kernel, grid, arguments in launches:
        values = tuple(argument.at(addresses) for argument in arguments)
        run = _built(kernel)
        counts.append(
            run(grid, (kernel.threads,), values, shared_mem=kernel.shared_bytes, reachable=arrays)
        )
    return counts
