"""Each way of installing gives a working `attnladder`, away from the checkout."""

import json
import subprocess
import sys
import tarfile
import zipfile

import pytest

from support import ROOT, missing

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_installs(requirement, folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", requirement, cwd=folder)
    for example in "prefix_cache", "fp8_cache":
        report = run(folder / "venv/bin/attnladder", "climb", example, "--json", cwd=folder)
        verdicts = {row["rung"]: row["verdict"] for row in json.loads(report)["rungs"]}
        assert verdicts["cpu"] == verdicts["cython-scalar"] == verdicts["interpreter"] == "ok"


def test_a_wheel_built_from_the_sdist(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as archive:
        assert not any(member.issym() for member in archive)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert len(names) == len(set(names))
    assert {"attnladder/py.typed", "attnladder/plots/__init__.py"} <= set(names)
    assert_installs(wheel, tmp_path)


def test_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    assert_installs(f"git+{ROOT.as_uri()}", tmp_path)
