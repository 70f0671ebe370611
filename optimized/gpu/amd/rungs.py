"""The records of the MFMA rungs: what each refuses, where it rounds, and its plans."""

from collections.abc import Iterator
from functools import partial

from attnladder.optimized.gpu import backward, sources
from attnladder.optimized.gpu.decode import DECODE_QUERIES, packed_and_split
from attnladder.optimized.gpu.launch import Gpu, Kernel, Plan, Tiling, row_blocks
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import E4M3FNUZ, F16, FP8, DType, short_name
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.rung import USUAL_OPTIONS
from attnladder.reference.problem import Problem

_WAVES, _LANES, _BLOCK_KV = 4, 64, 64
_BLOCKS_ON_A_UNIT = 2  # as many as its 64 KiB of LDS hold, at head size 128 in f16
# By an instruction's size, which is its M and N.
_F16 = {16: "MFMA_F32_16x16x16_F16", 32: "MFMA_F32_32x32x8_F16"}
_FP8 = {16: "MFMA_F32_16x16x32_F8E4M3FNUZ", 32: "MFMA_F32_32x32x16_F8E4M3FNUZ"}
_VIRTUAL = {size: f"V{name}" for size, name in _FP8.items()}


def _limits(operand: DType, problem: Problem) -> str | None:
    if problem.dim not in (64, 128) or problem.v_dim != problem.dim:
        return "it takes head size 64 or 128, the same in V"
    caches = (F16, *FP8) if operand == F16 else (operand,)
    if problem.q.dtype != operand or not {problem.k.dtype, problem.v.dtype} <= set(caches):
        names = ", ".join(map(short_name, caches))
        return f"it takes Q in {short_name(operand)}, and K and V in {names}"
    return None


def _settings(problem: Problem) -> dict[str, object]:
    flags = {"HAS_ALIBI": int(problem.alibi is not None), "IS_RAGGED": int(problem.is_ragged)}
    return {"DIM": problem.dim, **flags, **sources.format_settings(problem)}


def _plans(
    file: str, qk: dict[int, str], pv: dict[int, str], problem: Problem, gpu: Gpu
) -> Iterator[Plan]:
    is_decode = problem.queries <= DECODE_QUERIES
    settings = _settings(problem) | {"IS_DECODE": int(is_decode)}
    # The larger instruction reads half as much LDS for its work, but a block then needs 128 rows.
    for size in (16, 32) if problem.queries <= 64 else (32, 16):
        source = sources.text(file, settings | {"SIZE": size})
        kernel = Kernel(source, _WAVES * _LANES, wave_size=_LANES)
        tiling = Tiling(qk[size], pv[size], _WAVES * size, _BLOCK_KV)
        plan = Plan(kernel, (row_blocks(problem, tiling.block_q), 1), tiling, f"{size}x{size}")
        resident_blocks = _BLOCKS_ON_A_UNIT * gpu.multiprocessors
        yield packed_and_split(plan, problem, resident_blocks) if is_decode else plan


def _passes(problem: BackwardProblem) -> list[backward.Pass]:
    """One for each gradient, since LDS has no room for a second transposed tile."""
    size = 16  # with the larger instruction, two products' operands would not fit in the registers
    settings = _settings(problem) | {"SIZE": size}
    passes = []
    for name in backward.wanted_of_qkv(problem):
        own = settings | {"GRADIENTS": backward.code_of(name)}
        kernel = Kernel(
            sources.text("amd/mfma_backward.hip", own), _WAVES * _LANES, "backward", _LANES
        )
        passes.append(backward.Pass(name, kernel, _WAVES * size))
    return passes


def _needs_mfma(gpu: Gpu) -> str | None:
    return None if gpu.gfx in ("gfx90a", "gfx942", "gfx950") else "an AMD gfx90a, gfx942 or gfx950"


def _needs_fp8_mfma(gpu: Gpu) -> str | None:
    lacks = {"gfx90a": " (gfx90a has no FP8)", "gfx950": " (the FP8 of gfx950 is e4m3fn)"}
    needed = f"the e4m3fnuz MFMA of an AMD gfx942{lacks.get(gpu.gfx, '')}"
    return None if gpu.gfx == "gfx942" else needed


_mfma_rung = partial(
    GpuRung,
    options=USUAL_OPTIONS - {"softcap", "page_table"},
    precision=lambda problem: Precision().resolve(problem),
)

RUNGS = (
    _mfma_rung(
        name="hip-mfma",
        adds="matrix instructions, in f16",
        below="gpu-simt",
        limits=partial(_limits, F16),
        needs=_needs_mfma,
        plans=partial(_plans, "amd/mfma_f16.hip", _F16, _F16),
        passes=_passes,
        backward_limits=backward.needs_one_format,
    ),
    _mfma_rung(
        name="hip-mfma-fp8",
        adds="FP8; P changes lane between the products",
        below="hip-mfma",
        fp8=E4M3FNUZ,
        limits=partial(_limits, E4M3FNUZ),
        needs=_needs_fp8_mfma,
        plans=partial(_plans, "amd/mfma_fp8.hip", _FP8, _FP8),
    ),
    _mfma_rung(
        name="hip-vmfma-fp8",
        adds="the virtual MFMA; P stays in its lane",
        below="hip-mfma-fp8",
        fp8=E4M3FNUZ,
        limits=partial(_limits, E4M3FNUZ),
        needs=_needs_fp8_mfma,
        plans=partial(_plans, "amd/vmfma_fp8.hip", _FP8, _VIRTUAL),
    ),
)
