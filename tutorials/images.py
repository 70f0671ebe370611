"""The docs' pictures of the course: `python -m attnladder.tutorials.images FOLDER`.

Each is the output of the notebook cell whose metadata has its name as `image`.
"""

import base64
from pathlib import Path
from typing import Any

import typer

from attnladder.reference.core.files import replacing
from attnladder.tutorials.running import NOTEBOOKS, execute


def named_images(executed: Any) -> dict[str, bytes]:
    return {
        f"{cell.metadata.image}.png": base64.b64decode(cell.outputs[-1].data["image/png"])
        for cell in executed.cells
        if "image" in cell.metadata
    }


def draw(folder: Path) -> None:
    """Run the notebooks that have such cells, and save their pictures."""
    for notebook in NOTEBOOKS:
        if '"image":' in notebook.read_text("utf-8"):
            for name, image in named_images(execute(notebook)).items():
                with replacing(folder / name, ".png") as draft:
                    draft.write_bytes(image)
                print(folder / name)


if __name__ == "__main__":
    typer.run(draw)
