"""The record of `gpu-simt`. One build of its kernel takes every problem."""

from collections.abc import Iterator

from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.launch import Gpu, Kernel, Plan, Tiling, row_blocks
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.reference.core.rung import USUAL_OPTIONS
from attnladder.reference.problem import Problem

_TILING, _COLUMNS = Tiling(None, None, block_q=32, block_kv=32), 128


def _plans(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    grid = row_blocks(problem, _TILING.block_q), max(1, -(-problem.v_dim // _COLUMNS))
    yield Plan(Kernel(sources.text("simt/simt.cu"), threads=128), grid, _TILING)


RUNGS = (
    GpuRung(
        name="gpu-simt",
        adds="blocks, shared memory and shuffles",
        below="cpu",
        options=USUAL_OPTIONS,
        plans=_plans,
    ),
)
