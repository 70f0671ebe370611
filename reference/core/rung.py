"""`Rung`: the record of one implementation of attention. Each stands beside its kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from attnladder.reference.core.backward_problem import DIFFERENTIABLE, BackwardProblem, Gradients
from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.formats import (
    BF16,
    E2M1,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    F16,
    F32,
    F64,
    INT8,
    DType,
    short_name,
)
from attnladder.reference.core.options import BLOCK_SCALES, OPTIONS
from attnladder.reference.core.precision import Precision, working_precision
from attnladder.reference.problem import Problem, Result

# What most kernels implement. These are written out, and not taken from the tables, so that a
# new option or format is refused by every rung until that rung's own record names it.
USUAL_OPTIONS = frozenset(
    {"causal", "window", "past_len", "kv_len", "page_table"}
    | {"scale", "softcap", "bias", "mask", "sinks"}
    | {"q_descale", "k_descale", "v_descale"}
    | {"q_len", "cu_seqlens_q", "cu_seqlens_k", "alibi"}
)
USUAL_FORMATS = frozenset({F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2})
# What a rung can add to those if it finds and converts each key by itself.
GENERAL_OPTIONS = USUAL_OPTIONS | {"key_indices", BLOCK_SCALES}
GENERAL_FORMATS = USUAL_FORMATS | {INT8, E2M1}
# What most backward passes implement. Pages, descales and FP8 belong to inference.
TRAINING_OPTIONS = USUAL_OPTIONS - {"page_table", "q_descale", "k_descale", "v_descale"}
TRAINING_FORMATS = frozenset({F32, F16, BF16})


def takes_no_settings(problem: Problem) -> str | None:
    """The limits of a rung that has no instruction or tile size to choose."""
    is_plain = problem.config is NO_SETTINGS or problem.config == NO_SETTINGS
    return None if is_plain else "it has no settings for `config` to choose"


@dataclass(frozen=True, kw_only=True)
class Backward:
    """A rung's backward pass. The fields mean what those of `Rung` do, and stand in for them."""

    run: Callable[[BackwardProblem], Gradients]
    options: frozenset[str] = TRAINING_OPTIONS
    formats: frozenset[DType] = TRAINING_FORMATS
    """Any rung also narrows an `out` or a `grad_out` that is in f64, as `exact` gives them."""
    wrt: frozenset[str] = frozenset(DIFFERENTIABLE)
    """The operands whose gradients it gives."""
    limits: Callable[[BackwardProblem], str | None] = takes_no_settings
    precision: Callable[[BackwardProblem], Precision] = working_precision

    def refusal(self, problem: BackwardProblem) -> str | None:
        if unknown := problem.options_in_use - self.options:
            return f"its backward pass takes no {' or '.join(sorted(unknown))}"
        if unknown := set(problem.wrt) - self.wrt:
            return f"it gives no gradient of {' or '.join(sorted(unknown))}"
        held = _formats_held(problem) | ({problem.out.dtype, problem.grad_out.dtype} - {F64})
        if lacking := held - self.formats:
            return f"its backward pass takes no {' or '.join(sorted(map(short_name, lacking)))}"
        return self.limits(problem)


@dataclass(frozen=True, kw_only=True)
class Rung:
    name: str
    adds: str
    """What it adds to the rung below."""
    below: str | None
    """The rung that it is checked against."""
    run: Callable[[Problem], Result]
    options: frozenset[str]
    """The options that it implements. It refuses the rest."""
    formats: frozenset[DType] = USUAL_FORMATS
    """The formats that it reads and writes. It refuses the rest."""
    limits: Callable[[Problem], str | None] = takes_no_settings
    """Any other reason why it cannot take a problem, such as a head size or a `config`."""
    precision: Callable[[Problem], Precision] = working_precision
    """Where it rounds. It is held to the error bound that follows from this."""
    where: Callable[[], str] = lambda: "NumPy"
    """What it runs on, on this machine."""
    missing: Callable[[], str | None] = lambda: None
    """Why that is not the hardware that it is meant for."""
    fp8: DType | None = None
    """The only format that it takes, if `climb` must quantise for it."""
    backward: Backward | None = None
    """Its backward pass, if it has one."""

    def __post_init__(self) -> None:
        if unknown := self.options - {*OPTIONS, BLOCK_SCALES}:
            raise ValueError(f"rung {self.name!r} declares unknown options: {sorted(unknown)}")

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot take the problem, or None if it can."""
        if isinstance(problem, BackwardProblem):
            return self.backward.refusal(problem) if self.backward else "it has no backward pass"
        return self.option_refusal(problem) or self._format_refusal(problem) or self.limits(problem)

    def run_backward(self, problem: BackwardProblem) -> Gradients:
        """The gradients, for a problem that it does not refuse."""
        assert self.backward is not None
        return self.backward.run(problem)

    def option_refusal(self, problem: Problem) -> str | None:
        if problem.options_in_use <= self.options:
            return None
        return f"it takes no {' or '.join(sorted(problem.options_in_use - self.options))}"

    def _format_refusal(self, problem: Problem) -> str | None:
        held = _formats_held(problem)
        if held <= self.formats:
            return None
        if F64 in held - self.formats:
            return "it works in f32, and the problem holds f64"
        return f"it takes no {' or '.join(sorted(map(short_name, held - self.formats)))}"


def _formats_held(problem: Problem) -> set[DType]:
    held = {problem.q.dtype, problem.k.dtype, problem.v.dtype, problem.out_dtype}
    if problem.bias is not None and problem.bias.dtype != F64:  # any rung narrows an f64 bias
        held.add(problem.bias.dtype)
    return held
