"""Running a plan on a GPU, through CuPy for CUDA or for ROCm, on the current device and stream.

Every array travels as unsigned integers of its own width, since CuPy has no FP8.
"""

import importlib
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np

from attnladder.optimized.gpu import call, nvidia_plans, plans
from attnladder.optimized.gpu.launch import Plan, launches
from attnladder.optimized.gpu.tensor_map import encode_tensor_map
from attnladder.reference.core.formats import F32, Array, DType
from attnladder.reference.ir.core.numerics import stored
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem, Result

_checked: set[tuple[str, int]] = set()  # the sources that have passed their check on each device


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


def capability() -> int:
    """NVIDIA's number for the current device, such as 90, or 0 on ROCm."""
    return 0 if _cupy().cuda.runtime.is_hip else int(_property("major") + _property("minor"))


def what_is_missing(rung: str) -> str | None:
    """Why `rung` cannot run on the current device."""
    if isinstance(reason := _cupy(), str):
        return reason
    if rung in nvidia_plans.CAPABILITIES:
        least, most = nvidia_plans.CAPABILITIES[rung]
        is_able = least <= capability() <= (most or capability())
        needed = f"an NVIDIA sm_{least}{'' if most else ' or later'}"
    else:
        is_able = rung == plans.SIMT or _property("gcnArchName").startswith("gfx942")
        needed = "an AMD gfx942"
    return None if is_able else f"it needs {needed}, and the GPU is {name()}"


def upload(array: Array) -> Any:
    """A host array's bits on the device. A broadcast stays one."""
    compact = stored(array)
    return _cupy().broadcast_to(_cupy().asarray(compact.view(f"u{array.itemsize}")), array.shape)


def run(rung: str, problem: Problem, resident: Mapping[str, Any]) -> Result:
    """The result, left on the device. `resident` has those inputs that are there already."""
    plan = plan_for(rung, problem)
    key = plan.source, _cupy().cuda.runtime.getDevice()
    if key not in _checked:
        _check(rung, problem)
        _checked.add(key)
    return launch(plan, problem, resident)


def plan_for(rung: str, problem: Problem) -> Plan:
    return plans.plan(rung, problem, multiprocessors=int(_property("multiProcessorCount")))


def download(problem: Problem, result: Result) -> Result:
    out, lse, row_max = map(_cupy().asnumpy, result)
    return Result(out.view(problem.out_dtype), lse, row_max)


def launch(plan: Plan, problem: Problem, resident: Mapping[str, Any]) -> Result:
    cupy, rows = _cupy(), (problem.batch, problem.heads, problem.queries)
    axes = (0, 1, 2) if problem.layout == "bhsd" else (0, 2, 1)
    bits = f"u{problem.out_dtype.itemsize}"
    out = cupy.empty((*(rows[axis] for axis in axes), problem.v_dim), bits).transpose(*axes, 3)
    result = Result(out, cupy.empty(rows, F32), cupy.empty(rows, F32))
    if not result.lse.size:
        return result

    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
    cupy.cuda.runtime.setDevice(device)  # a new thread has no context, and tensor maps need one
    inputs = call.inputs(problem)
    arrays = {name: upload(array) for name, array in inputs.items() if name not in resident}
    for name, table in call.tables(problem).items():
        arrays[name] = _table(cupy, device, stream, table.tobytes(), table.dtype)
    if plan.merge:
        arrays["partials"] = cupy.empty(plan.partials_shape(problem), F32)
    arrays = {**arrays, **resident, **result._asdict()}
    dtypes = {name: array.dtype for name, array in inputs.items()} | {"out": problem.out_dtype}
    steps = launches(plan, problem, arrays, dtypes, lambda x: x.data.ptr, encode_tensor_map)
    for step, arguments in steps:
        kernel = _kernel(cupy, device, step.source, step.options, step.shared_bytes)
        kernel(step.grid, (step.threads,), arguments, shared_mem=step.shared_bytes)
    return result


@lru_cache(16)
def _table(cupy: Any, device: int, stream: int, content: bytes, dtype: DType) -> Any:
    """Every layer of a model asks for the same tables. A copy is ordered only on its own stream."""
    return cupy.asarray(np.frombuffer(content, dtype))


@cache
def _kernel(cupy: Any, device: int, source: str, options: tuple[str, ...], shared: int) -> Any:
    standard = () if cupy.cuda.runtime.is_hip else ("--std=c++17",)  # ROCm is given it anyway
    kernel = cupy.RawKernel(source, "attention", (*standard, *options))
    if shared:
        kernel.max_dynamic_shared_size_bytes = shared
    return kernel


def _check(rung: str, like: Problem) -> None:
    """The emulator shares its author's reading of the manuals, so the device gets the last word."""
    problem = _small_problem(rung, like)
    result = download(problem, launch(plan_for(rung, problem), problem, {}))
    expected = expect(problem, plans.precision(rung, problem))
    for what in "out", "lse":
        bound = getattr(expected, f"{what}_bound")
        comparison = compare(getattr(result, what), getattr(expected, what), bound)
        if not comparison.ok:
            raise DeviceCheckError(f"{rung} is wrong on {name()}: {comparison.explain(what)}")


def _small_problem(rung: str, like: Problem) -> Problem:
    """One that gets the same kernel, and has whole and partial tiles."""
    rng = np.random.default_rng(0)
    queries, keys = min(like.queries, 150), 300
    dim, v_dim = (40, 136) if rung == plans.SIMT else (like.dim, like.v_dim)  # it takes any size
    shapes = (2, 2, queries, dim), (2, 1, keys, dim), (2, 1, keys, v_dim)
    q, k, v = (
        (size * rng.standard_normal(shape)).astype(array.dtype)
        for size, shape, array in zip((4, 1, 1), shapes, (like.q, like.k, like.v), strict=True)
    )
    options: dict[str, Any] = {"causal": True, "past_len": "end", "kv_len": [keys, 99]}
    options |= {"softcap": like.softcap and 30, "out_dtype": like.out_dtype, "config": like.config}
    if like.bias is not None:
        options["bias"] = rng.standard_normal(keys).astype(like.bias.dtype)
    if like.mask is not None:
        options["mask"] = rng.random(keys) < 0.8
    return Problem(q, k, v, **options)
