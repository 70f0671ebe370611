"""Which known mistake does what the kernel did?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnladder.reference.core.formats import FORMATS, Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.mistakes import BACKWARD_MISTAKES, MISTAKES, Mistake
from attnladder.reference.oracle.trial import (
    Fault,
    Kernel,
    Trial,
    drifts,
    judge,
    result_names,
    unpacked,
)

WITNESSES = 24  # how many failed trials, and how many passed ones, rival hypotheses are tried on
SHORT_ROW = 512
CONCLUSIVE = 16  # this many wrong values, all reproduced, are no coincidence
# Their factors are measured from the kernel's output.
_ANY_SCALE, _ANY_FACTOR = MISTAKES["scale_inexact"], MISTAKES["output_scaled"]
_FITTED = _ANY_SCALE.name, _ANY_FACTOR.name


@dataclass(frozen=True)
class Hypothesis:
    """A mistake with its settings chosen, such as the size of a tile."""

    mistake: Mistake
    settings: dict[str, Any]
    only_in: tuple[str, ...] = ()  # of the gradients: dq often has a kernel of its own

    @property
    def message(self) -> str:
        return self.mistake._message.format(**self.settings)

    def predict(self, case: Case) -> Trial:
        results = run_model(self.mistake._model(case.precision, **self.settings), case)
        for name in results:
            if self.only_in and name not in self.only_in:
                results[name] = case.answers[name].exact
        return judge(case, results)

    def reproduces(self, trial: Trial) -> bool:
        if not trial.results:
            return False
        predicted = self.predict(trial.case)
        if not predicted.results:
            return False
        if self.mistake._evidence == "error size":
            model = self.mistake._model(**self.settings)
            alike = predicted.ratio / 4 <= trial.ratio <= predicted.ratio * 4
            alike &= (trial.fault == Fault.LSE) == (predicted.fault == Fault.LSE)
            return alike and passes_under(model.rounding(trial.case.precision), trial) is not False
        return _same_drift(trial, predicted) or _same_values(trial, predicted)


def run_model(model: Kernel, case: Case) -> dict[str, Array]:
    """What one of our own NumPy kernels returns. They need none of a `Subject`'s precautions."""
    operands, options = case.call
    returned = model(*operands.values(), **options)
    values = returned if isinstance(returned, tuple) else (returned,)
    results = dict(zip(result_names(case), values, strict=True))
    return unpacked(case, results)[0] if case.packed else results


def wrong_results(trials: Sequence[Trial]) -> tuple[str, ...]:
    """The results that are out of bounds in any of these trials."""
    names = dict.fromkeys(name for trial in trials for name in trial.results)
    return tuple(
        name for name in names if any(name in x.results and x.wrong(name).any() for x in trials)
    )


def passes_under(precision: Precision, trial: Trial) -> bool | None:
    """Whether the results pass with this precision declared; None if the case overflows it."""
    if trial.case.overflows(precision):
        return None
    precision = replace(precision, output=precision.output or trial.case.precision.output)
    return not judge(replace(trial.case, precision=precision), dict(trial.results)).fault


def _same_drift(trial: Trial, predicted: Trial) -> bool:
    if not trial.case.statistical or not predicted.fault or max(trial.ratio, predicted.ratio) > 20:
        return False
    found, modelled = (
        np.array([drift.value / drift.limit for drift in drifts(trial.case, each.results["out"])])
        for each in (trial, predicted)
    )
    return bool(np.linalg.norm(found) > max(1, 4 * np.linalg.norm(found - modelled)))


def _same_values(trial: Trial, predicted: Trial) -> bool:
    """In the result that failed, or in all three gradients, which tell many mistakes apart."""
    if not trial.wrong().any() or not predicted.fault:
        return False
    names = [trial.worst] if trial.case.grad_out is None else trial.results
    return all(_same_result(trial, predicted, name) for name in names)


def _same_result(trial: Trial, predicted: Trial, name: str) -> bool:
    precision = trial.case.precision.resolve(trial.case.problem)
    actual, model, wrong = trial.results[name], predicted.results[name], trial.wrong(name)
    exact, bound = trial.case.answers[name]
    roundoff = FORMATS[precision.probs].roundoff + FORMATS[precision.output].roundoff + 1e-5
    with np.errstate(invalid="ignore"):
        # The bound is that of the right answer. A wrong one rounds with its own size.
        size = np.where(np.isfinite(model), np.abs(model), 0)
        if name == "lse":
            own_rounding = 1e-5 * size
        else:
            own_rounding = roundoff * (4 * size + size.max(-1, keepdims=True))
        if name == "out" and 4 * size.max() < np.abs(exact).max():
            # The right answer's bound would let any small result pass for this one, or for zeros.
            bound = bound * np.where(np.isfinite(model), 4 * size.max() / np.abs(exact).max(), 1)
        residual = np.abs(actual - model)
        residual[~np.isfinite(actual) & ~np.isfinite(model)] = 0
        close = residual <= 2 * bound + own_rounding
        closer = (residual == 0) | (2 * residual < np.abs(actual - exact))
    explains_errors = not wrong.any() or (
        closer[wrong].mean() >= 0.75 and close[wrong].mean() > 0.9
    )
    return bool(close.mean() >= 0.995 and explains_errors)


def _conclusive(trial: Trial) -> bool:
    """NaN and zeros have many causes. Many distinct wrong values have one."""
    values = trial.results[trial.worst][trial.wrong()]
    return trial.ratio > 20 and len(np.unique(values[np.isfinite(values)])) >= CONCLUSIVE


