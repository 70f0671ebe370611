"""Tables of lanes, as a notebook shows them."""

import numpy as np

from attnladder.reference.core.formats import Array

AXES = {"A": ("m", "k"), "B": ("k", "n"), "D": ("m", "n")}
MOST_GROUPS = 4
_CELL = "padding:0 3px;text-align:center"


def groups(lanes: Array) -> Array:
    """Two or four lanes share each row, or else each column. Number them within it, from 0."""
    if len(set(lanes[0])) > MOST_GROUPS:
        return groups(lanes.T).T
    return np.array([np.unique(row, return_inverse=True)[1] for row in lanes])


def html_table(caption: str, lanes: Array, axes: tuple[str, str]) -> str:
    """The lane of each element. The greys are translucent, so they suit a dark theme too."""
    corner = "\\".join(axes)
    rows = ["".join(f'<th style="{_CELL}">{x}</th>' for x in (corner, *range(lanes.shape[1])))]
    for index, (row, shades) in enumerate(zip(lanes, groups(lanes), strict=True)):
        cells = (
            f'<td style="{_CELL};background:rgba(128,128,128,{0.18 * shade:.2f})">{lane}</td>'
            for lane, shade in zip(row, shades, strict=True)
        )
        rows.append(f'<th style="{_CELL}">{index}</th>{"".join(cells)}')
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return (
        '<table style="display:inline-table;vertical-align:top;margin-right:2em;font-size:11px">'
        f'<caption style="caption-side:top">{caption}</caption>{body}</table>'
    )
