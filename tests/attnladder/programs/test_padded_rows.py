"""Rows that a large finite bias masks whole, as models mask padding."""

import warnings

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.lifting.swallowed import rows_text
from support.lifting import quick_climb
from support.modules import Module

QUERIES, KEYS, DIM, PADDED = 8, 8, 16, 2
TILED = ("lift-attention", "to-online", "tile{block_kv=3}")
CPU_RUNGS = ["exact", "online", "cython-scalar", "cython-tiled", "cpu"]

IREE = """
#q = affine_map<(m, n, d, e) -> (m, d)>
#k = affine_map<(m, n, d, e) -> (d, n)>
#v = affine_map<(m, n, d, e) -> (n, e)>
#scale = affine_map<(m, n, d, e) -> ()>
#mask = affine_map<(m, n, d, e) -> (m, n)>
#out = affine_map<(m, n, d, e) -> (m, e)>
func.func @f(%q: tensor<8x16xf32>, %k: tensor<16x8xf32>, %v: tensor<8x16xf32>,
             %mask: tensor<8x8xf32>) -> tensor<8x16xf32> {
  %one = arith.constant 1.0 : f32
  %empty = tensor.empty() : tensor<8x16xf32>
  %out = iree_linalg_ext.attention {indexing_maps = [#q, #k, #v, #scale, #mask, #out]}
      ins(%q, %k, %v, %one, %mask
          : tensor<8x16xf32>, tensor<16x8xf32>, tensor<8x16xf32>, f32, tensor<8x8xf32>)
      outs(%empty : tensor<8x16xf32>) -> tensor<8x16xf32>
  return %out : tensor<8x16xf32>
}"""


def unfused(element="f32", form="softmax"):
    m = Module()
    shapes = (QUERIES, DIM), (DIM, KEYS), (KEYS, DIM), (QUERIES, KEYS)
    q, k, v, bias = (m.arg(shape, element) for shape in shapes)
    logits = m.op("add", m.dot(q, k), bias)
    if form == "softmax":
        return al.parse(m.text(m.dot(m.softmax(logits), v)))
    row_max = m.reduce("max", logits)
    weights = m.op("exp", m.op("sub", logits, row_max))
    total = m.reduce("sum", weights)
    if form == "with its sum":
        return al.parse(m.text(m.dot(m.op("div", weights, total), v), total))
    lse = m.op("add", row_max, m.op("log", total))
    return al.parse(m.text(m.dot(m.op("exp", m.op("sub", logits, lse)), v)))


