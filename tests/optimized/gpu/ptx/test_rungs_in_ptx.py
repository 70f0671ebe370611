"""Our CUDA rungs as the PTX that NVRTC makes for CuPy, inline assembly and all."""

import pytest

from attnladder.emulator import CompileError, RawKernel
from attnladder.optimized.gpu import emulated
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32
from support.cases import assert_rung_is_right, qkv
from support.gpu.toolchains import compile_to_ptx

pytestmark = pytest.mark.slow


def run_in_ptx(monkeypatch, rung, arch, dtype, queries, dim, typo=("", "")):
    """Holds the rung to its bound. Returns the PTX of each kernel that it launched."""
    texts = []

    def built(kernel):
        assert typo[0] in kernel.source
        texts.append(compile_to_ptx(kernel.source.replace(*typo), arch, kernel.options))
        return RawKernel.from_ptx(texts[-1], kernel.name)

    monkeypatch.setattr(emulated, "_built", built)
    arrays = qkv(2, queries, 400, dim, kv_heads=1, dtype=dtype)
    assert_rung_is_right(rung, arrays, causal=True, past_len="end", kv_len=[333])
    return texts


@pytest.mark.parametrize(
    ("rung", "arch", "dtype", "queries", "dim", "instruction"),
    [
        ("gpu-simt", "sm_80", F32, 20, 24, "shfl.sync"),
        ("cuda-mma", "sm_80", BF16, 150, 64, "mma.sync"),
        ("cuda-mma", "sm_80", F16, 1, 128, "mma.sync"),
        ("cuda-mma-fp8", "sm_89", E4M3FN, 150, 64, "e4m3.e4m3"),
        ("cuda-wgmma", "sm_90", F16, 150, 128, "wgmma.mma_async"),
        ("cuda-wgmma-fp8", "sm_90", E4M3FN, 150, 128, "wgmma.mma_async"),
    ],
)
def test_each_rung_agrees_with_float64(monkeypatch, rung, arch, dtype, queries, dim, instruction):
    assert instruction in run_in_ptx(monkeypatch, rung, arch, dtype, queries, dim)[0]


@pytest.mark.parametrize(
    ("typo", "error", "message"),
    [
        (("bf16x2.f32 %0, %2, %1", "bf16x2.f32 %0, %1, %2"), AssertionError, "bound"),
        (("cp.async.wait_group", "cp.async.wait_grup"), CompileError, r"(?s)grup.*ampere\.cuh"),
    ],
)
def test_a_typo_in_inline_ptx_is_caught(monkeypatch, typo, error, message):
    with pytest.raises(error, match=message):
        run_in_ptx(monkeypatch, "cuda-mma", "sm_80", BF16, 64, 64, typo)
