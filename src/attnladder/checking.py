"""`check`, `probes` and `replay`: the oracle, for a kernel in any array library."""

import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import Adapted
from attnladder.isolation import isolated
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import E2M1, Array, DType, short_name
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle import untested
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Contract, Limits, declare
from attnladder.reference.oracle.probes import (
    asked_probes,
    backward_recipes,
    recipes,
    with_grad_out,
)
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.report import Report
from attnladder.reference.oracle.run import Schedule, both_passes, examine
from attnladder.reference.oracle.strides import FAR_AXES, LAYOUTS, layouts_of
from attnladder.reference.oracle.trial import Kernel, Runner, Subject

QUIET_SECONDS = 5.0  # a check that takes longer reports its progress this often
FORWARD_SHARE = 0.4  # of a budget that both passes share
_ON_THE_HOST = ("numpy", "torch", "torch:cpu")


def check(
    kernel: Kernel,
    *,
    dtype: Any,
    kv_dtype: Any = None,
    features: Iterable[str] = (),
    precision: Precision | str | None = None,
    limits: Limits | Mapping[str, Any] | None = None,
    arrays: str = "numpy",
    strict: bool = False,
    seed: int = 0,
    shapes: Iterable[Mapping[str, int]] = (),
    budget: float | None = None,
    fail_fast: bool = False,
    isolate: bool = False,
    backward: Kernel | str | None = None,
) -> Report:
    """Say whether an attention kernel is right, and if it is not, what its mistake is.

    Args:
        kernel: Called as `kernel(q, k, v, **options)`, in the layout bhsd and with the keywords
            of `attention`. `attnladder.adapters` wraps other signatures.
        dtype: Of Q, such as "f16" or `torch.bfloat16`.
        kv_dtype: Of K and V, if it differs. It may also be "int8" or "e2m1".
        features: What the kernel supports; it is given no other keyword. Any of "causal" and
            "window" (each with an int `past_len`), "batch_past_len", "gqa", "v_heads", "v_dim",
            "kv_len", "paged", "mask", "bias", "softcap", "sinks", "scale", "descale" and "lse";
            and for serving "varlen", "q_len", "alibi", "key_indices", "block_scales", "latent"
            and "batch_invariant".
        precision: Where it rounds, or a preset's name, such as "iree". The default accepts any
            sound flash kernel with f32 logits and accumulation.
        limits: The sizes, alignment and strides that it takes.
        arrays: What it is called with: "numpy", "torch", "torch:cuda", "jax" or "cupy".
        strict: Also fail where it differs from `attention` only as sound libraries do.
        seed: Of the probes' values, and of the random probes' shapes.
        shapes: Your own sizes, as dicts of `batch`, `heads`, `kv_heads`, `queries`, `keys` and
            `dim`. Each is probed with every declared feature, before the rest.
        budget: Seconds, after which no further call is started. If that cuts the run short and
            nothing has failed, the verdict is "undetermined".
        fail_fast: Stop at the first probe that fails, and diagnose that.
        isolate: Run the kernel in a child process, so that a crash or a hang is a finding.
        backward: Check dq, dk and dv too. Either a function that returns them, called as
            `backward(grad_out, q, k, v, out, lse, **options)` with the exact `out` and `lse`,
            rounded; or "autograd", to differentiate a PyTorch or JAX kernel.

    Returns:
        A report, with a `verdict`. It prints as a diagnosis, or as what a pass did not cover.
    """
    contract = _fitted(declare(dtype, kv_dtype, features, precision, limits), kernel)
    strict = arguments.flag("strict", strict)
    schedule = Schedule((), _seconds(budget), arguments.flag("fail_fast", fail_fast))
    started = time.monotonic()

    def prepare(contract: Contract, backward: Kernel | str | None) -> Callable[[float], Report]:
        """Check one pass's arguments now, so that no mistake in them waits for the other pass."""
        subject = _subject(kernel, backward, arrays, contract.dtype, contract.kv_dtype)
        asked, ours = _recipes(contract, arrays, seed, shapes, backward is not None)

        def run(seconds: float) -> Report:
            plan = replace(schedule, required={recipe.name for recipe in asked}, budget=seconds)
            cases = (recipe.case(contract, seed) for recipe in _with_progress([*asked, *ours]))
            with _runner(subject, arrays, isolate) as runner:
                return examine(runner, cases, contract.limits, strict=strict, schedule=plan)

        return run

    shapes = list(shapes) if isinstance(shapes, Iterator) else shapes  # each pass reads them
    check_forward = prepare(contract, None)
    if backward is None:
        report = check_forward(schedule.budget)
    else:
        check_backward = prepare(contract.for_backward(), backward)
        report = check_forward(schedule.budget * FORWARD_SHARE)
        # Autograd would only repeat the forward's mistake.
        if report.ok or not (fail_fast or isinstance(backward, str)):
            seconds_left = max(schedule.budget - (time.monotonic() - started), 0)
            report = both_passes(report, check_backward(seconds_left))
        else:
            reason = "the backward pass was not probed, because the forward pass failed"
            report = replace(report, untested=(*report.untested, reason))

    gaps = [*report.untested, *untested.not_declared(contract, backward is not None)]
    if lost := _layouts_lost(arrays):
        gaps.append(f"arrays of {arrays} cannot be given these layouts: {', '.join(lost)}")
    return replace(report, untested=tuple(gaps))


