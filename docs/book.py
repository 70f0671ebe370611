"""Build the docs and the executed notebooks into a static site: `make book`.

The pages are gathered as a student has them, so the solutions are not among them. A link to a
source file becomes a download.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import typer

from attnladder.tutorials.handing_out import hand_out
from attnladder.tutorials.interactive import WIDGET
from attnladder.tutorials.running import execute

ROOT = Path(__file__).parents[1]
SETTINGS = {
    "project": "attnladder",
    "html_title": "attnladder",
    "html_theme": "furo",
    "html_show_copyright": False,
    "extensions": ["myst_nb"],
    "myst_enable_extensions": ["dollarmath"],
    "myst_heading_anchors": 3,
    "nb_execution_mode": "off",
    "nb_merge_streams": True,
    "suppress_warnings": ["misc.highlighting_failure"],  # Pygments does not know MLIR
}


def contents(caption: str, pages: Iterable[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def gather(source: Path) -> None:
    """Lay out the pages, so that the links between them lead where they do in a checkout."""
    hand_out(source / "tutorials")
    for folder in "plots/images", "reference", "optimized":
        shutil.copytree(ROOT / folder, source / folder)
    shutil.copy(ROOT / "LICENSE", source)
    (source / "docs").mkdir()
    for page in ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md"):
        text = page.read_text("utf-8").replace("assignments/handouts/", "assignments/")
        text = text.replace("../README.md", "../index.md")
        (source / page.relative_to(ROOT)).write_text(text, "utf-8")

    first = (source / "README.md").rename(source / "index.md")
    course = (source / "docs/course.md").read_text("utf-8")
    listed = first.read_text("utf-8").partition("## Pages")[2]
    with first.open("a", encoding="utf-8") as page_text:
        for caption, pages in {
            "The course": ["tutorials/start_here", *re.findall(r"(tutorials/\S+)\.ipynb", course)],
            "Assignments": re.findall(r"(tutorials/assignments/\w+)\.md", course),
            "The manual": re.findall(r"\(([\w/-]+)\.md\)", listed),
        }.items():
            page_text.write(contents(caption, pages))
    (source / "conf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in SETTINGS.items()))


def fill_with_outputs(notebook: Path) -> None:
    executed = execute(notebook)
    executed.metadata.pop("widgets", None)  # a slider needs Python, so the site shows its picture
    for cell in executed.cells:
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)
    notebook.write_text(json.dumps(executed), "utf-8")


def build(site: Path, run_notebooks: bool = True) -> None:
    """It fails on any warning, such as one of a link that leads nowhere."""
    from sphinx.cmd.build import build_main

    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "source")
        gather(source)
        for notebook in sorted(source.glob("tutorials/notebooks/*.ipynb")) if run_notebooks else ():
            print("running", notebook.name, flush=True)
            fill_with_outputs(notebook)
        raise typer.Exit(build_main(["-q", "-W", "-d", f"{name}/trees", str(source), str(site)]))


if __name__ == "__main__":
    typer.run(build)
