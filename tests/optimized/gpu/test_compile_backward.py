"""The backward kernels through the real compilers."""

import numpy as np
import pytest

from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.plans import GPU_RUNGS
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import BF16, F16, F32
from support.cases import qkv
from support.gpu.toolchains import compile_cuda, compile_hip

pytestmark = pytest.mark.slow


def passes(rung, dim, dtype=F16, **options):
    q, k, v = qkv(dim=dim, dtype=dtype)
    problem = BackwardProblem(q, q, k, v, q, np.zeros(q.shape[:3], F32), **options)
    return GPU_RUNGS[rung].passes(problem)


@pytest.mark.parametrize(
    ("arch", "dim", "dtype", "options"),
    [
        ("sm_90", 64, F16, {}),
        ("sm_90", 128, BF16, {}),
        ("sm_80", 128, F16, {"softcap": 9}),
        ("sm_90", 256, BF16, {}),
    ],
    ids=str,
)
def test_mma(arch, dim, dtype, options):
    for each in passes("cuda-mma", dim, dtype, **options):
        assert each.kernel.shared_bytes <= 99 << 10  # what sm_86, sm_89 and sm_120 allow
        kernel = compile_cuda(each.kernel.source, arch)
        assert kernel.spills == {}, each.gives
        assert "warning #" not in kernel.log
        assert kernel.count("HMMA")
        assert not kernel.count("ATOM|RED")


@pytest.mark.parametrize(("arch", "dim"), [("gfx942", 128), ("gfx90a", 64)])
def test_mfma(arch, dim):
    for each in passes("hip-mfma", dim):
        kernel = compile_hip(each.kernel.source, arch)
        assert (kernel.warnings, kernel.spills) == ("", {}), each.gives
        products = 2 if each.gives == "v" else 3
        assert kernel.count("v_mfma") == products * 64 * dim // (16 * 16)


@pytest.mark.parametrize("file", ["simt_backward.cu", "shared_backward.cu"])
def test_simt(file):
    source = sources.text(f"simt/{file}")
    assert compile_hip(source).count("scratch_") == 0
    log = compile_cuda(source, "sm_75").log
    assert log.count(" 0 bytes stack frame") == log.count("bytes stack frame") > 0
