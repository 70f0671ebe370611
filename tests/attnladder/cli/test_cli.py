"""The command line, as a user meets it."""

import dataclasses
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import attnladder as al
from attnladder.cli import main
from attnladder.climb import fitting
from attnladder.reference.core import files
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.fused import fused_call
from attnladder.reference.ir.lifting import lift_attention
from attnladder.reference.ir.modules.reader import examples
from attnladder.rungs import RUNGS
from support.modules import Module


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*words, stdin=""):
        monkeypatch.setattr(sys, "argv", ["attnladder", *words])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return call


def save_inputs(**changes):
    arrays = {f"arg{i}": x for i, x in enumerate(al.load("prefix_cache").random_inputs())} | changes
    np.savez("in.npz", **arrays)
    return arrays.values()


def verdicts(out):
    return {row["rung"]: row["verdict"] for row in json.loads(out)["rungs"]}


def test_climb_prints_what_it_found_and_a_row_a_rung(cli):
    status, out, _ = cli("climb", "prefix_cache")
    assert status == 0
    for fact in "Q 8, K 2, V 2", "6 queries, 24 keys", "V f16 -> f16", "causal, past_len":
        assert fact in out
    rows = [line.split() for line in out.splitlines() if line.rstrip().endswith("ok")]
    assert [row[0] for row in rows] == ["exact", "interpreter", *list(RUNGS)[1:]]
    assert all(("ms" in row) != ("emulator" in row) for row in rows)
    assert "quantised to its own format" in out


def test_climb_reads_standard_input_and_writes_json(cli):
    status, out, _ = cli("climb", "-", "--json", "--dims", "3,70,70", stdin=examples()["fp8_cache"])
    report = json.loads(out)
    assert (status, report["ok"]) == (0, True)
    assert {"keys": 70, "k_heads": 2, "k_dtype": "e4m3fn"}.items() <= report["attentions"][
        0
    ].items()
    assert [row["below"] for row in report["rungs"][:4]] == [None, "exact", "interpreter", "online"]


@pytest.mark.slow
def test_the_large_example_climbs(cli):
    assert set(verdicts(cli("climb", "prefill", "--json")[1]).values()) == {"ok"}


def test_a_slightly_wrong_rung_fails(cli, monkeypatch):
    right = RUNGS["online"]

    def wrong_scale(problem):
        problem.scale *= 1.004
        try:
            return right.run(problem)
        finally:
            problem.scale /= 1.004

    monkeypatch.setitem(RUNGS, "online", dataclasses.replace(right, run=wrong_scale))
    status, out, _ = cli("climb", "prefix_cache")
    assert status == 1
    assert "online against float64: out[" in out


def test_quantising_is_reported_apart_from_the_kernels_error(cli):
    rows = {row["rung"]: row for row in json.loads(cli("climb", "fp8_cache", "--json")[1])["rungs"]}
    assert rows["hip-mfma"]["quantisation_error"] is None
    assert rows["hip-vmfma-fp8"]["quantisation_error"] > 0.01
    assert rows["hip-vmfma-fp8"]["against_below"]["max_error"] < 1e-3  # on the same FP8 inputs


@pytest.mark.parametrize(("most", "verdict"), [(5, "ok"), (1, "skipped")])
def test_a_large_problem_is_sampled_or_skipped_in_the_emulator(cli, monkeypatch, most, verdict):
    monkeypatch.setattr(fitting, "MOST_TILES", most)
    status, out, _ = cli("climb", "fp8_cache", "--dims", "200,70,70", "--json")
    assert (status, verdicts(out)["gpu-simt"], verdicts(out)["hip-mfma-fp8"]) == (
        0,
        verdict,
        verdict,
    )
    assert ("the last 128 rows" in out) == (verdict == "ok")


def test_a_sample_keeps_its_rows_positions(cli, monkeypatch):
    monkeypatch.setattr(fitting, "MOST_TILES", 1)
    monkeypatch.setattr(fitting, "SAMPLE_ROWS", 2)
    assert set(verdicts(cli("climb", "prefix_cache", "--json")[1]).values()) == {"ok"}


