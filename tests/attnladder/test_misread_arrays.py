"""A masked array, or the raw bits of bf16 or FP8, is never read as plain numbers."""

import numpy as np
import pytest

import attnladder as al
from attnladder import adapters
from attnladder.reference.core.formats import BF16, E4M3FN
from support.cases import qkv

Q, K, V = qkv(2, 2, 2, 8)  # as many heads as tokens, so these suit either layout
SCORES, PER_HEAD = np.ones((1, 2, 2, 2), np.float32), np.ones((1, 2), np.float32)
ANGLES = np.ones((4, 4), np.float32)


def appended(k):
    cache = al.KVCache(2, 8, 16)
    cache.append(cache.new(), k, V)
    return cache.attend(0, Q)


def with_kvcache(k=K, rotary_cos=ANGLES, cache_seqlens=0):
    caches = np.zeros((2, 1, 4, 2, 8), np.float32)
    return adapters.flash_attn_with_kvcache(Q, *caches, k, V, rotary_cos, ANGLES, cache_seqlens)


# For each way in for an array of floats: a good value, and the call.
FLOATS = {
    "q": (Q, lambda x: al.attention(x, K, V)),
    "v": (V, lambda x: al.attention(Q, K, x)),
    "bias": (SCORES, lambda x: al.attention(Q, K, V, bias=x)),
    "sinks": (PER_HEAD[0], lambda x: al.attention(Q, K, V, sinks=x)),
    "k_descale": (PER_HEAD, lambda x: al.attention(Q, K, V, k_descale=x)),
    "judged k": (K, lambda x: al.assert_attention_close(al.attention(Q, K, V), Q, x, V)),
    "judged out": (al.attention(Q, K, V), lambda x: al.assert_attention_close(x, Q, K, V)),
    "quantize": (K, lambda x: al.quantize(x)[1]),
    "quantize's descale": (PER_HEAD, lambda x: al.quantize(K, descale=x)[1]),
    "dequantize": (K, al.dequantize),
    "dequantize's descale": (PER_HEAD, lambda x: al.dequantize(K, x)),
    "hadamard_rotate": (K, al.hadamard_rotate),
    "merged out": (V, lambda x: al.merge([(x, SCORES[..., 0])])[0]),
    "merged lse": (SCORES[..., 0], lambda x: al.merge([(V, x)])[0]),
    "KVCache": (K, appended),
    "KVCache's descale": (
        PER_HEAD,
        lambda x: al.KVCache(2, 8, 16, dtype="e5m2", k_descale=x).free_pages,
    ),
    "sdpa": (K, lambda x: adapters.scaled_dot_product_attention(Q, x, V)),
    "sdpa's mask": (SCORES, lambda x: adapters.scaled_dot_product_attention(Q, K, V, x)),
    "flash": (K, lambda x: adapters.flash_attn_func(Q, x, V)),
    "alibi": (PER_HEAD, lambda x: adapters.flash_attn_func(Q, K, V, alibi_slopes=x)),
    "rotary": (ANGLES, lambda x: with_kvcache(rotary_cos=x)),
    "onnx": (K, lambda x: adapters.onnx_attention(Q, x, V)[0]),
    "onnx's past": (K, lambda x: adapters.onnx_attention(Q, K, V, None, x, V)[0]),
    "onnx's short mask": (SCORES[..., :1], lambda x: adapters.onnx_attention(Q, K, V, x)[0]),
}
OTHERS = {
    "mask": (SCORES > 0, lambda x: al.attention(Q, K, V, mask=x)),
    "kv_len": (np.array([2]), lambda x: al.attention(Q, K, V, kv_len=x)),
    "page_table": (np.array([[0]]), lambda x: al.attention(Q, K, V, kv_len=2, page_table=x)),
    "new keys": (K, with_kvcache),
    "cache_seqlens": (np.array([1]), lambda x: with_kvcache(cache_seqlens=x)),
}


@pytest.mark.parametrize("way", FLOATS | OTHERS)
def test_masked_elements_are_refused_and_an_array_with_none_is_taken(way):
    array, call = (FLOATS | OTHERS)[way]
    masked = np.ma.array(array, mask=np.zeros(array.shape, bool), copy=True)
    np.testing.assert_array_equal(call(masked), call(array))
    masked[(0,) * array.ndim] = np.ma.masked
    with pytest.raises(al.ArgumentTypeError, match="is a NumPy masked array"):
        call(masked)


@pytest.mark.parametrize("way", FLOATS)
@pytest.mark.parametrize(
    ("dtype", "carrier", "name"),
    [(BF16, "u2", "bf16"), (BF16, "V2", "bf16"), (E4M3FN, "u1", "FP8")],
)
def test_raw_bits_are_refused_with_the_view_that_mends_them(way, dtype, carrier, name):
    array, call = FLOATS[way]
    with pytest.raises(al.ArgumentTypeError, match=rf"raw bits of {name}.*view\(ml_dtypes"):
        call(array.astype(dtype).view(carrier))


def test_lists_of_unequal_lengths_are_named():
    with pytest.raises(al.ArgumentError, match="page_table is not an array"):
        al.attention(Q, K, V, kv_len=2, page_table=[[0], [0, 0]])
