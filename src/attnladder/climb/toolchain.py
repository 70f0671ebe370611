"""When the emulator cannot build a kernel: is that the kernel's fault, or the machine's?

The first fails the climb. The second only skips the emulated rungs, since the rungs below them need
no compiler.
"""

import subprocess
from pathlib import Path

import attnladder
from attnladder.optimized.gpu.emulator import build

_PLAIN_PROGRAM = b"#include <cmath>\nint main() { return std::isnan(0.0); }\n"
MESSAGE_CHARACTERS = 300


def why_broken() -> str | None:
    """Why the compiler fails even on a program that holds none of our code, if it does."""
    command = [*build.compiler(), "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    done = subprocess.run(command, input=_PLAIN_PROGRAM, capture_output=True)
    if not done.returncode:
        return None
    said = first_error(done.stderr.decode(errors="replace"))
    return f"{command[0]} cannot compile a plain C++17 program" + (said and f": {said}")


def is_the_machines_fault(error: OSError) -> bool:
    """As a full disk or a read-only cache is. A missing header or symbol of ours is not."""
    package = Path(attnladder.__file__).parent
    return error.errno is not None and not Path(str(error.filename)).is_relative_to(package)


def first_error(diagnostics: str) -> str:
    """The line that matters most of a compiler's output."""
    lines = diagnostics.splitlines() or [""]
    return next((line for line in lines if "error" in line), lines[0])[:MESSAGE_CHARACTERS]
