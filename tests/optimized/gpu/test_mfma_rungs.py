"""The MFMA rungs through the front door: the oracle, `config`, and what they refuse."""

from functools import partial

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.gpu import plans
from attnladder.optimized.gpu.emulated import emulate
from attnladder.optimized.gpu.launch import EMULATED_GPU, Gpu
from attnladder.reference.core.formats import E4M3FNUZ, F16, FP8
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import MFMA_RUNGS, operand_dtype, qkv

FEATURES = ["causal", "window", "batch_past_len", "gqa", "v_heads", "kv_len", "mask", "bias"]
FEATURES += ["scale", "descale", "sinks", "lse"]
SMALL, LARGE = "MFMA_F32_16x16x32_F8E4M3FNUZ", "MFMA_F32_32x32x16_F8E4M3FNUZ"
slow = partial(pytest.param, marks=pytest.mark.slow)


def config(qk=None, pv=None, **tiles):
    return al.Config(qk=al.Product(instruction=qk, **tiles), pv=al.Product(instruction=pv))


@pytest.mark.parametrize(
    ("rung", "dtype", "kv_dtype", "block_q"),
    [
        ("hip-vmfma-fp8", "e4m3fnuz", None, None),
        *(slow("hip-mfma", "f16", None, block_q) for block_q in (64, 128)),
        *(slow("hip-mfma", "f16", cache, None) for cache in ("e4m3fn", "e4m3fnuz", "e5m2")),
        *(slow(f"hip-{v}mfma-fp8", "e4m3fnuz", None, n) for v in ("", "v") for n in (64, 128)),
    ],
)
@pytest.mark.usefixtures("light_probes")
def test_strict_check(rung, dtype, kv_dtype, block_q, share_of_probes):
    share_of_probes(7)
    al.check(
        partial(al.attention, rung=rung, config=config(block_q=block_q)),
        dtype=dtype,
        kv_dtype=kv_dtype,
        features=FEATURES,
        limits=al.Limits(head_sizes=(64, 128)),
        strict=True,
    ).raise_if_failed()


@pytest.mark.parametrize("native", [SMALL, LARGE])
def test_config_chooses_the_instruction(native):
    problem = Problem(*qkv(dim=64, dtype=E4M3FNUZ), config=config(native, f"V{native}"))
    assert [rung for rung in MFMA_RUNGS if not RUNGS[rung].refusal(problem)] == ["hip-vmfma-fp8"]
    _, counts = emulate(problem, plans.plan("hip-vmfma-fp8", problem))
    assert list(counts.matrix_instructions) == [native]


def test_a_long_decode_fills_the_device():
    cache = np.broadcast_to(F16.type(0), (1, 8, 1 << 17, 128))
    problem = Problem(np.zeros((1, 32, 1, 128), F16), cache, cache)
    plan = plans.GPU_RUNGS["hip-mfma"].plan(problem, Gpu("MI300X", 304, 64 << 10, gfx="gfx942"))
    assert (plan.pack, plan.grid) == (4, (8, 2 * 304 // 8))


@pytest.mark.parametrize("rung", MFMA_RUNGS)
def test_split_keys_with_packed_heads(rung):
    arrays = qkv(6, 13, 700, 64, batch=2, kv_heads=1, dtype=operand_dtype(rung))
    rng = np.random.default_rng(0)
    options = {"causal": True, "past_len": "end", "kv_len": [700, 40], "sinks": rng.normal(3, 2, 6)}
    options |= {"q_descale": rng.normal(size=(2, 6)), "mask": rng.random((6, 13, 700)) < 0.9}
    problem = Problem(*arrays, **options)
    plan = plans.GPU_RUNGS[rung].plan(problem, EMULATED_GPU._replace(multiprocessors=8))
    assert (plan.pack, plan.grid) == (6, (4, 2))
    result, _ = emulate(problem, plan)
    al.assert_attention_close(result.out, *arrays, lse=result.lse, **options)


@pytest.mark.parametrize("cache", FP8, ids=str)
def test_every_fp8_code_is_widened_exactly(cache):
    v = np.arange(256, dtype=np.uint8).view(cache).reshape(1, 4, 1, 64)
    for values in v, np.roll(v, 1):  # each code in both halves of a pair
        zeros = np.zeros_like(values)
        out = al.attention(zeros.astype(F16), zeros, values, rung="hip-mfma")
        np.testing.assert_array_equal(out, values.astype(F16))


@pytest.mark.parametrize(
    ("gfx", "able", "reason"),
    [
        ("gfx90a", ["hip-mfma"], "gfx90a has no FP8"),
        ("gfx950", ["hip-mfma"], "the FP8 of gfx950 is e4m3fn"),
        ("gfx1100", [], "an AMD gfx942"),
    ],
)
def test_a_rung_says_what_a_target_lacks(gfx, able, reason):
    needs = {rung: plans.GPU_RUNGS[rung].needs(Gpu("", 1, 0, gfx=gfx)) for rung in MFMA_RUNGS}
    assert [rung for rung in needs if not needs[rung]] == able
    assert reason in needs["hip-vmfma-fp8"]


def test_tile_sizes_reach_online():
    arrays = qkv(queries=30, keys=50)
    out = al.attention(*arrays, config=config(block_q=4, block_kv=3))
    al.assert_attention_close(out, *arrays)
    assert not np.array_equal(out, al.attention(*arrays, rung="online"))


@pytest.mark.parametrize(
    ("rung", "details", "options", "message"),
    [
        (
            "hip-mfma",
            {"dim": 32, "dtype": F16},
            {},
            "head size 64 or 128.*These can: exact.*gpu-simt, cuda",
        ),
        ("hip-mfma", {"dtype": F16}, {"softcap": 3}, "no softcap"),
        ("hip-mfma-fp8", {"dtype": F16}, {}, "takes Q in e4m3fnuz.*hip-mfma, cuda"),
        ("hip-vmfma-fp8", {}, {"config": config(SMALL, SMALL)}, "These can: hip-mfma-fp8$"),
        ("hip-vmfma-fp8", {}, {"config": config(SMALL, f"V{LARGE}")}, "its config here is.*none"),
        ("hip-vmfma-fp8", {}, {"config": config(block_kv=32)}, "and block_kv 64"),
        ("cpu", {}, {"config": config(block_kv=32)}, "no settings"),
        ("auto", {}, {"config": config(SMALL)}, "These can: hip-mfma-fp8, hip-vmfma-fp8"),
    ],
)
def test_refusals(rung, details, options, message):
    with pytest.raises(ValueError, match=message):
        al.attention(*qkv(**{"dim": 64, "dtype": E4M3FNUZ, **details}), rung=rung, **options)


def test_bad_configs():
    with pytest.raises(ValueError, match="no instruction 'mfma'"):
        al.Product(instruction="mfma")
    with pytest.raises(ValueError, match="differ in block_kv"):
        al.Config(qk=al.Product(block_kv=32), pv=al.Product(block_kv=64))
    with pytest.raises(TypeError, match=r"config must be an attnladder\.Config"):
        al.attention(*qkv(), config={"qk": None})
