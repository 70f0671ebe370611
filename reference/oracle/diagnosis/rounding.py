"""Do a kernel's errors look like the rounding of one of the presets?

That its failures pass under a looser preset proves nothing, for a real bug's may too. Rounding is
everywhere: on each probe where a model of the preset goes out of bounds, the kernel must have an
error of about that size, whether the kernel failed that probe or not.
"""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.core.precision import Precision, presets
from attnladder.reference.oracle.diagnosis.hypotheses import passes_under, run_model, sample
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.flash_backward import backward_of
from attnladder.reference.oracle.trial import Trial, judge

MOST_MODELLED = 120  # probes
LEAST_WITNESSES = 3
ALIKE = 6  # two kernels never round in just the same way, so errors within this factor agree


def preset_hint(failed: Sequence[Trial], passed: Sequence[Trial]) -> Iterator[str]:
    """Name the tightest preset that covers these failures, and whose rounding they resemble."""
    case = failed[0].case
    for name, precision in presets(case.q.dtype, case.v.dtype).items():
        covers = all(passes_under(precision, trial) is not False for trial in failed)
        if covers and _resembles(precision, failed, passed):
            yield f"the errors look like rounding as early as {name} does: see precision={name!r}"
            return


def _resembles(precision: Precision, failed: Sequence[Trial], passed: Sequence[Trial]) -> bool:
    agreements = []
    for trials in failed, passed:
        light = [each for each in trials if not each.case.shape.is_heavy]
        for trial in sample(light, MOST_MODELLED):
            case = trial.case
            if not case.overflows(precision):
                model = (
                    _RoundsAsDeclared if case.grad_out is None else backward_of(_RoundsAsDeclared)
                )
                modelled = judge(case, run_model(model(precision), case)).ratio
                if modelled > 2.5:
                    agreements.append(trial.ratio > max(modelled / ALIKE, 1))
    return len(agreements) >= LEAST_WITNESSES and bool(np.mean(agreements) >= 0.75)


class _RoundsAsDeclared(Flash):
    """A sound kernel that does round wherever its precision says that it may."""

    tile = sys.maxsize

    def scores(self) -> Array:
        bits = self.precision.product_bits
        if bits is None:
            return super().scores()
        terms = self.load("q")[:, :, :, None] * self.cache("k")[:, :, None]  # (B, H, M, N, D)
        largest = np.maximum(np.abs(terms).max(4), np.abs(terms.sum(4)))[..., None]
        unit = np.ldexp(np.float32(1), np.frexp(largest)[1] - 1 - bits)
        factor = self.scale() * self.descale("q") * self.descale("k")
        return np.asarray((np.trunc(terms / unit) * unit).sum(4) * factor)

    def round_probs(self, probs: Array) -> Array:
        total = probs.sum(3, keepdims=True).clip(min=1) if self.precision.normalised_probs else 1
        return np.asarray(super().round_probs(probs / total) * total)
