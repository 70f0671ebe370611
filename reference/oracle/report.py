"""`Report`: what `check` found."""

import warnings
from dataclasses import dataclass
from html import escape
from typing import Any

from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.verdict import UndeterminedWarning, Verdict

NAMES_SHOWN = 3


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a kernel, or in which it differs from `attention`."""

    mistake: str | None
    """The name of a known mistake, as in `MISTAKES`, or of a convention; or else None."""
    message: str
    probes: tuple[str, ...]
    """The probes on which it shows. A size in a name is the one before `limits` changed it."""
    case: Case
    """The smallest call found that shows it."""
    details: tuple[str, ...] = ()
    """The worst element of that call, and what experiments on it showed."""

    def __str__(self) -> str:
        return "\n    ".join([self.message, *self._evidence()])

    def _repr_html_(self) -> str:
        return _html(self.message, "b") + "".join(_html(line, "span") for line in self._evidence())

    def _evidence(self) -> list[str]:
        more = len(self.probes) - NAMES_SHOWN
        probes = ", ".join(self.probes[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        return [f"probes: {probes}", f"smallest case: {self.case}", *self.details]

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "case": str(self.case)}


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Print it to see why it failed, or what a pass leaves open.

    It is true if no probe failed, and so also if it is undetermined. For a pass, test `verdict`.
    """

    failures: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    """Where the kernel differs from `attention` as sound libraries do. In strict mode they fail."""
    probes: int
    """How many were run."""
    skipped: tuple[str, ...]
    """The probes whose numbers the declared precision cannot hold."""
    ratio: float
    """The largest error among the probes that passed, as a share of its bound."""
    untested: tuple[str, ...] = ()
    """Sentences on what was not covered: features, probes that were left out, and sizes."""
    complete: bool = True
    """False if the budget ran out, or if a call that was asked for could not be judged."""

    @property
    def verdict(self) -> str:
        """Either "pass", "fail" or "undetermined"."""
        if self.failures:
            return Verdict.FAIL.value
        return Verdict.PASS.value if self.complete else Verdict.UNDETERMINED.value

    @property
    def ok(self) -> bool:
        """No probe failed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        failures = (f"{number}. {each}" for number, each in enumerate(self.failures, 1))
        return "\n  ".join([self._headline(), *failures, *self._remarks()])

    def _repr_html_(self) -> str:
        failures = "".join(f"<li>{each._repr_html_()}</li>" for each in self.failures)
        remarks = "".join(_html(line, "i") for line in self._remarks())
        return _html(self._headline(), "b") + (failures and f"<ol>{failures}</ol>") + remarks

    def _headline(self) -> str:
        if self.verdict == Verdict.UNDETERMINED:
            return f"UNDETERMINED: none of {self.probes} probes failed, but more were needed"
        if self.ok:
            return f"passed {self.probes} probes; the worst error is {self.ratio:.2f} of its bound"
        failed = {name for finding in self.failures for name in finding.probes}
        return f"FAILED {len(failed)} of {self.probes} probes"

    def _remarks(self) -> list[str]:
        lines = [f"note: {note.message} ({note.probes[0]})" for note in self.notes]
        if self.ok:
            lines += [f"untested: {sentence}" for sentence in self.untested]
        return lines

    def raise_if_failed(self) -> None:
        """Raise AssertionError, with this report as its message, if a probe failed.

        If the verdict is undetermined, warn with `UndeterminedWarning`.
        """
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.ok:
            raise AssertionError(str(self))
        if not self.complete:
            warnings.warn(str(self), UndeterminedWarning, stacklevel=2)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        failures, notes = (
            [each.as_dict() for each in part] for part in (self.failures, self.notes)
        )
        summary = {"ok": self.ok, "verdict": self.verdict}
        return {**summary, **vars(self), "failures": failures, "notes": notes}


def _html(text: str, tag: str) -> str:
    """A line that may quote a kernel's own exception. In a `pre`, dollars are not TeX."""
    style = "white-space:pre-wrap;word-break:normal;margin:0.3em 0;background:none"
    return f'<pre style="{style}"><{tag}>{escape(text)}</{tag}></pre>'
