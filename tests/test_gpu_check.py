"""The driver of `make gpu-check`, with stand-ins for the steps that need a GPU."""

import json
import os
import sys
import time

import pytest

import gpu_check

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs GNU timeout")

STAND_INS = """
import os, pytest
every_rung = pytest.mark.parametrize("rung", ["sound", "faults"])

@every_rung
def test_a_full_gpu_is_right(rung):
    if rung == "faults":
        os._exit(139)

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
    assert gpu_check.main(tmp_path / "results.json")

    results = json.loads((tmp_path / "results.json").read_text())
    failed = [each["name"] for each in results["steps"] if not each["ok"]]
    assert (results["ok"], failed) == (False, ["test_a_full_gpu_is_right[faults]"])
    *_, benchmark, sweep, last = results["steps"]
    assert benchmark["data"][2:] == ["attnladder.bench.gpu", "sound"]
    assert (sweep["data"][-1], last["name"]) == ("--sweep", "test_that_can_wait")


def test_a_hang_is_ended_and_its_output_kept():
    result = gpu_check.step("hang", 0, "sh", "-c", "echo so far; sleep 600")
    assert (result["ok"], result["output"]) == (False, "so far\n")
