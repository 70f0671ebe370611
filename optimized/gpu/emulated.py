"""Running a plan in the emulator."""

from functools import lru_cache

from attnladder.optimized.gpu import call
from attnladder.optimized.gpu.emulator.kernel import Counts, RawKernel
from attnladder.optimized.gpu.plans import Plan
from attnladder.reference.problem import Problem, Result


@lru_cache(256)
def _kernel(source: str, wave_size: int) -> RawKernel:
    return RawKernel(source, "attention", wave_size=wave_size)


def emulate(problem: Problem, plan: Plan) -> tuple[Result, Counts | None]:
    """The result, and what it cost. An empty problem launches nothing."""
    result = problem.empty_result(problem.out_dtype)
    if not result.lse.size:
        return result, None
    arrays = call.inputs(problem) | result._asdict() | call.tables(problem)
    dtypes = {name: array.dtype for name, array in arrays.items()}
    packed = call.pack(problem, arrays, dtypes, lambda array: array.ctypes.data)
    kernel = _kernel(plan.source, plan.wave_size)
    return result, kernel(plan.grid, (plan.threads,), (packed,), reachable=arrays)
