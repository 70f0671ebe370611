"""The benchmark's bookkeeping. No test here compares speeds."""

import json
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from attnladder.bench import cases, machine, measure, peers, report, timing
from attnladder.bench.command import bench
from attnladder.optimized.cpu.isa import INSTRUCTION_SETS
from attnladder.reference.core.formats import BF16
from attnladder.reference.online import online
from attnladder.reference.problem import Problem
from support import peer
from support.cases import qkv

SMALL = cases.Case("small", 4, 2, 16, 64, 32)
ONE_THREAD = machine.Machine(1, INSTRUCTION_SETS[0])


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(machine, "MULTIPLY_ADD_ROUNDS", 1000)
    monkeypatch.setattr(machine, "READ_BYTES", 1 << 16)


@pytest.fixture
def without_peers(monkeypatch):
    for name in "torch", "onnxruntime":
        monkeypatch.setitem(sys.modules, name, None)


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, ["--rounds", "2", "--threads", "1", *arguments])


@pytest.mark.usefixtures("without_peers")
def test_json_reports_ratios_ceilings_and_missing_peers():
    result = run("--case", "tiny", "--json")
    assert result.exit_code == 0
    (tiny,) = json.loads(result.stdout)["cases"]
    assert set(tiny["seconds"]) == {"cpu", "NumPy"}
    assert set(tiny["speedup"]) == {"NumPy"}
    assert set(tiny["share"]) == set(tiny["ceilings"]) == {"fma", "read"}
    assert set(tiny["missing"]) == {"PyTorch", "PyTorch folded", "ONNX Runtime"}
    assert "1/1 tiny" in result.stderr


@pytest.mark.usefixtures("without_peers")
def test_the_table_says_how_to_get_a_missing_peer():
    output = run("--case", "tiny").stdout
    assert "Ceilings" in output
    assert "attnladder[bench]" in output


@pytest.mark.usefixtures("without_peers")
@pytest.mark.parametrize("culprit", ["cpu", "NumPy"])
def test_a_wrong_contender_is_not_timed_and_fails_the_run(monkeypatch, culprit):
    def wrong(*args, **options):
        return np.full((1, 14, 4, 64), 0.1, np.float32)

    if culprit == "cpu":
        monkeypatch.setattr(measure, "attention", wrong)
    else:
        monkeypatch.setitem(peers.EVERY_PEER, "NumPy", lambda *_: peers.Contender(wrong))
    result = run("--case", "tiny", "--json")
    (tiny,) = json.loads(result.stdout)["cases"]
    assert result.exit_code == 1
    assert list(tiny["wrong"]) == [culprit]
    assert culprit not in tiny["seconds"]
    assert f"WRONG, so not timed: {culprit} on tiny" in run("--case", "tiny").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "nope"], "no case 'nope'"),
        (["--isa", "mmx"], "--isa is 'mmx'"),
        (["--threads", "9999"], "--threads is 9999"),
        (["--plots", f"{__file__}/folder"], "--plots"),
    ],
)
def test_bad_input_is_named(arguments, message):
    error = run(*arguments).exception
    assert isinstance(error, ValueError)
    assert message in str(error)


def test_the_gpu_table_has_the_whole_call_beside_the_kernel(capsys):
    timed = {"kernel us": 12.5, "whole call us": 40.25}
    contenders = {"cuda-mma": timed, "copy": {"GB/s": 3}, "cudnn": {"wrong": "out is NaN"}}
    report.print_gpu_tables({"gpu": "a", "torch": "b", "cudnn": 1, "cases": {"decode": contenders}})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cuda-mma 12.50 40.25" in lines
    assert "WRONG, so not timed: cudnn: out is NaN" in lines


def test_cases_are_chosen_by_name_family_or_suite():
    assert cases.select(["prefill", "main"])[:2] == [cases.PREFILL, cases.SQUARE]
    assert {case.baseline for case in cases.select(["long-decode/"])} == {cases.LONG_DECODE}


