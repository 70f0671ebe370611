"""The examples in the docs run, and the list of ops is whole."""

import re

import pytest

from attnladder.reference.ir.dialects import SOURCE_OPS
from support import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/ir.md", "docs/caches.md", "docs/gpu.md", "docs/emulator.md"]
)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_every_op_is_listed():
    rows = (ROOT / "docs/ir.md").read_text().splitlines()
    for dialect, _, name in (op.rpartition(".") for op in SOURCE_OPS):
        assert any(f"`{dialect or 'func'}`" in row and f"`{name}`" in row for row in rows), name
