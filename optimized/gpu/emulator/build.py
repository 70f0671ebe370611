"""Compiling the runtime and a kernel for the host. Builds are kept in the user's cache."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

SHARED_SPACING = 1 << 17  # twice the most shared memory that one array can be
KERNEL_FILE = "kernel.cu"

_HERE = Path(__file__).parent
_COMMON = "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", f"-I{_HERE}"
# Fortifying forbids a longjmp to another stack, and macOS hides ucontext without the last two.
_RUNTIME = (
    "-O2",
    "-ftree-vectorize",
    "-U_FORTIFY_SOURCE",
    "-D_XOPEN_SOURCE=700",
    "-D_DARWIN_C_SOURCE",
)
# What a macro cannot do. Each keeps every line where it is.
_REWRITES = {
    r"extern[ \t]+(volatile )?__shared__ +(?:__align__\(\d+\) +)?([\w:<> ]+?) +(\w+) *\[ *\]": (
        r"\1\2* const \3 = reinterpret_cast<\2*>(emu_dynamic_shared)"
    ),
    r"\bstatic +__shared__|__shared__ +static\b": "__shared__",
    r'#include *[<"](cuda\w*|hip/\w+)\.h[>"]|__noinline__': "",
}


class CompileError(ValueError):
    """The host compiler refused a kernel. The message is its own."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def why_unavailable() -> str | None:
    if shutil.which(compiler()[0]):
        return None
    return f"the emulator needs a C++ compiler, and {compiler()[0]} is not on PATH; set CXX"


def why_no_tracing() -> str | None:
    if sys.platform == "linux" and shutil.which("nm") and shutil.which("addr2line"):
        return None
    return "tracing memory needs Linux, and `nm` and `addr2line` from binutils"


def runtime_library() -> Path:
    # As one text, it compiles sooner and its files' calls to each other are inlined.
    files = sorted(path for path in _HERE.iterdir() if path.suffix in (".h", ".cpp"))
    text = "".join(f'#include "{path.name}"\n' for path in files if path.suffix == ".cpp")
    return _library(text, _RUNTIME, [], inputs=[path.read_bytes() for path in files])


def kernel_library(code: str, name: str, options: Sequence[str], *, traced: bool) -> Path:
    for pattern, replacement in _REWRITES.items():
        code = re.sub(pattern, replacement, code)
    text = f'#include "host.h"\n#line 1 "{KERNEL_FILE}"\n{code}\nEMU_EXPORT(&{name})\n'
    flags = ["-O1", "-Werror=return-type", f"-DSHARED_SPACING={SHARED_SPACING if traced else 16}"]
    flags += options
    linking = [str(runtime_library())]
    if traced:
        flags += "-fsanitize=thread,bounds,integer-divide-by-zero", "-fstack-protector-strong"
        flags.append("-fstack-clash-protection")
        linking.append("-Wl,-z,defs,--wrap=__stack_chk_fail,--wrap=__assert_fail")
    debugging = "-gdwarf-4", "-g1"  # addr2line mistakes the file's name in DWARF 5
    return _library(text, [*flags, *debugging], linking, inputs=[_preprocessed(text, flags)])


def _preprocessed(text: str, flags: Sequence[str]) -> bytes:
    """`text` with every header in its place, so that an edit to a header makes a new build."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source.cpp")
        source.write_text(text, encoding="utf-8")
        return _run_compiler(*flags, "-E", source).replace(os.fsencode(scratch), b"")


def _library(text: str, flags: Sequence[str], linking: Sequence[str], inputs: list[bytes]) -> Path:
    """The shared library of `text`, from the cache if it is there and whole.

    `inputs` is whatever else the build depends on, such as the contents of its headers.
    """
    command = tuple(compiler())
    key = repr((command, _version(command), _COMMON, flags, linking, text, inputs))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnladder"
    library = folder / f"{_digest(key.encode())}.so"
    # A crash or a full disk can cut a file short, and loading such a library is a bus error.
    checksum = library.with_suffix(".sum")
    with contextlib.suppress(FileNotFoundError):
        if checksum.read_bytes() == _digest(library.read_bytes()).encode():
            return library

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # others may be building it too
        source, compiled, linked = (Path(scratch, f"source.{end}") for end in ("cpp", "o", "so"))
        source.write_text(text, encoding="utf-8")
        _run_compiler(*flags, "-c", source, "-o", compiled)
        # A step of its own, so that the sanitizers' libraries stay out and ours answers for them.
        _run_compiler("-shared", compiled, *linking, "-o", linked)
        draft = Path(scratch, checksum.name)
        draft.write_text(_digest(linked.read_bytes()), encoding="ascii")
        linked.replace(library)
        draft.replace(checksum)
    return library


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@cache
def _version(command: tuple[str, ...]) -> bytes:
    if reason := why_unavailable():
        raise ValueError(reason)
    return subprocess.run([*command, "-v"], capture_output=True).stderr


def _run_compiler(*arguments: str | Path) -> bytes:
    done = subprocess.run([*compiler(), *_COMMON, *arguments], capture_output=True)
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace").strip())
    return done.stdout
