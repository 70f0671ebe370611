"""The driver of `make gpu-check`, with stand-ins for the steps that need a GPU."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import gpu_check
from support import ROOT, peer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs GNU timeout")

STAND_INS = """
import os, warnings, pytest
every_rung = pytest.mark.parametrize("rung", ["sound", "faults", "absent"])
warnings.warn("this is no test")

@every_rung
def test_a_full_gpu_is_right(rung):
    if rung == "faults":
        os._exit(139)
    if rung == "absent":
        pytest.skip("it needs another GPU")

def test_that_can_wait():
    pass
"""


def test_it_goes_on_past_a_fault_and_times_only_the_sound_rungs(tmp_path, monkeypatch):
    (tmp_path / "test_stand_ins.py").write_text(STAND_INS)
    real_step = gpu_check.step

    def step(name, deadline, *command):
        if name in ("build", *gpu_check.PRINT_JSON):
            command = sys.executable, "-c", f"print({json.dumps(command)!r})"
        return real_step(name, deadline, *command)

    stand_ins = {"step": step, "ROOT": tmp_path, "ON_DEVICE": "test_stand_ins.py"}
    for name, value in (stand_ins | {"STARTED": time.monotonic()}).items():
        monkeypatch.setattr(gpu_check, name, value)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert gpu_check.main(tmp_path / "results.json")

    results = json.loads((tmp_path / "results.json").read_text())
    failed = [each["name"] for each in results["steps"] if not each["ok"]]
    assert (results["ok"], failed) == (False, ["test_a_full_gpu_is_right[faults]"])
    *_, benchmark, sweep, last = results["steps"]
    assert benchmark["data"][2:-2] == ["attnladder.bench.gpu", "sound"]
    assert (sweep["data"][-3], last["name"]) == ("--sweep", "test_that_can_wait")
    skipped = [each["name"] for each in results["steps"] if each["verdict"] == "skipped"]
    assert skipped == ["test_a_full_gpu_is_right[absent]"]


def test_a_hang_is_ended_and_its_output_kept():
    result = gpu_check.step("hang", 0, "sh", "-c", "echo so far; sleep 600")
    assert (result["ok"], result["output"]) == (False, "so far\n")
    assert result["verdict"] == "out of time"


def test_an_interruption_ends_the_steps_too(tmp_path):
    script = """
import gpu_check, pathlib
gpu_check.steps = lambda *_: gpu_check.in_parallel({"hang": ("sleep", "60")}, 60)
gpu_check.main(pathlib.Path("results.json"))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment) as check:
        while len(children := psutil.Process(check.pid).children(recursive=True)) < 2:
            assert check.poll() is None
            time.sleep(0.05)
        time.sleep(0.2)
        check.send_signal(signal.SIGINT)
        assert check.wait(20) == 128 + signal.SIGINT
    assert not psutil.wait_procs(children[-1:], 20)[1]


def test_a_benchmark_that_is_ended_keeps_its_finished_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "TIMED_BY", 0)
    hangs = "sh", "-c", 'echo [1] >"$1"; sleep 600'  # $0 is --save
    assert gpu_check.timing("benchmark", tmp_path / "results.json", *hangs)["data"] == [1]
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch says why a back end cannot run
def test_the_benchmark_saves_as_it_goes_and_outlives_a_refusal(tmp_path, monkeypatch):
    """It runs on the host's tensors, which cuDNN refuses."""
    torch, saved = peer("torch"), tmp_path / "saved.json"
    from attnladder.bench import gpu

    def does_not_compile(*_, **__):
        raise SyntaxError("a typo")

    def alternate(calls, rounds):
        assert list(json.loads(saved.read_text())["cases"]) == ["first"]
        return dict.fromkeys(calls, (1.0,))

    for name, value in {
        "GPU_RUNGS": {"cuda-mma": SimpleNamespace(why_not_on_device=lambda: None)},
        "device": SimpleNamespace(current=lambda: SimpleNamespace(name="the host")),
        "PREFILL": {"first": None},
        "DECODE": {},
        "BACKWARD": {"second": gpu.Case(1, 2, 2, 20, 20, 64)},
        "prefill": does_not_compile,
        "alternate": alternate,
    }.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(gpu.Case, "arrays", lambda _: list(torch.randn(3, 1, 2, 20, 64).half()))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    results = gpu.measure(["cuda-mma"], save=saved)

    first, second = results["cases"].values()
    assert first == {"the case": {"wrong": "SyntaxError: a typo"}}
    assert list(second["cudnn"]) == ["wrong"]
    assert {"TFLOP/s", "kernel us", "host us", "whole call us"} <= set(second["cuda-mma"])
    assert json.loads(saved.read_text()) == results
    assert gpu.any_is_wrong(results)
