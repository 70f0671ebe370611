"""A whole check: try the cases, tell conventions from faults, and diagnose the faults.

A convention is a point on which correct libraries differ, such as what an empty row gives.
"""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from attnladder.reference.oracle import untested
from attnladder.reference.oracle.case import CONVENTIONS, Case, Shape
from attnladder.reference.oracle.contract import Limits
from attnladder.reference.oracle.diagnosis.diagnose import Diagnosis
from attnladder.reference.oracle.diagnosis.experiments import Experiments
from attnladder.reference.oracle.report import Finding, Report
from attnladder.reference.oracle.trial import Fault, Runner, Trial

ENOUGH_FAILURES = 12  # with so many to diagnose, a heavy probe is not worth its time
IN_BACKWARD = "in the backward pass, "
_NEVER_A_CONVENTION = Fault.MODIFIES, Fault.HANGS


@dataclass(frozen=True)
class Schedule:
    """What a run must cover, and when it may stop early."""

    required: Collection[str] = ()  # the probes that the caller asked for, by name
    budget: float = math.inf  # seconds
    fail_fast: bool = False


@dataclass
class _Tally:
    """What became of the probes."""

    passed: list[Trial] = field(default_factory=list)  # only the cheap ones, to save memory
    failed: list[Trial] = field(default_factory=list)
    unconventional: list[Trial] = field(default_factory=list)  # failed a probe of a convention
    shapes: list[Shape] = field(default_factory=list)  # of every probe that was run
    skipped: list[str] = field(default_factory=list)
    blind: list[str] = field(default_factory=list)
    ratio: float = 0.0
    stopped_because: str = ""

    def add(self, trial: Trial) -> None:
        self.shapes.append(trial.case.shape)
        if trial.fault:
            (self.unconventional if _only_a_convention(trial) else self.failed).append(trial)
            return
        self.ratio = max(self.ratio, trial.ratio)
        if trial.blind and trial.case.convention is None:
            self.blind.append(trial.case.name)
        noted = {name for each in self.passed for name in each.conventions}
        if not trial.case.shape.is_heavy or trial.conventions - noted:
            self.passed.append(trial)


def examine(
    subject: Runner,
    cases: Iterable[Case],
    limits: Limits | None,
    *,
    strict: bool,
    schedule: Schedule | None = None,
) -> Report:
    """Failing cases are resized within `limits`. Without any, they keep their sizes and options."""
    schedule = schedule or Schedule()
    deadline = time.monotonic() + schedule.budget
    tally = _try_all(subject, cases, schedule, deadline)

    # A faulty kernel fails the probes of conventions too, which then say nothing about them.
    notes = tuple(_conventions(tally.passed + ([] if tally.failed else tally.unconventional)))
    # If some empty rows hold garbage, then those that looked like V's mean did so by chance.
    if any(map(_fills_empty_rows, tally.failed)):
        notes = tuple(note for note in notes if note.mistake != "empty_row_averages_v")
    experiments = Experiments(subject, limits, deadline)
    with np.errstate(all="ignore"):  # wrong results hold NaN and infinity
        failures = tuple(Diagnosis(experiments, tally.failed, tally.passed).findings())
    failures, notes = tuple(map(_with_its_pass, failures)), tuple(map(_with_its_pass, notes))
    if strict:
        failures, notes = failures + notes, ()

    undecided = {*tally.skipped, *tally.blind}
    complete = not tally.stopped_because and undecided.isdisjoint(schedule.required)
    complete &= len(tally.shapes) > len(tally.blind)
    gaps = (
        *untested.probes_left_out(tally.stopped_because, tally.skipped, tally.blind),
        *untested.sizes_not_reached(tally.shapes),
    )
    count = len(tally.shapes)
    return Report(failures, notes, count, tuple(tally.skipped), tally.ratio, gaps, complete)


def _with_its_pass(finding: Finding) -> Finding:
    if finding.case.grad_out is None:
        return finding
    return replace(finding, message=IN_BACKWARD + finding.message)


def both_passes(forward: Report, backward: Report) -> Report:
    """One report from the two."""
    return Report(
        forward.failures + backward.failures,
        forward.notes + backward.notes,
        forward.probes + backward.probes,
        forward.skipped + backward.skipped,
        max(forward.ratio, backward.ratio),
        (*forward.untested, *(IN_BACKWARD + sentence for sentence in backward.untested)),
        forward.complete and backward.complete,
    )


def _try_all(subject: Runner, cases: Iterable[Case], schedule: Schedule, deadline: float) -> _Tally:
    tally = _Tally()
    for case in cases:
        if reason := _reason_to_stop(case, tally.failed, schedule, deadline):
            tally.stopped_because = reason
            break
        if case.overflows(case.precision):
            tally.skipped.append(case.name)
        else:
            tally.add(subject.try_on(case))
    return tally


def _reason_to_stop(case: Case, failed: list[Trial], schedule: Schedule, deadline: float) -> str:
    """Why this case and all after it are not to be run, if they are not."""
    # Once a probe has failed, the second half of the budget is for the diagnosis.
    seconds_left = deadline - time.monotonic()
    if seconds_left < (schedule.budget / 2 if failed else 0):
        return f"the budget of {schedule.budget:g} s ran out"
    if not failed:
        return ""
    if schedule.fail_fast:
        return "fail_fast is on"
    if failed[-1].fault == Fault.HANGS:
        return "the kernel hung"
    is_costly = case.shape.is_heavy or failed[-1].fault == Fault.CRASHES
    if len(failed) >= ENOUGH_FAILURES and is_costly and case.name not in schedule.required:
        return "enough had failed"
    return ""


def _only_a_convention(trial: Trial) -> bool:
    return trial.case.convention is not None and trial.fault not in _NEVER_A_CONVENTION


def _fills_empty_rows(trial: Trial) -> bool:
    """Whether a row that sees no key holds something other than 0 or the mean of V."""
    return bool("out" in trial.results and trial.results["out"][trial.case.empty_rows].any())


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