@pytest.mark.parametrize(
    "change", [{"page_size": 16}, {"layout": "bshd"}, {"layout": "sliced"}], ids=str
)
def test_a_change_of_storage_keeps_the_numbers(change):
    plain, changed = (cases.build(case).problem() for case in (SMALL, replace(SMALL, **change)))
    for expected, actual in zip(
        *(problem.keys_and_values(0, 3, range(64)) for problem in (plain, changed)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_only_visible_pairs_and_used_keys_count():
    problem = Problem(*qkv(2, 3, 10, 8), window=(1, 0), past_len=0)
    assert cases.flops(problem) == (1 + 2 + 2) * 2 * 4 * 8
    assert cases.bytes_moved(problem) == 4 * (2 * 3 * 8) * 4


def test_contenders_take_turns_and_ratios_are_paired():
    calls = []
    timing.alternate({name: lambda name=name: calls.append(name) for name in "ab"}, 2)
    assert "".join(calls) == "aabb" + "bbaa"
    assert timing.paired_ratio([2, 20, 3], [1, 10, 30]) == 2


def test_a_variant_is_timed_against_its_baseline():
    case = SMALL.against_itself("window", causal=True, window=3)
    measured = measure.against_peers(case, peers.EVERY_PEER, ONE_THREAD, 1, ceilings=False)
    assert list(measured.speedup) == ["small"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"kv_heads": 4}, {"queries": 1}, {"causal": True}, {"causal": True, "queries": 64}],
    ids=str,
)
def test_every_peer_computes_the_same_attention(change):
    peer("torch"), peer("onnxruntime"), peer("onnx")
    case = replace(SMALL, **change)
    measured = measure.against_peers(case, peers.EVERY_PEER, ONE_THREAD, 1, ceilings=False)
    assert not measured.wrong
    assert {"PyTorch", "ONNX Runtime", "NumPy"} <= set(measured.speedup)


@pytest.mark.slow
def test_in_bf16_only_pytorch_may_round_its_probabilities(monkeypatch):
    peer("torch")
    case = replace(SMALL, causal=True, dtype=BF16, kv_dtype=BF16)
    measured = measure.against_peers(case, peers.PYTORCH, ONE_THREAD, 1, ceilings=False)
    assert list(measured.speedup) == list(peers.PYTORCH)

    rounded = online(cases.build(case).problem(), precision=peers.SDPA_PRECISION).out
    monkeypatch.setattr(measure, "attention", lambda *_, **__: rounded)
    measured = measure.against_peers(case, peers.PYTORCH, ONE_THREAD, 1, ceilings=False)
    assert list(measured.wrong) == ["cpu"]


@pytest.mark.slow
@pytest.mark.usefixtures("without_peers")
def test_plots_draws_three_figures(monkeypatch, tmp_path):
    peer("matplotlib")
    monkeypatch.setattr(cases, "LADDER", SMALL)
    monkeypatch.setattr(cases, "TILE_CASES", [SMALL])
    assert run("--case", "tiny", "--plots", str(tmp_path)).exit_code == 0
    names = {path.name for path in tmp_path.iterdir() if path.read_bytes().startswith(b"\x89PNG")}
    assert names == {"rungs.png", "tile-size.png", "roofline.png"}


@pytest.mark.usefixtures("without_peers")
@pytest.mark.parametrize("isa", INSTRUCTION_SETS[:2])
def test_a_backward_pass_is_validated_and_counts_five_products(isa, monkeypatch):
    case, on = replace(SMALL, backward=True), machine.Machine(1, isa)
    measured = measure.backward_against_pytorch(case, on, 1)
    assert (list(measured.seconds), list(measured.missing)) == (["cpu"], ["PyTorch"])
    assert measured.flops == 5 * 2 * 4 * 16 * 64 * 32
    right = measure.attention  # a slightly wrong out and lse spoil the gradients
    monkeypatch.setattr(measure, "attention", lambda *a, **k: [1.01 * x for x in right(*a, **k)])
    assert list(measure.backward_against_pytorch(case, on, 1).wrong) == ["cpu"]


@pytest.mark.slow
def test_pytorch_computes_the_same_gradients():
    peer("torch")
    case = replace(SMALL, queries=64, causal=True, backward=True)
    assert list(measure.backward_against_pytorch(case, ONE_THREAD, 1).speedup) == ["PyTorch"]


def test_each_peer_of_a_packed_batch_has_its_own_column(capsys):
    ratios = {"PyTorch looped": 2.5, "PyTorch padded": 50.0}
    packed = measure.Measurement("packed", 1, 1, {"cpu": 1.0}, ratios)
    report.print_tables({"cases": [packed]}, "a CPU")
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("looped", "padded", "2.50x", "50.0x"))
    assert "itself" not in printed


def test_a_slow_thread_leaves_the_ceilings_work_to_the_others(monkeypatch):
    caller, done, rest_is_done = threading.get_ident(), [], threading.Event()

    def multiply_add(rounds, isa):
        if threading.get_ident() != caller:
            rest_is_done.wait(10)
        done.append((threading.get_ident(), rounds))
        if len(done) >= 2 * machine.PARTS_PER_THREAD - 1:
            rest_is_done.set()

    monkeypatch.setattr(machine, "instruction_sets", SimpleNamespace(multiply_add=multiply_add))
    machine.Machine(2, INSTRUCTION_SETS[0]).multiply_add()
    assert sum(rounds for _, rounds in done) == 2 * machine.MULTIPLY_ADD_ROUNDS
    assert sum(thread != caller for thread, _ in done) <= 1
