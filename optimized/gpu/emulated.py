"""Running a plan in the emulator."""

from functools import lru_cache

import numpy as np

from attnladder.optimized.gpu import call
from attnladder.optimized.gpu.emulator.kernel import Counts, RawKernel
from attnladder.optimized.gpu.plans import Plan
from attnladder.reference.formats import F32, F64, FORMATS, Array
from attnladder.reference.ir.numerics import elementwise
from attnladder.reference.problem import Problem, Result


@lru_cache(256)
def _kernel(source: str, wave_size: int) -> RawKernel:
    return RawKernel(source, "attention", wave_size=wave_size)


def host_inputs(problem: Problem) -> dict[str, Array]:
    inputs = {name: getattr(problem, name) for name in ("q", "k", "v", "mask", "bias")}
    if problem.bias is not None and problem.bias.dtype == F64:
        inputs["bias"] = elementwise(_saturated, problem.bias)
    return {name: array for name, array in inputs.items() if array is not None}


def _saturated(bias: Array) -> Array:
    """A finite bias stays finite, since only -inf hides a key."""
    largest = FORMATS[F32].largest
    return np.where(np.isinf(bias), bias, bias.clip(-largest, largest)).astype(F32)


def emulate(problem: Problem, plan: Plan) -> tuple[Result, Counts | None]:
    """The result, and what it cost. An empty problem launches nothing."""
    result = problem.empty_result(problem.out_dtype)
    if not result.lse.size:
        return result, None
    arrays = host_inputs(problem) | result._asdict() | call.tables(problem)
    dtypes = {name: array.dtype for name, array in arrays.items()}
    packed = call.pack(problem, arrays, dtypes, lambda array: array.ctypes.data)
    kernel = _kernel(plan.source, plan.wave_size)
    return result, kernel(plan.grid, (plan.threads,), (packed,), reachable=arrays)
