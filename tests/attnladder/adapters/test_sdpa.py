import numpy as np
import pytest

import attnladder as al
from attnladder.adapters import from_sdpa, scaled_dot_product_attention
from support import peer
from support.cases import qkv


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "mask_shape", "options"),
    [
        ((5, 8), (9, 8), (5, 9), {}),
        ((3, 5, 8), (3, 9, 8), (3, 1, 9), {"scale": 0.7}),
        ((2, 3, 5, 8), (2, 3, 9, 8), None, {"is_causal": True}),
        ((2, 3, 9, 8), (2, 3, 5, 8), None, {"is_causal": True}),
        ((2, 6, 5, 8), (2, 2, 9, 8), (2, 1, 5, 9), {"enable_gqa": True}),
        ((2, 3, 5, 8), (1, 1, 9, 8), (5, 9), {}),
        ((2, 1, 5, 8), (3, 9, 8), None, {}),
        ((2, 4, 3, 5, 8), (2, 1, 3, 9, 8), (4, 1, 5, 9), {}),
        ((0, 3, 5, 8), (0, 3, 9, 8), None, {}),
    ],
)
@pytest.mark.parametrize("boolean", [True, False])
def test_it_stands_in_for_pytorch(q_shape, kv_shape, mask_shape, options, boolean):
    torch = peer("torch")
    torch.manual_seed(0)
    q, k, v = torch.randn(q_shape), torch.randn(kv_shape), torch.randn(kv_shape)
    mask = mask_shape and (torch.randn(mask_shape) > 0.5 if boolean else torch.randn(mask_shape))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
    for rung in "auto", "exact":
        out = scaled_dot_product_attention(q, k, v, mask, **options, rung=rung)
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("variant", ["causal_upper_left", "causal_lower_right"])
def test_a_causal_bias_object_is_a_causal_mask(variant):
    torch = peer("torch")
    bias = getattr(peer("torch.nn.attention.bias"), variant)(5, 9)
    q, k, v = map(torch.from_numpy, qkv())
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, bias), expected)
    with pytest.raises(ValueError, match="is_causal must be False"):
        scaled_dot_product_attention(q, k, v, bias, is_causal=True)


def test_dropout_and_ungrouped_heads_are_refused():
    with pytest.raises(ValueError, match="dropout_p"):
        scaled_dot_product_attention(*qkv(), dropout_p=0.1)
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(*qkv(4, kv_heads=2))


@pytest.mark.usefixtures("light_probes")
def test_a_wrong_alignment_is_named_through_the_adapter():
    def bottom_right(q, k, v, is_causal=False):
        return al.attention(q, k, v, causal=is_causal, past_len="end")

    report = al.check(from_sdpa(bottom_right), dtype="f32", features=["causal"])
    assert [finding.mistake for finding in report.failures] == ["causal_bottom_right"]
    assert report.failures[0].case.options["past_len"] == 0


def test_what_the_signature_cannot_say_is_refused():
    kernel = from_sdpa(scaled_dot_product_attention)
    with pytest.raises(ValueError, match="no way to ask for softcap"):
        al.check(kernel, dtype="f32", features=["softcap"])
    with pytest.raises(ValueError, match="cannot express past_len=4"):
        kernel(*qkv(), causal=True, past_len=4)


def test_a_mask_a_bias_and_causal_become_one_argument():
    rng, arrays = np.random.default_rng(0), qkv()
    options = {"mask": rng.random((5, 9)) < 0.7, "bias": rng.random((5, 9), np.float32)}
    options |= {"causal": True, "past_len": 0}
    out = from_sdpa(scaled_dot_product_attention)(*arrays, **options)
    al.assert_attention_close(out, *arrays, **options)
