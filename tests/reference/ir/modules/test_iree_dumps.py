"""IREE's own dumps of one causal attention, from its input to the tiles of a GPU kernel."""

import re
import subprocess

import numpy as np
import pytest

import attnladder as al
from support import peer

SHAPE = 1, 2, 24, 16
HEADER = f"""
!t = !torch.vtensor<{list(SHAPE)},f16>
!s = !torch.vtensor<[1,2,24,24],f16>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {{
  %none = torch.constant.none
"""
FUSED = """
  %zero = torch.constant.float 0.0
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %out = torch.aten.scaled_dot_product_attention %q, %k, %v, %none, %zero, %true, %none, %false
    : !t, !t, !t, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !t
"""
UNFUSED = """
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %kt = torch.aten.transpose.int %k, %2, %3
    : !t, !torch.int, !torch.int -> !torch.vtensor<[1,2,16,24],f16>
  %scores = torch.aten.matmul %q, %kt : !t, !torch.vtensor<[1,2,16,24],f16> -> !s
  %probs = torch.aten.softmax.int %scores, %3, %none : !s, !torch.int, !torch.none -> !s
  %out = torch.aten.matmul %probs, %v : !s, !t -> !t
"""
Q, K, V = np.random.default_rng(0).standard_normal((3, *SHAPE)).astype(np.float16)


def dumps(body, phase, *passes):
    """The text after each run of these passes, and at the end of the phase."""
    compiler = peer("iree.compiler.tools.binaries").find_tool("iree-compile")
    flags = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942", f"--compile-to={phase}"]
    flags += ["--mlir-disable-threading", f"--mlir-print-ir-after={','.join(passes)}"]
    text = f"{HEADER}{body}return %out : !t\n}}"
    done = subprocess.run([compiler, "-", *flags], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return [*re.split(r"(?=// -----// IR Dump)", done.stderr)[1:], done.stdout]


def assert_close(out, **options):
    expected = al.attention(Q, K, V, rung="exact", **options)
    np.testing.assert_allclose(out.reshape(SHAPE), expected, atol=2e-2)


@pytest.mark.parametrize(
    ("body", "options"), [(FUSED, {"causal": True}), (UNFUSED, {"scale": 1})], ids=["op", "softmax"]
)
def test_attention_lifts_out_of_its_dispatches(body, options):
    *regions, workgroups = dumps(
        body, "dispatch-creation", "iree-dispatch-creation-form-dispatch-regions"
    )
    assert "flow.dispatch.workgroups" in workgroups
    for text in regions[:1] * (body is UNFUSED) + [workgroups]:
        assert_close(*al.parse(text).run(Q, K, V, rung="cpu"), **options)


def test_a_dispatch_on_memrefs_and_its_partial_reduction():
    *tiled, _ = dumps(FUSED, "executable-targets", "iree-codegen-gpu-apply-tiling-level")
    text = next(each for each in tiled if "partial_reduction}" in each and "_attention" in each)
    assert "iree_codegen.load_from_buffer" in text
    program = al.parse(text)
    mask = np.broadcast_to(np.where(np.tri(24), 0, -np.inf), (2, 24, 24))
    for rung in ("interpreter", "cpu"):
        assert_close(*program.run(Q[0], K[0], V[0], mask, rung=rung), causal=True)
    assert "no loop over the keys" in program.opt("tile").notes[0]
