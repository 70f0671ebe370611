"""The MFMA rungs through the front door: the oracle, `config`, and what they refuse."""

from functools import partial

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.gpu import plans
from attnladder.optimized.gpu.emulated import emulate
from attnladder.reference.core.formats import E4M3FNUZ, F16
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import MFMA_RUNGS, qkv

FEATURES = "causal window batch_past_len gqa v_heads kv_len mask bias scale descale lse".split()  # noqa: SIM905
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
def test_strict_check(rung, dtype, kv_dtype, block_q):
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
