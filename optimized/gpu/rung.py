"""`GpuRung`: the record of a GPU kernel. It runs on its GPU if there is one, or else emulated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from attnladder.optimized.gpu import first_use
from attnladder.optimized.gpu.backward import Pass
from attnladder.optimized.gpu.emulated import emulate, emulate_backward
from attnladder.optimized.gpu.emulator import build
from attnladder.optimized.gpu.launch import EMULATED_GPU, Gpu, Kernel, Plan
from attnladder.optimized.gpu.runtime import device
from attnladder.optimized.gpu.runtime.prepared import run_backward_from_host, run_from_host
from attnladder.reference.core.backward_problem import BackwardProblem, Gradients
from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.errors import RefusalError
from attnladder.reference.core.rung import Backward, Rung, takes_no_settings
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.gradient_bound import expect_gradients
from attnladder.reference.problem import Problem, Result

MAX_LENGTH = 1 << 29  # positions are 32-bit in a kernel, and are added to one another

_checked: set[tuple[Kernel, int]] = set()  # the kernels that have passed their check on each device


@dataclass(frozen=True, kw_only=True)
class GpuRung(Rung):
    plans: Callable[[Problem, Gpu], Iterable[Plan]]
    """Each way to run a problem, the fastest first. Only their order depends on the GPU."""
    needs: Callable[[Gpu], str | None] = lambda gpu: None
    """What it needs and this GPU lacks."""
    is_automatic: bool = True
    """If not, it runs only where a call names it or one of its instructions."""
    limits: Callable[[Problem], str | None] = lambda problem: None
    passes: Callable[[BackwardProblem], list[Pass]] | None = None
    """The launches that give dQ, dK and dV, if it has a backward pass."""
    backward_limits: Callable[[BackwardProblem], str | None] = lambda problem: None
    """What those cannot take, beyond `limits`."""
    run: Callable[[Problem], Result] = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "run", self._run)
        object.__setattr__(self, "where", self._where)
        object.__setattr__(self, "missing", self._missing)
        if self.passes:
            backward = Backward(
                run=self._run_backward, limits=self._all_backward_limits, precision=self.precision
            )
            object.__setattr__(self, "backward", backward)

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
        """Before a kernel's first use on a device, hold it to its bound on a small problem."""
        if self._was_checked([plan.kernel], may_wait):
            return
        problem, gpu = first_use.small_problem(like), device.current()
        same = next(each for each in self.plans(problem, gpu) if each.kernel == plan.kernel)
        result, expected = run_from_host(same, problem), expect(problem, self.precision(problem))
        for what in "out", "lse":
            answer = getattr(expected, what), getattr(expected, f"{what}_bound")
            first_use.require_right(self.name, what, getattr(result, what), *answer)
        _checked.add((plan.kernel, device.current_index()))

    def checked_passes(self, like: BackwardProblem, *, may_wait: bool = True) -> list[Pass]:
        """The passes for a problem on the device, after the same check."""
        assert self.passes
        passes = self.passes(like)
        if self._was_checked([each.kernel for each in passes], may_wait):
            return passes
        problem = first_use.small_backward_problem(like)
        found = run_backward_from_host(self.passes(problem), problem)
        answers = expect_gradients(problem, self.precision(problem), problem.gradient_dtypes)
        for name, answer in answers.items():
            first_use.require_right(self.name, f"d{name}", found[name], answer.exact, answer.bound)
        _checked.update((each.kernel, device.current_index()) for each in passes)
        return passes

    def _was_checked(self, kernels: Iterable[Kernel], may_wait: bool) -> bool:
        if all((kernel, device.current_index()) in _checked for kernel in kernels):
            return True
        if not may_wait:
            raise RefusalError(
                f"this build of {self.name} has not run yet, and its first run waits for the "
                "device; make the same call once before capturing it in a graph"
            )
        return False

    def _run(self, problem: Problem) -> Result:
        if self.why_not_on_device():
            return emulate(problem, self.plan(problem))[0]
        plan = self.plan(problem, device.current())
        self.check_on_device(plan, problem)
        return run_from_host(plan, problem)

    def _all_backward_limits(self, problem: BackwardProblem) -> str | None:
        return takes_no_settings(problem) or self.limits(problem) or self.backward_limits(problem)

    def _run_backward(self, problem: BackwardProblem) -> Gradients:
        assert self.passes
        if not problem.has_queries:
            return problem.zero_gradients()
        if self.why_not_on_device():
            return emulate_backward(problem, self.passes(problem))
        return run_backward_from_host(self.checked_passes(problem), problem)

    def _where(self) -> str:
        return (EMULATED_GPU if self.why_not_on_device() else device.current()).name

    def _missing(self) -> str | None:
        reasons = [self.why_not_on_device()]
        if reasons[0]:
            reasons.append(build.why_unavailable() or build.why_no_tracing())
        return "; ".join(filter(None, reasons)) or None
