"""A child process, kept within limits of time and memory. It is not a security sandbox."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from attnladder.tutorials.grader.child import wire

WATCH_EVERY = 0.1  # seconds
OUTPUT_KEPT = 600  # bytes, from the end
# Threads would add to the memory and change the order of sums from one machine to the next.
_ENVIRONMENT = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "PYTHONUNBUFFERED"), "1")
_ENVIRONMENT["TRITON_DEFAULT_FP_FUSION"] = "1"  # its default, of which it would otherwise warn


class Ended(Exception):
    """The process is gone. The message says why."""


class Process:
    def __init__(self, file: Path, memory_mib: int, printed: bytearray) -> None:
        """`printed` is kept filled with the end of the process's output."""
        self._memory_mib, self._printed = memory_mib, printed
        self._deadline, self._too_slow, self._why_stopped = math.inf, "", ""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-m", "child", str(theirs.fileno()), file],
                cwd=Path(__file__).parent,
                env={**os.environ, **_ENVIRONMENT, "PYTHONSAFEPATH": ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a process group, which can be ended as one
            )
        # The end of this shell's input ends the group, even if the grader itself is killed.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s KILL -- -{self._popen.pid}"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._replies = self._socket.makefile("rb")
        self._root = psutil.Process(self._popen.pid)
        self._family = {self._root}
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._watcher.start()
        self._reader.start()

    def ask(self, request: dict[str, Any], seconds: float, too_slow: str) -> Any:
        """The reply to `request`. If it takes over `seconds`, raises `Ended(too_slow)`."""
        message = wire.encode(request)
        self._too_slow, self._deadline = too_slow, time.monotonic() + seconds
        try:
            self._socket.sendall(message)
            return wire.read(self._replies)
        except (EOFError, OSError, ValueError, TypeError):
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(1)  # the socket closes just before the status is known
            raise Ended(self._why_stopped or _cause(self._popen.returncode)) from None
        finally:
            self._deadline = math.inf

    def close(self) -> None:
        """End the process and all that it started."""
        self._closing.set()
        self._watcher.join()
        self._popen.wait()
        self._reader.join(1)
        self._replies.close()
        self._socket.close()

    def _watch(self) -> None:
        # Memory is polled because macOS does not enforce RLIMIT_AS, and because that counts
        # address space, of which the emulator's stacks reserve much and use little.
        while not self._closing.wait(WATCH_EVERY) and self._popen.poll() is None:
            if time.monotonic() > self._deadline:
                self._why_stopped = self._too_slow
                break
            if self._resident_bytes() > self._memory_mib << 20:
                self._why_stopped = f"it was stopped for using over {self._memory_mib} MiB"
                break
        family = self._known_family()
        self._guard.communicate()
        for member in family:  # some may have left the group
            with suppress(psutil.Error):
                member.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _known_family(self) -> set[Any]:
        with suppress(psutil.Error):
            self._family.update(self._root.children(recursive=True))
        return self._family

    def _resident_bytes(self) -> int:
        total = 0
        for member in self._known_family():
            with suppress(psutil.Error):
                total += member.memory_info().rss if member.is_running() else 0
        return total

    def _read_output(self) -> None:
        assert self._popen.stdout is not None
        with self._popen.stdout as output:
            while chunk := os.read(output.fileno(), 1 << 16):
                self._printed[:] = (self._printed + chunk)[-OUTPUT_KEPT:]


def _cause(status: int | None) -> str:
    if status is None:
        return "it broke its connection with the grader"
    if status >= 0:
        return f"it ended its process, with status {status}"
    stray = -status in (signal.SIGSEGV, signal.SIGBUS)
    hint = ": look for an index out of range, or a huge local array" if stray else ""
    return f"it crashed ({signal.strsignal(-status)}){hint}"
