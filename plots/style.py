"""The look that every figure shares."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
COLOURS = ("#0072B2", "#D55E00", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
MARKERS = ("o", "s", "D", "^", "v", "P", "X")
MUTED = "#666666"


def new_figure(title: str, subtitle: str, height: float = 4.2) -> tuple[Figure, Axes]:
    """A figure made without pyplot, so it needs no display and leaves no global state."""
    figure = Figure(figsize=(7.2, height), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    figure.suptitle(title, fontweight="bold")
    axes.set_title(subtitle, fontsize="small", color=MUTED)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#E6E6E6")
    axes.set_axisbelow(True)
    return figure, axes