def _candidates(case: Case, failed: Sequence[Trial]) -> Iterator[Hypothesis]:
    # Mistakes in hiding keys are listed under one of these features, but any may be the cause.
    here = case.features | (set() if case.visible.all() else {"causal", "mask"})
    anywhere = here.union(*(trial.case.features for trial in failed))
    library, only_in = MISTAKES, tuple[str, ...]()
    if case.grad_out is not None:
        library, only_in = BACKWARD_MISTAKES, wrong_results(failed)
    for mistake in library.values():
        in_format = case.k.dtype in mistake.dtypes or case.q.dtype in mistake.dtypes
        in_use = here.issuperset(mistake.features[:1]) and anywhere.issuperset(mistake.features)
        is_modelled = mistake._evidence != "behaviour" and mistake.name not in _FITTED
        if is_modelled and in_format and in_use:
            yield from (Hypothesis(mistake, settings, only_in) for settings in mistake._variants)
    for trial in failed:
        if trial.case.statistical and (factor := _scale_factor(trial)):
            yield Hypothesis(_ANY_SCALE, {"factor": factor})
    if case.grad_out is None and (factor := _output_factor(failed)):
        yield Hypothesis(_ANY_FACTOR, {"factor": factor})


def _output_factor(failed: Sequence[Trial]) -> float | None:
    """The median, over the trials, of the factor that best takes the right output to theirs."""
    factors = []
    for trial in failed:
        if trial.fault == Fault.OUT:
            actual, exact = trial.results["out"], trial.case.expected.out
            factors.append(np.sum(actual * exact) / np.sum(exact * exact))
    finite = [factor for factor in factors if np.isfinite(factor)]
    return float(np.median(finite)) if finite else None


def _scale_factor(trial: Trial) -> float | None:
    """The slope of the weights' logs against the logits, in a trial whose output is the weights."""
    weights, exact = trial.results["out"], trial.case.expected.out
    usable = (weights > 1e-4) & (weights < np.inf) & (exact > 1e-4)
    counts = usable.sum(3, keepdims=True).clip(min=1)
    logits = np.log(np.where(usable, exact, 1))
    logits = (logits - logits.sum(3, keepdims=True) / counts)[usable]
    return float(np.log(weights[usable]) @ logits / (logits @ logits)) if logits.any() else None


def _size_mismatch(hypothesis: Hypothesis, trials: Sequence[Trial]) -> float:
    """From 0, if its errors are just the size of the kernel's, towards 1."""
    pairs = np.array([(hypothesis.predict(each.case).ratio, each.ratio) for each in trials])
    pairs = pairs.clip(1e-9, 1e9)
    return float(np.mean(1 - pairs.min(1) / pairs.max(1)))


def sample(trials: Sequence[Trial], count: int) -> Sequence[Trial]:
    """At most `count` of them, evenly spaced."""
    return trials[:: -(-len(trials) // count) or 1]


def _witnesses(failed: Sequence[Trial]) -> list[Trial]:
    """A sample, and the one with most queries: on few, a lost last tile looks like all zeros."""
    chosen = list(sample(failed, WITNESSES))
    tallest = max(failed, key=lambda trial: trial.case.problem.queries, default=None)
    return chosen if tallest is None or tallest in chosen else [*chosen, tallest]


@dataclass(frozen=True)
class Support:
    """How a hypothesis fares on a sample of the trials."""

    hypothesis: Hypothesis
    against: int  # passed trials that it would clearly have failed
    conclusive: bool
    score: float


def best_hypothesis(
    trial: Trial, failed: Sequence[Trial], passed: Sequence[Trial]
) -> Support | None:
    """Of the mistakes that reproduce `trial`, the one that agrees best with the other trials."""
    rivals = [each for each in _candidates(trial.case, failed) if each.reproduces(trial)]
    others = _witnesses([each for each in failed if each is not trial])
    credible = []
    for rival in rivals:
        explained = [trial, *filter(rival.reproduces, others)]
        # A rival is most likely to be caught out on the probes that resemble those it explains.
        common = set.intersection(*(each.case.features for each in explained))
        alike = [each for each in passed if common - {"lse"} <= each.case.features]
        by_output = rival.mistake._evidence == "output"
        if not by_output:  # how rounding builds up over a long row depends on how it is split
            alike = [each for each in alike if each.case.problem.keys <= SHORT_ROW]
        against = sum(rival.predict(each.case).ratio > 4 for each in sample(alike, 4 * WITNESSES))
        conclusive = by_output and any(map(_conclusive, explained))
        # A mistake may lie on only one of a kernel's paths, so firm evidence outweighs `against`.
        if len(explained) <= 2 * against and not (conclusive and len(explained) > 2):
            continue
        if not by_output and 2 * len(explained) <= len(others):
            continue  # errors of a similar size on a few probes prove little
        # Of two that fit alike, the more particular wins.
        tie_break = len(common.intersection(rival.mistake.features)) / 10
        tie_break += by_output - 0.5 * (rival.mistake.name in _FITTED)
        if not by_output:  # a narrow accumulator allows the others' errors, but makes its own
            tie_break -= _size_mismatch(rival, sample(explained, 6)) / 10
        score = len(explained) - against + tie_break
        credible.append(Support(rival, against, conclusive, score))
    return max(credible, key=lambda support: support.score, default=None)