def test_a_module_that_overflows_fails_alone(cli):
    save_inputs(arg0=np.full((1, 8, 6, 64), 200), arg1=np.full((1, 2, 24, 64), 200))
    status, out, _ = cli("climb", "prefix_cache", "--inputs", "in.npz", "--json", "--top", "online")
    # Logits of 320,000 leave f32 too few digits for the kernel's row to be decided.
    expected = {"exact": "ok", "interpreter": "FAIL", "online": "undetermined"}
    assert (status, verdicts(out)) == (1, expected)
    assert "own types overflow" in out


def test_climb_goes_on_without_a_compiler_that_works(tmp_path):
    environment = {**os.environ, "CXX": "false", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "attnladder", "climb", "prefix_cache", "--json"]
    found = verdicts(subprocess.check_output(command, env=environment))
    assert (found["cpu"], found["gpu-simt"]) == ("ok", "skipped")


def test_strict_takes_only_a_pass(cli):
    m = Module()
    q, k, v = (m.arg((4, 4), "f32") for _ in range(3))
    not_lifted = m.text(m.dot(m.softmax(m.op("abs", m.dot(q, k))), v))
    status, out, _ = cli("climb", "-", "--json", stdin=not_lifted)
    assert (status, json.loads(out)["verdict"]) == (0, "undetermined")
    assert set(verdicts(out).values()) == {"undetermined", "skipped"}
    status, out, _ = cli("climb", "-", "--strict", stdin=not_lifted)
    assert status == 1
    assert "exact, interpreter undetermined: no attention was lifted" in out
    assert cli("climb", "tiny", "--strict", "--top", "cpu")[0] == 0


@pytest.mark.parametrize("rungs", [["exact"], ["exact", "interpreter"]])
def test_a_climb_can_stop_at_any_row(cli, rungs):
    status, out, _ = cli("climb", "tiny", "--json", "--top", rungs[-1])
    assert (status, verdicts(out)) == (0, dict.fromkeys(rungs, "ok"))


@pytest.mark.parametrize("bug", [TypeError, ValueError, KeyError, AttributeError])
@pytest.mark.parametrize("part", ["verify", "evaluate", "operand_axes"])
def test_a_bug_of_ours_is_a_traceback(cli, monkeypatch, part, bug):
    """These three run in the parser, in the interpreter and in `lift-attention`."""

    def broken(*arguments):
        raise bug("a bug")

    monkeypatch.setitem(
        OPS, "migraphx.dot", dataclasses.replace(OPS["migraphx.dot"], **{part: broken})
    )
    with pytest.raises(bug, match="a bug") as raised:
        cli("run", "prefix_cache", "--rung", "interpreter")
    assert raised.type is bug


