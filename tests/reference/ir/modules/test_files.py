"""Files as people have them: dumps, bug reports, and ops that we do not know."""

import sys

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.modules import reader
from attnladder.reference.ir.modules.reader import examples, read_function
from attnladder.reference.ir.text import type_parser
from support.ir_equality import difference

PREFIX, FP8 = examples()["prefix_cache"], examples()["fp8_cache"]
BANNER = "// -----// IR Dump After Canonicalizer (canonicalize) //----- //\n"
LOWERED = """
llvm.func @f(%a: !llvm.ptr {llvm.align = 16 : i64}) -> i32 {
  llvm.br ^bb1(%a : !llvm.ptr)
^bb1(%b: !llvm.ptr):  // pred: ^bb0
  llvm.return %b : i32
}
"""


def function(body, name="f", result="%x"):
    return f"func.func @{name}(%x: f32) -> f32 {{\n{body}\nreturn {result} : f32\n}}\n"


def adding(number, name="f"):
    body = f"%n = arith.constant {number}.0 : f32\n%y = arith.addf %x, %n : f32"
    return function(body, name, "%y")


def calling(callee, name="main"):
    return function(f"%y = call @{callee}(%x) : (f32) -> f32", name, "%y")


def of_one(text, func=None):
    return al.parse(text, func=func).run(1.0)[0]


def error_of(text, func=None):
    with pytest.raises(al.IRError) as caught:
        al.parse(text, func=func)
    assert type(caught.value) is al.IRError
    return caught.value


SAVED = {
    "windows": "\ufeff" + FP8.replace("\n", "\r\n"),
    "cr": FP8.replace("\n", "\r"),
    "no-break spaces": FP8.replace("  ", "\u00a0\t"),
    "colours": FP8.replace("tensor.dim", "\x1b[1;32mtensor.dim\x1b[0m"),
    "lit": f'// RUN: opt %s | FileCheck %s\n// CHECK: func @f{{{{.*}}}} " {{\n// -----\n{FP8}',
    "fence": f"```mlir\n{FP8}```\n",
    "fence on the last line": f"```mlir\n{FP8.rstrip()}```",
    "IR on the fence's line": "```mlir " + FP8[FP8.index("#") :] + "```",
    "only the closing fence": f"{FP8}```\nThat's all {{",
    "quoted": "> It's this:\n> ```\n> " + FP8.replace("\n", "\n> ") + "```\nWhy?",
    "bug report": (
        "### What happened?\nMy `func.func` crashes :( Run\n~~~sh\n$ opt --x='{' a.mlir\n~~~\n"
        f'on\n```mlir\n{FP8}```\nand you get\n```\na.mlir:3:1: error: "func.func" op {{\n```\n'
    ),
    "aliases in another block": "```\n" + FP8.replace("func.func", "```\nand\n```\nfunc.func"),
    "locations": FP8.replace("\n  %", ' loc(fused<"a">[#loc1, "b.py":1:2 to :9])\n  %').replace(
        ' { loc(fused<"a">[#loc1, "b.py":1:2 to :9])', " {"
    )
    + "loc(#loc1)\n#loc = loc(unknown)\n#loc1 = loc(callsite(#loc at #loc))",
    "modules": FP8.replace(
        "func.func", "module @a attributes {a.b = #x.y<[1]>} {\nbuiltin.module {\nfunc.func"
    )
    + "}}",
    "a separator in a module": FP8.replace("func.func", "module {\n// -----\nfunc.func") + "}",
    "in an executable": FP8.replace(
        "func.func",
        'hal.executable @e { hal.executable.variant @v target(<"a", {b = 1}>) { builtin.module {'
        " func.func",
    )
    + "}}}",
    "other functions": f"{function('what.ever')}{FP8}func.func private @print(%t: tensor<*xf32>)",
    "a dump": f"{BANNER}{FP8}{BANNER}{FP8}{BANNER}{LOWERED}{BANNER}{FP8[:900]}",
    "a broken section": f"module {{ func.func @a( \n// -----\n{FP8}// -----\n]",
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, tmp_path):
    path = tmp_path / "saved.mlir"
    path.write_bytes(SAVED[form].encode())
    assert difference(al.load(path).function, al.parse(FP8).function) is None


