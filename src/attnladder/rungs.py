"""The table of rungs, from the formula up, and the choice among them."""

from functools import partial

from attnladder.optimized.cpu import scalar, simd, tiled
from attnladder.optimized.gpu import dispatch as gpu
from attnladder.optimized.gpu import plans
from attnladder.reference import exact, online
from attnladder.reference.core.errors import ArgumentError, RefusalError
from attnladder.reference.core.formats import E4M3FN, E4M3FNUZ, DType
from attnladder.reference.core.rung import USUAL_OPTIONS, Rung
from attnladder.reference.problem import Problem

__all__ = ["RUNGS", "Rung", "choose", "named"]


def _gpu(name: str, adds: str, below: str, fp8: DType | None = None) -> Rung:
    return Rung(
        name=name,
        adds=adds,
        below=below,
        run=partial(gpu.run, name),
        options=USUAL_OPTIONS,
        limits=partial(gpu.refusal, name),
        precision=partial(plans.precision, name),
        where=partial(gpu.where, name),
        missing=partial(gpu.what_is_missing, name),
        fp8=fp8,
    )


_LADDER = (
    exact.RUNG,
    online.RUNG,
    scalar.RUNG,
    tiled.RUNG,
    simd.RUNG,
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
            if not (reason := RUNGS[each].refusal(problem)):
                return RUNGS[each]
        if problem.config.names_instruction:
            reason = "for arrays on the host, it picks no rung with matrix instructions"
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
