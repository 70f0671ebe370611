"""Writes each starter from its solution.

Run it as `python -m attnladder.tutorials.assignments.make_starters`.
"""

import re
from pathlib import Path

from attnladder.reference.core.files import replacing
from attnladder.tutorials.assignments import FOLDER

_SOLVED = re.compile(r"(?ms)^( *)(?:#|//) solution begins\n.*?(?:#|//) solution ends\n")
# What stands in a solution's place. It has to compile, and to fail where it is called.
_BLANKS = {
    ".py": ["raise NotImplementedError"],
    ".pyx": ["raise NotImplementedError"],
    ".cu": ['assert(!"not written yet");'],
    ".hip": ['assert(!"not written yet");', "return {};"],
}
_TRITON_BLANK = ['tl.static_assert(False, "not written yet")']  # a kernel cannot raise


def starter(solution: Path) -> str:
    text = solution.read_text("utf-8")
    lines = _TRITON_BLANK if "@triton.jit" in text else _BLANKS[solution.suffix]

    def blank(solved: re.Match[str]) -> str:
        return "".join(f"{solved[1]}{line}\n" for line in lines)

    return _SOLVED.sub(blank, text)


if __name__ == "__main__":
    for path in FOLDER.glob("solutions/*.*"):
        with replacing(FOLDER / "starters" / path.name) as draft:
            draft.write_text(starter(path), "utf-8")
