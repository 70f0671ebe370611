"""Writing the course into a student's folder, without touching anything that is there."""

import os
from pathlib import Path
from typing import NamedTuple

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.files import replacing
from attnladder.tutorials.assignments import files_to_hand_out
from attnladder.tutorials.running import NOTEBOOKS

FIRST_PAGE = "start_here.ipynb"  # JupyterLab would open a Markdown file as raw text

# The first code cell of every notebook. It never asks an index for the bare name, which anyone
# could have taken there.
FIRST_CELL = """\
# This installs attnladder where it is missing, as on Colab. Elsewhere it does nothing.
import importlib.util
from pathlib import Path

SOURCE = ""  # the address of its sdist, wheel or repository; or upload the file to this folder
if importlib.util.find_spec("attnladder") is None:
    source = SOURCE or next((x.resolve().as_uri() for x in Path().glob("attnladder-*.*.*.*")), "")
    assert source, "Set SOURCE, or upload the attnladder-*.tar.gz that came with the course."
    %pip install --quiet "attnladder[{extras}] @ {{source}}"
    importlib.invalidate_caches()"""


class Outcome(NamedTuple):
    written: list[str]
    unchanged: list[str]  # there already, and the same as ours
    kept: list[str]  # there already, and different


def first_cell(extras: str = "notebooks") -> str:
    """`extras` are those of the package that the notebook needs, such as "notebooks,triton"."""
    return FIRST_CELL.format(extras=extras)


def course_files() -> dict[str, bytes]:
    """The content for each path in a student's folder."""
    return {
        FIRST_PAGE: Path(__file__).with_name(FIRST_PAGE).read_bytes(),
        **{f"notebooks/{path.name}": path.read_bytes() for path in NOTEBOOKS},
        **{f"assignments/{name}": content for name, content in files_to_hand_out().items()},
    }


def hand_out(folder: Path) -> Outcome:
    files = course_files()
    for each in dict.fromkeys((folder / name).parent for name in files):
        try:
            each.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise ArgumentError(f"cannot make the folder {each}: a file is in the way") from None
    outcome = Outcome([], [], [])
    for name, content in files.items():
        path = folder / name
        if not os.path.lexists(path):  # even a broken link is the student's
            with replacing(path) as draft:
                draft.write_bytes(content)
            outcome.written.append(name)
        elif path.is_file() and path.read_bytes() == content:
            outcome.unchanged.append(name)
        else:
            outcome.kept.append(name)
    return outcome
