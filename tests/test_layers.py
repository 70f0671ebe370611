"""`reference` stands alone, and the reference page lists the public names."""

import ast
import sys

import attnladder as al
from support import ROOT


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_reference_needs_only_numpy_and_ml_dtypes():
    allowed = {*sys.stdlib_module_names, "numpy", "ml_dtypes"}
    outside = {
        (path.name, module)
        for path in (ROOT / "reference").rglob("*.py")
        for module in imports(path)
        if module.split(".")[0] not in allowed and not module.startswith("attnladder.reference")
    }
    assert not outside


def test_every_public_name_is_on_the_reference_page():
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in al.__all__ if f"`al.{name}" not in page] == []
