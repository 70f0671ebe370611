"""The whole text of a kernel: its settings, then its file with every `#include` followed.

A compiler could follow them itself. But CuPy's cache and the emulator's know a kernel by its text
alone, and so would miss a change to a header.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from attnladder.reference.core.formats import F32, short_name
from attnladder.reference.problem import Problem

_HERE = Path(__file__).parent


def text(file: str, settings: Mapping[str, object] | None = None) -> str:
    """`file` is relative to this folder, and each setting becomes a macro."""
    macros = (f"#define {name} {value}\n" for name, value in (settings or {}).items())
    return "".join(macros) + _with_its_headers(file)


def format_settings(problem: Problem) -> dict[str, str]:
    """For a kernel that is built for one set of formats. Q has that of the matrix instruction."""
    formats = {"operand": problem.q.dtype, "k": problem.k.dtype, "v": problem.v.dtype}
    formats |= {
        "out": problem.out_dtype,
        "bias": F32 if problem.bias is None else problem.bias.dtype,
    }
    return {f"{name.upper()}_FORMAT": short_name(dtype).upper() for name, dtype in formats.items()}


@cache
def _with_its_headers(file: str) -> str:
    return "".join(_lines(_HERE / file, included=set()))


def _lines(path: Path, included: set[Path]) -> Iterator[str]:
    """`#line` keeps each file's own name and line numbers in a compiler's messages."""
    included.add(path)
    yield f'#line 1 "{path.name}"\n'
    for number, line in enumerate(path.read_text("utf-8").splitlines(keepends=True), start=1):
        if include := re.match(r'#include "(.+)"', line):
            header = Path(os.path.normpath(path.parent / include[1]))
            if header not in included:
                yield from _lines(header, included)
            yield f'#line {number + 1} "{path.name}"\n'
        else:
            yield "\n" if line.startswith("#pragma once") else line
