"""Packed sequences, q_len, ALiBi, lists of keys, block scales and latent caches, on every rung."""

import tracemalloc

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.cpu import isa, simd
from attnladder.reference.core.formats import E4M3FN, E4M3FNUZ, F16, F32
from attnladder.reference.problem import Problem
from support.cases import normal, qkv
from support.serving import ServingCase

HOST_RUNGS = ["exact", "online", "cython-scalar", "cython-tiled", "cpu"]
EVERY_FORM = "pages", "lists", "scales", "latent"
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::attnladder.UndeterminedWarning")


@pytest.mark.parametrize(
    ("rung", "count"),
    [
        *((rung, 12) for rung in HOST_RUNGS[:-1]),
        ("cpu", 60),
        pytest.param("gpu-simt", 25, marks=slow),
    ],
)
def test_a_serving_call_is_a_dense_call_for_each_sequence(rung, count):
    for seed in range(count):
        print("seed", seed)
        most_queries = 6 if rung == "gpu-simt" and seed % 5 else 70  # it is slow with long lists
        ServingCase(seed, forms=EVERY_FORM, most_queries=most_queries).assert_is_right(rung)


@slow
@pytest.mark.parametrize("most_queries", [70, 2], ids=["prefill", "decode"])
@pytest.mark.parametrize("rung", ["cuda-mma", "cuda-wgmma", "hip-mfma"])
def test_the_matrix_rungs(rung, most_queries):
    forms = () if rung == "hip-mfma" else ("pages",)
    for seed in range(5 if most_queries > 2 else 3):
        print("seed", seed)
        case = ServingCase(seed, dtype=F16, dim=64, forms=forms, most_queries=most_queries)
        case.assert_is_right(rung)


@slow
@pytest.mark.parametrize(
    ("rung", "dtype"),
    [
        ("cuda-mma-fp8", E4M3FN),
        ("cuda-wgmma-fp8", E4M3FN),
        ("hip-mfma-fp8", E4M3FNUZ),
        ("hip-vmfma-fp8", E4M3FNUZ),
    ],
)
def test_the_fp8_rungs(rung, dtype):
    arrays = [x[0].swapaxes(0, 1) for x in qkv(2, 80, 300, 64, kv_heads=1, dtype=dtype)]
    options = {"cu_seqlens_q": [0, 1, 1, 77], "cu_seqlens_k": [0, 150, 160, 290], "layout": "thd"}
    options |= {"causal": True, "past_len": "end", "alibi": [0.25, 0.01]}
    out, lse = al.attention(*arrays, **options, return_lse=True, rung=rung)
    precision = "nvidia-fp8" if rung.startswith("cuda") else None
    al.assert_attention_close(out, *arrays, lse=lse, precision=precision, **options)


@pytest.mark.parametrize(
    ("rung", "count"),
    [
        *(("exact", 6), ("online", 6), ("cython-tiled", 6), ("cpu", 20)),
        *(pytest.param(rung, 3, marks=slow) for rung in ("gpu-simt", "cuda-mma", "hip-mfma")),
    ],
)
def test_the_backward_pass(rung, count):
    settings = {} if rung in HOST_RUNGS else {"dtype": F16, "dim": 64}
    for seed in range(count):
        print("seed", seed)
        ServingCase(seed, forms=(), **settings).assert_gradients_are_right(rung)


@pytest.mark.parametrize("name", isa.INSTRUCTION_SETS)
def test_each_instruction_set_and_split_keys(name):
    q, k, v = qkv(4, 1, 9000, 64, kv_heads=1)
    (k, k_descale), (v, v_descale) = al.quantize(k, "int8", per="token"), al.quantize(v, "nvfp4")
    options = {"k_descale": k_descale, "v_descale": v_descale, "threads": 2, "past_len": "end"}
    lists = np.random.default_rng(0).permutation(9000)[None, None, None, :8500]
    for more in {"alibi": [0.001, 0.002, 0, 0.5]}, {"key_indices": lists}:
        out = simd.cpu(Problem(q, k, v, **options, **more), isa=name).out
        al.assert_attention_close(out, q, k, v, **options, **more)


@pytest.mark.parametrize("rung", [*HOST_RUNGS, pytest.param("gpu-simt", marks=slow)])
def test_a_key_that_was_not_chosen_may_be_nan(rung):
    q, k, v = qkv(2, 3, 50, 16)
    lists = np.array([[[[4, 9, -1], [30, 4, 9], [-1, -1, -1]]]])
    clean = al.attention(q, k, v, key_indices=lists, rung=rung)
    others = np.setdiff1d(np.arange(50), lists)
    k[:, :, others] = v[:, :, others] = v[:, :, 30] = np.nan
    dirty = al.attention(q, k, v, key_indices=lists, rung=rung)
    np.testing.assert_array_equal(dirty[:, :, [0, 2]], clean[:, :, [0, 2]])
    assert np.isnan(dirty[:, :, 1]).all()


