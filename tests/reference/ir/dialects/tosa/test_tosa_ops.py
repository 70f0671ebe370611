"""Each TOSA op against values worked out by hand or by `math`, and what it refuses."""

import math
import re

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects import tosa
from attnladder.reference.ir.modules.module_printer import to_text
from support import peer
from support.single_op import Case, Const, f16, f32, i1, i8, i16, i32

NAN, INF = math.nan, math.inf
X = f32([[1, 2, 3], [4, 5, 6]])
XT = f32([[1, 4], [2, 5], [3, 6]])
REALS = [0.25, 1.5, 3.0]
P, Q = i1([0, 0, 1, 1]), i1([0, 1, 0, 1])
ZERO, NO_SHIFT = Const(f32([0])), Const(i8([0]))
IGNORE = "nan_mode = #tosa.nan_mode<IGNORE>"


def case(name, operands, result, attributes=""):
    return Case(f"tosa.{name}", operands, result, attributes)


def rescale(x, multiplier, shift, zeros, result, mode="SINGLE_ROUND", unsigned="false"):
    settings = i32(multiplier), i8(shift), x.dtype.type(zeros[:1]), result.dtype.type(zeros[1:])
    return case(
        "rescale",
        [x, *map(Const, settings)],
        result,
        f"scale32 = true, rounding_mode = #tosa.rounding_mode<{mode}>, output_unsigned = false, "
        f"per_channel = {str(len(shift) > 1).lower()}, input_unsigned = {unsigned}",
    )


def custom(name):
    return f'domain_name = "rocmlir", implementation_attrs = "", operator_name = "{name}"'