def test_other_encodings(tmp_path):
    path = tmp_path / "saved.mlir"
    path.write_text("// café\n" + PREFIX, encoding="latin-1")
    assert al.load(path).name == "prefix_cache"
    path.write_text(PREFIX, encoding="utf-16")
    with pytest.raises(al.IRError, match=r"saved\.mlir:1:1: this is not UTF-8"):
        al.load(path)
    path.write_bytes(b"ML\xefR\x0dMLIR")
    with pytest.raises(al.IRError, match="bytecode"):
        al.load(path)


def test_a_place_in_a_bug_report_counts_the_prose():
    error = error_of("It fails:\r\n\r\n> ```\r\n> func.func @f() { return %y : f32 }\r\n> ```")
    assert (error.line, error.column, error.reason) == (4, 27, "%y is not defined before this use")


def test_choosing_a_function():
    text = function("%y = math.exp %x : f32", "first") + PREFIX + FP8
    assert al.parse(text).name == "prefix_cache"
    assert al.parse(adding(1) + function("%y = math.exp2 %x : f32", "second")).name == "second"
    assert al.parse(text, func="@fp8_cache").name == "fp8_cache"
    with pytest.raises(ValueError, match="no function 'x'; it has: first, prefix_cache, fp8_cache"):
        al.parse(text, func="x")
    assert "no function" in error_of("// nothing\n").reason
    assert "unknown op llvm.func" in error_of(LOWERED).reason


def test_attention_that_we_cannot_run_gives_way_but_invalid_attention_does_not():
    assert al.parse(PREFIX.replace("migraphx.sub", "migraphx.new") + FP8).name == "fp8_cache"
    invalid = PREFIX.replace("sub %logits", "sub %missing") + FP8
    assert "%missing is not defined" in error_of(invalid).reason
    assert al.parse(invalid, func="fp8_cache").name == "fp8_cache"


def test_a_name_that_recurs():
    text = "// -----\n".join(calling("f") + adding(number) for number in (10, 20, 30))
    assert [of_one(text, name) for name in ("main", "main#2", "f#3")] == [11, 21, 31]
    with pytest.raises(ValueError, match="no function 'f#4'"):
        al.parse(text, func="f#4")


def test_a_call_finds_the_nearest_function():
    assert of_one(f"{adding(10)} module {{ {calling('f')} {adding(20)} }}", "main") == 21
    assert of_one(f"{adding(10)}// -----\n{calling('f')}", "main") == 11


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (calling("f"), "@f is not defined"),
        (calling("f") + calling("main", "f"), "@main calls itself"),
        (calling("f") + adding(1).replace("f32", "f16"), "@f takes (f16), not (f32)"),
        (calling("f") + "util.global @f = 1.0 : f32", "@f is not a function"),
        (calling("f") + function("%y = a.b %x : f32", result="%y"), "unknown op a.b"),
    ],
)
def test_bad_calls(text, message):
    assert message in error_of(text, "main").reason


UNKNOWN = [
    "%u = a.b %x : f32",
    "%t = a.b : i8\n%u = unrealized_conversion_cast %t : i8 to f32",
    '%u = "a.b"(%x) <{c = "}"}> ({\n^bb0(%i: f32):\n"a.c"() : () -> ()\n}) : (f32) -> f32',
    "%t, %u = a.b ins(%x : f32)\n  outs(%x : f32) {c.d = [1]}\n  : f32\n  -> f32, f32",
    "%u = a.for %i = %x to %x iter(%j = %x) -> f32 {\n%k = arith.negf %j : f32\na.yield %k\n}",
    "%t:2 = a.b : memref<4xf32, strided<[1], offset: ?>> %u = arith.negf %t#1 : f32",
    "%t = arith.constant 1 : i128\n%u = arith.sitofp %t : i128 to f32",
    "%t = arith.constant dense_resource<__elided__> : tensor<f32>\n"
    "%u = tensor.extract %t[] : tensor<f32>",
    "%c = arith.constant true\n%u = scf.if %c -> f32 {\n%v = a.b : f32\nscf.yield %v : f32\n}"
    " else {\nscf.yield %x : f32\n}",
]


@pytest.mark.parametrize("unknown", UNKNOWN)
def test_what_we_cannot_run_matters_only_if_a_result_needs_it(unknown):
    body = f"{unknown}\n%w = arith.mulf %u, %u : f32\na.print %w\n%y = arith.addf %x, %x : f32"
    assert of_one(function(body, result="%y")) == 2
    error = error_of(function(body, result="%w"))
    assert any(cause in error.reason for cause in ("unknown op", "i128", "not in the text"))
    assert 2 <= error.line <= 2 + unknown.count("\n")


