"""The example in which requests join and leave."""

import runpy
from pathlib import Path

import pytest

import attnladder as al

EXAMPLE = Path(__file__).parents[2] / "examples/continuous_batching.py"
serve = runpy.run_path(str(EXAMPLE))["main"]


@pytest.mark.parametrize("dtype", ["int8", "mxfp4"])
def test_every_step_passes_the_oracle_and_every_page_comes_back(dtype, capsys):
    serve(requests=8, dtype=dtype)
    _, first, *steps, last = capsys.readouterr().out.splitlines()
    assert int(first.split()[0]) > 0  # some had to wait for others to leave
    assert any("48" in step.split("[")[1] and " 1," in step for step in steps)  # a mixed batch
    assert last == "Served 8 requests. 48 of 48 pages are free."


def test_a_wrong_step_is_caught(monkeypatch):
    attend = al.KVCache.attend

    def not_causal(cache, *args, **options):
        return attend(cache, *args, **options, causal=False)

    monkeypatch.setattr(al.KVCache, "attend", not_causal)
    with pytest.raises(AssertionError):
        serve(requests=2)
