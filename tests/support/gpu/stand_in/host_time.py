"""The host's microseconds in one call of `al.attention` on CuPy's arrays, when launches are free.

Usage: python -m support.gpu.stand_in.host_time
"""

import gc
import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import attnladder as al
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.optimized.gpu.runtime import device
from support.gpu import stand_in

RUNGS = "gpu-simt", "cuda-mma", "cuda-mma-fp8", "cuda-wgmma", "cuda-wgmma-fp8"
HEADS, KV_HEADS, KEYS, DIM, PAGE_SIZE = 32, 8, 4096, 128, 16
ROUNDS, CALLS_A_ROUND = 25, 200


def calls(rung: str) -> dict[str, Callable[[], Any]]:
    cupy = device.cupy()

    def operand(*shape: int) -> Any:
        if rung.endswith("fp8"):
            return al.FP8Bytes(cupy.empty((*shape, DIM), np.uint8), "e4m3fn")
        return cupy.empty((*shape, DIM), np.float16)

    attention, pages = partial(al.attention, rung=rung), KEYS // PAGE_SIZE
    prompt, token = operand(1, HEADS, KEYS), operand(1, HEADS, 1)
    cache = [operand(1, KV_HEADS, KEYS) for _ in "kv"]
    pools = [operand(pages, KV_HEADS, PAGE_SIZE) for _ in "kv"]
    table, kv_len = cupy.asarray(np.arange(pages)[None]), cupy.asarray(np.array([KEYS]))
    lengths = itertools.cycle(range(KEYS // 2, KEYS))  # more than are remembered
    return {
        "prefill": partial(attention, prompt, *cache, causal=True),
        "decode": partial(attention, token, *cache),
        "paged decode": partial(attention, token, *pools, page_table=table, kv_len=kv_len),
        "new signature": lambda: attention(token, *cache, kv_len=next(lengths)),
    }


def microseconds(call: Callable[[], Any]) -> float:
    """By the processor's time, which leaves out other processes."""
    call()
    return 1e6 * timeit.timeit(call, gc.enable, time.process_time, CALLS_A_ROUND) / CALLS_A_ROUND


def always(*_: object) -> bool:
    return True


def main() -> None:
    gpu = stand_in.install()
    gpu.set("multiprocessors", 132)
    gpu.set("does_nothing", True)
    cases = {(rung, name): call for rung in RUNGS for name, call in calls(rung).items()}
    # A kernel that does nothing would fail the check before its first use.
    with mock.patch.object(GpuRung, "_was_checked", always):
        rounds = [{case: microseconds(call) for case, call in cases.items()} for _ in range(ROUNDS)]
    for rung, name in cases:
        median = statistics.median(each[rung, name] for each in rounds)
        print(f"{rung:<16}{name:<16}{median:5.0f} us")


if __name__ == "__main__":
    main()
