"""`climb`: run a program on every rung, and check each against the one below and against float64.

The bound applies at each attention's result. There, the reference is the module's own ops in
float64, so it owes nothing to the lifter. Whatever feeds an attention is taken as the interpreter
rounds it, so that every rung starts from the same numbers.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnladder.climb.checking import SiteCheck
from attnladder.climb.recording import recorded
from attnladder.climb.report import Climb, Row
from attnladder.program import INTERPRETER, Program
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F64, Array
from attnladder.reference.ir.inputs import binding
from attnladder.rungs import RUNGS

TIMING_SECONDS = 0.05  # a quicker run is repeated, and its best time counts


@np.errstate(all="ignore")  # NaN and overflow belong in the report
def climb(
    program: Program,
    args: Sequence[Any],
    on_rung: Callable[[str], None] = lambda name: None,
    top: str | None = None,
) -> Climb:
    """`top` is the last rung to try. `on_rung` is told the name of each as its turn comes."""
    arguments = binding.bind(program.function, args)
    report = Climb(program.name, {row.rung: row for row in _rows_up_to(top)})
    kernels = [row for row in report.rows.values() if row.rung not in ("exact", INTERPRETER)]
    lifted = program.lifted
    if reason := program.why_not_lifted():
        report.note(f"Not lifted, so it runs in the interpreter, with no bound: {reason}")
        for row in report.rows.values():
            if lifted.sites:
                row.undetermined = "one attention was not lifted, so nothing checks that one"
            elif row in kernels:
                row.skipped = "not lifted"
            else:
                row.undetermined = "no attention was lifted, so there is no bound to check against"

    for note in lifted.notes:
        report.note(note)

    on_rung(INTERPRETER)
    for site, runs in recorded(lifted, arguments):
        line = site.fused.location.line
        if not runs:
            for row in report.rows.values():
                row.undetermined = f"these inputs never reach the attention at line {line}"
        if len(runs) > 1:
            report.note(
                f"The attention at line {line} is in a loop. Its first and last runs are checked."
            )
        for run in runs:
            check = SiteCheck(report, site, run)
            if run is runs[0]:
                report.attentions.append((site.fused.location, check.problem))
            for row in report.rows.values():
                on_rung(row.rung)
                check.run(row)
            for row in kernels:
                row.config = row.config or check.config_taken_by(RUNGS[row.rung])

    exact_results = program.run(*arguments, rung="exact")
    for row in report.rows.values():
        if not (row.skipped or row.failure or row.emulated or row.quantisation_error is not None):
            on_rung(row.rung)
            _run_whole(program, arguments, row, exact_results)
    return report


def _rows_up_to(top: str | None) -> list[Row]:
    """In the order of the climb, where the interpreter comes just after `exact`."""
    exact, *kernels = RUNGS
    names = [exact, INTERPRETER, *kernels]
    if top is not None:
        if top not in names:
            raise ArgumentError(
                f"there is no rung {top!r} to stop at; choose from {', '.join(names)}"
            )
        names = names[: names.index(top) + 1]
    return [Row(name, "NumPy" if name == INTERPRETER else RUNGS[name].where()) for name in names]


def _run_whole(program: Program, arguments: list[Array], row: Row, exact: Sequence[Array]) -> None:
    times: list[float] = []
    while sum(times) < TIMING_SECONDS and len(times) < 5:
        start = time.perf_counter()
        results = program.run_partly_lifted(arguments, row.rung)
        times.append(time.perf_counter() - start)
    row.seconds = min(times)
    errors = [
        np.abs(result.astype(F64) - reference).max(initial=0, where=np.isfinite(reference))
        for result, reference in zip(results, exact, strict=True)
    ]
    row.result_error = float(np.max(errors, initial=0))