def test_a_bug_in_matching_is_not_taken_for_an_obstacle(monkeypatch):
    monkeypatch.setattr(lift_attention, "fuse_products", lambda *arguments: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        al.load("prefix_cache").opt("lift-attention")


def test_a_wrong_lift_fails(cli, monkeypatch):
    monkeypatch.setattr(fused_call, "mask_options", lambda *args: {})
    status, out, _ = cli("climb", "prefix_cache", "--json")
    assert (status, verdicts(out)["exact"], verdicts(out)["cpu"]) == (1, "FAIL", "FAIL")


def test_climb_shows_a_modules_config(cli):
    out = cli("climb", "fp8_mfma", "--top", "online")[1]
    assert "PV VMFMA_F32_16x16x32_F8E4M3FNUZ, block_q 64, block_kv 64" in out
    assert out.split()[-2:] == ["tiles", "ok"]


def test_a_check_of_the_modules_own_that_fails_is_reported(cli):
    text = """func.func @f() {
      %x = util.unfoldable_constant dense<1.0> : tensor<2xf32>
      check.expect_almost_eq_const(%x, dense<2.0> : tensor<2xf32>) : tensor<2xf32>
      return
    }"""
    status, out, err = cli("run", "-", stdin=text)
    assert (status, out) == (1, "out0: 2 f32\n[1. 1.]\n")
    assert "check failed: <stdin>:3:" in err
    assert "own checks fails" in cli("climb", "-", stdin=text)[1]


def test_empty_rows_are_reported_apart(cli):
    save_inputs(arg3=[-1])
    status, out, _ = cli("climb", "prefix_cache", "--inputs", "in.npz")
    assert status == 0
    assert "8 of 48 rows see no key" in out


@pytest.mark.parametrize(("key", "status", "message"), [(23, 0, "hidden keys"), (0, 1, "hold NaN")])
def test_nan_in_the_cache(cli, key, status, message):
    v = np.ones((1, 2, 24, 64))
    v[0, 0, key] = np.nan
    save_inputs(arg2=v, arg3=[3])
    found, out, _ = cli("climb", "prefix_cache", "--inputs", "in.npz")
    assert found == status
    assert message in out


def test_run_writes_the_results(cli):
    expected = al.load("prefix_cache").run(*save_inputs(), rung="online")
    words = "run", "prefix_cache", "--rung", "online", "--inputs", "in.npz", "--output", "out.npz"
    assert cli(*words) == (0, "out0: 1x8x6x64 f16\n", "")
    np.testing.assert_array_equal(files.load_arrays("out.npz")["out0"], expected[0], strict=True)


def test_run_warns_of_rows_that_the_modules_own_rounding_swallows(cli):
    m = Module()
    q, k, v, bias = (m.arg((4, 4), "f16") for _ in range(4))
    text = m.text(m.dot(m.softmax(m.op("add", m.dot(q, k), bias)), v))
    padding = np.zeros((4, 4))
    padding[2] = -65504
    np.savez("in.npz", arg0=np.eye(4), arg1=np.eye(4), arg2=np.eye(4), arg3=padding)
    status, _, err = cli("run", "-", "--inputs", "in.npz", stdin=text)
    assert status == 0
    assert err.startswith("warning: <stdin>:")
    assert err.endswith("They are queries 2 of batch 0, head 0.\n")


def test_a_failed_write_leaves_the_old_file(cli, monkeypatch, tmp_path):
    def fill_the_disk(path, **arrays):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    (tmp_path / "out.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    assert cli("run", "prefix_cache", "--output", "out.npz")[0] == 2
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("out.npz", b"old")]


def test_bf16_is_saved_as_float32(tmp_path):
    files.save_arrays(tmp_path / "x", {"x": np.ones(2, "bfloat16"), "y": np.ones(2, "float16")})
    assert [x.dtype for x in files.load_arrays(tmp_path / "x").values()] == ["float32", "float16"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("climb missing.mlir", "missing.mlir is not a file, nor an example: fp8_cache"),
        ("climb .", ". is not a file"),
        ("climb cut.mlir", "cut.mlir:9:"),
        ("climb -", "<stdin>:1:1: there is no function"),
        ("climb fp8_cache --dims many", "--dims is 'many'"),
        ("climb fp8_cache --dims 100000000000", "too large for memory"),
        ("climb prefix_cache --inputs cut.mlir", "cannot be read as an .npz"),
        ("climb prefix_cache --inputs pickled.npz", "cannot be read as an .npz"),
        ("climb prefix_cache --inputs none.npz", "No such file"),
        ("climb fp8_cache --inputs in.npz", "takes arg0, arg1, arg2, but in.npz holds"),
        ("climb tiny --top auto", "choose from exact, interpreter, online"),
        ("climb fp8_cache --dims 1,2", "dims gives 2 sizes"),
        ("climb fp8_cache --dims -1", "cannot be negative"),
        ("run fp8_cache --dims 3,4,5", "has size"),
        ("run fp8_cache --dims " + "9" * 30, "too large"),
        ("opt fp8_cache --bytes --dims " + "9" * 30, "too large"),
        ("run prefix_cache --rung [bold]x", "no rung '[bold]x'"),
        ("run prefix_cache --output no/out.npz", "does not exist"),
        ("run prefix_cache --inputs in.npz --output in.npz", "would overwrite"),
        ("run prefix_cache --func nope", "it has: prefix_cache"),
    ],
)
def test_bad_input_gets_a_message_and_status_2(cli, tmp_path, words, message):
    save_inputs()
    np.savez("pickled.npz", arg0=np.array([{}]))
    (tmp_path / "cut.mlir").write_text(
        "".join(examples()["prefix_cache"].splitlines(True)[:9])[:-30]
    )
    status, out, err = cli(*words.split())
    assert (status, out) == (2, "")
    assert message in err


def test_rungs_lists_the_ladder(cli):
    rows = {row["rung"]: row for row in json.loads(cli("rungs", "--json")[1])}
    assert set(rows) == {"interpreter", *RUNGS}
    assert (rows["hip-mfma"]["where"] == "emulator") == bool(rows["hip-mfma"]["missing"])


def test_importing_loads_no_extra():
    script = "import sys, attnladder; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "jax", "cupy", "onnx", "matplotlib", "pytest", "typer"} & set(loaded)
