"""The NVIDIA rungs in the emulator: the oracle, the work that they do, and planted faults."""

from functools import partial

import numpy as np
import pytest

import attnladder as al
from attnladder.emulator import KernelFault
from attnladder.optimized.gpu import plans
from attnladder.optimized.gpu.launch import EMULATED_GPU
from attnladder.optimized.gpu.nvidia.wgmma import rungs as wgmma
from attnladder.reference.core.formats import BF16, E4M3FN, E5M2, F16, F32
from attnladder.reference.problem import Problem
from support.cases import (
    assert_rung_is_right,
    emulate_and_check,
    emulate_untraced,
    operand_dtype,
    qkv,
)
from support.gpu import nvidia

MMA, MMA_FP8, WGMMA, WGMMA_FP8 = "cuda-mma", "cuda-mma-fp8", "cuda-wgmma", "cuda-wgmma-fp8"
every_rung = pytest.mark.parametrize("rung", [MMA, MMA_FP8, WGMMA, WGMMA_FP8])


def operands(rung, *shape, **details):
    return qkv(*shape, dtype=operand_dtype(rung), **details)


def run(rung, arrays, edit=None, tiles=None, **options):
    """The counts of a run whose result is right. `edit` is a change to the source: (old, new)."""
    problem = Problem(*arrays, **options)
    plan = wgmma.plan_with(tiles, problem, EMULATED_GPU) if tiles else plans.plan(rung, problem)
    return emulate_and_check(rung, plan, edit, arrays, options)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("rung", "dtype", "kv_dtype"), nvidia.DTYPES)
@pytest.mark.usefixtures("light_probes")
def test_strict_check(rung, dtype, kv_dtype, monkeypatch, share_of_probes):
    share_of_probes(13 if rung == "cuda-mma" else 7)
    emulate_untraced(monkeypatch)  # for time; every other test here is traced
    nvidia.check_strictly(rung, dtype, kv_dtype)


@pytest.mark.slow
@every_rung
def test_random_cases(rung):
    for seed in range(8):
        arrays, options = nvidia.fitted_random_case(rung, seed)
        assert_rung_is_right(rung, arrays, **options)


@every_rung
def test_small_cases(rung):
    nvidia.assert_small_cases_are_right(rung, operand_dtype(rung))


@every_rung
@pytest.mark.parametrize("dim", [pytest.param(64, marks=pytest.mark.slow), 128])
def test_every_plan_is_right(rung, dim):
    arrays = operands(rung, 1, 150, 600, dim, batch=2)
    options = {"causal": True, "past_len": "end", "kv_len": [600, 333]}
    for plan in plans.GPU_RUNGS[rung].plans(Problem(*arrays, **options), EMULATED_GPU):
        emulate_and_check(rung, plan, None, arrays, options)


@pytest.mark.parametrize(
    ("rung", "queries", "dim", "v_dim", "cache"),
    [
        (MMA, 70, 192, 192, F16),
        (WGMMA, 130, 256, 256, F16),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (MMA, 70, 256, 256, E4M3FN),
                (MMA, 70, 192, 192, E5M2),
                (MMA, 2, 192, 192, E4M3FN),
                (MMA, 2, 256, 256, F16),
                (MMA, 70, 150, 250, F16),
                (WGMMA, 130, 192, 192, F16),
                (WGMMA, 130, 192, 128, F16),
            ]
        ),
    ],
    ids=str,
)
def test_wide_heads(rung, queries, dim, v_dim, cache):
    q, k, _ = qkv(2, queries, 300, dim, kv_heads=1, dtype=F16)
    v = qkv(1, 1, 300, v_dim)[2]
    run(rung, (q, k.astype(cache), v.astype(cache)), causal=True, past_len="end")


@pytest.mark.parametrize(
    ("rung", "block_q", "block_kv"),
    [(MMA, 64, 64), (MMA, 128, 64), (WGMMA, 128, 128), (WGMMA, 128, 176)],
)
def test_config_chooses_among_the_plans(rung, block_q, block_kv):
    config = al.Config(qk=al.Product(block_q=block_q, block_kv=block_kv))
    problem = Problem(*operands(rung, 1, 300, 4096, 128), config=config)
    assert plans.GPU_RUNGS[rung].refusal(problem) is None
    assert plans.plan(rung, problem).tiling[2:] == (block_q, block_kv)


@every_rung
def test_the_instruction_is_used_and_shared_memory_has_no_conflict(rung):
    counts = run(rung, operands(rung, 1, 128, 256, 128))
    ((name, count),) = counts.matrix_instructions.items()
    m, n, k = map(int, name.split("_")[2].split("x"))
    assert name.startswith("WGMMA" if "wgmma" in rung else "MMA")
    assert count * m * n * k == 2 * 128 * 256 * 128
    assert counts.bank_conflicts == 0


@every_rung
def test_p_stays_in_its_lane(rung):
    """The only shuffles of a tile are the two for each row's max."""
    block_kv = 128 if "wgmma" in rung else 64
    one, two = (run(rung, operands(rung, 1, 128, n * block_kv, 128)) for n in (1, 2))
    assert two.shuffles - one.shuffles == 128 // 16 * 4


