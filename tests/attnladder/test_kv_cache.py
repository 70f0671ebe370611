"""However the tokens reach the cache, attention over them is the same."""

import tracemalloc

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import F32, float_dtype
from support.cases import normal, qkv

Q, K, V = qkv(6, 100, 100, 16, kv_heads=2)


def prefill(cache, request, stops, q=Q, k=K, v=V):
    outs = []
    for stop in stops:
        chunk = slice(cache.length(request), stop)
        cache.append(request, k[:, :, chunk], v[:, :, chunk])
        outs.append(cache.attend(request, q[:, :, chunk]))
    return np.concatenate(outs, 2)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "e4m3fn", "e5m2"])
@pytest.mark.parametrize("stops", [[100], [16, 17, 17, 50, 99, 100], range(1, 101)])
def test_prefill_in_chunks_equals_prefill_in_one_go(dtype, stops):
    cache = al.KVCache(2, 16, 100, dtype=dtype)
    stored = (array.astype(float_dtype(dtype)) for array in (K, V))
    al.assert_attention_close(prefill(cache, cache.new(), stops), Q, *stored, causal=True)


@pytest.mark.parametrize("shared", [0, 32, 37, 60])
def test_requests_share_a_prefix_and_then_go_their_own_ways(shared):
    cache = al.KVCache(2, 16, 256)
    parent = cache.new()
    prefill(cache, parent, [60])
    before = cache.free_pages
    child = cache.fork(parent, shared)
    assert cache.free_pages == before

    own = qkv(6, 100, 100, 16, kv_heads=2, seed=1)
    q, k, v = (
        np.concatenate([a[:, :, :shared], b[:, :, shared:]], 2)
        for a, b in zip((Q, K, V), own, strict=True)
    )
    out = prefill(cache, child, [100], q, k, v)
    al.assert_attention_close(out, q[:, :, shared:], k, v, causal=True, past_len=shared)
    al.assert_attention_close(
        prefill(cache, parent, [100]), Q[:, :, 60:], K, V, causal=True, past_len=60
    )
    assert cache.free_pages == 16 - 2 * 7 + shared // 16


@pytest.mark.parametrize("seed", range(5))
def test_any_sequence_of_calls_matches_plain_arrays(seed):
    rng = np.random.default_rng(seed)
    cache = al.KVCache(1, 2, 40, v_dim=3, page_size=4)
    plain = {}  # each request's K and V side by side
    refusals = 0
    for _ in range(300):
        chosen = rng.permutation(list(plain))[: rng.integers(1, 4)].tolist()
        action = rng.choice(["new", "fork", "free", "append"], p=[0.05, 0.2, 0.25, 0.5])
        if action == "new" or not plain:
            plain[cache.new()] = np.zeros((1, 1, 0, 5), F32)
        elif action == "fork":
            length = int(rng.integers(cache.length(chosen[0]) + 1))
            plain[cache.fork(chosen[0], length)] = plain[chosen[0]][:, :, :length]
        elif action == "free":
            cache.free(chosen[0])
            del plain[chosen[0]]
        else:
            new = normal(rng, (len(chosen), 1, rng.integers(7), 5))
            try:
                cache.append(chosen, new[..., :2], new[..., 2:])
            except ValueError:
                refusals += 1
            else:
                for request, tokens in zip(chosen, new, strict=True):
                    plain[request] = np.concatenate([plain[request], tokens[None]], 2)
        q = normal(rng, (len(plain), 1, 1, 2))
        for out, own_q, kv in zip(
            cache.attend(list(plain), q, causal=False), q, plain.values(), strict=True
        ):
            expected = al.attention(own_q[None], kv[..., :2], kv[..., 2:])
            np.testing.assert_allclose(out[None], expected, atol=1e-5)
    for request in plain:
        cache.free(request)
    assert (cache.free_pages, refusals > 0) == (10, True)


def test_the_last_holder_of_a_page_writes_in_place():
    cache = al.KVCache(2, 16, 32)
    first = cache.new()
    prefill(cache, first, [5])
    cache.append([first, cache.fork(first)], *[np.ones((2, 2, 1, 16))] * 2)
    assert cache.free_pages == 0


