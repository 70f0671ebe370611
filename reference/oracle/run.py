"""A whole check: try the cases, tell conventions from faults, and diagnose the faults."""

from collections.abc import Iterable, Iterator

import numpy as np

from attnladder.reference.oracle.case import CONVENTIONS, Case
from attnladder.reference.oracle.contract import Limits
from attnladder.reference.oracle.diagnosis.diagnose import Diagnosis
from attnladder.reference.oracle.report import Finding, Report
from attnladder.reference.oracle.trial import Fault, Subject, Trial


def examine(
    subject: Subject, cases: Iterable[Case], limits: Limits | None, *, strict: bool
) -> Report:
    """Failing cases are shrunk within `limits`. Without any, they are left as they are."""
    trials, skipped = [], []
    for case in cases:
        if case.overflows(case.precision):
            skipped.append(case.name)
        else:
            trials.append(subject.try_on(case))

    passed = [trial for trial in trials if not trial.fault]
    failed = [trial for trial in trials if trial.fault and not _only_a_convention(trial)]
    # A faulty kernel fails the probes of conventions too, which then say nothing about them.
    notes = tuple(_conventions(passed if failed else trials))
    with np.errstate(all="ignore"):  # wrong results hold NaN and infinity
        failures = tuple(Diagnosis(subject, limits, failed, passed).findings())
    if strict:
        failures, notes = failures + notes, ()
    ratio = max((trial.ratio for trial in passed), default=0.0)
    return Report(failures, notes, len(trials), tuple(skipped), ratio)


def _only_a_convention(trial: Trial) -> bool:
    return trial.case.convention is not None and trial.fault != Fault.MODIFIES


def _conventions(trials: list[Trial]) -> Iterator[Finding]:
    for name, message in CONVENTIONS.items():
        showing = [
            trial
            for trial in trials
            if (trial.case.convention == name if trial.fault else name in trial.conventions)
        ]
        if showing:
            smallest = min(showing, key=lambda trial: trial.case.cost)
            probes = tuple(trial.case.name for trial in showing)
            details = (smallest.detail,) if smallest.detail else ()
            yield Finding(name, message, probes, smallest.case, details)
