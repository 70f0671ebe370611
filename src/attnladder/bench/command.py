"""The command `attnladder bench`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from attnladder.bench import cases, measure, peers, report
from attnladder.bench.cases import Case
from attnladder.bench.machine import Machine, processor_name
from attnladder.bench.measure import Measurement
from attnladder.optimized.cpu.isa import INSTRUCTION_SETS
from attnladder.optimized.cpu.tasks.pool import thread_limit
from attnladder.reference.core.errors import ArgumentError

TILE_SIZES = [8, 16, 32, 64, 128, 256]


def bench(
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="A case such as prefill, a family such as medium/, or a suite: main (the default),"
            " variants, sweep, backward, serving or bf16. May be repeated."
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For every contender. Default: what cpu would use.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 7,
    isa: Annotated[
        str, typer.Option(help=f"The microkernels to time: {', '.join(INSTRUCTION_SETS)}.")
    ] = INSTRUCTION_SETS[0],
    plots: Annotated[
        Path | None,
        typer.Option(help="Also time every rung and tile size, and draw figures in this folder."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Time the CUDA rungs instead, on cases of their own.")
    ] = False,
    emulator: Annotated[
        bool, typer.Option("--emulator", help="Time the emulator instead, on a teaching kernel.")
    ] = False,
) -> None:
    """Time the rung cpu beside PyTorch, ONNX Runtime and NumPy, after validating each."""
    if gpu and emulator:
        raise ArgumentError("give --gpu or --emulator, not both")
    if gpu or emulator:
        if case or threads or plots:
            other = "--gpu" if gpu else "--emulator"
            raise ArgumentError(
                f"--case, --threads and --plots are for the CPU, and not for {other}"
            )
        return _bench_gpu(rounds, as_json) if gpu else _bench_emulator(rounds, as_json)
    chosen = cases.select(case or ["main"])
    machine = _machine(threads, isa)
    steps = [("cases", each.name, partial(_run, each, machine, rounds)) for each in chosen]
    if plots is not None:
        _prepare_to_draw(plots)
        steps.append(("rungs", "rungs", partial(measure.every_rung, cases.LADDER, machine, rounds)))
        steps += [
            ("tiles", "tile sizes", partial(measure.tile_sizes, each, TILE_SIZES, machine, rounds))
            for each in cases.TILE_CASES
        ]
    results = _with_progress(steps)

    hardware = f"{processor_name()}, {machine.isa}, threads: {machine.threads}"
    if as_json:
        facts = {"processor": processor_name(), **asdict(machine), "rounds": rounds}
        measured = {kind: [asdict(each) for each in group] for kind, group in results.items()}
        print(json.dumps(facts | measured, indent=2))
    else:
        report.print_tables(results, hardware)
    if any(each.wrong for group in results.values() for each in group):
        raise typer.Exit(1)
    if plots is not None:
        report.draw(results, hardware, plots)


def _bench_gpu(rounds: int, as_json: bool) -> None:
    from attnladder.optimized.gpu.plans import GPU_RUNGS

    if reason := GPU_RUNGS["cuda-mma"].why_not_on_device():
        raise ArgumentError(f"--gpu cannot time cuda-mma here: {reason}")
    if find_spec("torch") is None:
        raise ArgumentError("--gpu needs PyTorch for CUDA: pip install 'attnladder[bench]'")
    from attnladder.bench import gpu

    results = gpu.measure(GPU_RUNGS, rounds=rounds)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        report.print_gpu_tables(results)
    if gpu.any_is_wrong(results):
        raise typer.Exit(1)


def _bench_emulator(rounds: int, as_json: bool) -> None:
    from attnladder.bench import emulator

    seconds = emulator.measure(rounds)
    if as_json:
        print(json.dumps({"processor": processor_name(), "seconds": seconds}, indent=2))
        return
    print(f"{emulator.PROBLEM}, on {processor_name()}")
    for name, each in seconds.items():
        print(f"{name:<30}{each:6.2f} s")


def _machine(threads: int | None, isa: str) -> Machine:
    if isa not in INSTRUCTION_SETS:
        raise ArgumentError(f"--isa is {isa!r}; this processor runs {', '.join(INSTRUCTION_SETS)}")
    usable = thread_limit(threads)
    if threads is not None and threads > usable:
        raise ArgumentError(f"--threads is {threads}, but this process may use only {usable} CPUs")
    return Machine(usable, isa)


def _prepare_to_draw(folder: Path) -> None:
    """Fail now, and not after minutes of timing."""
    if find_spec("matplotlib") is None:
        raise ArgumentError("--plots needs matplotlib: pip install 'attnladder[plots]'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"--plots cannot use the folder {folder}: {error.strerror}") from None


def _run(case: Case, machine: Machine, rounds: int) -> Measurement:
    if case.backward:
        return measure.backward_against_pytorch(case, machine, rounds)
    is_main = case in cases.SUITES["main"]
    rivals = peers.EVERY_PEER if is_main else peers.PYTORCH
    if case.sequences or case.latent_dim:
        rivals = peers.PACKED if case.sequences else peers.LATENT
    return measure.against_peers(case, rivals, machine, rounds, ceilings=is_main)


def _with_progress(
    steps: Sequence[tuple[str, str, Callable[[], Measurement]]],
) -> dict[str, list[Measurement]]:
    results: dict[str, list[Measurement]] = {}
    console = Console(stderr=True)
    # No refreshing in the background: that thread would compete with the ones being timed.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=len(steps))
        for done, (kind, label, step) in enumerate(steps):
            progress.update(bar, description=label, completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(steps)} {label}")
            results.setdefault(kind, []).append(step())
    return results
