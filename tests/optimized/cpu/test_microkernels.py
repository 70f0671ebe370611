"""Every instruction set and vector width in this build, not only the one that `auto` picks."""

import numpy as np
import pytest

from attnladder.optimized.cpu import isa as instruction_sets
from attnladder.optimized.cpu.backward.simd import cpu_backward
from attnladder.optimized.cpu.simd import cpu
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import BF16, E2M1, E4M3FN, E5M2, F16, F32, FORMATS, FP8, INT8
from attnladder.reference.problem import Problem
from support.cases import assert_cpu_is_right as assert_right
from support.cases import qkv, random_case
from support.training import assert_right as assert_gradients_are_right
from support.training import training_case

# test_bf16.py has the others, which differ from one of these only in bf16.
WIDENING = [
    isa for isa in instruction_sets.INSTRUCTION_SETS if isa not in instruction_sets.BF16_SETS
]
pytestmark = pytest.mark.parametrize("isa", WIDENING)
decode_and_prefill = pytest.mark.parametrize("queries", [1, 20])
ROUNDOFF = FORMATS[F32].roundoff


@pytest.mark.parametrize("block_kv", [None, 1, 7, 64])
def test_random_cases_at_any_tile_size(isa, block_kv):
    first = 1000 + 40 * (block_kv or 0)
    for seed in range(first, first + 40):
        arrays, options = random_case(seed)
        assert_right(Problem(*arrays, **options), isa, block_kv, f"random_case({seed}): ")


@pytest.mark.parametrize("block_kv", [None, 7])
def test_random_backward_passes_at_any_tile_size(isa, block_kv):
    first = 1000 + 20 * (block_kv or 0)
    for seed in range(first, first + 20):
        print(f"training_case({seed})")
        arrays, options, extras = training_case(seed)
        out, lse, _ = cpu(Problem(*arrays[1:], **options), isa=isa)
        out = out.swapaxes(1, 2) if "layout" in options else out
        problem = BackwardProblem(*arrays, out, lse, **options, **extras)
        gradients = problem.for_caller(cpu_backward(problem, isa=isa, block_kv=block_kv))
        assert_gradients_are_right(gradients, arrays, options, extras)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, *FP8], ids=str)
def test_every_count_of_rows_in_every_format(isa, dtype):
    for rows in range(1, 19):
        q, k, v = qkv(rows, 1, 300, 112, kv_heads=1, seed=rows)
        assert_right(Problem(q, k.astype(dtype), v.astype(dtype)), isa, note=f"{rows} rows: ")


