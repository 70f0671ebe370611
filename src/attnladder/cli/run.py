"""`attnladder run`"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from attnladder.cli import common
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.files import save_arrays
from attnladder.reference.core.formats import short_name
from attnladder.reference.ir.core.types import shape_text
from attnladder.reference.ir.dialects.iree.self_checks import CheckFailed


@dataclass
class Complaints:
    failed_checks: list[str] = field(default_factory=list)  # by a module's own `check` ops
    warnings: list[str] = field(default_factory=list)


@contextmanager
def collected_complaints() -> Iterator[Complaints]:
    """Collects the warnings that running a module gives, to print them without Python's frame."""
    complaints = Complaints()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield complaints
    for each in caught:
        is_check = each.category is CheckFailed
        (complaints.failed_checks if is_check else complaints.warnings).append(str(each.message))


def run(
    file: common.File,
    rung: Annotated[str, typer.Option(help="auto, or one that `attnladder rungs` lists.")] = "auto",
    inputs: common.Inputs = None,
    input: common.Input = None,
    output: Annotated[
        Path | None, typer.Option(help="Write out0, out1, ... to this .npz. Default: print them.")
    ] = None,
    func: common.Func = None,
    seed: common.Seed = 0,
    dims: common.Dims = None,
    as_json: common.AsJson = False,
) -> None:
    """Run a module on one rung."""
    program = common.open_program(file, func)
    spelled = [Path(text.partition("@")[2]) for text in input or [] if "@" in text]
    for source in (inputs, Path(file), *spelled):
        if output and source and output.exists() and source.exists() and output.samefile(source):
            raise ArgumentError(f"--output would overwrite the input {source}; name another file")
    with collected_complaints() as complaints:
        results = program.run(*common.arguments_for(program, inputs, seed, dims, input), rung=rung)
    named = {f"out{index}": result for index, result in enumerate(results)}
    if output:
        save_arrays(output, named)
    if rung == "auto" and (reason := program.why_not_lifted()):
        typer.echo(f"note: not lifted, so it ran in the interpreter: {reason}", err=True)
    for note in program.lifted.notes:
        typer.echo(f"note: {note}", err=True)
    for warning in dict.fromkeys(complaints.warnings):
        typer.echo(f"warning: {warning}", err=True)
    for failure in complaints.failed_checks:
        typer.echo(f"check failed: {failure}", err=True)

    if as_json:
        described = {
            name: {"shape": result.shape, "dtype": short_name(result.dtype)}
            for name, result in named.items()
        }
        common.print_json({"function": program.name, "rung": rung, "results": described})
    else:
        for name, result in named.items():
            print(f"{name}: {shape_text(result.shape)} {short_name(result.dtype)}")
            if not output:
                print(result)
    if complaints.failed_checks:
        raise typer.Exit(1)
