"""Running a plan in the emulator."""

from functools import lru_cache

import numpy as np

from attnladder.optimized.gpu import call
from attnladder.optimized.gpu.emulator.kernel import Counts, RawKernel
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.optimized.gpu.launch import Kernel, Plan
from attnladder.reference.core.formats import F32
from attnladder.reference.problem import Problem, Result


@lru_cache(256)
def _built(kernel: Kernel) -> RawKernel:
    return RawKernel(kernel.source, kernel.name, wave_size=kernel.wave_size)


def emulate(problem: Problem, plan: Plan) -> tuple[Result, Counts | None]:
    """The result, and what its main kernel cost. An empty problem launches nothing."""
    result = problem.empty_result(problem.out_dtype)
    if not result.lse.size:
        return result, None
    tensors = {name: getattr(problem, name) for name in call.INPUTS} | {"out": result.out}
    tensors = {name: array for name, array in tensors.items() if array is not None}
    others = {"lse": result.lse, "row_max": result.row_max} | call.tables(problem)
    if plan.merge:
        others["partials"] = np.full(plan.partials_shape(problem), np.nan, F32)

    arrays = tensors | others
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    layouts = {
        name: call.Layout(array.shape, array.strides, array.dtype, addresses[name] % 16 == 0)
        for name, array in tensors.items()
    }
    struct = call.call_struct(plan, problem, layouts, {name: name for name in others})
    counts = []
    for kernel, grid, arguments in call.launches(plan, problem, struct, layouts, encode_tensor_map):
        values = tuple(argument.at(addresses) for argument in arguments)
        run = _built(kernel)
        counts.append(
            run(grid, (kernel.threads,), values, shared_mem=kernel.shared_bytes, reachable=arrays)
        )
    return result, counts[0]
