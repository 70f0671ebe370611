"""`check`, `probes` and `replay`: the oracle, for a kernel in any array library."""

import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import Adapted
from attnladder.isolation import isolated
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import Array, DType, short_name
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle import untested
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Contract, Limits, declare
from attnladder.reference.oracle.probes import asked_probes, recipes
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.report import Report
from attnladder.reference.oracle.run import Schedule, examine
from attnladder.reference.oracle.strides import FAR_AXES, LAYOUTS, layouts_of
from attnladder.reference.oracle.trial import Kernel, Runner, Subject

QUIET_SECONDS = 5.0  # a check that takes longer reports its progress this often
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
) -> Report:
    """Say whether an attention kernel is right, and if it is not, what its mistake is.

    Args:
        kernel: Called as `kernel(q, k, v, **options)`, in the layout bhsd and with the keywords
            of `attention`. `attnladder.adapters` wraps other signatures.
        dtype: Of Q, such as "f16" or `torch.bfloat16`.
        kv_dtype: Of K and V, if it differs.
        features: What the kernel supports; it is given no other keyword. Any of "causal" and
            "window" (each with an int `past_len`), "batch_past_len", "gqa", "v_heads", "v_dim",
            "kv_len", "paged", "mask", "bias", "softcap", "sinks", "scale", "descale" and "lse".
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

    Returns:
        A report, with a `verdict`. It prints as a diagnosis, or as what a pass did not cover.
    """
    contract = _fitted(declare(dtype, kv_dtype, features, precision, limits), kernel)
    subject = _subject(kernel, arrays, contract.dtype, contract.kv_dtype)
    strict = arguments.flag("strict", strict)
    asked = list(asked_probes(shapes, contract))
    required = {recipe.name for recipe in asked}
    schedule = Schedule(required, _seconds(budget), arguments.flag("fail_fast", fail_fast))
    chosen = [*asked, *_recipes(contract, arrays, seed)]
    cases = (recipe.case(contract, seed) for recipe in _with_progress(chosen))
    with _runner(subject, arrays, isolate) as runner:
        report = examine(runner, cases, contract.limits, strict=strict, schedule=schedule)

    gaps = [*report.untested, *untested.not_declared(contract)]
    if lost := _layouts_lost(arrays):
        gaps.append(f"arrays of {arrays} cannot be given these layouts: {', '.join(lost)}")
    return replace(report, untested=tuple(gaps))


class Probe:
    """One of `check`'s probes. `probe(kernel)` raises AssertionError if the kernel fails it."""

    def __init__(self, recipe: Recipe, contract: Contract, arrays: str, strict: bool, seed: int):
        self.__name__ = recipe.name  # pytest takes a parameter's id from this
        self._recipe, self._contract = recipe, contract
        self._arrays, self._strict, self._seed = arrays, strict, seed

    def __call__(self, kernel: Kernel) -> Report:
        __tracebackhide__ = True  # pytest then points at the caller
        contract = _fitted(self._contract, kernel)
        subject = _subject(kernel, self._arrays, contract.dtype, contract.kv_dtype)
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
) -> list[Probe]:
    """The probes that `check` would run with these arguments, for `pytest.mark.parametrize`."""
    contract = declare(dtype, kv_dtype, features, precision, limits)
    strict = arguments.flag("strict", strict)
    chosen = [*asked_probes(shapes, contract), *_recipes(contract, arrays, seed)]
    return [Probe(recipe, contract, arrays, strict, seed) for recipe in chosen]


def replay(
    kernel: Kernel,
    case: Case | str | os.PathLike[str],
    *,
    arrays: str = "numpy",
    strict: bool = False,
    isolate: bool = False,
) -> Report:
    """Judge a kernel on one case: a finding's `case`, or the file to which it was saved."""
    case = case if isinstance(case, Case) else Case.load(case)
    subject = _subject(kernel, arrays, case.q.dtype, case.k.dtype)
    with _runner(subject, arrays, isolate) as runner:
        return examine(runner, [case], None, strict=arguments.flag("strict", strict))


def _recipes(contract: Contract, arrays: str, seed: int) -> list[Recipe]:
    if arguments.integer("seed", seed) < 0:
        raise ArgumentError(f"seed is {seed}; it cannot be negative")
    lost, chosen = set(_layouts_lost(arrays)), []
    for recipe in recipes(contract, seed):
        if lost.isdisjoint(layouts_of(recipe.strides).values()):
            chosen.append(recipe)
        elif not recipe.name.startswith("strides"):  # it is about more than its layout
            chosen.append(replace(recipe, strides="contiguous"))
    return chosen


def _layouts_lost(arrays: str) -> list[str]:
    """The layouts that do not survive the way from NumPy to this library."""
    if arrays in _ON_THE_HOST:
        return []
    if str(arrays).startswith("torch"):  # on a device, the far gaps would be real gigabytes
        return ["fenced", "expanded", *FAR_AXES]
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


def _subject(kernel: Kernel, arrays: str, *dtypes: DType) -> Subject:
    if not callable(kernel):
        raise ArgumentTypeError(
            f"kernel must be a function of q, k and v, not {type(kernel).__name__}"
        )
    subject = Subject(kernel, foreign.converter(arrays), _as_array)
    for dtype in dtypes:  # JAX narrows float64 unless it is told not to
        if subject.to_numpy(subject.from_numpy(np.zeros(1, dtype))).dtype != dtype:
            raise ArgumentError(f"{arrays} arrays cannot hold {short_name(dtype)} here")
    return replace(subject, bshd=isinstance(kernel, Adapted) and kernel.bshd)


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
