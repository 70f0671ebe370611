"""`reference/ir` keeps the shape that its `__init__` describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

from attnladder.reference import ir
from support import ROOT

FOLDER = ROOT / "reference/ir"
MODULES = {
    ".".join(path.relative_to(FOLDER).with_suffix("").parts): path
    for path in FOLDER.rglob("*.py")
    if path.stem != "__init__"
}


def imported_by(path):
    """Names within `reference.ir`, with those imported for type checking or inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(ir.__name__):
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix(f"{ir.__name__}.")
                yield name if name in MODULES else name.rpartition(".")[0]


def test_each_folder_imports_only_from_those_listed_above_it():
    order = ["errors", *re.findall(r"^    (\w+)/", ir.__doc__, re.MULTILINE), "interpreter"]
    level = {name: order.index(name.split(".")[0]) for name in MODULES}
    upwards = [
        (name, other)
        for name, path in MODULES.items()
        for other in imported_by(path)
        if order.index(other.split(".")[0]) > level[name]
    ]
    assert upwards == []


def test_no_modules_import_each_other():
    graph = {name: set(imported_by(path)) for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) >= set(MODULES)  # a cycle raises


def test_a_folder_can_be_taken_in_at_a_glance_and_no_two_files_share_a_name():
    assert max(Counter(path.parent for path in MODULES.values()).values()) <= 16
    assert [name for name, n in Counter(p.name for p in MODULES.values()).items() if n > 1] == []
