"""Every notebook runs from a student's folder, and prints what its prose says that it does."""

import json
import posixpath
import re
import subprocess
import sys

import pytest

from attnladder.tutorials.handing_out import course_files, first_cell, hand_out
from attnladder.tutorials.images import named_images
from attnladder.tutorials.running import NOTEBOOKS, execute
from support import ROOT, peer

every_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)

# What a check prints once it has taken a few seconds, which depends on the machine.
PROGRESS = r"attnladder: (probe \d+ of \d+: |the probes are done).*\n"

NEEDS = {"10": ["nvidia.cu13"], "12": ["triton"], "14": ["mpi4py"]}

# What the prose relies on, by notebook: patterns, in the order in which they are printed.
CLAIMS = {
    1: [
        r"strides \[8, 1\]\n.*\[1, 8\]\n.*\[0, 8, 1\]",
        "NumPy: True",
        "cannot be multiplied",
        r"\[12 13 14 15 16 17\]",
        r"interpreter .* [1-9]\.\de-04\ncpu .* [1-9]\.\de-04",
    ],
    2: [
        r"changed: \[ 8  9 10 11\]",
        "prefill: True",
        r"past_len = 0: .* by [1-9]",
        r"past_len = 8: .* by 0\.00",
        "causal needs past_len",
        "tokens: 4\n.*fork:  4",
    ],
    3: ["nan", r"online: +(\[.*\])\nall at once: \1", r"mean is off by 0\.[1-9]", "ours: True"],
    4: [
        "copied: 102,400",
        "'nhd'.*\n.*copied: 0\nthe same result: True",
        r"#q_map .* -> \(b0, b1, m0, m1, d\)>\n#k_map .* -> \(b0, n, b1, d\)>",
        "%scaled_q +mulf\n%scores +mulf, addf\n(.*\n)+%new_acc +mulf, addf\n%attention +divf",
        "%scores +MFMA.*\n(.* -\n)+%new_acc +VMFMA",
    ],
    5: ["Python: ", "NumPy: ", "exp in vectors: ", "the rung cpu: ", "Skipped: "],
    6: [
        "differ at: {'0x7f': nan, '0xff': nan}",
        r"(near .* scaled one by 2\.[6-9]%\n){3}",
        r"off by 5\.\d%",
        "same scores: True",
        "times 256: within the bound\nP times 1: .* out of bounds",
    ],
    7: [
        "asked for 2,113,536",
        "missing barrier: .* writes .* which thread 0 read",
        "missing barrier: .* reads .* which thread 0 wrote",
        r"32 floats: [1-9].*\n.*33 floats: 0 ",
        r"5 shuffles leave \[(31\s*){32}\]",
    ],
    8: [
        "(. is the same: True\n){3}False",
        "right: True\n384 of 512 values changed lane\nTrue",
        "agrees: True",
        r"hip-mfma-fp8 +32 shuffles, ({.*})\nhip-vmfma-fp8 +16 shuffles, \1",
    ],
    9: [
        "16 keys pass: sound\n",
        "262144 keys pass: sound, drops a key, returns zeros",
        r"False\nsound, with that large V: 0\..*\n.*1024: [1-9].*\n.*65536: 0\.",
        "True\nFAILED",
        "past_len is ignored",
        "tiled, not repeated",
        "it passes with ordinary random Q and K",
    ],
    10: [
        "tiling is right. global_bytes_read: 4,202,496 -> 73,728",
        "global_sectors_read: 36,864 -> 6,144",
        r"mma.sync is right. instructions: \d,\d{3},\d{3} -> \d{3},\d{3}\n",
        "bank_conflicts: 14,336 -> 0",
        "barriers: 8 -> 4",
        "barriers: 4 -> 8",
        "more warps: True",
    ],
    11: [
        "(grad_. predicts the change: True\n){3}",
        "the same delta: True\nthe same gradients: True",
        "strip_backward is right\nforgets_delta fails: delta_not_subtracted",
    ],
    12: [
        r"18\.\]",
        r"sm_80 uses \['mma.sync', 'ldmatrix', 'cp.async', 'shfl'\]\nsm_90 uses \['wgmma'",
        "right for 256 keys\nFAILED",
        "it passes: True",
    ],
    13: [
        "padded: 378 scores; packed: 100",
        "(from pages, the same: True\n){3}",
        "merged, the same: True",
        "10 times better: True",
    ],
    14: ["four processes agree", r"stripes are 1\.8\d times"],
    15: [
        r"right: .* to 2\.[0-4]\n.* to 2\.\d\nno mask: .* to 0\.\d",
        "backward is within the bound\nonly_grad_v is caught",
    ],
}


def sources(notebook, kind):
    cells = json.loads(notebook.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]


