"""Checking each rung at one attention of a program. Every array here is (B, H, M, Dv)."""

from typing import NamedTuple

import numpy as np

from attnladder.climb import fitting
from attnladder.climb.report import Climb, Row
from attnladder.emulator import CompileError
from attnladder.program import INTERPRETER
from attnladder.reference.bound import Expected, expect
from attnladder.reference.compare import Comparison, compare
from attnladder.reference.formats import F64, Array, DType, short_name
from attnladder.reference.ir.dialects.fused import Call
from attnladder.reference.ir.passes.lift_attention import Site
from attnladder.reference.memory import require_memory
from attnladder.reference.precision import Precision
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS

ARRAYS_HELD = 32  # each rung's result and bound, and the temporaries of a comparison


class Outcome(NamedTuple):
    part: fitting.Part
    out: Array
    bound: Array
    reference: Array  # float64, on the inputs that the rung was given


class SiteCheck:
    def __init__(
        self, report: Climb, site: Site, arrays: list[Array], literal: Array, float64: Array
    ) -> None:
        require_memory("checking this attention", literal.shape, ARRAYS_HELD * F64.itemsize)
        call = Call(site.fused, arrays, site.result.type.dtype)
        self.report, self.site, self.problem = report, site, call.problem
        report.attentions.append((site.fused.location, self.problem))
        self.passed: dict[str, Outcome] = {}
        self._problems: dict[tuple[bool, DType | None], Problem] = {}
        self._expected: dict[tuple[Problem, Precision], Expected] = {}

        self.lifted = expect(self.problem, Precision(accumulator=F64, probs=F64, output=F64))
        literal, float64 = call.shaped_as_heads(literal), call.shaped_as_heads(float64)
        apart = self._nan_by_convention(float64)
        self.literal, self.float64 = (
            np.where(apart, self.lifted.out, x) for x in (literal, float64)
        )
        if (~np.isfinite(self.literal) & np.isfinite(self.float64)).any():
            report.note("On these inputs the module's own types overflow, and float64 does not.")

    def run(self, row: Row) -> None:
        try:
            outcome = self._outcome(row)
        except (CompileError, OSError) as error:  # the rungs below it need no compiler or cache
            outcome, row.skipped = None, f"the emulator cannot build here: {str(error)[:300]}"
        if outcome is None:
            return
        # The reference is itself the result of arithmetic, in float64.
        check = compare(
            outcome.out, outcome.reference, outcome.bound + self.lifted.out_bound[outcome.part]
        )
        row.against_float64 = _worse(row.against_float64, check)
        row.bound = max(row.bound, float(outcome.bound.max(initial=0)))
        if row.bound > np.abs(outcome.reference).max(initial=0) > 0:
            self.report.note(
                "Where a bound exceeds the results themselves, `ok` says little: the types or the "
                "inputs, such as a huge bias on a whole row, leave those elements undetermined."
            )
        if below := self._nearest_below(row.rung):
            row.below = below
            row.against_below = _worse(row.against_below, _agree(outcome, self.passed[below]))
        if check.ok:
            self.passed[row.rung] = outcome

    def _outcome(self, row: Row) -> Outcome | None:
        if row.rung == "exact":  # the lifted call against the unlifted ops: this checks the lifter
            return Outcome(fitting.WHOLE, self.lifted.out, self.lifted.out_bound, self.float64)
        if row.rung == INTERPRETER:
            bound = self._expect(self.problem, self.site.precision).out_bound
            return Outcome(fitting.WHOLE, self.literal, bound, self.float64)

        rung = RUNGS[row.rung]
        part = fitting.emulable_part(self.problem) if row.emulated else fitting.WHOLE
        if part is None:
            row.skipped = "even a sample is too large to emulate"
            return None
        as_given = self._fitted(part, None)
        problem = self._fitted(part, rung.fp8) if rung.refusal(as_given) else as_given
        if refusal := rung.refusal(problem):
            row.skipped = refusal
            return None
        if part != fitting.WHOLE:
            self.report.note(
                f"Too large to emulate whole, so the emulator ran the last {problem.queries} rows "
                "of the last head."
            )
        expected, reference = self._expect(problem, rung.precision(problem)), self.float64[part]
        if problem is not as_given:
            moved = float(np.abs(expected.out - reference).max(initial=0))
            row.quantisation_error = max(row.quantisation_error or 0, moved)
            reference = expected.out
            self.report.note(
                f"The FP8 rungs got inputs quantised to {short_name(problem.q.dtype)}, "
                'scaled by head. "quantising" is the error of that alone. The kernel\'s own is '
                "against float64 on those inputs."
            )
        return Outcome(part, rung.run(problem).out, expected.out_bound, reference)

    def _fitted(self, part: fitting.Part, fp8: DType | None) -> Problem:
        key = part == fitting.WHOLE, fp8
        if key not in self._problems:
            problem = fitting.part_of(self.problem, part)
            self._problems[key] = problem if fp8 is None else fitting.quantised(problem, fp8)
        return self._problems[key]

    def _expect(self, problem: Problem, precision: Precision) -> Expected:
        if (problem, precision) not in self._expected:
            self._expected[problem, precision] = expect(problem, precision)
        return self._expected[problem, precision]

    def _nearest_below(self, name: str) -> str | None:
        """The rung below or, if that was skipped or is wrong itself, the next one down."""
        below = "exact" if name == INTERPRETER else RUNGS[name].below
        if below == "exact" and name != INTERPRETER:
            below = INTERPRETER
        return below if below is None or below in self.passed else self._nearest_below(below)

    def _nan_by_convention(self, float64: Array) -> Array:
        """Where the ops as written give NaN, and every kernel rightly does not."""
        empty = (self.lifted.lse == -np.inf)[..., None]
        apart: Array = np.isnan(float64) & empty
        if apart.any():
            self.report.note(
                f"{empty.sum()} of {empty.size} rows see no key. The module as written gives NaN "
                "there, and the other rungs must give 0."
            )
        if not all(np.isfinite(array).all() for array in (self.problem.k, self.problem.v)):
            leaked = np.isnan(float64) & ~empty & np.isfinite(self.lifted.out)
            if leaked.any():
                self.report.note(
                    f"NaN or infinity in hidden keys spoils {leaked.sum()} elements of the module "
                    "as written. There the other rungs are compared with the visible keys alone."
                )
            apart |= leaked
        return apart


def _agree(ours: Outcome, below: Outcome) -> Comparison:
    """Within the sum of the two bounds, and of whatever a difference in the inputs explains."""
    if ours.part != below.part:  # one of them is the whole
        ours, below = (
            Outcome(other.part, *(x[other.part] for x in own[1:]))
            if own.part == fitting.WHOLE
            else own
            for own, other in ((ours, below), (below, ours))
        )
    explained = np.abs(ours.reference - below.reference)
    return compare(ours.out, below.out, ours.bound + below.bound + explained)


def _worse(first: Comparison | None, second: Comparison) -> Comparison:
    return first if first and first.ratio > second.ratio else second
