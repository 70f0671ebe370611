"""A GPU rung runs on its GPU where there is one, and otherwise in the emulator."""

from attnladder.optimized.gpu import device, plans
from attnladder.optimized.gpu.emulated import emulate
from attnladder.optimized.gpu.emulator import build
from attnladder.reference.problem import Problem, Result

EMULATOR = "emulator"


def where(rung: str) -> str:
    return EMULATOR if device.what_is_missing(rung) else device.name()


def what_is_missing(rung: str) -> str | None:
    reasons = [device.what_is_missing(rung)]
    if reasons[0]:
        reasons.append(build.why_unavailable() or build.why_no_tracing())
    return "; ".join(filter(None, reasons)) or None


def refusal(rung: str, problem: Problem) -> str | None:
    if reason := plans.refusal(rung, problem):
        return reason
    return build.why_unavailable() if where(rung) == EMULATOR else None


def run(rung: str, problem: Problem) -> Result:
    """For arrays on the host."""
    if where(rung) == EMULATOR:
        return emulate(problem, plans.plan(rung, problem))[0]
    return device.download(problem, device.run(rung, problem, {}))
