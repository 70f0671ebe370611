"""The CuPy launcher's own logic, against a stand-in for CuPy. Nothing here meets a real device."""

import sys

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.gpu import device
from attnladder.reference.formats import BF16, E4M3FNUZ, F16, F64
from attnladder.rungs import RUNGS
from support.cases import qkv
from support.fake_cupy import FakeCupy


@pytest.fixture
def install(monkeypatch):
    def installed(cupy):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr(device, "_kernels", {})
        device._cupy.cache_clear()
        return cupy

    yield installed
    device._cupy.cache_clear()


def test_device_arrays_stay_on_the_device(install):
    cupy = install(FakeCupy(None))
    arrays = [array.swapaxes(1, 2) for array in qkv(4, 9, 70, 24, kv_heads=2, dtype=BF16)]
    mask = np.random.default_rng(0).random((9, 70)) < 0.5
    options = {"layout": "bshd", "causal": True, "past_len": "end", "sinks": [0, 1, 2, 3]}
    *resident, resident_mask = map(cupy.asarray, (*arrays, mask))
    al.attention(*resident, **options)
    assert len(cupy.launches) == 2  # the first was the kernel's check of itself

    cupy.uploaded = cupy.downloaded = 0
    out, lse = al.attention(*resident, mask=resident_mask, return_lse=True, **options)
    assert (len(cupy.launches), cupy.downloaded) == (3, 0)
    assert cupy.uploaded == 12 + 4 * 12  # one band, and three numbers a head
    assert out.dtype == BF16
    al.assert_attention_close(out.get(), *arrays, lse=lse.get(), mask=mask, **options)


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("gfx942:sramecc+", F16, "MFMA_F32_16x16x16_F16"),
        ("gfx942", E4M3FNUZ, "MFMA_F32_16x16x32_F8E4M3FNUZ"),
        ("gfx942", BF16, None),
        ("gfx90a", F16, None),
    ],
)
def test_auto_picks_the_best_that_the_device_and_the_dtype_allow(install, arch, dtype, instruction):
    cupy, arrays = install(FakeCupy(arch)), qkv(dim=64, dtype=dtype)
    if dtype == E4M3FNUZ:
        resident = [al.FP8Bytes(cupy.asarray(x.view(np.uint8)), "e4m3fnuz") for x in arrays]
    else:
        resident = map(cupy.asarray, arrays)
    al.assert_attention_close(al.attention(*resident).get(), *arrays)
    assert next(iter(cupy.launches[-1].matrix_instructions), None) == instruction


def test_a_named_rung_uploads_host_arrays_and_auto_does_not(install):
    cupy, arrays = install(FakeCupy(None)), qkv()
    al.attention(*arrays)
    assert not cupy.launches
    bias = np.linspace(0, 1, 9)
    al.assert_attention_close(al.attention(*arrays, bias=bias, rung="gpu-simt"), *arrays, bias=bias)
    assert len(cupy.launches) == 2
    assert (RUNGS["gpu-simt"].where(), RUNGS["hip-mfma"].where()) == ("a fake GPU", "emulator")
    assert RUNGS["hip-mfma"].missing() == "it needs an AMD gfx942, and the GPU is a fake GPU"


def test_float64_goes_through_the_host(install):
    cupy, arrays = install(FakeCupy(None)), qkv(dtype=F64)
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
    install(FakeCupy(None)).cuda.runtime.getDeviceCount = lambda: 0
    assert RUNGS["gpu-simt"].missing() == "CuPy finds no GPU"
