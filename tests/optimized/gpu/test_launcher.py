"""The CuPy launcher's own logic, against a stand-in for CuPy. Nothing here meets a real device."""

import sys

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.gpu import device
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, F16, F64, FP8
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import qkv
from support.fake_cupy import FakeCupy


@pytest.fixture
def install(monkeypatch):
    def installed(cupy):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr(device, "_checked", set())
        monkeypatch.setattr(device, "encode_tensor_map", encode_tensor_map)
        device._cupy.cache_clear()
        return cupy

    yield installed
    device._cupy.cache_clear()


def test_device_arrays_stay_on_the_device(install):
    cupy = install(FakeCupy(75))
    arrays = [array.swapaxes(1, 2) for array in qkv(4, 9, 70, 24, kv_heads=2, dtype=BF16)]
    mask = np.random.default_rng(0).random((9, 70)) < 0.5
    options = {"layout": "bshd", "causal": True, "past_len": "end", "sinks": [0, 1, 2, 3]}
    *resident, resident_mask = map(cupy.asarray, (*arrays, mask))
    al.attention(*resident, **options)
    assert len(cupy.launches) == 2  # the first was the kernel's check of itself

    cupy.uploaded = cupy.downloaded = 0
    out, lse = al.attention(*resident, mask=resident_mask, return_lse=True, **options)
    assert (len(cupy.launches), cupy.downloaded) == (3, 0)
    assert cupy.uploaded == 0  # the small tables are still there
    assert out.dtype == BF16
    al.assert_attention_close(out.get(), *arrays, lse=lse.get(), mask=mask, **options)


@pytest.mark.parametrize(
    ("arch", "dtype", "queries", "instruction"),
    [
        ("gfx942:sramecc+", F16, 5, "MFMA_F32_16x16x16_F16"),
        ("gfx942", E4M3FNUZ, 5, "MFMA_F32_16x16x32_F8E4M3FNUZ"),
        ("gfx942", BF16, 5, None),
        ("gfx90a", F16, 5, None),
        (75, F16, 20, None),
        (80, E4M3FN, 20, None),
        (89, E4M3FN, 20, "MMA_F32_16x8x32_F8E4M3FN"),
        (90, E4M3FN, 5, None),
        (90, F16, 20, "MMA_F32_16x8x16_F16"),
        (90, F16, 5, "MMA_F32_16x8x16_F16"),
        (120, F16, 20, "MMA_F32_16x8x16_F16"),
    ],
)
def test_auto_picks_the_best_that_the_device_allows(install, arch, dtype, queries, instruction):
    cupy, arrays = install(FakeCupy(arch)), qkv(queries=queries, dim=64, dtype=dtype)
    if dtype in FP8:
        resident = [al.FP8Bytes(cupy.asarray(x.view(np.uint8)), dtype) for x in arrays]
    else:
        resident = map(cupy.asarray, arrays)
    al.assert_attention_close(al.attention(*resident).get(), *arrays)
    used = {name for launch in cupy.launches for name in launch.matrix_instructions}
    assert instruction in used if instruction else not used


@pytest.mark.parametrize("rung", ["cuda-mma", "cuda-wgmma", "hip-mfma"])
@pytest.mark.parametrize("queries", [1, 16, 17, 65, 999])
def test_the_first_check_is_of_the_kernel_that_will_run(install, rung, queries):
    install(FakeCupy(90))
    arrays = qkv(queries=queries, dim=64, dtype=F16)
    for options in (
        {},
        {"mask": True},
        {"bias": np.zeros(9, BF16)},
        {"softcap": 2, "out_dtype": BF16},
    ):
        problem = Problem(*arrays, **options)
        small = device._small_problem(rung, problem)
        assert device.plan_for(rung, small).source == device.plan_for(rung, problem).source


def test_a_named_rung_gets_tensor_maps_of_device_arrays(install):
    cupy, arrays = install(FakeCupy(90)), qkv(queries=20, dim=64, dtype=F16)
    out = al.attention(*map(cupy.asarray, arrays), rung="cuda-wgmma")
    al.assert_attention_close(out.get(), *arrays)
    assert "WGMMA_F32_64x64x16_F16" in cupy.launches[-1].matrix_instructions


def test_a_named_rung_uploads_host_arrays_and_auto_does_not(install):
    cupy, arrays = install(FakeCupy(75)), qkv()
    al.attention(*arrays)
    assert not cupy.launches
    bias = np.linspace(0, 1, 9)
    al.assert_attention_close(al.attention(*arrays, bias=bias, rung="gpu-simt"), *arrays, bias=bias)
    assert len(cupy.launches) == 2
    assert (RUNGS["gpu-simt"].where(), RUNGS["hip-mfma"].where()) == ("a fake GPU", "emulator")
    assert RUNGS["hip-mfma"].missing() == "it needs an AMD gfx942, and the GPU is a fake GPU"
    assert RUNGS["cuda-mma"].missing().startswith("it needs an NVIDIA sm_80 or later, and")
    assert RUNGS["cuda-wgmma"].missing().startswith("it needs an NVIDIA sm_90, and")


def test_float64_goes_through_the_host(install):
    cupy, arrays = install(FakeCupy(75)), qkv(dtype=F64)
    al.assert_attention_close(al.attention(*map(cupy.asarray, arrays)).get(), *arrays)
    assert not cupy.launches


def test_a_kernel_that_is_wrong_on_the_device_is_never_used(install):
    install(FakeCupy("gfx942", edit=("run + GROUPS", "run ^ 1")))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="hip-vmfma-fp8 is wrong on a fake GPU: out"):
            al.attention(*qkv(dim=64, dtype=E4M3FNUZ), rung="hip-vmfma-fp8")


def test_what_is_missing(install):
    install(None)
    assert "CuPy is not installed" in RUNGS["gpu-simt"].missing()
    install(FakeCupy(75)).cuda.runtime.getDeviceCount = lambda: 0
    assert RUNGS["gpu-simt"].missing() == "CuPy finds no GPU"
