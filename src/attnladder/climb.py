"""`climb`: run a program on every rung, and check each against the one below and against float64.

The bound applies at each attention's result. There, the reference is the module's own ops in
float64, so it owes nothing to the lifter. Whatever feeds an attention is taken as the interpreter
rounds it, so that every rung starts from the same numbers.
"""

import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from attnladder.program import INTERPRETER, Program
from attnladder.reference.bound import Expected, expect
from attnladder.reference.compare import Comparison, compare
from attnladder.reference.formats import F64, Array
from attnladder.reference.ir import inputs
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import Call
from attnladder.reference.ir.errors import Location
from attnladder.reference.ir.interpreter import Interpreter
from attnladder.reference.ir.passes.lift_attention import Site
from attnladder.reference.ir.ssa import Function, Op, Value
from attnladder.reference.precision import Precision
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS

TIMING_SECONDS = 0.05  # a quicker run is repeated, and its best time counts


@dataclass
class Row:
    """One rung. With several attentions, each comparison is that of the worst."""

    rung: str
    where: str
    skipped: str | None = None
    below: str | None = None
    against_below: Comparison | None = None
    against_float64: Comparison | None = None
    bound: float = 0.0  # the largest of the elements' own bounds
    result_error: float = 0.0  # of the function's results, against float64 throughout
    seconds: float = 0.0  # for the whole function

    @property
    def verdict(self) -> str:
        if self.skipped:
            return "skipped"
        checks = [check for check in (self.against_below, self.against_float64) if check]
        if not checks:
            return "unchecked"
        return "ok" if all(check.ok for check in checks) else "FAIL"


@dataclass
class Climb:
    function: str
    rows: dict[str, Row]
    attentions: list[tuple[Location, Problem]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(row.verdict != "FAIL" for row in self.rows.values())


def climb(
    program: Program, args: Sequence[Any], on_rung: Callable[[str], None] = lambda name: None
) -> Climb:
    arguments = inputs.bind(program.function, args)
    exact, *others = (Row(rung.name, rung.where) for rung in RUNGS.values())
    report = Climb(program.name, {r.rung: r for r in (exact, Row(INTERPRETER, "NumPy"), *others)})
    sites = program.lifted.sites
    if reason := program.why_not_lifted():
        report.notes.append(f"Not lifted, so it runs in the interpreter, with no bound: {reason}")
        for row in [] if sites else others:
            row.skipped = "not lifted"

    on_rung(INTERPRETER)
    results = [site.result for site in sites]
    literal = _values(program.function, arguments, results)
    own_ops = {op for site in sites for op in site.ops}
    float64 = _values(program.function, arguments, results, own_ops, pinned=literal)
    operands = [value for site in sites for value in site.fused.operands]
    pinned = {site.fused.result: literal[site.result] for site in sites}
    fed = _values(program.lifted.function, arguments, operands, pinned=pinned) | pinned
    for site in sites:
        arrays = [fed[value] for value in site.fused.operands]
        _check_site(report, site, arrays, literal[site.result], float64[site.result], on_rung)

    exact_results = program.run(*arguments, rung="exact")
    for row in report.rows.values():
        if not row.skipped:
            on_rung(row.rung)
            _run_whole(program, arguments, row, exact_results)
    return report


def _values(
    function: Function,
    arguments: list[Array],
    wanted: Container[Value],
    unrounded: Container[Op] = (),
    pinned: dict[Value, Array] | None = None,
) -> dict[Value, Array]:
    """Run `function` and keep the `wanted` values. Later ops see the `pinned` ones instead."""
    found = dict(zip(function.body.arguments, arguments, strict=True))

    def watch(value: Value, array: Array) -> Array:
        if value in wanted:
            found[value] = array
        return (pinned or {}).get(value, array)

    if wanted:
        Interpreter(OPS, unrounded=unrounded, watch=watch).run(function, arguments)
    return found


def _check_site(
    report: Climb,
    site: Site,
    arrays: list[Array],
    literal: Array,
    float64: Array,
    on_rung: Callable[[str], None],
) -> None:
    call = Call(site.fused, arrays, site.result.type.dtype)
    problem = call.problem
    report.attentions.append((site.fused.location, problem))

    @cache
    def expected(precision: Precision) -> Expected:
        return expect(problem, precision)

    in_float64 = expected(Precision(accumulator=F64, probs=F64, output=F64))
    lifted, slack = map(call.shaped_as_result, (in_float64.out, in_float64.out_bound))
    apart = _nan_by_convention(report, call, in_float64, float64)
    float64, literal = np.where(apart, lifted, float64), np.where(apart, lifted, literal)

    done: dict[str, tuple[Array, Array]] = {}  # each rung's result and bound
    for row in report.rows.values():
        on_rung(row.rung)
        if row.rung == "exact":  # the lifted call against the unlifted ops: this checks the lifter
            out, bound = lifted, slack
        else:
            if row.rung == INTERPRETER:
                out, precision = literal, site.precision
            else:
                rung = RUNGS[row.rung]
                if refusal := rung.refusal(problem):
                    row.skipped = refusal
                    continue
                out, precision = (
                    call.shaped_as_result(rung.run(problem).out),
                    rung.precision(problem),
                )
            bound = call.shaped_as_result(expected(precision).out_bound)
            row.below = _nearest_below(row.rung, done)
            below, below_bound = done[row.below]
            row.against_below = _worse(row.against_below, compare(out, below, bound + below_bound))
        row.against_float64 = _worse(row.against_float64, compare(out, float64, bound + slack))
        row.bound = max(row.bound, float(bound.max(initial=0)))
        done[row.rung] = out, bound


def _nan_by_convention(report: Climb, call: Call, expected: Expected, float64: Array) -> Array:
    """Where the ops as written give NaN, and every kernel rightly does not."""
    empty_rows = expected.lse == -np.inf
    empty = call.shaped_as_result(np.broadcast_to(empty_rows[..., None], expected.out.shape))
    apart: Array = np.isnan(float64) & empty
    if apart.any():
        report.notes.append(
            f"{empty_rows.sum()} of {empty_rows.size} rows see no key. The module as written gives "
            "NaN there, and the other rungs must give 0."
        )
    if not all(np.isfinite(array).all() for array in (call.problem.k, call.problem.v)):
        leaked = np.isnan(float64) & ~empty & np.isfinite(call.shaped_as_result(expected.out))
        if leaked.any():
            report.notes.append(
                f"NaN or infinity in hidden keys spoils {leaked.sum()} elements of the module as "
                "written. There the other rungs are compared with the visible keys alone."
            )
        apart |= leaked
    return apart


def _nearest_below(name: str, done: Container[str]) -> str:
    if name == INTERPRETER:
        return "exact"
    below = RUNGS[name].below
    if below is None or below == "exact":
        return INTERPRETER
    return below if below in done else _nearest_below(below, done)


def _worse(first: Comparison | None, second: Comparison) -> Comparison:
    return first if first and first.ratio > second.ratio else second


def _run_whole(program: Program, arguments: list[Array], row: Row, exact: Sequence[Array]) -> None:
    times: list[float] = []
    while sum(times) < TIMING_SECONDS and len(times) < 5:
        start = time.perf_counter()
        results = program.run_partly_lifted(arguments, row.rung)
        times.append(time.perf_counter() - start)
    row.seconds = min(times)
    with np.errstate(all="ignore"):
        errors = [
            np.abs(result.astype(F64) - reference).max(initial=0, where=np.isfinite(reference))
            for result, reference in zip(results, exact, strict=True)
        ]
    row.result_error = float(np.max(errors, initial=0))
