"""From failed trials to findings: one for each cause.

The thresholds here and in hypotheses.py and rounding.py are not derived. They were tuned on the
library of mistakes and on the tests' outside bugs, to give no name sooner than a wrong one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis import clues, gradients, variants, weights
from attnladder.reference.oracle.diagnosis.experiments import Experiments
from attnladder.reference.oracle.diagnosis.hypotheses import (
    SHORT_ROW,
    WITNESSES,
    Hypothesis,
    Support,
    best_hypothesis,
    sample,
)
from attnladder.reference.oracle.diagnosis.rounding import preset_hint
from attnladder.reference.oracle.diagnosis.shrink import shrink
from attnladder.reference.oracle.diagnosis.variants import Size
from attnladder.reference.oracle.mistakes import MISTAKES
from attnladder.reference.oracle.report import Finding
from attnladder.reference.oracle.strides import FAR_AXES
from attnladder.reference.oracle.trial import Fault, Trial, judge

ATTEMPTS = 5  # how many failed trials the whole library is tried on
USUAL_COST_LIMIT = 100_000  # it is tried on cases up to this `Shape.cost`, if any are so cheap,
HIGHEST_COST_LIMIT = 700_000  # and never on cases beyond this
FRESH_PROBES = 12
CLEAR = 4  # an error of so many times its bound is no accident of rounding
BLURRING_LOGIT = 300  # beyond it, two kernels' f32 weights differ visibly by rounding alone
UNKNOWN = "the result is wrong, and no known mistake reproduces it"
_BAD_CALLS = {
    Fault.CRASHES: "the kernel crashes",
    Fault.HANGS: "the kernel hangs",
    **{fault: MISTAKES[fault].message for fault in (Fault.RAISES, Fault.MALFORMED, Fault.MODIFIES)},
    Fault.VARIES: MISTAKES[Fault.VARIES].message,
}
_LIMITS_HINT = "if the kernel does not take such calls, say so with `limits` or `features`"
_ARRAYS_HINT = "if the kernel does not take NumPy's arrays, name their library with `arrays`"


class _Match(NamedTuple):
    support: Support
    trials: list[Trial]

    @property
    def is_firm(self) -> bool:
        """It reproduces many values on 4 probes or more, and no passed probe is against it."""
        return self.support.conclusive and len(self.trials) >= 4 and not self.support.against

    def is_apart_from(self, other: "_Match") -> bool:
        """Whether it is a second mistake, in another feature, and not a rival account of one."""
        own, theirs = (set(each.support.hypothesis.mistake.features) for each in (self, other))
        return self.is_firm and bool(own - theirs) and bool(theirs - own)


@dataclass
class Diagnosis:
    """Each step takes the trials that it explains out of `failed`."""

    experiments: Experiments
    failed: list[Trial]
    passed: list[Trial]

    def findings(self) -> Iterator[Finding]:
        self.failed = sorted(self.failed, key=lambda trial: trial.case.cost)
        for fault in _BAD_CALLS:
            yield from self._bad_calls(fault)
        yield from self._unsteady()
        yield from self._cached_by_shape()
        by_layout = list(self._layouts())
        yield from self._known_mistakes(list(self._match()))
        yield from by_layout
        if self.failed:
            yield (
                self._empty_rows()
                if all(map(_only_in_empty_rows, self.failed))
                else self._unknown()
            )

    def _take(self, explains: Callable[[Trial], bool]) -> list[Trial]:
        taken = [trial for trial in self.failed if explains(trial)]
        self.failed = [trial for trial in self.failed if trial not in taken]
        return taken

    def _locate(
        self, example: Trial, trials: Sequence[Trial], alike: Callable[[Trial], bool]
    ) -> tuple[Trial, list[str]]:
        """The smallest call that fails as `example` does, and the evidence that needs no name."""

        def is_as_telling(trial: Trial) -> bool:
            is_clear = trial.ratio >= min(example.ratio, CLEAR) / 2
            is_degenerate = _only_in_empty_rows(trial) and not _only_in_empty_rows(example)
            return is_clear and not is_degenerate and alike(trial)

        smallest, with_all_keys = shrink(self.experiments, example, is_as_telling)
        evidence = [*clues.what_it_takes(self.experiments, smallest, trials)]
        if not smallest.case.layouts:  # the probes of layouts are too much alike
            evidence += clues.what_failures_share(smallest, trials, self.passed)
        if example.fault in (Fault.OUT, Fault.LSE):
            evidence += clues.where_wrong(example)
            evidence += weights.read_out(self.experiments, smallest, with_all_keys)
        elif example.fault in (Fault.DQ, Fault.DK, Fault.DV):
            evidence += gradients.which_gradients(trials)
            evidence += clues.where_wrong(example)
            evidence += gradients.one_query(self.experiments, smallest)
        return smallest, evidence

    def _bad_calls(self, fault: Fault) -> Iterator[Finding]:
        if trials := self._take(lambda trial: trial.fault == fault):
            if fault == Fault.HANGS:  # each experiment would take as long again
                smallest, evidence = trials[0], list[str]()
            else:
                # A smaller call may raise for a reason of its own, at another line.
                line = trials[0].detail.rpartition("(")[2] if fault == Fault.RAISES else ""
                smallest, evidence = self._locate(
                    trials[0], trials, lambda x: x.fault == fault and x.detail.endswith(line)
                )
            if fault == Fault.RAISES:
                evidence.append(_ARRAYS_HINT if "ndarray" in smallest.detail else _LIMITS_HINT)
            message = f"{_BAD_CALLS[fault]}: {smallest.detail}"
            yield Finding(fault.value, message, _names(trials), smallest.case, tuple(evidence))

    # Mistakes that are named by how the kernel behaves.

    def _unsteady(self) -> Iterator[Finding]:
        """If one call gives different answers, then no formula explains them."""
        self.experiments.renew()
        # What lies outside a view differs from call to call, so a wrong stride would look the same.
        plain = [each for each in self.failed if not each.case.earlier and not each.case.layouts]
        for trial in plain[:3]:
            again = [self.experiments.run(trial.case) for _ in range(2)]
            if any(each is not None and _differ(trial, each) for each in again):
                trials = self._take(lambda _: True)
                # A case with its own earlier call is one that can be replayed.
                example = next((each for each in trials if each.case.earlier), trial)
                hint = "the same call gives different results: look for scratch that is not cleared"
                yield _finding("stale_state", trials, example, f"{hint}, or for a race")
                return

    def _cached_by_shape(self) -> Iterator[Finding]:
        """A second call fails, and it can be shown that the first is to blame."""
        for trial in [trial for trial in self.failed if trial.case.earlier][:3]:
            if stale := _stale_argument(trial):
                hint = f"of two calls in the same buffers, the second uses the first one's {stale}"
            elif (alone := self.experiments.run(replace(trial.case, earlier=None))) and _differ(
                trial, alone
            ):
                hint = "of two calls in the same buffers, only the first is right"
            else:
                continue
            yield _finding("stale_state", self._take(lambda _: True), trial, hint)
            return

    def _layouts(self) -> Iterator[Finding]:
        def passes_if_plain(trial: Trial) -> bool:
            if not trial.case.layouts:
                return False
            self.experiments.renew()
            return self.experiments.passes(replace(trial.case, strides="contiguous"))

        if trials := self._take(passes_if_plain):
            example = min(trials, key=lambda trial: _layout_mistake(trial.case)[0])
            smallest, evidence = self._locate(example, trials, lambda x: bool(x.case.layouts))
            name = _layout_mistake(smallest.case)[1]
            evidence += [_LIMITS_HINT] * (name == "strides_ignored")
            yield _finding(name, trials, smallest, *evidence)

    def _empty_rows(self) -> Finding:
        smallest, _ = shrink(self.experiments, self.failed[0], _only_in_empty_rows)
        is_nan = np.isnan(smallest.results["out"]).any()
        return _finding(
            "empty_row_is_nan" if is_nan else "empty_row_not_zero", self.failed, smallest
        )

    # Mistakes that are named because the library's kernel gives the same results.

    def _match(self) -> Iterator[_Match]:
        passed = [trial for trial in self.passed if trial.case.cost <= USUAL_COST_LIMIT]
        tried: list[Trial] = []
        while self.failed and len(tried) < ATTEMPTS and not self.experiments.out_of_time:
            limit = min(max(USUAL_COST_LIMIT, 4 * self.failed[0].case.cost), HIGHEST_COST_LIMIT)
            failed = [trial for trial in self.failed if trial.case.cost <= limit]
            untried = [trial for trial in failed if trial not in tried]
            if not untried or sum(trial.case.cost for trial in tried) > HIGHEST_COST_LIMIT:
                return
            # First the smallest, then the one that shows drift, then ever larger ones.
            drifting = [each for each in untried if each.case.statistical and tried]
            tried.append((drifting or untried[len(untried) * len(tried) // (2 * ATTEMPTS) :])[0])
            if support := best_hypothesis(tried[-1], failed, passed):
                yield _Match(support, self._explained_by(support.hypothesis))

    def _explained_by(self, hypothesis: Hypothesis) -> list[Trial]:
        trials = self._take(hypothesis.reproduces)
        if len(self.failed) <= len(trials):
            trials += self._take(lambda each: _too_near_to_tell(hypothesis, each))
        return trials

    def _known_mistakes(self, matches: list[_Match]) -> Iterator[Finding]:
        # If some failures are still unexplained, a weak match probably shares their cause.
        while doubtful := [each for each in matches if not self._is_credible(each, matches)]:
            matches.remove(doubtful[0])
            self.failed += doubtful[0].trials
        for support, trials in sorted(matches, key=lambda match: -len(match.trials)):
            hypothesis = support.hypothesis
            example = _clearest(trials)
            smallest, evidence = self._locate(example, trials, hypothesis.reproduces)
            if hypothesis.mistake._evidence == "error size":
                evidence = [*preset_hint(trials, self.passed)]  # rounding is in no one place
            if support.against:
                evidence.append(
                    "it makes this mistake on only some of the calls that could show it"
                )
            name, details = hypothesis.mistake.name, (smallest.detail, *evidence)
            yield Finding(name, hypothesis.message, _names(trials), smallest.case, details)

    def _is_credible(self, match: _Match, matches: Sequence[_Match]) -> bool:
        """A name is trusted if it explains 8 times as many failures as are left unexplained.

        Otherwise it must be firm, and not be a near miss on the rest. Either way it must then
        predict new probes.
        """
        support, count = match.support, len(match.trials)
        if support.hypothesis.mistake._evidence == "error size" and count < 4:
            return False  # many causes give errors of one size on one or two probes
        unexplained = [trial for trial in self.failed if not _only_in_empty_rows(trial)]
        if count < 8 * len(unexplained):
            if not match.is_firm:
                return False
            # If it goes wrong on those probes too, but in another way, it is only a near relative.
            # Where a second mistake shows as well, neither could have given the values alone.
            rest = sample(unexplained, 2 * WITNESSES)
            apart = [each.support.hypothesis for each in matches if each.is_apart_from(match)]
            shared = sum(
                bool(support.hypothesis.predict(each.case).fault)
                and not any(second.predict(each.case).fault for second in apart)
                for each in rest
            )
            # A kernel may split a long row, and a mistake in its tiles then gives other values.
            has_tiles = "tile" in support.hypothesis.settings
            telling = [x for x in unexplained if not has_tiles or x.case.problem.keys <= SHORT_ROW]
            is_everywhere = not support.hypothesis.mistake.features and count > len(telling)
            if 2 * shared > len(rest) and not is_everywhere:
                return False
        others = [each.support.hypothesis for each in matches if each is not match]
        return self._predicts_fresh_probes(support.hypothesis, match.trials, others)

    def _predicts_fresh_probes(
        self, hypothesis: Hypothesis, explained: Sequence[Trial], others: Sequence[Hypothesis]
    ) -> bool:
        """The hypothesis was chosen to fit some probes. Does it fit new ones of their kind?"""
        self.experiments.renew()
        right = wrong = 0
        for case in self._fresh_probes(explained):
            trial = self.experiments.run(case)
            if trial is None or not trial.fault:
                continue  # the mistake may be on one path only, or need other values
            if hypothesis.reproduces(trial):
                right += 1
            elif not _too_near_to_tell(hypothesis, trial) and not _only_in_empty_rows(trial):
                wrong += not any(other.predict(trial.case).fault for other in others)
        return right >= 2 and right >= 8 * wrong

    def _fresh_probes(self, explained: Sequence[Trial]) -> Iterator[Case]:
        """Each has new values, and two in three are larger in one of their sizes too."""
        rng, limits = np.random.default_rng(0), self.experiments.limits
        cheap = [each for each in explained if each.case.cost <= USUAL_COST_LIMIT] or explained[:1]
        models = sample(cheap, FRESH_PROBES)
        for number in range(FRESH_PROBES):
            case = replace(models[number % len(models)].case, earlier=None)
            if number % 3 and limits is not None:
                size = (Size.KEYS, Size.QUERIES, Size.GROUPS, Size.BATCH)[number % 4]
                longer = size.of(case) + size.step(case, limits) * int(rng.integers(1, 4))
                case = size.keep(case, range(longer), limits)
            yield variants.with_fresh_values(case, rng)

    def _unknown(self) -> Finding:
        trials = sorted(self.failed, key=lambda trial: trial.case.cost)
        telling = [trial for trial in trials if not _only_in_empty_rows(trial)]
        example = _clearest(telling)
        smallest, evidence = self._locate(example, telling, lambda x: x.fault == example.fault)
        if not self.experiments.out_of_time:
            evidence = [*preset_hint(trials, self.passed)] or evidence
        if in_empty_rows := len(trials) - len(telling):
            evidence.append(
                f"{in_empty_rows} of these probes are wrong only in rows that see no key"
            )
        message = "the result is wrong" if self.experiments.out_of_time else UNKNOWN
        return Finding(None, message, _names(trials), smallest.case, (smallest.detail, *evidence))


def _clearest(trials: Sequence[Trial]) -> Trial:
    """A cheap trial that shows the mistake well. One near its bound would shrink to nothing."""
    telling = [trial for trial in trials if not _only_in_empty_rows(trial)] or trials
    return next((trial for trial in telling[:8] if trial.ratio > CLEAR), telling[0])


def _names(trials: Sequence[Trial]) -> tuple[str, ...]:
    return tuple(trial.case.name for trial in trials)


def _finding(name: str, trials: Sequence[Trial], example: Trial, *hints: str) -> Finding:
    details = example.detail, *hints
    return Finding(name, MISTAKES[name].message, _names(trials), example.case, details)


def _too_near_to_tell(hypothesis: Hypothesis, trial: Trial) -> bool:
    """Whether the mistake shows here too, but rounding or overflow blurs its values."""
    predicted = hypothesis.predict(trial.case).ratio
    is_blurred = min(predicted, trial.ratio) < CLEAR or np.inf in (predicted, trial.ratio)
    is_blurred |= abs(clues.largest_logit(trial)) > BLURRING_LOGIT
    return predicted > 0.7 and (is_blurred or hypothesis.mistake._evidence == "error size")


def _only_in_empty_rows(trial: Trial) -> bool:
    return trial.fault == Fault.OUT and not trial.wrong()[~trial.case.empty_rows].any()


def _layout_mistake(case: Case) -> tuple[int, str]:
    """A rank, and the mistake that these layouts expose.

    The lowest rank is the most basic bug, which would fail the probes of the others too.
    """
    layouts = set(case.layouts.values())
    if layouts == {"fenced"}:
        return 0, "reads_out_of_bounds"
    return (2, "offset_overflow") if layouts <= FAR_AXES.keys() else (1, "strides_ignored")


def _stale_argument(trial: Trial) -> str | None:
    """The arguments of the earlier call with which the second call's result would be right."""
    case, earlier = trial.case, trial.case.earlier
    assert earlier is not None
    operands = [name for name in case.operands if name in case.arrays]
    suspects = {name: replace(case, **{name: getattr(earlier, name)}) for name in operands}
    for name, value in earlier.options.items():
        suspects[name] = replace(case, options={**case.options, name: value})
    suspects |= {"k and v": replace(case, k=earlier.k, v=earlier.v), "arguments": earlier}
    fitting = (
        name for name, suspect in suspects.items() if not judge(suspect, trial.results).fault
    )
    return next(fitting, None)


def _differ(first: Trial, second: Trial) -> bool:
    """Whether the wrong elements of one run are other numbers in another, beyond rounding."""
    if not second.results:
        return False
    name, wrong = first.worst, first.wrong()
    one, other = first.results[name][wrong], second.results[name][wrong]
    bound = first.case.answers[name].bound[wrong]
    return not np.isclose(one, other, rtol=0.01, atol=2 * bound, equal_nan=True).all()
