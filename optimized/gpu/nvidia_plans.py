"""The NVIDIA rungs: what each refuses, where it rounds, and the kernel that a problem gets."""

import math
from dataclasses import dataclass
from functools import cache

from attnladder.optimized.gpu import call
from attnladder.optimized.gpu.launch import Plan
from attnladder.optimized.gpu.sources import format_constants, joined
from attnladder.reference.core.config import NO_SETTINGS
from attnladder.reference.core.formats import BF16, E4M3FN, F16, FP8, DType, short_name
from attnladder.reference.core.precision import NVIDIA_FP8, Precision
from attnladder.reference.lanes.instructions import INSTRUCTIONS
from attnladder.reference.problem import Problem

MMA, MMA_FP8, WGMMA, WGMMA_FP8 = "cuda-mma", "cuda-mma-fp8", "cuda-wgmma", "cuda-wgmma-fp8"
OPERANDS = {MMA: (F16, BF16), MMA_FP8: (E4M3FN,), WGMMA: (F16, BF16), WGMMA_FP8: (E4M3FN,)}
MAX_DIM = 128
DECODE_QUERIES = 16  # up to here, the mma rungs pack heads and split keys
WGMMA_OPTIONS = ("-arch=sm_90a",)  # CuPy adds -arch=sm_90 after it, and NVRTC keeps the `a`
# The compute capabilities that can run each.
CAPABILITIES = {MMA: (80, None), MMA_FP8: (89, None), WGMMA: (90, 90), WGMMA_FP8: (90, 90)}

_COMMON_FILES = "tiles.cuh", "softmax.cuh", "results.cuh"
_WGMMA_FILES = "hopper.cuh", *_COMMON_FILES, "wgmma_rings.cuh", "wgmma_producer.cuh", "wgmma.cu"


@dataclass(frozen=True)
class Formats:
    """All that a kernel's text depends on, beyond its tiles."""

    dim: int  # 64 or 128; a smaller head is padded with zeros
    operand: DType
    k: DType
    v: DType
    out: DType
    bias: DType
    has_extras: bool  # a mask, a bias or a softcap

    def tile_bytes(self, rows: int, dtype: DType) -> int:
        return rows * max(128, self.dim * dtype.itemsize)

    def constants(self) -> dict[str, object]:
        formats = {name: getattr(self, name) for name in ("operand", "k", "v", "out", "bias")}
        return {"DIM": self.dim, "HAS_EXTRAS": int(self.has_extras), **format_constants(**formats)}


@dataclass(frozen=True)
class MmaTiles:
    warps: int
    warp_tiles: int  # of 16 rows
    block_kv: int
    stages: int
    min_blocks: int  # on a multiprocessor, which caps the registers
    is_decode: bool = False

    @property
    def block_q(self) -> int:
        return 16 * self.warp_tiles * self.warps


@dataclass(frozen=True)
class WgmmaTiles:
    consumers: int  # warpgroups of 64 rows
    stages: int
    producer_registers: int
    block_kv: int = 128

    @property
    def block_q(self) -> int:
        return 64 * self.consumers


Tiles = MmaTiles | WgmmaTiles


def formats_of(problem: Problem) -> Formats:
    dim = 64 if max(problem.dim, problem.v_dim) <= 64 else MAX_DIM
    has_extras = bool(problem.softcap) or not problem.mask is problem.bias is None
    dtypes = problem.q.dtype, problem.k.dtype, problem.v.dtype, problem.out_dtype
    return Formats(dim, *dtypes, call.bias_dtype(problem), has_extras)


def tiles_for(rung: str, formats: Formats, queries: int) -> Tiles:
    """Chosen so that no register spills, and not yet by timing."""
    if rung in (WGMMA, WGMMA_FP8):
        return WgmmaTiles(consumers=2, stages=3, producer_registers=40)
    if queries <= DECODE_QUERIES:
        return MmaTiles(warps=1, warp_tiles=1, block_kv=32, stages=3, min_blocks=4, is_decode=True)
    has_room = formats.dim == 64 and not formats.has_extras  # for a second 16 rows in each warp
    return MmaTiles(warps=4, warp_tiles=1 + has_room, block_kv=64, stages=2, min_blocks=2)


