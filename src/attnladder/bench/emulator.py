"""How long the emulator takes over a teaching kernel, by each of its two paths."""

import statistics
import time
from pathlib import Path

import numpy as np

from attnladder.bench.timing import back_and_forth
from attnladder.emulator import RawKernel
from attnladder.optimized.gpu.emulator.ptx import nvcc
from attnladder.testing import assert_attention_close

HEADS, LENGTH, DIM, BLOCK_Q = 4, 256, 64, 32
PROBLEM = f"{HEADS} heads, {LENGTH} x {LENGTH}, d={DIM}"


def measure(rounds: int, length: int = LENGTH) -> dict[str, float]:
    """The median seconds of a launch. Each kernel is compiled and validated before it is timed."""
    code = Path(__file__).with_name("teaching_kernel.cu").read_text("utf-8")
    kernels = {"host compiler, races sought": RawKernel(code, "attention")}
    if not nvcc.why_unavailable():
        kernels["PTX, races sought"] = RawKernel(code, "attention", arch="sm_80")
        kernels["PTX, trace=False"] = RawKernel(code, "attention", arch="sm_80", trace=False)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, HEADS, length, DIM), np.float32)
    out = np.empty_like(q)
    launch = (length // BLOCK_Q, HEADS), (BLOCK_Q,), (q, k, v, out, length)
    for kernel in kernels.values():
        out.fill(np.nan)
        kernel(*launch)
        assert_attention_close(out, q, k, v)

    seconds: dict[str, list[float]] = {name: [] for name in kernels}
    for name in back_and_forth(kernels, rounds):
        start = time.perf_counter()
        kernels[name](*launch)
        seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}
