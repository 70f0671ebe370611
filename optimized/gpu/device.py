"""Running a plan on a GPU, through CuPy for CUDA or for ROCm, on the current device and stream.

Every array travels as unsigned integers of its own width, since CuPy has no FP8.
"""

import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from attnladder.optimized.gpu import call, plans
from attnladder.reference.bound import expect
from attnladder.reference.compare import compare
from attnladder.reference.formats import F32, Array
from attnladder.reference.ir.numerics import stored
from attnladder.reference.problem import Problem, Result

_kernels: dict[
    tuple[str, int], Any
] = {}  # those that have passed their check, by source and device


class DeviceCheckError(RuntimeError):
    """A kernel gave a wrong answer to the small problem that precedes its first use."""


@cache
def _cupy() -> Any:
    """CuPy if it has a device, or else the reason why not."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError:
        return "CuPy is not installed (the extras cuda12, cuda13 and rocm have it)"
    try:
        return cupy if cupy.cuda.runtime.getDeviceCount() else "CuPy finds no GPU"
    except RuntimeError as error:
        return f"CuPy finds no GPU: {error}"


@cache
def _properties(cupy: Any, device: int) -> Any:
    return cupy.cuda.runtime.getDeviceProperties(device)


def _property(name: str) -> str:
    value = _properties(_cupy(), _cupy().cuda.runtime.getDevice()).get(name, b"")
    return value.decode() if isinstance(value, bytes) else str(value)


def name() -> str:
    return _property("name")


def what_is_missing(rung: str) -> str | None:
    """Why `rung` cannot run on the current device."""
    if isinstance(reason := _cupy(), str):
        return reason
    if rung == plans.SIMT or _property("gcnArchName").startswith("gfx942"):
        return None
    return f"it needs an AMD gfx942, and the GPU is {name()}"


def upload(array: Array) -> Any:
    """A host array's bits on the device. A broadcast stays one."""
    compact = stored(array)
    return _cupy().broadcast_to(_cupy().asarray(compact.view(f"u{array.itemsize}")), array.shape)


def run(rung: str, problem: Problem, resident: Mapping[str, Any]) -> Result:
    """The result, left on the device. `resident` has those inputs that are there already."""
    plan = plans.plan(rung, problem)
    key = plan.source, _cupy().cuda.runtime.getDevice()
    if key not in _kernels:
        options = () if _cupy().cuda.runtime.is_hip else ("--std=c++17",)  # ROCm is given it anyway
        kernel = _cupy().RawKernel(plan.source, "attention", options)
        _check(kernel, rung, problem)
        _kernels[key] = kernel
    return _launch(_kernels[key], plan, problem, resident)


def download(problem: Problem, result: Result) -> Result:
    out, lse, row_max = map(_cupy().asnumpy, result)
    return Result(out.view(problem.out_dtype), lse, row_max)


def _launch(kernel: Any, plan: plans.Plan, problem: Problem, resident: Mapping[str, Any]) -> Result:
    cupy, rows = _cupy(), (problem.batch, problem.heads, problem.queries)
    axes = (0, 1, 2) if problem.layout == "bhsd" else (0, 2, 1)
    bits = f"u{problem.out_dtype.itemsize}"
    out = cupy.empty((*(rows[axis] for axis in axes), problem.v_dim), bits).transpose(*axes, 3)
    result = Result(out, cupy.empty(rows, F32), cupy.empty(rows, F32))
    if result.lse.size:
        inputs = call.inputs(problem) | call.tables(problem)
        arrays = {name: upload(x) for name, x in inputs.items() if name not in resident}
        dtypes = {name: array.dtype for name, array in inputs.items()} | {"out": problem.out_dtype}
        arrays = {**arrays, **resident, **result._asdict()}
        packed = call.pack(problem, arrays, dtypes, lambda array: array.data.ptr)
        kernel(plan.grid, (plan.threads,), (packed.reshape(1),))
    return result


def _check(kernel: Any, rung: str, like: Problem) -> None:
    """The emulator shares its author's reading of the manuals, so the device gets the last word."""
    rng = np.random.default_rng(0)
    queries, keys = 50 if like.queries <= 64 else 150, 150  # so that it is the same instruction
    shapes = (2, 2, queries, like.dim), (2, 1, keys, like.dim), (2, 1, keys, like.v_dim)
    if rung == plans.SIMT:  # one kernel serves all sizes
        shapes = (2, 2, queries, 40), (2, 1, keys, 40), (2, 1, keys, 136)
    q, k, v = (
        (size * rng.standard_normal(shape)).astype(array.dtype)
        for size, shape, array in zip((4, 1, 1), shapes, (like.q, like.k, like.v), strict=True)
    )
    bias = None if like.bias is None else rng.standard_normal(keys).astype(like.bias.dtype)
    options: dict[str, Any] = {
        "causal": True,
        "past_len": "end",
        "out_dtype": like.out_dtype,
        "config": like.config,
    }
    problem = Problem(q, k, v, kv_len=[keys, 99], bias=bias, **options)
    result = download(problem, _launch(kernel, plans.plan(rung, problem), problem, {}))
    expected = expect(problem, plans.precision(rung, problem))
    for what in "out", "lse":
        bound = getattr(expected, f"{what}_bound")
        comparison = compare(getattr(result, what), getattr(expected, what), bound)
        if not comparison.ok:
            raise DeviceCheckError(f"{rung} is wrong on {name()}: {comparison.explain(what)}")
