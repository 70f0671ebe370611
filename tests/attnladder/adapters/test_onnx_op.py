import warnings

import numpy as np
import pytest

import attnladder as al
from attnladder.adapters import from_onnx_attention, onnx_attention
from support import SEEDS, peer
from support.cases import qkv


@pytest.fixture(scope="module")
def onnx_cases():
    collect = peer("onnx.backend.test.case.node").collect_testcases
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # generating other operators' cases overflows
        return [case for case in collect("Attention") if len(case.model.graph.node) == 1]


def run_node(case, rung):
    (node,), (inputs, _) = case.model.graph.node, case.data_sets[0]
    attributes = {
        each.name: peer("onnx").helper.get_attribute_value(each) for each in node.attribute
    }
    if len(node.output) == 4:
        attributes.setdefault("qk_matmul_output_mode", 0)
    supplied = iter(inputs)
    arguments = [next(supplied) if name else None for name in node.input]
    outputs = onnx_attention(*arguments, **attributes, rung=rung)
    return [output for name, output in zip(node.output, outputs, strict=False) if name]


@pytest.mark.parametrize("rung", ["exact", "auto"])
def test_every_case_that_onnx_generates(onnx_cases, rung):
    runner = peer("onnx.backend.test.runner").Runner
    assert len(onnx_cases) >= 93
    for case in onnx_cases:
        try:
            expected = case.data_sets[0][1]
            runner.assert_similar_outputs(expected, run_node(case, rung), case.rtol, case.atol)
        except AssertionError as error:
            error.add_note(case.name)
            raise


def onnx_runtime(q, k, v, attn_mask=None, **attributes):
    """One `Attention` node, run by ONNX Runtime."""
    onnx, runtime = peer("onnx"), peer("onnxruntime")
    cache = ("past_key", "past_value", "nonpad_kv_seqlen")
    inputs = {"Q": q, "K": k, "V": v, "attn_mask": attn_mask}
    inputs |= {name: attributes.pop(name, None) for name in cache}
    names = [name if value is not None else "" for name, value in inputs.items()]
    feed = {name: np.ascontiguousarray(inputs[name]) for name in names if name}
    outputs = ["Y", "present_key", "present_value"] if "past_key" in feed else ["Y"]

    def declared(name, like):
        kind = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
        return onnx.helper.make_tensor_value_info(name, kind, like.shape if name in feed else None)

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Attention", names, outputs, **attributes)],
        "attention",
        [declared(name, array) for name, array in feed.items()],
        [declared(name, q) for name in outputs],
    )
    opsets = [onnx.helper.make_opsetid("", 24)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    return runtime.InferenceSession(model.SerializeToString(), settings).run(None, feed)


@pytest.mark.slow
def test_onnx_runtime_in_f16_needs_its_preset_and_the_report_says_so():
    peer("onnxruntime")
    kernel = from_onnx_attention(onnx_runtime)
    assert "precision='onnxruntime'" in str(al.check(kernel, dtype="f16"))
    al.check(kernel, dtype="f16", precision="onnxruntime").raise_if_failed()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [("f32", None), ("f16", "onnxruntime")])
def test_onnx_runtime_raises_no_false_alarm(dtype, precision, share_of_probes):
    def with_a_row_for_each_query(q, k, v, attn_mask=None, **attributes):  # as it demands
        if attn_mask is not None and attn_mask.shape[-2] != q.shape[2]:
            attn_mask = attn_mask.repeat(q.shape[2], axis=-2)
        return onnx_runtime(q, k, v, attn_mask, **attributes)

    share_of_probes(3)
    kernel = from_onnx_attention(with_a_row_for_each_query)
    features = [name for name in kernel.features if name != "window"]  # opset 24 has none
    for seed in SEEDS:
        report = al.check(kernel, dtype=dtype, features=features, precision=precision, seed=seed)
        report.raise_if_failed()


@pytest.mark.usefixtures("light_probes")
def test_ours_passes_through_both_directions():
    kernel = from_onnx_attention(onnx_attention)
    al.check(kernel, dtype="f32", features=kernel.features, strict=True).raise_if_failed()


def test_each_score_mode_is_one_step_further():
    q, k, v = qkv(kv_heads=1)
    bias = np.arange(6, dtype=np.float32)  # shorter than the 9 keys, so the rest are hidden
    raw, capped, logits, probs = (
        onnx_attention(q, k, v, bias, softcap=1.5, qk_matmul_output_mode=mode)[3]
        for mode in range(4)
    )
    np.testing.assert_allclose(raw, q @ k.swapaxes(2, 3) / 8**0.5, atol=1e-6)
    np.testing.assert_allclose(capped, 1.5 * np.tanh(raw / 1.5), atol=1e-6)
    np.testing.assert_allclose(logits, capped + np.r_[bias, [-np.inf] * 3], atol=1e-6)
    np.testing.assert_allclose(probs @ v, onnx_attention(q, k, v, bias, softcap=1.5)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"past_key": qkv()[1]}, "given together"),
        ({"left_window_size": -2}, "window size"),
        ({"qk_matmul_output_mode": 4}, "0 to 3"),
        ({"softmax_precision": 2}, "softmax_precision"),
        ({"Q": np.zeros((1, 5, 16), np.float32)}, "q_num_heads must divide 16"),
    ],
)
def test_bad_attributes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        onnx_attention(**{**dict(zip("QKV", qkv(), strict=True)), **options})