@dataclass(frozen=True, repr=False, eq=False)
class Probe:
    """One of `check`'s probes. `probe(kernel)` raises AssertionError if the kernel fails it."""

    _recipe: Recipe
    _contract: Contract
    _arrays: str
    _strict: bool
    _seed: int
    _backward: Kernel | str | None

    @property
    def __name__(self) -> str:  # pytest takes a parameter's id from this
        return self._recipe.name

    def __call__(self, kernel: Kernel) -> Report:
        __tracebackhide__ = True  # pytest then points at the caller
        contract = _fitted(self._contract, kernel)
        subject = _subject(kernel, self._backward, self._arrays, contract.dtype, contract.kv_dtype)
        cases = [self._recipe.case(contract, self._seed)]
        report = examine(subject, cases, contract.limits, strict=self._strict)
        if not report.ok:
            raise AssertionError(str(report))
        return report

    def __repr__(self) -> str:
        return self.__name__


def probes(
    *,
    dtype: Any,
    kv_dtype: Any = None,
    features: Iterable[str] = (),
    precision: Precision | str | None = None,
    limits: Limits | Mapping[str, Any] | None = None,
    arrays: str = "numpy",
    strict: bool = False,
    seed: int = 0,
    shapes: Iterable[Mapping[str, int]] = (),
    backward: Kernel | str | None = None,
) -> list[Probe]:
    """The probes that `check` would run with these arguments, for `pytest.mark.parametrize`."""
    contract = declare(dtype, kv_dtype, features, precision, limits)
    strict = arguments.flag("strict", strict)
    shapes = list(shapes) if isinstance(shapes, Iterator) else shapes  # each pass reads them
    passes: list[tuple[Contract, Kernel | str | None]] = [(contract, None)]
    if backward is not None:
        passes.append((contract.for_backward(), backward))
    return [
        Probe(recipe, claimed, arrays, strict, seed, function)
        for claimed, function in passes
        for recipe in chain(*_recipes(claimed, arrays, seed, shapes, function is not None))
    ]


def replay(
    kernel: Kernel,
    case: Case | str | os.PathLike[str],
    *,
    arrays: str = "numpy",
    strict: bool = False,
    isolate: bool = False,
    backward: Kernel | str | None = None,
) -> Report:
    """Judge a kernel on one case: a finding's `case`, or the file to which it was saved.

    A case of the backward pass needs `backward`, as in `check`.
    """
    case = case if isinstance(case, Case) else Case.load(case)
    if case.grad_out is None:
        backward = None
    elif backward is None:
        raise ArgumentError("the case is a call of the backward pass, so replay needs backward")
    subject = _subject(kernel, backward, arrays, case.q.dtype, case.k.dtype)
    with _runner(subject, arrays, isolate) as runner:
        return examine(runner, [case], None, strict=arguments.flag("strict", strict))


def _recipes(
    contract: Contract, arrays: str, seed: int, shapes: Any, of_backward: bool
) -> tuple[list[Recipe], list[Recipe]]:
    """One pass's probes: those in the caller's shapes, and ours."""
    if arguments.integer("seed", seed) < 0:
        raise ArgumentError(f"seed is {seed}; it cannot be negative")
    asked = asked_probes(shapes, contract)
    asked = with_grad_out(asked, seed) if of_backward else asked
    ours = (backward_recipes if of_backward else recipes)(contract, seed)
    return list(_possible(asked, arrays)), list(_possible(ours, arrays))


def _possible(chosen: Iterable[Recipe], arrays: str) -> Iterator[Recipe]:
    lost = set(_layouts_lost(arrays))
    for recipe in chosen:
        if lost.isdisjoint(layouts_of(recipe.strides).values()):
            yield recipe
        elif "strides" not in recipe.name:  # it is about more than its layout
            yield replace(recipe, strides="contiguous")


