"""IREE's attention ops with any maps, and the ops of a test that checks itself."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

import attnladder as al
from attnladder.cli import app
from attnladder.reference.ir.dialects.iree import iree_attention, iree_spec
from attnladder.reference.ir.dialects.iree.self_checks import CheckFailed
from attnladder.reference.ir.modules.reader import examples
from support.single_op import f16, f32, i32
from support.snippets import check, function

IDENTITY = "{ ^bb0(%score: f32): iree_linalg_ext.yield %score : f32 }"


def maps_text(loops, *maps):
    listed = (f"affine_map<({', '.join(loops)}) -> ({', '.join(map)})>" for map in maps)
    return f"indexing_maps = [{', '.join(listed)}]"


def softmax(scores, axes):
    weights = np.exp(scores - scores.max(axes, keepdims=True))
    return weights / weights.sum(axes, keepdims=True)


@pytest.mark.parametrize("seed", range(30))
def test_attention_with_any_maps(seed, monkeypatch):
    """Each group has up to two loops, in any order, and the region reads the scores' indices."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(iree_attention, "BLOCK_SCORES", 4 + 3 * seed)

    def shuffled(letters):
        return "".join(rng.permutation(list(letters)))

    batch, queries, dim, v_dim = (pair[: rng.integers(3)] for pair in ("ab", "cd", "ef", "gh"))
    keys = "ij"[: rng.integers(1, 3)]
    loops = shuffled(batch + queries + dim + v_dim + keys)
    sizes = dict(zip(loops, rng.integers(2, 4, len(loops)), strict=True))
    scored = "".join(loop for group in (batch, queries, keys) for loop in loops if loop in group)
    q, k, v, out = map(
        shuffled,
        (batch + queries + dim, batch + keys + dim, batch + keys + v_dim, batch + queries + v_dim),
    )
    mask = shuffled(scored)[rng.integers(len(scored)) :]
    arrays = {
        name: np.asarray(rng.standard_normal([sizes[loop] for loop in map]))
        for name, map in zip("qkvmo", (q, k, v, mask, out), strict=True)
    }
    axis = rng.integers(len(scored))
    body = f"""%y = iree_linalg_ext.attention <{maps_text(loops, q, k, v, "", mask, out)}>
        ins(%q, %k, %v, %s, %m : Q, K, V, S, M) outs(%o : O) {{
      ^bb0(%score: f64):
        %index = iree_linalg_ext.index {axis} : index
        %integer = arith.index_cast %index : index to i32
        %factor = arith.sitofp %integer : i32 to f64
        %new = arith.mulf %score, %factor : f64
        iree_linalg_ext.yield %new : f64
      }} -> O"""
    scores = 0.5 * np.einsum(f"{q},{k}->{scored}", arrays["q"], arrays["k"])
    scores *= np.indices(scores.shape)[axis]
    scores += np.einsum(f"{mask},{scored}->{scored}", arrays["m"], np.ones(scores.shape))
    probs = softmax(scores, tuple(range(-len(keys), 0)))
    y = np.asarray(np.einsum(f"{scored},{v}->{out}", probs, arrays["v"]))
    check(body, y, s=np.float64(0.5), **arrays)


Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 4, 4))
OUT = softmax(Q @ K.mT, -1) @ V
MAPS = ("bmd", "bkd", "bkn", "", "bmn")


