"""Running a plan in the emulator."""

from functools import lru_cache

import numpy as np

from attnladder.optimized.gpu import call
from attnladder.optimized.gpu.emulator.kernel import Counts, RawKernel
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.optimized.gpu.launch import Plan, launches
from attnladder.reference.core.formats import F32
from attnladder.reference.problem import Problem, Result


@lru_cache(256)
def _kernel(source: str, wave_size: int) -> RawKernel:
    return RawKernel(source, "attention", wave_size=wave_size)


def emulate(problem: Problem, plan: Plan) -> tuple[Result, Counts | None]:
    """The result, and what its main kernel cost. An empty problem launches nothing."""
    result = problem.empty_result(problem.out_dtype)
    if not result.lse.size:
        return result, None
    arrays = call.inputs(problem) | result._asdict() | call.tables(problem)
    if plan.merge:
        arrays["partials"] = np.full(plan.partials_shape(problem), np.nan, F32)
    dtypes = {name: array.dtype for name, array in arrays.items()}
    steps = launches(plan, problem, arrays, dtypes, lambda x: x.ctypes.data, encode_tensor_map)
    counts = [
        _kernel(step.source, step.wave_size)(
            step.grid, (step.threads,), arguments, shared_mem=step.shared_bytes, reachable=arrays
        )
        for step, arguments in steps
    ]
    return result, counts[0]
