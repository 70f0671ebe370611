"""The records of `cuda-wgmma` and `cuda-wgmma-fp8`, and their tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from attnladder.optimized.gpu.launch import Gpu, Kernel, Plan, Tiling, row_blocks
from attnladder.optimized.gpu.nvidia import builds
from attnladder.optimized.gpu.nvidia.builds import Build
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.reference.core.formats import BF16, E4M3FN, F16
from attnladder.reference.core.rung import USUAL_OPTIONS
from attnladder.reference.problem import Problem

# CuPy adds -arch=sm_90 after this. From 12.9 on, NVRTC takes both and keeps the `a`.
WGMMA_OPTIONS, _LEAST_COMPILER = ("-arch=sm_90a",), (12, 9)


@dataclass(frozen=True)
class Tiles:
    """The settings of this name in settings.cuh."""

    block_kv: int
    stages: int
    consumers: int = 2
    producer_registers: int = 40
    runs_ahead: bool = True
    polynomial_every: int = 0

    @property
    def block_q(self) -> int:
        return 64 * self.consumers


SQUARE = Tiles(block_kv=128, stages=3)
# A longer tile pays for its waits, its max and its correction less often.
LONG = Tiles(block_kv=176, stages=2)
# A mask or a bias takes the registers that running ahead needs.
SQUARE_WITH_EXTRAS = replace(SQUARE, runs_ahead=False)
# FP8 has a second accumulator, which can share its registers with the scores only by taking turns.
SQUARE_FP8 = replace(SQUARE, producer_registers=56, runs_ahead=False)
LONG_FP8 = replace(SQUARE_FP8, block_kv=224, stages=2)
# Past a head size of 128, the output takes half of the registers and Q a quarter of shared memory.
WIDE = Tiles(block_kv=64, stages=2)


def tiles_for(problem: Problem) -> list[Tiles]:
    """Those that fit in the registers, the fastest first."""
    build = Build.of(problem)
    if build.dim > 128:
        return [replace(WIDE, runs_ahead=not build.has_extras)]
    is_fp8 = build.operand == E4M3FN
    square, long = (SQUARE_FP8, LONG_FP8) if is_fp8 else (SQUARE, LONG)
    if build.has_extras and not is_fp8:
        return [SQUARE_WITH_EXTRAS]
    if build.has_extras or build.has_pages:
        return [square]
    # A long tile wastes more of its keys at the edges of the band.
    keys = max((len(band.keys_for(range(band.q_len))) for band in set(problem.bands)), default=0)
    has_edges = problem.causal or problem.window is not None
    choices = [long, square] if keys >= (8192 if has_edges else 2048) else [square, long]
    return choices + [replace(tiles, polynomial_every=8) for tiles in choices if is_fp8]


def plan_with(tiles: Tiles, problem: Problem, gpu: Gpu) -> Plan:
    build = Build.of(problem)
    qk = build.instruction(64, tiles.block_kv)
    pv = build.instruction(64, 64 if build.dim % 128 else 128)
    items = row_blocks(problem, tiles.block_q)
    return Plan(
        _kernel(build, tiles),
        (min(gpu.multiprocessors, items), 1),
        Tiling(qk, pv, tiles.block_q, tiles.block_kv),
        repr(tiles),
        takes_tensor_maps=True,
        in_pairs=problem.causal and items > gpu.multiprocessors,
    )


def _plans(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    return (plan_with(tiles, problem, gpu) for tiles in tiles_for(problem))


@cache
def _kernel(build: Build, tiles: Tiles) -> Kernel:
    is_fp8 = build.operand == E4M3FN
    tile = build.tile_bytes(tiles.block_kv, build.operand)
    rings = [build.tile_bytes(tiles.block_q, build.operand), tiles.stages * tile]  # Q and K
    if is_fp8:  # V transposed, in slabs of 128 keys, and V as it is stored
        rings += tiles.stages * build.dim * 128 * -(-tiles.block_kv // 128), 2 * tile
    else:
        rings.append(tiles.stages * tile)
    shared_bytes = sum(ring + 1024 for ring in rings)  # its barriers, padded
    settings = vars(tiles) | {"has_stored_v": is_fp8, "shared_bytes": shared_bytes}
    source, threads = build.text("nvidia/wgmma/wgmma.cu", settings), 128 * (1 + tiles.consumers)
    return Kernel(source, threads, shared_bytes=shared_bytes, options=WGMMA_OPTIONS)


def _needs(gpu: Gpu) -> str | None:
    if gpu.capability != 90:
        return "an NVIDIA sm_90"
    return None if gpu.compiler >= _LEAST_COMPILER else "NVRTC 12.9 or later"


_wgmma_rung = partial(
    GpuRung,
    options=USUAL_OPTIONS,
    precision=builds.precision,
    needs=_needs,
    # A mistake with its barriers would hang a device, which no check of a result can catch.
    is_automatic=False,
    plans=_plans,
)

RUNGS = (
    _wgmma_rung(
        name="cuda-wgmma",
        adds="warpgroup MMA, TMA and a producer",
        below="cuda-mma",
        limits=partial(builds.limits, (F16, BF16), ()),
    ),
    _wgmma_rung(
        name="cuda-wgmma-fp8",
        adds="FP8; V transposed, and sums kept in f32",
        below="cuda-wgmma",
        fp8=E4M3FN,
        limits=partial(builds.limits, (E4M3FN,), ()),
    ),
)
