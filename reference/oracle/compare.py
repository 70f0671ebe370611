"""The one comparison: is every element within its bound, and which is furthest out?"""

from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.formats import F64, Array


@dataclass(frozen=True)
class Comparison:
    """Two arrays compared. The last four fields describe the element that is furthest out."""

    failures: int
    size: int
    max_error: float
    ratio: float  # the largest error as a share of its own bound; infinite for NaN
    index: tuple[int, ...] = ()
    actual: float = 0.0
    expected: float = 0.0
    bound: float = 0.0

    @property
    def ok(self) -> bool:
        return self.failures == 0

    def explain(self, name: str) -> str:
        where = f"{name}[{', '.join(map(str, self.index))}] is {self.actual:.9g}"
        if np.isnan(self.expected):
            worst = f"{where}, and the reference is NaN there: the inputs hold NaN or infinity"
        elif np.isfinite(self.ratio):
            worst = (
                f"{where}, expected {self.expected:.9g}: off by "
                f"{abs(self.actual - self.expected):.3g}, {self.ratio:.3g} times "
                f"its bound of {self.bound:.3g}"
            )
        else:
            worst = f"{where}, expected {self.expected:.9g}"
        return f"{worst} ({self.failures} of {self.size} elements are out of bounds)"


def compare(actual: Array, expected: Array, bound: Array) -> Comparison:
    """NaN always fails. An infinity passes only where it is expected, as an empty row's lse is."""
    if actual.shape != expected.shape:
        raise ValueError(f"cannot compare shape {actual.shape} with {expected.shape}")
    if actual.size == 0:
        return Comparison(failures=0, size=0, max_error=0.0, ratio=0.0)
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(F64), expected.astype(F64, copy=False)
        error = np.where(actual == expected, 0, np.abs(actual - expected))
        ratio = np.where(error == 0, 0, error / bound)
    ratio[np.isnan(ratio)] = np.inf
    worst = np.unravel_index(ratio.argmax(), ratio.shape)
    return Comparison(
        failures=int((ratio > 1).sum()),
        size=actual.size,
        max_error=float(error.max()),
        ratio=float(ratio[worst]),
        index=tuple(map(int, worst)),
        actual=float(actual[worst]),
        expected=float(expected[worst]),
        bound=float(np.broadcast_to(bound, ratio.shape)[worst]),
    )
