"""`attnladder compare` and `attnladder bisect`, and inputs as `iree-run-module` spells them."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

import attnladder as al
from attnladder import cli
from attnladder.judging import dumps
from support import peer, shared_file

FOR_CPU = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["attnladder", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        out, err = capsys.readouterr()
        assert exited.value.code == status, out + err
        return json.loads(out) if "--json" in words else out + err

    return run


def sample(name):
    arrays = np.load(shared_file(f"cases/ir/{name.split('.')[0]}.npz"))
    return shared_file(f"cases/ir/{name}.mlir"), arrays


def compared(command, name, out, status=0):
    file, arrays = sample(name)
    np.save("out.npy", out)
    words = ["compare", file, "--inputs", arrays.fid.name, "--actual", "@out.npy", "--json"]
    return command(*words, status=status)["results"][0]


@pytest.mark.parametrize(
    ("name", "bound", "error"),
    [
        ("jax_dpa_causal_gqa.stablehlo", "derived", 1e-3),
        ("sdpa_gqa_f16.torch", "derived", 5e-2),
        ("flex_causal.torch.input", "derived", 1e-3),
        ("complex_rope.torch.input", "estimated", 1e-3),
        ("hf_llama_sdpa.torch", "estimated", 1e-3),
    ],
)
def test_the_frameworks_result_passes_and_one_wrong_element_fails(command, name, bound, error):
    out = sample(name)[1]["out0"].copy()
    found = compared(command, name, out)
    assert (found["verdict"], found["bound"]) == ("pass", bound)
    out.flat[77] += error
    assert compared(command, name, out, status=1)["verdict"] == "fail"
    out.flat[77] = np.nan
    assert compared(command, name, out, status=1)["verdict"] == "fail"


def test_a_failure_is_diagnosed(command):
    q, k, v = (sample("sdpa.torch")[1][f"arg{index}"] for index in range(3))
    found = compared(command, "sdpa.torch", al.attention(q, k, v, scale=1), status=1)
    assert "scale" in found["diagnosis"][-1]
    out = al.attention(q, k, v)
    out[:, 2] *= 2
    assert "only in head 2 of 4" in compared(command, "sdpa.torch", out, status=1)["diagnosis"][0]


def test_a_padded_row_is_undetermined(command):
    file, arrays = sample("padrow_f32")
    np.save("out.npy", arrays["out0"])
    words = "compare", file, "--inputs", arrays.fid.name, "--actual", "@out.npy"
    assert "out0: undetermined" in command(*words)
    command(*words, "--strict", status=1)


RESIDUAL = """func.func @f(%q: T, %k: T, %v: T) -> T {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %zero = torch.constant.float 0.0
  %one = torch.constant.int 1
  %a = torch.aten.scaled_dot_product_attention %q, %k, %v, %none, %zero, %no, %none, %no
    : T, T, T, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> T
  %y = torch.aten.add.Tensor %a, %v, %one : T, T, !torch.int -> T
  return %y : T
}
""".replace(" T", " !torch.vtensor<[1,2,8,16],f16>")


@pytest.mark.parametrize(("size", "verdict"), [(1, "pass"), (1e-3, "undetermined")])
def test_a_model_passes_only_if_its_scores_matter(command, tmp_path, size, verdict):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 8, 16)).astype(np.float16)
    (tmp_path / "f.mlir").write_text(RESIDUAL)
    np.savez("in.npz", arg0=size * q, arg1=k, arg2=v)
    np.save("out.npy", al.attention(size * q, k, v) + v)
    said = command("compare", "f.mlir", "--inputs", "in.npz", "--actual", "@out.npy")
    assert f"out0: {verdict}" in said
    assert ("ignored Q and K" in said) == (verdict == "undetermined")


SUM = """func.func @f(%a: tensor<2x2xbf16>, %b: tensor<2x2xbf16>) -> tensor<2x2xbf16> {
  %c = arith.addf %a, %b : tensor<2x2xbf16>
  return %c : tensor<2x2xbf16>
}
"""


@pytest.mark.parametrize("a", ["@a.npy", "2x2xbf16=@a.bin", "2x2xf32=[1 2][3 4]", "2x2xi8=1,2,3,4"])
def test_the_spellings_of_an_array(command, tmp_path, a):
    array = np.array([[1, 2], [3, 4]]).astype("bfloat16")
    np.save("a.npy", array)
    array.tofile("a.bin")
    (tmp_path / "f.mlir").write_text(SUM)
    given = "f.mlir", "--input", a, "--input=2x2xbf16=0.5"
    assert "[[1.5 2.5]\n [3.5 4.5]]" in command("run", *given)
    assert "pass" in command("compare", *given, "--actual", "2x2xf32=1.5 2.5 3.5 4.5")


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ("2x2xf32=1 2 3", "one number or 4"),
        ("2x2xf32=one", "could not convert"),
        ("2x2xf16=1e9", "does not fit"),
        ("2x2xf32=@f.mlir", "exactly 16 bytes"),
        ("@f.mlir", "cannot be read as an .npy"),
        ("out.npy", "spell an array as"),
        ("4xf32=1", "has shape 4"),
        ("999999999x999999999xf32=1", "memory"),
    ],
)
def test_a_bad_array_is_refused(command, tmp_path, actual, message):
    (tmp_path / "f.mlir").write_text(SUM)
    inputs = ["--input=2x2xbf16=1"] * 2
    assert message in command("compare", "f.mlir", *inputs, "--actual", actual, status=2)


def bisected(command, tmp_path, status, **texts):
    banner = "// -----// IR Dump After {} (a-pass) //----- //\n"
    (tmp_path / "dump").write_text("".join(banner.format(name) + x for name, x in texts.items()))
    return command("bisect", "dump", "--json", status=status)


def test_bisect_names_the_pass_or_the_narrowest_range(command, tmp_path):
    tiny = al.load("tiny")
    tiled = tiny.opt("to-online", "tile{block_kv=8}")
    right = {"A": str(tiny), "B": str(tiled), "C": str(tiled.opt("decompose"))}
    wrong, unknown = (right["C"].replace("arith.divf", op) for op in ("arith.mulf", "other.div"))

    report = bisected(command, tmp_path, 0, **right)
    assert (report["verdict"], report["first_wrong"], report["checked"]) == ("pass", None, 2)
    assert bisected(command, tmp_path, 1, **right, D=wrong, E=wrong)["first_wrong"] == "D"

    report = bisected(command, tmp_path, 1, **right, D=unknown, E=unknown, F=wrong, G=wrong)
    assert (report["first_wrong"], report["last_right"]["name"]) == (None, "C")
    assert [each["name"] for each in report["suspects"]] == ["D", "E", "F"]
    assert "one of 3 passes" in command("bisect", "dump", status=1)

    report = bisected(command, tmp_path, 0, **right, D=unknown)
    assert (report["verdict"], report["gaps"][0]["reason"]) == (
        "undetermined",
        "unknown op other.div",
    )


def test_bisect_says_if_the_compiler_failed(command, tmp_path):
    tiny = str(al.load("tiny"))
    report = bisected(command, tmp_path, 0, A=tiny, B=tiny, **{"C Failed": tiny})
    assert (report["verdict"], report["failed"]["name"]) == ("undetermined", "C")
    assert "failed in C" in command("bisect", "dump")


def test_a_file_that_is_no_dump_is_refused(command, tmp_path):
    (tmp_path / "f.mlir").write_text(SUM)
    assert "--mlir-print-ir-after-all" in command("bisect", "f.mlir", status=2)


def test_a_dump_is_read_a_pass_at_a_time_and_one_that_is_too_long_is_cut(monkeypatch):
    monkeypatch.setattr(dumps, "MAX_CHARACTERS", 100)
    banner = b"// -----// IR Dump After A (a) //----- //\n"
    stream = io.BytesIO(banner + b"short\n" + banner + b"long\n" * 1000)
    passes = dumps.snapshots(stream)
    assert next(passes)[3:5] == ("short\n", True)
    assert stream.tell() < 100
    assert next(passes)[3:5] == ("long\n" * 20, False)


@pytest.mark.slow
def test_irees_miscompile_of_flex_attention_is_judged_and_found(command, tmp_path):
    compiler = peer("iree.compiler.tools.binaries").find_tool("iree-compile")
    file, arrays = sample("flex_causal.torch")
    flags = [*FOR_CPU, "--mlir-print-ir-after-all", "--mlir-disable-threading", "-o", "f.vmfb"]
    with open("dump", "w") as dump:
        subprocess.run([compiler, file, *flags], stderr=dump, check=True)
    module = peer("iree.runtime").load_vm_flatbuffer_file("f.vmfb", driver="local-sync")
    out = module.main(*(arrays[f"arg{index}"] for index in range(3))).to_host()
    assert compared(command, "flex_causal.torch", out, status=1)["verdict"] == "fail"
    report = command("bisect", "dump", "--json", status=1)
    assert report["first_wrong"] == "TileAndDistributeToWorkgroupsUsingForallOpPass"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdpa_gqa_f16.torch", "sinks.torch.input", "jax_dpa.stablehlo"])
def test_iree_compiles_what_opt_prints_and_its_result_passes(command, name):
    file, arrays = sample(name)
    program = al.load(file)
    binary = peer("iree.compiler").compile_str(str(program), extra_args=FOR_CPU)
    module = peer("iree.runtime").load_vm_flatbuffer(binary, driver="local-sync")
    types = [value.type.dtype for value in program.function.body.arguments]
    out = module[program.name](*(arrays[f"arg{at}"].astype(x) for at, x in enumerate(types)))
    assert compared(command, name, out.to_host())["verdict"] == "pass"
