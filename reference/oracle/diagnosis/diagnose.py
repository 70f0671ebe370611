"""From failed trials to findings: one for each cause."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.precision import presets
from attnladder.reference.oracle.contract import Limits
from attnladder.reference.oracle.diagnosis import clues
from attnladder.reference.oracle.diagnosis.hypotheses import (
    Hypothesis,
    Support,
    best_hypothesis,
    passes_under,
    wrong_elements,
)
from attnladder.reference.oracle.diagnosis.shrink import shrink
from attnladder.reference.oracle.mistakes import MISTAKES
from attnladder.reference.oracle.report import Finding
from attnladder.reference.oracle.trial import Fault, Subject, Trial

ATTEMPTS = 5  # how many failed trials the whole library is tried on
AFFORDABLE = 100_000  # the cost of the largest case on which rival mistakes are compared
UNKNOWN = "the result is wrong, and no known mistake reproduces it"
_LIMITS_HINT = "if the kernel does not take such calls, say so with `limits` or `features`"
_ARRAYS_HINT = "if the kernel does not take NumPy's arrays, name their library with `arrays`"
# The first of these that fails names the mistake, since it would fail the later ones too.
_BY_LAYOUT = {
    "fenced": "reads_out_of_bounds",
    "bshd": "strides_ignored",
    "transposed": "strides_ignored",
    "sliced": "strides_ignored",
    "far": "offset_overflow",
}


class _Match(NamedTuple):
    support: Support
    example: Trial
    trials: list[Trial]


@dataclass
class Diagnosis:
    """Each step takes the trials that it explains out of `failed`."""

    subject: Subject
    limits: Limits | None
    failed: list[Trial]
    passed: list[Trial]
    resemblances: list[str] = field(default_factory=list)

    def findings(self) -> Iterator[Finding]:
        self.failed.sort(key=lambda trial: trial.case.cost)
        for fault in Fault.RAISES, Fault.MALFORMED, Fault.MODIFIES:
            yield from self._bad_calls(fault)
        yield from self._unsteady()
        yield from self._cached_by_shape()
        matches = list(self._match())
        by_rule = [*self._layouts(), *self._empty_rows()]
        yield from self._known_mistakes(matches)
        yield from by_rule
        if self.failed:
            yield self._unknown()

    def _take(self, explains: Callable[[Trial], bool]) -> list[Trial]:
        taken = [trial for trial in self.failed if explains(trial)]
        self.failed = [trial for trial in self.failed if trial not in taken]
        return taken

    def _smallest(self, trial: Trial, alike: Callable[[Trial], bool]) -> Trial:
        # Drift shows only among many weights.
        if self.limits is None or trial.case.earlier or trial.fault == Fault.DRIFT:
            return trial
        return shrink(self.subject, trial, self.limits, alike)

    def _bad_calls(self, fault: Fault) -> Iterator[Finding]:
        if trials := self._take(lambda trial: trial.fault == fault):
            # A smaller call may raise for a reason of its own, at another line.
            line = trials[0].detail.rpartition("(")[2] if fault == Fault.RAISES else ""
            smallest = self._smallest(
                trials[0], lambda each: each.fault == fault and each.detail.endswith(line)
            )
            hints = [*clues.in_common(trials, self.passed)]
            if fault == Fault.RAISES:
                hints.append(_ARRAYS_HINT if "ndarray" in smallest.detail else _LIMITS_HINT)
            message = f"{MISTAKES[fault].message}: {smallest.detail}"
            yield Finding(fault.value, message, _names(trials), smallest.case, tuple(hints))

    def _unsteady(self) -> Iterator[Finding]:
        """If one call gives different answers, then no formula explains them."""
        for trial in [trial for trial in self.failed if trial.case.earlier is None][:3]:
            again = [self.subject.try_on(trial.case) for _ in range(2)]
            if any(_differ(trial, each) for each in again):
                trials = self._take(lambda _: True)
                # A case with its own earlier call is one that can be replayed.
                example = next((each for each in trials if each.case.earlier), trial)
                hint = "the same call gives different results: look for scratch that is not cleared"
                yield _finding("stale_state", trials, example, f"{hint}, or for a race")
                return

    def _cached_by_shape(self) -> Iterator[Finding]:
        """A second call fails, and every other failure has a length that another probe had too."""
        second = next((trial for trial in self.failed if trial.case.earlier), None)
        counts = Counter(trial.case.k.shape[2] for trial in self.failed + self.passed)
        if second and all(
            each.case.earlier or counts[each.case.k.shape[2]] > 1 for each in self.failed
        ):
            hint = "of two calls with the same shapes and buffers, only the first is right"
            yield _finding("stale_state", self._take(lambda _: True), second, hint)

    def _match(self) -> Iterator[_Match]:
        passed = [trial for trial in self.passed if trial.case.cost <= AFFORDABLE]
        tried: list[Trial] = []
        while len(tried) < ATTEMPTS:
            limit = max([AFFORDABLE, *(4 * trial.case.cost for trial in self.failed[:1])])
            failed = [trial for trial in self.failed if trial.case.cost <= limit]
            untried = [trial for trial in failed if trial not in tried]
            if not untried:
                return
            # First the smallest, then the one that shows drift, then ever larger ones.
            drifting = [each for each in untried if each.case.statistical and tried]
            tried.append((drifting or untried[len(untried) * len(tried) // (2 * ATTEMPTS) :])[0])
            if support := best_hypothesis(tried[-1], failed, passed):
                yield _Match(support, tried[-1], self._explained_by(support.hypothesis))

    def _explained_by(self, hypothesis: Hypothesis) -> list[Trial]:
        trials = self._take(hypothesis.reproduces)
        if len(self.failed) <= len(trials):  # the rest may be too near their bounds for a match
            trials += self._take(lambda each: hypothesis.predict(each.case).ratio > 0.7)
        return trials

    def _known_mistakes(self, matches: list[_Match]) -> Iterator[Finding]:
        """Beside a failure that nothing explains, a weak match is more likely part of it."""
        unexplained = len(self.failed)
        for support, example, trials in sorted(matches, key=lambda match: -len(match.trials)):
            hypothesis, count = support.hypothesis, len(trials)
            firm = support.conclusive and count >= 4 and not support.against
            if not firm and count < (4 if support.conclusive else 8) * unexplained:
                self.failed += trials
                self.resemblances.append(f"on {count} of them it looks as if {hypothesis.message}")
                continue
            hints = [*_presets(trials)] if hypothesis.mistake._evidence == "error size" else []
            if support.against:
                hints.append("some other probes would show this and pass: it is on one path only")
                hints += clues.in_common(trials, self.passed)
            smallest = self._smallest(example, hypothesis.reproduces)
            finding = _finding(hypothesis.mistake.name, trials, smallest, *hints)
            yield replace(finding, message=hypothesis.message)

    def _layouts(self) -> Iterator[Finding]:
        def passes_if_plain(trial: Trial) -> bool:
            plain = replace(trial.case, strides="contiguous")
            return trial.case.strides != "contiguous" and not self.subject.try_on(plain).fault

        trials = self._take(passes_if_plain)
        for layout, name in _BY_LAYOUT.items():
            if example := next((each for each in trials if each.case.strides == layout), None):
                hints = [_LIMITS_HINT] * (name == "strides_ignored")
                yield _finding(name, trials, self._smallest(example, passes_if_plain), *hints)
                return

    def _empty_rows(self) -> Iterator[Finding]:
        def only_there(trial: Trial) -> bool:
            if trial.fault != Fault.OUT:
                return False
            return not wrong_elements(trial)[1][~trial.case.empty_rows].any()

        if trials := self._take(only_there):
            smallest = self._smallest(trials[0], only_there)
            is_nan = np.isnan(smallest.results["out"]).any()
            yield _finding("empty_row_is_nan" if is_nan else "empty_row_not_zero", trials, smallest)

    def _unknown(self) -> Finding:
        trials = sorted(self.failed, key=lambda trial: trial.case.cost)
        # The clearest of the small failures, since one near its bound shrinks to nothing.
        example = next((trial for trial in trials[:8] if trial.ratio > 4), trials[0])
        smallest = self._smallest(example, lambda each: each.fault == example.fault)
        hints = [*_presets(trials), *self.resemblances, *clues.in_common(trials, self.passed)]
        hints += clues.where_wrong(example)
        if smallest.fault != Fault.LSE:
            hints += clues.read_back(self.subject, smallest.case)
        return Finding(None, UNKNOWN, _names(trials), smallest.case, (smallest.detail, *hints))


def _names(trials: Sequence[Trial]) -> tuple[str, ...]:
    return tuple(trial.case.name for trial in trials)


def _finding(name: str, trials: Sequence[Trial], example: Trial, *hints: str) -> Finding:
    details = example.detail, *hints
    return Finding(name, MISTAKES[name].message, _names(trials), example.case, details)


def _differ(first: Trial, second: Trial) -> bool:
    """Whether the wrong elements of one run are other numbers in another, beyond rounding."""
    if not second.results:
        return False
    name, wrong = wrong_elements(first)
    one, other = first.results[name][wrong], second.results[name][wrong]
    bound = getattr(first.case.expected, f"{name}_bound")[wrong]
    return not np.isclose(one, other, rtol=0.01, atol=2 * bound, equal_nan=True).all()


def _presets(trials: Sequence[Trial]) -> Iterator[str]:
    """Name the tightest preset under which all of these trials would pass."""
    case = trials[0].case
    for name, precision in presets(case.q.dtype, case.v.dtype).items():
        verdicts = []
        for trial in trials:
            verdicts.append(passes_under(precision, trial))
            if verdicts[-1] is False:
                break
        else:
            if any(verdicts):
                yield f"rounding as early as {name} does would explain this: see precision={name!r}"
                return