def _layouts_lost(arrays: str) -> list[str]:
    """The layouts that do not survive the way from NumPy to this library."""
    if arrays in _ON_THE_HOST:
        return []
    if str(arrays).startswith("torch"):  # on a device, the far gaps would be real gigabytes
        return ["fenced", "expanded", "scalar", *FAR_AXES]
    return [layout for layout in LAYOUTS if layout != "contiguous"]  # the others make copies


def _seconds(budget: Any) -> float:
    if budget is None or budget == math.inf:
        return math.inf
    seconds = arguments.finite_number("budget", budget)
    if seconds < 0:
        raise ArgumentError(f"budget is {budget}; it cannot be negative")
    return seconds


def _runner(subject: Subject, arrays: str, isolate: Any) -> AbstractContextManager[Runner]:
    if not arguments.flag("isolate", isolate):
        return nullcontext(subject)
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    return isolated(subject, fork=can_fork and arrays in _ON_THE_HOST)


def _fitted(contract: Contract, kernel: Kernel) -> Contract:
    return kernel.fit(contract) if isinstance(kernel, Adapted) else contract


def _subject(kernel: Kernel, backward: Any, arrays: str, *dtypes: DType) -> Subject:
    """The kernel itself, or its backward pass if there is a `backward`."""
    if not callable(kernel):
        raise ArgumentTypeError(
            f"kernel must be a function of q, k and v, not {type(kernel).__name__}"
        )
    function = kernel if backward is None else _backward_pass(kernel, backward, arrays)
    subject = Subject(function, foreign.converter(arrays), _as_array)
    for dtype in dtypes:  # JAX narrows float64 unless it is told not to
        is_lacking = dtype == E2M1 and arrays not in ("numpy", "jax")
        if is_lacking or subject.to_numpy(subject.from_numpy(np.zeros(1, dtype))).dtype != dtype:
            raise ArgumentError(f"{arrays} arrays cannot hold {short_name(dtype)} here")
    return replace(subject, bshd=isinstance(kernel, Adapted) and kernel.bshd)


def _backward_pass(kernel: Kernel, backward: Any, arrays: str) -> Kernel:
    if callable(backward):
        return cast(Kernel, backward)
    if not isinstance(backward, str) or backward != "autograd":
        raise ArgumentTypeError(f'backward must be a function or "autograd", not {backward!r}')
    library = str(arrays).partition(":")[0]
    if library not in ("torch", "jax"):
        raise ArgumentError(f'backward="autograd" needs arrays="torch" or "jax", not {arrays!r}')
    return partial(_by_torch if library == "torch" else _by_jax, kernel)


# Where a row sees no key, some libraries return V's mean and not 0. The forward's probes judge
# that. These two send no gradient into such a row, so that it is not held against them twice.


def _by_torch(
    kernel: Kernel, grad_out: Any, q: Any, k: Any, v: Any, _: Any, lse: Any, **options: Any
) -> Any:
    torch = sys.modules["torch"]
    with torch.enable_grad():
        leaves = [operand.detach().requires_grad_() for operand in (q, k, v)]
        out = _first(kernel(*leaves, **options))
    filled = _is_filled(out, lse)
    if filled.any():  # otherwise grad_out keeps its strides
        grad_out = grad_out * ~filled[..., None]
    return torch.autograd.grad(out, leaves, grad_out, materialize_grads=True)


def _by_jax(
    kernel: Kernel, grad_out: Any, q: Any, k: Any, v: Any, _: Any, lse: Any, **options: Any
) -> Any:
    out, pull_back = sys.modules["jax"].vjp(lambda *qkv: _first(kernel(*qkv, **options)), q, k, v)
    filled = _is_filled(out, lse)
    return pull_back((grad_out * ~filled[..., None]).astype(out.dtype))


def _is_filled(out: Any, lse: Any) -> Any:
    """The rows that see no key and are not 0. A packed call's lse has the heads first."""
    return ((lse.T if out.ndim == 3 else lse) == -math.inf) & (out != 0).any(-1)


def _first(returned: Any) -> Any:
    return returned[0] if isinstance(returned, tuple | list) else returned


def _as_array(value: Any) -> Array:
    return np.asarray(foreign.to_numpy(value))


def _with_progress(chosen: Sequence[Recipe]) -> Iterator[Recipe]:
    due, spoke = time.monotonic() + QUIET_SECONDS, False
    for done, recipe in enumerate(chosen):
        if time.monotonic() >= due:
            print(f"attnladder: probe {done + 1} of {len(chosen)}: {recipe.name}", file=sys.stderr)
            due, spoke = time.monotonic() + QUIET_SECONDS, True
        yield recipe
    if spoke:
        print("attnladder: the probes are done; diagnosing any failures", file=sys.stderr)
