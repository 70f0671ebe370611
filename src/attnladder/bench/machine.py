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
PARTS_PER_THREAD = 20


@dataclass(frozen=True)
class Machine:
    threads: int
    isa: str

    @cached_property
    def multiply_add_flops(self) -> float:
        """The FLOPs in one call of `multiply_add`."""
        return instruction_sets.multiply_add(1, self.isa) * MULTIPLY_ADD_ROUNDS * self.threads

    def multiply_add(self) -> None:
        rounds = MULTIPLY_ADD_ROUNDS // PARTS_PER_THREAD
        self._share_out(lambda _: instruction_sets.multiply_add(rounds, self.isa))

    def read(self) -> None:
        """Read READ_BYTES from memory."""
        parts = self._parts
        self._share_out(lambda part: instruction_sets.read(parts[part], self.isa))

    @cached_property
    def _parts(self) -> list[Array]:
        return np.array_split(np.ones(READ_BYTES // 4, np.float32), PARTS_PER_THREAD * self.threads)

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.threads)

    def _share_out(self, work: Callable[[int], float]) -> None:
        """Each thread takes the next part when it is free, as the kernels' threads do.

        With equal shares, one slow core would lower the ceiling, and a kernel could pass it.
        """
        parts = iter(range(PARTS_PER_THREAD * self.threads))

        def take_parts(_thread: int) -> None:
            for part in parts:
                work(part)

        others = self._pool.map(take_parts, range(1, self.threads))
        take_parts(0)
        list(others)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
