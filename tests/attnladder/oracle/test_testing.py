import warnings

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, E4M3FN, E5M2, F16, F32, FORMATS, FP8
from support.cases import qkv
from support.kernels import (
    backwards_in_base_2,
    one_key_at_a_time,
    related_tokens,
    split_keys,
    sums_rounded_probs,
)

pytestmark = pytest.mark.filterwarnings("error::attnladder.UndeterminedWarning")


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(("error", "words"), [(1e-4, "times its bound"), (np.nan, "is nan")])
def test_the_worst_element_is_named_in_the_caller_s_layout(layout, error, words):
    arrays = [array if layout == "bhsd" else array.swapaxes(1, 2) for array in qkv(3)]
    out = al.attention(*arrays, layout=layout)
    al.assert_attention_close(out, *arrays, layout=layout)
    out[0, 1, 2, 7] += error
    with pytest.raises(AssertionError, match=rf"out\[0, 1, 2, 7\].*{words}"):
        al.assert_attention_close(out, *arrays, layout=layout)


def test_lse_is_judged_in_the_dtype_that_it_comes_in():
    out, lse = al.attention(*qkv(), return_lse=True)
    al.assert_attention_close(out, *qkv(), lse=lse.astype(BF16))
    with pytest.raises(AssertionError, match=r"lse\["):
        al.assert_attention_close(out, *qkv(), lse=lse.astype(BF16).astype(F32))


def test_a_widened_result_keeps_the_tolerance_of_its_inputs():
    arrays = qkv(dtype=F16)
    widened = al.attention(*arrays).astype(F32)
    al.assert_attention_close(widened, *arrays, precision=al.Precision(probs=F32))
    with pytest.raises(AssertionError):
        al.assert_attention_close(widened, *arrays, precision=al.Precision(probs=F32, output=F32))


def test_a_wrong_shape_fails_and_is_not_broadcast():
    with pytest.raises(AssertionError, match="has shape"):
        al.assert_attention_close(al.attention(*qkv())[:, :1], *qkv())


def test_nan_in_the_inputs_never_passes():
    q, k, v = qkv()
    v[0, 0, 0] = np.nan
    with pytest.raises(AssertionError, match="the inputs hold NaN"):
        al.assert_attention_close(al.attention(q, k, v), q, k, v)


def long_call(dtype, keys, queries=2, dim=64):
    arrays = qkv(1, queries, keys, dim, dtype=dtype)
    return arrays, sums_rounded_probs(*arrays)


@pytest.mark.parametrize(("dtype", "keys"), [(E4M3FN, 32768), (E5M2, 4096)], ids=str)
def test_a_long_fp8_row_is_judged_as_a_whole(dtype, keys):
    (q, k, v), out = long_call(dtype, keys)
    al.assert_attention_close(out, q, k, v)
    one_row_lost = out * F16.type([[1], [0]])
    half_the_keys = al.attention(q, k, v, kv_len=keys // 2)
    biased = out + np.abs(out).mean()
    for wrong in 0 * out, out / 2, 1.4 * out, one_row_lost, half_the_keys, biased:
        with pytest.raises(AssertionError):
            al.assert_attention_close(wrong, q, k, v)
    with pytest.raises(AssertionError, match=r"slope against the right answer is 0\.[45]"):
        al.assert_attention_close(out / 2, q, k, v)


def test_a_row_that_fails_as_a_whole_is_named_in_the_caller_s_layout():
    arrays, out = long_call(E4M3FN, 32768, queries=3)
    out[0, 0, 2] /= 2
    with pytest.raises(AssertionError, match=r"row out\[0, 2, 0\] .*1 of 3 rows"):
        al.assert_attention_close(*(x.swapaxes(1, 2) for x in (out, *arrays)), layout="bshd")


@pytest.mark.parametrize("dtype", [E4M3FN, E5M2, BF16, F32], ids=str)
@pytest.mark.parametrize(
    "kind", [1, 2, 3, 40, "text", "values are keys", "opposite halves", "equal channels"]
)
def test_sound_kernels_pass_on_related_tokens(kind, dtype):
    arrays = [x.astype(dtype) for x in related_tokens(kind, np.random.default_rng(0))]
    for kernel in backwards_in_base_2, sums_rounded_probs, split_keys, one_key_at_a_time:
        out, lse = kernel(*arrays, return_lse=True)
        with warnings.catch_warnings(action="ignore", category=al.UndeterminedWarning):
            al.assert_attention_close(out, *arrays, lse=lse)


def test_rows_that_could_not_have_failed_are_named_in_a_warning():
    arrays, bias = qkv(1), np.zeros((5, 9), F32)
    bias[3] = np.finfo(F32).min  # swallows the row's scores
    with pytest.warns(al.UndeterminedWarning, match=r"1 of 5 rows, such as out\[0, 0, 3\]"):
        al.assert_attention_close(al.attention(*arrays, bias=bias), *arrays, bias=bias)


def test_a_precision_too_coarse_to_decide_warns():
    arrays, out = long_call(E4M3FN, 8192)
    with pytest.warns(al.UndeterminedWarning):  # every normalised weight may underflow
        al.assert_attention_close(0 * out, *arrays, precision="iree")


def test_empty_rows_and_zero_values_are_decided():
    q, k, v = qkv(dtype=E4M3FN)
    al.assert_attention_close(al.attention(q, k, v, kv_len=0), q, k, v, kv_len=0)
    al.assert_attention_close(al.attention(q, k, v * 0), q, k, v * 0)


@pytest.mark.parametrize("narrow", [F16, BF16], ids=str)
def test_a_stated_out_dtype_is_held_to(narrow):
    arrays = qkv(queries=16, keys=64, dim=32, dtype=narrow)
    out = al.attention(*arrays, out_dtype="f32")
    al.assert_attention_close(out, *arrays, out_dtype="f32")
    for wrong in out.astype(narrow), out.astype(narrow).astype(F32):
        with pytest.raises(AssertionError, match="but out_dtype is f32"):
            al.assert_attention_close(wrong, *arrays, out_dtype="f32")


@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("size", [3, 1e4], ids=["near the edge", "far beyond"])
def test_an_fp8_output_is_expected_to_saturate(dtype, size):
    q, k, v = qkv()
    largest = FORMATS[dtype].largest
    v *= size * largest
    wide = al.attention(q, k, v)
    beyond = np.abs(wide) > 1.2 * largest
    assert beyond.any()
    out = al.attention(q, k, v, out_dtype=dtype)
    al.assert_attention_close(out, q, k, v, out_dtype=dtype)

    with np.errstate(all="ignore"):
        plain_cast = wide.astype(dtype)
    for wrong in plain_cast, np.where(beyond, out.astype("f4") * 0.75, out).astype(dtype):
        with pytest.raises(AssertionError, match="out of bounds"):
            al.assert_attention_close(wrong, q, k, v, out_dtype=dtype)
