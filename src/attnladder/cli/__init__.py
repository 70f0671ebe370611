"""The command line. Exit status: 0 fine, 1 a check failed, 2 bad input."""

import sys
from typing import Annotated

import typer

from attnladder import __version__
from attnladder.bench.command import bench
from attnladder.cli.check import check
from attnladder.cli.climb import climb
from attnladder.cli.compare import bisect, compare
from attnladder.cli.course import course
from attnladder.cli.grade import grade
from attnladder.cli.layout import layout
from attnladder.cli.opt import opt
from attnladder.cli.run import run
from attnladder.cli.rungs import rungs
from attnladder.emulator import CompileError, KernelFault
from attnladder.optimized.gpu.first_use import DeviceCheckError
from attnladder.reference.core.errors import AttnladderError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (climb, run, opt, compare, bisect, check, bench, rungs, layout, course, grade):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Attention from compiler IR down to GPU lanes, each rung checked against the one below."""


def main() -> None:
    try:
        app(prog_name="attnladder")
    except (KernelFault, CompileError, DeviceCheckError) as error:  # one of the kernels is wrong
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except (AttnladderError, OSError, MemoryError) as error:  # anything else is a bug: a traceback
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2)
