"""`Plan`: one build of a kernel and how to launch it, on a device or in the emulator."""

from dataclasses import dataclass
from typing import NamedTuple

from attnladder.reference.problem import Problem


class Gpu(NamedTuple):
    """What the choice of a rung and of a plan needs to know about a device."""

    name: str
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    capability: int = 0  # NVIDIA's number, such as 90
    compiler: tuple[int, int] = (0, 0)  # the version of NVRTC
    gfx: str = ""  # AMD's name, such as gfx942


# An H100's shared memory. The multiprocessors are few, so that small problems already share them.
EMULATED_GPU = Gpu("emulator", multiprocessors=2, shared_bytes=228 << 10)


class Tiling(NamedTuple):
    """What a `Config` can ask of a kernel."""

    qk: str | None  # the matrix instruction of each product
    pv: str | None
    block_q: int
    block_kv: int

    def __str__(self) -> str:
        instructions = f"{self.qk} then {self.pv}" if self.qk else "no matrix instruction"
        return f"{instructions}, with block_q {self.block_q} and block_kv {self.block_kv}"


@dataclass(frozen=True)
class Kernel:
    """A text, and what it takes to compile and run it."""

    source: str
    threads: int
    name: str = "attention"
    wave_size: int = 32
    shared_bytes: int = 0  # dynamic
    options: tuple[str, ...] = ()  # for the device's compiler


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    grid: tuple[int, int]
    tiling: Tiling
    label: str = ""  # tells a rung's plans apart in a benchmark
    takes_tensor_maps: bool = False
    takes_extras: bool = False  # lists of keys, and block scales
    pack: int = 1  # query heads that share a block
    in_pairs: bool = False  # a block takes a long and a short row block in turn
    merge: Kernel | None = None  # follows a kernel whose second grid axis splits the keys

    def partials_shape(self, problem: Problem) -> tuple[int, ...]:
        return *problem.q.shape[:3], self.grid[1], 2 + problem.v_dim


def row_blocks(problem: Problem, block_q: int) -> int:
    """How many blocks of `block_q` queries there are, over all batches and heads."""
    return problem.batch * problem.heads * -(-problem.queries // block_q)
