"""Lifting reads the ops: any spelling of attention lifts, and what only resembles it does not."""

import tracemalloc

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import E4M3FN, F16
from attnladder.reference.ir.modules.reader import examples
from support.cases import pick
from support.lifting import (
    Small,
    lifted_problem,
    quick_climb,
    repeated,
    weights_and_sum,
    with_last_argument,
)
from support.modules import Module


def prefix_module(rng):
    """Prefix-cache attention with random shapes, types and order of ops."""
    m = Module()
    batch, queries, keys, dim = (pick(rng, n) for n in ([1, 3], [2, 5], [7, 70], [4, 24]))
    heads, k_heads, v_heads = pick(rng, [(1, 1, 1), (6, 2, 6), (6, 3, 2), (4, 1, 1)])
    element = pick(rng, ["f16", "bf16", "f32"])
    cache = pick(rng, [element, element, "f8E4M3FN", "f8E4M3FNUZ"])
    shape = (batch, heads, queries, keys)
    past = m.arg((batch, 1, 1, 1), pick(rng, ["si32", "i32", "si64"]))
    q = m.transpose(m.arg((batch, queries, heads, dim), element), 0, 2, 1, 3)
    k, v = m.arg((batch, k_heads, keys, dim), cache), m.arg((batch, v_heads, keys, dim + 1), cache)
    k_steps = [
        lambda x: m.transpose(x, 0, 1, 3, 2),
        lambda x: repeated(m, x, heads),
        lambda x: m.convert(x, element),
    ]
    for step in rng.permutation(k_steps):
        k = step(k)
    v = repeated(m, m.convert(v, element), heads)

    i = m.literal(np.arange(queries)[:, None], past.element)
    j = m.literal(np.arange(keys), past.element)
    left, right = pick(
        rng, [lambda: (j, m.op("add", past, i)), lambda: (m.op("sub", j, past), i)]
    )()
    hides = rng.random() < 0.5
    compared = m.op("greater", left, right) if hides else m.op("greater_or_equal", right, left)
    condition = m.broadcast(m.convert(compared, "si8"), shape)

    def masked(x):
        fill = m.broadcast(m.minus_infinity(x.element), shape)
        return m.op("where", condition, *((fill, x) if hides else (x, fill)))

    def scaled(x):
        if rng.random() < 0.3:
            return m.op("div", x, m.literal([3.0], x.element))
        return m.op(
            "mul", *rng.permutation(np.array([x, m.literal([0.3], x.element), None], object)[:2])
        )

    scores = m.dot(q, k)
    for step in rng.permutation(
        [masked, scaled, lambda x: m.convert(x, pick(rng, [element, "f32"]))]
    ):
        scores = step(scores)

    spelling = pick(rng, ["softmax", "div", "recip", "deferred", "flattened"])
    if spelling == "softmax":
        probs = m.softmax(scores)
    elif spelling == "flattened":
        probs = m.reshape(m.softmax(m.reshape(scores, batch * heads, queries, keys)), *shape)
    else:
        probs, total = weights_and_sum(m, scores)
        if spelling == "div":
            probs = m.op("div", probs, m.broadcast(total, shape))
        elif spelling == "recip":
            probs = m.op("mul", m.broadcast(m.op("recip", total), shape), probs)
    out = m.dot(m.convert(probs, element), v)
    if spelling == "deferred":
        out = m.op("div", out, m.convert(total, element))
    return m.text(m.transpose(out, 0, 2, 1, 3)), (batch, heads, k_heads, v_heads)


@pytest.mark.parametrize("seed", range(40))
def test_every_spelling_lifts_to_the_same_call(seed):
    text, counts = prefix_module(np.random.default_rng(seed))
    program = al.parse(text)
    past, q, k, v = program.random_inputs(seed)
    problem = lifted_problem(program, past, q, k, v)
    assert (problem.batch, problem.heads, problem.k.shape[1], problem.v.shape[1]) == counts
    assert (problem.causal, problem.past_len) == (True, tuple(past.flat))
    assert problem.mask is problem.bias is problem.kv_len is None
    assert all(map(np.shares_memory, (problem.q, problem.k, problem.v), (q, k, v)))


