"""FlashAttention needs a GPU, so its documented conventions are spelled out here."""

import numpy as np
import pytest

import attnladder as al
from attnladder import adapters
from attnladder.adapters import flash_attn_func, flash_attn_with_kvcache
from attnladder.reference.oracle.contract import declare
from support import peer
from support.cases import qkv


def bshd(*args, **kwargs):
    return [array.swapaxes(1, 2).copy() for array in qkv(*args, **kwargs)]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"causal": True}, ["11110", "11111"]),
        ({"causal": True}, ["00", "00", "00", "10", "11"]),
        ({"window_size": (1, -1)}, ["00111", "00011"]),
        ({"window_size": (0, 1)}, ["0110", "0011", "0001"]),
    ],
)
def test_masks_are_aligned_bottom_right(options, seen):
    seen = np.array([list(row) for row in seen]) == "1"
    q, k, _ = bshd(1, *seen.shape)
    v = np.eye(len(seen.T), 8, dtype=np.float32)[None, :, None]
    out, lse, _ = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    np.testing.assert_array_equal(out[0, :, 0, : len(seen.T)] > 0, seen)
    np.testing.assert_array_equal(lse[0, 0] == np.inf, ~seen.any(1))


def test_alibi_counts_from_each_sequence_s_end():
    arrays, slopes, kv_len = bshd(batch=2), np.array([0.5, 0.125]), np.array([9, 6])
    distance = np.arange(5)[:, None] + (kv_len - 5).reshape(2, 1, 1, 1) - np.arange(9)
    out = flash_attn_with_kvcache(*arrays, cache_seqlens=kv_len, alibi_slopes=slopes)
    bias = -slopes[:, None, None] * abs(distance)
    al.assert_attention_close(out, *arrays, bias=bias, kv_len=kv_len, layout="bshd")


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("addressing", ["plain", "cache_batch_idx", "block_table"])
def test_new_keys_are_appended_in_place(addressing, library):
    wrap = np.asarray if library == "numpy" else peer("torch").from_numpy
    q, k, v = bshd(4, 3, 3, batch=2, kv_heads=2)
    _, *caches = bshd(keys=4 if addressing == "block_table" else 8, batch=5, seed=1)
    table = {"plain": [[0], [1]], "cache_batch_idx": [[4], [2]], "block_table": [[3, 0], [1, 4]]}
    table, lengths = np.array(table[addressing]), np.array([2, 5])
    expected = [cache[table].reshape(2, 8, 2, 8) for cache in caches]
    for cache, new in zip(expected, (k, v), strict=True):
        cache[0, 2:5], cache[1, 5:8] = new

    options = {} if addressing == "plain" else {addressing: wrap(table.squeeze())}
    out = flash_attn_with_kvcache(
        *map(wrap, (q, *caches, k, v)), cache_seqlens=wrap(lengths), causal=True, **options
    )
    for cache, logical in zip(caches, expected, strict=True):
        np.testing.assert_array_equal(cache[table].reshape(logical.shape), logical)
    al.assert_attention_close(
        out, q, *expected, kv_len=lengths + 3, causal=True, past_len=lengths, layout="bshd"
    )


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("causal", [True, False])
def test_rotary_and_left_padding(interleaved, causal):
    q, k, v = bshd(queries=2, keys=2)
    _, k_cache, v_cache = bshd(seed=1)
    angles = np.random.default_rng(0).random((9, 3))

    def rotated(x, positions):
        real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
        turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles[positions, None])
        x = x.copy()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    out = flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, np.cos(angles), np.sin(angles), 4),
        cache_leftpad=np.array([1]),
        causal=causal,
        rotary_interleaved=interleaved,
    )
    np.testing.assert_allclose(k_cache[:, 4:6], rotated(k, [4, 5]), atol=1e-6)
    arrays = rotated(q, [4, 4 + causal]), k_cache[:, 1:6], v_cache[:, 1:6]
    al.assert_attention_close(out, *arrays, causal=causal, past_len="end", layout="bshd")


def test_a_refused_call_leaves_the_cache_alone():
    (q, k, v), (_, k_cache, v_cache) = bshd(keys=5), bshd(seed=1)
    with pytest.raises(ValueError, match="beyond the cache"):
        flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=5)
    with pytest.raises(ValueError, match="v is float16"):
        flash_attn_with_kvcache(q, k_cache, v_cache, k, v.astype(np.float16), cache_seqlens=1)
    with pytest.raises(ValueError, match="with cache_seqlens"):
        flash_attn_with_kvcache(q, k_cache, v_cache, k, v)
    with pytest.raises(ValueError, match="dropout_p"):
        flash_attn_func(q, k, v, 0.1)
    np.testing.assert_array_equal(k_cache, bshd(seed=1)[1])


