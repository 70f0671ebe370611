"""`attnladder climb`: the command, and its report as a table or as JSON."""

import math
import textwrap
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.table import Column
from rich.text import Text

from attnladder import climb as climbing
from attnladder.cli import common
from attnladder.cli.run import collected_complaints
from attnladder.climb.report import FAIL, OK, UNDETERMINED, Climb, Row
from attnladder.reference.core.config import NO_SETTINGS, Config
from attnladder.reference.core.formats import short_name
from attnladder.reference.oracle.verdict import Verdict
from attnladder.reference.problem import Problem

_COLOURS = {OK: "green", FAIL: "bold red", UNDETERMINED: "yellow"}


def climb(
    file: common.File,
    inputs: common.Inputs = None,
    input: common.Input = None,
    func: common.Func = None,
    seed: common.Seed = 0,
    dims: common.Dims = None,
    top: Annotated[str | None, typer.Option(help="Stop after this rung, such as cpu.")] = None,
    as_json: common.AsJson = False,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="Exit with 1 also if a rung is undetermined, or the module is not lifted.",
        ),
    ] = False,
) -> None:
    """Run a module on every rung, and check each against the one below and against float64."""
    program = common.open_program(file, func)
    arguments = common.arguments_for(program, inputs, seed, dims, input)
    with common.progress() as show, collected_complaints() as complaints:
        report = climbing.climb(program, arguments, show, top or None)
    if complaints.failed_checks:  # every rung runs the module, so the first speaks for the rest
        report.note(f"One of the module's own checks fails: {complaints.failed_checks[0]}")
    if as_json:
        common.print_json(_as_dict(report))
    else:
        given = f"inputs from {inputs or 'the command line'}"
        _print(report, given if inputs or input else f"random inputs, seed {seed}")
    if not report.ok or (strict and report.verdict != Verdict.PASS):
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
        "sinks": problem.sinks is not None,
        "scale_by_head": problem.q_descale is not None,
        "config": None if problem.config == NO_SETTINGS else asdict(problem.config),
    }


def _as_dict(report: Climb) -> dict[str, Any]:
    return {
        "function": report.function,
        "ok": report.ok,
        "verdict": report.verdict,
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
    scores += " times one for each head" if facts["scale_by_head"] else ""
    scores += f", softcap {problem.softcap:.4g}" if problem.softcap else ""
    scores += ", bias" if facts["bias"] else ""
    scores += ", sinks" if facts["sinks"] else ""
    return (
        "  heads    batch {batch}; Q {heads}, K {k_heads}, V {v_heads}\n"
        "  lengths  {queries} queries, {keys} keys; head size {dim}, in V {v_dim}\n"
        "  types    Q {q_dtype}, K {k_dtype}, V {v_dtype} -> {out_dtype}\n"
        "  scores   {scores}\n"
        "  mask     {masks}{settings}"
    ).format(
        **facts, scores=scores, masks=", ".join(masks) or "none", settings=_settings(problem.config)
    )


def _settings(config: Config) -> str:
    settings = {
        "QK": config.qk.instruction,
        "PV": config.pv.instruction,
        "block_q": config.block_q,
        "block_kv": config.block_kv,
    }
    listed = ", ".join(f"{name} {setting}" for name, setting in settings.items() if setting)
    return listed and f"\n  config   {listed}"


def _print(report: Climb, inputs: str) -> None:
    name = report.function if len(report.function) <= 40 else report.function[:37] + "..."
    print(f"@{name}, {inputs}")
    for location, problem in report.attentions:
        print(f"attention at line {location.line}\n{_describe(problem)}")
    print()

    rows = list(report.rows.values())
    figures = [_figures(row) for row in rows]
    hidden = set() if any(map(_results_differ, rows)) else {"results"}
    shown = [
        name for name in figures[0] if name not in hidden and any(each[name] for each in figures)
    ]
    columns = [Column(name, justify="right") for name in shown]
    common.print_table(
        [Column("rung"), Column("runs on"), *columns, Column("verdict")],
        (
            [row.rung, row.where, *(cells[name] or "-" for name in shown), _verdict(row)]
            for row, cells in zip(rows, figures, strict=True)
        ),
    )

    for row in rows:
        checks = (
            ("below", row.below, row.against_below),
            ("float64", "float64", row.against_float64),
        )
        for key, other, check in checks:
            if check and not check.ok:
                print(f"{row.rung} against {other}: {check.explain(row.worst[key])}")
    common.print_by_reason({row.rung: row.failure for row in rows}, "failed")
    undetermined = {row.rung: row.undetermined for row in rows if row.verdict == UNDETERMINED}
    common.print_by_reason(undetermined, UNDETERMINED)
    if report.attentions:
        common.print_by_reason({row.rung: row.skipped for row in rows}, "skipped")
    for note in report.notes:
        print(
            textwrap.fill(
                f"note: {note}",
                88,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )


def _results_differ(row: Row) -> bool:
    """Where only views follow the attention, the results' errors are those already shown."""
    if row.result_error is None or row.against_float64 is None:
        return row.result_error is not None
    return not math.isclose(row.result_error, row.against_float64.max_error, abs_tol=1e-9)


def _figures(row: Row) -> dict[str, str | None]:
    below, check = row.against_below, row.against_float64
    time = row.seconds
    return {
        "vs below": _error(below.max_error if below else None),
        "vs float64": _error(check.max_error if check else None),
        "bound": _error(row.bound if check else None),
        "used": f"{min(check.ratio, 99.99):.0%}" if check else None,
        "quantising": _error(row.quantisation_error),
        "results": _error(row.result_error),
        "time": None if time is None else f"{time * 1e3:,.{2 if time < 0.01 else 0}f} ms",
        "config": row.config,
    }


def _error(value: float | None) -> str | None:
    return None if value is None else f"{value:.1e}"


def _verdict(row: Row) -> Text:
    return Text(row.verdict, _COLOURS.get(row.verdict, ""))
