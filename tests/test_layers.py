"""Imports point downwards, little is loaded before it is used, and the public names are listed."""

import ast
import re
import sys

import pytest

import attnladder as al
from support import ROOT
from support.processes import run_python

BASICS = ["reference.core", "reference.problem", "reference.exact", "reference.online"]
BASICS += ["reference.backward"]
# For each folder, all that it may import of ours, besides itself. The front door, src/attnladder,
# may import anything.
MAY_IMPORT = {
    "reference/core": ["reference.problem", "reference.lanes"],
    "reference/lanes": ["reference.core"],
    "reference/oracle": BASICS,
    "reference/ir": [*BASICS, "reference.lanes"],
    "reference": [],
    "optimized/cpu": [*BASICS, "optimized.format_codes"],
    "optimized/gpu": [
        *BASICS,
        "reference.lanes",
        "reference.oracle",  # a kernel's first run on a device is checked
        "optimized.format_codes",
    ],
    "optimized": ["reference"],
}
CYTHON_IMPORT = re.compile(r"^\s*(?:from (\S+) c?import|c?import (\S+))", re.MULTILINE)


def imports(path):
    """Every module that a file names. `from a import b` counts as `a.b`, which may be a module."""
    if path.suffix != ".py":
        yield from map("".join, CYTHON_IMPORT.findall(path.read_text()))
        return
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_downwards(folder):
    allowed = [f"attnladder.{name}" for name in (folder.replace("/", "."), *MAY_IMPORT[folder])]
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]
    assert files
    upwards = {
        f"{path.relative_to(ROOT)} imports {module}"
        for path in files
        for module in imports(path)
        if is_within(module, ["attnladder"]) and not is_within(module, allowed)
    }
    assert not upwards


def test_reference_needs_only_numpy_and_ml_dtypes():
    allowed = {*sys.stdlib_module_names, "numpy", "ml_dtypes", "attnladder"}
    outside = {
        (path.name, module)
        for path in (ROOT / "reference").rglob("*.py")
        for module in imports(path)
        if not is_within(module, allowed)
    }
    assert not outside


def assert_loads_little(script, unused):
    run_python(
        script,
        f"""
        import sys
        ours = [name for name in sys.modules if name.split(".")[0] == "attnladder"]
        assert len(ours) <= 40, ours
        early = [name for name in ours if name.removeprefix("attnladder.").startswith({unused})]
        assert not early, early
        """,
    )


def test_importing_the_package_loads_no_kernel_and_no_ir():
    assert_loads_little("import attnladder", ("optimized", "reference.ir", "reference.oracle"))


def test_a_call_on_the_host_loads_no_gpu_code():
    script = "import attnladder, numpy; attnladder.attention(*numpy.ones((3, 1, 1, 2, 4), 'f'))"
    assert_loads_little(script, ("optimized.gpu", "reference.ir", "reference.oracle"))


def test_the_numpy_rungs_load_nothing_compiled():
    script = "from attnladder.reference import exact, online"
    assert_loads_little(script, ("optimized", "reference.ir", "reference.lanes"))


def test_every_public_name_resolves_and_editors_see_the_same():
    declared = {
        alias.asname: f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse((ROOT / "src/attnladder/__init__.py").read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("attnladder")
        for alias in node.names
    }
    assert set(declared) == set(al.__all__) <= set(dir(al))
    for name, home in declared.items():
        assert getattr(al, name) is getattr(sys.modules[home.rpartition(".")[0]], name)
    assert not hasattr(al, "atention")


def test_every_public_name_is_on_the_reference_page():
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in al.__all__ if f"`al.{name}" not in page] == []
