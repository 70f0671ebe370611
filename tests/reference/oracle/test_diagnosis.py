"""A failure is located by experiment, and named or excused only on evidence."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import F16, F32
from attnladder.reference.online import online
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis.clues import where_wrong
from attnladder.reference.oracle.run import examine
from attnladder.reference.oracle.trial import Subject
from attnladder.reference.problem import Problem
from support import SEEDS
from support.cases import qkv
from support.reported import REPORTED, q_descale_of_the_groups_first_head

SMALL = {"max_keys": 300, "max_queries": 40, "max_batch": 4, "max_heads": 8}


def scaled_by(factor):
    return lambda *arrays, **options: al.attention(*arrays, **options) * np.float32(factor)


def test_weights_are_told_without_the_descale_of_v():
    case = Case("descaled", *qkv(), options={"v_descale": np.full((1, 2), 3.0)})
    assert "add up to 0.5, not 1" in str(al.replay(scaled_by(0.5), case))


def test_a_factor_close_to_1_is_not_shown_as_1():
    trial = Subject(scaled_by(1.0002)).try_on(Case("plain", *qkv(), options={}))
    assert "where it is wrong, out is 1.0002 times what it should be" in next(where_wrong(trial))


def biased(key, by):
    def kernel(q, k, v):
        return al.attention(q, k, v, bias=np.where(np.arange(k.shape[2]) == key, by, 0))

    return kernel


def rows_of_v_swapped(q, k, v):
    return al.attention(q, k, v[:, :, [0, 1, 5, 3, 4, 2, *range(6, v.shape[2])]])


def channel_3_of_v_squared(q, k, v):
    return al.attention(q, k, np.where((np.arange(v.shape[3]) == 3) & (v < 0), v * v, v))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (biased(70, -np.inf), "visible but given no weight: key 70"),
        (biased(64, np.log(2)), "counted twice: key 64"),
        (biased(9, 0.3), "out of proportion to the other weights: key 9"),
        (rows_of_v_swapped, "keys 2, 5 have each other's weights"),
        (lambda q, k, v: al.attention(q * 1.3, k, v), "the logits are 1.3 times"),
        (channel_3_of_v_squared, "the weights come out right"),
    ],
)
def test_the_weights_say_what_became_of_each_key(kernel, words):
    assert words in str(al.replay(kernel, Case("plain", *qkv(keys=80, dim=16), options={})))


def test_two_keys_whose_logits_are_negated_are_not_called_swapped():
    """With only two keys, negating the logits exchanges the weights too."""
    case = Case("plain", *qkv(keys=2, dim=16), options={})
    finding = str(al.replay(lambda q, k, v: al.attention(-q, k, v), case))
    assert "weight" in finding
    assert "each other's weights" not in finding


def test_a_path_for_one_query_and_one_head_size_is_located():
    def kernel(q, k, v):
        is_special = q.shape[2:] == (1, 128) and k.shape[2] > 100
        return al.attention(q, k, v[:, :, ::-1] if is_special else v)

    (finding,) = al.check(kernel, dtype="f32", limits=SMALL).failures
    for words in "at 101 keys", "it passes with 2 queries", "the probes that fail have 128":
        assert words in str(finding)


def test_an_option_that_leads_around_the_bug_is_told(few_probes):
    def kernel(q, k, v, window=None, **options):
        return al.attention(q, k, v, window=window if "causal" in options else None, **options)

    few_probes("tiny-", "causal-window")
    report = al.check(kernel, dtype="f32", features=["causal", "window", "kv_len"])
    assert "no probe that also has causal fails" in str(report)


def test_a_read_outside_a_view_is_not_taken_for_leftover_state(few_probes):
    rng = np.random.default_rng(0)

    def kernel(q, k, v):  # the noise stands for whatever lies beside the view
        return al.attention(q, k, v) + (not q.flags.c_contiguous) * rng.random(dtype=F32)

    few_probes("strides-q-")
    (finding,) = al.check(kernel, dtype="f32", limits=SMALL).failures
    assert finding.mistake == "strides_ignored"


def test_a_name_that_fits_one_probe_by_chance_is_not_given():
    """With one KV head, this bug gives just what `descale_shared` does."""
    q, k, v = qkv(4, kv_heads=1, dim=32)
    descales = {"q_descale": F32.type([[0.5, 2, 3, 4]]), "k_descale": F32.type([[1]])}
    case = Case("one-group", q, k, v, {**descales, "v_descale": F32.type([[1]])})
    subject = Subject(q_descale_of_the_groups_first_head)
    assert examine(subject, [case], al.Limits(), strict=False).failures[0].mistake is None
    subject = Subject(al.MISTAKES["descale_shared"].kernel())
    assert examine(subject, [case], al.Limits(), strict=False).failures[0].mistake is not None


def softcap_a_little_off(q, k, v, softcap=None):
    return al.attention(q, k, v, softcap=softcap and softcap * 1.002)


def large_logits_clamped(q, k, v, softcap=None):
    return al.attention(q, k, v, softcap=softcap or 1e4)


@pytest.mark.usefixtures("light_probes")
@pytest.mark.parametrize("kernel", [softcap_a_little_off, large_logits_clamped])
def test_a_preset_that_would_hide_a_real_bug_is_not_offered(kernel):
    arguments = {"dtype": "f16", "features": ["softcap"], "limits": SMALL}
    report = al.check(kernel, **arguments)
    assert report.verdict == "fail"
    assert "precision=" not in str(report)
    assert al.check(kernel, precision="onnxruntime", **arguments).ok


@pytest.mark.usefixtures("light_probes")
def test_a_preset_is_offered_for_its_own_rounding():
    def unfused(q, k, v):
        return online(Problem(q, k, v), al.Precision(logits=F16, softmax=F16)).out

    assert "precision='onnxruntime'" in str(al.check(unfused, dtype="f16", limits=SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cause", REPORTED)
def test_a_reported_bug_is_caught_and_located(cause, seed):
    kernel, dtype, features, name, clues = REPORTED[cause]
    limits = {"head_sizes": [64, 128], "max_batch": 515}  # the kernel loops over batches in Python
    report = al.check(kernel, dtype=dtype, features=features.split(), limits=limits, seed=seed)
    (finding,) = report.failures
    assert finding.mistake in (None, name)
    for words in clues:
        assert words in str(finding)
    for false_clue in "precision=", "weights come out right", "with a head size":
        assert false_clue not in str(finding)
