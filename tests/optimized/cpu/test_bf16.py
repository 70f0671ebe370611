"""Prefill in bf16, on every instruction set. `.ci/cpu sanitized` adds models of x86's two for bf16.

Outputs are in f32, since rounding them to bf16 would hide a P that had lost bits.
"""

import numpy as np
import pytest

from attnladder.optimized.cpu.isa import BF16_SETS, INSTRUCTION_SETS
from attnladder.optimized.cpu.simd import cpu
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32
from attnladder.reference.problem import Problem
from support.cases import assert_cpu_is_right, normal, qkv, random_case, restrided

pytestmark = pytest.mark.parametrize("isa", dict.fromkeys([INSTRUCTION_SETS[0], *BF16_SETS]))


def in_bf16(*arrays, **options):
    return Problem(*(x.astype(BF16, copy=False) for x in arrays), **options | {"out_dtype": F32})


@pytest.mark.parametrize("block_kv", [None, 7, 33, 256])
def test_random_cases(isa, block_kv):
    rng, seed, done = np.random.default_rng(0), 1000 * (block_kv or 0), 0
    while done < 15:
        arrays, options = random_case(seed := seed + 1)
        problem = in_bf16(*(restrided(rng, x.astype(BF16)) for x in arrays), **options)
        if problem.queries > 16 and problem.keys >= 64:
            assert_cpu_is_right(problem, isa, block_kv, f"random_case({seed}): ")
            done += 1


@pytest.mark.parametrize("dim", [1, 15, 16, 31, 33, 80, 96, 130])
def test_every_width_of_panel_with_a_window_that_starts_on_odd_keys(isa, dim):
    for queries in 17, 49, 81:
        q, k, v = qkv(1, queries, 290, dim, seed=queries)
        assert_cpu_is_right(in_bf16(q, k, v, causal=True, past_len="end", window=(70, 0)), isa)


@pytest.mark.parametrize("v_dtype", [F32, F16, E4M3FN], ids=str)
def test_v_in_another_format(isa, v_dtype):
    q, k, v = qkv(2, 30, 150, 48, dtype=BF16)
    assert_cpu_is_right(Problem(q, k, v.astype(v_dtype), out_dtype=F32), isa)


@pytest.mark.parametrize("scaled", ["k_descale", "v_descale"])
def test_block_scales(isa, scaled):
    scales = np.random.default_rng(0).uniform(0.5, 2, (1, 2, 150, 2)).astype(F32)
    assert_cpu_is_right(in_bf16(*qkv(2, 30, 150, 64), **{scaled: scales}), isa)


def test_pages_and_chosen_keys(isa):
    rng = np.random.default_rng(0)
    q, (k, v) = normal(rng, (1, 20, 3, 40)), normal(rng, (2, 13, 1, 16, 40))
    pages = {"page_table": rng.permutation(13)[None], "kv_len": 200}
    assert_cpu_is_right(in_bf16(q, k, v, **pages), isa)
    chosen = rng.random((1, 1, 3, 200)).argsort()[..., :77]
    assert_cpu_is_right(in_bf16(q, k, v, key_indices=chosen, **pages), isa)


@pytest.mark.parametrize("size", [1e-37, 1e-34, 1e35])
def test_values_near_either_end_of_f32(isa, size):
    q, k, v = qkv(1, 20, 200, 32)
    assert_cpu_is_right(in_bf16(q, k, np.abs(v) * size), isa)
    assert_cpu_is_right(in_bf16(30 * q, k, np.abs(v) * size), isa)


def test_an_infinite_value_stays_infinite_in_its_own_channel(isa):
    q, k, v = qkv(1, 20, 200, 32)
    v[..., 150, 3] = np.inf
    out = cpu(in_bf16(0 * q, k, v), isa=isa).out  # each P is 1, so only its first term is not 0
    assert (out[..., 3] == np.inf).all()
    assert np.isfinite(np.delete(out, 3, axis=-1)).all()


def test_nan_in_keys_that_a_panel_does_not_see(isa):
    q, k, v = qkv(1, 96, 96, 32)
    k[..., 48:, :] = v[..., 48:, :] = np.nan
    out = cpu(in_bf16(q, k, v, causal=True, threads=1), isa=isa).out
    assert np.isfinite(out[..., :48, :]).all()
    assert np.isnan(out[..., 48:, :]).all()


def test_the_instructions_for_bf16_are_really_used(isa):
    # They add a pair's second product first, or all the first ones apart. Plain f32 goes in order,
    # and loses the 1 to the sum before it.
    q, k = np.ones((1, 1, 20, 4), F32), np.tile(np.float32([2**30, 0, 1, -(2**30)]), (1, 1, 64, 1))
    if "amx" in isa:
        k[...] = [2**30, 1, -(2**30), 0]
    assert (cpu(in_bf16(q, k, k, scale=1), isa=isa).row_max == (isa in BF16_SETS)).all()
