"""`check(..., backward=...)`: the probes and the diagnosis of a backward pass."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import F16
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.mistakes import BACKWARD_MISTAKES, MISTAKES
from attnladder.reference.oracle.mistakes.flash_backward import FlashBackward
from attnladder.reference.oracle.scoring import diagnose_backward
from support import peer
from support.cases import qkv

TINY = {"max_keys": 20, "max_queries": 5, "max_batch": 2, "max_heads": 2, "head_sizes": [8]}


@pytest.fixture(autouse=True)
def a_few_probes(few_probes):
    few_probes("normal", "identity", "lengths-1x", "strides-grad_out-bshd")


def check(backward, kernel=al.attention, **arguments):
    return al.check(kernel, backward=backward, **{"dtype": "f32", "limits": TINY, **arguments})


def case(queries=9, keys=70):
    q, k, v = qkv(2, queries, keys, 16)
    return Case("plain", q, k, v, {}, grad_out=qkv(2, queries, keys, 16)[0][..., ::-1].copy())


def test_a_sound_backward_passes_and_the_report_says_what_it_left_out():
    report = check(al.attention_backward, features=["descale"])
    assert report.verdict == "pass"
    assert "the backward pass was not probed with descale" in report.untested


def test_the_two_passes_are_judged_apart():
    report = check(al.attention_backward, MISTAKES["scale_missing"].kernel())
    assert [finding.mistake for finding in report.failures] == ["scale_missing"]


def test_a_forward_mistake_in_only_one_gradient_is_named_and_can_be_replayed(tmp_path):
    def backward(*arrays, **options):
        dq, _, _ = BACKWARD_MISTAKES["last_key_dropped"].kernel()(*arrays, **options)
        return dq, *al.attention_backward(*arrays, **options)[1:]

    (finding,) = check(backward, fail_fast=True).failures
    assert finding.mistake == "last_key_dropped"
    assert finding.message.startswith("in the backward pass")
    assert "only dq is wrong" in str(finding)

    path = tmp_path / "case.npz"
    finding.case.save(path)
    assert not al.replay(al.attention, path, backward=backward)
    assert al.replay(al.attention, path, backward=al.attention_backward).verdict == "pass"
    with pytest.raises(al.ArgumentError, match="replay needs backward"):
        al.replay(al.attention, path)


class _QueryMissesKeys(FlashBackward):
    def over_queries(self, weights, rows):
        weights = weights.copy()
        weights[:, 1:, 7:8, 32:64] = 0
        return super().over_queries(weights, rows)


class _KeyMissingFromDq(FlashBackward):
    def over_keys(self, weights, k):
        return super().over_keys(weights * (np.arange(k.shape[2]) != 40), k)


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (_QueryMissesKeys(), "grad_out[0, 1, 7], dv shows no share for the visible keys 32 to 63"),
        (_KeyMissingFromDq(), "dq shows no share for the visible key 40"),
    ],
)
def test_one_query_says_what_became_of_each_key(backward, words):
    assert words in str(al.replay(al.attention, case(), backward=backward))


def overwrites_grad_out(grad_out, *arrays):
    grads = al.attention_backward(grad_out, *arrays)
    grad_out[...] = 0
    return grads


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (overwrites_grad_out, "grad_out is not the same after the call"),
        (lambda *arrays: al.attention_backward(*arrays)[:2], "where (dq, dk, dv) was asked for"),
        (lambda *arrays: al.attention_backward(*arrays)[::-1], "dq has shape"),
        (lambda *arrays: [x.astype(F16) for x in al.attention_backward(*arrays)], "dq has dtype"),
    ],
)
def test_a_bad_call_is_a_finding(backward, words):
    assert words in str(al.replay(al.attention, case(), backward=backward))


def test_a_grad_out_that_is_taken_for_contiguous_is_caught():
    def backward(grad_out, *arrays):
        return al.attention_backward(grad_out.ravel("K").reshape(grad_out.shape), *arrays)

    (finding,) = check(backward).failures
    assert finding.mistake == "strides_ignored"
    assert "with grad_out contiguous" in str(finding)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backward": "autodiff"}, 'a function or "autograd"'),
        ({"backward": "autograd"}, 'needs arrays="torch" or "jax"'),
        ({"dtype": "e4m3fn"}, "gradients in FP8"),
        ({"limits": {"always": ["paged"]}}, "'paged', which has no gradients"),
    ],
)
def test_a_bad_argument_is_refused_before_any_call(arguments, words):
    with pytest.raises(al.AttnladderError, match=words):
        check(**{"backward": al.attention_backward, "kernel": pytest.fail, **arguments})


@pytest.mark.slow
def test_autograd_finds_a_detached_operand_in_a_child_process():
    sdpa = peer("torch").nn.functional.scaled_dot_product_attention
    limits = {**TINY, "strides": "contiguous"}
    report = check(
        "autograd",
        lambda q, k, v: sdpa(q, k.detach(), v),
        arrays="torch",
        isolate=True,
        limits=limits,
    )
    assert report.failures[0].mistake == "gradient_is_zero"
    assert "only dk is wrong" in str(report)


OWN = [name for name in BACKWARD_MISTAKES if name not in MISTAKES]
REPEATED = [name for name in BACKWARD_MISTAKES if name in MISTAKES and F16 in MISTAKES[name].dtypes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(OWN[::2] + REPEATED[::16], key=lambda name: BACKWARD_MISTAKES[name].features)
)
def test_a_sample_of_the_mistakes_is_caught_and_named(name):
    mistake = BACKWARD_MISTAKES[name]
    assert diagnose_backward(mistake.kernel(), F16, mistake.features).failures[0].mistake == name
