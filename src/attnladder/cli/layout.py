"""`attnladder layout`"""

from collections.abc import Iterable
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from attnladder.cli import common
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array
from attnladder.reference.lanes.chaining import Chain, chain
from attnladder.reference.lanes.display import AXES
from attnladder.reference.lanes.instructions import INSTRUCTIONS, Instruction, Layout


def layout(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[INSTRUCTION]", help="Its name, or the start of it. Default: list them all."
        ),
    ] = None,
    operand: Annotated[str | None, typer.Option(help="A, B or D. Default: all three.")] = None,
    lane: Annotated[
        int | None, typer.Option(help="List this lane's elements, in the order of its registers.")
    ] = None,
    chained: Annotated[
        bool,
        typer.Option("--chain", help="Show how P gets from the first product to the second."),
    ] = False,
    then: Annotated[
        str | None,
        typer.Option(metavar="INSTRUCTION", help="As --chain, with this for the second product."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
    ] = None,
    as_json: common.AsJson = False,
) -> None:
    """Show which lane holds which element of a matrix instruction's operands."""
    chained = chained or then is not None
    selects = operand is not None or lane is not None
    if name is None:
        if chained or selects or plot is not None:
            raise ArgumentError("name an instruction; `attnladder layout` lists them")
        _list_instructions(as_json)
        return
    if plot is not None and find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib: pip install 'attnladder[plots]'")
    if chained and selects:
        raise ArgumentError(
            "--operand and --lane show one product; drop them, or --chain and --then"
        )
    if chained:
        _show_chains(_named(name), _named(name if then is None else then), plot, as_json)
    else:
        _show_operands(_named(name), operand, lane, plot, as_json)


def _named(name: str) -> Instruction:
    matches = [each for each in INSTRUCTIONS if each.lower().startswith(name.lower())]
    # f16 and bf16 are laid out alike, so a name need not say which.
    if len({each.replace("BF16", "F16") for each in matches}) == 1:
        return INSTRUCTIONS[matches[0]]
    problem = "fits several instructions" if matches else "is no instruction"
    raise ArgumentError(f"{name!r} {problem}; choose from {', '.join(matches or INSTRUCTIONS)}")


def _list_instructions(as_json: bool) -> None:
    rows = []
    for each in INSTRUCTIONS.values():
        link = chain(each, each)
        rows.append((each.name, each.d.lanes, each.mnemonic, link.moved, link.held_by.size))
    if as_json:
        keys = "instruction", "lanes", "mnemonic", "moved", "values"
        common.print_json([dict(zip(keys, row, strict=True)) for row in rows])
    else:
        columns = "instruction", "lanes", "runs as", "P changing lane", "out of"
        common.print_table(columns, (list(map(str, row)) for row in rows))


def _show_operands(
    instruction: Instruction, only: str | None, lane: int | None, plot: Path | None, as_json: bool
) -> None:
    operands = _operands(instruction, only)
    if lane is not None and not 0 <= lane < instruction.d.lanes:
        last = instruction.d.lanes - 1
        raise ArgumentError(f"--lane is {lane}, but {instruction.name} has lanes 0 to {last}")
    if plot is not None:
        from attnladder.plots import lanes

        panels = [lanes.Panel(key, each.owners[0], AXES[key]) for key, each in operands.items()]
        lanes.save(lanes.operands(instruction.name, panels, lane), plot)

    if as_json:
        described = {key: _describe(each, lane) for key, each in operands.items()}
        common.print_json({"instruction": instruction.name, "operands": described})
        return
    print(f"{instruction.name}: D = A @ B + C, with C laid out as D")
    for key, each in operands.items():
        if lane is None:
            print(f"\n{key}: the lane that holds each element")
            _print_grid(each.owners[0], AXES[key])
        else:
            places = " ".join(f"({row},{column})" for row, column in _held(each, lane))
            print(f"lane {lane} holds {key}({','.join(AXES[key])}) at {places}")


def _operands(instruction: Instruction, only: str | None) -> dict[str, Layout]:
    in_lanes = instruction.operands
    if only is None:
        return in_lanes
    key = "D" if only.upper() == "C" else only.upper()
    if key not in AXES:
        raise ArgumentError(f"--operand is {only!r}; choose A, B or D")
    if key not in in_lanes:
        raise ArgumentError(f"no lane holds {key}: {instruction.name} reads it from shared memory")
    return {key: in_lanes[key]}


def _held(operand: Layout, lane: int) -> list[tuple[int, int]]:
    rows, columns = operand.coordinates
    return list(zip(rows[lane].tolist(), columns[lane].tolist(), strict=True))


def _describe(operand: Layout, lane: int | None) -> dict[str, Any]:
    if lane is not None:
        return {"lane": lane, "holds": _held(operand, lane)}
    lanes, elements = operand.owners
    return {"lanes": lanes.tolist(), "elements": elements.tolist()}


def _show_chains(first: Instruction, second: Instruction, plot: Path | None, as_json: bool) -> None:
    # The same hardware instruction, without the virtual layout and with it.
    chains = {
        each.name: chain(first, each)
        for each in INSTRUCTIONS.values()
        if (each.mnemonic, each.dtype) == (second.mnemonic, second.dtype)
    }
    if plot is not None:
        from attnladder.plots import lanes

        lanes.save(lanes.chained(first.name, chains), plot)

    if as_json:
        common.print_json([_describe_chain(first.name, *each) for each in chains.items()])
        return
    print(f"The lane that holds each value of P after {first.name}")
    _print_grid(chains[second.name].held_by, ("query", "key"))
    for name, link in chains.items():
        print(f"\nThe lane in which {name} needs it")
        _print_grid(link.needed_by, ("query", "key"))
        print(f"{link.moved} of {link.held_by.size} values change lane.")
        if link.key_order is None:
            print("No order of the keys avoids that.")
        elif link.moved:
            print(f"None would with the keys in the order {_as_runs(link.key_order)}.")


def _describe_chain(first: str, second: str, link: Chain) -> dict[str, Any]:
    return {
        "first": first,
        "second": second,
        "moved": link.moved,
        "values": link.held_by.size,
        "key_order": link.key_order,
        "held_by": link.held_by.tolist(),
        "needed_by": link.needed_by.tolist(),
    }


def _print_grid(lanes: Array, axes: tuple[str, str]) -> None:
    corner = "\\".join(axes)
    width = len(str(lanes.max())) + 1
    print(corner, "|" + "".join(f"{column:{width}}" for column in range(lanes.shape[1])))
    print("-" * len(corner) + "-+" + "-" * width * lanes.shape[1])
    for index, row in enumerate(lanes):
        print(f"{index:{len(corner)}}", "|" + "".join(f"{lane:{width}}" for lane in row))


def _as_runs(keys: Iterable[int]) -> str:
    """0, 1, 2, 3, 16, 17 becomes "0-3, 16-17"."""
    groups = groupby(enumerate(keys), lambda pair: pair[1] - pair[0])
    runs = [[key for _, key in run] for _, run in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" for run in runs)
