"""What a climb finds."""

from dataclasses import dataclass, field

from attnladder.optimized.gpu.launch import EMULATED_GPU
from attnladder.reference.ir.errors import Location
from attnladder.reference.oracle.compare import Comparison
from attnladder.reference.oracle.verdict import Verdict
from attnladder.reference.problem import Problem

OK, FAIL, UNDETERMINED, SKIPPED = "ok", "FAIL", "undetermined", "skipped"


@dataclass
class Row:
    """One rung. With several attentions or results, each comparison is that of the worst."""

    rung: str
    where: str
    skipped: str | None = None
    failure: str | None = None  # what is wrong with it, if no single element shows that
    undetermined: str | None = None  # why a wrong result could have passed too
    below: str | None = None
    against_below: Comparison | None = None
    against_float64: Comparison | None = None
    bound: float = 0.0  # the largest of the elements' own bounds
    quantisation_error: float | None = None  # what rounding the inputs to FP8 does, in float64
    # These two are of the whole function. An emulated time would be no speed, so it is not taken.
    result_error: float | None = None  # against float64 throughout
    seconds: float | None = None
    config: str | None = None  # "named" by the module's config, or it took the "tiles" of that
    worst: dict[str, str] = field(default_factory=dict)  # the result behind each comparison

    def add(self, against: str, result: str, check: Comparison) -> None:
        """Keep the worse comparison `against` "below" or "float64"."""
        so_far = getattr(self, f"against_{against}")
        if so_far is None or check.ratio > so_far.ratio:
            setattr(self, f"against_{against}", check)
            self.worst[against] = result

    @property
    def emulated(self) -> bool:
        return self.where == EMULATED_GPU.name

    @property
    def verdict(self) -> str:
        checks = [check for check in (self.against_below, self.against_float64) if check]
        if self.failure or not all(check.ok for check in checks):
            return FAIL
        if self.skipped:
            return SKIPPED
        return OK if checks and not self.undetermined else UNDETERMINED


@dataclass
class Climb:
    function: str
    rows: dict[str, Row]
    attentions: list[tuple[Location, Problem]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no rung failed. That is not yet a pass: see `verdict`."""
        return self.verdict != Verdict.FAIL

    @property
    def verdict(self) -> Verdict:
        """A pass if every rung that ran is right, by a check that could have failed."""
        verdicts = {row.verdict for row in self.rows.values()}
        if FAIL in verdicts:
            return Verdict.FAIL
        return Verdict.UNDETERMINED if UNDETERMINED in verdicts else Verdict.PASS

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
