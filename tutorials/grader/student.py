"""`Student`: the functions and kernels of one submitted file, called from the grader's process."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnladder.reference.core.formats import short_name

if TYPE_CHECKING:
    from attnladder.tutorials.grader.process import Process

BUILD_SECONDS = 300  # starting and compiling, which are not the student's to hurry


# None of these is an Exception, so they pass through the oracle, which would go on probing.


class Wrong(BaseException):
    """A part has failed, and this is the feedback."""


class DoesNotCompile(Wrong):
    """A compiler has refused a kernel. Another may yet take it."""


class Unavailable(BaseException):
    """This machine cannot grade a part. That is no fault of the student's."""


class Suspect(BaseException):
    """The process died, but a stray write or a leak in an earlier part may be why. Try afresh."""


@dataclass(frozen=True)
class Allowance:
    """What one part may use."""

    seconds: float
    memory_mib: int


@dataclass(frozen=True)
class Reply:
    returned: Any
    written: list[Any]  # the arguments that it was allowed to write to, as they are now
    counts: dict[str, Any]


class Change(NamedTuple):
    """The key `key` of the second argument becomes `values`, once so many lines have run."""

    key: int
    values: Any
    after_lines: int


class Student:
    """The process starts with the first call, and again after anything that ends it."""

    def __init__(self, file: Path, allowance: Allowance, *, is_triton: bool = False) -> None:
        self.file, self.source = file, file.read_text("utf-8")
        self.host_complaint = ""  # why the host's compiler has refused its CUDA, if it has
        self.printed = bytearray()  # the end of its output in this part
        self._allowance, self._is_triton = allowance, is_triton
        self._process: Process | None = None
        self._is_inherited = False  # whether the process has served an earlier part
        self._load_failure = ""
        self._seconds_left = allowance.seconds

    def begin_part(self) -> None:
        self._seconds_left = self._allowance.seconds
        self._is_inherited = self._process is not None
        self.printed.clear()

    def call(
        self,
        name: str,
        *args: Any,
        writes: Collection[int] = (),
        slow: Sequence[int] = (),
        traced: bool = False,
        change: Change | None = None,
        without: str | None = None,
        **options: Any,
    ) -> Reply:
        """Call a Python function. Its counts are `peak_bytes`, `bytes_read` and `largest_read`.

        Args:
            name: The function, which gets `args` and `options`.
            writes: The places of the arguments that it may change.
            slow: The places of the arrays that it can only slice, whose reads are counted.
            traced: Measure `peak_bytes`.
            change: What to alter while it runs. The counts then gain the `lines` that ran.
            without: A C function of a Cython file, which does nothing during this call.
        """
        request = {"do": "call", "options": options, "slow": slow, "traced": traced}
        request |= {"change": change, "without": without}
        return self._run(request, name, args, writes)

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        block: int,
        *args: Any,
        writes: Collection[int],
        wave_size: int = 32,
        arch: str | None = None,
        options: Sequence[str] = (),
    ) -> Reply:
        """Run a kernel in the emulator. Its counts are the fields of `emulator.Counts`."""
        request = {"do": "launch", "grid": grid, "block": block, "wave_size": wave_size}
        return self._run(request | {"arch": arch, "flags": options}, name, args, writes)

    def launch_triton(
        self,
        name: str,
        grid: Sequence[int],
        *args: Any,
        writes: Collection[int],
        arch: str,
        **constants: int,
    ) -> Reply:
        """The same for a `@triton.jit` function."""
        request = {"do": "launch_triton", "grid": grid, "arch": arch, "options": constants}
        return self._run(request, name, args, writes)

    def drive(self, driver: str, name: str, *args: Any, **setting: Any) -> Any:
        """Run `name` through `driver`, a "module.function" of `child.drivers`, for its result."""
        request = {"do": "drive", "driver": driver, "setting": setting}
        return self._run(request, name, args, ()).returned

    def stop(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _run(
        self, request: dict[str, Any], name: str, args: Sequence[Any], writes: Collection[int]
    ) -> Reply:
        self._start()
        shown = [*map(brief, args)]
        shown += [f"{key}={brief(value)}" for key, value in request.get("options", {}).items()]
        where = f"in {name}({', '.join(shown)})"
        started = time.monotonic()
        reply = self._ask({**request, "name": name, "args": args}, self._seconds_left, where)
        self._seconds_left -= time.monotonic() - started
        changed = reply["written"]
        for place, array in enumerate(changed):
            if array is not None and place not in writes:
                raise Wrong(f"it changes argument {place + 1}, which is its caller's\n{where}")
        written = [args[place] if changed[place] is None else changed[place] for place in writes]
        return Reply(reply["returned"], written, reply["counts"])

    def _start(self) -> None:
        from attnladder.tutorials.grader.process import Process  # it needs an extra

        if self._load_failure:  # waiting for it again would give the same
            raise Wrong(self._load_failure)
        if self._process is None:
            language = {"is_triton": self._is_triton}
            self._process = Process(self.file, self._allowance.memory_mib, self.printed)
            try:
                self._ask({"do": "start", **language}, BUILD_SECONDS, "while starting")
            except Wrong as wrong:  # the student's file has not been touched yet
                self.stop()
                said = f"{wrong}\n{self.printed.decode(errors='replace')}".strip()
                raise Unavailable(f"the grader's child process did not start: {said}") from None
            try:
                self._ask({"do": "build"}, BUILD_SECONDS, "while it was being compiled")
                self._ask({"do": "load", **language}, self._allowance.seconds, _WHILE_LOADING)
            except Wrong as wrong:
                self._load_failure = str(wrong)
                raise

    def _ask(self, request: dict[str, Any], seconds: float, where: str) -> Any:
        from attnladder.tutorials.grader.process import Ended

        process = self._process
        assert process is not None
        too_slow = f"it was stopped after {self._allowance.seconds:g} s: look for an endless loop"
        try:
            reply = process.ask(request, seconds, too_slow)
        except Ended as ended:
            self.stop()
            if self._is_inherited and str(ended) != too_slow:
                raise Suspect from None
            reply = {"error": str(ended)}
        if "error" not in reply:
            return reply
        if reply.get("does_not_compile"):
            raise DoesNotCompile(reply["error"])
        raise Wrong(reply["error"] if reply.get("says_all") else f"{reply['error']}\n{where}")


_WHILE_LOADING = (
    'while the file was loading; your own tests belong under `if __name__ == "__main__":`'
)


def brief(value: Any) -> str:
    """An argument as feedback shows it: an array by its type and shape."""
    if isinstance(value, np.ndarray):
        return f"{short_name(value.dtype)}[{'x'.join(map(str, value.shape))}]"
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)
