"""FP8 number lines."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from matplotlib.figure import Figure

from attnladder.plots.style import COLOURS, new_figure
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F64, FP8, float_dtype, short_name


def number_lines(formats: Sequence[str] = tuple(map(short_name, FP8))) -> Figure:
    """A tick for each positive finite value of each format."""
    subtitle = "A tick for each positive value. The short ones are subnormal."
    figure, axes = new_figure("The numbers in a byte", subtitle, 1.3 + 0.65 * len(formats))
    for row, name in enumerate(formats):
        dtype = float_dtype(name)
        if dtype not in FP8:
            raise ArgumentError(f"{name} is not an FP8 format")
        numbers = np.arange(1, 128, dtype=np.uint8).view(dtype).astype(F64)
        numbers = numbers[np.isfinite(numbers)]
        normal = numbers >= float(ml_dtypes.finfo(dtype).smallest_normal)  # type: ignore[no-untyped-call, unused-ignore]
        half = np.where(normal, 0.25, 0.12)
        colours = [COLOURS[0] if each else COLOURS[1] for each in normal]
        axes.vlines(numbers, row - half, row + half, colours, lw=0.7)
        least = f"$2^{{{np.log2(numbers[0]):.0f}}}$ "
        axes.text(numbers[0], row, least, ha="right", va="center", size="small")
        axes.text(numbers[-1], row, f" {numbers[-1]:g}", va="center", size="small")
    axes.set_xscale("log", base=2)
    axes.set_yticks(range(len(formats)), formats)
    axes.set_ylim(len(formats) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.grid(False, axis="y")
    return figure
