"""Finding the notebooks, running them without a browser, and starting the ranks of a ring."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from attnladder.tutorials.grader.child.drivers.ring import LOCAL_ONLY, launcher

__all__ = ["mpiexec"]

NOTEBOOKS = sorted((Path(__file__).parent / "notebooks").glob("*.ipynb"))


def execute(notebook: Path) -> Any:
    """The notebook with its outputs, run in its own folder. The file is left as it is."""
    import nbclient
    import nbformat

    cells = nbformat.read(notebook, as_version=4)
    return nbclient.execute(cells, cwd=str(notebook.parent), timeout=300)


def mpiexec(ranks: int, script: Path) -> None:
    """Does `mpiexec -n RANKS python SCRIPT` on this machine, in the script's folder."""
    program = launcher()
    if program is None:
        raise ImportError("MPI is not installed: pip install 'attnladder[mpi]'")
    command = program, "-n", str(ranks), sys.executable, script.name
    subprocess.run(command, cwd=script.parent, env=os.environ | LOCAL_ONLY, check=True)