@pytest.mark.parametrize("block", [96, 32, 16, 4])
@pytest.mark.parametrize("dtype", [INT8, E2M1, E4M3FN, E5M2, F16], ids=str)
def test_block_scales_in_every_format(isa, dtype, block):
    rng = np.random.default_rng(block)
    for rows in 1, 2, 4, 5, 8, 20:
        q, k, v = qkv(rows, 1, 301, 96, kv_heads=1, seed=rows)
        k, v = ((3 * cache).clip(-6, 6).astype(dtype) for cache in (k, v))
        k_descale, v_descale = rng.uniform(0.1, 0.6, (2, 1, 1, 301, 96 // block)).astype(F32)
        problem = Problem(q, k, v, k_descale=k_descale, v_descale=v_descale)
        assert_right(problem, isa, note=f"{rows} rows: ")


@pytest.mark.parametrize(("dtype", "size", "scale"), [(INT8, 100, 1e-36), (E4M3FN, 0.02, 1e37)])
def test_a_row_s_scale_near_either_end_of_f32(isa, dtype, size, scale):
    q, k, v = qkv(4, 1, 64, 32, kv_heads=1)
    v, v_descale = np.full_like(v, size).astype(dtype), np.full((1, 1, 64, 1), scale, F32)
    assert_right(Problem(3 * q, k, v, v_descale=v_descale), isa)


@decode_and_prefill
def test_v_as_the_first_channels_of_k(isa, queries):
    q, k, _ = qkv(2, queries, 300, 80, kv_heads=1)
    assert_right(Problem(q, k, k[..., :64]), isa)


@decode_and_prefill
@pytest.mark.parametrize("page_size", [1, 5, 16, 300])
def test_a_paged_cache(isa, queries, page_size):
    pages = -(-700 // page_size)
    q = qkv(4, queries, dim=32, batch=2)[0]
    _, k, v = qkv(2, keys=page_size, dim=32, batch=2 * pages)
    table = np.random.default_rng(0).permutation(2 * pages).reshape(2, pages)
    table[1, -(-333 // page_size) :] = 2**40  # never to be read, even by the prefetcher's list
    options = {"page_table": table, "kv_len": [700, 333], "causal": True, "past_len": "end"}
    assert_right(Problem(q, k, v, **options), isa)


@decode_and_prefill
@pytest.mark.parametrize("dtype", [F16, BF16, *FP8], ids=str)
def test_every_stored_value_is_widened_exactly(isa, queries, dtype):
    v = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    v = v.reshape(-1, 1, 1, 64)
    zeros = np.zeros((len(v), 1, queries, 1), F32)
    out = cpu(Problem(zeros, zeros[:, :, :1], v), isa=isa).out
    with np.errstate(invalid="ignore"):
        expected = np.broadcast_to(v.astype(float), out.shape)
    np.testing.assert_allclose(out, expected, rtol=0, atol=FORMATS[F32].underflow)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_output_is_rounded_to_the_nearest(isa, dtype):
    with np.errstate(all="ignore"):
        stored = np.arange(2**16).astype(np.uint16).view(dtype).astype(F32)
        ties = stored[:-1] / 2 + stored[1:] / 2
        v = np.concatenate([stored, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        v = np.append(v[~(np.abs(v) < FORMATS[F32].underflow)], np.float32([65519, 65520, 1e9]))
        expected = v.astype(dtype).astype(F32)
    zeros = np.zeros((1, 1, 1, 1), F32)
    out = cpu(Problem(zeros, zeros, v.reshape(1, 1, 1, -1), out_dtype=dtype), isa=isa).out
    np.testing.assert_array_equal(out.astype(F32).ravel(), expected)


def test_exp_is_good_to_a_few_roundoffs(isa):
    # With logits (0, x) and values (0, 1), the output is exp(x) / (1 + exp(x)).
    x = -np.geomspace(1e-6, 80, 20000, dtype=F32)
    pair = np.float32([0, 1]).reshape(1, 1, 2, 1)
    out = cpu(Problem(x.reshape(1, 1, -1, 1), pair, pair, scale=1), isa=isa).out.ravel()
    error = np.abs(out * (1 + np.exp(-x.astype(float))) - 1)
    assert (error < (7 - 1.5 * x) * ROUNDOFF).all()


def test_tanh_is_good_to_a_few_roundoffs_of_its_result(isa):
    x = np.geomspace(1e-30, 1e30, 40000, dtype=F32) * np.resize(np.float32([1, -1]), 40000)
    one = np.ones((1, 1, 1, 1), F32)
    capped = cpu(Problem(x.reshape(1, 1, -1, 1), one, one, scale=1, softcap=1), isa=isa).row_max
    np.testing.assert_allclose(capped.ravel(), np.tanh(x.astype(float)), rtol=5 * ROUNDOFF)


@decode_and_prefill
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_in_one_element_of_a_key_shows(isa, queries, softcap):
    q, k, v = qkv(1, queries, 150, 32)
    k[0, 0, 77, 3] = np.nan
    assert np.isnan(cpu(Problem(q, k, v, softcap=softcap), isa=isa).out).all()


@decode_and_prefill
def test_a_finite_f64_bias_never_hides_a_key(isa, queries):
    q, k, v = qkv(1, queries, 40)
    bias = np.where(np.arange(40) < 30, -1e300, -np.inf)
    out = cpu(Problem(q, k, v, bias=bias), isa=isa).out
    np.testing.assert_allclose(out[0, 0, -1], v[0, 0, :30].mean(0), atol=1e-6)


def test_tiles_that_a_dense_mask_hides_are_skipped(isa):
    q, k, v = qkv(1, 20, 192)
    v[:, :, 64:128] = np.nan  # would reach every row if its tile were multiplied
    mask = np.arange(192) // 64 != 1
    assert np.isfinite(cpu(Problem(q, k, v, mask=mask), isa=isa, block_kv=64).out).all()


def test_the_read_ceiling_reads_every_value(isa):
    values = np.random.default_rng(0).integers(100, size=10007).astype(F32)
    assert instruction_sets.read(values, isa) == values.sum()
