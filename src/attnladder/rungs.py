"""The table of rungs, from the formula up, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from attnladder.optimized.cpu.scalar import cython_scalar
from attnladder.optimized.cpu.simd import cpu
from attnladder.optimized.cpu.tiled import cython_tiled
from attnladder.optimized.gpu import dispatch as gpu
from attnladder.optimized.gpu import plans
from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.errors import ArgumentError, RefusalError
from attnladder.reference.core.formats import E4M3FN, E4M3FNUZ, F64, DType
from attnladder.reference.core.precision import Precision, working_precision
from attnladder.reference.exact import exact
from attnladder.reference.online import online
from attnladder.reference.problem import Problem, Result


def _refuses_settings(problem: Problem) -> str | None:
    is_plain = problem.config is NO_SETTINGS or problem.config == NO_SETTINGS
    return None if is_plain else "it has no settings for `config` to choose"


def _refuses_instructions(problem: Problem) -> str | None:
    return "it uses no matrix instruction" if problem.config.names_instruction else None


def _refuses_float64_and_settings(problem: Problem) -> str | None:
    if problem.needs_float64:
        return "it works in f32, and the problem holds f64"
    return _refuses_settings(problem)


def _float64_precision(problem: Problem) -> Precision:
    output = F64 if problem.requested_dtype is None else problem.requested_dtype
    return Precision(accumulator=F64, probs=F64, output=output).resolve(problem)


def _online(problem: Problem) -> Result:
    sizes = {"block_q": problem.config.block_q, "block_kv": problem.config.block_kv}
    return online(problem, None, **{name: size for name, size in sizes.items() if size})


@dataclass(frozen=True)
class Rung:
    name: str
    adds: str  # what it adds to the rung below
    below: str | None  # the rung that it is checked against
    run: Callable[[Problem], Result]
    precision: Callable[[Problem], Precision] = working_precision
    refusal: Callable[[Problem], str | None] = _refuses_settings  # why it cannot take a problem
    where: Callable[[], str] = lambda: "NumPy"  # what it runs on here
    missing: Callable[[], str | None] = lambda: None  # why that is not the hardware it is meant for
    fp8: DType | None = None  # the only format that it takes, if `climb` must quantise for it


def _compiled(name: str, adds: str, below: str, run: Callable[[Problem], Result]) -> Rung:
    return Rung(name, adds, below, run, refusal=_refuses_float64_and_settings, where=lambda: "CPU")


def _gpu(name: str, adds: str, below: str, fp8: DType | None = None) -> Rung:
    return Rung(
        name,
        adds,
        below,
        run=partial(gpu.run, name),
        precision=partial(plans.precision, name),
        refusal=partial(gpu.refusal, name),
        where=partial(gpu.where, name),
        missing=partial(gpu.what_is_missing, name),
        fp8=fp8,
    )


_LADDER = (
    Rung("exact", "the formula, in float64", None, exact, _float64_precision),
    Rung("online", "tiles and the online softmax", "exact", _online, refusal=_refuses_instructions),
    _compiled("cython-scalar", "compiled, one key at a time", "online", cython_scalar),
    _compiled("cython-tiled", "KV tiles that stay in cache", "cython-scalar", cython_tiled),
    _compiled("cpu", "SIMD microkernels and threads", "cython-tiled", cpu),
    _gpu("gpu-simt", "blocks, shared memory and shuffles", "cpu"),
    _gpu("hip-mfma", "matrix instructions, in f16", "gpu-simt"),
    _gpu("hip-mfma-fp8", "FP8; P changes lane between the products", "hip-mfma", E4M3FNUZ),
    _gpu("hip-vmfma-fp8", "the virtual MFMA; P stays in its lane", "hip-mfma-fp8", E4M3FNUZ),
    _gpu("cuda-mma", "mma.sync, ldmatrix and cp.async", "gpu-simt"),
    _gpu("cuda-mma-fp8", "FP8; keys reordered so P stays in its lane", "cuda-mma", E4M3FN),
    _gpu("cuda-wgmma", "warpgroup MMA, TMA and a producer", "cuda-mma"),
    _gpu("cuda-wgmma-fp8", "FP8; V transposed, and sums kept in f32", "cuda-wgmma", E4M3FN),
)
RUNGS = {rung.name: rung for rung in _LADDER}

_FASTEST_FIRST = ("cpu", "online")


def choose(name: str, problem: Problem) -> Rung:
    """The rung with this name, or for "auto" the fastest that takes the problem."""
    if name == "auto":
        for each in _FASTEST_FIRST:
            if not RUNGS[each].refusal(problem):
                return RUNGS[each]
        reason: str | None = "for arrays on the host, it picks no rung with matrix instructions"
    elif not (reason := named(name).refusal(problem)):
        return RUNGS[name]
    able = ", ".join(each.name for each in _LADDER if not each.refusal(problem)) or "none"
    raise RefusalError(f"rung {name!r} cannot take this problem: {reason}. These can: {able}")


def named(name: str) -> Rung:
    if name not in RUNGS:
        raise ArgumentError(
            f"there is no rung {name!r} here; choose from auto, {', '.join(RUNGS)}, "
            "or, for a program, interpreter"
        )
    return RUNGS[name]
