"""Finite fills, literal masks, lse, split keys, integer products and scaled operands."""

import itertools

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.problem import Band
from support.lifting import Small, lifted_problem, quick_climb, repeated, with_last_argument
from support.modules import Module


def op_names(program):
    return [op.name.removeprefix("migraphx.") for op in program.lifted.function.body.ops]


def filled(m, how, number=-10000.0):
    """Keys beyond `i + past` get a finite score. The last argument is `past`."""
    future = m.convert(m.op("greater", m.j, m.op("add", m.i, m.arg([1], "si32"))), "si8")
    low = m.literal([number], "f32")
    if how == "selected":
        return m.op("where", future, low, m.scores)
    return m.op("add", m.scores, m.op("where", future, low, m.literal([0.0], "f32")))


both_fills = pytest.mark.parametrize("how", ["selected", "added"])


@both_fills
def test_a_finite_fill_is_a_mask_where_it_has_no_weight(how):
    m = Small()
    problem = with_last_argument(m.program(m.times(filled(m, how), 0.5)), 2)
    assert (problem.causal, problem.past_len, problem.bias, problem.keys) == (True, (2, 2), None, 9)


@both_fills
@pytest.mark.parametrize("why", ["a row sees no key", "large scores", "a large bias", "a scaling"])
def test_a_finite_fill_keeps_its_weight(how, why):
    m = Small()
    bias = m.arg([9], "f32")
    logits = m.op("add", filled(m, how), bias)
    program = m.program(m.times(logits, 1e-4 if why == "a scaling" else 1.0))
    q, k, v, bias, past = *program.random_inputs()[:-1], -2 if why == "a row sees no key" else 0
    if why == "large scores":
        q = q * 3000
    if why == "a large bias":
        bias = bias - np.float32(10000) * (np.arange(9) == 0)
    assert not lifted_problem(program, q, k, v, bias, past).causal
    as_mask = m.text(m.dot(m.softmax(logits), m.v)).replace("[-10000.0]", "0xFF800000")
    ours, hidden = (each.run(q, k, v, bias, past)[0] for each in (program, al.parse(as_mask)))
    assert np.abs(ours - hidden).max() > 0.1


def test_fills_that_are_tensors_and_overlap_other_masks():
    m = Small()
    scores = m.op("where", m.arg((4, 9), "si8"), m.scores, m.arg((3, 4, 9), "f32"))
    scores = m.op("where", m.arg([9], "si8"), m.literal([-1.0], "f32"), m.times(scores, 2.0))
    assert lifted_problem(m.program(m.hide(scores, m.j, m.plus(m.i, 5)))).keys == 18


@pytest.mark.parametrize("how", ["kept", "hidden", "added", "penalised"])
@pytest.mark.parametrize(
    "band",
    [
        Band(9, -4, 0, 4),
        Band(9, -4, 5, 4),
        Band(9, 1, 3, 4),
        Band(6, -4, 9, 4),
        Band(6, -4, 4, 4),
        Band(9, 2, 9, 4),
    ],
    ids=str,
)
def test_a_literal_mask_becomes_its_band(how, band):
    m, visible = Small(), band.visible(range(4), range(9))
    if how in ("kept", "hidden"):
        branches = (m.scores, m.minus_infinity("f32"))[:: 1 if how == "kept" else -1]
        logits = m.op("where", m.literal(3 * (visible == (how == "kept")), "si8"), *branches)
    else:
        text = str(np.where(visible, 0.0, -1e4).tolist())
        text = text.replace("-10000.0", "0xFF800000") if how == "added" else text
        logits = m.op("add", m.scores, m.literal(text, "f32", (4, 9)))
    problem = lifted_problem(m.program(logits))
    if (how, band) == ("penalised", Band(6, -4, 4, 4)):  # two edges would both penalise the corner
        assert problem.bias is not None
    else:
        assert (problem.bands[0], problem.mask, problem.bias) == (band, None, None)


def test_a_literal_with_one_wrong_element_is_no_band():
    for i, j in itertools.product(range(4), range(0, 9, 2)):
        m, visible = Small(), np.tri(4, 9, 2, int)
        visible[i, j] ^= 1
        program = m.program(
            m.op("where", m.literal(visible, "si8"), m.scores, m.minus_infinity("f32"))
        )
        ((_, problem),) = quick_climb(program, program.random_inputs(), top="exact").attentions
        seen = problem.bands[0].visible(range(4), range(9))
        np.testing.assert_array_equal(
            seen if problem.mask is None else seen & problem.mask[0, 0], visible
        )


