"""The online softmax at work on one row of scores."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from attnladder.plots.style import COLOURS, MUTED, new_panels
from attnladder.reference.core.formats import Array


def running(
    scores: Array, row_max: Sequence[float], row_sum: Sequence[float], block_kv: int
) -> Figure:
    """`row_max` and `row_sum` are as each tile of `block_kv` keys leaves them."""
    subtitles = "The max only rises.", "When it does, the sum so far shrinks to match."
    figure, (above, below) = new_panels("The running max and sum", subtitles, height=5.2)
    edges = np.r_[0 : len(scores) : block_kv, len(scores)] - 0.5

    above.plot(scores, ".", color=MUTED, label="score")
    above.stairs(row_max, edges, baseline=None, color=COLOURS[0], lw=2, label="row_max")
    above.set_ylabel("score")

    kept = np.r_[0, np.multiply(row_sum[:-1], np.exp(-np.diff(row_max)))]
    place = {"x": edges[:-1], "width": np.diff(edges), "align": "edge", "edgecolor": "white"}
    below.bar(**place, height=kept, color=COLOURS[0], label="earlier tiles, corrected")
    below.bar(**place, height=row_sum - kept, bottom=kept, color=COLOURS[2], label="this tile")
    below.set(xlabel="key", ylabel="row_sum")

    for axes in above, below:
        axes.set_xticks(edges[:: -(-len(edges) // 17)] + 0.5)
        axes.set_xlim(edges[0] - 0.5, edges[-1] + 0.5)
        axes.margins(y=0.25)
        axes.legend(frameon=False, loc="upper left", ncols=2, fontsize="small")
    below.set_ylim(0, 1.25 * max(row_sum))
    return figure
