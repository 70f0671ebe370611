"""docs/mfma.md holds today's figures, and the machine code agrees with the emulator."""

import pytest

from support import ROOT
from support.cases import MFMA_RUNGS
from support.gpu import mfma_table
from support.gpu.toolchains import CROSS_LANE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("rung", MFMA_RUNGS)
@pytest.mark.parametrize("size", mfma_table.SIZES)
def test_the_compiler_and_the_emulator_count_alike(rung, size):
    tile = mfma_table.measure(rung, size)
    assert tile.code.count("v_mfma") == tile.mfmas
    assert tile.code.count(CROSS_LANE) == tile.shuffles


def test_the_page_is_current():
    page = (ROOT / "docs/mfma.md").read_text()
    for table in mfma_table.tables():
        assert table in page, f"run support.gpu.mfma_table, and update the page:\n{table}"