def instructions(rung: str, formats: Formats) -> tuple[str, str]:
    """Those of the QK and the PV product."""
    k = 32 // formats.operand.itemsize
    shapes = [(16, 8, k)] * 2 if rung in (MMA, MMA_FP8) else [(64, 128, k), (64, formats.dim, k)]
    names = {(each.shape, each.dtype): name for name, each in INSTRUCTIONS.items()}
    qk, pv = (names[shape, formats.operand] for shape in shapes)
    return qk, pv


def refusal(rung: str, problem: Problem) -> str | None:
    if max(problem.dim, problem.v_dim) > MAX_DIM:
        return f"it takes head sizes up to {MAX_DIM}"
    caches = {problem.k.dtype, problem.v.dtype} - {problem.q.dtype, *(FP8 if rung == MMA else ())}
    if problem.q.dtype not in OPERANDS[rung] or caches:
        names = " or ".join(map(short_name, OPERANDS[rung]))
        return f"it takes Q in {names}, and K and V in the same{' or in FP8' * (rung == MMA)}"
    if problem.config == NO_SETTINGS:
        return None
    formats = formats_of(problem)
    tiles = tiles_for(rung, formats, problem.queries)
    own = *instructions(rung, formats), tiles.block_q, tiles.block_kv
    if not problem.config.allows(*own):
        return "its config here is {} then {}, with block_q {} and block_kv {}".format(*own)
    return None


def precision(problem: Problem) -> Precision:
    return (NVIDIA_FP8 if problem.q.dtype == E4M3FN else Precision()).resolve(problem)


def plan(rung: str, problem: Problem, multiprocessors: int, tiles: Tiles | None = None) -> Plan:
    formats = formats_of(problem)
    tiles = tiles or tiles_for(rung, formats, problem.queries)
    text, shared_bytes = source(formats, tiles)
    matrices = problem.batch * problem.heads
    if isinstance(tiles, WgmmaTiles):
        blocks = min(multiprocessors, matrices * -(-problem.queries // tiles.block_q))
        box_rows = tiles.block_q, tiles.block_kv, tiles.block_kv
        threads = 128 * (1 + tiles.consumers)
        return Plan(text, (blocks, 1), threads, 32, shared_bytes, box_rows, WGMMA_OPTIONS)

    groups = (problem.heads // (cache.shape[1] or 1) for cache in (problem.k, problem.v))
    pack = (math.gcd(*groups) or 1) if tiles.is_decode else 1
    blocks = matrices // pack * -(-problem.queries * pack // tiles.block_q)
    splits, merge = 1, None
    if tiles.is_decode:
        # As many splits as can run at once, so long as each has a few tiles to pay for its start.
        longest = max((len(b.keys_for(range(problem.queries))) for b in problem.bands), default=0)
        room = tiles.min_blocks * multiprocessors // (blocks or 1)
        splits = max(1, min(room, longest // (4 * tiles.block_kv)))
        merge = Plan(merge_source(), (matrices * problem.queries, 1), MAX_DIM, 32)
    return Plan(text, (blocks, splits), 32 * tiles.warps, 32, shared_bytes, pack=pack, merge=merge)


@cache
def merge_source() -> str:
    return joined({}, "merge.cu")


@cache
def source(formats: Formats, tiles: Tiles) -> tuple[str, int]:
    """A kernel's text, and the size of its struct `Shared`."""
    is_fp8 = formats.operand == E4M3FN
    q = formats.tile_bytes(tiles.block_q, formats.operand)
    k, v = (formats.tile_bytes(tiles.block_kv, dtype) for dtype in (formats.k, formats.v))
    constants = formats.constants() | {name.upper(): int(n) for name, n in vars(tiles).items()}
    files: tuple[str, ...]
    if isinstance(tiles, MmaTiles):
        shared = q + tiles.stages * (k + v)
        operands = "mma_fp8.cuh" if is_fp8 else "mma_16bit.cuh"
        files = *_COMMON_FILES, "mma_operands.cuh", operands, "mma.cu"
    else:
        rings = [q, tiles.stages * k, tiles.stages * v]
        if is_fp8:
            rings[2:] = tiles.stages * formats.dim * tiles.block_kv, 2 * v
        shared = sum(ring + 1024 for ring in rings)  # its barriers, padded
        constants["HAS_STORED_V"] = int(is_fp8)
        files = _WGMMA_FILES
    return joined(constants | {"SHARED_BYTES": shared}, "ampere.cuh", *files), shared
