"""Each way of installing gives a working `attnladder`, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from attnladder import __version__
from support import ROOT, missing

pytestmark = pytest.mark.slow

ASSIGNMENTS = ROOT / "tutorials/assignments"
ANSWERS = [
    *ASSIGNMENTS.glob("solutions/*.*"),
    *ROOT.glob("tests/tutorials/grading/other_answers/*.*"),
    *ROOT.glob("tests/support/answers.py"),
]


@pytest.fixture(autouse=True)
def unoptimised(monkeypatch):
    """It compiles sooner, and every other test runs the optimised build."""
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lines_of(path):
    return {line.strip() for line in path.read_bytes().splitlines() if len(line.strip()) > 20}


def assert_holds_no_answer(files):
    """Under whatever name, no file has half of the lines that an answer adds to its starter."""
    if not ANSWERS:
        missing("the solutions are only in a checkout")
    starters = set().union(*map(lines_of, ASSIGNMENTS.glob("starters/*.*")))
    assert files
    for answer in ANSWERS:
        lines = lines_of(answer) - starters
        for name, content in files.items():
            assert sum(line in content for line in lines) < len(lines) / 2, (name, answer)


def source_files():
    """All that a wheel must hold. Kernels and their headers are compiled as they are used."""
    package = ROOT / "src/attnladder"
    files = {
        Path(folder, name).relative_to(package.parent)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if not name.startswith(".") and not name.endswith(".so")
    }
    assert {".cu", ".cuh", ".hip", ".h", ".cpp", ".mlir", ".typed"} <= {x.suffix for x in files}
    return {str(x) for x in files if not {"__pycache__", "solutions"} & set(x.parts)}


def assert_it_needs_no_compiler(folder):
    bare = "env", "-u", "CXX", f"PATH={folder / 'venv/bin'}", "attnladder"
    assert run(*bare, "--version", cwd=folder) == f"{__version__}\n"
    report = run(*bare, "climb", "prefix_cache", cwd=folder)
    assert re.search(r"^cpu .* ok *$", report, re.MULTILINE)
    assert "the emulator needs a C++ compiler" in report


def assert_installs(requirement, folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", requirement, cwd=folder)
    installed = folder.glob("venv/lib/*/site-packages/attnladder/**/*.*")
    assert_holds_no_answer({path: path.read_bytes() for path in installed})
    for example in "prefix_cache", "fp8_cache":
        report = run(folder / "venv/bin/attnladder", "climb", example, "--json", cwd=folder)
        verdicts = {row["rung"]: row["verdict"] for row in json.loads(report)["rungs"]}
        assert verdicts["cpu"] == verdicts["cython-scalar"] == verdicts["interpreter"] == "ok"


def assert_the_course_runs(folder):
    """These two assignments need the package's data: an example module, and a driver."""
    attnladder, work = folder / "venv/bin/attnladder", folder / "course/assignments"
    run(folder / "venv/bin/pip", "install", "psutil", cwd=folder)
    run(attnladder, "course", "course", cwd=folder)
    for written, sources in (
        (work, [*ASSIGNMENTS.glob("handouts/*.*"), *ASSIGNMENTS.glob("starters/*.*")]),
        (folder / "course/notebooks", ROOT.glob("tutorials/notebooks/*.ipynb")),
    ):
        assert {path.name for path in written.iterdir()} == {path.name for path in sources}
    for file in "interpreter_ops.py", "virtual_mfma.hip":
        shutil.copy(ASSIGNMENTS / "solutions" / file, work)
    due = "interpreter_ops,virtual_mfma"
    graded = run(attnladder, "grade", "course", "--assignment", due, cwd=folder)
    assert graded.endswith("in all: 20 of 20 points\n")


def test_a_wheel_built_from_the_sdist(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as archive:
        assert not any(member.issym() for member in archive)
        files = [member for member in archive if member.isfile()]
        assert_holds_no_answer({file.name: archive.extractfile(file).read() for file in files})
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert len(names) == len(set(names))
    assert source_files() - set(names) == set()
    assert f"attnladder-{__version__}.dist-info/licenses/LICENSE" in names
    assert_installs(wheel, tmp_path)
    assert_it_needs_no_compiler(tmp_path)
    assert_the_course_runs(tmp_path)


def test_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    assert_installs(f"git+{ROOT.as_uri()}", tmp_path)
