"""The figures show the numbers that they were given."""

import importlib

import pytest

from support import peer

pytestmark = pytest.mark.slow


@pytest.fixture
def speed():
    peer("matplotlib")
    return importlib.import_module("attnladder.plots.speed")


def test_each_rung_has_a_bar_of_its_speed(speed):
    (axes,) = speed.rungs({"online": 2.0, "cpu": 90.0}, "a machine").axes
    assert [bar.get_width() for bar in axes.patches] == [2.0, 90.0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["online", "cpu"]


def test_each_case_has_a_line_over_the_tile_sizes(speed):
    (axes,) = speed.tile_sizes({"a": {32: 1.0, 64: 2.0}, "b": {32: 3.0}}, "a machine").axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[32, 1], [64, 2]], [[32, 3]]]


def test_the_roof_bends_where_the_ceilings_meet(speed):
    case = speed.RooflineCase("decode", 2.0, {"cpu": 30.0})
    (axes,) = speed.roofline([case], 200.0, 20.0, "a machine").axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 20], [10, 200], [20, 200]]
    assert axes.collections[0].get_offsets().tolist() == [[2, 30]]
