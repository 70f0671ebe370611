"""The ladder of rungs, from the formula up, and the one place where a rung is chosen."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from attnladder.optimized.cpu import scalar, simd, tiled
from attnladder.reference import exact, online
from attnladder.reference.core.errors import ArgumentError, RefusalError
from attnladder.reference.core.rung import Rung
from attnladder.reference.problem import Problem

__all__ = ["RUNGS", "Rung", "choose", "named"]

_loaded: dict[str, Rung] = {
    each.RUNG.name: each.RUNG for each in (exact, online, scalar, tiled, simd)
}


@cache
def _whole_ladder() -> dict[str, Rung]:
    """The GPU rungs join it when one is first wanted, so that a call on the host loads none."""
    from attnladder.optimized.gpu.plans import GPU_RUNGS

    _loaded.update(GPU_RUNGS)
    return _loaded


if TYPE_CHECKING:
    RUNGS: dict[str, Rung]
else:

    def __getattr__(name: str) -> dict[str, Rung]:
        if name != "RUNGS":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _whole_ladder()


def choose(name: str, problem: Problem, *, on_gpu: bool = False) -> Rung:
    """The rung with this name, or for "auto" the fastest that takes the problem where it is."""
    for rung in _fastest_first(problem, on_gpu) if name == "auto" else [named(name)]:
        if not (reason := rung.refusal(problem)):
            return rung
    if name == "auto" and problem.config.names_instruction:
        reason = "it picks a matrix instruction only for arrays on a GPU that has it"
    able = ", ".join(name for name, rung in _whole_ladder().items() if not rung.refusal(problem))
    raise RefusalError(
        f"rung {name!r} cannot take this problem: {reason}. These can: {able or 'none'}"
    )


def _fastest_first(problem: Problem, on_gpu: bool) -> Iterator[Rung]:
    """What "auto" tries. It never emulates, and never moves arrays from the host to a GPU."""
    if on_gpu:
        from attnladder.optimized.gpu.plans import GPU_RUNGS

        for rung in reversed(GPU_RUNGS.values()):
            is_wanted = problem.config.names_instruction or rung.is_automatic
            if is_wanted and not rung.why_not_on_device():
                yield rung
    yield _loaded["cpu"]
    yield _loaded["online"]


def named(name: str) -> Rung:
    if name not in _loaded and name not in _whole_ladder():
        raise ArgumentError(
            f"there is no rung {name!r} here; choose from auto, {', '.join(_loaded)}, "
            "or, for a program, interpreter"
        )
    return _loaded[name]
