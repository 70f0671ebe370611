import numpy as np
import pytest

import attnladder as al
from attnladder.bench.fp8_error import METHODS, errors
from attnladder.reference.core.formats import F32, FORMATS, FP8
from support.cases import qkv

every_format = pytest.mark.parametrize("dtype", FP8, ids=str)


@every_format
def test_it_saturates_and_keeps_nan(dtype):
    largest = FORMATS[dtype].largest
    stored, _ = al.quantize([1e6, -np.inf, 1.0, np.nan], dtype, descale=1)
    np.testing.assert_array_equal(stored.astype(F32), [largest, -largest, 1, np.nan])


@every_format
def test_every_value_of_a_format_survives_the_round_trip(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(F32)
    values = values[np.isfinite(values)] / 4
    stored, descale = al.quantize(values, dtype)
    assert (stored.dtype, descale) == (dtype, 0.25)
    np.testing.assert_array_equal(al.dequantize(stored, descale), values)


@every_format
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_scale_per_head_keeps_a_small_head_and_suits_attention(dtype, layout):
    q, k, v = qkv(3, batch=2)
    v *= np.array([1e-12, 1, 0], F32)[:, None, None]
    q, k, v = (x if layout == "bhsd" else x.swapaxes(1, 2) for x in (q, k, v))
    stored, descale = al.quantize(v, dtype, per="head", layout=layout)
    restored = al.dequantize(stored, descale, layout=layout)
    assert descale.shape == (2, 3)
    np.testing.assert_allclose(restored, v, rtol=FORMATS[dtype].roundoff, atol=1e-16)
    assert not np.allclose(al.dequantize(*al.quantize(v, dtype)), v, rtol=0.5, atol=1e-16)
    out = al.attention(q, k, stored, v_descale=descale, layout=layout)
    al.assert_attention_close(out, q, k, restored, layout=layout)


@pytest.mark.parametrize(("dim", "block"), [(2, 2), (64, 64), (96, 32)])
def test_the_rotation_keeps_products_and_spreads_an_outlier(dim, block):
    q, k, _ = (array.astype(float) for array in qkv(dim=dim))
    products = al.hadamard_rotate(q, seed=3) @ al.hadamard_rotate(k, seed=3).swapaxes(2, 3)
    np.testing.assert_allclose(products, q @ k.swapaxes(2, 3), atol=1e-12)
    np.testing.assert_allclose(abs(al.hadamard_rotate(np.eye(dim))).max(1), block**-0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "f16"}, "choose from e4m3fn"),
        ({"per": "block"}, "'tensor' or 'head'"),
        ({"per": "head"}, "needs 4 axes"),
        ({"descale": 0}, "must be positive"),
        ({"descale": np.inf}, "must be finite"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        al.quantize(np.ones(4), **options)


def test_an_odd_head_size_cannot_be_rotated():
    with pytest.raises(ValueError, match="even size"):
        al.hadamard_rotate(np.ones(7))


@pytest.mark.slow
def test_the_experiment_comes_within_a_factor_of_two_of_the_paper():
    measured = errors(4096, heads=2)
    for method in METHODS:
        assert not method.published or 0.5 < measured[method.name] / method.published < 2
    assert measured[METHODS[-1].name] < 0.6 * measured[METHODS[1].name]
