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
    """`top` is the last rung to try."""
    arguments = binding.bind(program.function, args)
    names = list(RUNGS)[: None if top is None else list(RUNGS).index(top) + 1]
    exact, *others = (Row(name, RUNGS[name].where()) for name in names)
    report = Climb(program.name, {r.rung: r for r in (exact, Row(INTERPRETER, "NumPy"), *others)})
    lifted, sites = program.lifted, program.lifted.sites
    if reason := program.why_not_lifted():
        report.note(f"Not lifted, so it runs in the interpreter, with no bound: {reason}")
        for row in [] if sites else others:
            row.skipped = "not lifted"

    for note in lifted.notes:
        report.note(note)

    on_rung(INTERPRETER)
    for site, runs in recorded(lifted, arguments):
        if len(runs) > 1:
            line = site.fused.location.line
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
            for row in others:
                row.config = row.config or check.config_taken_by(RUNGS[row.rung])

    exact_results = program.run(*arguments, rung="exact")
    for row in report.rows.values():
        if not (row.skipped or row.emulated or row.quantisation_error is not None):
            on_rung(row.rung)
            _run_whole(program, arguments, row, exact_results)
    return report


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