@pytest.mark.parametrize(
    ("cache", "page_size"), [(F16, None), (E4M3FN, None), (F16, 16), (F16, 24)]
)
def test_decode_reads_a_cache_once_and_in_place(cache, page_size):
    q, k, v = qkv(8, 1, 1536, 128, kv_heads=2, dtype=F16)
    caches, options = [k.astype(cache), v.astype(cache)], {}
    if page_size:
        pools = (x[0].reshape(2, -1, page_size, 128).swapaxes(0, 1)[::-1] for x in caches)
        caches = [pool.copy() for pool in pools]
        options = {"page_table": [np.arange(len(caches[0]))[::-1]], "kv_len": 1536}
    assert plans.plan(MMA, Problem(q, *caches, **options)).grid[1] > 1
    stored = 2 * caches[0].nbytes
    table_reads = 0.55 * bool(page_size)  # 8 bytes, at worst with every 16 that are copied
    assert 1 <= run(MMA, (q, *caches), **options).global_bytes_read / stored < 1.05 + table_reads


@every_rung
def test_masked_tiles_are_skipped(rung):
    arrays = operands(rung, 1, 128, 1024, 128)
    whole, part = (
        sum(run(rung, arrays, **options).matrix_instructions.values())
        for options in ({}, {"window": (128, 0), "past_len": 500})
    )
    assert 0 < part <= whole / 4


@every_rung
@pytest.mark.parametrize("scale", [1e9, -1.0, 0.0])
def test_scales_that_cannot_be_folded_into_the_exponent(rung, scale):
    run(rung, operands(rung, 1, 128, 256, 128), scale=scale)


@pytest.mark.slow
@pytest.mark.parametrize("rung", [WGMMA, WGMMA_FP8])
@pytest.mark.parametrize(("consumers", "stages"), [(2, 2), (3, 4)])
def test_the_rings_have_any_number_of_stages(rung, consumers, stages):
    tiles = wgmma.Tiles(128, stages, consumers, producer_registers=32)
    arrays = operands(rung, 2, 400, 700, 64, batch=3)
    run(rung, arrays, tiles=tiles, causal=True, past_len=[300, -250, 0], kv_len=[700, 700, 0])


@pytest.mark.slow
@pytest.mark.usefixtures("light_probes")
def test_narrow_sums_that_are_not_declared_point_to_their_preset(monkeypatch):
    emulate_untraced(monkeypatch)
    kernel, limits = partial(al.attention, rung=WGMMA_FP8), al.Limits(head_sizes=(64,))
    report = al.check(kernel, dtype="e4m3fn", features=["causal"], limits=limits)
    assert "see precision='nvidia-fp8'" in str(report)


@pytest.mark.slow
def test_a_long_row_needs_its_fp8_sums_promoted():
    q, k = np.zeros((1, 1, 1, 128), E4M3FN), np.zeros((1, 1, 32768, 128), E4M3FN)
    arrays = q, k, np.full_like(k, 1.875)
    run(WGMMA_FP8, arrays)
    with pytest.raises(AssertionError, match="times its bound"):
        run(
            WGMMA_FP8,
            arrays,
            ("sum, !IS_FP8 || step > 0);", "acc, true), memset(tile_sum, 0, 256);"),
        )


@pytest.mark.parametrize(
    ("rung", "edit", "error"),
    [
        (MMA, ("wait_copies<STAGES - 2>();", ""), KernelFault),
        (MMA, ("__syncthreads();  // this tile", "//"), KernelFault),
        (MMA_FP8, ("run[1], run[4]", "run[4], run[1]"), AssertionError),
        (WGMMA, ("wgmma_wait<1>();", ""), (KernelFault, AssertionError)),
        (
            WGMMA,
            ("    wait_copies<0>();\n    fence_async_proxy();", "wait_copies<0>();"),
            KernelFault,
        ),
        (WGMMA, ("barrier_wait(&empty[n % SLOTS], (n / SLOTS + 1) % 2);", ""), KernelFault),
        (WGMMA, ("<= used_keys", "> 0"), AssertionError),
        (
            WGMMA_FP8,
            ("  fence_async_proxy();\n  shared.v.publish", "shared.v.publish"),
            KernelFault,
        ),
    ],
)
@pytest.mark.slow
def test_planted_faults_are_caught(rung, edit, error):
    q, k, _ = operands(rung, 1, 40, 700, 128)
    v = np.eye(700, 128, dtype=q.dtype)[None, None]
    v[:, :, 650:] = np.nan
    with pytest.raises(error):
        run(rung, (q, k, v), edit, kv_len=650)


@pytest.mark.parametrize(
    ("rung", "dtypes", "dim", "config", "message"),
    [
        (MMA, (F32, F32), 64, None, "Q in f16 or bf16, and K and V in the same or in FP8"),
        (MMA, (F16, BF16), 64, None, "K and V in the same or in FP8"),
        (MMA, (F16, F16), 257, None, "head sizes up to 256"),
        (MMA_FP8, (E4M3FN, E4M3FN), 129, None, "head sizes up to 128"),
        (WGMMA, (F16, E4M3FN), 64, None, r"K and V in the same\. These can: .*cuda-mma$"),
        (WGMMA_FP8, (E5M2, E5M2), 64, None, "Q in e4m3fn"),
        (WGMMA, (F16, F16), 64, {"block_kv": 64}, "then WGMMA_F32_64x64x16_F16, .* block_kv 128"),
        (MMA, (F16, F16), 64, {"instruction": "WGMMA_F32_64x128x16_F16"}, "can: cuda-wgmma$"),
    ],
)
def test_refusals(rung, dtypes, dim, config, message):
    q, k, v = qkv(dim=dim, dtype=dtypes[0])
    config = config and al.Config(qk=al.Product(**config))
    with pytest.raises(ValueError, match=message):
        al.attention(q, k.astype(dtypes[1]), v.astype(dtypes[1]), rung=rung, config=config)