@pytest.mark.parametrize("name", ["func", "varlen_func", "with_kvcache"])
@pytest.mark.usefixtures("light_probes")
def test_ours_passes_through_both_directions(name, share_of_probes):
    share_of_probes(3)
    name = f"flash_attn_{name}"

    def only_contiguous(q, k, v, *rest, **options):
        assert all(array.flags.c_contiguous for array in (q, k, v))
        return getattr(adapters, name)(q, k, v, *rest, **options)

    kernel, limits = getattr(adapters, f"from_{name}")(only_contiguous), {"strides": "contiguous"}
    features = set(kernel.features) - {"batch_past_len"}
    al.check(kernel, dtype="f16", features=features, limits=limits, strict=True).raise_if_failed()


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
@pytest.mark.parametrize(
    ("newer", "older"),
    [((None, None), (-1, -1)), (None, (-1, -1)), ((2, None), (2, -1)), ([None, 0], (-1, 0))],
)
def test_none_leaves_a_side_of_the_window_open(function, newer, older):
    arrays = bshd()
    expected = function(*arrays, window_size=older)
    np.testing.assert_array_equal(function(*arrays, window_size=newer), expected)


@pytest.mark.parametrize("window", [4, (1, 2, 3), (1.5, 0), ("1", 0)])
def test_a_bad_window_is_named(window):
    with pytest.raises(al.ArgumentTypeError, match="window_size must be"):
        flash_attn_func(*bshd(), window_size=window)


def like_flash_attention_2(q, k_cache, v_cache, block_table=None, **options):
    assert k_cache.strides[-1] == v_cache.strides[-1] == k_cache.itemsize or k_cache.shape[-1] == 1
    assert block_table is None or k_cache.shape[1] % 256 == 0
    return flash_attn_with_kvcache(q, k_cache, v_cache, block_table=block_table, **options)


@pytest.mark.usefixtures("light_probes")
def test_the_probes_keep_to_the_limits_of_the_library():
    kernel = adapters.from_flash_attn_with_kvcache(like_flash_attention_2)
    limits = {"head_sizes": [32], "max_keys": 1024, "max_queries": 64}
    al.check(kernel, dtype="f16", features=["paged"], limits=limits).raise_if_failed()


def test_the_limits_of_the_library_give_way_to_the_callers():
    def fitted(limits=None, **keywords):
        kernel = adapters.from_flash_attn_with_kvcache(flash_attn_with_kvcache, **keywords)
        limits = kernel.fit(declare("f16", features=["paged"], limits=limits)).limits
        return limits.page_size_near(16), limits.strides

    assert fitted() == (256, "rows")
    assert fitted({"page_sizes": [16]}) == (16, "rows")
    assert fitted({"page_multiple": 32, "strides": "contiguous"}) == (32, "contiguous")
    assert fitted(library_limits=False) == (16, "any")


def test_an_option_that_the_signature_lacks_is_refused_by_name():
    kernel = adapters.from_flash_attn_func(flash_attn_func)
    assert "kv_len" not in kernel.features
    with pytest.raises(al.ArgumentTypeError, match="flash_attn_func takes no kv_len"):
        kernel(*qkv(), kv_len=3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_causal_alibi_has_the_lse_of_a_bias_that_grows_with_the_key(library):
    wrap = np.asarray if library == "numpy" else peer("torch").from_numpy
    arrays, slopes = bshd(2, 3, 7, batch=2), np.float32([[0.5, 0.25], [0.125, 1]])
    options = {"causal": True, "alibi_slopes": wrap(slopes), "return_attn_probs": True}
    bias = slopes[..., None, None] * np.arange(7)
    theirs = {"bias": bias, "causal": True, "past_len": "end", "layout": "bshd"}
    out, lse, _ = flash_attn_func(*map(wrap, arrays), **options)
    al.assert_attention_close(out, *arrays, lse=lse, **theirs)

    packed = (wrap(array.reshape(-1, *array.shape[2:])) for array in arrays)
    offsets = wrap(np.int32([0, 3, 6])), wrap(np.int32([0, 7, 14]))
    out, lse, _ = adapters.flash_attn_varlen_func(*packed, *offsets, 3, 7, **options)
    lse = np.asarray(lse).reshape(2, 2, 3).swapaxes(0, 1)
    al.assert_attention_close(np.asarray(out).reshape(arrays[0].shape), *arrays, lse=lse, **theirs)


def test_a_max_seqlen_that_is_too_small_is_named():
    q, k, v = (array[0] for array in bshd(2, 5, 9))
    with pytest.raises(ValueError, match="max_seqlen_k is 5, but by cu_seqlens_k sequence 1 has 7"):
        adapters.flash_attn_varlen_func(q, k, v, [0, 2, 5], [0, 2, 9], 3, 5)
