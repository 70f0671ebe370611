"""One rank of a student's ring: `mpiexec -n 4 python -m child.drivers.rank FILE FOLDER`."""

import importlib.util
import os
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .. import wire
from ..failures import explain
from ..libraries import Refused, StandIn, replace_libraries
from .counted_mpi import Comm, Progress, Request

Array = NDArray[Any]


class Kernel:
    """`al.attention` for a few options. It counts the scores that skipping tiles would leave."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self.scores = self.most_held = 0

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        causal: bool = False,
        past_len: int | None = None,
        mask: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        self.most_held = max(self.most_held, tracemalloc.get_traced_memory()[0])
        if not q.ndim == k.ndim == v.ndim == 4:
            raise Refused("attention takes q, k and v with the axes (batch, heads, tokens, dim)")
        queries, keys = q.shape[2], k.shape[2]
        if causal and past_len is None and queries != keys:
            raise Refused(f"with {queries} queries and {keys} keys, causal needs past_len")
        seen = np.tri(queries, keys, (past_len or 0) if causal else keys, dtype=bool)
        count = len(q) * q.shape[1] * int(seen.sum())
        self.scores += count
        for transfer in self._comm.transfers:
            transfer.scores_meanwhile += count if transfer.is_open else 0

        scores = q.astype(float) @ k.swapaxes(2, 3) / q.shape[3] ** 0.5
        probs, lse = _softmax(np.where(seen if mask is None else seen & mask, scores, -np.inf), 3)
        out = (probs @ v).astype(np.float32)
        return (out, lse) if return_lse else out


def merge(parts: Any) -> tuple[Array, Array]:
    """`al.merge`, which cannot be imported beside a student's code."""
    outs, lses = map(np.stack, zip(*parts, strict=True))
    shares, lse = _softmax(lses.astype(float), 0)
    return (shares[..., None] * outs).sum(0).astype(np.float32), lse


def _softmax(scores: Array, axis: int) -> tuple[Array, Array]:
    top = np.nan_to_num(scores.max(axis, keepdims=True, initial=-np.inf), neginf=0)
    weights = np.exp(scores - top)
    total = weights.sum(axis, keepdims=True)
    lse = (top + np.log(total)).squeeze(axis)
    return weights / np.maximum(total, 1e-300), lse.astype(np.float32)


def call(function: Any, comm: Comm, operands: list[Array], causal: bool) -> dict[str, Any]:
    kernel, given = Kernel(comm), [array.copy() for array in operands]
    tracemalloc.start()
    with np.errstate(all="ignore"):
        out = function(comm, *given, causal, kernel, merge)
    tracemalloc.stop()
    if not all(map(np.array_equal, given, operands)):
        raise Refused("it changes q, k or v, which are its caller's: receive into other arrays")
    if any(each.to is None and each.is_open for each in comm.transfers):
        raise Refused("it begins a receive and never waits for it, so it may read half a block")
    sends = [each for each in comm.transfers if each.to is not None]
    return {
        "out": out,
        "scores": kernel.scores,
        "bytes_held": kernel.most_held,
        "bytes_sent": sum(each.bytes for each in sends),
        "sent_to": sorted({int(each.to or 0) for each in sends}),
        "transfers": [(each.bytes, each.scores_meanwhile) for each in comm.transfers],
    }


def load(file: Path) -> Any:
    """As in the grader's child, what a file defines before it raises is still graded."""
    replace_libraries()
    spec: Any = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    with suppress(BaseException):
        spec.loader.exec_module(module)
    StandIn.refusing = True
    return module


def main(file: Path, folder: Path) -> None:
    world = MPI.COMM_WORLD
    table = np.memmap(folder / "progress", np.int64).reshape(-1, 2)
    progress = Progress(np.asarray(table), world.rank)
    with (folder / f"{world.rank}.in").open("rb") as stream:
        calls = wire.read(stream)["calls"]
    # A ring for each call, so that a stray message cannot reach the next.
    rings = [world.Split(0 if each["operands"] else MPI.UNDEFINED) for each in calls]
    os.chdir(file.parent)
    vars(MPI).update(Request=Request, COMM_WORLD=MPI.COMM_SELF)  # all traffic goes through `comm`
    function, results, where = load(file).ring_attention, [], ""
    try:
        for each, ring in zip(calls, rings, strict=True):
            if each["operands"]:
                where = f"on rank {ring.rank} of {ring.size}, with causal={each['causal']}"
            results.append(each["operands"] and call(function, Comm(ring, progress), **each))
            progress.wait(world.Ibarrier().Test)
        (folder / f"{world.rank}.out").write_bytes(wire.encode({"results": results}))
    except KeyboardInterrupt:  # how mpiexec ends the others, once one rank has given its reason
        os._exit(1)
    except BaseException as error:
        said = explain(error, file)
        draft = folder / f"{world.rank}.draft"  # another rank may end us all in mid-write
        draft.write_text(said["error"] + ("" if said["says_all"] else f"\n{where}"), "utf-8")
        draft.rename(draft.with_suffix(".error"))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's notice would only bury the reason
        world.Abort(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
