"""Printing: it reads back as the same module, it reads well, and MLIR itself takes it."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.types import ELEMENT_DTYPES, Type
from attnladder.reference.ir.modules.module_printer import to_text
from attnladder.reference.ir.modules.reader import examples, read_function
from attnladder.reference.ir.text.attribute_parser import AttributeParser
from support import peer, shared_file
from support.ir_equality import difference

ATTRIBUTES = [
    "unit",
    "[true, false, 3, -4 : i8, 1.0e-30, 0x7FC1 : bf16, [], {}]",
    r'"a \22quoted\22 caf\C3\A9\0A\FF // no comment"',
    '{flag, "two words" = 1 : index, nested = {a = @f}}',
    "[array<i64>, array<i32: 1, -2>, array<i1: true>, array<f32: 0.1>]",
    '[@"a b", @outer::@inner]',
    "[f32, tensor<*xf16>, vector<4x2xi1>, tensor<?x2xcomplex<f32>>, memref<4xf32>]",
    '[tensor<2xi1, "packed">, !tosa.shape<3>, (f32, i1) -> ()]',
    "[dense<> : tensor<0x2xf32>, dense<[[-0.0], [0.0]]> : tensor<2x1xf32>]",
    "[dense<[1, 2]> : tensor<2xi128>, dense<(1.0, 2.0)> : tensor<complex<f32>>]",
    "affine_set<(d0) : (d0 - 1 >= 0, d0 <= 5, d0 == 2)>",
    "#iree_gpu.lowering_config<{workgroup = [1, 64]}>",
]
MAPS = [
    "(i, j) -> (j, 0, i)",
    "() -> ()",
    "(i)[s0] -> (i * -2 + s0, 7)",
    "(i, j) -> ((i + j) floordiv 2 mod 3, i - (j - 1), i * (4 ceildiv 3))",
]
CARRYING = """
util.global private @weights = dense<[1.0, 2.0]> : tensor<2xf32>
util.func public @f(%x: f32 {a.b = 1}, %y: f32) -> (f32 {a.c}) attributes {a.d = VALUE} {
  %w = util.global.load @weights : tensor<2xf32>
  %z = arith.addf %x, %y fastmath<nnan, ninf> {a.e = VALUE} : f32
  util.return %z : f32
}
"""


def assert_reads_back(function):
    for generic in (False, True):
        text = to_text(function, generic=generic)
        again = read_function(text, "printed", function.name)
        assert difference(function, again) is None
        assert to_text(again, generic=generic) == text


@pytest.mark.parametrize("name", examples())
def test_the_examples_read_back(name):
    assert_reads_back(read_function(examples()[name], name))


@pytest.mark.parametrize("folder", ["core", "iree", "iree-3.12", "migraphx", "tosa"])
def test_the_public_files_read_back(folder):
    paths = sorted(shared_file(f"ir/{folder}").glob("*.mlir"))
    assert paths
    for path in paths:
        assert_reads_back(read_function(path.read_text(encoding="utf-8"), path.name))


@pytest.mark.parametrize(
    ("old", "new"),
    [("%x, %y fast", "%y, %x fast"), ("2.0]", "-2.0]"), ("{a.c}", ""), ("e = 1", "e = 1 : i32")],
)
def test_the_comparison_sees_a_change(old, new):
    text = CARRYING.replace("VALUE", "1")
    assert difference(read_function(text, "a"), read_function(text.replace(old, new), "b"))


@pytest.mark.parametrize("attribute", ATTRIBUTES)
def test_attributes_are_carried_along(attribute):
    function = read_function(CARRYING.replace("VALUE", attribute), "carrying")
    assert_reads_back(function)
    assert to_text(function).count(attribute) == (0 if attribute == "unit" else 2)


def test_an_alias_inside_an_unknown_attribute_is_spelled_out():
    text = "#mma = #a.b<1,  // one\n 2>\n" + CARRYING.replace("VALUE", "#a.c<{kind = #mma}>")
    assert "#a.c<{kind = #a.b<1, 2>}>" in to_text(read_function(text, "aliases"))


@pytest.mark.parametrize("map", MAPS)
def test_a_map_keeps_its_names_and_its_brackets(map):
    alias = f"#mine = affine_map<{map}>\n"
    function = read_function(alias + CARRYING.replace("VALUE", "#mine"), "maps")
    assert to_text(function).startswith(alias)
    assert_reads_back(function)


def test_what_a_map_computes():
    text = "affine_map<(i, j)[n] -> (-i floordiv 2, i ceildiv 2 + j * n, -i mod 4, 1 - i - j)>"
    assert AttributeParser(text, "map").attribute().apply([5, 7], [10]) == [-3, 73, 3, -11]


@pytest.mark.parametrize("element", [each for each in ELEMENT_DTYPES if "complex" not in each])
@pytest.mark.parametrize("shape", [(), (4, 64), (300,)], ids=["scalar", "decimal", "hex"])
def test_literals_keep_every_bit(element, shape):
    type = Type(element, shape, is_tensor=bool(shape))
    unsigned = np.dtype(f"u{type.dtype.itemsize}")
    bits = np.random.default_rng(0).integers(2**type.bits, size=shape, dtype=unsigned)
    if type.bits == 8 and shape == (4, 64):
        bits.flat = np.arange(256)
    function = read_function(CARRYING.replace("VALUE", "1"), "literals")
    function.attributes["a.d"] = Constant(bits.view(type.dtype), type)
    assert difference(function, read_function(to_text(function), "printed")) is None


def test_the_authors_names_are_kept_and_made_unique():
    function = read_function(examples()["fp8_cache"], "names")
    assert "%k_wide = linalg.generic" in to_text(function)
    for wanted in ("%same", "%0", "%a b#1"):
        for op in function.body.walk():
            for value in op.results + [each for block in op.regions for each in block.arguments]:
                value.name = wanted
        assert_reads_back(function)


def test_functions_of_one_name_in_two_modules_stay_apart():
    def function(name, op):
        return f"func.func @{name}(%x: f32) -> f32 {{ %y = {op} return %y : f32 }}\n"

    def call(name):
        return f"call @{name}(%x) : (f32) -> f32"

    inner = function("main", call("g")) + function("f", "math.exp %x : f32")
    inner = inner.replace("return %y", "%z = call @f(%y) : (f32) -> f32 return %z", 1)
    text = function("f", "arith.negf %x : f32") + function("g", call("f")) + f"module {{{inner}}}"
    printed = to_text(read_function(text, "nested", "main"))
    assert al.parse(printed, func="main").run(1.0)[0] == pytest.approx(np.exp(-1))


@pytest.mark.parametrize("generic", [False, True], ids=["custom", "generic"])
def test_mlir_reads_what_we_print_as_it_reads_the_source(generic):
    ir = peer("iree.compiler.ir")
    attributes = ", ".join([*ATTRIBUTES, *(f"affine_map<{map}>" for map in MAPS)])
    sources = [CARRYING.replace("VALUE", f"[{attributes}]")]
    sources += [path.read_text() for path in sorted(shared_file("ir/iree").glob("*.mlir"))]
    with ir.Context():
        for source in sources:
            theirs = ir.Module.parse(source).operation
            for text in (
                source,
                theirs.get_asm(print_generic_op_form=True, enable_debug_info=True),
            ):
                ours = ir.Module.parse(to_text(read_function(text, "source"), generic=generic))
                assert sorted(map(str, ours.body)) == sorted(map(str, theirs.regions[0].blocks[0]))
