"""`check`, `probes` and `replay`: the oracle, for a kernel in any array library."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.adapters.adapted import Adapted
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import Array, DType, short_name
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Contract, Limits, declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.families import recipes
from attnladder.reference.oracle.report import Report
from attnladder.reference.oracle.run import examine
from attnladder.reference.oracle.trial import Kernel, Subject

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

    Returns:
        A report, which is true if the kernel passed, and prints as a diagnosis if not.
    """
    contract = _fitted(declare(dtype, kv_dtype, features, precision, limits), kernel)
    subject = _subject(kernel, arrays, contract.dtype, contract.kv_dtype)
    chosen = _recipes(contract, arrays, seed)
    cases = (recipe.case(contract, seed) for recipe in _with_progress(chosen))
    return examine(subject, cases, contract.limits, strict=arguments.flag("strict", strict))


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
        report.raise_if_failed()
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
) -> list[Probe]:
    """The probes that `check` would run with these arguments, for `pytest.mark.parametrize`."""
    contract = declare(dtype, kv_dtype, features, precision, limits)
    chosen, strict = _recipes(contract, arrays, seed), arguments.flag("strict", strict)
    return [Probe(recipe, contract, arrays, strict, seed) for recipe in chosen]


def replay(
    kernel: Kernel,
    case: Case | str | os.PathLike[str],
    *,
    arrays: str = "numpy",
    strict: bool = False,
) -> Report:
    """Judge a kernel on one case: a finding's `case`, or the file to which it was saved."""
    case = case if isinstance(case, Case) else Case.load(case)
    subject = _subject(kernel, arrays, case.q.dtype, case.k.dtype)
    return examine(subject, [case], None, strict=arguments.flag("strict", strict))


def _recipes(contract: Contract, arrays: str, seed: int) -> list[Recipe]:
    if arguments.integer("seed", seed) < 0:
        raise ArgumentError(f"seed is {seed}; it cannot be negative")
    # On a device, the gaps of the far layout would be gigabytes of real memory.
    possible = recipes(contract, seed)
    return [each for each in possible if each.strides != "far" or arrays in _ON_THE_HOST]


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
