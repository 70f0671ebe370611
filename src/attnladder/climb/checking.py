"""Checking each rung at one attention of a program. Every array here is (B, H, M, columns)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attnladder import hints
from attnladder.climb import fitting, toolchain
from attnladder.climb.recording import Run
from attnladder.climb.report import Climb, Row
from attnladder.climb.results import expected_results, lost_below_earlier_max, on_common_max
from attnladder.emulator import CompileError, KernelFault
from attnladder.program import INTERPRETER
from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.formats import F64, Array, DType
from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.precision import Precision
from attnladder.reference.ir.dialects.fused.fused_call import Call
from attnladder.reference.ir.dialects.fused.fused_spec import Kind
from attnladder.reference.ir.dialects.fused.fused_state import Arrays, OnlineSoftmax
from attnladder.reference.ir.lifting.lift_attention import Site
from attnladder.reference.oracle.bound import Expected, expect
from attnladder.reference.oracle.compare import Comparison, compare
from attnladder.reference.oracle.verdict import Verdict, judge_result
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS, Rung

ARRAYS_HELD = 32  # each rung's result and bound, and the temporaries of a comparison


class Outcome(NamedTuple):
    part: fitting.Part
    results: Arrays
    bounds: Arrays
    reference: Arrays  # float64, on the inputs that the rung was given
    output_of: tuple[Problem, Precision] | None = None  # those inputs, and where it rounds

    def cut_to(self, part: fitting.Part) -> "Outcome":
        if self.part != fitting.WHOLE:
            return self
        cut = (_cut(arrays, part) for arrays in (self.results, self.bounds, self.reference))
        results, bounds, reference = cut
        return Outcome(part, results, bounds, reference)


class SiteCheck:
    def __init__(self, report: Climb, site: Site, run: Run) -> None:
        operands, literal, float64 = run
        require_memory("checking this attention", literal[0].shape, ARRAYS_HELD * F64.itemsize)
        self.call = call = Call(site.fused, operands)
        self.report, self.site, self.problem = report, site, call.problem
        self.passed: dict[str, Outcome] = {}
        self._problems: dict[tuple[bool, DType | None], Problem] = {}
        self._expected: dict[tuple[Problem, Precision], Expected] = {}
        clauses = call.spec.results
        self.dtypes = call.dtypes

        in_float64 = expect(self.problem, Precision(accumulator=F64, probs=F64, output=F64))
        self.lifted, self.lifted_bounds = expected_results(
            self.problem, in_float64, call.online, dict.fromkeys(self.dtypes, F64)
        )
        self.literal, self.float64 = (
            {each.kind: call.as_heads(each, x) for each, x in zip(clauses, arrays, strict=True)}
            for arrays in (literal, float64)
        )
        self._set_apart(empty=(in_float64.lse == -np.inf)[..., None])
        if any(
            (~np.isfinite(x) & np.isfinite(self.float64[k])).any() for k, x in self.literal.items()
        ):
            report.note("On these inputs the module's own types overflow, and float64 does not.")
        if call.fills_count:
            report.note(
                "On these inputs a mask's finite fill may have weight, so the kernels get it as a "
                "bias. A fill that replaces scores takes a second copy of the keys."
            )

    def run(self, row: Row) -> None:
        if row.failure and not row.against_float64:  # it could not even run at an earlier attention
            return
        outcome = None
        try:
            outcome = self._outcome(row)
        except KernelFault as fault:
            row.failure = f"the emulator stopped the kernel: {fault}"
        except CompileError as error:
            if reason := toolchain.why_broken():
                row.skipped = f"the emulator cannot build here: {reason}"
            else:
                row.failure = f"the kernel does not compile: {toolchain.first_error(str(error))}"
        except OSError as error:
            if not (row.emulated and toolchain.is_the_machines_fault(error)):
                raise
            row.skipped = f"the emulator cannot build here: {error}"
        if outcome is None:
            return
        results = on_common_max(outcome.results, outcome.reference, self.call.online)
        outcome = outcome._replace(results=results)
        if below := self._nearest_below(row.rung):
            row.below = below
            for kind in results:
                row.add("below", kind, _agree(outcome, self.passed[below], kind))
        verdicts = [self._against_float64(row, outcome, kind) for kind in results]
        if Verdict.FAIL not in verdicts:
            self.passed[row.rung] = outcome

    def _against_float64(self, row: Row, outcome: Outcome, kind: Kind) -> Verdict:
        bound = outcome.bounds[kind]
        row.bound = max(row.bound, float(bound.max(initial=0)))
        judgement = judge_result(
            kind.value,
            outcome.results[kind],
            outcome.reference[kind],
            # The reference is itself the result of arithmetic, in float64.
            bound + self.lifted_bounds[kind][outcome.part],
            output_of=outcome.output_of if kind is Kind.OUT else None,
            is_log=kind in (Kind.LSE, Kind.ROW_MAX),
        )
        row.add("float64", kind, judgement.comparison)
        if judgement.verdict is Verdict.UNDETERMINED:
            row.undetermined = row.undetermined or judgement.reason
        elif judgement.verdict is Verdict.FAIL and judgement.comparison.ok:
            row.failure = row.failure or judgement.reason
        return judgement.verdict

    def _outcome(self, row: Row) -> Outcome | None:
        if row.rung == "exact":  # the lifted call against the unlifted ops: this checks the lifter
            return Outcome(fitting.WHOLE, self.lifted, self.lifted_bounds, self.float64)
        if row.rung == INTERPRETER:
            precision, online = self.site.precision, self.call.online
            bounds = self._expect(self.problem, precision, online)[1]
            if online.earlier:
                probs = precision.resolve(self.problem).probs
                bounds[Kind.ACC] += lost_below_earlier_max(self.problem, online, probs)
            return Outcome(
                fitting.WHOLE, self.literal, bounds, self.float64, (self.problem, precision)
            )

        rung = RUNGS[row.rung]
        part = fitting.emulable_part(self.problem) if row.emulated else fitting.WHOLE
        if part is None:
            row.skipped = "even a sample is too large to emulate"
            return None
        problem = self._fitted_to(rung, part)
        configured = hints.hinted(rung, problem)
        if refusal := rung.refusal(configured):
            row.skipped = refusal
            return None
        if part != fitting.WHOLE:
            self.report.note(
                f"Too large to emulate whole, so the emulator ran the last {problem.queries} rows "
                "of the last head."
            )
        online = replace(self.call.online, earlier=_cut(self.call.online.earlier, part))
        precision = rung.precision(configured)
        expected, bounds = self._expect(problem, precision, online)
        reference = _cut(self.float64, part)
        if problem is not self._fitted(part, None):
            first = next(iter(reference))
            moved = _distance(on_common_max(expected, reference, online)[first], reference[first])
            row.quantisation_error = max(row.quantisation_error or 0, float(moved.max(initial=0)))
            reference = expected
            self.report.note(
                "An FP8 rung gets its inputs quantised to its own format, scaled by head. "
                '"quantising" is the error of that alone. The kernel\'s own is against float64 '
                "on those inputs."
            )
        results = online.results(configured, rung.run(configured), self.dtypes)
        stored = {kind: array.astype(self.dtypes[kind]) for kind, array in results.items()}
        return Outcome(part, stored, bounds, reference, (problem, precision))

    def config_taken_by(self, rung: Rung) -> str | None:
        """Whether the module's config has "named" the rung's instructions, or only its "tiles"."""
        if self.problem.config == NO_SETTINGS:
            return None
        config = hints.hinted(rung, self._fitted_to(rung, fitting.WHOLE)).config
        return "named" if config.names_instruction else None if config == NO_SETTINGS else "tiles"

    def _fitted_to(self, rung: Rung, part: fitting.Part) -> Problem:
        as_given = self._fitted(part, None)
        return (
            self._fitted(part, rung.fp8) if rung.refusal(hints.hinted(rung, as_given)) else as_given
        )

    def _fitted(self, part: fitting.Part, fp8: DType | None) -> Problem:
        key = part == fitting.WHOLE, fp8
        if key not in self._problems:
            problem = fitting.part_of(self.problem, part)
            self._problems[key] = problem if fp8 is None else fitting.quantised(problem, fp8)
        return self._problems[key]

    def _expect(
        self, problem: Problem, precision: Precision, online: OnlineSoftmax
    ) -> tuple[Arrays, Arrays]:
        if (problem, precision) not in self._expected:
            self._expected[problem, precision] = expect(problem, precision)
        return expected_results(problem, self._expected[problem, precision], online, self.dtypes)

    def _nearest_below(self, name: str) -> str | None:
        """The rung below or, if that was skipped or is wrong itself, the next one down."""
        below = "exact" if name == INTERPRETER else RUNGS[name].below
        if below == "exact" and name != INTERPRETER:
            below = INTERPRETER
        return below if below is None or below in self.passed else self._nearest_below(below)

    def _set_apart(self, empty: Array) -> None:
        """Where the ops as written give NaN and every kernel rightly does not, use the kernels'."""
        poisoned = not all(np.isfinite(x).all() for x in (self.problem.k, self.problem.v))
        for kind, lifted in self.lifted.items():
            is_nan = np.isnan(self.float64[kind])
            if (is_nan & empty).any():
                self.report.note(
                    f"{empty.sum()} of {empty.size} rows see no key. The module as written gives "
                    "NaN there, and the other rungs must give 0."
                )
            leaked = is_nan & ~empty & np.isfinite(lifted) & poisoned
            if leaked.any():
                self.report.note(
                    f"NaN or infinity in hidden keys spoils {leaked.sum()} elements of {kind} as "
                    "written. There the other rungs are compared with the visible keys alone."
                )
            for arrays in self.literal, self.float64:
                arrays[kind] = np.where(is_nan & empty | leaked, lifted, arrays[kind])


def _agree(ours: Outcome, below: Outcome, kind: Kind) -> Comparison:
    """Within the sum of the two bounds, and of whatever a difference in the inputs explains."""
    ours, below = ours.cut_to(below.part), below.cut_to(ours.part)
    explained = _distance(ours.reference[kind], below.reference[kind])
    bound = ours.bounds[kind] + below.bounds[kind] + explained
    return compare(ours.results[kind], below.results[kind], bound)


def _cut(arrays: Arrays, part: fitting.Part) -> Arrays:
    return {kind: array[part] for kind, array in arrays.items()}


def _distance(a: Array, b: Array) -> Array:
    return np.where(a == b, 0, np.abs(a - b))
