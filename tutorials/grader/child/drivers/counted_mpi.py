"""A real MPI communicator that counts its traffic, and names a deadlock rather than hanging."""

import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..libraries import Refused

PATIENCE = 300  # rounds in which every rank has looked for a message, and none has come


class Progress:
    """A row for each rank, in memory that all of them share: its polls, and its completed waits."""

    def __init__(self, table: NDArray[np.int64], rank: int) -> None:
        self._table, self._own = table, table[rank]

    def wait(self, is_done: Callable[[], Any]) -> None:
        """A slow rank does not poll, so rounds do not pass: load cannot look like a deadlock."""
        seen, rounds = self._table.copy(), 0
        while not is_done():
            self._own[0] += 1
            now = self._table.copy()
            if (now[:, 1] != seen[:, 1]).any():
                seen, rounds = now, 0
            elif (now[:, 0] > seen[:, 0]).all():
                seen, rounds = now, rounds + 1
            if rounds > PATIENCE:
                raise Refused(
                    "deadlock: every rank is waiting for another. A send may not end until its "
                    "receive has begun, and each receive needs a send with the same tag"
                )
            time.sleep(0.0005)  # MPI's own wait spins, and there may be more ranks than cores
        self._own[1] += 1


@dataclass
class Transfer:
    bytes: int
    to: int | None  # None for a receive
    is_open: bool = True
    scores_meanwhile: int = 0  # those computed between its start and the wait for it


class Request:
    """Takes the place of `MPI.Request`, so that the moment of each wait is known."""

    def __init__(self, real: Any, transfer: Transfer, progress: Progress, pickled: bool) -> None:
        self._real, self._transfer, self._progress = real, transfer, progress
        self._pickled, self._message = pickled, None

    def test(self, status: Any = None) -> tuple[bool, Any]:
        if self._transfer.is_open:
            if self._pickled:
                done, self._message = self._real.test(status)
            else:
                done = self._real.Test(status)
            self._transfer.is_open = not done
            if self._message is not None:
                self._transfer.bytes = _pickled_bytes(self._message)
        return not self._transfer.is_open, self._message

    def Test(self, status: Any = None) -> bool:
        return self.test(status)[0]

    def wait(self, status: Any = None) -> Any:
        self._progress.wait(lambda: self.Test(status))
        return self._message

    def Wait(self, status: Any = None) -> bool:
        self.wait(status)
        return True

    @staticmethod
    def waitall(requests: Sequence["Request"], statuses: Any = None) -> list[Any]:
        return [request.wait() for request in requests]

    @staticmethod
    def Waitall(requests: Sequence["Request"], statuses: Any = None) -> bool:
        return all(request.Wait() for request in requests)

    @staticmethod
    def Testall(requests: Sequence["Request"], statuses: Any = None) -> bool:
        return sum(request.Test() for request in requests) == len(requests)


class Comm:
    """mpi4py's point-to-point calls, under their own names.

    Every send is synchronous, as MPI may make any that is large. So a program that only works
    while its messages are small fails here too.
    """

    def __init__(self, real: Any, progress: Progress) -> None:
        self._real, self._progress = real, progress
        self.rank, self.size = real.rank, real.size
        self.transfers: list[Transfer] = []

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(MPI.Intracomm, name):
            raise Refused(f"it uses comm.{name}, but a ring has only sends and receives")
        raise AttributeError(f"comm has no attribute {name!r}")

    def Get_rank(self) -> int:
        return int(self.rank)

    def Get_size(self) -> int:
        return int(self.size)

    def Barrier(self) -> None:
        self._progress.wait(self._real.Ibarrier().Test)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return self._begin(self._real.Issend(buf, dest, tag), _buffer_bytes(buf), dest)

    def Irecv(self, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> Request:
        return self._begin(self._real.Irecv(buf, source, tag), _buffer_bytes(buf), None)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._begin(self._real.issend(obj, dest, tag), _pickled_bytes(obj), dest, True)

    def irecv(
        self, buf: Any = None, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG
    ) -> Request:
        return self._begin(self._real.irecv(buf, source, tag), 0, None, True)

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self.Isend(buf, dest, tag).wait()

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self.isend(obj, dest, tag).wait()

    def Recv(
        self, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None
    ) -> None:
        self.Irecv(buf, source, tag).wait(status)

    def recv(
        self,
        buf: Any = None,
        source: int = MPI.ANY_SOURCE,
        tag: int = MPI.ANY_TAG,
        status: Any = None,
    ) -> Any:
        self._progress.wait(lambda: self._real.Iprobe(source, tag))
        message = self._real.recv(buf, source, tag, status)
        self.transfers.append(Transfer(_pickled_bytes(message), None, is_open=False))
        return message

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = MPI.ANY_SOURCE,
        recvtag: int = MPI.ANY_TAG,
        status: Any = None,
    ) -> None:
        sending = self.Isend(sendbuf, dest, sendtag)
        self.Recv(recvbuf, source, recvtag, status)
        sending.wait()

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = MPI.ANY_SOURCE,
        recvtag: int = MPI.ANY_TAG,
        status: Any = None,
    ) -> Any:
        sending = self.isend(sendobj, dest, sendtag)
        message = self.recv(recvbuf, source, recvtag, status)
        sending.wait()
        return message

    def Sendrecv_replace(self, buf: Any, dest: int, *args: Any, **kwargs: Any) -> None:
        outgoing = _array(buf).copy(order="K")
        sendtag, *rest = args or (kwargs.pop("sendtag", 0),)
        self.Sendrecv(outgoing, dest, sendtag, buf, *rest, **kwargs)

    barrier, Issend, issend, Ssend, ssend = Barrier, Isend, isend, Send, send

    def _begin(self, real: Any, size: int, to: int | None, pickled: bool = False) -> Request:
        self.transfers.append(Transfer(size, to))
        return Request(real, self.transfers[-1], self._progress, pickled)


def _array(buf: Any) -> NDArray[Any]:
    """A buffer may be given as `[array, MPI.FLOAT]`."""
    return np.asarray(buf[0] if isinstance(buf, list | tuple) else buf)


def _buffer_bytes(buf: Any) -> int:
    return _array(buf).nbytes


def _pickled_bytes(message: Any) -> int:
    return len(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
