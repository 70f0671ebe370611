"""Comparing a device's instructions with the emulator's. Here the emulator is on both sides."""

import json
from dataclasses import replace

import numpy as np
import pytest

from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.nvidia import comparison
from attnladder.reference.core.formats import E4M3FN, F32
from attnladder.reference.lanes.instructions import INSTRUCTIONS
from support.gpu.toolchains import compile_cuda

FP8 = "MMA_F32_16x8x32_F8E4M3FN", "WGMMA_F32_64x64x32_F8E4M3FN"


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    path = tmp_path_factory.mktemp("instructions") / "results.npz"
    return comparison.compare(comparison.emulated(90), path), np.load(path)


def test_every_instruction_equals_numpy(compared):
    records = json.loads(json.dumps(compared[0]))
    assert [record["instruction"] for record in records if not record["equal"]] == []
    products = {each["instruction"].split(",")[0] for each in records if each.get("bit_equal") == 1}
    assert products == {name for name, each in INSTRUCTIONS.items() if each.vendor == "NVIDIA"}


def test_a_device_that_differs_is_reported():
    def download(array):  # as if the first lane's first register were the last
        return np.roll(array, -4)

    records = comparison.compare(replace(comparison.emulated(90), download=download))
    assert not any(record["equal"] for record in records)
    for record in records[-3:]:
        assert record["bit_equal"] < 0.5 < record["largest_difference"]


def narrow_sum(a, b, c):
    """The published model, in f64: c + a @ b, with 13 bits after the largest exponent's point."""

    def exponent(x, least):
        return np.where(x == 0, -999, np.maximum(np.frexp(x)[1] - 1, least))

    products = a[..., None] * b[..., None, :, :]
    exponents = exponent(a, -6)[..., None] + exponent(b, -6)[..., None, :, :]
    unit = 2.0 ** (np.maximum(exponents.max(-2), exponent(c, -126)) - 13)
    total = (np.trunc(products / unit[..., None, :]).sum(-2) + np.trunc(c / unit)) * unit
    significand, power = np.frexp(total)
    return np.ldexp(np.trunc(significand * 2**14), power - 14)


@pytest.mark.parametrize(("name", "terms"), [(FP8[0], 16), (f"{FP8[1]}, A in registers", 32)])
def test_fp8_sums_are_narrow(compared, name, terms):
    a, b, c, got = (compared[1][f"{name}/wide/{key}"].astype(float) for key in (*"abc", "emulator"))
    if terms == 32:
        c[::4] = 0  # the first step along K does not add
    exact = c + a @ b
    for first in range(0, 32, terms):
        c = narrow_sum(a[..., first : first + terms], b[:, first : first + terms], c)
    np.testing.assert_array_equal(got, c)
    assert np.mean(got == exact.astype(F32)) < 0.2


@pytest.mark.parametrize("name", FP8)
def test_a_long_fp8_sum_stalls_and_a_nan_is_kept(name):
    instruction = INSTRUCTIONS[name]
    m, n, k = instruction.shape
    a, b = np.ones((16, m, k), E4M3FN), np.ones((16, k, n), E4M3FN)
    c = np.zeros((16, m, n), F32)
    c[1], c[2], c[3], a[5, 0, 0] = 2**13, 2**14, -np.inf, np.nan
    got = comparison.multiply(comparison.emulated(90), instruction, a, b, c)
    np.testing.assert_array_equal(got[:6, 0, 0], [32, 2**13 + 32, 2**14, -np.inf, 32, np.nan])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_it_compiles_for_a_device(arch):
    log = compile_cuda(sources.text("nvidia/instructions.cu"), arch).log
    assert ("'warpgroup'" in log, "'warp'" in log) == (arch == "sm_90a", True)
