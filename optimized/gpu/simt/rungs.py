"""The record of `gpu-simt`. One build of each kernel takes every problem."""

from collections.abc import Iterator

from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.backward import Pass, wanted_of_qkv
from attnladder.optimized.gpu.launch import Gpu, Kernel, Plan, Tiling, row_blocks
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.rung import GENERAL_FORMATS, GENERAL_OPTIONS
from attnladder.reference.problem import Problem

_TILING, _COLUMNS = Tiling(None, None, block_q=32, block_kv=32), 128


def _plans(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    block_q = _TILING.block_q if problem.key_indices is None else 1
    grid = row_blocks(problem, block_q), _column_blocks(problem.v_dim)
    yield Plan(Kernel(sources.text("simt/simt.cu"), threads=128), grid, _TILING, takes_extras=True)


def _passes(problem: BackwardProblem) -> list[Pass]:
    kernel = Kernel(sources.text("simt/simt_backward.cu"), threads=128, name="backward")
    return [
        Pass(name, kernel, _TILING.block_q, _column_blocks(problem.gradient_shapes[name][3]))
        for name in wanted_of_qkv(problem)
    ]


def _column_blocks(dim: int) -> int:
    return max(1, -(-dim // _COLUMNS))


RUNGS = (
    GpuRung(
        name="gpu-simt",
        adds="blocks, shared memory and shuffles",
        below="cpu",
        options=GENERAL_OPTIONS,
        formats=GENERAL_FORMATS,
        plans=_plans,
        passes=_passes,
    ),
)
