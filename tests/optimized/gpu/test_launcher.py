"""The CuPy launcher's own logic, against a stand-in for CuPy. Nothing here meets a real device."""

import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import attnladder as al
from attnladder import on_device
from attnladder.optimized.gpu import first_use
from attnladder.optimized.gpu import rung as gpu_rung
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.optimized.gpu.launch import EMULATED_GPU
from attnladder.optimized.gpu.runtime import device, driver
from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, F16, F64, FP8
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import qkv
from support.gpu.fake_cupy import FakeCupy


@pytest.fixture
def install(monkeypatch):
    def forget_the_device():
        for remembered in device.cupy, device.why_none, device._described, device.compiled:
            remembered.cache_clear()

    def installed(cupy):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr(gpu_rung, "_checked", set())
        monkeypatch.setattr(on_device, "_prepared", {})
        monkeypatch.setattr(driver, "encode_tensor_map", encode_tensor_map)
        forget_the_device()
        return cupy

    yield installed
    forget_the_device()


def test_device_arrays_stay_on_the_device(install):
    cupy = install(FakeCupy(75))
    arrays = [array.swapaxes(1, 2) for array in qkv(4, 9, 70, 24, kv_heads=2, dtype=BF16)]
    mask = np.random.default_rng(0).random((9, 70)) < 0.5
    options = {"layout": "bshd", "causal": True, "past_len": "end", "sinks": [0, 1, 2, 3]}
    *resident, resident_mask = map(cupy.asarray, (*arrays, mask))
    al.attention(*resident, **options)
    assert cupy.downloaded  # the kernel's check of itself

    cupy.uploaded = cupy.downloaded = 0
    out, lse = al.attention(*resident, mask=resident_mask, return_lse=True, **options)
    assert (cupy.uploaded, cupy.downloaded) == (0, 0)
    assert out.dtype == BF16
    al.assert_attention_close(out.get(), *arrays, lse=lse.get(), mask=mask, **options)


