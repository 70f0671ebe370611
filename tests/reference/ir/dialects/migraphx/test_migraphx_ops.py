"""Each `migraphx` op against values worked out by hand or by `math`, and what it refuses."""

import math
import re

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects import migraphx
from attnladder.reference.ir.modules.module_printer import to_text
from support.single_op import Case, f16, f32, i8, i32, shaped_type, tensor_type, typed, ui8

NAN, INF = math.nan, math.inf
X = f32([[1, 2, 3], [4, 5, 6]])
REALS = [0.25, 1.5, 3.0]
f4, e8m0, fp8, i4 = map(typed, ("f4E2M1FN", "f8E8M0FNU", "f8E4M3FN", "i4"))


def case(name, operands, result, attributes=""):
    return Case(f"migraphx.{name}", operands, result, attributes)


FUNCTIONS = {
    "exp": math.exp,
    "log": math.log,
    "tanh": math.tanh,
    "erf": math.erf,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "recip": lambda x: 1 / x,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
}
CASES = [
    *(case(name, [f32(REALS)], f32([*map(fn, REALS)])) for name, fn in FUNCTIONS.items()),
    case("literal", [], i32([1, 2]), "value = dense<[1, 2]> : tensor<2xi32>"),
    case("literal", [], f32([[7, 7]]), "value = dense<7.0> : tensor<1xf32>"),
    case("constant", [], f32([7, 7]), "value = dense<7.0> : tensor<2xf32>"),
    case("transpose", [X], f32([[1, 4], [2, 5], [3, 6]]), "permutation = [1, 0]"),
    case("reshape", [X], f32([[1, 2], [3, 4], [5, 6]]), "dims = [-1, 2]"),
    case("flatten", [X], f32([[1, 2, 3, 4, 5, 6]]), "axis = 0"),
    case("slice", [X], f32([[5, 6]]), "axes = [1, 0], ends = [3, 2], starts = [1, 1]"),
    case("broadcast", [f32([1, 2])], f32([[1, 1], [2, 2]]), "axis = 0, out_lens = [2, 2]"),
    case("multibroadcast", [f32([1, 2])], f32([[1, 2], [1, 2]]), "out_lens = [2, 2]"),
    case("mlir.as.logical.shape", [X], X),
    case("mlir.as.underlying.shape", [X], X),
    case("add", [X, f32([[10], [20]])], f32([[11, 12, 13], [24, 25, 26]])),
    case("add", [i8([127]), i8([1])], i8([-128])),
    case("sub", [f32([1, 5]), f32([3, 1])], f32([-2, 4])),
    case("mul", [i32([-3, 5]), i32([4, 2])], i32([-12, 10])),
    case("div", [f32([1, -1, 0]), f32([4, 0, 0])], f32([0.25, -INF, NAN])),
    case("div", [i32([7, -7, 7, -7]), i32([2, 2, -2, -2])], i32([3, -3, -3, 3])),
    case("div", [ui8([255]), ui8([2])], ui8([127])),
    case("pow", [f32([2, 9, -2, -2]), f32([-1, 0.5, 3, 0.5])], f32([0.5, 3, -8, NAN])),
    case("max", [f32([1, NAN, 3]), f32([2, 0, NAN])], f32([2, NAN, NAN])),
    case("abs", [i32([-2, 3])], i32([2, 3])),
    case("neg", [f16([-2, 3])], f16([2, -3])),
    case("ceil", [f32([-1.5, 1.5])], f32([-1, 2])),
    case("floor", [f32([-1.5, 1.5])], f32([-2, 1])),
    case("relu", [f32([-1, 2, NAN])], f32([0, 2, NAN])),
    case("clip", [i32([0, 5, 9, 5]), i32([2, 2, 2, 7]), i32([7, 7, 7, 3])], i32([2, 5, 7, 3])),
    case("equal", [f32([1, 2, NAN]), f32([1, 3, NAN])], f32([1, 0, 0])),
    case("greater", [ui8([200, 1]), ui8([1, 1])], ui8([1, 0])),
    case("greater_or_equal", [i8([-56, 1]), i8([1, 1])], i8([0, 1])),
    case("where", [i8([-2, 0]), f32([1, 2]), f32([3, 4])], f32([1, 4])),
    case("convert", [f32([2.9, -2.9, 300, -INF, NAN])], i8([2, -2, 127, -128, 0])),
    case("convert", [f32([-1, 255.5, 1e9])], ui8([0, 255, 255])),
    case("convert", [f32([1e30, -1e30])], np.int64([2**63 - 1, -(2**63)])),
    case("convert", [i32([257, -1])], i8([1, -1])),
    case("convert", [i4([-1, 7])], i8([-1, 7])),
    case("convert", [i4([-1, 7])], i8([15, 7]), "zeroExtend"),
    case("reduce_max", [X], f32([[3], [6]]), "axes = [1]"),
    case("reduce_sum", [X], f32([[21]]), "axes = [0, -1]"),
    case("reduce_mean", [X], f32([[2.5, 3.5, 4.5]]), "axes = [0]"),
    case("reduce_mean", [i32([-1, -2])], i32([-1]), "axes = [0]"),
    case("softmax", [f32([[0, 5], [0, -INF]])], f32([[0.5, 1], [0.5, 0]]), "axis = 0"),
    case("dot", [X[:, None], f32([[1], [0], [-2]])], f32([[[-5]], [[-8]]])),
    case("quant_dot", [i8([[-128] * 3]), i8([[-128], [127], [-128]])], i32([[16512]])),
    # Past 2**24, where a sum in f32 would lose the last digit.
    case("quant_dot", [i8([[127] * 2001]), i8([[127]] * 2001)], i32([[127 * 127 * 2001]])),
    case("quant_dot", [fp8([[448, 0.5]]), fp8([[448], [0.5]])], f32([[200704.25]])),
    case(
        "quant_dot",
        [f4([[1.5, -6]]), f4([[2], [0.5]]), e8m0([[4, 2]]), e8m0([[0.5], [8]])],
        f32([[6 - 48]]),
        "operandSegmentSizes = array<i32: 1, 1, 1, 1>",
    ),
    case("quantizelinear", [f32([1, 3, -1, 999]), f32([2])], i8([0, 2, 0, 127])),
    case("quantizelinear", [f32([1, 3, -999]), f32([2]), ui8([3])], ui8([3, 5, 0])),
    case("quantizelinear", [f32([1, 9999]), f32([2])], fp8([0.5, 448])),
    case("dequantizelinear", [ui8([0, 255]), f32([0.5]), ui8([128])], f32([-64, 63.5])),
    case("dequantizelinear", [i32([2**17]), f16([0.125])], f16([2**14])),
    case("unpack", [ui8([[0x21, 0xF8]])], ui8([[1, 2, 8, 15]]), "axis = 1"),
    case("unpack", [i8([[0x21, 0xF8]])], i8([[1, -8], [2, -1]]), "axis = 0"),
    case("unpack", [i8([0xF8])], i8([8, 15]), "axis = 0, isUnsigned = true"),
    case("unpack", [i8([0xF8])], i4([-8, -1]), "axis = 0"),
    case("unpack", [i4([-8, 3])], i8([-8, 3]), "axis = 0"),
]