def test_appending_does_not_copy_the_past():
    cache = al.KVCache(2, 64, 5000)
    request, past = cache.new(), np.ones((1, 2, 4096, 64), F32)
    cache.append(request, past, past)
    tracemalloc.start()
    cache.append(request, past[:, :, :1], past[:, :, :1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < past.nbytes / 100


def test_fp8_is_scaled_by_head_and_saturates():
    cache = al.KVCache(2, 1, 16, dtype="e4m3fn", v_descale=[1, 8])
    request, ones = cache.new(), np.ones((1, 2, 1, 1), F32)
    cache.append(request, ones, 1024 * ones)
    assert cache.attend(request, ones).ravel().tolist() == [448, 1024]


def test_layout_and_options_reach_attention():
    cache = al.KVCache(2, 16, 100)
    request, (q, k, v) = cache.new(), (array.swapaxes(1, 2) for array in (Q, K, V))
    cache.append(request, k, v, layout="bshd")
    options = {"layout": "bshd", "window": (9, 2), "causal": False}
    out, lse = cache.attend(request, q, return_lse=True, **options)
    al.assert_attention_close(out, q, k, v, lse=lse, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.append(0, K, V), "needs 7 more pages and 2 are free"),
        (lambda cache: cache.append(0, Q, V), "2 heads of size 16"),
        (lambda cache: cache.append(0, K, V[:, :, :5]), "k holds 100 tokens but v holds 5"),
        (lambda cache: cache.append([0, 0], K, V), "names a request twice"),
        (lambda cache: cache.append(0, K, V, layout="sbhd"), "layout is 'sbhd'"),
        (lambda cache: cache.attend(0, Q), "`append` first"),
        (lambda cache: cache.append(0, K.astype(float) * 1e40, V), "too large for f32"),
        (lambda cache: cache.attend(7, Q), "no request 7"),
        (lambda cache: cache.attend(0, Q[[0, 0]]), "batch of 1"),
        (lambda cache: cache.fork(0, 1), "the request holds 0 tokens"),
        (lambda _: al.KVCache(2, 16, 0), "capacity is 0"),
        (lambda _: al.KVCache(2, 16, 10**15), "too large for memory"),
        (lambda _: al.KVCache(2, 16, 9, k_descale=2), "is for an FP8 cache"),
        (lambda _: al.KVCache(2, 16, 9, dtype="e5m2", k_descale=[1, 0]), "positive number"),
    ],
)
def test_bad_calls_change_nothing(call, message):
    cache = al.KVCache(2, 16, 32)
    request = cache.new()
    with pytest.raises(ValueError, match=message):
        call(cache)
    assert (cache.length(request), cache.free_pages) == (0, 2)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("int8", {}), ("e4m3fn", {"per": "token"}), ("mxfp8", {}), ("mxfp4", {}), ("nvfp4", {})],
)
def test_packed_steps_over_a_scaled_cache_match_one_call_on_each_request(dtype, settings, latent):
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, 2, 40, 2, 64), np.float32)
    v = k[..., :32] if latent else v[..., :32]
    cache = al.KVCache(2, 64, 160, v_dim=32, dtype=dtype, latent=latent, **settings)
    first = cache.new()
    cache.append(first, k[:1, :20], None if latent else v[:1, :20], layout="bshd")
    k[1, :20], v[1, :20] = k[0, :20], v[0, :20]
    requests, offsets = [first, cache.new(), cache.fork(first)], [0, 20, 20, 21]
    new_k, new_v = (np.concatenate([x[0, 20:], x[1, 20:21]]) for x in (k, v))
    cache.append(requests, new_k, None if latent else new_v, layout="thd", cu_seqlens=offsets)
    q = rng.standard_normal((21, 4, 64), np.float32)
    out = cache.attend(requests, q, layout="thd", cu_seqlens_q=offsets)

    how = {"descale": 1} if dtype == "nvfp4" else {} if "mx" in dtype else {"per": "token"}
    k = al.dequantize(*al.quantize(k, dtype, **how))
    v = k[..., :32] if latent else al.dequantize(*al.quantize(v, dtype, **how))
    for request, rows, keys in (0, slice(20), 40), (1, slice(20, 21), 21):
        own = (x[None] for x in (q[rows], k[request, :keys], v[request, :keys]))
        al.assert_attention_close(out[None, rows], *own, layout="bshd", causal=True, past_len="end")


def test_a_packed_append_that_fails_changes_nothing():
    cache, rows = al.KVCache(1, 8, 32), np.ones((40, 1, 8), np.float32)
    requests = [cache.new(), cache.new()]
    for offsets, message in ([0, 17, 18], "full"), ([0, 5], "2 requests"), ([0, 5, 41], "40 rows"):
        with pytest.raises(al.ArgumentError, match=message):
            cache.append(requests, rows, rows, layout="thd", cu_seqlens=offsets)
    assert (cache.free_pages, *map(cache.length, requests)) == (2, 0, 0)
