"""The examples in the docs run, their links lead somewhere, and their lists are whole."""

import re
import runpy

import pytest

from attnladder.reference.ir.modules.function_parser import KINDS
from attnladder.reference.ir.modules.reader import KNOWN_OPS
from attnladder.rungs import RUNGS
from support import ROOT, peer

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{x}.md" for x in ("ir", "passes", "fp8", "caches", "backward", "gpu", "emulator")),
        "docs/gradients.md",
    ],
)
def test_examples_run(page):
    run_examples(page)


@pytest.mark.slow
def test_the_oracles_example_prints_what_its_page_shows(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # it saves a case
    run_examples("docs/oracle.md")
    shown = re.search(r"```text\n(.*?)```", (ROOT / "docs/oracle.md").read_text(), re.DOTALL)[1]
    assert capsys.readouterr().out.startswith(shown[: shown.index("    out[")])


@pytest.mark.slow
def test_pytorch_passes_in_the_adapters_example(capsys):
    peer("torch")
    run_examples("docs/adapters.md")
    assert capsys.readouterr().out.startswith("passed")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
def test_a_triton_kernel_and_a_cuda_file_pass_check(capsys, tmp_path):
    peer("triton")
    peer("nvidia.cu13")
    page = (ROOT / "docs/own-kernels.md").read_text()
    script = tmp_path / "example.py"  # Triton reads a kernel's source from its file
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    runpy.run_path(str(script))
    assert len(re.findall("^passed", capsys.readouterr().out, re.MULTILINE)) == 2


def test_the_generated_parts_are_up_to_date():
    update = runpy.run_path(str(ROOT / "docs/update.py"))
    texts = {page.name: page.read_text() for page in update["PAGES"]}
    for part in "attention", "options", "signatures":
        assert f"<!-- generated: {part} -->" in texts["reference.md"]
    stale = [name for name, text in texts.items() if update["updated"](text) != text]
    assert not stale, "run `python docs/update.py`"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    without_code = re.sub(r"`[^`\n]*`", "code", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("page", "row"),
    [("README.md", r"^(\S+) .* ok$"), ("docs/architecture.md", r"^\| `([a-z0-9-]+)` \|")],
)
def test_a_table_of_the_rungs_has_them_all(page, row):
    listed = re.findall(row, (ROOT / page).read_text(), re.MULTILINE)
    assert [name for name in listed if name != "interpreter"] == list(RUNGS)


def test_the_page_of_ops_lists_those_that_we_know():
    rows = re.findall(
        r"^\| `([\w.]+)` \| (.*) \|$", (ROOT / "docs/ops.md").read_text(), re.MULTILINE
    )
    listed = [f"{dialect}.{name}" for dialect, row in rows for name in re.findall("`(.+?)`", row)]
    assert sorted(listed) == sorted([*KNOWN_OPS, *KINDS])
