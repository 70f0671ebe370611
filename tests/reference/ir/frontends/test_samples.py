"""Exports of JAX, PyTorch and ONNX give their frameworks' results, and their attention lifts."""

import numpy as np
import pytest

import attnladder as al
from attnladder.climb import climb
from support import shared_file

# For each sample, the inputs of each fused op after Q, K and V.
LIFTED = {
    "jax_einsum.stablehlo": ["divide"],
    "jax_dpa_causal_gqa.stablehlo": ["multiply causal fill"],
    "jax_decode_cache.stablehlo": ["multiply kv_len plus fill"],
    "jax_dpa_bf16_window.stablehlo": ["multiply causal fill causal fill window fill"],
    "sdpa_gqa_f16.torch": ["multiply causal"],
    "sdpa_coreaten.torch": ["multiply multiply"],
    "sdpa_coreaten.torch.input": ["multiply multiply"],
    "sinks.torch": ["multiply sink"],
    "sinks.torch.input": ["multiply sink"],
    "flex_causal.torch": ["multiply causal"],
    "flex_causal.torch.input": ["multiply causal acc row_max row_sum"],
    "complex_rope.torch.input": ["multiply"],
    "swin_cosine.torch.input": ["multiply"],
    "dynamo_sdpa_opset23.onnx": ["multiply causal"],
    "sdpa_boolmask.onnx.input": ["multiply multiply keep"],
    "hf_llama_sdpa.torch": ["multiply causal keep"] * 2,
}


def sample(name):
    program, arrays = (
        al.load(shared_file(f"cases/ir/{name}.mlir")),
        np.load(shared_file(f"cases/ir/{name.split('.')[0]}.npz")),
    )
    count = len(program.function.body.arguments)
    return program, [arrays[f"arg{index}"] for index in range(count)], arrays["out0"]


@pytest.mark.parametrize("name", LIFTED)
def test_a_sample_matches_its_framework_and_climbs(name):
    program, arguments, expected = sample(name)
    tolerance = 2e-2 if "16" in program.function.result_types[0].element else 2e-5
    for each, rung in (program, "cpu"), (al.parse(str(program)), "interpreter"):
        (out,) = each.run(*arguments, rung=rung)
        np.testing.assert_allclose(out.astype(float), expected, atol=tolerance)
    inputs = (site.fused.attributes["inputs"][3:] for site in program.lifted.sites)
    assert [" ".join(words[0] for words in each) for each in inputs] == LIFTED[name]
    assert climb(program, arguments, top="online").verdict == "pass"


def test_a_model_that_iree_lowered_runs():
    program, arguments, expected = sample("hf_llama_leftpad_eager.onnx.input")
    np.testing.assert_allclose(*program.run(*arguments, rung="interpreter"), expected, atol=2e-5)
    assert program.why_not_lifted() is None


@pytest.mark.parametrize("times", [1, 2])
def test_differences(times):
    row, result = "!torch.vtensor<[4],si64>", f"!torch.vtensor<[{8 - times}],si64>"
    text = f"""func.func @f(%x: {row}, %before: {row}) -> {result} {{
      %n = torch.constant.int {times}
      %dim = torch.constant.int -1
      %none = torch.constant.none
      %y = torch.operator "torch.aten.diff"(%x, %n, %dim, %before, %none)
        : ({row}, !torch.int, !torch.int, {row}, !torch.none) -> {result}
      return %y : {result}
    }}"""
    x, before = np.array([[1, 4, 9, 16], [7, 0, 2, 2]])
    assert al.parse(text).run(x, before)[0].tolist() == np.diff([*before, *x], times).tolist()


def test_a_global_may_have_properties():
    assert al.load(shared_file("cases/ir/global_props.mlir")).run(np.array([1, 2]))[0].tolist() == [
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("name", "old", "new", "in_the_way"),
    [
        ("sdpa_coreaten.torch", "0xFFF0000000000000", "0.0", "torch.aten.where.self"),
        ("sdpa_coreaten.torch", "any.dim %17", "any.dim %16", "torch.aten.where.self"),
        ("sdpa_coreaten.torch", "where.self %19", "where.self %18", "torch.aten.where.self"),
        ("sdpa_coreaten.torch", "%15, %int0_18", "%15, %int1_22", "torch.aten.where.self"),
        ("sinks.torch", "%int3, %int0, %int-1_7", "%int3, %int1, %none", "torch.aten.cat"),
    ],
)
def test_a_near_miss_is_not_lifted_and_names_the_op(name, old, new, in_the_way):
    text = shared_file(f"cases/ir/{name}.mlir").read_text()
    assert old in text
    text = text.replace(old, new).replace(
        "%none, %int1_8 : !torch.vtensor<[2,4,12,13],f32>, !torch.int, !torch.int, !torch.int",
        "%none, %int1_8 : !torch.vtensor<[2,4,12,13],f32>, !torch.int, !torch.int, !torch.none",
    )
    assert in_the_way in al.parse(text).why_not_lifted()
