"""The records of `cuda-mma` and `cuda-mma-fp8`, and their tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from attnladder.optimized.gpu import backward
from attnladder.optimized.gpu.decode import DECODE_QUERIES, packed_and_split
from attnladder.optimized.gpu.launch import Gpu, Kernel, Plan, Tiling, row_blocks
from attnladder.optimized.gpu.nvidia import builds
from attnladder.optimized.gpu.nvidia.builds import Build
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import BF16, E4M3FN, F16, FP8
from attnladder.reference.core.rung import USUAL_OPTIONS
from attnladder.reference.problem import Problem


@dataclass(frozen=True)
class Tiles:
    """The settings of this name in settings.cuh."""

    warps: int
    warp_tiles: int
    block_kv: int
    stages: int
    min_blocks: int
    is_decode: bool = False

    @property
    def block_q(self) -> int:
        return 16 * self.warp_tiles * self.warps


DECODE = Tiles(warps=1, warp_tiles=1, block_kv=32, stages=3, min_blocks=4, is_decode=True)
SHORT = Tiles(warps=4, warp_tiles=1, block_kv=64, stages=2, min_blocks=2)
# Each operand of K and V that a warp loads serves two products, which halves the loads.
TALL = Tiles(warps=4, warp_tiles=2, block_kv=64, stages=2, min_blocks=2)
# Past a head size of 128, these fit in the 99 KiB that the smallest GPUs allow a block.
WIDE, WIDE_DECODE = replace(SHORT, block_kv=32), replace(DECODE, stages=2, min_blocks=3)


def tiles_for(problem: Problem, gpu: Gpu) -> list[Tiles]:
    """Those that fit in the registers, the fastest first."""
    build = Build.of(problem)
    if problem.queries <= DECODE_QUERIES:
        return [WIDE_DECODE if build.dim > 128 else DECODE]
    if build.dim > 128:
        return [WIDE]
    is_plain = build.k == build.v == build.operand != E4M3FN
    is_plain &= not (build.has_pages or build.is_ragged)
    if build.has_extras or not (build.dim == 64 or is_plain):
        return [SHORT]
    has_room = TALL.min_blocks * (_kernel(build, TALL).shared_bytes + 1024) <= gpu.shared_bytes
    fills_the_gpu = row_blocks(problem, TALL.block_q) >= gpu.multiprocessors
    return [TALL, SHORT] if has_room and fills_the_gpu else [SHORT, TALL]


def plan_with(tiles: Tiles, problem: Problem, gpu: Gpu) -> Plan:
    build = Build.of(problem)
    kernel, instruction = _kernel(build, tiles), build.instruction(16, 8)
    tiling = Tiling(instruction, instruction, tiles.block_q, tiles.block_kv)
    plan = Plan(kernel, (row_blocks(problem, tiles.block_q), 1), tiling, repr(tiles))
    resident_blocks = tiles.min_blocks * gpu.multiprocessors
    return packed_and_split(plan, problem, resident_blocks) if tiles.is_decode else plan


def _plans(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    return (plan_with(tiles, problem, gpu) for tiles in tiles_for(problem, gpu))


@cache
def _kernel(build: Build, tiles: Tiles) -> Kernel:
    k, v = (build.tile_bytes(tiles.block_kv, dtype) for dtype in (build.k, build.v))
    shared_bytes = build.tile_bytes(tiles.block_q, build.operand) + tiles.stages * (k + v)
    shared_bytes += 64  # for a `Work`
    file = "mma_fp8.cu" if build.operand == E4M3FN else "mma_16bit.cu"
    source = build.text(f"nvidia/mma/{file}", vars(tiles) | {"shared_bytes": shared_bytes})
    return Kernel(source, 32 * tiles.warps, shared_bytes=shared_bytes)


def _passes(problem: BackwardProblem) -> list[backward.Pass]:
    build, wanted = Build.of(problem), backward.wanted_of_qkv(problem)
    # One pass gives both dK and dV, and so finds P once, if the two fit in the registers together.
    if {"k", "v"} <= set(wanted) and problem.k.shape[1] == problem.v.shape[1] and build.dim <= 128:
        wanted[-2:] = ["kv"]
    return [_pass(build, gives) for gives in wanted]


@cache
def _pass(build: Build, gives: str) -> backward.Pass:
    """Here `block_q` counts the rows that a block owns, and `block_kv` the visitors in a tile."""
    tiles = SHORT
    if build.dim > 128:
        tiles = replace(WIDE, warps=2)
    elif build.has_extras or (gives == "kv" and build.dim == 128):
        tiles = replace(SHORT, block_kv=32)
    visitors = 2 * build.tile_bytes(tiles.block_kv, build.operand)
    visitors += tiles.block_kv * backward.ROW_BYTES
    shared_bytes = 2 * build.tile_bytes(tiles.block_q, build.operand) + tiles.stages * visitors
    settings = vars(tiles) | {"shared_bytes": shared_bytes, "gradients": backward.code_of(gives)}
    source = build.text("nvidia/mma/mma_backward.cu", settings)
    kernel = Kernel(source, 32 * tiles.warps, "backward", shared_bytes=shared_bytes)
    return backward.Pass(gives, kernel, tiles.block_q)


def _needs(least: int, gpu: Gpu) -> str | None:
    return None if gpu.capability >= least else f"an NVIDIA sm_{least} or later"


RUNGS = (
    GpuRung(
        name="cuda-mma",
        adds="mma.sync, ldmatrix and cp.async",
        below="gpu-simt",
        options=USUAL_OPTIONS,
        limits=partial(builds.limits, (F16, BF16), FP8),
        precision=builds.precision,
        needs=partial(_needs, 80),
        plans=_plans,
        passes=_passes,
        backward_limits=backward.needs_one_format,
    ),
    GpuRung(
        name="cuda-mma-fp8",
        adds="FP8; keys reordered so P stays in its lane",
        below="cuda-mma",
        fp8=E4M3FN,
        options=USUAL_OPTIONS,
        limits=partial(builds.limits, (E4M3FN,), ()),
        precision=builds.precision,
        needs=partial(_needs, 89),
        plans=_plans,
    ),
)
