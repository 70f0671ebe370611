"""int8, e2m1, a scale for each token, and the MX and NVFP4 formats."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, E2M1, E4M3FN, F32
from support import peer


def varied(dtype=F32):
    """Blocks of very different sizes, one of them all zeros. In bf16, many elements are ties."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 3, 50, 128)) * 2.0 ** rng.integers(-12, 12, (2, 3, 50, 1))
    x[0, 0, 0, :32] = 0
    return x.astype(dtype)


def test_an_mx_scale_is_a_power_of_two_and_the_peak_may_saturate():
    x = np.zeros((1, 1, 1, 64), F32)
    x[..., :4], x[..., 32] = [7.9, 0.25, 0.75, -2.5], 1 / 16
    stored, descale = al.quantize(x, "mxfp4")
    assert (stored.dtype, descale.dtype, descale.ravel().tolist()) == (E2M1, F32, [1, 1 / 64])
    assert stored.astype(F32).ravel()[[0, 1, 2, 3, 32]].tolist() == [6, 0, 1, -2, 4]
    stored, descale = al.quantize(x, "mxfp8")
    assert (stored.dtype, descale.ravel().tolist()) == (E4M3FN, [2.0**-6, 2.0**-12])


@pytest.mark.parametrize(("dtype", "steps"), [("int8", 254), ("e2m1", 6), ("e4m3fn", 28)])
@pytest.mark.parametrize("layout", ["bhsd", "bshd", "thd"])
def test_a_scale_for_each_token(dtype, steps, layout):
    x = varied()[0] if layout == "thd" else varied()
    stored, descale = al.quantize(x, dtype, per="token", layout=layout)
    assert descale.shape == (*x.shape[:-1], 1)
    error = abs(al.dequantize(stored, descale, layout=layout) - x)
    assert (error <= 1.0001 * abs(x).max(-1, keepdims=True) / steps).all()


@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4", "nvfp4"])
def test_nan_takes_its_block_and_no_other(dtype):
    x = varied()
    x[1, 1, 1, 40] = np.nan
    back = al.dequantize(*al.quantize(x, dtype))
    assert np.isnan(back[1, 1, 1, 40])
    assert np.isnan(back).sum() == (16 if dtype == "nvfp4" else 32)


@pytest.mark.parametrize(
    ("x", "dtype", "options", "message"),
    [
        (np.ones((1, 1, 2, 48)), "mxfp4", {}, "blocks of 32 divide"),
        (np.ones((1, 1, 2, 32)), "mxfp8", {"per": "head"}, "takes no per"),
        (np.ones((1, 1, 2, 32)), "mxfp8", {"descale": 2}, "takes no descale"),
        (np.ones((1, 1, 2, 32)), "nvfp4", {"descale": 0}, "must be positive"),
        (np.ones((2, 32)), "int8", {"per": "token"}, "needs 4 axes"),
        (np.array([np.nan]), "int8", {}, "NaN, which int8 cannot store"),
    ],
)
def test_refusals(x, dtype, options, message):
    with pytest.raises(al.ArgumentError, match=message):
        al.quantize(x, dtype, **options)


@pytest.mark.slow
@pytest.mark.parametrize("source", [F32, BF16], ids=str)
@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4", "nvfp4"])
def test_the_bits_are_those_of_torchao(dtype, source):
    torch, x = peer("torch"), varied(source)
    rows = torch.from_numpy(x.astype(F32)).reshape(-1, 128)
    if dtype == "nvfp4":
        nvfp4 = peer("torchao.prototype.mx_formats.nvfp4_tensor")
        whole = nvfp4.per_tensor_amax_to_scale(rows.abs().max())
        scales, elements = nvfp4.nvfp4_quantize(rows, 16, whole)
        scales = scales.float() * whole
    else:
        element = torch.float8_e4m3fn if dtype == "mxfp8" else torch.float4_e2m1fn_x2
        scales, elements = peer("torchao.prototype.mx_formats.mx_tensor").to_mx(rows, element, 32)
    bits = elements.view(torch.uint8).numpy()
    if dtype != "mxfp8":  # two in a byte, the first in its low half
        bits = np.stack([bits & 15, bits >> 4], -1)

    stored, descale = al.quantize(x, dtype)
    np.testing.assert_array_equal(descale.ravel(), scales.float().numpy().ravel())
    np.testing.assert_array_equal(stored.view(np.uint8).ravel(), bits.ravel())
