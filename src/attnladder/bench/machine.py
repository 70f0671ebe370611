"""The machine: its name, and the two ceilings that no kernel can pass."""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from attnladder.optimized.cpu import isa as instruction_sets
from attnladder.reference.core.formats import Array

MULTIPLY_ADD_ROUNDS = 4_000_000
READ_BYTES = 512 << 20  # well beyond the last cache of most machines


@dataclass(frozen=True)
class Machine:
    threads: int
    isa: str

    @cached_property
    def multiply_add_flops(self) -> float:
        """The FLOPs in one call of `multiply_add`."""
        return instruction_sets.multiply_add(1, self.isa) * MULTIPLY_ADD_ROUNDS * self.threads

    def multiply_add(self) -> None:
        self._on_each_thread(lambda _: instruction_sets.multiply_add(MULTIPLY_ADD_ROUNDS, self.isa))

    def read(self) -> None:
        """Read READ_BYTES from memory."""
        parts = self._parts
        self._on_each_thread(lambda thread: instruction_sets.read(parts[thread], self.isa))

    @cached_property
    def _parts(self) -> list[Array]:
        return np.array_split(np.ones(READ_BYTES // 4, np.float32), self.threads)

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.threads)

    def _on_each_thread(self, work: Callable[[int], float]) -> None:
        others = self._pool.map(work, range(1, self.threads))
        work(0)
        list(others)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
