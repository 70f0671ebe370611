"""The GPU kernels' own source, run in the emulator."""

import dataclasses

import numpy as np
import pytest

from attnladder.emulator import KernelFault
from attnladder.optimized.gpu import plans
from attnladder.optimized.gpu.emulated import emulate
from attnladder.reference.core.formats import BF16, F16, F32, FORMATS, FP8, store_as
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import MFMA_RUNGS, emulate_and_check, mfma_plan, operand_dtype, qkv, restrided

SIMT = "gpu-simt"
every_mfma = pytest.mark.parametrize("rung", MFMA_RUNGS)
both_sizes = pytest.mark.parametrize("size", [16, 32])


def operands(rung, *shape, **details):
    return qkv(*shape, dtype=operand_dtype(rung), **details)


def run(rung, arrays, size=None, edit=None, **options):
    """The checked result and its counts. `edit` is a change to the source: (old, new)."""
    problem = Problem(*arrays, **options)
    assert RUNGS[rung].refusal(problem) is None
    plan = mfma_plan(rung, problem, size) if size and rung != SIMT else plans.plan(rung, problem)
    return emulate_and_check(rung, plan, edit, arrays, options)


@every_mfma
@both_sizes
@pytest.mark.parametrize("dim", [64, 128])
def test_options_lengths_and_strides(rung, size, dim):
    rng = np.random.default_rng(size + dim)
    for queries, keys in (1, 1), (17, 65), (131, 200):
        arrays = operands(rung, 2, queries, keys, dim, batch=2, kv_heads=1)
        for options in (
            {"causal": True, "past_len": [-3, keys - queries], "k_descale": [[0.5], [2]]},
            {"window": (70, 3), "past_len": 40, "kv_len": [keys, keys // 2], "v_descale": 3},
            {"sinks": [1.5, -np.inf], "kv_len": [keys, 0]},
            {"mask": rng.random((queries, keys)) < 0.3, "bias": rng.standard_normal((2, 1, keys))},
        ):
            run(rung, [restrided(rng, array) for array in arrays], size, **options)


@every_mfma
@both_sizes
def test_every_key_gets_its_own_weight(rung, size):
    q, k, _ = operands(rung, 1, 70, 128, 128)
    run(rung, (q, k, np.eye(128, dtype=q.dtype)[None, None]), size)


@pytest.mark.parametrize(("k_dtype", "v_dtype"), [FP8[:2], (FP8[2], F16)], ids=str)
def test_f16_reads_an_fp8_cache_in_place(k_dtype, v_dtype):
    q, k, v = operands("hip-mfma", 1, 16, 64, 64)
    arrays = q, k.astype(k_dtype), v.astype(v_dtype)
    _, counts = run("hip-mfma", arrays, out_dtype=BF16)
    _, wide = run("hip-mfma", (q, k, v))
    saved = k.nbytes + v.nbytes - arrays[1].nbytes - arrays[2].nbytes
    assert counts.global_bytes_read == wide.global_bytes_read - saved


@every_mfma
@both_sizes
@pytest.mark.parametrize("dim", [64, 128])
def test_the_instruction_is_used_and_lds_has_no_conflict(rung, size, dim):
    _, counts = run(rung, operands(rung, 1, 128, 128, dim), size)
    ((name, count),) = counts.matrix_instructions.items()
    k = 64 // size * (4 if rung == "hip-mfma" else 8)
    assert name.startswith(f"MFMA_F32_{size}x{size}x{k}_")
    assert count * size * size * k == 2 * 128 * 128 * dim
    assert counts.bank_conflicts == 0


@both_sizes
def test_the_virtual_instruction_keeps_p_in_its_lane(size):
    (_, f16), (native, shuffled), (virtual, kept) = (
        run(rung, operands(rung, 1, 128, 256, 64), size) for rung in MFMA_RUNGS
    )
    waves, tiles = 128 // size, 256 // 64
    assert kept.shuffles == f16.shuffles == shuffled.shuffles - 4 * waves * tiles
    assert (
        kept.shared_bytes_written == shuffled.shared_bytes_written == f16.shared_bytes_written / 2
    )
    np.testing.assert_allclose(virtual.out, native.out, rtol=2**-10, atol=1e-6)


@pytest.mark.parametrize("rung", [SIMT, *MFMA_RUNGS])
def test_masked_tiles_are_skipped(rung):
    arrays = operands(rung, 1, 32, 1024, 64)
    _, whole = run(rung, arrays)
    _, part = run(rung, arrays, window=(96, 0), past_len=500)
    _, none = run(rung, arrays, kv_len=0)
    assert part.barriers - none.barriers == (whole.barriers - none.barriers) / 8


def test_simt_on_waves_of_64_and_with_large_heads():
    arrays = (*qkv(1, 33, 70, 200)[:2], qkv(1, 1, 70, 131)[2])
    narrow, _ = run(SIMT, arrays)
    problem = Problem(*arrays)
    plan = plans.plan(SIMT, problem)
    kernel = dataclasses.replace(plan.kernel, wave_size=64)
    wide, _ = emulate(problem, dataclasses.replace(plan, kernel=kernel))
    np.testing.assert_array_equal(wide.out, narrow.out)
    assert run(SIMT, qkv(1, 64, 64, 128))[1].bank_conflicts == 0


@pytest.mark.parametrize("dtype", [dtype for dtype in FORMATS if dtype.itemsize <= 2], ids=str)
def test_outputs_round_as_on_the_host(dtype):
    codes = np.arange(0, 256**dtype.itemsize, dtype.itemsize**4).astype(f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        low, high = (each.view(dtype).astype(F32) for each in (codes, codes + 1))
        ties = low / 2 + high / 2
        values = np.concatenate([low, ties, np.nextafter(ties, 0), 1.2 * low]).reshape(1, 1, 1, -1)
        expected = store_as(values, dtype).astype(F32)
    problem = Problem(*[np.zeros((1, 1, 1, 1), F32)] * 2, values, out_dtype=dtype)
    result, _ = emulate(problem, plans.plan(SIMT, problem))
    np.testing.assert_array_equal(result.out.astype(F32), expected)


@pytest.mark.parametrize(
    ("rung", "edit", "error", "message"),
    [
        (
            "hip-vmfma-fp8",
            ("run % GROUPS * 2", "(run ^ 1) % GROUPS * 2"),
            AssertionError,
            "times its bound",
        ),
        ("hip-mfma-fp8", ("shuffle(sent, sender)", "sent"), AssertionError, "times its bound"),
        ("hip-mfma", ("__syncthreads();  // every", "//"), KernelFault, "missing barrier"),
        ("hip-mfma", ("__syncthreads();  // this", "//"), KernelFault, "missing barrier"),
        ("hip-mfma", ("row >= stop", "row > stop"), KernelFault, r"(?s)out of bounds.*mfma_tiles"),
        (
            "hip-mfma",
            ("first_query >= work.band.q_len ||", "query >= work.band.q_len ||"),
            KernelFault,
            "diverg",
        ),
        (
            SIMT,
            ("__syncthreads();  // everyone is done with V", "//"),
            KernelFault,
            "missing",
        ),
        (
            SIMT,
            ("__syncthreads();  // everyone is done with K", "//"),
            KernelFault,
            "missing",
        ),
    ],
)
def test_planted_faults_are_caught(rung, edit, error, message):
    q, k, _ = operands(rung, 1, 40, 100, 64)
    with pytest.raises(error, match=message):
        run(rung, (q, k, np.eye(100, 64, dtype=q.dtype)[None, None]), 16, edit)
