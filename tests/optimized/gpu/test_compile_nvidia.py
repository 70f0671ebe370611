"""The NVIDIA rungs through NVRTC with CuPy's options, and what their machine code holds."""

import pytest

from attnladder.optimized.gpu.launch import EMULATED_GPU
from attnladder.optimized.gpu.plans import GPU_RUNGS
from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, F16, F32
from attnladder.reference.problem import Problem
from support.cases import qkv
from support.gpu.toolchains import compile_cuda

pytestmark = pytest.mark.slow
MMA, MMA_FP8, WGMMA, WGMMA_FP8 = "cuda-mma", "cuda-mma-fp8", "cuda-wgmma", "cuda-wgmma-fp8"
PREFILL, DECODE = 256, 1
BUILDS = {"plain": {}, "extras": {"softcap": 9}, "pages": {"page_table": [[0]], "kv_len": 1}}


def compile_cleanly(rung, arch, queries, dim, dtype, cache=None, **options):
    """The machine code of each of the rung's plans."""
    q, k, v = qkv(1, queries, 16, dim, dtype=dtype)
    problem = Problem(q, k.astype(cache or dtype), v.astype(cache or dtype), **options)
    found = []
    for plan in GPU_RUNGS[rung].plans(problem, EMULATED_GPU):
        most = 227 if plan.takes_tensor_maps else 99  # KiB; 99 on sm_86, sm_89 and sm_120
        assert plan.kernel.shared_bytes <= most << 10
        found.append(compile_cuda(plan.kernel.source, arch, plan.kernel.options))
        assert found[-1].spills == {}, plan.label
        for trouble in "serialized", "Performance Loss", "ignored", "warning #":
            assert trouble not in found[-1].log, plan.label
    return found


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    ("rung", "arch", "dtype", "wanted"),
    [
        (MMA, "sm_80", BF16, r"HMMA\.16816\.F32\.BF16 LDSM\.16\.MT88 LDGSTS"),
        (MMA, "sm_90", F16, r"HMMA\.16816\.F32\s LDSM\.16\.MT88 LDGSTS"),
        (MMA_FP8, "sm_89", E4M3FN, r"QMMA\.16832\.F32\.E4M3 LDSM\.16\.MT88 LDGSTS"),
        (WGMMA, "sm_90", F16, r"HGMMA\.64x1\d\dx16\.F32\s UTMALDG USETMAXREG"),
        (WGMMA_FP8, "sm_90", E4M3FN, r"QGMMA\.64x\d\d\dx32\.F32\.E4M3 UTMALDG USETMAXREG"),
    ],
)
def test_each_rung_has_its_instructions(rung, arch, dtype, wanted, dim, build):
    for kernel in compile_cleanly(rung, arch, PREFILL, dim, dtype, **BUILDS[build]):
        assert [pattern for pattern in wanted.split() if not kernel.count(pattern)] == []
        assert kernel.count("[HQ]G?MMA") == kernel.count(wanted[:4])


@pytest.mark.parametrize("dim", [192, 256])
@pytest.mark.parametrize("build", ["plain", "extras"])
@pytest.mark.parametrize(
    ("rung", "arch", "queries"),
    [(MMA, "sm_80", PREFILL), (MMA, "sm_90", DECODE), (WGMMA, "sm_90", PREFILL)],
)
def test_wide_heads(rung, arch, queries, build, dim):
    (kernel,) = compile_cleanly(rung, arch, queries, dim, BF16, **BUILDS[build])
    assert kernel.count("HG?MMA")


def test_wgmma_in_bf16():
    for kernel in compile_cleanly(WGMMA, "sm_90", PREFILL, 128, BF16, out_dtype=F32):
        assert kernel.count(r"HGMMA\S*\.BF16")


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
    (kernel,) = compile_cleanly(MMA, arch, queries, 128, dtype, cache)
    assert kernel.count("HMMA")


def test_hopper_turns_the_fp8_mma_into_f16():
    """So there it is no faster than f16, but for the bytes that it reads."""
    (kernel,) = compile_cleanly(MMA_FP8, "sm_90", DECODE, 128, E4M3FN)
    assert kernel.count("HMMA")
    assert not kernel.count("QMMA")
