import json
import sys

import pytest

from attnladder import cli
from attnladder.reference.lanes.instructions import INSTRUCTIONS
from support import peer

NATIVE, VIRTUAL = "MFMA_F32_16x16x32_F8E4M3FNUZ", "VMFMA_F32_16x16x32_F8E4M3FNUZ"


@pytest.fixture
def layout(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["attnladder", "layout", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        assert exited.value.code == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_every_instruction_is_listed(layout):
    assert [line.split()[0] for line in layout().splitlines()[1:]] == list(INSTRUCTIONS)
    moved = {row["instruction"]: row["moved"] for row in json.loads(layout("--json"))}
    assert (moved[NATIVE], moved[VIRTUAL]) == (384, 0)


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_printed_grid_is_the_layout(layout, name):
    rows = [line.split("|")[1] for line in layout(name, "--operand", "a").splitlines()[5:]]
    assert [list(map(int, row.split())) for row in rows] == INSTRUCTIONS[name].a.owners[0].tolist()


def test_a_virtual_lane_holds_two_runs_of_four(layout):
    printed = layout("vmfma_f32_16x16x32", "--lane", 17, "--operand", "A")
    assert "A(m,k) at (1,4) (1,5) (1,6) (1,7) (1,20) (1,21) (1,22) (1,23)\n" in printed
    a = json.loads(layout(VIRTUAL, "--json"))["operands"]["A"]
    assert (a["lanes"][1][20], a["elements"][1][20]) == (17, 4)
    one_lane = json.loads(layout(VIRTUAL, "--lane", 17, "--operand", "C", "--json"))
    assert one_lane["operands"] == {"D": {"lane": 17, "holds": [[4, 1], [5, 1], [6, 1], [7, 1]]}}


@pytest.mark.parametrize("name", [NATIVE, VIRTUAL])
def test_a_chain_is_shown_without_the_virtual_layout_and_with_it(layout, name):
    printed = layout(name, "--chain")
    assert "\n384 of 512 values change lane" in printed
    assert "order 0-3, 16-19, 4-7, 20-23, 8-11, 24-27, 12-15, 28-31." in printed
    assert "\n0 of 512 values change lane" in printed
    native, virtual = json.loads(layout(name, "--chain", "--json"))
    assert (native["second"], native["key_order"][:6]) == (NATIVE, [0, 1, 2, 3, 16, 17])
    assert virtual["needed_by"] == virtual["held_by"] != native["needed_by"]


def test_products_of_two_sizes_have_no_key_order(layout):
    assert "No order of the keys" in layout(NATIVE, "--then", "MFMA_F32_32x32x8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fma"], "'fma' is no instruction; choose from MFMA"),
        (["vmfma"], f"fits several instructions; choose from {VIRTUAL}, VMFMA_F32_32"),
        (["--chain"], "name an instruction"),
        ([NATIVE, "--operand", "Q"], "choose A, B or D"),
        ([NATIVE, "--lane", 64], "lanes 0 to 63"),
        ([NATIVE, "--lane", -1], "lanes 0 to 63"),
        ([NATIVE, "--chain", "--lane", 0], "show one product"),
        ([NATIVE, "--then", "MMA_F32_16x8x16"], "same set of lanes"),
        (["WGMMA_F32_64x64x16", "--operand", "B"], "from shared memory"),
    ],
)
def test_bad_input_gives_a_message_and_status_2(layout, arguments, message):
    assert message in layout(*arguments, status=2)


def test_plot_says_how_to_get_matplotlib(layout, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "attnladder[plots]" in layout(NATIVE, "--plot", tmp_path / "a.png", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("view", [["--chain"], ["--operand", "D"]])
def test_plot_writes_a_picture_and_leaves_the_json_clean(layout, tmp_path, view):
    peer("matplotlib")
    picture = tmp_path / "lanes.png"
    assert layout(NATIVE, *view, "--json", "--plot", picture) == layout(NATIVE, *view, "--json")
    assert picture.read_bytes()[:4] == b"\x89PNG"
