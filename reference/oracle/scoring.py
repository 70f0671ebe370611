"""How `check`, and the tests that people usually write, fare on the library of mistakes.

python -m attnladder.reference.oracle.scoring [--backward] [DTYPE ...]
"""

import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import (
    BF16,
    CACHE_FORMATS,
    F16,
    FORMATS,
    FP8,
    Array,
    DType,
    float_dtype,
    round_to,
)
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import FEATURES, Limits, declare
from attnladder.reference.oracle.mistakes import BACKWARD_MISTAKES, MISTAKES, Mistake
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.probes import backward_recipes, recipes
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.report import Report
from attnladder.reference.oracle.run import examine
from attnladder.reference.oracle.trial import Kernel, Subject

USUAL_LENGTHS = (128, 128), (113, 203), (64, 2048)
CHEAP = 30_000  # the backward pass is scored on the probes that cost less


class Score(NamedTuple):
    """Which tests reject a kernel."""

    caught: bool
    named: bool  # the first finding is the kernel's mistake
    allclose: bool
    twice_eager: bool


def score(mistake: Mistake, dtype: DType) -> Score:
    report = diagnose(mistake.kernel(), dtype, mistake.features)
    named = not report.ok and report.failures[0].mistake == mistake.name
    return Score(not report.ok, named, *usual_tests(mistake.kernel(), dtype, mistake.features))


def diagnose(
    kernel: Kernel, dtype: DType, features: tuple[str, ...], strict: bool = True
) -> Report:
    """`check` with its light probes, which are kept with their answers for the next kernel."""
    limits = declare(BF16, dtype, features).limits
    return examine(Subject(kernel), light_cases(dtype, features, 0), limits, strict=strict)


def diagnose_backward(backward: Kernel, dtype: DType, features: tuple[str, ...]) -> Report:
    """The same for a backward pass, with only its cheapest probes."""
    return examine(Subject(backward), _cheap_backward_cases(dtype, features), Limits(), strict=True)


@lru_cache(maxsize=2)
def _cheap_backward_cases(dtype: DType, features: tuple[str, ...]) -> list[Case]:
    contract = declare(dtype, features=features).for_backward()
    every = backward_recipes(contract, 0)
    return [each.case(contract, 0) for each in every if each.shape(Limits()).cost < CHEAP]


def usual_tests(
    kernel: Kernel, dtype: DType, features: tuple[str, ...] = (), seed: int = 0
) -> tuple[bool, bool]:
    """Whether `allclose` at 1e-2, and FlashAttention's rule, reject the kernel on normal inputs.

    The rule is that the largest error is at most twice that of plain attention in the same dtype.
    """
    by_allclose = by_rule = False
    for case, allowed in _usual_cases(dtype, features, seed):
        trial = Subject(kernel).try_on(case)
        if not trial.results:  # any test notices an exception or a wrong shape
            return True, True
        for name, actual in trial.results.items():
            by_allclose |= not np.allclose(actual, getattr(case.expected, name), 1e-2, 1e-2)
        by_rule |= not np.abs(trial.results["out"] - case.expected.out).max() <= allowed
        by_rule |= "lse" in trial.results and not np.allclose(
            trial.results["lse"], case.expected.lse, 1e-2, 1e-2
        )
    return by_allclose, by_rule


class _Eager(Flash):
    """The baseline of FlashAttention's rule: unfused, with P normalised and then rounded."""

    tile = sys.maxsize

    def round_probs(self, probs: Array) -> Array:
        total = probs.sum(3, keepdims=True).clip(min=1)
        return np.asarray(round_to(probs / total, self.precision.probs) * total)


@lru_cache(maxsize=2)
def light_cases(dtype: DType, features: tuple[str, ...], seed: int) -> list[Case]:
    contract = declare(BF16 if dtype in CACHE_FORMATS else dtype, dtype, features)
    every = recipes(contract, seed)
    return [each.case(contract, seed) for each in every if not each.shape(contract.limits).is_heavy]


@lru_cache(maxsize=2)
def _usual_cases(dtype: DType, features: tuple[str, ...], seed: int) -> list[tuple[Case, float]]:
    """Normal inputs with the features in use, and the error that the rule allows on each."""
    contract, cases = declare(dtype, features=features), []
    narrow = F16 if dtype in FP8 else dtype
    for queries, keys in USUAL_LENGTHS:
        case = Recipe(
            f"usual-{keys}",
            queries,
            keys,
            uses={name: None for name in features if FEATURES[name]},
            batch=2,
            heads=(6, 2, 3)
            if "v_heads" in features
            else (6, 2, 2)
            if "gqa" in features
            else (2, 2, 2),
            v_dim=32 if "v_dim" in features else None,
        ).case(contract, seed)
        eager = Subject(_Eager(Precision(logits=narrow))).try_on(case).results["out"]
        floor = FORMATS[narrow].roundoff * np.abs(case.expected.out).max()
        cases.append((case, float(2 * np.abs(eager - case.expected.out).max() + floor)))
    return cases


def table(dtypes: list[DType]) -> None:
    print("| dtype | kernels | caught | named | `allclose` 1e-2 | 2x rule |")
    print("|---" * 6 + "|")
    survivors = []
    for dtype in dtypes:
        name = FORMATS[dtype].name
        applicable = [each for each in MISTAKES.values() if dtype in each.dtypes]
        scores = {
            each.name: score(each, dtype) for each in sorted(applicable, key=lambda x: x.features)
        }
        alarms = False, False, *usual_tests(Flash(), dtype)
        counts = [
            f"{sum(column)}{' (and the sound kernel)' * alarm}"
            for column, alarm in zip(zip(*scores.values(), strict=True), alarms, strict=True)
        ]
        print(f"| {name} | {len(scores)} | {' | '.join(counts)} |", flush=True)
        survivors += [
            f"{'not named' if each.caught else 'not caught'}: {mistake} in {name}"
            for mistake, each in scores.items()
            if not each.named
        ]
    print("", *survivors, sep="\n")


def backward_scores(dtype: DType) -> None:
    applicable = [each for each in BACKWARD_MISTAKES.values() if dtype in each.dtypes]
    caught = named = 0
    for each in sorted(applicable, key=lambda each: each.features):
        report = diagnose_backward(each.kernel(), dtype, each.features)
        names = [finding.mistake for finding in report.failures]
        caught, named = caught + bool(names), named + (names[:1] == [each.name])
        if names[:1] != [each.name]:
            print(f"{each.name} gives the findings {names}", flush=True)
    print(f"{FORMATS[dtype].name}: {len(applicable)} kernels, {caught} caught, {named} named")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--backward"]:
        for name in sys.argv[2:] or ("f32", "f16", "bf16"):
            backward_scores(float_dtype(name))
    else:
        table([float_dtype(name) for name in sys.argv[1:] or ("f32", "f16", "bf16", "e4m3fn")])
