"""What every rung must do, whatever it is built from."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import F16, F32, FORMATS, FP8
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import GENERAL_RUNGS, assert_rung_is_right, qkv, random_case

pytestmark = pytest.mark.parametrize("rung", GENERAL_RUNGS)
# Kernels take other paths for a few queries than for many.
few_and_many = pytest.mark.parametrize("queries", [1, 3, 70])


@pytest.mark.parametrize("first_seed", range(0, 300, 30))
def test_random_cases_stay_within_the_bound(rung, first_seed):
    for seed in range(first_seed, first_seed + 30):
        arrays, options = random_case(seed)
        try:
            assert_rung_is_right(rung, arrays, **options)
        except AssertionError as error:
            error.add_note(f"random_case({seed})")
            raise


@few_and_many
def test_row_max_is_the_largest_logit(rung, queries):
    q, k, v = qkv(queries=queries, keys=150)
    sinks = np.array([-np.inf, 2.5])
    scores = q.astype(float) @ k.swapaxes(2, 3) / np.sqrt(8)
    row_max = RUNGS[rung].run(Problem(q, k, v, sinks=sinks)).row_max
    np.testing.assert_allclose(row_max, np.maximum(scores.max(3), sinks[:, None]), atol=1e-5)


@few_and_many
def test_unused_keys_may_hold_nan(rung, queries):
    q, k, v = qkv(4, queries, 300, batch=2, kv_heads=2)
    options = {"causal": True, "window": (20, None), "past_len": [50, 199], "kv_len": [300, 200]}
    clean = al.attention(q, k, v, rung=rung, **options)
    for cache in k, v:
        cache[0, :, :30] = cache[0, :, 50 + queries :] = np.nan
        cache[1, :, :179] = cache[1, :, 200:] = np.nan
    np.testing.assert_array_equal(al.attention(q, k, v, rung=rung, **options), clean)
    assert np.isfinite(clean).all()


@few_and_many
@pytest.mark.parametrize("operand", [1, 2])
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("key", [0, 77, 149])
def test_nan_in_a_visible_key_shows(rung, queries, operand, softcap, key):
    arrays = qkv(queries=queries, keys=150)
    arrays[operand][0, 1, key] = np.nan
    out = al.attention(*arrays, softcap=softcap, rung=rung)
    assert np.isnan(out[0, 1]).all()
    assert np.isfinite(out[0, 0]).all()


@few_and_many
@pytest.mark.parametrize(
    "hidden",
    [{"kv_len": 0}, {"mask": False}, {"bias": -np.inf}, {"causal": True, "past_len": -(2**70)}],
)
def test_an_empty_row_gives_zero_and_its_sink(rung, queries, hidden):
    arrays, sinks = qkv(queries=queries), [-np.inf, 1.5]
    out, lse = al.attention(*arrays, sinks=sinks, return_lse=True, rung=rung, **hidden)
    assert not out.any()
    assert (sinks == lse[0].T).all()


@few_and_many
@pytest.mark.parametrize("shift", [-1e5, -200, 200, 1e5])
def test_logits_far_from_zero(rung, queries, shift):
    assert_rung_is_right(rung, qkv(queries=queries, keys=150), bias=np.float32(shift))


@few_and_many
def test_the_most_negative_bias_still_leaves_a_row_its_keys(rung, queries):
    q, k, v = qkv(queries=queries, keys=150)
    out, _ = assert_rung_is_right(rung, (q, k, v), bias=np.finfo(F32).min)
    np.testing.assert_allclose(out[0, :, 0], v[0].mean(1), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_long_flat_tail_does_not_drift(rung, queries):
    # Equal terms round the same way each time, so a plain running sum goes out of bounds.
    q, k, v = qkv(1, queries, 8192, 4)
    bias = np.zeros(8192, F32)
    bias[0] = 8
    assert_rung_is_right(rung, (0 * q, k, np.full_like(v, 1.1)), bias=bias)


@pytest.mark.parametrize("dtype", [dtype for dtype in FORMATS if dtype.itemsize <= 2], ids=str)
def test_every_stored_value_is_read_exactly(rung, dtype):
    v = (
        np.arange(256**dtype.itemsize)
        .astype(f"u{dtype.itemsize}")
        .view(dtype)
        .reshape(-1, 1, 1, 64)
    )
    zeros = np.zeros((len(v), 1, 1, 1), F32)
    out = al.attention(zeros, zeros, v, rung=rung)
    with np.errstate(invalid="ignore"):
        expected = v.astype(float)
    np.testing.assert_allclose(out, expected, rtol=0, atol=FORMATS[F32].underflow)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_prefix_cache_in_fp8_with_different_k_and_v_heads(rung, dtype):
    q, k, _ = qkv(14, 4, 16, 64, kv_heads=2, dtype=F16)
    v = qkv(14, 4, 16, 64, seed=1)[2]
    arrays = q, k.astype(dtype), v.astype(dtype)
    assert_rung_is_right(rung, arrays, causal=True, past_len=12, k_descale=0.5, v_descale=2)


def test_inputs_are_left_alone_and_may_be_read_only_or_unaligned(rung):
    q, k, v = qkv()
    unaligned = np.frombuffer(b"\0" + k.tobytes(), F32, offset=1).reshape(k.shape)
    v.flags.writeable = False
    out = al.attention(q.astype(">f4"), unaligned, v, rung=rung)
    np.testing.assert_array_equal(out, al.attention(q, k, v, rung=rung))
    np.testing.assert_array_equal(np.concatenate([q, k], 2), np.concatenate(qkv()[:2], 2))


@few_and_many
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_an_fp8_output_saturates(rung, queries, dtype):
    q, k, v = qkv(queries=queries, keys=1)
    largest = FORMATS[dtype].largest
    v[:] = [1e6, -1e6, 1.1 * largest, largest, 3, np.inf, -np.inf, np.nan]
    finite = al.attention(q, k, v[..., :5], out_dtype=dtype, rung=rung).astype(F32)
    assert (finite == [largest, -largest, largest, largest, 3]).all()
    special = al.attention(q, k, v[..., 5:], out_dtype=dtype, rung=rung).astype(F32)
    np.testing.assert_array_equal(special[0, 0, 0], [largest, -largest, np.nan])


def test_a_window_that_slides_off_the_valid_keys_reads_no_further_page(rung):
    q, k, v = qkv(queries=70, keys=16)
    table = np.array([[0, 2**40, 2**40, 2**40, 2**40]])  # following these would crash
    options = {"window": (1, 0), "past_len": 3, "kv_len": 11}
    out = al.attention(q, k, v, page_table=table, rung=rung, **options)
    al.assert_attention_close(out, q, k, v, **options)
