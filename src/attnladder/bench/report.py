"""Measurements as tables and as figures."""

from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from attnladder.bench.measure import OURS, Measurement
from attnladder.bench.peers import EVERY_PEER, PACKED
from attnladder.reference.core.files import replacing

Results = dict[str, list[Measurement]]  # "cases", and perhaps "rungs" and "tiles"
_PEERS = EVERY_PEER | PACKED


def print_tables(results: Results, hardware: str) -> None:
    console = Console(highlight=False, markup=False)
    console.print(hardware)
    if ceilings := _ceilings(results["cases"]):
        console.print(
            f"Ceilings: {ceilings['fma'] / 1e9:.0f} GFLOP/s of f32 FMA, "
            f"{ceilings['read'] / 1e9:.1f} GB/s of reads from memory"
        )
    console.print(_table(results["cases"]))
    console.print("2.00x: cpu is twice as fast. Ratios are medians over paired rounds.")

    missing = {name: why for each in results["cases"] for name, why in each.missing.items()}
    for name, why in missing.items():
        console.print(f"Left out {name} ({why}): pip install 'attnladder[bench]'")
    for each in (each for group in results.values() for each in group):
        for name, fault in each.wrong.items():
            console.print(f"WRONG, so not timed: {name} on {each.case}: {fault}", style="red")


def print_gpu_tables(results: dict[str, Any]) -> None:
    """What `gpu.measure` returns, as a table for each case."""
    console = Console(highlight=False, markup=False)
    console.print(f"{results['gpu']}, PyTorch {results['torch']}, cuDNN {results['cudnn']}")
    for case, contenders in results["cases"].items():
        timed = {name: figures for name, figures in contenders.items() if "wrong" not in figures}
        columns = list(dict.fromkeys(column for figures in timed.values() for column in figures))
        table = Table(case, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in columns:
            table.add_column(column, justify="right")
        for name, figures in timed.items():
            table.add_row(name, *(f"{figures[x]:.2f}" if x in figures else "" for x in columns))
        console.print(table)
        for name in [name for name in contenders if name not in timed]:
            console.print(f"WRONG, so not timed: {name}: {contenders[name]['wrong']}", style="red")


def _table(measurements: list[Measurement]) -> Table:
    rows = [_cells(each) for each in measurements]
    order = ["ms", "GFLOP/s", "of FMA", "of reads", *_PEERS, "against itself"]
    columns = [column for column in order if any(column in row for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("case", no_wrap=True)
    for column in columns:
        table.add_column(column.replace(" ", "\n"), justify="right")
    for each, row in zip(measurements, rows, strict=True):
        table.add_row(each.case, *(row.get(column, "") for column in columns))
    return table


def _cells(measured: Measurement) -> dict[str, str]:
    if OURS in measured.wrong:
        return {"ms": "WRONG"}
    seconds = measured.seconds[OURS]
    cells = {"ms": f"{seconds * 1e3:.3f}", "GFLOP/s": f"{measured.flops / seconds / 1e9:.1f}"}
    if measured.share:
        cells["of FMA"] = f"{measured.share['fma']:.0%}"
        cells["of reads"] = f"{measured.share['read']:.0%}"
    verdicts = {name: f"{ratio:#.3g}x" for name, ratio in measured.speedup.items()}
    for name, verdict in (verdicts | dict.fromkeys(measured.wrong, "WRONG")).items():
        cells[name if name in _PEERS else "against itself"] = verdict
    return cells


def _ceilings(measurements: list[Measurement]) -> dict[str, float]:
    probed = [each.ceilings for each in measurements if each.ceilings]
    return {name: median(each[name] for each in probed) for name in probed[0]} if probed else {}


def _gflops(measured: Measurement) -> dict[str, float]:
    return {name: measured.flops / seconds / 1e9 for name, seconds in measured.seconds.items()}


def draw(results: Results, hardware: str, folder: Path) -> None:
    from attnladder.plots import speed

    by_tile_size = {
        each.case: {int(size): rate for size, rate in _gflops(each).items()}
        for each in results["tiles"]
    }
    figures = {
        "rungs": speed.rungs(_gflops(results["rungs"][0]), hardware),
        "tile-size": speed.tile_sizes(by_tile_size, hardware),
    }
    if ceilings := _ceilings(results["cases"]):
        points = [
            speed.RooflineCase(each.case, each.flops / each.bytes, _gflops(each))
            for each in results["cases"]
            if each.ceilings
        ]
        figures["roofline"] = speed.roofline(
            points, ceilings["fma"] / 1e9, ceilings["read"] / 1e9, hardware
        )
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png", ".png") as draft:
            figure.savefig(draft)
