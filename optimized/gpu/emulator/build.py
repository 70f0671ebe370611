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
from collections.abc import Callable, Sequence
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
    """A compiler refused a kernel, and the message is its own. Or the emulator refused its PTX."""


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


def runtime_library(*, with_ptx: bool = False) -> Path:
    """The runtime. With the interpreter of PTX it takes longer to compile, so that is apart."""
    # As one text, it compiles sooner and its files' calls to each other are inlined.
    folders = [_HERE / "native", *([_HERE / "ptx/instructions"] if with_ptx else [])]
    paths = (path for folder in folders for path in sorted(folder.iterdir()))
    files = [path for path in paths if path.suffix in (".h", ".cpp")]
    text = "".join(
        f'#include "{path.relative_to(_HERE)}"\n' for path in files if path.suffix == ".cpp"
    )
    # PTX's integers wrap around, and its products are rounded unless it asks for an fma.
    flags = (*_RUNTIME, "-fwrapv", "-ffp-contract=off") if with_ptx else _RUNTIME
    return _library(text, flags, [], inputs=[path.read_bytes() for path in files])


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
    """The shared library of `text`.

    `inputs` is whatever else the build depends on, such as the contents of its headers.
    """

    def make(linked: Path) -> None:
        source, compiled = linked.with_suffix(".cpp"), linked.with_suffix(".o")
        source.write_text(text, encoding="utf-8")
        _run_compiler(*flags, "-c", source, "-o", compiled)
        # A step of its own, so that the sanitizers' libraries stay out and ours answers for them.
        _run_compiler("-shared", compiled, *linking, "-o", linked)

    command = tuple(compiler())
    return cached((command, _version(command), _COMMON, flags, linking, text, inputs), ".so", make)


def cached(key: object, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file that `make` writes, from the cache if it is there and whole.

    `key` is all that the file depends on. `make` is given a path in an empty folder.
    """
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnladder"
    kept = folder / f"{_digest(repr(key).encode())}{suffix}"
    # A crash or a full disk can cut a file short, and loading such a library is a bus error.
    checksum = kept.with_suffix(".sum")
    with contextlib.suppress(FileNotFoundError):
        if checksum.read_bytes() == _digest(kept.read_bytes()).encode():
            return kept

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # others may be building it too
        made, draft = Path(scratch, f"source{suffix}"), Path(scratch, checksum.name)
        make(made)
        draft.write_text(_digest(made.read_bytes()), encoding="ascii")
        made.replace(kept)
        draft.replace(checksum)
    return kept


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
