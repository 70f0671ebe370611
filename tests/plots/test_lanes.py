"""The figures show the lanes that they were given, and are saved whole or not at all."""

import importlib

import numpy as np
import pytest

from attnladder.reference.lanes.chaining import chain
from attnladder.reference.lanes.instructions import INSTRUCTIONS
from support import peer

pytestmark = pytest.mark.slow
NATIVE = INSTRUCTIONS["MFMA_F32_16x16x32_F8E4M3FNUZ"]
VIRTUAL = INSTRUCTIONS["VMFMA_F32_16x16x32_F8E4M3FNUZ"]


@pytest.fixture
def lanes():
    peer("matplotlib")
    return importlib.import_module("attnladder.plots.lanes")


@pytest.fixture
def figure(lanes):
    return lanes.operands("small", [lanes.Panel("A", np.array([[0, 1]]), ("m", "k"))])


def dark_cells(axes):
    return [text for text in axes.texts if text.get_color() == "white"]


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_cell_names_its_lane_and_the_chosen_lane_is_dark(lanes, name):
    owners = INSTRUCTIONS[name].a.owners[0]
    (axes,) = lanes.operands(name, [lanes.Panel("A", owners, ("m", "k"))], lane=5).axes
    cells = {text.get_position()[::-1]: int(text.get_text()) for text in axes.texts}
    assert cells == dict(np.ndenumerate(owners))
    assert [text.get_text() for text in dark_cells(axes)] == ["5"] * (owners == 5).sum()


def test_the_values_that_change_lane_are_dark(lanes):
    chains = {each.name: chain(NATIVE, each) for each in (NATIVE, VIRTUAL)}
    figure = lanes.chained(NATIVE.name, chains)
    assert [len(dark_cells(axes)) for axes in figure.axes] == [0, 384, 0]


def test_a_failed_save_leaves_the_old_picture(lanes, figure, tmp_path, monkeypatch):
    def fill_the_disk(path, **options):
        path.write_text("half")
        raise OSError("no space left")

    picture = tmp_path / "lanes.svg"
    picture.write_text("old")
    monkeypatch.setattr(figure, "savefig", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        lanes.save(figure, picture)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.txt", "must end in"), ("absent/a.png", "does not exist"), ("folder.png", "not a regular")],
)
def test_a_bad_path_is_refused(lanes, figure, tmp_path, name, message):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises((ValueError, OSError), match=message):
        lanes.save(figure, tmp_path / name)
