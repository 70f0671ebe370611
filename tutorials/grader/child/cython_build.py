"""Compiling a student's Cython."""

import ctypes
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

# tracemalloc sees Python's allocators and not C's, so `malloc` is made to mean Python's.
_COUNTED_MALLOC = "#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n" + "".join(
    f"#define {name} PyMem_Raw{name.title()}\n" for name in ("malloc", "calloc", "realloc", "free")
)


# Each function of the student's returns at once while `left_out` holds its name.
_SWITCH = '#include <string.h>\n__attribute__((visibility("default"))) char left_out[64];\n'
_DEFINITION = r"(?m)^static (?:CYTHON_INLINE )?([\w ]+) __pyx_f_\d+{stem}_(\w+)\(.*\) \{{$"


class BuildError(Exception):
    """The compiler's own message."""


def _compiler() -> list[str]:
    includes = sysconfig.get_path("include"), np.get_include()
    return [*shlex.split(os.environ.get("CC") or "cc"), *(f"-I{path}" for path in includes)]


@cache
def why_no_cython() -> str | None:
    if importlib.util.find_spec("Cython") is None:
        return "Cython is not installed: pip install 'attnladder[course]'"
    command = _compiler()
    if not shutil.which(command[0]):
        return f"Cython needs a C compiler, and {command[0]} is not on PATH; set CC"
    command += "-fsyntax-only", "-xc", "-"
    tried = subprocess.run(command, input=_COUNTED_MALLOC, capture_output=True, text=True)
    if tried.returncode:
        return (
            f"{command[0]} cannot compile against Python's headers. Install python3-dev, "
            f"or on macOS run `xcode-select --install`. It says: {tried.stderr.strip()}"
        )
    return None


def build(source: Path) -> None:
    """Leave an extension module beside `source`, unless it is there already."""
    translated, module = source.with_suffix(".c"), source.with_suffix(".so")
    if module.exists():
        return
    _run(sys.executable, "-m", "cython", "-3", "--fast-fail", source.name)
    code = re.sub(_DEFINITION.format(stem=source.stem), _switched, translated.read_text("utf-8"))
    translated.write_text(_COUNTED_MALLOC + _SWITCH + code, "utf-8")
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-lm"]
    # No time is graded, and optimising would take longer than the probes do.
    _run(*_compiler(), "-O0", "-w", "-shared", "-fPIC", translated.name, *linking, "-o", module)


def _switched(definition: re.Match[str]) -> str:
    result = "" if definition[1] == "void" else f"({definition[1]}){{0}}"
    return (
        f'{definition[0]} if (*left_out && !strcmp(left_out, "{definition[2]}")) return {result};'
    )


@contextmanager
def leaving_out(source: Path, function: str) -> Iterator[None]:
    """Within it, that `cdef` or `cpdef` function of the module of `source` does nothing."""
    name = (ctypes.c_char * 64).in_dll(ctypes.CDLL(str(source.with_suffix(".so"))), "left_out")
    name.value = function.encode()
    try:
        yield
    finally:
        name.value = b""


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        start = max(done.stderr.find("Error compiling"), 0)  # performance hints come first
        raise BuildError(done.stderr[start:].strip())