def add_answers(notebook):
    """After each exercise, run it again with the answer that follows it. Returns their numbers."""
    content = json.loads(notebook.read_bytes())
    cells, numbers = [], []
    for cell, following in zip(content["cells"], [*content["cells"][1:], None], strict=True):
        cells.append(cell)
        check = re.search(r"^with exercise\((\d+)\):.*", "".join(cell["source"]), re.M | re.S)
        if check:
            answer = re.search(r"```python\n(.*?)```", "".join(following["source"]), re.DOTALL)
            cells.append(cell | {"id": f"answer-{check[1]}", "source": answer[1] + check[0]})
            numbers.append(check[1])
    notebook.write_text(json.dumps(content | {"cells": cells}))
    return numbers


def test_they_are_numbered_in_order():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(CLAIMS)


@every_notebook
def test_it_is_stored_without_outputs(notebook):
    for cell in json.loads(notebook.read_bytes())["cells"]:
        assert not cell.get("outputs")
        assert not cell.get("execution_count")


@every_notebook
def test_it_opens_with_a_question_and_ends_with_exercises(notebook):
    first, *rest = sources(notebook, "markdown")
    assert re.match(r"# \d+\. .*\n\n\*\*[^*]*\?\*\*", first)
    assert re.search(r"\*\*Aims\.\*\* .*\*\*Time\.\*\* ", first, re.DOTALL)
    assert re.search(r"arXiv:([\d.]+)\]\(https://arxiv.org/abs/\1\)", first)
    assert [cell for cell in rest if cell.startswith("## ")][-1].startswith("## Exercises")
    assert any("with exercise(" in cell for cell in sources(notebook, "code"))


@every_notebook
def test_its_first_cell_installs_the_package(notebook):
    first = sources(notebook, "code")[0]
    assert first == first_cell(re.search(r"attnladder\[(.*?)\]", first)[1])


@every_notebook
def test_it_imports_only_what_the_reference_page_lists(notebook):
    page = (ROOT / "docs/reference.md").read_text()
    code = "\n".join(sources(notebook, "code"))
    for module, names in re.findall(r"(?m)^from (attnladder\.\S+) import (.*)", code):
        if module != "attnladder.emulator":
            (row,) = (line for line in page.splitlines() if line.startswith(f"| `{module}` |"))
            assert all(f"`{name}`" in row for name in names.split(", "))


def test_every_link_leads_to_a_file_that_students_get():
    files = course_files()
    links = {
        posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
        for name, content in files.items()
        for target in re.findall(r"\]\(([\w./]+\.(?:md|ipynb))\)", content.decode())
    }
    assert links - set(files) == set()
    assert {name for name in files if name.endswith((".md", ".ipynb"))} == links


@pytest.mark.slow
@every_notebook
def test_it_runs(notebook, tmp_path, monkeypatch):
    for name in (
        "jupyterlab",
        "ipywidgets",
        "matplotlib",
        "Cython",
        *NEEDS.get(notebook.name[:2], []),
    ):
        peer(name)
    for empty in "IPYTHONDIR", "HF_HUB_CACHE":  # none of the user's settings, and no model
        monkeypatch.setenv(empty, str(tmp_path / empty))
    hand_out(tmp_path)
    copy = tmp_path / "notebooks" / notebook.name
    exercises = add_answers(copy)
    executed = execute(copy)

    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    complaints = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert re.sub(PROGRESS, "", complaints) == ""
    assert any("image/png" in output.get("data", {}) for output in outputs)
    printed = "".join(each.get("text") or each.data["text/plain"] + "\n" for each in outputs)
    verdicts = re.findall(r"^Exercise (\d+): (.*)", printed, re.MULTILINE)
    assert verdicts == [(n, said) for n in exercises for said in ("not tried yet.", "right.")]
    for claim in CLAIMS[int(notebook.name[:2])]:
        found = re.search(claim, printed)
        assert found, f"{claim!r} is not in:\n{printed}"
        printed = printed[found.end() :]
    assert all((ROOT / "plots/images" / name).exists() for name in named_images(executed))


@pytest.mark.slow
def test_the_book_has_every_page_and_no_solution(tmp_path):
    peer("myst_nb")
    subprocess.run(
        [sys.executable, ROOT / "docs/book.py", tmp_path, "--no-run-notebooks"], check=True
    )
    searched = (tmp_path / "searchindex.js").read_text()
    assert all(page.stem in searched for page in (*NOTEBOOKS, *ROOT.glob("docs/*.md")))
    answer = b"dealt out like cards\n    # solution ends"
    assert answer in (ROOT / "tutorials/assignments/solutions/ring_attention.py").read_bytes()
    assert not any(answer in file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file())


@pytest.mark.slow
def test_the_real_models_cell_runs_if_it_may_download(capsys, monkeypatch):
    peer("transformers")
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads crawl beside other tests
    (cell,) = (each for each in sources(NOTEBOOKS[4], "code") if "DOWNLOAD = False" in each)
    exec("import os, subprocess, sys\n" + cell.replace("DOWNLOAD = False", "DOWNLOAD = True"), {})
    assert "the same greedy tokens" in capsys.readouterr().out
