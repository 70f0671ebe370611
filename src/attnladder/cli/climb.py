"""`attnladder climb`: the command, and its report as a table or as JSON."""

import math
from dataclasses import asdict
from typing import Any

import typer
from rich.console import Console
from rich.table import Column
from rich.text import Text

from attnladder import climb as climbing
from attnladder.cli import common
from attnladder.reference.compare import Comparison
from attnladder.reference.formats import short_name
from attnladder.reference.problem import Problem

_COLOURS = {"ok": "green", "FAIL": "bold red"}


def climb(
    file: common.File,
    inputs: common.Inputs = None,
    func: common.Func = None,
    seed: common.Seed = 0,
    dims: common.Dims = None,
    as_json: common.AsJson = False,
) -> None:
    """Run a module on every rung, and check each against the one below and against float64."""
    program = common.open_program(file, func)
    arguments = common.arguments_for(program, inputs, seed, dims)
    with Console(stderr=True).status("climbing") as status:
        report = climbing.climb(program, arguments, status.update)
    if as_json:
        common.print_json(_as_dict(report))
    else:
        _print(report, f"inputs from {inputs}" if inputs else f"random inputs, seed {seed}")
    if not report.ok:
        raise typer.Exit(1)


def _facts(problem: Problem) -> dict[str, Any]:
    positioned = problem.causal or problem.window
    return {
        "batch": problem.batch,
        "heads": problem.heads,
        "k_heads": problem.k.shape[1],
        "v_heads": problem.v.shape[1],
        "queries": problem.queries,
        "keys": problem.keys,
        "dim": problem.dim,
        "v_dim": problem.v_dim,
        "q_dtype": short_name(problem.q.dtype),
        "k_dtype": short_name(problem.k.dtype),
        "v_dtype": short_name(problem.v.dtype),
        "out_dtype": short_name(problem.out_dtype),
        "scale": problem.scale,
        "softcap": problem.softcap or None,
        "causal": problem.causal,
        "window": problem.window,
        "past_len": problem.past_len if positioned else None,
        "kv_len": problem.kv_len,
        "dense_mask": problem.mask is not None,
        "bias": problem.bias is not None,
    }


def _as_dict(report: climbing.Climb) -> dict[str, Any]:
    return {
        "function": report.function,
        "ok": report.ok,
        "attentions": [
            {"line": location.line, **_facts(problem)} for location, problem in report.attentions
        ],
        "rungs": [{**asdict(row), "verdict": row.verdict} for row in report.rows.values()],
        "notes": report.notes,
    }


def _describe(problem: Problem) -> str:
    facts = _facts(problem)
    masks = ["causal"] if problem.causal else []
    if problem.window:
        masks.append(f"window {problem.window}")
    for name in ("past_len", "kv_len"):
        if lengths := facts[name]:
            low, high = min(lengths), max(lengths)
            masks.append(f"{name} {low}" + (f" to {high}" if high > low else ""))
    if facts["dense_mask"]:
        masks.append("dense")
    scores = f"scale {problem.scale:.4g}"
    scores += f", softcap {problem.softcap:.4g}" if problem.softcap else ""
    scores += ", bias" if facts["bias"] else ""
    return (
        "  heads    batch {batch}; Q {heads}, K {k_heads}, V {v_heads}\n"
        "  lengths  {queries} queries, {keys} keys; head size {dim}, in V {v_dim}\n"
        "  types    Q {q_dtype}, K {k_dtype}, V {v_dtype} -> {out_dtype}\n"
        "  scores   {scores}\n"
        "  mask     {masks}"
    ).format(**facts, scores=scores, masks=", ".join(masks) or "none")


def _print(report: climbing.Climb, inputs: str) -> None:
    name = report.function if len(report.function) <= 40 else report.function[:37] + "..."
    print(f"@{name}, {inputs}")
    for location, problem in report.attentions:
        print(f"attention at line {location.line}\n{_describe(problem)}")
    print()

    rows = list(report.rows.values())
    # Where only views follow the attention, the results' errors are those already shown.
    results_differ = any(
        not row.against_float64
        or not math.isclose(row.result_error, row.against_float64.max_error, abs_tol=1e-9)
        for row in rows
        if not row.skipped
    )
    figures = ["vs below", "vs float64", "bound", "used", *["results"] * results_differ, "time"]
    right_aligned = [Column(name, justify="right") for name in figures]
    columns = [Column("rung"), Column("runs on"), *right_aligned, Column("verdict")]
    common.print_table(columns, (_cells(row, len(figures), results_differ) for row in rows))

    for row in rows:
        for other, check in (row.below, row.against_below), ("float64", row.against_float64):
            if check and not check.ok:
                print(f"{row.rung} against {other}: {check.explain('attention')}")
    for reason in {row.skipped for row in rows if report.attentions} - {None}:
        print(f"skipped: {reason}")
    for note in report.notes:
        print(f"note: {note}")


def _cells(row: climbing.Row, figure_count: int, with_results: bool) -> list[str | Text]:
    check = row.against_float64
    figures = [
        _error(row.against_below),
        _error(check),
        f"{row.bound:.1e}" if check else "-",
        f"{min(check.ratio, 99.99):.0%}" if check else "-",
        *[f"{row.result_error:.1e}"] * with_results,
        f"{row.seconds * 1e3:,.{2 if row.seconds < 0.01 else 0}f} ms",
    ]
    verdict = Text(row.verdict, _COLOURS.get(row.verdict, ""))
    return [row.rung, row.where, *(["-"] * figure_count if row.skipped else figures), verdict]


def _error(check: Comparison | None) -> str:
    return f"{check.max_error:.1e}" if check else "-"
