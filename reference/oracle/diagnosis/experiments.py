"""`Experiments`: running the kernel on variants of a failing call, within an allowance."""

import math
import time
from dataclasses import dataclass

import numpy as np

from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Limits
from attnladder.reference.oracle.diagnosis.variants import within
from attnladder.reference.oracle.trial import Fault, Runner, Trial

ALLOWANCE = 60_000_000  # the cost of the calls that one step of a diagnosis may make
CALL_COST = 400_000  # what each call counts for besides, so that a step makes at most 150
REPEATS_DISCOUNT = 16  # where the batches repeat, the exact answer is nearly free
MOST_HEADS = 20_000  # in all, where they do not: the exact answer takes each head by itself


@dataclass
class Experiments:
    subject: Runner
    limits: Limits | None  # None if all that is known is that the kernel takes the call as it is
    deadline: float = math.inf  # by `time.monotonic`
    allowance: int = ALLOWANCE

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def renew(self) -> None:
        self.allowance = ALLOWANCE

    def run(self, case: Case) -> Trial | None:
        """None if the kernel need not take this call, or if there is no time left for it."""
        if self.allowance <= 0 or self.out_of_time:
            return None
        allowed = case if self.limits is None else within(case, self.limits)
        if allowed is None or allowed.overflows(allowed.precision):
            return None
        if allowed.period is None and allowed.shape.batch * allowed.shape.heads > MOST_HEADS:
            return None
        self.allowance -= allowed.cost // (REPEATS_DISCOUNT if allowed.period else 1) + CALL_COST
        if np.isnan(allowed.expected.out).any():  # poisoned padding has come into view
            return None
        trial = self.subject.try_on(allowed)
        if trial.fault == Fault.HANGS:  # another would take as long
            self.deadline = -math.inf
        return trial

    def passes(self, case: Case) -> bool:
        """Whether the call was made, passed, and could have failed."""
        trial = self.run(case)
        return trial is not None and not trial.fault and not trial.blind
