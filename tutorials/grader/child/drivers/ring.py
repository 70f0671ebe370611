"""Starts the ranks of a ring as real processes, and collects what each of them did."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .. import wire
from ..failures import Missing

# Shared memory alone: no rank opens a socket, so no firewall asks and no host name is looked up.
LOCAL_ONLY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


def launcher() -> str | None:
    """The `mpich` wheel's `mpiexec` that forks its ranks on this machine, if all is installed."""
    try:
        found = [file for file in files("mpich") or () if file.name == "mpiexec.gforker"]
    except PackageNotFoundError:
        return None
    return str(found[0].locate()) if found and find_spec("mpi4py") else None


def run_ranks(_: Any, *, jobs: list[list[dict[str, Any]]]) -> list[Any]:
    """`jobs[rank]` are that rank's calls. Returns each rank's list of results."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        np.zeros((len(jobs), 2), np.int64).tofile(folder / "progress")
        for rank, calls in enumerate(jobs):
            (folder / f"{rank}.in").write_bytes(wire.encode({"calls": calls}))
        program = (
            sys.executable,
            "-m",
            f"{__package__}.rank",
            Path("ring_attention.py").resolve(),
            folder,
        )
        done = subprocess.run(
            list(map(str, (launcher(), "-n", len(jobs), *program))),
            cwd=Path(__file__).parents[2],
            env=os.environ | LOCAL_ONLY,
        )
        for failure in sorted(folder.glob("*.error")):
            raise Missing(failure.read_text("utf-8"))
        results = []
        for rank in range(len(jobs)):
            if not (path := folder / f"{rank}.out").exists():
                raise Missing(f"rank {rank} ended early, and mpiexec's status is {done.returncode}")
            with path.open("rb") as stream:
                results.append(wire.read(stream)["results"])
        return results
