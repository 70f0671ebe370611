"""Cutting a failing call down to one that a person can read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Limits
from attnladder.reference.oracle.diagnosis.experiments import Experiments
from attnladder.reference.oracle.diagnosis.variants import Size, simpler
from attnladder.reference.oracle.trial import Fault, Trial


def shrink(
    experiments: Experiments, trial: Trial, alike: Callable[[Trial], bool]
) -> tuple[Trial, Trial]:
    """Cut the call down while it fails in a way that `alike` accepts.

    Returns two trials: the smallest, and the smallest that still has all the keys. With one or two
    keys, wrong weights may no longer show.
    """
    # A second call fails only as a pair, and drift shows only among many weights.
    if experiments.limits is None or trial.case.earlier or trial.fault == Fault.DRIFT:
        return trial, trial
    experiments.renew()
    search = _Search(experiments, experiments.limits, alike, trial)
    search.all_but_keys()
    with_all_keys = search.smallest
    search.shorten(Size.KEYS)
    search.all_but_keys()
    return search.smallest, with_all_keys


@dataclass
class _Search:
    experiments: Experiments
    limits: Limits
    alike: Callable[[Trial], bool]
    smallest: Trial

    def accept(self, case: Case) -> bool:
        """Make this case the smallest, if it still fails."""
        trial = self.experiments.run(case)
        if trial is None or not trial.fault or not self.alike(trial):
            return False
        self.smallest = trial
        return True

    def all_but_keys(self) -> None:
        for size in Size.BATCH, Size.GROUPS, Size.GROUP, Size.QUERIES:
            self.shorten(size)
        tried = set()
        while untried := [x for x in simpler(self.smallest.case, self.limits) if x[0] not in tried]:
            words, case = untried[0]
            tried.add(words)
            self.accept(case)

    def shorten(self, size: Size) -> None:
        """Find the least length, in steps of the size, at which some part of the axis fails.

        It tries 1, 2, 3, 5, 9, ..., since one past a power of two is where tiles go wrong, and then
        searches by halves between the last length that passed and the first that failed.
        """
        case = self.smallest.case
        step = size.step(case, self.limits)
        whole, wrong_at = size.of(case) // step, _first_wrong(self.smallest, size) // step

        def fails_with(length: int) -> bool:
            starts = dict.fromkeys([0, min(wrong_at, whole - length), whole - length])
            parts = (range(start * step, (start + length) * step) for start in starts)
            return any(self.accept(size.keep(case, part, self.limits)) for part in parts)

        passing, failing = 0, whole
        for length in 1, *((1 << power) + 1 for power in range(whole.bit_length())):
            if length >= whole or fails_with(length):
                failing = min(length, whole)
                break
            passing = length
        length = failing - 1
        while length > passing:
            if fails_with(length):
                failing = length
            else:
                passing = length
            length = (passing + failing) // 2


def _first_wrong(trial: Trial, size: Size) -> int:
    """Where along this size the first wrong element lies; 0 if that is not known."""
    if not trial.results or not (wrong := trial.wrong()).any():
        return 0
    batch, head, row = map(int, np.unravel_index(wrong.argmax(), wrong.shape)[:3])
    group, within_group = divmod(head, wrong.shape[1] // Size.GROUPS.of(trial.case))
    rows = Size.KEYS if trial.fault in (Fault.DK, Fault.DV) else Size.QUERIES
    places: dict[Size, int] = {
        Size.BATCH: batch,
        Size.GROUPS: group,
        Size.GROUP: within_group,
        rows: row,
    }
    return places.get(size, 0)
