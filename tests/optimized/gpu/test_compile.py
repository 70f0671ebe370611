"""Every GPU kernel through the real compilers, and what their machine code holds."""

import itertools

import numpy as np
import pytest

from attnladder.optimized.gpu import sources
from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, F16, F32, F64
from attnladder.reference.problem import Problem
from support import ROOT
from support.cases import MFMA_RUNGS, mfma_plan, operand_dtype, qkv
from support.gpu.toolchains import CROSS_LANE, compile_cuda, compile_hip, compile_with_clang

pytestmark = pytest.mark.slow
every_rung = pytest.mark.parametrize("rung", MFMA_RUNGS)
both_sizes = pytest.mark.parametrize("size", [16, 32])
both_dims = pytest.mark.parametrize("dim", [64, 128])

SIMT = sources.text("simt/simt.cu")
KERNEL_FILES = sorted(
    path for suffix in ("cu", "hip") for path in (ROOT / "optimized/gpu").rglob(f"*.{suffix}")
)
CACHES = [{"k": dtype, "v": dtype} for dtype in (E4M3FN, E4M3FNUZ, E5M2)] + [{"k": E4M3FN}]
# Each format once as the output and once as the bias.
OUT_AND_BIAS = [
    {"out": out, "bias": bias}
    for out, bias in itertools.pairwise((F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2, F64))
]
# Its array is indexed by a variable, so it cannot stay in registers.
SPILLING = """
extern "C" __global__ void attention(int* data) {
  int local[512];
  for (int i = 0; i < 512; i++) local[data[i] % 512] = i;
  data[threadIdx.x] = local[data[threadIdx.x] % 512];
}
"""


def compile_for(arch, source):
    return (compile_with_clang if arch == "gfx950" else compile_hip)(source, arch)


def compile_cleanly(rung, size, dim, k=None, v=None, out=F16, bias=F32, queries=64, arch="gfx942"):
    q = qkv(queries=queries, dim=dim, dtype=operand_dtype(rung))[0]
    caches = (q.astype(dtype or q.dtype) for dtype in (k, v))
    problem = Problem(q, *caches, out_dtype=out, bias=np.zeros(1, bias))
    kernel = compile_for(arch, mfma_plan(rung, problem, size).kernel.source)
    assert (kernel.warnings, kernel.spills) == ("", {})
    k, types = (256 // size, "f16") if rung == "hip-mfma" else (512 // size, "fp8_fp8")
    # Two products of `size` queries, 64 keys and `dim`, and no other MFMA.
    needed = 2 * 64 * dim // (size * k)
    assert kernel.count(f"v_mfma_f32_{size}x{size}x{k}_?{types} ") == needed
    assert kernel.count("v_mfma") == needed
    return kernel


def names(formats):
    return "-".join(f"{name}={dtype}" for name, dtype in formats.items())


@every_rung
@both_sizes
@both_dims
def test_each_rung_has_its_mfma_and_wide_loads(rung, size, dim):
    kernel = compile_cleanly(rung, size, dim)
    assert kernel.count("global_load_dwordx4")
    assert kernel.count("ds_read_b128")


@both_sizes
@both_dims
@pytest.mark.parametrize("formats", CACHES, ids=names)
def test_f16_with_an_fp8_cache(size, dim, formats):
    compile_cleanly("hip-mfma", size, dim, **formats)


@pytest.mark.parametrize("cache", [None, E4M3FN, E4M3FNUZ], ids=str)
@pytest.mark.parametrize(
    ("arch", "native"), [("gfx90a", "none"), ("gfx942", E4M3FNUZ), ("gfx950", E4M3FN)], ids=str
)
def test_each_target_converts_only_its_own_fp8(arch, native, cache):
    kernel = compile_cleanly("hip-mfma", 32, 128, cache, cache, arch=arch)
    assert bool(kernel.count("v_cvt_pk_f32_fp8")) == (cache is native)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950"])
def test_the_fp8_rungs_do_not_compile_where_they_would_be_wrong(arch):
    with pytest.raises(AssertionError, match="undeclared identifier 'pack_e4m3fnuz'"):
        compile_cleanly("hip-vmfma-fp8", 16, 64, arch=arch)


@every_rung
@both_sizes
def test_decode(rung, size):
    compile_cleanly(rung, size, 128, queries=1)


@every_rung
@pytest.mark.parametrize("formats", OUT_AND_BIAS, ids=names)
def test_outputs_and_biases_where_registers_are_scarcest(rung, formats):
    compile_cleanly(rung, 32, 128, **formats)


@both_sizes
@both_dims
def test_the_virtual_rung_crosses_lanes_only_as_f16_does(size, dim):
    f16, native, virtual = (
        compile_cleanly(rung, size, dim).count(CROSS_LANE) for rung in MFMA_RUNGS
    )
    assert f16 == virtual < native


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100"])
def test_simt_on_amd(arch):
    kernel = compile_for(arch, SIMT)
    assert (kernel.warnings, kernel.spills) == ("", {})
    assert not kernel.count("v_mfma")


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_simt_on_nvidia(arch):
    kernel = compile_cuda(SIMT, arch)
    assert "warning" not in kernel.log
    assert kernel.spills == {}


@pytest.mark.parametrize("path", KERNEL_FILES, ids=lambda path: path.name)
def test_each_file_compiles_alone(path):
    """The compiler follows the includes itself, and is given no setting."""
    source = f'#include "{path}"'
    if path.suffix == ".cu":
        assert "Compiling entry function" in compile_cuda(source, "sm_90a").log
    if "nvidia" not in path.parts:
        assert compile_hip(source).count("s_endpgm")


def test_the_kernels_that_make_tables_keep_their_arguments_out_of_scratch_memory():
    source = sources.text("runtime/tables.cu")
    assert compile_cuda(source, "sm_75").log.count(" 0 bytes stack frame") == source.count(
        "__global__"
    )
    assert compile_hip(source).count("scratch_") == 0


def test_scratch_memory_is_noticed():
    assert compile_hip(SPILLING).spills["private_segment_fixed_size"] >= 2048
    assert compile_cuda(SPILLING, "sm_90").spills["stack frame"] >= 2048


def test_an_error_names_the_kernels_own_file():
    broken = SIMT.replace("fast_exp(row_max", "no_such_function(row_max")
    with pytest.raises(AssertionError, match=r"simt\.cu:\d+.*no_such_function"):
        compile_hip(broken)
