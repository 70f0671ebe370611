"""`attnladder compare` and `attnladder bisect`, which judge somebody else's compiler."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from attnladder.cli import common
from attnladder.cli.spelled_arrays import SPELLINGS, spelled_arrays
from attnladder.judging import bisecting
from attnladder.judging.bisecting import Bisection, Gap, Pass
from attnladder.judging.dumps import snapshots
from attnladder.judging.yardstick import Finding, Yardstick
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.raw_bits import refuse_raw_bits
from attnladder.reference.ir.core.types import FLOATS
from attnladder.reference.ir.inputs import binding
from attnladder.reference.oracle.verdict import Verdict

MOST_LISTED = 8
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 also if it is undetermined.")]


def compare(
    file: common.File,
    actual: Annotated[
        list[str], typer.Option(help=f"A result to judge, once for each: {SPELLINGS}.")
    ],
    input: common.Input = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz that holds arg0, arg1, ..., in place of --input.")
    ] = None,
    func: common.Func = None,
    as_json: common.AsJson = False,
    strict: Strict = False,
) -> None:
    """Judge somebody's results for a module: can rounding alone explain their errors?"""
    program = common.open_program(file, func)
    if not input and not inputs and program.function.body.arguments:
        raise ArgumentError("give the inputs that made these results, with --input or --inputs")
    arguments = binding.bind(
        program.function, common.arguments_for(program, inputs, 0, None, input)
    )
    types = program.function.result_types
    results = spelled_arrays(actual, types, "--actual")
    for at, (result, type) in enumerate(zip(results, types, strict=False)):
        if result.dtype.kind not in "biuf" + "c" * type.is_complex and result.dtype not in FLOATS:
            raise ArgumentError(
                f"out{at} has dtype {result.dtype}, which does not hold {type.element}"
            )
        if type.is_float:
            refuse_raw_bits(f"out{at}", result, type.dtype)
    findings = Yardstick(program, arguments).judge(results, diagnose=True)
    verdicts = {each.judgement.verdict for each in findings}
    verdict = next(v for v in (Verdict.FAIL, Verdict.UNDETERMINED, Verdict.PASS) if v in verdicts)
    if as_json:
        described = list(map(_as_dict, findings))
        common.print_json({"function": program.name, "verdict": verdict, "results": described})
    else:
        _print_findings(findings)
    _exit(verdict, strict)


def _exit(verdict: Verdict, strict: bool) -> None:
    if verdict is Verdict.FAIL or (strict and verdict is not Verdict.PASS):
        raise typer.Exit(1)


def _as_dict(finding: Finding) -> dict[str, Any]:
    judgement = finding.judgement
    return {
        "name": finding.name,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "max_error": judgement.comparison.max_error,
        "used": judgement.comparison.ratio,
        "bound": "estimated" if finding.is_estimated else "derived",
        "diagnosis": finding.diagnosis,
    }


def _print_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        judgement, comparison = finding.judgement, finding.judgement.comparison
        bound = "estimated bound" if finding.is_estimated else "bound"
        print(
            f"{finding.name}: {judgement.verdict}; the largest error is {comparison.max_error:.1e},"
            f" and the worst element uses {comparison.ratio:,.0%} of its {bound}"
        )
        for line in filter(None, [judgement.reason, *finding.diagnosis]):
            print(f"  {line}")


def bisect(
    dump: Annotated[
        str, typer.Argument(help="What --mlir-print-ir-after-all printed, or - for standard input.")
    ],
    func: Annotated[str | None, typer.Option(help="Follow only this function.")] = None,
    seed: common.Seed = 0,
    dims: Annotated[int | None, typer.Option(min=0, help="The size of each dynamic axis.")] = None,
    as_json: common.AsJson = False,
    strict: Strict = False,
) -> None:
    """Name the first pass in an IR dump after which the results change."""
    with (
        nullcontext(sys.stdin.buffer) if dump == "-" else open(dump, "rb") as stream,
        common.progress() as show,
    ):
        report = bisecting.bisect(
            snapshots(stream), lambda x: x.random_inputs(seed, dims), func, show
        )
    if as_json:
        common.print_json(_bisection_as_dict(report))
    else:
        _print_bisection(report)
    _exit(report.verdict, strict)


def _bisection_as_dict(report: Bisection) -> dict[str, Any]:
    change = report.change
    return {
        "verdict": report.verdict,
        "first_wrong": report.first_wrong and report.first_wrong.name,
        "function": change and change.function,
        "last_right": change and asdict(change.last_right),
        "suspects": list(map(asdict, change.suspects)) if change else [],
        "results": list(map(_as_dict, change.findings)) if change else [],
        "failed": report.failed and asdict(report.failed),
        "passes": report.passes,
        "checked": report.checked,
        "gaps": [
            {
                "function": gap.function,
                "reason": gap.reason,
                "first": asdict(gap.passes[0]),
                "last": asdict(gap.passes[-1]),
            }
            for gap in report.gaps
        ],
    }


def _named(each: Pass) -> str:
    return f"{each.name} (pass {each.number}, line {each.line})"


def _print_bisection(report: Bisection) -> None:
    if change := report.change:
        subject = f"The results of @{change.function}"
        if report.first_wrong:
            print(f"{subject} first change after {_named(change.suspects[0])}.")
        else:
            print(
                f"{subject} change in one of {len(change.suspects)} passes, "
                f"from {_named(change.suspects[0])} to {_named(change.suspects[-1])}. "
                "The IR between those cannot be checked."
            )
        print(f"They are still right after {_named(change.last_right)}.")
        _print_findings(change.findings)
    else:
        print(
            f"{report.verdict}: no change in {report.checked} checks, over {report.passes} passes."
        )
    if report.failed:
        print(f"The compiler itself failed in {_named(report.failed)}, so it made no result.")
    if report.gaps:
        print("Not checked:")
    longest = sorted(report.gaps, key=lambda gap: -len(gap.passes))[:MOST_LISTED]
    for gap in sorted(longest, key=lambda gap: gap.passes[0].number):
        print(f"  {_gap_text(gap)}")
    if len(report.gaps) > MOST_LISTED:
        print(f"  and {len(report.gaps) - MOST_LISTED} shorter stretches, which --json lists")


def _gap_text(gap: Gap) -> str:
    first, last = gap.passes[0], gap.passes[-1]
    span = f"after {_named(first)}" if first is last else f"from {_named(first)} to {_named(last)}"
    return f"{gap.function and '@'}{gap.function} {span}: {gap.reason}".lstrip()