@pytest.mark.parametrize("rung", ["online", "cython-tiled", "cpu"])
def test_the_cache_is_read_as_it_is_stored(rung):
    rng = np.random.default_rng(0)
    k, descale = al.quantize(normal(rng, (1, 1, 8192, 576)), "int8", per="token")
    q, lists = normal(rng, (1, 16, 1, 576)), np.arange(0, 8192, 4)[None, None, None]
    options = {"k_descale": descale, "v_descale": descale, "key_indices": lists}
    tracemalloc.start()
    out = al.attention(q, k, k[..., :512], **options, rung=rung, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.nbytes
    al.assert_attention_close(out[:, :1], q[:, :1], k, k[..., :512], **options)


def test_alibi_far_from_every_key_is_within_its_bound():
    q, k, v = qkv(2, 4, 64, 16)
    options = {"alibi": [0.5, 0.11], "past_len": 3000}
    for rung in "online", "cpu":
        al.assert_attention_close(al.attention(q, k, v, **options, rung=rung), q, k, v, **options)


def test_packed_results_merge():
    q, k, v = (x[0].swapaxes(0, 1) for x in qkv(2, 7, 20, 8))
    options = {"layout": "thd", "cu_seqlens_q": [0, 3, 6], "return_lse": True}
    parts = [
        al.attention(q, k[keys], v[keys], cu_seqlens_k=[0, 5, 10], **options)
        for keys in (np.r_[:5, 10:15], np.r_[5:10, 15:20])
    ]
    out, lse = al.merge(parts, layout="thd")
    al.assert_attention_close(out, q, k, v, lse=lse, cu_seqlens_k=[0, 10, 20], **options)


PACKED = {"layout": "thd", "cu_seqlens_q": [0, 2, 5], "cu_seqlens_k": [0, 4, 9]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (PACKED | {"cu_seqlens_q": [0, 3, 2]}, r"cu_seqlens_q\[2\] is 2, after 3"),
        (PACKED | {"cu_seqlens_q": [-1, 3, 4]}, r"cu_seqlens_q\[0\] is -1"),
        (PACKED | {"cu_seqlens_k": [0, 10, 11]}, r"cu_seqlens_k\[1\] is 10, but k has 9 rows"),
        (PACKED | {"cu_seqlens_k": [0, 9]}, "2 sequences, but cu_seqlens_k has 1"),
        (PACKED | {"cu_seqlens_k": None}, "needs cu_seqlens_k"),
        (PACKED | {"cu_seqlens_q": [0.0, 2.0, 5.0]}, "cu_seqlens_q has dtype float64"),
        (PACKED | {"cu_seqlens_q": []}, r"cu_seqlens_q has shape \(0,\)"),
        (
            PACKED | {"kv_len": [4, 6]},
            "kv_len is 6, beyond the cache, which holds 5 keys in batch 1",
        ),
        (PACKED | {"causal": True}, "causal needs past_len"),
        ({"cu_seqlens_q": [0, 5]}, "need layout='thd'"),
        ({"q_len": 6}, "q_len is 6, beyond q, which holds 5 queries in batch 0"),
        ({"q_len": [-1]}, "q_len is -1 in batch 0"),
        ({"alibi": [0.1, 0.2]}, "alibi needs past_len"),
        ({"alibi": [0.1], "past_len": 0}, r"alibi has shape \(1,\)"),
        ({"alibi": [0.1, np.nan], "past_len": 0}, r"alibi\[1\] is nan"),
        ({"alibi": [0.1, 0.2], "past_len": 1 << 40}, "alibi takes lengths and a past_len up to"),
        ({"key_indices": [[[[0, 9]]]]}, r"key_indices\[0, 0, 0, 1\] is 9; .* the 9 keys"),
        ({"key_indices": [[[[-2, 1]]]]}, r"key_indices\[0, 0, 0, 0\] is -2"),
        ({"key_indices": [[[[3, 1, 3]]]]}, r"\[0, 0, 0, 2\] is 3, as is key_indices\[0, 0, 0, 0\]"),
        ({"key_indices": np.broadcast_to(3, (1, 1, 5, 2))}, "must be distinct"),
        ({"key_indices": [[0, 1]]}, "key_indices has shape .* 4 axes"),
        (
            {"key_indices": np.zeros((1, 3, 5, 1), int)},
            "key_indices has shape .* does not broadcast",
        ),
        ({"k_descale": np.ones((1, 2, 9, 3), F32)}, "k_descale has 3 blocks .* head size, 8"),
        ({"v_descale": np.ones((1, 2, 8, 1), F32)}, r"v_descale has shape .* \(1, 2, 9, 1\)"),
    ],
)
def test_an_error_names_the_argument_and_the_position(options, message):
    arrays = qkv()
    if options.get("layout") == "thd":
        arrays = [x[0].swapaxes(0, 1) for x in arrays]
    with pytest.raises(al.AttnladderError, match=message):
        al.attention(*arrays, **options)


@pytest.mark.parametrize("rung", ["cuda-mma", "cuda-wgmma", "hip-mfma"])
def test_the_matrix_rungs_refuse_the_rest_by_name(rung):
    q, k, v = qkv(dim=64, dtype=F16)
    for arrays, options, name in [
        ((q, k, v), {"key_indices": [[[[0]]]]}, "key_indices"),
        ((q, k, v), {"k_descale": np.ones((1, 2, 9, 1))}, "block_scales"),
        ((q, k.astype(np.int8), v), {}, "int8"),
    ]:
        with pytest.raises(al.RefusalError, match=f"takes no {name}. These can: .*gpu-simt"):
            al.attention(*arrays, **options, rung=rung)
