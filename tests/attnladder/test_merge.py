"""Merging parts by their lse gives attention over all the keys."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, F32, F64
from support import peer
from support.cases import qkv

Q, K, V = qkv(4, 6, 90, batch=2, kv_heads=2)


def parts_of(q, k, v, cuts, *, past_len, sinks=None, **options):
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        own = {"past_len": past_len - start, "sinks": sinks if stop is None else None}
        keys = k[:, :, start:stop], v[:, :, start:stop]
        yield al.attention(q, *keys, return_lse=True, **own, **options)


@pytest.mark.parametrize("cuts", [[], [45], [0, 1, 1, 64, 89]])
@pytest.mark.parametrize("past_len", [-3, 40, 84])
@pytest.mark.parametrize("extra", [{}, {"sinks": [0, 1, 2, 3]}, {"bias": np.float32(-300)}])
def test_any_split_equals_the_whole(cuts, past_len, extra):
    options = {"causal": True, "past_len": past_len, **extra}
    out, lse = al.merge(parts_of(Q, K, V, cuts, **options))
    al.assert_attention_close(out, Q, K, V, lse=lse, **options)


def test_a_ring_merges_one_part_at_a_time_in_float64():
    merged, *others = parts_of(Q, K, V, [20, 50], past_len=0, rung="exact")
    for part in others:
        merged = al.merge([merged, part])
    for found, expected in zip(
        merged, al.attention(Q, K, V, rung="exact", return_lse=True), strict=True
    ):
        assert found.dtype == F64
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-14)


def test_an_empty_part_may_hold_nan_and_another_may_not():
    out, lse = al.attention(Q, K, V, return_lse=True)
    np.testing.assert_array_equal(al.merge([(out * np.nan, lse - np.inf), (out, lse)])[0], out)
    assert np.isnan(al.merge([(out * np.nan, lse), (out, lse)])[0]).all()
    assert np.isnan(al.merge([(out, lse * np.nan), (out, lse)])[0]).all()


def test_layout_and_dtype_are_kept():
    out, lse = al.attention(Q, K, V, return_lse=True, out_dtype=BF16)
    merged, doubled = al.merge([(out.swapaxes(1, 2), lse)] * 2, layout="bshd")
    np.testing.assert_array_equal(merged, out.swapaxes(1, 2), strict=True)
    assert doubled.dtype == F32
    np.testing.assert_allclose(doubled, lse + np.log(2), rtol=1e-6)


def test_tensors_in_tensors_out():
    torch = peer("torch")
    out, lse = al.merge(parts_of(*map(torch.from_numpy, (Q, K, V)), [45], past_len=0))
    assert isinstance(out, torch.Tensor)
    al.assert_attention_close(out, Q, K, V, lse=lse)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "at least one"),
        ((Q, Q[..., 0]), r"list of \(out, lse\) pairs"),
        ([(Q, Q[..., 0]), (K, K[..., 0])], "part 1's out has another shape"),
        ([(Q, Q[..., 0].swapaxes(1, 2))], r"\(batch, heads, queries\) = \(2, 4, 6\)"),
        ([(Q, Q[..., 0] + np.inf)], "replace it with -inf"),
    ],
)
def test_bad_parts(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        al.merge(parts)
