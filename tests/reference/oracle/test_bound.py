"""The bound must hold for every kernel that rounds as declared, and for hardly anything else."""

from dataclasses import replace

import numpy as np
import pytest

from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32, F64, FORMATS, round_to
from attnladder.reference.core.precision import Precision, presets
from attnladder.reference.online import online
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem
from support.cases import qkv, random_case
from support.kernels import one_key_at_a_time


def ratios(problem, precision, out, lse=None):
    """The worst error of out, and of lse, as shares of their bounds."""
    expected = expect(problem, precision)
    of_lse = 0 if lse is None else compare(lse, expected.lse, expected.lse_bound).ratio
    return compare(out, expected.out, expected.out_bound).ratio, of_lse


def unfused(q, k, v, dtype, *, tanh=np.tanh, softcap=None):
    """Every step is a tensor of `dtype`."""
    q, k, v = (array.astype(F32) for array in (q, k, v))
    scores = round_to(round_to(q @ k.swapaxes(2, 3), dtype) * q.shape[3] ** -0.5, dtype)
    if softcap:
        scores = softcap * tanh(scores / softcap)
    weights = round_to(np.exp(round_to(scores - scores.max(3, keepdims=True), dtype)), dtype)
    probs = round_to(weights / round_to(weights.sum(3, keepdims=True), dtype), dtype)
    return (probs @ v).astype(dtype)


STAGES = ["query", "key", "logits", "softmax", "probs", "accumulator", "output"]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("stage", STAGES)
def test_a_rounded_stage_passes_only_when_it_is_declared(stage, dtype):
    problem = Problem(*qkv(queries=40, keys=300, dim=24))
    declared = Precision(**{stage: dtype})
    out, lse, _ = online(problem, declared)
    assert max(ratios(problem, declared, out, lse)) <= 1
    assert ratios(problem, Precision(), out)[0] > 2


@pytest.mark.parametrize("stage", [*STAGES, "all"])
def test_a_declared_stage_holds_under_every_option(stage):
    for seed in range(1000, 1040):
        arrays, options = random_case(seed)
        problem = Problem(*arrays, **{**options, "out_dtype": F32})
        stages = dict.fromkeys(STAGES if stage == "all" else [stage], (F16, BF16)[seed % 2])
        declared = Precision(**{"probs": F32, **stages})
        out, lse, _ = online(problem, declared, block_kv=32)
        assert max(ratios(problem, declared, out, lse)) <= 1, seed


def test_it_is_as_tight_as_the_plain_formula_for_a_flash_kernel():
    q, k, v = (array.astype(F64) for array in qkv(1, 16, 512, 64, dtype=F16))
    unit, half = 2.0**-24, 2.0**-11
    weights = np.exp(q @ k.swapaxes(2, 3) / 8)
    probs = weights / weights.sum(3, keepdims=True)
    out, size = abs(probs @ v), probs @ abs(v)
    moved = probs * (12 * unit * (abs(q) @ abs(k).swapaxes(2, 3)) / 8 + 8 * unit)
    plain = half * (size + 2 * out) + moved @ abs(v) + 2 * (512**0.5 + 4) * unit * size
    bound = expect(Problem(*(array.astype(F16) for array in (q, k, v))), Precision()).out_bound
    np.testing.assert_allclose(bound, plain, rtol=0.02)


def test_unfused_f16_needs_its_logits_declared():
    q, k, v = qkv(queries=40, keys=20, dim=48, dtype=F16)
    problem, out = Problem(4 * q, k, v), unfused(4 * q, k, v, F16)
    assert ratios(problem, Precision(), out)[0] > 1
    assert ratios(problem, presets(F16, F16)["onnxruntime"], out)[0] <= 1


def test_normalised_probs_underflow_sooner():
    q, k, v = qkv(1, 4, 4096)
    problem = Problem(q / 8, k, abs(v))
    out = np.zeros_like(q)  # each weight is near 1/4096, which e4m3fn rounds to 0
    in_fp8 = Precision(probs=E4M3FN, probs_scale=1)
    assert ratios(problem, in_fp8, out)[0] > 1
    assert ratios(problem, replace(in_fp8, normalised_probs=True), out)[0] <= 1


def spike_over_a_tail():
    q, k, v = qkv(1, 2, 4096)
    v[:, :, 0], v[:, :, 1:] = 1, 0
    return Problem(0 * q, k, v, bias=np.where(np.arange(4096) == 0, 8.0, 0))


def test_probs_that_underflow_may_leave_the_denominator_too():
    problem = spike_over_a_tail()
    out, lse = np.ones((1, 1, 2, 8)), np.full((1, 1, 2), 8.0)  # only the spike is left
    assert max(ratios(problem, Precision(probs=E4M3FN, probs_scale=1), out, lse)) <= 1
    assert min(ratios(problem, Precision(probs=E4M3FN), out, lse)) > 4


def test_more_logit_roundings_widen_the_bound():
    problem = Problem(*qkv())
    once, thrice = (
        expect(problem, Precision(logits=F16, logit_roundings=count)).out_bound for count in (1, 3)
    )
    np.testing.assert_allclose(thrice, 3 * once, rtol=0.02)


