"""What `ptxas` says that a kernel needs, and how many of its blocks fit on a multiprocessor."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from attnladder.optimized.gpu.emulator.ptx.memory import round_up
from attnladder.reference.core.errors import ArgumentError

WARP = 32
REGISTERS_IN_A_QUARTER = 16384  # a multiprocessor has four, and each warp lives in one


class Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int = 1024  # of shared memory, for each block
    shared_step: int = 128


# From the table of compute capabilities in NVIDIA's programming guide, and from cuda_occupancy.h.
MULTIPROCESSORS = {
    "sm_75": Multiprocessor(32, 16, 64 << 10, 0, 256),
    "sm_80": Multiprocessor(64, 32, 164 << 10),
    "sm_86": Multiprocessor(48, 16, 100 << 10),
    "sm_87": Multiprocessor(48, 16, 164 << 10),
    "sm_89": Multiprocessor(48, 24, 100 << 10),
    "sm_90": Multiprocessor(64, 32, 228 << 10),
}


def check_arch(arch: str) -> None:
    if arch not in (*MULTIPROCESSORS, "sm_90a"):
        raise ArgumentError(
            f"arch is {arch!r}; it must be one of {', '.join(MULTIPROCESSORS)}, sm_90a"
        )


def most_shared_bytes(arch: str) -> int:
    """Of one block. PTX for any other architecture gets an H100's."""
    each = MULTIPROCESSORS.get(arch, MULTIPROCESSORS["sm_90"])
    return each.shared_bytes - each.reserved_bytes


@dataclass(frozen=True)
class Occupancy:
    """What one multiprocessor can hold at once, modelled."""

    blocks: int
    warps: int
    share: float  # of the most warps that it can hold
    limited_by: tuple[str, ...]  # "registers", "shared memory", "warps" or "blocks"


@dataclass(frozen=True)
class Resources:
    """What `ptxas` reports for a kernel."""

    arch: str
    registers: int  # of each thread
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int  # spills, and local arrays that could not stay in registers
    static_shared_bytes: int

    def occupancy(self, threads: int, shared_mem: int = 0) -> Occupancy:
        """For blocks of `threads` threads, with `shared_mem` bytes of dynamic shared memory."""
        if not 0 < threads <= 1024 or shared_mem < 0:
            raise ArgumentError(
                f"a block cannot have {threads} threads and {shared_mem} shared bytes"
            )
        check_arch(self.arch)
        sm, warps = MULTIPROCESSORS[self.arch.rstrip("a")], -(-threads // WARP)
        registers = round_up(max(self.registers, 1) * WARP, 256)
        shared = round_up(self.static_shared_bytes + shared_mem + sm.reserved_bytes, sm.shared_step)
        limits = {
            "registers": REGISTERS_IN_A_QUARTER // registers * 4 // warps,
            "shared memory": sm.shared_bytes // max(shared, 1),
            "warps": sm.warps // warps,
            "blocks": sm.blocks,
        }
        blocks = min(limits.values())
        limited_by = tuple(name for name, limit in limits.items() if limit == blocks)
        return Occupancy(blocks, blocks * warps, blocks * warps / sm.warps, limited_by)


def from_report(report: str, entry: str, arch: str) -> Resources:
    """`report` is what `ptxas --verbose` printed."""
    own = report.partition(f"Function properties for {entry}\n")[2].partition("Function prop")[0]
    patterns = "Used # registers", "# bytes spill stores", "# bytes spill loads"
    patterns_of_memory = "# bytes stack frame", "# bytes smem"
    found = (re.search(each.replace("#", r"(\d+)"), own) for each in patterns + patterns_of_memory)
    return Resources(arch, *(int(each[1]) if each else 0 for each in found))