@pytest.mark.parametrize(
    ("comparison", "given", "kv_len"),
    [
        ("greater", [0, 5], (1, 6)),
        ("greater_or_equal", [0, 5], (0, 5)),
        ("greater", [-7, 99], (0, 9)),
    ],
)
def test_the_comparison_decides_what_a_length_means(comparison, given, kv_len):
    m = Small()
    program = m.program(m.hide(m.scores, m.j, m.arg((2, 1, 1, 1), "si32"), comparison))
    assert with_last_argument(program, np.reshape(given, (2, 1, 1, 1))).kv_len == kv_len


def test_the_extremes_of_a_length_do_not_wrap_around():
    m = Small()
    program = m.program(m.hide(m.scores, m.convert(m.j, "si64"), m.arg((2, 1, 1, 1), "si64")))
    extremes = np.reshape([2**63 - 1, -(2**63)], (2, 1, 1, 1))
    assert with_last_argument(program, extremes).kv_len == (9, 0)


def test_a_random_length_keeps_at_least_half_of_a_square_cache():
    m = Small(queries=9)
    program = m.program(m.hide(m.scores, m.j, m.plus(m.arg([1], "si32"), 0)))
    assert {program.random_inputs(seed)[-1].item() for seed in range(40)} == {4, 5, 6, 7, 8}


def test_a_length_for_each_head_makes_each_head_a_batch():
    m = Small()
    program = m.program(m.hide(m.scores, m.j, m.arg((3, 1, 1), "si32")))
    assert with_last_argument(program, [[[1]], [[2]], [[3]]]).kv_len == (2, 3, 4) * 2


def test_two_edges_make_a_window():
    m = Small()
    scores = m.hide(m.hide(m.scores, m.j, m.plus(m.i, 4)), m.plus(m.i, 2), m.j)
    problem = lifted_problem(m.program(scores))
    assert (problem.causal, problem.past_len, problem.window) == (True, (4, 4), (2, None))


