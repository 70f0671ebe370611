"""Every well-formed public module runs on `cpu` through the fused op, but for those listed."""

from dataclasses import replace

import numpy as np
import pytest

import attnladder as al
from attnladder.rungs import RUNGS
from support import shared_file, shared_modules
from support.lifting import quick_climb

WHOLE_TENSOR = "migraphx.mul scales the scores by a whole tensor"
NOT_LIFTED = {
    "migraphx/mixr-attention-padded-complex-tree-elemwise": WHOLE_TENSOR,
    "migraphx/mixr-attention-padded-scale-and-bias": WHOLE_TENSOR,
    "migraphx/mixr-attention-scale-reshape-4d": WHOLE_TENSOR,
    # It scales by a whole tensor too, but the exp is met first.
    "migraphx/mixr-attention-padded-scale-bias-exp": "migraphx.exp changes the scores",
}
LARGE = ("tosa/next-mhsa-core", "migraphx/mixr-attention-sdxl-cross-attention")
NAMES = shared_modules("core", "iree", "iree-3.12", "migraphx", "tosa")

# What the kernel must get, and not merely something equal to it.
MX = "migraphx/mixr-attention-"
GETS = {
    f"{MX}causal": {"causal"},
    f"{MX}causal-add-non-inf-bf16": {"causal"},
    f"{MX}causal-inverted-where-non-inf": {"causal"},
    f"{MX}kvcache": {"kv_len"},
    f"{MX}kvcache.old-ge": {"kv_len"},
    f"{MX}kvcache-causal-no-greater": {"causal", "kv_len"},
    f"{MX}small-decode": {"kv_len"},
    f"{MX}sliding-window-kvcache": {"window", "kv_len"},
    f"{MX}flash-decoding-3d": {"lse"},
    f"{MX}flash-decoding-kvcache-prefix-causal": {"kv_len", "mask", "lse"},  # not causal as written
    f"{MX}gqa": {"grouped"},
    f"{MX}lse": {"grouped", "lse"},
    "tosa/next-gqa-attention": {"grouped", "bias"},
    "iree/disp_online_attention_clone_mask": {"window"},
    "iree/e2e_causal_attention1x3x4": {"causal"},
    "iree/e2e_softcap_attention1x3x4": {"softcap", "note"},
    "iree/probe_tanh_region": {"softcap", "bias", "note"},
    "iree/probe_index_causal": {"causal"},
    "iree/rt_flex_attn_with_indexing": set(),
}


def load(name):
    program = al.load(shared_file(f"ir/{name}.mlir"))
    return program, program.random_inputs(dims=2)


@pytest.fixture
def only_cpu(monkeypatch):
    for name in "online", "cython-scalar", "cython-tiled":
        monkeypatch.setitem(RUNGS, name, replace(RUNGS[name], limits=lambda problem: "left out"))


def test_the_lists_name_real_files():
    shared_file("ir")
    assert {*NOT_LIFTED, *LARGE, *GETS} <= set(NAMES)
    assert len(NAMES) - len(NOT_LIFTED) >= 68


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x in LARGE))
        for x in NAMES
        if x not in NOT_LIFTED
    ],
)
def test_cpu_agrees_with_the_interpreter_and_with_float64(name, only_cpu):
    program, arguments = load(name)
    assert program.why_not_lifted() is None
    report = quick_climb(program, arguments)
    assert [report.rows[rung].verdict for rung in ("exact", "interpreter", "cpu")] == ["ok"] * 3
    assert report.rows["cpu"].below == "interpreter"

    ((_, problem),) = report.attentions
    left = [op.name for op in program.lifted.function.body.ops]
    assert not any(word in op for op in left for word in ("dot", "matmul", "ext.attention"))
    got = {x for x in ("causal", "window", "kv_len", "softcap") if getattr(problem, x)}
    got |= {x for x in ("mask", "bias") if getattr(problem, x) is not None}
    got |= {"grouped"} if problem.k.shape[1] < problem.heads else set()
    got |= {kind for kind, *_ in program.lifted.sites[0].fused.attributes["results"]} & {"lse"}
    got |= {"note"} if program.lifted.notes else set()
    assert got == GETS.get(name, got)


@pytest.mark.parametrize(("name", "reason"), NOT_LIFTED.items())
def test_the_others_run_in_the_interpreter_and_name_the_op(name, reason):
    program, arguments = load(name)
    np.testing.assert_array_equal(
        program.run(*arguments), program.run(*arguments, rung="interpreter")
    )
    with pytest.raises(ValueError, match=rf"\.mlir:\d+:\d+: {reason}"):
        program.run(*arguments, rung="cpu")
