"""Running a kernel in a child process, so that a crash or a hang is a finding and not the end."""

import multiprocessing
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.trial import Fault, Subject, Trial

HANG_SECONDS = 30.0  # a call may take this long, and longer if earlier calls were slow
SLOWER = 10  # than the dearest call so far, for its cost


@contextmanager
def isolated(subject: Subject, *, fork: bool) -> Iterator["_Child"]:
    """Something with `subject`'s `try_on`, which runs it in another process.

    A fork can run any kernel, even one that holds a `ctypes` library. But neither a GPU's context
    nor JAX's threads survive a fork, so their kernels are pickled and sent to a new interpreter.
    """
    child = _Child(subject, fork)
    try:
        yield child
    finally:
        child.stop()


class _Child:
    """The process starts with the first call, and again with the first call after a crash."""

    def __init__(self, subject: Subject, fork: bool) -> None:
        self._context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._subject = subject if fork else _pickled(subject)
        self._process: Any = None
        self._dearest_cost, self._dearest_seconds = 1, 0.0

    def try_on(self, case: Case) -> Trial:
        if self._process is None:
            self._start()
        expected_seconds = self._dearest_seconds * max(case.cost / self._dearest_cost, 1)
        patience, started = HANG_SECONDS + SLOWER * expected_seconds, time.monotonic()
        try:
            self._pipe.send(replace(case))  # a copy, without the answers that `case` has cached
            if not self._pipe.poll(patience):
                self.stop()
                return Trial(case, Fault.HANGS, f"it did not return within {patience:.0f} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            return Trial(case, Fault.CRASHES, self._cause_of_death())
        if isinstance(answer, Exception):
            raise answer
        if case.cost > self._dearest_cost:
            self._dearest_cost, self._dearest_seconds = case.cost, time.monotonic() - started
        fields, precision, has_earlier = answer
        if case.earlier and not has_earlier:  # the first of the two calls has failed
            case = case.earlier
        if fields["fault"] == Fault.RAISES:  # a GPU's context is of no use after a bad access
            self.stop()
        judged = case if precision == case.precision else replace(case, precision=precision)
        return Trial(judged, **fields)

    def _start(self) -> None:
        self._pipe, far_end = self._context.Pipe()
        self._process = self._context.Process(target=_serve, args=(self._subject, far_end))
        self._process.start()
        far_end.close()
        try:
            self._pipe.recv()
        except EOFError:
            raise ArgumentError(
                f"isolate=True, but the child process did not start ({self._cause_of_death()}); "
                'a script must call check under `if __name__ == "__main__":`'
            ) from None

    def _cause_of_death(self) -> str:
        self._process.join(HANG_SECONDS)
        status = self._process.exitcode
        self.stop()
        if status is not None and status < 0:
            return f"its process died of signal {-status}, {signal.strsignal(-status)}"
        return f"its process exited with status {status}"

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _pickled(subject: Subject) -> bytes:
    try:
        return bytes(cloudpickle.dumps(subject))
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ArgumentError(
            f"isolate=True must send this kernel to a new process, and cannot: {error}. "
            "Define it at the top level of a module that can be imported"
        ) from None


def _serve(sent: Subject | bytes, pipe: Connection) -> None:
    subject = cloudpickle.loads(sent) if isinstance(sent, bytes) else sent
    if "torch" in sys.modules:  # after a fork, OpenMP would wait for threads that are gone
        sys.modules["torch"].set_num_threads(1)
    pipe.send("ready")
    parent = multiprocessing.parent_process()
    assert parent is not None
    while pipe in wait([pipe, parent.sentinel]):
        try:
            trial = subject.try_on(pipe.recv())
        except Exception as error:  # not the kernel's, which `try_on` catches: the parent raises it
            error.add_note(traceback.format_exc())
            pipe.send(error)
            return
        fields = dict(vars(trial))
        judged = fields.pop("case")  # the parent has its arrays already
        sys.stdout.flush()  # what the kernel has printed would be lost with the process
        pipe.send((fields, judged.precision, judged.earlier is not None))
