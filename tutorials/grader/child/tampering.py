"""Changing an array while a student's function runs, which shows when it is read.

NumPy has too many ways to read an array for a subclass to count them all. But a value that is
changed at some moment can affect the result only if it is read after that.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


@contextmanager
def changing(
    file: Path, row: NDArray[Any], values: NDArray[Any], after_lines: int
) -> Iterator[dict[str, int]]:
    """`row` takes `values` once so many lines of `file` have run. Gives the count of `lines`."""
    original, counts = row.copy(), {"lines": 0}

    def trace(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != str(file):
            return None
        if event == "line":
            if counts["lines"] == after_lines:
                row[...] = values
            counts["lines"] += 1
        return trace

    sys.settrace(trace)
    try:
        yield counts
    finally:
        sys.settrace(None)
        row[...] = original