def left_padded(low, dim=DIM):
    """A causal mask that also hides the first keys, so that the first rows see none."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(s) / 2 for s in [(QUERIES, dim), (dim, KEYS), (KEYS, dim)])
    visible = np.tri(QUERIES, KEYS, dtype=bool) & (np.arange(KEYS) >= PADDED)
    return q, k, v, np.where(visible, 0, low)


@pytest.mark.parametrize("rung", [*CPU_RUNGS, "gpu-simt"])
@pytest.mark.parametrize("low", [-1e30, np.finfo("f").min])
def test_tiles_of_a_padded_row_weigh_by_their_count_of_keys(rung, low):
    *_, v, _ = arguments = left_padded(low)
    (out,) = unfused().opt(*TILED).run(*arguments, rung=rung)
    np.testing.assert_allclose(out[:PADDED], [v.mean(0)] * PADDED, atol=1e-6)
    np.testing.assert_allclose(out, unfused().run(*arguments, rung="exact")[0], atol=1e-5)


@pytest.mark.parametrize("rung", ["hip-mfma", "cuda-mma"])
def test_so_they_do_on_matrix_instructions(rung):
    *_, v, _ = arguments = left_padded(-1e30, dim=64)
    text = IREE.replace("16xf32>", "64xf16>").replace("16x8xf32", "64x8xf16")
    (out,) = al.parse(text).opt(*TILED[1:]).run(*arguments, rung=rung)
    np.testing.assert_allclose(out[:PADDED], [v.mean(0)] * PADDED, atol=1e-3)


@pytest.mark.parametrize("rung", CPU_RUNGS[1:])
@pytest.mark.parametrize("low", [-1e9, -3e9, -1e30])
def test_a_max_in_units_of_log2_is_compared_as_it_is_stored(rung, low):
    *_, v, _ = arguments = left_padded(low)
    (out,) = al.parse(IREE).opt(*TILED[1:]).run(*arguments, rung=rung)
    np.testing.assert_allclose(out[:PADDED], [v.mean(0)] * PADDED, atol=1e-6)


@pytest.mark.parametrize("rung", CPU_RUNGS[1:])
def test_the_sum_of_a_padded_row_is_its_count_of_keys(rung):
    _, row_sum = unfused(form="with its sum").run(*left_padded(-1e9), rung=rung)
    assert row_sum[:PADDED].ravel().tolist() == [KEYS] * PADDED


def test_large_scores_keep_their_sum_without_any_bias():
    q, k, v = np.full((QUERIES, DIM), 8192), np.full((DIM, KEYS), 8192), np.ones((KEYS, DIM))
    _, row_sum = unfused(form="with its sum").run(q, k, v, np.zeros((QUERIES, KEYS)), rung="cpu")
    assert row_sum.ravel().tolist() == [KEYS] * QUERIES


def f16_state():
    text = str(al.parse(IREE).opt(*TILED[1:]))
    return al.parse(text.replace("-3.4028235e+38", "-65504.0").replace("f32", "f16"))


@pytest.mark.parametrize(
    ("program", "low"),
    [
        (unfused("f16"), -65504),
        (unfused("f16"), -1e4),
        (unfused("bf16"), -1e4),
        (unfused(form="less lse"), -1e9),
        (al.parse(IREE), np.finfo("f").min),  # times log2(e), this overflows
        (f16_state(), -1e4),  # later rows have a first tile that is all padding, and are not named
    ],
    ids=["f16 lowest", "f16", "bf16", "less lse", "in log2", "tiled"],
)
def test_run_names_the_rows_where_the_module_as_written_differs(program, low):
    arguments = left_padded(low)
    arguments[3][3:, :3] = low
    with pytest.warns(al.RoundingWarning, match="2 of 8 rows.* queries 0-1 of batch 0, head 0.$"):
        (out,) = program.run(*arguments)
    (as_written,) = program.run(*arguments, rung="interpreter")
    agrees = np.abs(out.astype(float) - as_written.astype(float)).max(1) < 0.03
    assert agrees.tolist() == [False] * PADDED + [True] * (QUERIES - PADDED)


@pytest.mark.parametrize(
    ("program", "low"),
    [
        (unfused("f16"), -10),
        (unfused("f32"), -1e4),
        (unfused("f32"), -1e9),  # the kernel loses the scores just as the module does
        (unfused("f16").opt("lift-attention"), -65504),  # the fused op is what is written
    ],
)
def test_run_is_silent_where_the_two_agree(program, low):
    with warnings.catch_warnings(action="error"):
        (out,) = program.run(*left_padded(low))
    np.testing.assert_allclose(
        out, program.run(*left_padded(low), rung="interpreter")[0], atol=0.02
    )


def test_rows_are_named_in_ranges_and_heads_together():
    rows = np.zeros((2, 3, 40), bool)
    rows[0, :, [0, 1, 2, 5]] = True
    rows[1, 1, ::2] = True
    assert rows_text(rows) == (
        "queries 0-2, 5 of batch 0, heads 0-2; queries 0, 2, 4, 6, 8, 10, ... of batch 1, head 1"
    )


def verdicts(program, arguments):
    return {row.verdict for row in quick_climb(program, arguments).rows.values()}


@pytest.mark.parametrize("low", [-1e9, -1e30])
@pytest.mark.parametrize("tiled", [False, True], ids=["whole", "tiled"])
def test_climb_cannot_decide_a_padded_row_and_says_so(low, tiled):
    program = al.parse(IREE).opt(*TILED[1:] * tiled)
    report = quick_climb(program, left_padded(low))
    assert (report.ok, report.verdict) == (True, "undetermined")
    assert report.rows["cpu"].verdict == "undetermined"
    assert " of 8 rows" in report.rows["cpu"].undetermined


@pytest.mark.parametrize("low", [-1e9, -1e30])
def test_a_tile_of_padding_after_real_keys_leaves_nothing_undecided(low):
    *matrices, _ = left_padded(low)
    causal = np.where(np.tri(QUERIES, KEYS), 0, low)
    assert verdicts(al.parse(IREE).opt(*TILED[1:]), [*matrices, causal]) == {"ok"}