@pytest.mark.parametrize(
    ("arch", "dtype", "queries", "instruction"),
    [
        ("gfx942:sramecc+", F16, 5, "MFMA_F32_16x16x16_F16"),
        ("gfx942", E4M3FNUZ, 5, "MFMA_F32_16x16x32_F8E4M3FNUZ"),
        ("gfx942", BF16, 5, None),
        ("gfx90a", F16, 5, "MFMA_F32_16x16x16_F16"),
        ("gfx950", E4M3FNUZ, 5, None),
        ("gfx1100", F16, 5, None),
        (75, F16, 20, None),
        (80, E4M3FN, 20, None),
        (89, E4M3FN, 20, "MMA_F32_16x8x32_F8E4M3FN"),
        (90, E4M3FN, 5, "MMA_F32_16x8x32_F8E4M3FN"),
        (90, F16, 20, "MMA_F32_16x8x16_F16"),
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
def test_the_first_check_is_of_the_kernel_that_will_run(rung, queries):
    arrays = qkv(queries=queries, dim=64, dtype=F16)
    for options in (
        {},
        {"mask": True},
        {"page_table": [[0]], "kv_len": 3},
        {"bias": np.zeros(9, BF16)},
        {"softcap": 2, "out_dtype": BF16},
    ):
        problem = Problem(*arrays, **options)
        kernels, of_the_small = (
            {plan.kernel for plan in RUNGS[rung].plans(each, EMULATED_GPU)}
            for each in (problem, first_use.small_problem(problem))
        )
        assert kernels == of_the_small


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
    assert cupy.launches
    assert (RUNGS["gpu-simt"].where(), RUNGS["hip-mfma"].where()) == ("a fake GPU", "emulator")
    assert RUNGS["hip-mfma"].missing().endswith("gfx942 or gfx950, and the GPU is a fake GPU")
    assert RUNGS["cuda-mma"].missing().startswith("it needs an NVIDIA sm_80 or later, and")
    assert RUNGS["cuda-wgmma"].missing().startswith("it needs an NVIDIA sm_90, and")


def test_float64_goes_through_the_host(install):
    cupy, arrays = install(FakeCupy(75)), qkv(dtype=F64)
    al.assert_attention_close(al.attention(*map(cupy.asarray, arrays)).get(), *arrays)
    assert not cupy.launches


def test_a_kernel_that_is_wrong_on_the_device_is_never_used(install):
    install(FakeCupy("gfx942", edit=("run % GROUPS * 2", "(run ^ 1) % GROUPS * 2")))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="hip-vmfma-fp8 is wrong on a fake GPU: out"):
            al.attention(*qkv(dim=64, dtype=E4M3FNUZ), rung="hip-vmfma-fp8")


def test_what_is_missing(install):
    install(None)
    assert "CuPy is not installed" in RUNGS["gpu-simt"].missing()
    install(FakeCupy(90, nvrtc=(12, 8)))
    assert RUNGS["cuda-wgmma"].missing().startswith("it needs NVRTC 12.9 or later")
    install(FakeCupy(75)).cuda.runtime.getDeviceCount = lambda: 0
    assert RUNGS["gpu-simt"].missing() == "CuPy finds no GPU"
    install(FakeCupy(75)).cuda.nvrtc.getVersion = Mock(side_effect=RuntimeError("no such file"))
    assert RUNGS["gpu-simt"].missing().startswith("CuPy finds no NVRTC")


def test_a_call_is_planned_once_and_each_change_of_signature_is_seen(install, monkeypatch):
    cupy, planned = install(FakeCupy(75)), []
    monkeypatch.setattr(on_device, "Problem", lambda **x: planned.append(x) or Problem(**x))
    lengths = np.array([9, 4])
    for seed, options in enumerate(
        [{}, {"scale": 1}, {"scale": 2.0}, {"kv_len": [9, 3]}, {"kv_len": [9, 2]}]
        + [{"kv_len": lengths}] * 2
        + [{"window": (2, None), "past_len": 3}, {"out_dtype": F16}, {"out_dtype": BF16}]
    ):
        lengths[1] = seed  # the same array, with other contents
        for factor in 1, 2:
            arrays = [factor * array for array in qkv(batch=2)]
            out = al.attention(*map(cupy.asarray, arrays), **options)
            al.assert_attention_close(out.get(), *arrays, **options)
        assert len(planned) == seed + 1
    al.attention(*map(cupy.asarray, arrays), causal=False)
    with pytest.raises(TypeError, match="True or False"):
        al.attention(*map(cupy.asarray, arrays), causal=0.0)  # which equals False


def paged_call(queries):
    q, k, v = qkv(4, queries, 16, 64, batch=40, kv_heads=2, dtype=F16)
    rng = np.random.default_rng(0)
    table = rng.permutation(40)[:36].reshape(3, 12).astype(np.int32)
    table[1, 3:] = -1
    options = {"page_table": table, "kv_len": np.array([190, 40, 0]), "sinks": np.arange(4.0)}
    options["past_len"] = np.array([150, 30, -2], np.int32)
    options["q_descale"] = rng.uniform(0.5, 2, (3, 4)).astype(F16)
    options["k_descale"], options["v_descale"] = rng.uniform(0.5, 2, (1, 2)), np.array(3, BF16)
    return (q[:3], k, v), options


@pytest.mark.parametrize(("arch", "queries"), [(75, 3), (80, 3), (80, 20)])
def test_options_on_the_device_are_never_fetched(install, arch, queries):
    cupy, (arrays, options) = install(FakeCupy(arch)), paged_call(queries)
    resident = list(map(cupy.asarray, arrays))
    al.attention(*resident, **options)
    for moved, others in [
        (list(options), {"causal": True}),
        (["kv_len"], {"window": (50, 1), "past_len": "end"}),
        (["past_len", "sinks"], {"window": (2**70, None)}),
        (["page_table", "k_descale"], {"causal": True, "past_len": "end"}),
    ]:
        given = options | others | {name: cupy.asarray(options[name]) for name in moved}
        cupy.downloaded = 0
        out, lse = al.attention(*resident, **given, return_lse=True)
        assert cupy.downloaded == 0
        al.assert_attention_close(out.get(), *arrays, lse=lse.get(), **options | others)


@pytest.mark.parametrize(("arch", "queries"), [(75, 3), (80, 3), (80, 20)])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("kv_len", 1, 193),
        ("kv_len", 1, -1),
        ("kv_len", 1, 49),  # which reaches a page of -1
        ("kv_len", 1, 2**32 + 5),
        ("page_table", (1, 2), 40),
        ("q_descale", (1, 3), np.inf),
    ],
)
def test_a_bad_value_on_the_device_gives_its_batch_nan(install, arch, queries, name, index, value):
    cupy, (arrays, options) = install(FakeCupy(arch)), paged_call(queries)
    given = {name: cupy.asarray(array) for name, array in options.items()}
    call = partial(al.attention, *map(cupy.asarray, arrays), **given, return_lse=True)
    before = [result.get() for result in call()]
    given[name].on_device[index] = value
    for right, result in zip(before, call(), strict=True):
        assert np.isnan(result.get()[1]).all()
        np.testing.assert_array_equal(result.get()[::2], right[::2])