def test_a_function_without_results_needs_what_it_prints():
    text = """func.func private @printMemrefF32(tensor<*xf32>)
    func.func @f(%x: tensor<2xf32>) {
      %good = tensor.cast %x : tensor<2xf32> to tensor<*xf32>
      %bad = a.b %good : tensor<*xf32>
      call @printMemrefF32(%good) : (tensor<*xf32>) -> ()
      a.free %bad : tensor<*xf32>
      return
    }"""
    np.testing.assert_array_equal(al.parse(text).run([1, 2]), [[1, 2]])
    assert "unknown op a.b" in error_of(text.replace("F32(%good", "F32(%bad")).reason
    assert "unknown op a.b" in error_of(text.replace("call @", "a.call @")).reason


@pytest.mark.parametrize(
    ("store", "outside"),
    [
        ("%u = a.b : f32\nutil.global.store %u, @g : f32", ""),
        ("a.b {\nutil.global.store %x, @g : f32\n}", ""),
        ("", "util.initializer {\n%u = a.b : f32\nutil.global.store %u, @g : f32\nutil.return\n}"),
    ],
)
def test_a_global_is_not_read_if_a_store_to_it_was_left_out(store, outside):
    def module(store, outside):
        reading = function(f"{store}\n%y = util.global.load @g : f32", result="%y")
        return f"util.global private mutable @g = 7.0 : f32\n{outside}\n{reading}"

    assert of_one(module("", "")) == 7
    assert "unknown op" in error_of(module(store, outside)).reason


def test_branches_are_refused():
    assert "unknown op cf.br" in error_of(function("cf.br ^next\n^next:")).reason


def test_resources():
    def module(blob):
        return (
            "func.func @f() -> tensor<2xf16> {\n"
            "%0 = arith.constant dense_resource<w.1> : tensor<2xf16>\nreturn %0 : tensor<2xf16> }\n"
            f'{{-# dialect_resources: {{ builtin: {{\n a: "0x01000000FF",\n {blob} }} }} #-}}\n'
        )

    text = "// -----\n".join(map(module, ["", 'w.1: "0x02000000003C00C0"', 'w.1: "0x0200000000"']))
    np.testing.assert_array_equal(al.parse(text, func="f#2").run(), [[1, -2]])
    assert "2:21: this constant's data is not in the text" in str(error_of(text, "f#1"))
    assert "needs 4 bytes" in error_of(text, "f#3").reason


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#a = " + "[" * 10_000, "nested more than 64"),
        ("module {" * 10_000, "nested more than 64"),
        (function("a.b " + "{" * 100 + "}" * 100), "nested more than 64"),
        ("!a = " + "tensor<" * 10_000, "nested more than 64"),
        ("#a = affine_map<(d) -> " + "(" * 10_000, "nested more than 64"),
        ("#a = 1\n" + "#a = [#a]\n" * 100, "nested more than 64"),
        ("".join(calling(f"f{at + 1}", f"f{at}") for at in range(100)), "nested more than 64"),
        ("#a = affine_map<(d) -> (d" + " + d" * 10_000, "more than 64 operators"),
        ("#a = " + "9" * 10_000, "more than 400 digits"),
        ("!a = tensor<" + "1x" * 33 + "f32>", "more than 32 axes"),
        ("#a = 1\n" + "#a = [#a, #a]\n" * 50, "with its aliases spelled out"),
        (" " * (1 << 20) + PREFIX, "longer than the limit of 1 MiB"),
    ],
    ids=lambda text: text[:22],
)
def test_limits(text, message, monkeypatch):
    for module in (reader, type_parser):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 1 << 20)
    assert message in error_of(text).reason


def calls_made(text):
    """A count that grows as the time does, and that a busy machine cannot change."""
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(None))
    try:
        read_function(text + PREFIX, "long", "prefix_cache")
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(
    "piece",
    [
        adding(1) + "// -----\n",
        function("%y = arith.addf %missing"),
        function("a.b { a.c { %y = arith.negf %x : f32 } }"),
        adding(1).removesuffix("}\n") + "// -----\n",
    ],
    ids=["sections", "invalid functions", "unknown ops", "unclosed functions"],
)
def test_the_work_is_linear(piece):
    _, small, medium, large = (calls_made(piece * count) for count in (1, 10, 40, 70))
    assert large - medium == pytest.approx(medium - small, rel=0.02)
