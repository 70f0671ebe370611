"""`climb` calls nothing ok that could not have failed, and skips nothing that is broken."""

import errno
import re
from dataclasses import replace

import pytest

import attnladder as al
from attnladder.emulator import CompileError, KernelFault
from attnladder.reference.ir.modules.reader import examples
from attnladder.rungs import RUNGS
from support.lifting import Small, quick_climb


def with_emulated_run(monkeypatch, run):
    rung = replace(RUNGS["online"], name="gpu-simt", below="cpu", run=run, where=lambda: "emulator")
    monkeypatch.setitem(RUNGS, "gpu-simt", rung)


def long_fp8(keys):
    text = re.sub(r"//.*", "", examples()["fp8_mfma"])
    text = re.sub(r"\d+x(\d+)x64x(f8\w+|f16)", r"1x\1x64x\2", text)
    q, k, _ = al.parse(text).function.body.arguments
    text = text.replace(f"x{k.type.shape[1]}x64xf8", f"x{keys}x64xf8")
    return al.parse(text.replace(f"x{q.type.shape[1]}x64x", "x4x64x"))


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_long_fp8_row_fails_as_a_whole_though_each_element_is_within_its_bound(
    monkeypatch, share
):
    right = RUNGS["cpu"]

    def too_small(problem):
        result = right.run(problem)
        return result._replace(out=result.out * share)

    in_fp8 = replace(right, precision=lambda problem: al.Precision().resolve(problem))
    program = long_fp8(32768)
    monkeypatch.setitem(RUNGS, "cpu", in_fp8)
    assert quick_climb(program, program.random_inputs()).rows["cpu"].verdict == "ok"
    monkeypatch.setitem(RUNGS, "cpu", replace(in_fp8, run=too_small))
    row = quick_climb(program, program.random_inputs()).rows["cpu"]
    assert (row.against_float64.ok, row.verdict) == (True, "FAIL")
    assert "as a whole" in row.failure


def test_an_attention_that_is_not_lifted_leaves_every_rung_undetermined():
    m = Small()
    lifted = m.dot(m.softmax(m.scores), m.v)
    not_lifted = m.dot(m.softmax(m.op("abs", m.scores)), m.v)
    program = al.parse(m.text(lifted, not_lifted))
    report = quick_climb(program, program.random_inputs())
    assert len(report.attentions) == 1
    assert {row.verdict for row in report.rows.values()} == {"undetermined"}


@pytest.mark.parametrize(
    ("error", "verdict", "said"),
    [
        (CompileError("In file x:\ncall.cuh:3: error: expected ';'"), "FAIL", "call.cuh:3"),
        (KernelFault("a read out of bounds"), "FAIL", "out of bounds"),
        (OSError(errno.ENOSPC, "No space left", "/cache/a.so"), "skipped", "No space left"),
    ],
)
def test_an_emulated_kernel_that_cannot_run(monkeypatch, error, verdict, said):
    def broken(problem):
        raise error

    with_emulated_run(monkeypatch, broken)
    program = al.load("tiny")
    report = quick_climb(program, program.random_inputs(), top="gpu-simt")
    row = report.rows["gpu-simt"]
    assert (row.verdict, report.ok) == (verdict, verdict != "FAIL")
    assert said in (row.failure or row.skipped)
    assert report.rows["cpu"].verdict == "ok"


@pytest.mark.parametrize("bug", [OSError("undefined symbol"), ValueError("a bug"), TypeError()])
def test_a_bug_in_a_rung_is_no_verdict(monkeypatch, bug):
    def broken(problem):
        raise bug

    with_emulated_run(monkeypatch, broken)
    program = al.load("tiny")
    with pytest.raises(type(bug)) as raised:
        quick_climb(program, program.random_inputs(), top="gpu-simt")
    assert raised.value is bug
