"""Running a student's GPU kernels in the emulator, and judging how their threads work."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from attnladder.optimized.gpu.emulator import build
from attnladder.optimized.gpu.emulator.ptx import nvcc
from attnladder.tutorials.grader.student import DoesNotCompile, Reply, Student, Unavailable, Wrong

ARCH = "sm_80"
# In the source, and in the host compiler's first error: signs of what only nvcc can compile.
_WHOLE_CUDA = re.compile(r"<<<|\bcuda[A-Z]|\b_*asm_*\b")
_UNKNOWN_TO_THE_HOST = re.compile(
    r"No such file|file not found|(undeclared identifier|error:) .(__|atomic|half|double\d|cub\b)"
)


def why_no_emulator(*, with_ptx: bool = False) -> str | None:
    """It also builds the emulator, which a student's limits of time and memory need not cover."""
    try:
        build.runtime_library(with_ptx=with_ptx)
    except ValueError as error:
        return str(error)
    return None


def why_no_ptx() -> str | None:
    return nvcc.why_unavailable() or why_no_emulator(with_ptx=True)


def why_no_triton() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed: pip install 'attnladder[triton]'"
    return why_no_emulator(with_ptx=True)


def require_tracing() -> None:
    if reason := build.why_no_tracing():
        raise Unavailable(f"bytes and races cannot be checked, since {reason}")


def _own_code(student: Student) -> str:
    """The source without comments, if it includes only system headers, and so no other kernel."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", student.source)
    if found := re.search(r'(?m)^\s*#\s*include\s*+(?![<"]\w[\w/+]*(\.h|\.hpp)?[>"]).*', code):
        raise Wrong(f"it has {found[0].strip()}, but this work must be your own, in one file")
    return code


def launch_ptx(student: Student, *args: Any, as_written: bool = False, **how: Any) -> Reply:
    """`student.launch`, through NVIDIA's compiler. For `as_written`, see `launch`."""
    _own_code(student)
    return student.launch(*args, arch=ARCH, options=["-Xcicc=-O0"] * as_written, **how)


def launch(student: Student, *args: Any, as_written: bool = False, **how: Any) -> Reply:
    """`student.launch`, through the host's compiler, or NVIDIA's for CUDA that the host's refuses.

    `as_written` turns optimising off, which could merge a race's accesses into one that is safe.
    """
    code = _own_code(student)
    if not student.host_complaint:
        try:
            return student.launch(*args, options=["-O0"] * as_written, **how)
        except DoesNotCompile as complaint:
            if student.file.suffix != ".cu":
                raise
            student.host_complaint = str(complaint)

    complaint_text = student.host_complaint
    needs_nvcc = _WHOLE_CUDA.search(code) or _UNKNOWN_TO_THE_HOST.search(complaint_text)
    if reason := why_no_ptx():
        if needs_nvcc:
            said = complaint_text.partition("\n")[2]
            raise Unavailable(
                f"the file has host code, a header or a built-in of CUDA's, and {reason}\n"
                f"The host's compiler says:\n{said}"
            )
        raise Wrong(complaint_text)
    try:
        return launch_ptx(student, *args, as_written=as_written, **how)
    except DoesNotCompile:
        if needs_nvcc:
            raise
        raise Wrong(complaint_text) from None  # an ordinary slip reads the same on every machine


def require_shared_out(counts: Mapping[str, Any], kind: str, least: float, hint: str) -> None:
    """At least that share of a block's threads move the bytes of one `kind`, in effect."""
    share = counts["thread_shares"].get(kind, 0)
    if share < least:
        memory, _, verb = kind.split("_")
        raise Wrong(
            f"share of the threads by which {memory} memory is {verb}: {share:.0%}, where the "
            f"least is {least:.0%}\n{hint}"
        )
