"""An option is defined once, and a rung that does not name it refuses it."""

import inspect
import pydoc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import attnladder as al
import attnladder.api  # it reads the table once, which must be before a test adds to it
from attnladder.reference.core import formats
from attnladder.reference.core.options import OPTION_FEATURES, OPTIONS, Keywords, Option
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support.cases import qkv

ARRAYS = qkv(2, 64, 64, 64, dtype=np.float16)


@pytest.fixture
def _dummy(monkeypatch):
    monkeypatch.setitem(OPTIONS, "dummy", Option(meaning="", check=lambda value, sizes: value))


@pytest.mark.usefixtures("_dummy")
@pytest.mark.parametrize("rung", ["auto", *RUNGS])
def test_every_rung_refuses_a_new_option_by_name(rung):
    with pytest.raises(al.RefusalError, match=r"it takes no dummy\. These can: none"):
        al.attention(*ARRAYS, dummy=1, rung=rung)


@pytest.mark.usefixtures("_dummy")
def test_the_oracle_does_not_judge_an_option_that_exact_lacks():
    with pytest.raises(al.RefusalError, match="it takes no dummy"):
        al.assert_attention_close(al.attention(*ARRAYS), *ARRAYS, dummy=1)


@pytest.mark.usefixtures("_dummy")
def test_auto_finds_the_rung_that_declares_an_option(monkeypatch):
    online, seen = RUNGS["online"], []

    def run(problem):
        seen.append(problem.dummy)
        return online.run(problem)

    monkeypatch.setitem(RUNGS, "online", replace(online, options=frozenset({"dummy"}), run=run))
    al.attention(*ARRAYS, dummy=7)
    assert seen == [7]


@pytest.mark.usefixtures("_dummy")
def test_an_option_that_is_off_is_not_in_use():
    off = {"dummy": None, "causal": False, "softcap": 0, "mask": None}
    assert Problem(*ARRAYS, **off, layout="bhsd", threads=1).options_in_use == set()
    assert Problem(*ARRAYS, causal=True, scale=0.0).options_in_use == {"causal", "scale"}


@pytest.mark.parametrize("rung", [name for name in RUNGS if name not in ("exact", "online")])
def test_every_compiled_rung_refuses_a_new_format_by_name(rung, monkeypatch):
    new = np.dtype(ml_dtypes.float8_e3m4)
    for table in formats.FORMATS, formats.ALL_FORMATS:
        monkeypatch.setitem(table, new, replace(table[formats.E5M2], name="e3m4"))
    q, k, v = ARRAYS
    with pytest.raises(al.RefusalError, match="it takes no e3m4"):
        al.attention(q, k, v.astype(np.float32).astype(new), rung=rung)


def test_a_rung_cannot_declare_an_option_that_does_not_exist():
    with pytest.raises(ValueError, match=r"unknown options.*sofcap"):
        replace(RUNGS["online"], options=frozenset({"sofcap"}))


def test_a_misspelt_option_is_named_with_the_nearest():
    with pytest.raises(TypeError, match="'casual'; did you mean 'causal'"):
        al.attention(*ARRAYS, casual=True)


def test_editors_and_help_see_every_option():
    assert list(Keywords.__annotations__) == list(OPTIONS)
    parameters = inspect.signature(al.attention).parameters
    assert set(parameters) == {"q", "k", "v", "return_lse", "rung", *OPTIONS}
    assert (parameters["causal"].default, parameters["layout"].default) == (False, "bhsd")
    assert "softcap: Scores become" in pydoc.render_doc(al.attention)


def test_features_name_their_keywords():
    assert OPTION_FEATURES["paged"] == ("page_table",)
    assert OPTION_FEATURES["descale"] == ("q_descale", "k_descale", "v_descale")
