"""What the front ends cannot run is refused in one clear error, and damage never crashes them."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.frontends import translation
from support import shared_file
from support.damage import mutated

T = "!torch.vtensor<[2,3],f32>"


def torch_function(*lines):
    body = "\n".join(line.replace("!t ", f"{T} ") for line in lines)
    return f"func.func @f(%x: {T}) -> {T} {{\n{body}\nreturn %y : {T}\n}}"


def reason(text):
    with pytest.raises(al.IRError) as caught:
        al.parse(text)
    return caught.value.reason


def test_one_error_lists_every_unknown_op_also_in_callees():
    text = torch_function(
        "%a = torch.aten.digamma %x : !t -> !t ",
        '%b = torch.operator "onnx.Hardmax"(%a) : (!t ) -> !t ',
        "%c = torch.aten.digamma %b : !t -> !t ",
        "%y = call @g(%c) : (!t ) -> !t ",
    )
    text += "\n" + torch_function("%y = torch.aten.lgamma %x : !t -> !t ").replace(
        "@f", "private @g"
    )
    assert reason(text).splitlines()[1:] == [
        "In all, 4 ops are not supported:",
        "  torch.aten.digamma: 2 times, first at line 2",
        "  onnx.Hardmax: at line 3",
        "  torch.aten.lgamma: at line 9",
    ]


def test_known_ops_with_unsupported_settings_are_listed_together():
    found = reason(
        torch_function(
            "%half = torch.constant.float 0.5",
            "%yes = torch.constant.bool true",
            "%a = torch.aten.dropout %x, %half, %yes : !t , !torch.float, !torch.bool -> !t ",
            '%b = torch.operator "onnx.Relu"(%x) {torch.onnx.new = 1 : si64} : (!t ) -> !t ',
            "%y = torch.aten.mul.Tensor %a, %b : !t , !t -> !t ",
        )
    )
    assert "model.eval()`: at line 4" in found
    assert "`new` is not supported: at line 5" in found


def test_an_op_that_writes_in_place_is_never_just_left_out():
    lines = "%a = torch.aten.neg_ %x : !t -> !t ", "%y = torch.aten.neg %x : !t -> !t "
    assert "unknown op torch.aten.neg_" in reason(torch_function(*lines))


def test_calls_that_double_at_each_level_are_refused(monkeypatch):
    monkeypatch.setattr(translation, "MAX_OPS", 200)
    call = "%{} = call @f{}(%{}) : (!t ) -> !t "
    bodies = [[call.format("a", n + 1, "x"), call.format("y", n + 1, "a")] for n in range(40)]
    bodies.append(["%y = torch.aten.neg %x : !t -> !t "])
    text = "\n".join(
        torch_function(*body).replace("@f(", f"@f{n}(") for n, body in enumerate(bodies)
    )
    with pytest.raises(al.IRError, match="over 200 ops"):
        al.parse(text, func="f0")


def test_a_score_function_that_calls_for_itself_is_refused():
    text = """func.func @f(%x: tensor<f32>) -> tensor<f32> {
      %y = stablehlo.composite "f" %x {decomposition = @f} : (tensor<f32>) -> tensor<f32>
      return %y : tensor<f32>
    }"""
    assert "nested more than 64 deep" in reason(text)


def test_stablehlo_in_generic_form_and_complex_constants():
    text = """func.func @f(%x: tensor<2x2xf32>) -> tensor<2xcomplex<f32>> {
      %i = "stablehlo.constant"() {value = dense<[(0.0,1.0), (2.0,0.0)]> : tensor<2xcomplex<f32>>}
        : () -> tensor<2xcomplex<f32>>
      %z = "stablehlo.convert"(%x) : (tensor<2x2xf32>) -> tensor<2x2xcomplex<f32>>
      %y = "stablehlo.dot_general"(%z, %i) {dot_dimension_numbers = #stablehlo.dot<
        lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>}
        : (tensor<2x2xcomplex<f32>>, tensor<2xcomplex<f32>>) -> tensor<2xcomplex<f32>>
      return %y : tensor<2xcomplex<f32>>
    }"""
    for program in al.parse(text), al.parse(str(al.parse(text))):
        assert program.run(np.array([[1, 2], [3, 4]]))[0].tolist() == [4 + 1j, 8 + 3j]


@pytest.mark.parametrize(
    "name",
    [
        "jax_dpa_causal_gqa.stablehlo",
        "sinks.torch",
        "flex_causal.torch",
        "dynamo_sdpa_opset23.onnx",
    ],
)
def test_a_mutant_is_refused_or_runs(name):
    text, outcomes = shared_file(f"cases/ir/{name}.mlir").read_text(), set()
    for seed in range(30):
        try:
            program = al.parse(mutated(text, seed))
            program.run(*program.random_inputs(dims=3))
            outcomes.add("ran")
        except al.AttnladderError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
