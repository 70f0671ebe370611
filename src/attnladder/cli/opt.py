"""`attnladder opt`"""

from dataclasses import dataclass
from typing import Annotated

import typer
from rich.table import Column

from attnladder.cli import common
from attnladder.program import Program
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.ir.passes.fuse_broadcast import CHOICES
from attnladder.reference.ir.passes.pipeline import FUSE_BROADCAST, PASSES, Step, read_steps

LARGEST_SHOWN = 4


@dataclass(frozen=True)
class Stage:
    title: str
    program: Program
    taken: bool = True  # or else it is a choice that the passes did not make


def opt(
    file: common.File,
    passes: Annotated[
        list[str] | None,
        typer.Option(
            help=f"In order, with commas between: {', '.join(PASSES)}. "
            "The options are tile{block_kv=16} and fuse-broadcast{into=producer}."
        ),
    ] = None,
    each: Annotated[
        bool, typer.Option("--each", help="Print the IR as written, and after each pass.")
    ] = False,
    count_bytes: Annotated[
        bool,
        typer.Option(
            "--bytes", help="Print the bytes materialised after each pass, in place of the IR."
        ),
    ] = False,
    func: common.Func = None,
    dims: common.Dims = None,
    as_json: common.AsJson = False,
) -> None:
    """Print a module after compiler passes."""
    steps = read_steps(",".join(passes or ()))
    if dims is not None and not count_bytes:
        raise ArgumentError("--dims sizes the tensors that --bytes counts, so it needs --bytes")
    program = common.open_program(file, func)
    sizes = common.dynamic_sizes(program, dims)
    result = program.opt(*map(str, steps))
    for note in result.notes:
        typer.echo(f"note: {note}", err=True)

    stages = _stages(program, steps) if each or count_bytes else []
    texts = {stage: str(stage.program) for stage in stages if each and stage.taken}
    counted = {stage: stage.program.materialised(sizes) for stage in stages if count_bytes}
    if as_json:
        report = {"function": result.name, "notes": result.notes, "ir": str(result)}
        each_ir = [{"after": stage.title, "ir": text} for stage, text in texts.items()]
        each_count = [
            {"after": stage.title, "taken": stage.taken, "total": sum(by.values()), "tensors": by}
            for stage, by in counted.items()
        ]
        common.print_json({**report, "each": each_ir, "bytes": each_count})
        return
    for stage, text in texts.items():  # MLIR's own banner, so that `climb` reads the whole dump
        print(f"// -----// IR Dump After {stage.title} //----- //\n{text}")
    if count_bytes:
        _print_bytes(counted)
    elif not each:
        print(result, end="")


def _stages(program: Program, steps: list[Step]) -> list[Stage]:
    stages = [Stage("parsing", program)]
    for at, step in enumerate(steps):
        options = [step]
        if step.name == FUSE_BROADCAST:  # both of its choices, to compare
            options = [Step(step.name, {"into": choice}) for choice in CHOICES]
        for option in options:
            taken = option is step or option.options["into"] == step.options.get("into", CHOICES[0])
            stages.append(Stage(str(option), program.opt(*map(str, [*steps[:at], option])), taken))
    return stages


def _print_bytes(counted: dict[Stage, dict[str, int]]) -> None:
    rows = []
    for stage, sizes in counted.items():
        names = sorted(sizes, key=lambda name: -sizes[name])
        largest = [f"{name} {sizes[name]:,}" for name in names[:LARGEST_SHOWN]]
        largest += [f"and {len(names) - LARGEST_SHOWN} more"] * (len(names) > LARGEST_SHOWN)
        title = stage.title if stage.taken else f"(instead: {stage.title})"
        rows.append([title, f"{sum(sizes.values()):,}", "; ".join(largest)])
    common.print_table(["after", Column("bytes", justify="right"), "largest"], rows)
    print("Modelled, for a compiler that fuses nothing more. Arguments and results do not count.")
