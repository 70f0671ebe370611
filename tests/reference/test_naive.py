"""The two versions that a reader meets first compute what the full ones do."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.naive import naive_attention
from attnladder.reference.naive_online import naive_online_attention


@pytest.mark.parametrize("size", [1, 1000], ids=["usual scores", "scores that overflow exp"])
@pytest.mark.parametrize("block_kv", [None, 1, 7, 64, 1000])
def test_they_equal_the_exact_rung(block_kv, size):
    rng = np.random.default_rng(0)
    q, k, v = size * rng.normal(size=(5, 8)), rng.normal(size=(100, 8)), rng.normal(size=(100, 3))
    out = (
        naive_attention(q, k, v) if block_kv is None else naive_online_attention(q, k, v, block_kv)
    )
    al.assert_attention_close(*(array[None, None] for array in (out, q, k, v)))