FUNCTIONS = {
    "exp": math.exp,
    "log": math.log,
    "tanh": math.tanh,
    "erf": math.erf,
    "sin": math.sin,
    "cos": math.cos,
    "ceil": math.ceil,
    "floor": math.floor,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
}
CURRENT = [
    *(case(name, [f32(REALS)], f32([*map(fn, REALS)])) for name, fn in FUNCTIONS.items()),
    case("const", [], i32([1, 2]), "values = dense<[1, 2]> : tensor<2xi32>"),
    case("identity", [X], X),
    case("reshape", [X, [3, -1]], f32([[1, 2], [3, 4], [5, 6]])),
    case("transpose", [X], XT, "perms = array<i32: 1, 0>"),
    case("slice", [X, [1, 1], [1, -1]], f32([[5, 6]])),
    case("tile", [f32([[1, 2]]), [2, 2]], f32([[1, 2, 1, 2], [1, 2, 1, 2]])),
    case("reverse", [X], f32([[3, 2, 1], [6, 5, 4]]), "axis = 1 : i32"),
    case("concat", [X, f32([[7], [8]])], f32([[1, 2, 3, 7], [4, 5, 6, 8]]), "axis = 1 : i32"),
    case("pad", [f32([[1]]), [1, 0, 0, 2], Const(f32([9]))], f32([[9, 9, 9], [1, 9, 9]])),
    case("gather", [X[..., None], i32([[2, 0], [1, 1]])], f32([[[3], [1]], [[5], [5]]])),
    case(
        "scatter",
        [X[..., None], i32([[2], [0]]), f32([[[7]], [[8]]])],
        f32([[[1], [2], [7]], [[8], [5], [6]]]),
    ),
    case("add", [X, f32([[10], [20]])], f32([[11, 12, 13], [24, 25, 26]])),
    case("sub", [i32([1, 5]), i32([3])], i32([-2, 2])),
    case("mul", [f16([3, -1]), f16([2]), NO_SHIFT], f16([6, -2])),
    case("mul", [i8([-128]), i8([-128]), NO_SHIFT], i32([16384])),
    case("mul", [i32([5, -5, 2**30]), i32([2]), Const(i8([2]))], i32([3, -2, 2**29])),
    case("pow", [f32([2, 9]), f32([-1, 0.5])], f32([0.5, 3])),
    case("intdiv", [i32([7, -7, 7, -7]), i32([2, 2, -2, -2])], i32([3, -3, -3, 3])),
    case("abs", [f32([-2, 3])], f32([2, 3])),
    case("negate", [f32([-2, 3]), ZERO, ZERO], f32([2, -3])),
    case("negate", [i8([-128, 3]), Const(i8([1])), Const(i8([10]))], i8([127, 8])),
    case("maximum", [f32([1, NAN]), f32([2, 0])], f32([2, NAN])),
    case("maximum", [f32([1, NAN]), f32([2, 0])], f32([2, 0]), IGNORE),
    case("minimum", [i32([1, 3]), i32([2])], i32([1, 2])),
    case(
        "clamp",
        [f32([-3, 1, 9, NAN])],
        f32([0, 1, 6, NAN]),
        "min_val = 0.0 : f32, max_val = 6.0 : f32",
    ),
    case("clamp", [f32([NAN])], f32([0]), f"min_val = 0.0 : f32, max_val = 6.0 : f32, {IGNORE}"),
    case("clamp", [i8([-9, 1, 9])], i8([-2, 1, 6]), "min_val = -2 : i8, max_val = 6 : i8"),
    case("equal", [f32([1, 2, NAN]), f32([1, 3, NAN])], i1([1, 0, 0])),
    case("greater", [i32([1, 2, 3]), i32([2])], i1([0, 0, 1])),
    case("greater_equal", [i32([1, 2, 3]), i32([2])], i1([0, 1, 1])),
    case("select", [i1([[1], [0]]), X, f32([[9]])], f32([[1, 2, 3], [9, 9, 9]])),
    case("logical_not", [P], i1([1, 1, 0, 0])),
    case("logical_and", [P, Q], i1([0, 0, 0, 1])),
    case("logical_or", [P, Q], i1([0, 1, 1, 1])),
    case("logical_xor", [P, Q], i1([0, 1, 1, 0])),
    case("bitwise_not", [i8([5])], i8([-6])),
    case("bitwise_and", [i8([12]), i8([10])], i8([8])),
    case("bitwise_or", [i8([12]), i8([10])], i8([14])),
    case("bitwise_xor", [i8([12]), i8([10])], i8([6])),
    case("logical_left_shift", [i8([3]), i8([6])], i8([-64])),
    case("logical_right_shift", [i8([-64]), i8([6])], i8([3])),
    case("arithmetic_right_shift", [i8([-6, 6]), i8([2])], i8([-2, 1]), "round = false"),
    case("arithmetic_right_shift", [i8([-6, 6, 7]), i8([2, 2, 0])], i8([-1, 2, 7]), "round = true"),
    case("cast", [f32([0.5, 1.5, -2.6, 300, -INF])], i8([0, 2, -3, 127, -128])),
    case("cast", [i32([256, 0, -1])], i1([1, 0, 1])),
    case("cast", [i1([1, 0])], i32([1, 0])),
    case("cast", [i32([257])], i8([1])),
    case("cast", [i8([-1])], f32([255]), "input_unsigned = true"),
    case("custom", [i8([-1])], f32([255]), custom("unsigned_cast")),
    case("custom", [f32([200.7, -3])], i8([-56, 0]), custom("unsigned_cast")),
    case("custom", [f32([2.9, 300])], i8([2, 127]), custom("fp_to_int_cast")),
    case("reduce_max", [f32([[1, NAN], [1, 2]])], f32([[NAN], [2]]), "axis = 1 : i32"),
    case("reduce_max", [f32([1, NAN])], f32([1]), f"axis = 0 : i32, {IGNORE}"),
    case("reduce_min", [X], f32([[1, 2, 3]]), "axis = 0 : i32"),
    case("reduce_sum", [X], f32([[6], [15]]), "axis = 1 : i32"),
    case("reduce_product", [X], f32([[6], [120]]), "axis = 1 : i32"),
    case("reduce_all", [i1([[1, 1], [1, 0]])], i1([[1], [0]]), "axis = 1 : i32"),
    case("reduce_any", [i1([[0, 0], [1, 0]])], i1([[0], [1]]), "axis = 1 : i32"),
    case("argmax", [f32([[1, 7, 7], [1, 2, NAN]])], i32([1, 2]), "axis = 1 : i32"),
    case("argmax", [f32([[NAN, 2, 1]])], i32([1]), f"axis = 1 : i32, {IGNORE}"),
    case("argmin", [f32([[3, 1, 1]])], i32([1]), "axis = 1 : i32"),
    case("matmul", [X[None], XT[None], ZERO, ZERO], f32([[[14, 32], [32, 77]]])),
    case(
        "matmul", [f16([[[2048, 1]]]), f16([[[1], [1]]]), *[Const(f16([0]))] * 2], f32([[[2049]]])
    ),
    case(
        "matmul",
        [i8([[[127, 0]]]), i8([[[3], [5]]]), Const(i8([-128])), Const(i8([1]))],
        i32([[[255 * 2 + 128 * 4]]]),
    ),
    case("table", [i8([-128, 0, 127]), i8(127 - np.arange(256))], i8([127, -1, -128])),
    case("table", [i16([-32768, 64]), i16(2 * np.arange(513))], i32([0, 513 * 128])),
    rescale(i32([3, -3, 999]), [2**30], [31], [0, 1], i8([3, 0, 127])),
    rescale(i8([[9, 9]]), [2**30, 2**30], [30, 32], [1, 0], i8([[8, 2]])),
    rescale(i8([-1]), [2**30], [30], [0, 0], i16([255]), unsigned="true"),
    rescale(i32([1, -2]), [2**30], [32], [0, 0], i32([0, 0])),
    rescale(i32([1, -2]), [2**30], [32], [0, 0], i32([1, -1]), "DOUBLE_ROUND"),
]
OLD = [
    case("const", [], i32([1, 2]), "value = dense<[1, 2]> : tensor<2xi32>"),
    case("reshape", [X], f32([1, 2, 3, 4, 5, 6]), "new_shape = array<i64: -1>"),
    case("reshape", [X], f32([[1, 2, 3, 4, 5, 6]]), "new_shape = [6]"),
    case("transpose", [X, Const(i32([1, 0]))], XT),
    case("slice", [X], f32([[5]]), "start = array<i64: 1, 1>, size = array<i64: 1, 1>"),
    case("tile", [f32([1, 2])], f32([1, 2, 1, 2]), "multiples = array<i64: 2>"),
    case("pad", [f32([1]), Const(i32([[1, 2]]))], f32([0, 1, 0, 0])),
    case("pad", [i8([1]), [1, 0]], i8([5, 1]), "quantization_info = #tosa.pad_quant<input_zp = 5>"),
    case("mul", [X, f32([2])], X + X, "shift = 0 : i8"),
    case("mul", [i32([5]), i32([2])], i32([3]), "shift = 2 : i32"),
    case("div", [i32([-7]), i32([2])], i32([-3])),
    case("int_div", [i32([-7]), i32([2])], i32([-3])),
    case("negate", [f32([2])], f32([-2])),
    case("maximum", [f32([NAN]), f32([0])], f32([0]), 'nan_mode = "IGNORE"'),
    case("maximum", [f32([NAN]), f32([0])], f32([0]), "nan_mode = IGNORE"),
    case(
        "clamp",
        [f32([-3, 9])],
        f32([0.5, 6.5]),
        "min_int = 0, max_int = 6, min_fp = 0.5 : f32, max_fp = 6.5 : f32",
    ),
    case("reduce_prod", [f32([2, 3])], f32([6]), "axis = 0 : i64"),
    case("matmul", [X[None], XT[None]], f32([[[14, 32], [32, 77]]])),
    case(
        "matmul",
        [i8([[[1]]]), i8([[[3]]])],
        i32([[[6]]]),
        "quantization_info = #tosa.matmul_quant<a_zp = -2, b_zp = 1>",
    ),
    case(
        "rescale",
        [i32([3])],
        i8([3]),
        "input_zp = 2 : i32, output_zp = 2 : i32, multiplier = array<i32: 1073741824>, "
        "shift = array<i8: 32>, scale32 = true, double_round = true, per_channel = false",
    ),
]