@pytest.mark.parametrize("type_of", [shaped_type, tensor_type])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_in_generic_and_custom_form(case, type_of):
    printed = to_text(case.check(case.text(type_of)).function)
    assert f"= {case.name}" in printed
    case.check(printed)


def test_every_op_has_a_case():
    elsewhere = {"migraphx.attention", "migraphx.yield"}
    assert {case.name for case in CASES} | elsewhere == set(migraphx.OPS)


@pytest.mark.parametrize(
    "line",
    [
        "migraphx.quant_dot %a scaled by %s, %a scaled by %s : A scaled by S, A scaled by S -> S",
        "migraphx.quant_dot %s, %s : S, S -> S",
        "migraphx.quant_dot(%s, %s) : (S, S) -> S",
        "migraphx.mul(%s, %s) {} : (S, S) -> S",
    ],
)
def test_spellings(line):
    text = f"func.func @f(%a: A, %s: S) -> S {{\n%y = {line}\nreturn %y : S }}"
    text = text.replace("A", "!migraphx.shaped<1x1xf4E2M1FN, 1x1>")
    program = al.parse(text.replace("S", "!migraphx.shaped<1x1xf32, 1x1>"))
    assert program.run(-1, 3)[0].item() == 9


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case("add", [X, X.T], X), "shapes differ: 2x3, 3x2"),
        (case("add", [X, f16(X)], X), "mixes f32 and f16"),
        (case("exp", [i32(X)], i32(X)), "floats, not on i32"),
        (case("abs", [X], X.T), "has shape 2x3, but is declared 3x2"),
        (case("where", [X, X, X], X), "needs an integer"),
        (case("literal", [], X, "value = dense<[1.0, 2.0]> : tensor<2xf32>"), "has shape 2,"),
        (case("reshape", [X], X, "dims = [-1, -1]"), "cannot be reshaped to [-1, -1]"),
        (case("transpose", [X], X, "permutation = [0, 0]"), "not a permutation"),
        (case("flatten", [X], X, "axis = 3"), "no axis 3"),
        (case("reduce_mean", [X], X, "axes = [2]"), "not distinct axes"),
        (case("softmax", [X], X), "`axis` is missing"),
        (case("dot", [X, X], X), "2x3 cannot be multiplied by a 2x3"),
        (case("quant_dot", [i8(X), i8(X.T)], f32(np.eye(2))), "a product of i8 is no f32"),
        (case("quant_dot", [X, X.T, X], f32(np.eye(2))), "both matrices or for neither"),
        (case("quant_dot", [X, X.T, X, X], f32(np.eye(2))), "%x3 must have the shape of %x1"),
        (case("quantizelinear", [i32(X), i32(X)], i8(X)), "floats, not on i32"),
        (case("dequantizelinear", [i8(X), f16(X)], X), "mixes f16 and f32"),
        (case("unpack", [i8(X)], i8(X), "axis = 1"), "has shape 2x6"),
        (case("unpack", [i32(X)], i8(X), "axis = 1"), "8 or 4 bits"),
        (case("div", [i32([1]), i32([0])], i32([0])), "divides an integer by zero"),
    ],
    ids=str,
)
def test_refusals(case, reason):
    with pytest.raises(al.IRError, match=f":2:8: {case.name}: .*{re.escape(reason)}"):
        al.parse(case.text(shaped_type)).run(*case.arguments)
