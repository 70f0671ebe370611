"""Arguments are checked once, and each message names the cause."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32, F64
from attnladder.reference.problem import Problem
from support.cases import qkv

Q, K, V = qkv(4, 5, 9, 8, batch=2, kv_heads=2)
PAGED = {"page_table": [[0, 1], [1, 0]], "kv_len": 12}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q has shape \(4, 5, 8\); it needs 4 axes"),
        ({"q": Q.astype(int)}, TypeError, "q has dtype int64"),
        ({"v": None}, TypeError, "v has dtype object"),
        ({"k": K[..., :7]}, ValueError, "q has head size 8 but k has 7"),
        ({"v": V[:, :, :8]}, ValueError, "k holds 9 keys but v holds 8"),
        ({"k": K[:1]}, ValueError, "q has batch size 2 but k has 1"),
        ({"q": Q[:, :3]}, ValueError, "k has 2 heads, which does not divide q's 3"),
        ({"v": V[:, :0]}, ValueError, "v has 0 heads"),
        ({"layout": "BSHD"}, ValueError, "layout is 'BSHD'"),
        ({"kv_len": 10}, ValueError, "kv_len is 10, beyond the cache, which holds 9 keys"),
        ({"kv_len": [3, -1]}, ValueError, "kv_len is -1"),
        ({"kv_len": [3, 4, 5]}, ValueError, r"kv_len has shape \(3,\)"),
        ({"kv_len": 3.0}, TypeError, "kv_len must be an integer"),
        ({"kv_len": True}, TypeError, "kv_len must be an integer"),
        ({"causal": True}, ValueError, r'past_len=0 .*PyTorch.*past_len="end" .*FlashAttention'),
        ({"window": (1, 1)}, ValueError, "window needs past_len"),
        ({"q": K, "causal": True, "kv_len": 9}, ValueError, "causal needs past_len"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"past_len": "start"}, ValueError, "the only word it takes is 'end'"),
        ({"window": (-1, 0), "past_len": 0}, ValueError, "None leaves it open"),
        ({"window": 3, "past_len": 0}, TypeError, "window must be a pair"),
        ({"window": (1.5, 0), "past_len": 0}, TypeError, "a side of window must be an integer"),
        ({"mask": np.ones((5, 9))}, TypeError, "additive mask as `bias`"),
        ({"mask": np.ones((9, 5), bool)}, ValueError, r"mask has shape \(9, 5\)"),
        ({"bias": np.ones((5, 9), bool)}, TypeError, "pass booleans as `mask`"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": "0.5"}, TypeError, "scale must be one real number"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"sinks": [0, 0]}, ValueError, r"one logit a head: \(4,\)"),
        ({"sinks": [0, 0, 0, np.nan]}, ValueError, "sinks holds NaN"),
        ({"k_descale": [1, 2]}, ValueError, r"give a scalar or \(batch, heads\)"),
        ({"k_descale": np.ones((2, 4))}, ValueError, r"\(batch, heads\) = \(2, 2\)"),
        ({"v_descale": np.inf}, ValueError, "v_descale holds NaN or infinity"),
        ({"out_dtype": np.int32}, TypeError, "out_dtype is int32"),
        ({"threads": 0}, ValueError, "threads is 0"),
        ({"rung": "fastest"}, ValueError, "no rung 'fastest'.*exact, online"),
        ({**PAGED, "kv_len": None}, ValueError, "page_table needs kv_len"),
        ({**PAGED, "kv_len": 19}, ValueError, "holds 18 keys"),
        ({**PAGED, "page_table": [[0, 2], [0, 0]]}, ValueError, r"page_table\[0, 1\] is 2"),
        ({**PAGED, "page_table": [[0, 1], [-1, 0]]}, ValueError, r"page_table\[1, 0\] is -1"),
        ({**PAGED, "page_table": [0, 1]}, ValueError, r"it must be \(2, pages\)"),
        ({**PAGED, "page_table": np.zeros((2, 2))}, TypeError, "it must hold integers"),
        ({"q": np.broadcast_to(Q[:, :, :1], (2, 4, 10**12, 8))}, ValueError, "too large for mem"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        al.attention(**{"q": Q, "k": K, "v": V, **changes})


def test_operands_are_views():
    problem = Problem(*(array.swapaxes(1, 2) for array in (Q, K, V)), layout="bshd")
    for view, array in (problem.q, Q), (problem.k, K), (problem.v, V):
        assert view.strides == array.strides
        assert np.shares_memory(view, array)


@pytest.mark.parametrize(
    ("options", "first_row", "last_row"),
    [
        ({"causal": True, "past_len": 0}, [0], [0, 1, 2, 3, 4]),
        ({"causal": True, "past_len": "end", "kv_len": 6}, [0, 1], [0, 1, 2, 3, 4, 5]),
        ({"causal": True, "past_len": -2}, [], [0, 1, 2]),
        ({"window": (1, 2), "past_len": 3}, [2, 3, 4, 5], [6, 7, 8]),
        ({"window": (1, 2), "past_len": 3, "causal": True}, [2, 3], [6, 7]),
        ({"window": (0, None), "past_len": 4, "kv_len": 7}, [4, 5, 6], []),
        ({"window": (2**70, 0), "past_len": 2**70 + 3}, [3, 4, 5, 6, 7, 8], [7, 8]),
    ],
)
def test_which_keys_a_query_sees(options, first_row, last_row):
    identity = np.broadcast_to(np.eye(9), (2, 2, 9, 9))
    weights = al.attention(0 * Q, K, identity, rung="exact", **options)[1, 3]
    assert np.flatnonzero(weights[0]).tolist() == first_row
    assert np.flatnonzero(weights[-1]).tolist() == last_row


@pytest.mark.parametrize(
    ("dtype", "options", "out_dtype", "lse_dtype"),
    [
        (F32, {}, F32, F32),
        (BF16, {}, BF16, F32),
        (E4M3FN, {}, F16, F32),
        (F64, {}, F64, F64),
        (F16, {"rung": "exact"}, F64, F64),
        (F16, {"rung": "exact", "out_dtype": "f16"}, F16, F32),
        (F16, {"out_dtype": np.float64}, F64, F64),
    ],
)
def test_result_dtypes(dtype, options, out_dtype, lse_dtype):
    out, lse = al.attention(*qkv(dtype=dtype), return_lse=True, **options)
    assert (out.dtype, lse.dtype) == (out_dtype, lse_dtype)


@pytest.mark.parametrize("rung", ["exact", "online"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_paged_cache_equals_a_contiguous_one(rung, layout):
    table = np.array([[5, 2, 0], [3, 99, -1]])
    pools = [np.full((6, 2, 3, 8), np.nan, F32) for _ in "kv"]
    for pool, cache in zip(pools, (K, V), strict=True):
        pool[table[0]] = cache[0].reshape(2, 3, 3, 8).swapaxes(0, 1)
        pool[3, :, :2] = cache[1, :, :2]
    axes = (0, 1, 2, 3) if layout == "bhsd" else (0, 2, 1, 3)
    options = {"kv_len": [9, 2], "window": (4, 0), "past_len": "end", "rung": rung}
    arrays = (array.transpose(axes) for array in (Q, *pools))
    paged = al.attention(*arrays, page_table=table, layout=layout, **options)
    np.testing.assert_array_equal(paged.transpose(axes), al.attention(Q, K, V, **options))
