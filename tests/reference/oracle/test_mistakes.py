"""The library of mistakes, and bugs from outside it, against `check`."""

from itertools import chain

import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32
from attnladder.reference.oracle.contract import FEATURES, USUAL_FEATURES, declare
from attnladder.reference.oracle.diagnosis.hypotheses import Hypothesis
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.probes import recipes
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.scoring import diagnose, light_cases, usual_tests
from attnladder.reference.oracle.trial import Subject
from support.cases import random_case
from support.mutants import MUTANTS, gpu_style, mutant

QUICK = {
    "causal_top_left",
    "window_too_wide",
    "lse_base2",
    "heads_modulo",
    "fp8_read_as_fnuz",
    "truncation",
    "narrow_logits",
    "stale_state",
    "offset_overflow",
    "nan_in_unused_v",
}


def one_dtype_each():
    """Mistakes with the same features share a dtype, and so their probes."""
    groups = sorted({mistake.features for mistake in al.MISTAKES.values()})
    for mistake in sorted(al.MISTAKES.values(), key=lambda each: each.features):
        turn = groups.index(mistake.features) % 3
        order = [*[BF16, F16, F32, BF16, F16][turn : turn + 3], E4M3FN, *mistake.dtypes]
        dtype = next(dtype for dtype in order if dtype in mistake.dtypes)
        marks = () if mistake.name in QUICK else pytest.mark.slow
        yield pytest.param(mistake, dtype, id=f"{mistake.name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("mistake", "dtype"), list(one_dtype_each()))
def test_each_mistake_is_caught_and_named(mistake, dtype):
    report = diagnose(mistake.kernel(), dtype, mistake.features)
    assert not report.ok
    assert report.failures[0].mistake == mistake.name


def test_the_kernel_that_they_all_alter_is_sound():
    for seed in range(60):
        arrays, options = random_case(seed)
        if all(array.size for array in arrays):
            options = {**options, "out_dtype": F32}
            out, lse = Flash()(*arrays, return_lse=True, **options)
            out = out.swapaxes(1, 2) if "layout" in options else out
            al.assert_attention_close(out, *arrays, lse=lse, **options)


@pytest.mark.parametrize("dtypes", [("f32", None), ("bf16", "e4m3fnuz"), ("e4m3fn", None)], ids=str)
def test_a_diagnosis_can_try_any_mistake_on_any_call(dtypes):
    contract = declare(*dtypes, FEATURES)
    uses = {name: None for name in FEATURES if FEATURES[name]}
    full = Recipe("full", 3, 20, uses=uses, batch=2, heads=(6, 3, 2), dim=8, v_dim=4)
    for recipe in full, Recipe("least", 1, 1, heads=(1, 1, 1), dim=1):
        case = recipe.case(contract, 0)
        for mistake in al.MISTAKES.values():
            if mistake._evidence != "behaviour":
                for settings in mistake._variants:
                    assert Hypothesis(mistake, settings).predict(case).results, mistake


def test_the_usual_tests_see_a_gross_mistake_and_miss_a_fine_one():
    assert usual_tests(Flash(), F16) == (False, False)
    assert usual_tests(al.MISTAKES["scale_missing"].kernel(), F16) == (True, True)
    assert usual_tests(al.MISTAKES["max_starts_at_zero"].kernel(), F16) == (False, False)


@pytest.mark.slow
def test_the_kernel_that_the_mutants_alter_is_sound(share_of_probes):
    share_of_probes(3)
    limits = {"max_batch": 515}  # it loops over the batches in Python
    al.check(gpu_style, dtype="f16", features=USUAL_FEATURES, limits=limits).raise_if_failed()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MUTANTS, key=lambda name: MUTANTS[name][0]))
def test_bugs_from_outside_the_library_are_caught(name):
    features, _, _, known_as = MUTANTS[name]
    features = tuple(features.split())
    if known_as:
        assert diagnose(mutant(name), F16, features, strict=False).failures[0].mistake == known_as
    else:
        assert not passes_every_probe(mutant(name), features)


def passes_every_probe(kernel, features):
    contract, light = declare(F16, features=features), light_cases(F16, features, 0)
    heavy = (recipe.case(contract, 0) for recipe in recipes(contract, 0)[len(light) :])
    cases = (case for case in chain(light, heavy) if not case.convention)
    return not any(Subject(kernel).try_on(case).fault for case in cases)


@pytest.mark.slow
def test_a_small_output_is_not_taken_for_zeros_or_for_a_scaled_one():
    class Small(Flash):
        def normalise(self, acc, row_sum):
            return abs(super().normalise(acc, row_sum)) / 100

    (finding,) = diagnose(Small(), E4M3FN, ()).failures
    assert finding.mistake is None