WITH_SCALE, WITHOUT = maps_text("bmdkn", *MAPS), maps_text("bmdkn", *filter(None, MAPS))
OPERANDS = "ins(%q, %k, %v, %s : Q, K, V, S) outs(%q : Q)"
SPELLINGS = {
    "properties": f"<{{{WITH_SCALE}}}> {OPERANDS} {IDENTITY}",
    "bare properties": f"<{WITH_SCALE}> {{x}} {OPERANDS} {IDENTITY}",
    "attributes": f"{{{WITH_SCALE}}} {OPERANDS} {IDENTITY}",
    "no region": f"{{{WITHOUT}}} {OPERANDS}",
    "no maps": "{transpose_v = true} ins(%q, %k, %t, %s : Q, K, T, S) outs(%q : Q)",
    "no scale": "ins(%q, %k, %v : Q, K, V) outs(%q : Q)",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling(spelling):
    body = f"%y = iree_linalg_ext.attention {SPELLINGS[spelling]} -> Q"
    check(body, OUT, q=Q, k=K, v=V, t=V.mT, s=np.float64(1))


def online(config):
    maps = maps_text("bmdkn", *MAPS, "mb", "bm")
    return al.parse(f"""!t = tensor<2x?x4xf64>
      !max = tensor<4x2xf64>
      !sum = tensor<2x4xf64>
      func.func @f(%q: !t, %k: !t, %v: !t, %acc: !t, %max: !max, %sum: !sum) -> (!t, !max, !sum) {{
        %scale = arith.constant 1.0 : f64
        %r:3 = iree_linalg_ext.online_attention <{{{maps}, decomposition_config = {config}}}>
          ins(%q, %k, %v, %scale : !t, !t, !t, f64) outs(%acc, %max, %sum : !t, !max, !sum)
          {IDENTITY} -> !t, !max, !sum
        return %r#0, %r#1, %r#2 : !t, !max, !sum
      }}""")


@pytest.mark.parametrize(("config", "unit"), [("{}", np.log(2)), ("{use_exp2 = false}", 1)])
def test_online_attention_goes_on_from_its_state(config, unit):
    state = np.zeros(Q.shape), np.full((4, 2), -1e300), np.zeros((2, 4))
    for keys in (slice(0, 1), slice(1, 1), slice(1, 4)):
        state = online(config).run(Q, K[:, keys], V[:, keys], *state, rung="interpreter")
    acc, row_max, row_sum = state
    np.testing.assert_allclose(acc / row_sum[..., None], OUT, rtol=1e-12)
    np.testing.assert_allclose(row_max.T * unit, (Q @ K.mT).max(-1), rtol=1e-12)


def test_the_accessors_of_the_config():
    def attention_op(config):
        return online(config).function.body.ops[1]

    op = attention_op("{qk_attrs = {a = 1}, pv_attrs = {b = 2}, c}")
    assert (iree_spec.qk_attrs(op), iree_spec.pv_attrs(op)) == ({"a": 1}, {"b": 2})
    assert iree_spec.qk_attrs(attention_op("{}")) == {}
    with pytest.raises(al.IRError, match="`pv_attrs` must be a dictionary"):
        attention_op("{pv_attrs = 3}")


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        (("bmd", "bmd", "bmn", "", "bmn"), "no loop over the keys"),
        (("bmd", "bkd", "bkn", "", "bmd"), "exactly the batch, query and value loops"),
        (("bmm", "bkd", "bkn", "", "bmn"), "distinct loops"),
    ],
)
def test_maps_that_are_not_attention(maps, message):
    body = f"""%y = iree_linalg_ext.attention <{maps_text("bmdkn", *maps)}>
        ins(%q, %q, %q, %s : Q, Q, Q, S) outs(%q : Q) {IDENTITY} -> Q"""
    with pytest.raises(al.IRError, match=message):
        al.parse(function(body, Q, q=Q, s="f64"))


@pytest.mark.parametrize("rung", ["exact", "interpreter"])
def test_an_attention_that_would_take_hours_is_refused(rung):
    text = examples()["tiny"].replace("<4x8", "<100000x8").replace("<32x8", "<100000x8")
    zeros = np.zeros((100_000, 8), np.float32)
    with pytest.raises(al.IRError, match=r"11:16: .* 10,000,000,000 scores"):
        al.parse(text).run(zeros, zeros, zeros, rung=rung)


def without_results(body, a):
    text = function(body, a, a=a)
    return re.sub(r"-> \S+ \{\n", "{\n", text, count=1).rpartition("return")[0] + "return\n}"


def test_a_function_without_results_gives_what_it_prints_and_checks():
    body = """func.func private @rtclock() -> f64
      func.func private @printMemrefF32(tensor<*xf32>)
      // inside
      %time = call @rtclock() : () -> f64
      %minus = arith.negf %a : A
      %unranked = tensor.cast %minus : A to tensor<*xf32>
      call @printMemrefF32(%unranked) : (tensor<*xf32>) -> ()
      vector.print %time : f64
      vector.print str "done"
      check.expect_eq(%a, %a) : A
      flow.tensor.trace "both" = [%minus : A, %a : A]"""
    results = al.parse(without_results(body, f32([0]))).run([3])
    assert [result.tolist() for result in results] == [[-3], [3], [-3], [3]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("op", "passes", "fails"),
    [
        (
            "expect_almost_eq_const(%a, dense<[1.0, 0x7FC00000]> : A)",
            f32([1.00009, np.nan]),
            [1.00011, np.nan],
        ),
        ("expect_almost_eq_const(%a, dense<8.0> : A, atol 1.0, rtol 0.25)", f16([5, 11]), [8, 12]),
        ("expect_eq_const(%a, dense<[1, 2]> : A)", i32([1, 2]), [1, 3]),
        ("expect_all_true(%a)", i32([1, 2]), [0, 2]),
    ],
)
def test_a_check_that_fails_is_reported_and_the_results_still_come(op, passes, fails):
    program = al.parse(without_results(f"check.{op} : A", passes))
    program.run(passes)
    with pytest.warns(CheckFailed, match=r"<text>:2:1: check\.\w+: 1 of 2 elements differ"):
        (result,) = program.run(fails)
    np.testing.assert_array_equal(result, np.asarray(fails, passes.dtype))


def test_the_command_exits_with_1_if_a_check_fails(tmp_path):
    path = tmp_path / "test.mlir"
    path.write_text(without_results("check.expect_eq_const(%a, dense<9.0> : A) : A", f32([0, 0])))
    result = CliRunner().invoke(app, ["run", str(path), "--json"])
    assert result.exit_code == 1
    assert "should be 9.0" in result.stderr


def test_a_function_that_is_only_declared_cannot_run():
    body = "func.func private @other(A) -> A\n// inside\n%y = call @other(%a) : (A) -> A"
    with pytest.raises(al.IRError, match="@other is only declared"):
        al.parse(function(body, Q, a=Q)).run(Q)