def test_a_window_whose_width_varies_gets_the_widest_and_a_mask():
    m = Small()
    first = m.op("add", m.i, m.arg((2, 1, 1, 1), "si32"))
    program = m.program(m.hide(m.hide(m.scores, m.j, m.plus(m.i, 4)), first, m.j))
    problem = with_last_argument(program, np.reshape([1, 3], (2, 1, 1, 1)))
    assert (problem.causal, problem.window, problem.mask is None) == (True, (3, None), False)


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (4, 1), (1, 1)])
@pytest.mark.parametrize("past", [-2, 0, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_axes_of_length_one(queries, keys, past, reverse):
    m = Small(queries, keys)
    sides = m.j, m.op("add", m.i, m.arg([1], "si32"))
    program = m.program(m.hide(m.scores, *(sides[::-1] if reverse else sides)))
    assert with_last_argument(program, past).mask is None


def test_a_mask_that_is_added():
    m = Small()
    future = m.convert(m.op("greater", m.j, m.i), "si8")
    additive = m.op("where", future, m.minus_infinity("f32"), m.literal([0.0], "f32"))
    problem = lifted_problem(m.program(m.times(m.op("add", additive, m.scores), 0.5)))
    assert (problem.causal, problem.past_len, problem.bias) == (True, (0, 0), None)


@pytest.mark.parametrize(
    "sides",
    [
        lambda m: (m.literal([0, 1, 2, 3, 4, 5, 6, 8, 7], "si32"), m.plus(m.i, 5)),
        lambda m: (m.j, m.op("add", m.i, m.i)),
        lambda m: (m.j, m.op("add", m.i, m.arg((4, 1), "si32"))),
        lambda m: (m.reshape(m.transpose(m.broadcast(m.j, (4, 9)), 1, 0), 4, 9), m.i),
        lambda m: (
            m.convert(m.j, "si8"),
            m.op("add", m.convert(m.i, "si8"), m.literal([126], "si8")),
        ),
    ],
    ids=["not an iota", "slope 2", "an offset a row", "scrambled by views", "wraps around"],
)
def test_a_mask_that_only_looks_causal_stays_dense(sides):
    m = Small()
    problem = lifted_problem(m.program(m.hide(m.scores, *sides(m))))
    assert (problem.causal, problem.kv_len, problem.mask is None) == (False, None, False)


def test_scale_cap_and_biases_fold_in_any_order():
    m = Small()
    capped = m.times(m.op("tanh", m.op("mul", m.scores, m.arg([1], "f32"))), 8.0)
    biased = m.op("sub", m.op("add", m.arg((3, 1, 9), "f32"), capped), m.arg((4, 9), "f32"))
    program = m.program(m.times(biased, 0.5))
    *qkv, _, first, second = program.random_inputs()
    problem = lifted_problem(program, *qkv, 0.125, first, second)
    assert (problem.scale, problem.softcap) == (0.5, 4.0)
    np.testing.assert_allclose(problem.bias[1], (first.astype(float) - second) / 2)


def _wrong_rows(m):
    weights, total = weights_and_sum(m, m.scores)
    return m.op("div", weights, m.reshape(m.transpose(total, 0, 2, 1, 3), 2, 3, 4, 1))


def _other_sum(m):
    return m.op(
        "div", weights_and_sum(m, m.scores)[0], weights_and_sum(m, m.times(m.scores, 2.0))[1]
    )


@pytest.mark.parametrize(
    ("probs", "reason"),
    [
        (lambda m: m.op("softmax", m.scores, axis=2), "softmax does not run over the keys"),
        (lambda m: m.softmax(m.op("mul", m.scores, m.arg((4, 9), "f32"))), "mul scales .* tensor"),
        (lambda m: m.softmax(m.op("exp", m.scores)), "exp changes the scores"),
        (lambda m: m.softmax(m.op("sub", m.arg([9], "f32"), m.scores)), "sub changes the scores"),
        (lambda m: m.softmax(m.op("add", m.scores, m.scores)), "with themselves"),
        (lambda m: m.softmax(m.times(m.hide(m.scores, m.j, m.i), -1.0)), "may be negative"),
        (lambda m: m.softmax(m.op("tanh", m.hide(m.scores, m.j, m.i))), "tanh comes after"),
        (lambda m: m.softmax(m.convert(m.convert(m.scores, "si32"), "f32")), "convert changes"),
        (lambda m: m.times(m.softmax(m.scores), 2.0), "mul stands between the softmax and"),
        (_wrong_rows, "div does not divide each row's weights by their sum"),
        (_other_sum, "sum does not give each row the sum of its own"),
        (lambda m: m.scores, "no softmax between two products"),
    ],
)
def test_what_is_not_attention_is_left_to_the_interpreter(probs, reason):
    m = Small()
    program = m.program(probs=probs(m))
    arguments = program.random_inputs()
    np.testing.assert_array_equal(
        program.run(*arguments), program.run(*arguments, rung="interpreter")
    )
    with pytest.raises(ValueError, match=f"{reason}.*These can: exact, interpreter"):
        program.run(*arguments, rung="cpu")
    verdicts = [row.verdict for row in quick_climb(program, arguments).rows.values()]
    assert set(verdicts) == {"undetermined", "skipped"}


def test_weights_that_are_also_v_are_not_lifted():
    m = Small(queries=9)
    probs = m.softmax(m.scores)
    assert "own scores or weights for V" in al.parse(m.text(m.dot(probs, probs))).why_not_lifted()


def test_two_layers_and_a_value_that_is_also_returned():
    m = Small(keys=8, element="f16")
    probs = m.softmax(m.times(m.scores, 0.3))
    second = m.dot(m.softmax(m.dot(m.dot(probs, m.v), m.times(m.v, 0.3))), m.v)
    program = al.parse(m.text(second, probs))
    arguments = program.random_inputs()
    report = quick_climb(program, arguments)
    assert (report.ok, len(report.attentions)) == (True, 2)
    np.testing.assert_array_equal(
        program.run(*arguments)[1], program.run(*arguments, rung="interpreter")[1]
    )


def test_one_k_and_v_for_all_heads():
    m = Module()
    q, k, v = m.arg((2, 3, 4, 8), "f64"), m.arg((8, 9), "f64"), m.arg((1, 1, 9, 8), "f64")
    problem = lifted_problem(al.parse(m.text(m.dot(m.softmax(m.dot(q, k)), v))))
    assert problem.k.shape[1] == problem.v.shape[1] == 1


def iree_attention(sizes, *maps, mask="f32"):
    """IREE's op on its arguments. A map is a string of one-letter loops."""
    elements = ["f32"] * 3 + [mask] * (len(maps) - 4) + ["f32"]
    types = [
        f"tensor<{''.join(f'{sizes[loop]}x' for loop in map)}{element}>"
        for map, element in zip(maps, elements, strict=True)
    ]
    names = [f"%t{index}" for index in range(len(maps) - 1)]
    spelled = [f"affine_map<({', '.join(sizes)}) -> ({', '.join(map)})>" for map in maps]
    spelled.insert(3, f"affine_map<({', '.join(sizes)}) -> ()>")
    return al.parse(f"""
        func.func @f({", ".join(map(": ".join, zip(names, types, strict=False)))}) -> {types[-1]} {{
          %scale = arith.constant 0.5 : f32
          %empty = tensor.empty() : {types[-1]}
          %r = iree_linalg_ext.attention {{indexing_maps = [{", ".join(spelled)}]}}
              ins({", ".join([*names[:3], "%scale", *names[3:]])}
                  : {", ".join([*types[:3], "f32", *types[3:-1]])}) outs(%empty : {types[-1]}) {{
          ^bb0(%score: f32):
            iree_linalg_ext.yield %score : f32
          }} -> {types[-1]}
          return %r : {types[-1]}
        }}""")


@pytest.mark.parametrize(
    ("maps", "keys"),
    [
        (["md", "nd", "ne", "me"], "n"),
        (["bgmd", "bnd", "ben", "mn", "egbm"], "n"),
        (["mbd", "pbnd", "bpne", "bnmp", "bme"], "np"),
        (["mdg", "bngd", "nep", "n", "pbme"], "n"),
    ],
)
def test_any_indexing_maps(maps, keys):
    lengths = {"b": 2, "g": 3, "m": 4, "n": 5, "p": 6, "d": 7, "e": 8}
    program = iree_attention(
        {loop: n for loop, n in lengths.items() if loop in "".join(maps)}, *maps
    )
    q, k, v, *bias = arguments = program.random_inputs()
    rows = "".join(loop for loop in maps[-1] if loop in maps[0] + maps[1])
    weights = np.exp(0.5 * np.einsum(f"{maps[0]},{maps[1]}->{rows}{keys}", q, k, dtype=float))
    if bias:
        weights = np.einsum(
            f"{rows}{keys},{maps[3]}->{rows}{keys}", weights, np.exp(bias[0], dtype=float)
        )
    weights /= weights.sum(tuple(range(-len(keys), 0)), keepdims=True)
    expected = np.einsum(f"{rows}{keys},{maps[2]}->{maps[-1]}", weights, v)
    np.testing.assert_allclose(program.run(*arguments, rung="exact")[0], expected, atol=1e-12)
    lifted_problem(program)


def test_only_the_lowest_bit_of_an_integer_mask_counts():
    program = iree_attention(
        {"m": 1, "n": 4, "d": 1, "e": 4}, "md", "nd", "ne", "mn", "me", mask="i8"
    )
    for rung in "interpreter", "cpu":
        (out,) = program.run([[0]], np.ones((4, 1)), np.eye(4), [[0, 1, 2, 3]], rung=rung)
        assert out.tolist() == [[0, 0.5, 0, 0.5]]


def test_an_fp8_cache_is_read_in_place():
    program = al.parse(examples()["fp8_cache"])
    q, k, v = program.random_inputs(dims=[3, 4000, 4000])
    tracemalloc.start()
    program.run(q, k, v, rung="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.nbytes / 4  # widening K would take twice its size, and repeating it 8 times

    problem = lifted_problem(program, q, k[:, :50], v[:, :50])
    assert (problem.q.dtype, problem.k.dtype, problem.v.dtype) == (F16, E4M3FN, E4M3FN)
    assert problem.k.shape == problem.v.shape == (3, 2, 50, 64)
