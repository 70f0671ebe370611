"""The emulator's cache gives the right build, and a forked child can use the emulator."""

import shlex
import shutil

import numpy as np
import pytest

from attnladder.emulator import RawKernel
from attnladder.optimized.gpu.emulator import build
from support.processes import needs_linux, run_python

STORE = "__global__ void put(int* x) { x[0] = VALUE; }"
PRELUDE = f"""
import os, signal, threading, time
import numpy as np
from attnladder.emulator import RawKernel

def stored(value):
    x = np.zeros(1, np.int32)
    RawKernel({STORE!r}, "put", [f"-DVALUE={{value}}"])((1,), (1,), (x,))
    return x[0]
"""


def stored(code=STORE, *options):
    x = np.zeros(1, np.int32)
    RawKernel(code, "put", options)((1,), (1,), (x,))
    return x[0]


def test_a_build_is_used_again_from_any_folder(tmp_path, monkeypatch):
    first = build.kernel_library(STORE, "put", ["-DVALUE=1"], traced=True)
    written = first.stat().st_mtime_ns
    monkeypatch.chdir(tmp_path)
    assert build.kernel_library(STORE, "put", ["-DVALUE=1"], traced=True) == first
    assert first.stat().st_mtime_ns == written


def test_an_edited_header_makes_a_new_build(tmp_path):
    for value in 1, 2:
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        assert stored(f'#include "value.h"\n{STORE}', f"-I{tmp_path}") == value


@pytest.mark.parametrize("change", ["CXX", "_COMMON", "_RUNTIME"])
def test_a_new_flag_reaches_the_compiler(change, monkeypatch):
    build.runtime_library()
    if change == "CXX":
        monkeypatch.setenv("CXX", shlex.join([*build.compiler(), "-fno-such-flag"]))
    else:
        monkeypatch.setattr(build, change, (*getattr(build, change), "-fno-such-flag"))
    with pytest.raises(build.CompileError, match="such-flag"):
        build.runtime_library()


@pytest.mark.parametrize("damaged", ["kernel", "runtime", "checksum"])
def test_a_truncated_file_is_built_again(damaged, tmp_path, monkeypatch):
    runtime = build.runtime_library()
    (tmp_path / "attnladder").mkdir()
    for path in runtime, runtime.with_suffix(".sum"):  # the copies save compiling it
        shutil.copy(path, tmp_path / "attnladder")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernel = build.kernel_library(STORE, "put", ["-DVALUE=5"], traced=True)
    files = {"kernel": kernel, "runtime": build.runtime_library()}
    path = files.get(damaged, kernel.with_suffix(".sum"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 8])
    run_python(PRELUDE, "assert stored(5) == 5")


@needs_linux
@pytest.mark.parametrize(
    "work",
    [
        "spin((400,), (256,), (np.zeros(256, np.int32),))",
        'RawKernel(SPIN + "nonsense", "spin")((1,), (1,), (None,))',
    ],
    ids=["launching", "compiling"],
)
def test_a_child_forked_while_another_thread_is_in_the_emulator_can_use_it(work):
    run_python(
        PRELUDE,
        f"""
        import contextlib
        from attnladder.emulator import CompileError
        SPIN = "__global__ void spin(int* x) {{ for (int i = 0; i < 9; i++) atomicAdd(x, 1); }}"
        spin = RawKernel(SPIN, "spin")
        spin((1,), (1,), (np.zeros(1, np.int32),))
        assert stored(7) == 7
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                with contextlib.suppress(CompileError):
                    {work}
        threading.Thread(target=keep_busy).start()
        statuses = []
        for _ in range(3):
            time.sleep(0.05)
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(int(stored(7) != 7))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert not any(statuses), statuses
        """,
    )
