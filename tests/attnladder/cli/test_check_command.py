import json
import subprocess
import sys

import pytest

KERNELS = """
import attnladder as al

def top_left(q, k, v, causal=False, past_len=None):
    print("[bold]noise")
    return al.attention(q, k, v, causal=causal, past_len=0)
"""
SMALL = (
    "--limit",
    "max_keys=70",
    "--limit",
    "head_sizes=16,32",
    "--limit",
    "max_queries=9",
    "--limit",
    "max_batch=3",
)


@pytest.fixture
def check(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("raise RuntimeError('no GPU')")
    (tmp_path / "script.py").write_text("raise SystemExit(0)")

    def run(*arguments):
        command = [sys.executable, "-m", "attnladder", "check", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_failure_is_reported_saved_and_replayed(check):
    ran = check("kernels:top_left", "--features", "causal", "--json", "--save", "case.npz", *SMALL)
    assert ran.returncode == 1
    assert json.loads(ran.stdout)["failures"][0]["mistake"] == "causal_top_left"
    replayed = check("kernels.py:top_left", "--replay", "case.npz")
    assert (replayed.returncode, replayed.stdout[:20]) == (1, "FAILED 1 of 1 probes")
    assert check("attnladder:attention", "--replay", "case.npz").returncode == 0


def test_a_kernel_of_another_signature_passes(check):
    target = "attnladder:adapters.flash_attn_func"
    options = "--signature", "flash_attn_func", "--features", "all", "--precision", "probs=f32"
    ran = check(target, "--dtype", "bf16", *options, *SMALL)
    assert (ran.returncode, ran.stdout[:6]) == (0, "passed")


def test_a_shape_comes_first_and_a_run_that_is_cut_short_fails_only_if_strict(check):
    own = "--features", "causal", "--shape", "queries=2,keys=9,dim=24", "--fail-fast", "--isolate"
    ran = check("kernels:top_left", *own, "--limit", "head_sizes=24x24", "--json")
    assert json.loads(ran.stdout)["failures"][0]["probes"] == ["shape-1x1x1x2x9x24-causal"]
    ran = check("attnladder:attention", "--budget", "0", "--strict")
    assert (ran.returncode, ran.stdout[:12]) == (1, "UNDETERMINED")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kernels"], "is not MODULE:FUNCTION"),
        (["broken:kernel"], "cannot import broken: RuntimeError: no GPU"),
        (["kernels:other"], "kernels has no 'other'"),
        (["kernels:top_left", "--limit", "heads=2"], "no 'heads'; choose from head_sizes"),
        (["script:kernel"], "cannot import script: SystemExit"),
        (["kernels:top_left", "--save", "missing/case.npz"], "there is no folder missing"),
        (["kernels:top_left", "--precision", "[ort]"], "'[ort]'; for this Q the presets are"),
        (["kernels:top_left", "--replay", "kernels.py"], "cannot be read"),
    ],
)
def test_bad_input_gives_a_message_and_status_2(check, arguments, message):
    ran = check(*arguments)
    assert ran.returncode == 2
    assert message in ran.stderr
    assert "Traceback" not in ran.stderr
