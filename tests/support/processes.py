"""Running a script in a fresh interpreter, for tests that change the state of a whole process."""

import subprocess
import sys
import textwrap

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_python(*parts):
    script = "\n".join(map(textwrap.dedent, parts))
    site = ["-S"] if sys.flags.no_site else []  # the child must import the build that we did
    command = [sys.executable, *site, "-c", script]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
