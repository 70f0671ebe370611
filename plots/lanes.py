"""The figures of `attnladder layout`: matrices with a lane's number in each cell."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from attnladder.plots.style import COLOURS, MUTED, Picture
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.files import replacing
from attnladder.reference.core.formats import Array
from attnladder.reference.lanes.chaining import Chain
from attnladder.reference.lanes.display import groups

FILE_TYPES = ".png", ".svg", ".pdf"
CELL_INCHES = 0.19
GROUP_COLOURS = to_rgba_array([COLOURS[index] for index in (0, 2, 3, 4)])


class Panel(NamedTuple):
    title: str
    lanes: Array  # the lane of each element
    axes: tuple[str, str]  # what its rows and columns count
    marked: Array | None = None


def operands(instruction: str, panels: Sequence[Panel], lane: int | None = None) -> Figure:
    note = "Each cell gives the lane that holds the element."
    if lane is not None:
        panels = [panel._replace(marked=panel.lanes == lane) for panel in panels]
        note += f" Dark: lane {lane}."
    return _figure(instruction, note, panels, stacked=False)


def chained(first: str, chains: Mapping[str, Chain]) -> Figure:
    """P as the first product leaves it, then as each choice of second product needs it."""
    axes = "query", "key"
    held_by = next(iter(chains.values())).held_by
    panels = [Panel(f"Held after\n{first}", held_by, axes)]
    for second, link in chains.items():
        title = f"Needed by {second}\n{link.moved} of {held_by.size} values change lane"
        panels.append(Panel(title, link.needed_by, axes, link.needed_by != held_by))
    note = "Each cell gives a lane. Dark: the value must come from another lane."
    queries, keys = held_by.shape
    return _figure("P between the two products", note, panels, stacked=keys > queries)


def save(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in FILE_TYPES:
        raise ArgumentError(f"cannot write {path}: the name must end in {', '.join(FILE_TYPES)}")
    with replacing(path, path.suffix) as draft:
        figure.savefig(draft, bbox_inches="tight")


def _figure(title: str, note: str, panels: Sequence[Panel], *, stacked: bool) -> Figure:
    """The panels in one column or one row, with cells of one size throughout."""
    heights, widths = CELL_INCHES * np.array([panel.lanes.shape for panel in panels]).T
    if stacked:
        size = widths.max() + 0.7, (heights + 1).sum() + 0.6
        grid = {"nrows": len(panels), "height_ratios": heights}
    else:
        size = (widths + 0.7).sum(), heights.max() + 1.9
        grid = {"ncols": len(panels), "width_ratios": widths}
    figure = Picture(title, size, dpi=110)
    figure.supxlabel(f"\n{note}", fontsize="small", color=MUTED)
    places = figure.add_gridspec(**grid)
    for index, panel in enumerate(panels):
        _draw(figure.add_subplot(places[index], anchor="N"), panel)
    return figure


def _draw(axes: Axes, panel: Panel) -> None:
    # Colour only repeats what the numbers say, and a mark shows in grey too.
    marked = np.zeros(panel.lanes.shape, bool) if panel.marked is None else panel.marked
    colours = GROUP_COLOURS[groups(panel.lanes)]
    colours[marked, :3] *= 0.6
    colours[~marked, 3] = 0.3
    axes.pcolormesh(*map(np.arange, panel.lanes.T.shape), colours, edgecolor="white", lw=0.3)
    for (row, column), lane in np.ndenumerate(panel.lanes):
        ink = "white" if marked[row, column] else "black"
        axes.text(column, row, str(lane), size=6.5, color=ink, ha="center", va="center_baseline")
    rows, columns = panel.lanes.shape
    axes.set(xticks=range(0, columns, 4), yticks=range(0, rows, 4), aspect="equal")
    axes.set(ylabel=panel.axes[0], xlabel=panel.axes[1], frame_on=False)
    axes.set_title(panel.title, fontsize="small")
    axes.tick_params(length=0, labelsize="small")
    axes.invert_yaxis()
