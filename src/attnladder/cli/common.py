"""The options and the output that several commands share."""

import json
import math
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from attnladder.cli.spelled_arrays import SPELLINGS, spelled_arrays
from attnladder.program import Program, from_bytes, load
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.files import load_arrays
from attnladder.reference.core.formats import Array
from attnladder.reference.ir.modules.reader import MAX_CHARACTERS, examples

PROGRESS_SECONDS = 10

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help=f"An MLIR file, - for standard input, or an example: {', '.join(examples())}.",
    ),
]
Func = Annotated[
    str | None, typer.Option(help="Which function. Default: the first with attention.")
]
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz that holds arg0, arg1, ... Default: random inputs.")
]
Input = Annotated[list[str] | None, typer.Option(help=f"An argument, once for each: {SPELLINGS}.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random inputs.")]
Dims = Annotated[
    str | None,
    typer.Option(help="The arguments' dynamic sizes: one for all, or one for each ?: 8,64,64."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def open_program(file: str, func: str | None) -> Program:
    if file == "-":
        return from_bytes(sys.stdin.buffer.read(MAX_CHARACTERS + 1), "<stdin>", func)
    return load(file, func=func)


def arguments_for(
    program: Program,
    inputs: Path | None,
    seed: int,
    dims: str | None,
    spelled: list[str] | None = None,
) -> Sequence[Array]:
    sizes = dynamic_sizes(program, dims)
    if spelled:
        if inputs is not None or dims is not None:
            raise ArgumentError(
                "--input gives the arguments, so it cannot go with --inputs or --dims"
            )
        types = [argument.type for argument in program.function.body.arguments]
        return spelled_arrays(spelled, types, "--input")
    if inputs is None:
        return program.random_inputs(seed, sizes)
    if dims is not None:
        raise ArgumentError("--dims sizes random inputs, so it cannot go with --inputs")
    arrays = load_arrays(inputs)
    names = [f"arg{index}" for index in range(len(program.function.body.arguments))]
    if set(names) != {name for name in arrays if re.fullmatch(r"arg\d+", name)}:
        raise ArgumentError(
            f"@{program.name} takes {', '.join(names) or 'no arguments'}, "
            f"but {inputs} holds {', '.join(arrays) or 'no arrays'}"
        )
    return [arrays[name] for name in names]


def dynamic_sizes(program: Program, dims: str | None) -> int | list[int] | None:
    if dims is None:
        return None
    if not any(None in argument.type.shape for argument in program.function.body.arguments):
        raise ArgumentError(
            f"--dims has nothing to size: @{program.name} has no ? in its arguments"
        )
    try:
        sizes = [int(size) for size in dims.split(",")]
    except ValueError:
        raise ArgumentError(f"--dims is {dims!r}; give sizes such as 64, or 8,64,64") from None
    return sizes[0] if len(sizes) == 1 else sizes


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function to call with the step in hand. A terminal shows that beside a spinner.

    Anywhere else, as in a log, a line every few seconds names it. A quick command prints none.
    """
    console, start, step = Console(stderr=True), time.monotonic(), ["starting"]
    if console.is_terminal:
        with console.status(step[0]) as status:
            yield lambda text: status.update(Text(text))
        return
    finished = threading.Event()

    def report() -> None:
        while not finished.wait(PROGRESS_SECONDS):
            print(f"{time.monotonic() - start:.0f} s: {step[0]}", file=sys.stderr, flush=True)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield partial(step.__setitem__, 0)
    finally:
        finished.set()
        reporter.join()


def print_json(report: Any) -> None:
    print(json.dumps(_without_nan(report), indent=2))


def _without_nan(item: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(item, dict):
        return {key: _without_nan(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_without_nan, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def print_by_reason(reasons: Mapping[str, str | None], what: str) -> None:
    """One line for each reason, with the rungs that it holds for."""
    for reason in dict.fromkeys(filter(None, reasons.values())):
        print(f"{', '.join(name for name in reasons if reasons[name] == reason)} {what}: {reason}")


def print_table(columns: Sequence[str | Column], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Wide enough for any table: a narrow terminal may wrap a line, but no figure is cut off.
    Console(width=200, markup=False, emoji=False, highlight=False).print(table)
