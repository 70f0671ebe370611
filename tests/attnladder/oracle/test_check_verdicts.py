"""What `check` covered, when it stops, and how it survives the kernel."""

import os
import signal
import time

import numpy as np
import pytest

import attnladder as al
from attnladder import isolation
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.trial import Subject
from support.cases import qkv

pytestmark = pytest.mark.usefixtures("light_probes")
TINY = {"max_keys": 40, "max_queries": 5, "max_batch": 2, "max_heads": 2, "head_sizes": [8]}


def check(kernel, **arguments):
    return al.check(kernel, **{"dtype": "f32", "limits": TINY, **arguments})


def zeros(q, k, v, **options):
    return np.zeros(q.shape, np.float16 if q.itemsize == 1 else q.dtype)


def test_a_pass_says_what_it_did_not_cover():
    report = check(al.attention, features=["causal"])
    assert (report.verdict, report.as_dict()["verdict"]) == ("pass", "pass")
    for words in "5 queries, 40 keys", "not declared: scale, kv_len", "other head sizes":
        assert any(words in sentence for sentence in report.untested)
        assert words in str(report)


def test_a_run_that_the_budget_cuts_short_is_undetermined():
    def slow(q, k, v):
        time.sleep(0.02)
        return al.attention(q, k, v)

    report = check(slow, budget=0.2)
    assert (report.verdict, report.ok) == ("undetermined", True)
    assert report.probes <= 11
    with pytest.warns(al.UndeterminedWarning, match="the budget of 0.2 s ran out"):
        report.raise_if_failed()
    assert check(al.attention, budget=1000).verdict == "pass"


def test_fail_fast_stops_at_the_first_failure_and_still_names_it():
    report = check(al.MISTAKES["scale_missing"].kernel(), fail_fast=True)
    assert (report.verdict, report.probes) == ("fail", 1)
    assert report.failures[0].mistake == "scale_missing"


def test_the_callers_shapes_come_first_with_every_feature():
    shape = {"batch": 3, "heads": 6, "kv_heads": 2, "queries": 7, "keys": 77, "dim": 12}
    calls = []

    def kernel(q, k, v, **options):
        calls.append((q.shape, k.shape, set(options)))
        is_wrong = k.shape[2] == 77 and "softcap" in options
        return (zeros if is_wrong else al.attention)(q, k, v, **options)

    features = ["causal", "gqa", "softcap"]
    report = check(kernel, features=features, shapes=[shape], limits=None, fail_fast=True)
    assert [call[:2] for call in calls[:3]] == [((3, 6, 7, 12), (3, 2, 77, 12))] * 3
    assert [call[2] for call in calls[:3]] == [set(), {"causal", "past_len"}, {"softcap"}]
    assert report.failures[0].probes == ("shape-3x6x2x7x77x12-softcap",)


def test_a_case_that_could_not_have_failed_is_undetermined():
    q, k, v = qkv(1, 2, 8192, 64, dtype="float8_e4m3fn")
    coarse = al.Precision(probs="e4m3fn", probs_scale=1, normalised_probs=True)
    report = al.replay(zeros, Case("long", q, k, v, {}, coarse))
    assert report.verdict == "undetermined"
    assert "0.5 times the right answer passes" in str(report)


def dies_past_16_keys(q, k, v):
    if k.shape[2] > 16:
        os.kill(os.getpid(), signal.SIGKILL)
    return al.attention(q, k, v)


def test_a_crash_is_a_finding_and_is_shrunk():
    (finding,) = check(dies_past_16_keys, isolate=True).failures
    assert (finding.mistake, finding.case.k.shape) == ("crashes", (1, 1, 17, 8))
    assert "signal 9" in finding.message


def test_an_exit_with_0_is_a_crash_too():
    report = check(lambda q, k, v: os._exit(0), isolate=True, fail_fast=True)
    assert "exited with status 0" in report.failures[0].message


def test_a_hang_is_a_finding_and_ends_the_run(monkeypatch):
    monkeypatch.setattr(isolation, "HANG_SECONDS", 0.3)
    report = check(lambda q, k, v: time.sleep(1000), isolate=True)
    assert (report.failures[0].mistake, report.probes) == ("hangs", 1)


def test_isolation_does_not_change_the_report():
    kernel = al.MISTAKES["causal_top_left"].kernel()
    alone, beside = (check(kernel, features=["causal"], isolate=each) for each in (True, False))
    assert str(alone) == str(beside)
    assert alone.failures[0].mistake == "causal_top_left"


def test_a_kernel_can_be_sent_to_a_new_interpreter():
    factor = np.float32(2)
    subject = Subject(lambda q, k, v: al.attention(q, k, v) * factor)
    with isolation.isolated(subject, fork=False) as child:
        assert child.try_on(Case("plain", *qkv(), {})).fault == "out"
