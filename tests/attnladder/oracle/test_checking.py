"""`check`, `probes` and `replay`, as a kernel's author meets them."""

import json
import sys

import numpy as np
import pytest

import attnladder as al
from attnladder import checking
from attnladder.reference.core.formats import BF16, F16
from attnladder.reference.online import online
from attnladder.reference.oracle.contract import FEATURES, USUAL_FEATURES, declare
from attnladder.reference.oracle.probes import recipes
from attnladder.reference.oracle.trial import judge
from attnladder.reference.problem import Problem
from support.kernels import two_passes

SMALL = {"max_keys": 300, "max_queries": 130}  # keeps these tests quick
TINY = {"max_keys": 20, "max_queries": 5, "max_batch": 2, "max_heads": 2}
pytestmark = pytest.mark.usefixtures("light_probes")


def check(kernel, dtype="f32", **arguments):
    return al.check(kernel, dtype=dtype, **{"limits": SMALL, **arguments})


def mistakes(findings):
    return [finding.mistake for finding in findings]


def test_a_failure_is_named_shrunk_saved_and_replayed(tmp_path):
    def wide(q, k, v, window=None, **options):
        window = window and (window[0] if window[0] is None else window[0] + 1, window[1])
        return al.attention(q, k, v, window=window, **options)

    report = check(wide, features=["window", "gqa"])
    assert not report
    (finding,) = report.failures
    assert (finding.case.q.shape[:3], finding.case.k.shape[2] <= 5) == ((1, 1, 1), True)
    assert json.loads(json.dumps(report.as_dict()))["failures"][0]["mistake"] == "window_too_wide"
    with pytest.raises(AssertionError, match="the window is one key too wide on the left"):
        report.raise_if_failed()

    finding.case.save(tmp_path / "case.npz")
    assert not al.replay(wide, tmp_path / "case.npz")
    assert al.replay(al.attention, tmp_path / "case.npz")


def test_two_mistakes_are_two_findings():
    def doubly_wrong(q, k, v, past_len=None, return_lse=False, **options):
        out, lse = al.attention(q, k, v, past_len=0, return_lse=True, **options)
        return (out, lse / np.float32(np.log(2))) if return_lse else out

    report = check(doubly_wrong, features=["causal", "lse"])
    assert mistakes(report.failures) == ["lse_base2", "causal_top_left"]


def test_an_unknown_mistake_is_called_that_and_described():
    def blind(q, k, v):
        return al.attention(q, k, v, mask=np.arange(k.shape[2]) != 200)

    (finding,) = check(blind).failures
    assert finding.mistake is None
    assert "no known mistake reproduces it" in finding.message
    assert "visible but given no weight: key 200" in str(finding)
    assert "it starts at 201 keys (it passes with 200)" in str(finding)


def test_a_fault_at_one_remainder_is_not_told_as_a_threshold(few_probes):
    def kernel(q, k, v):
        return al.attention(q, k, v) * (0.5 if k.shape[2] % 128 == 96 else 1)

    few_probes("lengths-")
    assert "96 keys (it passes with 95, and again with 97)" in str(check(kernel))


@pytest.mark.parametrize(("limits", "keys"), [({}, 128), ({"head_sizes": [64, 160]}, 1024)])
def test_each_head_size_meets_a_long_call(limits, keys):
    contract = declare(dtype="bf16", limits=limits)
    shapes = [recipe.shape(contract.limits) for recipe in recipes(contract, 0)]
    assert any(x.dim == 160 and x.queries >= 1024 and x.keys >= keys for x in shapes)


def test_a_fault_that_needs_a_wider_v_is_not_blamed_on_the_head_size(few_probes):
    def kernel(q, k, v):
        out = al.attention(q, k, v)
        out[..., q.shape[3] :] *= 0.5
        return out

    few_probes("head-sizes-")
    report = str(check(kernel, features=["v_dim"]))
    assert "it passes when V's head size is" in report
    assert "with a head size of" not in report


@pytest.mark.parametrize(
    ("kernel", "mistake", "words"),
    [
        (lambda q, k, v: 1 / 0, "raises", "ZeroDivisionError"),
        (lambda q: q, "raises", "TypeError"),
        (lambda q, k, v: sys.exit(0), "raises", "SystemExit"),
        (lambda q, k, v: q.softmax(3), "raises", "name their library with `arrays`"),
        (lambda q, k, v: None, "malformed_result", "NoneType"),
        (lambda q, k, v: (q, q), "malformed_result", "where (out) was asked for"),
        (lambda q, k, v: "out", "malformed_result", "not a floating-point"),
        (lambda q, k, v: q[0], "malformed_result", "has shape"),
        (lambda q, k, v: q.astype(F16), "malformed_result", "Precision(output='f16')"),
        (lambda q, k, v: q * np.nan, None, "is nan"),
    ],
)
def test_a_misbehaving_kernel_is_a_finding(kernel, mistake, words):
    finding = check(kernel, limits=TINY).failures[0]
    assert finding.mistake == mistake
    assert words in str(finding)