def test_a_tanh_built_from_exp_is_sound():
    q, k, v = qkv(queries=40, keys=4)
    out = unfused(q / 64, k, v, F32, softcap=50.0, tanh=lambda x: 2 / (1 + np.exp(-2 * x)) - 1)
    assert ratios(Problem(q / 64, k, v, softcap=50.0), Precision(), out)[0] <= 1


def test_a_large_bias_costs_its_own_rounding():
    q, k, v = qkv(keys=50)
    problem = Problem(q, k, v, bias=np.float32(-1e4))
    out, lse, _ = online(problem)
    assert max(ratios(problem, Precision(), out, lse)) <= 1
    assert ratios(Problem(q, k, v), Precision(), out)[0] > 10


def test_a_huge_bias_on_some_keys_leaves_the_others_tight():
    q, k, v = qkv()
    bias = np.where(np.arange(9) < 4, 0, np.finfo(F32).min)
    biased = expect(Problem(q, k, v, bias=bias), Precision())
    masked = expect(Problem(q, k, v, mask=bias == 0), Precision())
    assert (biased.out_bound < 1.5 * masked.out_bound).all()
    assert (biased.lse_bound < 1.5 * masked.lse_bound).all()


def test_the_reference_is_never_rounded():
    expected = expect(Problem(*qkv(dtype=F16)), Precision())
    assert (expected.out != round_to(expected.out, F16)).all()


def test_a_scale_error_hides_in_the_sum_of_two_bounds_but_not_from_float64():
    arrays = qkv(queries=4, keys=16, dim=64, dtype=F16)
    problem = Problem(*arrays)
    wrong = online(Problem(*arrays, scale=1.004 / 8)).out
    loose = expect(problem, presets(F16, F16)["onnxruntime"])
    tight = expect(problem, Precision(probs=F32))
    assert compare(wrong, unfused(*arrays, F16), loose.out_bound + tight.out_bound).ok
    assert compare(wrong, tight.out, tight.out_bound).ratio > 10


OPTIONS = {
    "scale": 0.3,
    "softcap": 2.0,
    "sinks": np.array([2.0, 3.0]),
    "bias": np.linspace(-2, 2, 9),
    "v_descale": 0.7,
}


@pytest.mark.parametrize(("dtype", "error"), [(F32, 1e-4), (F16, 1e-2), (BF16, 8e-2)], ids=str)
@pytest.mark.parametrize("option", OPTIONS)
def test_a_small_error_in_any_option_is_caught(option, dtype, error):
    arrays = qkv(queries=64, dtype=dtype)
    problem = Problem(*arrays, **OPTIONS)
    assert max(ratios(problem, Precision(), *online(problem)[:2])) <= 1
    out, lse, _ = online(Problem(*arrays, **{**OPTIONS, option: OPTIONS[option] * (1 + error)}))
    of_out, of_lse = ratios(problem, Precision(), out, lse)
    assert of_out > 1
    assert of_lse > 1 or option == "v_descale"


def test_an_empty_row_has_no_slack():
    expected = expect(Problem(*qkv(), kv_len=0), Precision())
    assert (expected.out_bound == FORMATS[F32].underflow).all()
    assert not compare(np.full((1, 2, 5), -3e38), expected.lse, expected.stored_lse_bound(F32)).ok


def test_nan_in_a_hidden_key_does_not_reach_the_bound():
    q, k, v = qkv()
    k[:, :, 3] = v[:, :, 3] = np.nan
    expected = expect(Problem(q, k, v, mask=np.arange(9) != 3, softcap=5.0), Precision())
    assert all(np.isfinite(array).all() for array in expected)


def test_terms_that_are_cut_pass_only_when_that_is_declared():
    """The worst case: one large term, and beside it many that are just too small to count."""
    q, k = np.ones((1, 1, 1, 128), F32), np.full((1, 1, 1, 128), 0.999 * 2.0**-13, F32)
    k[..., 0] = 1
    problem, cut_score = Problem(q, k, k, scale=1), np.ones((1, 1, 1))
    assert 0.8 < ratios(problem, Precision(product_bits=13), k, cut_score)[1] <= 1
    assert ratios(problem, Precision(product_bits=14), k, cut_score)[1] > 1


def one_key_over_equal_others(keys=4096):
    q, k, v = qkv(1, 8, keys)
    k[:, :, 1:], v[:] = k[:, :, 1:2], v[:, :, :1]
    return 3 * q, k, v


def test_equal_terms_may_all_round_the_same_way():
    arrays = one_key_over_equal_others()
    problem = Problem(*arrays)
    for out, lse in one_key_at_a_time(*arrays, return_lse=True), online(problem)[:2]:
        assert max(ratios(problem, Precision(), out, lse)) <= 1


def test_nearly_equal_terms_round_the_same_way_too():
    q, k, v = qkv(1, 8, 32768)
    k, v = k[:, :, :1] + k / 1e6, v[:, :, :1] + v / 1e6
    assert (
        max(ratios(Problem(q, k, v), Precision(), *one_key_at_a_time(q, k, v, return_lse=True)))
        <= 1
    )


def test_equal_weights_alone_or_equal_values_alone_do_not_widen_the_bound():
    q, k, v = qkv(1, 8, 4096)
    for arrays in (0 * q, k, 1 + abs(v)), (q / 100, k, np.ones_like(v)):
        expected = expect(Problem(*arrays), Precision())
        assert (expected.out_bound < 2.6 * (4096**0.5 + 4) * 2.0**-24 * expected.out).all()