@pytest.mark.parametrize("case", CURRENT + OLD, ids=str)
def test_values_in_generic_and_custom_form(case):
    printed = to_text(case.check(case.text()).function)
    assert f"= {case.name}" in printed or case.name == "tosa.const"
    case.check(printed)


def test_values_as_the_newest_mlir_prints_them():
    """MLIR also verifies each case, so they are valid TOSA."""
    ir = peer("iree.compiler.ir")
    with ir.Context():
        texts = [str(ir.Module.parse(case.text())) for case in CURRENT]
    assert any("axis(1)" in text for text in texts)
    for case, text in zip(CURRENT, texts, strict=True):
        case.check(text)


def test_every_op_has_a_case():
    assert {case.name for case in CURRENT + OLD} | {"tosa.const_shape"} == set(tosa.OPS)


def test_dynamic_sizes():
    program = al.parse("""
        func.func @f(%x: tensor<?x2xf32>, %y: tensor<?x1xf32>) -> tensor<?xf32> {
          %0 = tosa.add %x, %y : (tensor<?x2xf32>, tensor<?x1xf32>) -> tensor<?x2xf32>
          %1 = tosa.concat %0, %x {axis = 0 : i32}
            : (tensor<?x2xf32>, tensor<?x2xf32>) -> tensor<?x2xf32>
          %2 = tosa.reshape %1 {new_shape = array<i64: -1>} : (tensor<?x2xf32>) -> tensor<?xf32>
          return %2 : tensor<?xf32>
        }""")
    assert program.run([[1, 2]], [[10], [20]])[0].tolist() == [11, 12, 21, 22, 1, 2]
    with pytest.raises(al.IRError, match=r"3:16: tosa.add: .*shape"):
        program.run(np.ones((3, 2)), np.ones((2, 1)))


