"""The table of rungs, from the formula up, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass

from attnladder.optimized.cpu.scalar import cython_scalar
from attnladder.optimized.cpu.simd import cpu
from attnladder.optimized.cpu.tiled import cython_tiled
from attnladder.reference.exact import exact
from attnladder.reference.formats import F64
from attnladder.reference.online import online
from attnladder.reference.precision import Precision, working_precision
from attnladder.reference.problem import Problem, Result


def _takes_everything(problem: Problem) -> str | None:
    return None


def _refuses_float64(problem: Problem) -> str | None:
    return "it works in f32, and the problem holds f64" if problem.needs_float64 else None


def _float64_precision(problem: Problem) -> Precision:
    output = F64 if problem.requested_dtype is None else problem.requested_dtype
    return Precision(accumulator=F64, probs=F64, output=output).resolve(problem)


@dataclass(frozen=True)
class Rung:
    name: str
    adds: str  # what it adds to the rung below
    below: str | None  # the rung that it is checked against
    where: str  # what it runs on
    run: Callable[[Problem], Result]
    precision: Callable[[Problem], Precision] = working_precision
    refusal: Callable[[Problem], str | None] = _takes_everything  # why it cannot take a problem


def _compiled(name: str, adds: str, below: str, run: Callable[[Problem], Result]) -> Rung:
    return Rung(name, adds, below, "CPU", run, refusal=_refuses_float64)


_LADDER = (
    Rung("exact", "the formula, in float64", None, "NumPy", exact, _float64_precision),
    Rung("online", "tiles and the online softmax", "exact", "NumPy", online),
    _compiled("cython-scalar", "compiled, one key at a time", "online", cython_scalar),
    _compiled("cython-tiled", "KV tiles that stay in cache", "cython-scalar", cython_tiled),
    _compiled("cpu", "SIMD microkernels and threads", "cython-tiled", cpu),
)
RUNGS = {rung.name: rung for rung in _LADDER}

_FASTEST_FIRST = ("cpu", "online")


def choose(name: str, problem: Problem) -> Rung:
    """The rung with this name, or for "auto" the fastest that takes the problem."""
    if name == "auto":
        for each in _FASTEST_FIRST:
            if not RUNGS[each].refusal(problem):
                return RUNGS[each]
    rung = named(name)
    if reason := rung.refusal(problem):
        able = ", ".join(each.name for each in _LADDER if not each.refusal(problem))
        raise ValueError(f"rung {name!r} cannot take this problem: {reason}. These can: {able}")
    return rung


def named(name: str) -> Rung:
    if name not in RUNGS:
        raise ValueError(
            f"there is no rung {name!r} here; choose from auto, {', '.join(RUNGS)}, "
            "or, for a program, interpreter"
        )
    return RUNGS[name]