def eight_to_a_group(q, k, v):
    heads = np.minimum(np.arange(q.shape[1]) // min(q.shape[1] // k.shape[1], 8), k.shape[1] - 1)
    return al.attention(q, k[:, heads], v[:, heads])


def page_0_ends_a_sequence(q, k, v, page_table, kv_len):
    pages = (page_table != 0).cumprod(1).sum(1)
    kv_len = np.minimum(kv_len, pages * k.shape[2])
    return al.attention(q, k, v, page_table=page_table, kv_len=kv_len)


def altering(name, change):
    def kernel(q, k, v, **options):
        return al.attention(q, k, v, **{**options, name: change(options[name])})

    return kernel


@pytest.mark.parametrize(
    ("name", "feature", "kernel"),
    [
        ("heads-36-2-2", "gqa", eight_to_a_group),
        ("page-0-shared", "paged", page_0_ends_a_sequence),
        ("batch-67-kv_len", "kv_len", altering("kv_len", lambda x: np.resize(x[:64], len(x)))),
        ("causal-far", "causal", altering("past_len", lambda x: x % 2**15)),
        ("window-far", "window", altering("past_len", lambda x: x % 2**15)),
        ("window-wide", "window", altering("window", lambda x: (min(x[0], 4096), x[1]))),
        ("mask-wide", "mask", altering("mask", lambda x: x[..., np.arange(x.shape[3]) % 4096])),
        ("softcap-5.5", "softcap", altering("softcap", int)),
    ],
)
def test_a_mistake_that_needs_a_particular_call_has_its_probe(name, feature, kernel):
    contract = declare("bf16", features=[feature])
    (case,) = (each.case(contract, 0) for each in recipes(contract, 0) if each.name == name)
    assert al.replay(al.attention, case).verdict == "pass"
    assert judge(case, {"out": kernel(case.q, case.k, case.v, **case.options)}).fault == "out"


def test_conventions_are_notes_until_strict():
    kernel = al.MISTAKES["nan_in_unused_v"].kernel()
    lenient, strict = (check(kernel, features=["kv_len"], strict=each) for each in (False, True))
    assert (lenient.ok, mistakes(lenient.notes)) == (True, ["nan_in_unused_v"])
    assert (strict.ok, mistakes(strict.failures)) == (False, ["nan_in_unused_v"])


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(
    ("first_max", "hidden", "is_sound"),
    [(-1e6, -np.inf, False), (-1e9, -np.inf, False), (-np.inf, -1e9, False), (-1e30, -1e30, True)],
)
def test_a_number_in_place_of_minus_infinity(dtype, first_max, hidden, is_sound, few_probes):
    def kernel(q, k, v, causal=False, past_len=0):
        scores = q.astype("f") @ k.astype("f").swapaxes(2, 3) / q.shape[3] ** 0.5
        if causal:
            scores = np.where(np.tri(*scores.shape[2:], past_len, bool), scores, hidden)
        weights = np.exp(scores - scores.max(3, keepdims=True, initial=first_max))
        sums = weights.sum(3, keepdims=True).clip(1e-30)  # so that no NaN gives it away
        return (weights @ v.astype("f") / sums).astype(q.dtype)

    few_probes("huge-logits")
    report = check(kernel, dtype, features=["causal"] if hidden > -np.inf else [], strict=True)
    assert mistakes(report.failures) == ([] if is_sound else ["huge_logits"])


def test_a_reused_output_buffer_is_a_note():
    buffers = {}

    def reusing(q, k, v):
        buffer = buffers.setdefault(q.shape, np.empty(q.shape, q.dtype))
        buffer[...] = al.attention(q, k, v)
        return buffer

    report = check(reusing)
    assert (report.ok, mistakes(report.notes)) == (True, ["output_reused"])


def test_empty_rows_can_be_left_unjudged():
    kernel = al.MISTAKES["empty_row_is_nan"].kernel()
    assert not check(kernel, features=["causal"])
    assert check(kernel, features=["causal"], limits={**SMALL, "empty_rows": False})


def test_a_failure_that_a_preset_explains_says_so():
    def like_iree(q, k, v):
        return online(Problem(q, k, v), al.Precision(query=F16)).out

    assert "precision='iree'" in str(check(like_iree, "f16"))
    assert check(like_iree, "f16", precision="iree")


def test_probes_beyond_the_declared_range_are_skipped_openly():
    report = check(al.attention, "f16", precision="onnxruntime")
    assert report.ok
    assert "logits-at-100000" in report.skipped
    assert "skipped" in str(report)


def test_an_fp8_kernel_may_answer_in_bf16():
    assert check(lambda q, k, v: al.attention(q, k, v, out_dtype=BF16), "e4m3fn")


@pytest.mark.parametrize("feature", USUAL_FEATURES)
def test_only_the_declared_feature_is_used(feature):
    seen = set()

    def spy(q, k, v, **options):
        seen.update(options)
        assert np.ndim(options.get("past_len")) == 0
        assert k.shape[1] == q.shape[1] or feature in ("gqa", "v_heads")
        assert k.shape[1] == v.shape[1] or feature == "v_heads"
        assert q.shape[3] == v.shape[3] or feature == "v_dim"
        return al.attention(q, k, v, **options)

    limits = {"max_keys": 16, "max_queries": 3, "head_sizes": (8, 16), "page_sizes": 4}
    check(
        spy, features=[feature], limits={**limits, "max_batch": 2, "max_heads": 6}
    ).raise_if_failed()
    implied = {"causal": {"past_len"}, "window": {"past_len"}, "paged": {"kv_len"}}
    assert seen == set(FEATURES[feature]) | implied.get(feature, set())


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize(
    "limits",
    [
        al.Limits(query_multiple=4, key_multiple=24, max_keys=100, max_queries=9, alignment="end"),
        al.Limits(square=True, key_multiple=16, max_keys=70, alignment="start", always=["causal"]),
        al.Limits(max_keys=40, max_queries=9, max_batch=2, max_heads=4, empty_rows=False),
        al.Limits(max_queries=1, max_keys=64, page_sizes=(8,), strides="rows", always=["paged"]),
    ],
)
def test_limits_hold_in_every_call_even_while_shrinking(limits, broken):
    calls = []

    def kernel(q, k, v, **options):
        calls.append((q, k, options))
        return two_passes(q, k, v * np.float32(1.5 if broken else 1), **options)

    features = ["causal", "window", "kv_len", "gqa", "mask"]
    assert check(kernel, features=features, limits=limits).ok != broken
    for q, k, options in calls:
        queries, keys = q.shape[2], k.shape[2] * len(options.get("page_table", [[0]])[0])
        assert queries % limits.query_multiple == keys % limits.key_multiple == 0
        assert keys <= limits.max_keys
        assert len(q) <= (limits.max_batch or np.inf)
        assert q.shape[1] <= (limits.max_heads or np.inf)
        assert limits.empty_rows or np.all(options.get("kv_len", 1))
        assert queries == keys if limits.square else queries <= limits.max_queries
        assert all(FEATURES[name][0] in options for name in limits.always)
        assert limits.strides == "any" or k.strides[3] == 4 or k.shape[3] == 1
        if "past_len" in options and limits.alignment != "any":
            end = options.get("kv_len", keys) - queries
            assert np.all(options["past_len"] == (end if limits.alignment == "end" else 0))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"features": ["rope"]}, ValueError, "no feature 'rope'"),
        ({"dtype": "int8"}, TypeError, "dtype is int8"),
        ({"arrays": "tensorflow"}, ValueError, "choose from numpy"),
        ({"limits": {"head_sizes": [0]}}, ValueError, "at least 1"),
        ({"limits": {"alignment": "top"}}, ValueError, "any, start, end"),
        ({"limits": {"key_multiple": 64, "max_keys": 8}}, ValueError, "allow no length"),
        ({"limits": 64}, TypeError, "must be a Limits"),
        ({"limits": {"head_sizes": [(1, 2, 3)]}}, ValueError, "a size or a pair"),
        ({"precision": {"sums": "f16"}}, TypeError, "precision has no 'sums'"),
        ({"shapes": [{"keys": 9}]}, ValueError, "lacks 'queries'"),
        ({"shapes": [{"queries": 1, "keys": 9, "d": 8}]}, ValueError, "no size 'd'"),
        ({"shapes": [{"queries": 1, "keys": 999}]}, ValueError, "which the limits rule out"),
        ({"shapes": [{"queries": 1, "keys": 9, "heads": 4, "kv_heads": 2}]}, ValueError, "'gqa'"),
        ({"budget": -1}, ValueError, "cannot be negative"),
        ({"seed": -1}, ValueError, "negative"),
        ({"kernel": "flash"}, TypeError, "must be a function"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        check(**{"kernel": al.attention, **arguments})


def test_only_a_long_run_shows_progress(monkeypatch, capsys):
    for seconds, speaks in (1e9, False), (0, True):
        monkeypatch.setattr(checking, "QUIET_SECONDS", seconds)
        check(al.attention, limits=TINY)
        assert ("probe 2 of" in capsys.readouterr().err) == speaks


@pytest.mark.parametrize("probe", al.probes(dtype="f16", features=["causal"])[:3])
def test_probes_are_pytest_parameters(probe, request):
    assert request.node.name.endswith(f"[{probe}]")
    probe(al.attention)
    with pytest.raises(AssertionError, match="1/sqrt"):
        probe(al.MISTAKES["scale_missing"].kernel())


def test_probes_have_names_of_their_own():
    names = [recipe.name for recipe in recipes(declare("e4m3fn", features=FEATURES), 0)]
    assert len(set(names)) == len(names)