@pytest.mark.parametrize("edge", ["kv_len", "causal", "window"])
def test_an_offset_for_each_head_leaves_grouped_heads_in_place(edge):
    m = Small()
    k, v, offsets = (
        m.arg((2, 1, 8, 9), "f32"),
        m.arg((2, 1, 9, 8), "f32"),
        m.arg((2, 3, 1, 1), "si32"),
    )
    position = offsets if edge == "kv_len" else m.op("add", m.i, offsets)
    sides = (position, m.j) if edge == "window" else (m.j, position)
    probs = m.softmax(m.hide(m.dot(m.arguments[0], repeated(m, k, 3)), *sides))
    program = al.parse(m.text(m.dot(probs, repeated(m, v, 3))))
    *_, k, v, _ = arguments = program.random_inputs()
    problem = lifted_problem(program, *arguments[:-1], np.reshape([1, 3, 2, 4, 0, 5], (2, 3, 1, 1)))
    assert (problem.k.shape[:2], problem.v.shape[:2]) == ((2, 1), (2, 1))
    assert np.shares_memory(problem.k, k) & np.shares_memory(problem.v, v)


class Spelled(Small):
    """Spells a softmax, and keeps its parts."""

    def spell(self, logits):
        self.row_max = self.reduce("max", logits)
        self.shifted = self.op("sub", logits, self.row_max)
        self.weights = self.op("exp", self.shifted)
        self.total = self.reduce("sum", self.weights)
        self.log = self.op("log", self.total)
        self.lse = self.op("add", self.log, self.row_max)


@pytest.mark.parametrize("element", ["f16", "f32"])
@pytest.mark.parametrize("spelling", ["divided", "less lse", "less log"])
def test_lse_max_and_sum_come_from_the_kernel(element, spelling):
    m = Spelled(element=element)
    m.spell(m.scores)
    early = m.times(m.reshape(m.lse, 6, 4), 2.0)  # it is read before the product with V
    probs = {
        "divided": lambda: m.op("div", m.weights, m.total),
        "less lse": lambda: m.op("exp", m.op("sub", m.scores, m.lse)),
        "less log": lambda: m.op("exp", m.op("sub", m.shifted, m.log)),
    }[spelling]()
    program = al.parse(m.text(m.dot(probs, m.v), early, m.row_max, m.total))
    lifted_problem(program)
    assert not {"dot", "exp", "log"} & set(op_names(program))
    arguments = program.random_inputs()
    for ours, exact in zip(
        program.run(*arguments), program.run(*arguments, rung="exact"), strict=True
    ):
        np.testing.assert_allclose(ours, exact, rtol=2e-3, atol=2e-3)


def _shifted_by(m, shift):
    weights = m.op("exp", m.scores if shift is None else m.op("sub", m.scores, shift))
    return m.op("div", weights, m.reduce("sum", weights))


def _less(m, logits, lse):
    return m.op("exp", m.op("sub", logits, lse))


@pytest.mark.parametrize(
    ("probs", "reason"),
    [
        (lambda m: _shifted_by(m, None), "exp is not applied to the scores less"),
        (lambda m: _shifted_by(m, m.lse), "sub does not subtract the row's max"),
        (lambda m: _shifted_by(m, m.reduce("max", m.scores, 2)), "max does not run over the keys"),
        (lambda m: _shifted_by(m, m.transpose(m.row_max, 0, 2, 1, 3)), "the max of its own scores"),
        (lambda m: _less(m, m.scores, m.log), "its own log-sum-exp"),
        (lambda m: _less(m, m.shifted, m.lse), "its own log-sum-exp"),
        (lambda m: _less(m, m.scores, m.op("add", m.log, m.total)), "its own log-sum-exp"),
        (lambda m: _less(m, m.scores, m.transpose(m.lse, 0, 2, 1, 3)), "its own log-sum-exp"),
    ],
)
def test_a_softmax_with_the_wrong_statistic_names_it(probs, reason):
    m = Spelled(queries=3)
    m.spell(m.scores)
    weights = probs(m)
    assert reason in m.program(probs=weights).why_not_lifted()


