"""Matrices of queries by keys: their values, their masks, and the tiles that a kernel skips."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from attnladder.plots.style import COLOURS, FAINT, MUTED, SHADES, WIDTH, new_panels
from attnladder.reference.core.formats import F64, Array

SKIPPED, HIDDEN, SEEN = range(3)
MOST_CELLS_OUTLINED = 48  # along a side


def values(title: str, matrices: Mapping[str, Array], columns: int = 2) -> Figure:
    """Each matrix in shades. What is not finite, such as a masked score, is left white."""
    figure, panels = _panels(title, matrices, columns, margin=1.2)
    for axes, matrix in zip(panels, matrices.values(), strict=True):
        image = axes.imshow(matrix.astype(F64), colormaps[SHADES].with_extremes(bad="white"))
        bar = figure.colorbar(image, axes.inset_axes((1.03, 0, 0.035, 1)))
        bar.ax.tick_params(labelsize="x-small")
    return figure


def masks(
    title: str, keeps: Mapping[str, Array], tile: tuple[int, int] | None = None, columns: int = 2
) -> Figure:
    """Boolean masks. Given a `tile` of (queries, keys), it marks the tiles with nothing to do."""
    figure, panels = _panels(title, keeps, columns, margin=0.6)
    colours = {SKIPPED: "white", HIDDEN: COLOURS[2] if tile else FAINT, SEEN: COLOURS[0]}
    for axes, keep in zip(panels, keeps.values(), strict=True):
        kinds = np.where(keep, SEEN, HIDDEN)
        if tile:
            needed = _needed_tiles(keep, tile)
            query, key = np.indices(keep.shape)
            kinds[~needed[query // tile[0], key // tile[1]]] = SKIPPED
            count = f"{(~needed).sum()} of {needed.size} tiles skipped"
            axes.title.set_text(f"{axes.get_title()}\n{count}")
        axes.imshow(kinds, ListedColormap(list(colours.values())), vmin=SKIPPED, vmax=SEEN)
        if max(keep.shape) <= MOST_CELLS_OUTLINED:
            _rule(axes, keep.shape, (1, 1), "white")
        if tile:
            _rule(axes, keep.shape, tile, "black")
    labels = {SEEN: "seen", HIDDEN: "hidden"}
    if tile:
        labels |= {HIDDEN: "computed, then hidden", SKIPPED: "skipped"}
    legend = [Patch(fc=colours[kind], ec=MUTED, label=label) for kind, label in labels.items()]
    figure.legend(handles=legend, frameon=False, loc="outside lower center", ncols=len(legend))
    return figure


def _needed_tiles(keep: Array, tile: tuple[int, int]) -> Array:
    for axis, size in enumerate(tile):
        keep = np.logical_or.reduceat(keep, range(0, keep.shape[axis], size), axis)
    return keep


def _rule(axes: Axes, shape: tuple[int, ...], step: tuple[int, int], colour: str) -> None:
    rows, keys = (np.r_[0:size:each, size] - 0.5 for size, each in zip(shape, step, strict=True))
    axes.hlines(rows, keys[0], keys[-1], colour, lw=0.6, clip_on=False)
    axes.vlines(keys, rows[0], rows[-1], colour, lw=0.6, clip_on=False)


def _panels(
    title: str, matrices: Mapping[str, Array], columns: int, margin: float
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(matrices))
    aspect = max(each.shape[0] / each.shape[1] for each in matrices.values())
    row_height = min((WIDTH / columns - margin) * aspect, 3) + 0.9
    height = row_height * -(-len(matrices) // columns) + 0.7
    figure, panels = new_panels(title, list(matrices), height, columns, grid=False)
    for axes in panels:
        axes.set(xlabel="key", ylabel="query", frame_on=False)
        axes.tick_params(length=0, labelsize="small")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    return figure, panels