def test_sizes_that_only_the_run_shows_to_be_wrong():
    gather = case("gather", [X[..., None], i32([[0]])], f32([[[0]], [[0]]]))
    program = al.parse(gather.text().replace("1x1xi32", "?x1xi32"))
    with pytest.raises(al.IRError, match="not 2x3x1 and 1x1"):
        program.run(*gather.arguments)


def test_an_unranked_operand_is_named():
    with pytest.raises(al.IRError, match="%x0 has no rank"):
        al.parse(case("exp", [X], X).text().replace("2x3x", "*x"))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case("const", [], X), "needs the attribute `values"),
        (case("add", [X, XT], X), "shapes differ: 2x3, 3x2"),
        (case("greater", [X, X], X), "needs i1 where it has f32"),
        (case("select", [i8(X), X, X], X), "needs i1 where it has i8"),
        (case("reshape", [X, [4, 2]], X), "2x3 cannot be reshaped to [4, 2]"),
        (case("reshape", [X], X, "new_shape = [3, 2]"), "has shape 3x2, but is declared 2x3"),
        (case("transpose", [X, i32([1, 0])], XT), "%x1, must be a short constant list"),
        (case("slice", [X, [1, 0], [2, 3]], X), "is outside a 2x3"),
        (case("tile", [X, [2]], X), "not a count for each of 2 axes"),
        (case("concat", [X, XT], X, "axis = 0"), "cannot be joined along axis 0"),
        (case("pad", [X, [1, -1, 0, 0]], X), "neither negative"),
        (case("mul", [X, X, Const(i8([1]))], X), "its shift is 1, but for floats it must be 0"),
        (case("mul", [X, X, i8([1])], X), "its shift is 1, but for floats it must be 0"),
        (case("matmul", [X, XT], f32(np.eye(2))), "needs a batch axis"),
        (case("matmul", [X[None], XT[None], ZERO, Const(f32([1]))], f32([np.eye(2)])), "b_zp is 1"),
        (case("clamp", [X], X, "min_val = 2.0, max_val = 1.0"), "numbers, in that order"),
        (case("maximum", [X, X], X, 'nan_mode = "SKIP"'), "must be PROPAGATE or IGNORE"),
        (case("gather", [X[None], i32([[-1]])], X[None, :1]), "index -1 is not one of 2 rows"),
        (case("scatter", [X[None], i32([[1, 1]]), X[None]], X[None]), "writes one row twice"),
        (case("logical_left_shift", [i8([1]), i8([8])], i8([0])), "only by 0 to 7 bits"),
        (case("custom", [X], X, custom("conv_bwd_data")), "only rocMLIR's"),
        (rescale(i32([1]), [1], [63], [0, 0], i8([0])), "shift must be from 2 to 62"),
    ],
    ids=str,
)
def test_refusals(case, reason):
    with pytest.raises(al.IRError, match=rf":\d:8: {case.name}: .*{re.escape(reason)}"):
        al.parse(case.text()).run(*case.arguments)