def test_an_lse_that_v_depends_on_stays_in_the_interpreter():
    m = Spelled(queries=9)
    m.spell(m.scores)
    program = al.parse(m.text(m.dot(m.op("div", m.weights, m.total), m.op("add", m.v, m.lse))))
    lifted_problem(program)
    assert "log" in op_names(program)


def test_the_lse_of_another_row_is_not_the_kernels():
    m = Spelled(queries=3)
    m.spell(m.scores)
    crossed = m.op("add", m.log, m.transpose(m.row_max, 0, 2, 1, 3))
    program = al.parse(m.text(m.dot(m.op("div", m.weights, m.total), m.v), crossed))
    arguments = program.random_inputs()
    np.testing.assert_allclose(
        program.run(*arguments)[1], program.run(*arguments, rung="exact")[1], atol=1e-5
    )


def test_split_keys_get_a_length_and_a_diagonal_each():
    m = Module()
    q, k, v, length = (
        m.arg((1, 4, 8), "f32"),
        m.arg((12, 8), "f32"),
        m.arg((12, 8), "f32"),
        m.arg([1], "si32"),
    )
    scores = m.dot(m.broadcast(q, (3, 4, 8)), m.transpose(m.reshape(k, 3, 4, 8), 0, 2, 1))
    j, i = m.literal(np.arange(12), "si32"), m.literal(np.arange(4)[:, None] + 8, "si32")
    for hidden in m.broadcast(m.op("greater", j, length), (4, 12)), m.op("greater", j, i):
        hidden = m.transpose(m.reshape(m.convert(hidden, "si8"), 4, 3, 4), 1, 0, 2)
        scores = m.op("where", hidden, m.minus_infinity("f32"), scores)
    problem = with_last_argument(
        al.parse(m.text(m.dot(m.softmax(scores), m.reshape(v, 3, 4, 8)))), 9
    )
    assert (problem.kv_len, problem.past_len, problem.mask) == ((4, 4, 2), (8, 4, 0), None)


@pytest.mark.parametrize("zero_point", [[], [0], [7]], ids=str)
def test_an_int8_product(zero_point):
    m = Module()
    q, k, v = m.arg((2, 4, 64), "si8"), m.arg((2, 64, 9), "si8"), m.arg((2, 9, 8), "f32")
    product = m.op("quant_dot", q, k, shape=(2, 4, 9), element="si32")
    settings = m.literal([1e-4], "f32"), *(m.literal([zero], "si32") for zero in zero_point)
    program = al.parse(
        m.text(m.dot(m.softmax(m.op("dequantizelinear", product, *settings, element="f32")), v))
    )
    assert program.random_inputs()[0].min() < 0  # they are not taken for masks
    q, k = (np.random.default_rng(0).integers(-128, 128, x.shape) for x in (q, k))
    problem = lifted_problem(program, q, k, program.random_inputs()[2])
    assert (problem.scale, problem.bias is None) == (pytest.approx(1e-4), zero_point != [7])


@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_scales_on_q_and_k_move_into_the_kernel(element):
    m = Module()
    q, k, v = (
        m.arg((1, 4, 5, 8), element),
        m.arg((1, 2, 9, 8), element),
        m.arg((1, 4, 9, 8), element),
    )
    scaled_k = m.transpose(m.op("mul", repeated(m, k, 4), m.literal([0.375], element)), 0, 1, 3, 2)
    scores = m.dot(m.op("div", q, m.literal([3.0], element)), scaled_k)
    program = al.parse(m.text(m.dot(m.softmax(scores), v)))
    q, k, v = program.random_inputs()
    problem = lifted_problem(program, q, k, v)
    assert (problem.scale, problem.k.shape[1]) == (pytest.approx(0.125), 2)
    assert np.shares_memory(problem.q, q) & np.shares_memory(problem.k, k)


def test_a_scaled_k_that_is_also_v_is_left_as_it_is():
    m = Small(keys=8, element="f16")
    both = m.times(m.v, 0.3)
    program = al.parse(m.text(m.dot(m.softmax(m.dot(m.arguments[0], both)), both)))
    assert lifted_problem(program).scale == 1
