"""`GpuRung`: the record of a GPU kernel. It runs on its GPU if there is one, or else emulated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnladder.optimized.gpu.emulated import emulate
from attnladder.optimized.gpu.emulator import build
from attnladder.optimized.gpu.launch import EMULATED_GPU, Gpu, Kernel, Plan
from attnladder.optimized.gpu.runtime import device
from attnladder.optimized.gpu.runtime.prepared import run_from_host
from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.rung import Rung
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem, Result

MAX_LENGTH = 1 << 29  # positions are 32-bit in a kernel, and are added to one another

_checked: set[tuple[Kernel, int]] = set()  # the kernels that have passed their check on each device


class DeviceCheckError(RuntimeError):
    """A kernel gave a wrong answer to the small problem that precedes its first use."""


@dataclass(frozen=True, kw_only=True)
class GpuRung(Rung):
    plans: Callable[[Problem, Gpu], Iterable[Plan]]
    """Each way to run a problem, the fastest first. Only their order depends on the GPU."""
    needs: Callable[[Gpu], str | None] = lambda gpu: None
    """What it needs and this GPU lacks."""
    is_automatic: bool = True
    """If not, it runs only where a call names it or one of its instructions."""
    limits: Callable[[Problem], str | None] = lambda problem: None
    run: Callable[[Problem], Result] = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "run", self._run)
        object.__setattr__(self, "where", self._where)
        object.__setattr__(self, "missing", self._missing)

    def why_not_on_device(self) -> str | None:
        """Why it cannot run on the current device."""
        if reason := device.why_none():
            return reason
        needed = self.needs(device.current())
        return needed and f"it needs {needed}, and the GPU is {device.current().name}"

    def refusal(self, problem: Problem) -> str | None:
        if reason := super().refusal(problem):
            return reason
        if max(*problem.q.shape, problem.keys, len(problem.k), problem.v_dim) > MAX_LENGTH:
            return f"it takes lengths up to {MAX_LENGTH}"
        if problem.config != NO_SETTINGS:
            tilings = dict.fromkeys(plan.tiling for plan in self.plans(problem, EMULATED_GPU))
            if not any(problem.config.allows(*tiling) for tiling in tilings):
                return f"its config here is {', or '.join(map(str, tilings))}"
        return build.why_unavailable() if self.why_not_on_device() else None

    def plan(self, problem: Problem, gpu: Gpu = EMULATED_GPU) -> Plan:
        """The fastest that honours the problem's `config`."""
        plans = self.plans(problem, gpu)
        return next(plan for plan in plans if problem.config.allows(*plan.tiling))

    def check_on_device(self, plan: Plan, like: Problem, *, may_wait: bool = True) -> None:
        """Before a kernel's first use on a device, hold it to its bound on a small problem.

        The emulator shares its author's reading of the manuals, so the device gets the last word.
        """
        if (key := (plan.kernel, device.current_index())) in _checked:
            return
        if not may_wait:
            raise RefusalError(
                f"this build of {self.name} has not run yet, and its first run waits for the "
                "device; make the same call once before capturing it in a graph"
            )
        problem, gpu = _small_problem(like), device.current()
        same = next(each for each in self.plans(problem, gpu) if each.kernel == plan.kernel)
        result, expected = run_from_host(same, problem), expect(problem, self.precision(problem))
        for what in "out", "lse":
            bound = getattr(expected, f"{what}_bound")
            comparison = compare(getattr(result, what), getattr(expected, what), bound)
            if not comparison.ok:
                reason = comparison.explain(what)
                raise DeviceCheckError(f"{self.name} is wrong on {gpu.name}: {reason}")
        _checked.add(key)

    def _run(self, problem: Problem) -> Result:
        if self.why_not_on_device():
            return emulate(problem, self.plan(problem))[0]
        plan = self.plan(problem, device.current())
        self.check_on_device(plan, problem)
        return run_from_host(plan, problem)

    def _where(self) -> str:
        return (EMULATED_GPU if self.why_not_on_device() else device.current()).name

    def _missing(self) -> str | None:
        reasons = [self.why_not_on_device()]
        if reasons[0]:
            reasons.append(build.why_unavailable() or build.why_no_tracing())
        return "; ".join(filter(None, reasons)) or None


def _small_problem(like: Problem) -> Problem:
    """One that the same kernels can take, and that has whole and partial tiles."""
    rng = np.random.default_rng(0)
    queries, keys, page_size = min(like.queries, 210) or 1, 496, 16
    dim, v_dim = (min(size, 264) or 1 for size in (like.dim, like.v_dim))
    options: dict[str, Any] = {"causal": True, "past_len": "end", "kv_len": [keys, 99]}
    options |= {"softcap": like.softcap and 30, "out_dtype": like.out_dtype}
    if like.bias is not None:
        options["bias"] = rng.standard_normal(keys).astype(like.bias.dtype)
    if like.mask is not None:
        options["mask"] = rng.random(keys) < 0.8
    cache = 2, 1, keys
    if like.page_table is not None:
        cache = 2 * keys // page_size, 1, page_size
        options["page_table"] = rng.permutation(cache[0]).reshape(2, -1)
    shapes = (2, 2, queries, dim), (*cache, dim), (*cache, v_dim)
    q, k, v = (
        (size * rng.standard_normal(shape)).astype(array.dtype)
        for size, shape, array in zip((4, 1, 1), shapes, (like.q, like.k, like.v), strict=True)
    )
    return Problem(q, k, v, **options)