def test_a_bad_length_gives_nan_on_amd_too(install):
    cupy, arrays = install(FakeCupy("gfx942")), qkv(dim=64, dtype=F16)
    kv_len = cupy.asarray(np.array(10))
    out = al.attention(*map(cupy.asarray, arrays), kv_len=kv_len, rung="hip-mfma")
    assert np.isnan(out.get()).all()


def test_a_host_table_longer_than_a_kernels_arguments(install):
    cupy, arrays = install(FakeCupy(75)), qkv(1, 1, 1, 4, batch=2500)
    options = {"page_table": np.arange(2500)[None, ::-1], "kv_len": 2500}
    arrays = arrays[0][:1], *arrays[1:]
    out = al.attention(*map(cupy.asarray, arrays), **options)
    al.assert_attention_close(out.get(), *arrays, **options)


def test_what_would_wait_is_refused_while_a_graph_is_captured(install):
    cupy = install(FakeCupy(75))
    call = partial(al.attention, *map(cupy.asarray, qkv()))
    cupy.stream.capturing = True
    with pytest.raises(ValueError, match="once before capturing"):
        call()
    cupy.stream.capturing = False
    call()
    cupy.stream.capturing = True
    call(kv_len=[5], sinks=np.zeros(qkv()[0].shape[1]))
    with pytest.raises(ValueError, match="mask is on the host"):
        call(mask=np.ones(9, bool))


def test_an_axis_of_one_may_have_any_stride(install):
    cupy, arrays = install(FakeCupy(90)), qkv(1, 20, 130, 64, dtype=F16)
    plain, odd = ([cupy.asarray(array) for array in arrays] for _ in range(2))
    for array in odd:
        array.strides = 3, -7, *array.strides[2:]
    outs = [al.attention(*each, rung="cuda-wgmma").get() for each in (plain, odd)]
    np.testing.assert_array_equal(*outs)
    assert cupy.launches[-1] == cupy.launches[-2]  # so it took the fast path too


def test_gradients_stay_on_the_device(install):
    cupy = install(FakeCupy(75))
    q, k, v = (array.swapaxes(1, 2) for array in qkv(4, 9, 70, 24, batch=2, kv_heads=2))
    options = {"layout": "bshd", "causal": True, "past_len": "end"}
    extras = {"kv_len": np.array([70, 33]), "bias": k[0, :, 0, 0].copy(), "sinks": v[0, :4, 0, 0]}
    arrays = q[::-1].copy(), q, k, v, *al.attention(q, k, v, return_lse=True, **options, **extras)
    resident = [cupy.asarray(array) for array in arrays]
    resident_extras = {name: cupy.asarray(array) for name, array in extras.items()}
    options["wrt"] = "sinks", "v", "q", "bias", "k"
    al.attention_backward(*resident, **options, **resident_extras)
    assert cupy.downloaded  # the kernels' check of themselves

    cupy.uploaded = cupy.downloaded = 0
    gradients = al.attention_backward(*resident, **options, **resident_extras)
    assert (cupy.uploaded, cupy.downloaded) == (0, 0)
    from_host = al.attention_backward(*arrays, rung="gpu-simt", **options, **extras)
    for found in [each.get() for each in gradients], from_host:
        al.assert_gradients_close(found, *arrays[:4], **options, **extras)
