"""Sliders, exercises, and the cell that installs the package."""

import base64
import importlib.util
import sys

import pytest

import attnladder as al
from attnladder.tutorials.handing_out import first_cell
from support import peer

peer("matplotlib")
charts = peer("attnladder.plots.charts")
interactive = peer("attnladder.tutorials.interactive")


def draw(tile=8, unit="keys"):
    return charts.bars("Tiles", {"count": 64 / tile}, unit)


def test_a_slider_starts_at_the_default_and_redraws():
    peer("ipywidgets")
    shown = interactive.sliders(draw, tile=[0, 4, 8])
    data, _ = shown._repr_mimebundle_()
    slider, error, picture = shown.widget().children
    still = base64.b64decode(data["image/png"])
    assert interactive.WIDGET in data
    assert (slider.value, picture.value) == (8, still)
    slider.value = 4
    assert picture.value != still
    slider.value = 0
    assert error.value.startswith("tile = 0: ZeroDivisionError")
    assert picture.layout.visibility == "hidden"
    slider.value = 8
    assert (picture.value, error.value, picture.layout.visibility) == (still, "", "visible")


def test_without_widgets_the_picture_stands_alone(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    data, _ = interactive.sliders(draw, tile=[4, 8])._repr_mimebundle_()
    assert set(data) == {"text/plain", "image/png"}
    assert "pip install ipywidgets" in capsys.readouterr().out


@pytest.mark.parametrize("choices", [{"tiles": [8]}, {"tile": []}, {"tile": [1, 2]}])
def test_choices_must_suit_the_function(choices):
    with pytest.raises(al.ArgumentError, match="tile"):
        interactive.sliders(draw, **choices)


def test_an_exercise_says_how_it_went(capsys):
    with interactive.exercise(1):
        raise NotImplementedError
    with interactive.exercise(2):
        raise AssertionError("Look at the last tile.")
    with interactive.exercise(3):
        pass
    with pytest.raises(ZeroDivisionError), interactive.exercise(4):
        draw(0)
    assert capsys.readouterr().out.splitlines() == [
        "Exercise 1: not tried yet.",
        "Exercise 2: not right yet. Look at the last tile.",
        "Exercise 3: right.",
    ]


def installs(cell):
    """The arguments that the cell would give to pip."""
    given = []
    exec(cell.replace("%pip install --quiet ", "given += [f").replace('}"\n', '}"]\n'), locals())
    return given


def test_the_first_cell_installs_only_what_is_missing_and_only_from_a_given_place(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert installs(first_cell()) == []
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(AssertionError, match="Set SOURCE"):
        installs(first_cell())
    (sdist := tmp_path / "attnladder-0.2.0.tar.gz").touch()
    assert installs(first_cell()) == [f"attnladder[notebooks] @ {sdist.as_uri()}"]
    given = first_cell("triton").replace('SOURCE = ""', 'SOURCE = "file:///ours.whl"')
    assert installs(given) == ["attnladder[triton] @ file:///ours.whl"]
