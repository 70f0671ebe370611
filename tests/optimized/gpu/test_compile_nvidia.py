"""The NVIDIA rungs through NVRTC with CuPy's options, and what their machine code holds."""

import pytest

from attnladder.optimized.gpu import nvidia_plans
from attnladder.optimized.gpu.nvidia_plans import MMA, MMA_FP8, WGMMA, WGMMA_FP8, Formats
from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, F16, F32
from support.toolchains import compile_cuda

pytestmark = pytest.mark.slow
PREFILL, DECODE = 4096, 1


def compile_cleanly(rung, arch, queries, dim, dtype, cache=None, out=F16, has_extras=False):
    cache = dtype if cache is None else cache
    formats = Formats(dim, dtype, cache, cache, out, F32, has_extras)
    source, shared_bytes = nvidia_plans.source(
        formats, nvidia_plans.tiles_for(rung, formats, queries)
    )
    is_hopper = rung in (WGMMA, WGMMA_FP8)
    assert shared_bytes <= (227 if is_hopper else 99) << 10  # 99 KiB on sm_86, sm_89 and sm_120
    kernel = compile_cuda(source, arch, nvidia_plans.WGMMA_OPTIONS if is_hopper else ())
    assert kernel.spills == {}
    for trouble in "serialized", "Performance Loss", "ignored", "warning #":
        assert trouble not in kernel.log
    return kernel


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize(
    ("rung", "arch", "dtype", "wanted"),
    [
        (MMA, "sm_80", BF16, r"HMMA\.16816\.F32\.BF16 LDSM\.16\.MT88 LDGSTS"),
        (MMA, "sm_90", F16, r"HMMA\.16816\.F32\s LDSM\.16\.MT88 LDGSTS"),
        (MMA_FP8, "sm_89", E4M3FN, r"QMMA\.16832\.F32\.E4M3 LDSM\.16\.MT88 LDGSTS"),
        (WGMMA, "sm_90", F16, r"HGMMA\.64x128x16\.F32\s UTMALDG USETMAXREG"),
        (WGMMA_FP8, "sm_90", E4M3FN, r"QGMMA\.64x128x32\.F32\.E4M3 UTMALDG USETMAXREG"),
    ],
)
def test_each_rung_has_its_instructions(rung, arch, dtype, wanted, dim, has_extras):
    kernel = compile_cleanly(rung, arch, PREFILL, dim, dtype, has_extras=has_extras)
    assert [pattern for pattern in wanted.split() if not kernel.count(pattern)] == []
    assert kernel.count("[HQ]G?MMA") == kernel.count(wanted[:4])


def test_wgmma_in_bf16():
    assert compile_cleanly(WGMMA, "sm_90", PREFILL, 128, BF16, out=F32).count(r"HGMMA\S*\.BF16")


@pytest.mark.parametrize(
    ("arch", "queries", "dtype", "cache"),
    [
        ("sm_80", DECODE, F16, E4M3FN),
        ("sm_86", DECODE, BF16, E4M3FNUZ),
        ("sm_90", DECODE, F16, F16),
        ("sm_90", PREFILL, BF16, E4M3FN),
        ("sm_120", PREFILL, F16, E5M2),
    ],
)
def test_decode_and_fp8_caches(arch, queries, dtype, cache):
    assert compile_cleanly(MMA, arch, queries, 128, dtype, cache).count("HMMA")


def test_hopper_turns_the_fp8_mma_into_f16():
    """This is why `auto` passes over `cuda-mma-fp8` there."""
    kernel = compile_cleanly(MMA_FP8, "sm_90", DECODE, 128, E4M3FN)
    assert kernel.count("HMMA")
    assert not kernel.count("QMMA")


def test_merge():
    assert compile_cuda(nvidia_plans.merge_source(), "sm_80").spills == {}
