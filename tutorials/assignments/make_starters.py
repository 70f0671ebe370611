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


def starter(solution: Path) -> str:
    def blank(solved: re.Match[str]) -> str:
        return "".join(f"{solved[1]}{line}\n" for line in _BLANKS[solution.suffix])

    return _SOLVED.sub(blank, solution.read_text("utf-8"))


if __name__ == "__main__":
    for path in FOLDER.glob("solutions/*.*"):
        with replacing(FOLDER / "starters" / path.name) as draft:
            draft.write_text(starter(path), "utf-8")
