"""Reading text: literals, and errors that name a line and a column."""

import pickle
import re

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.modules.reader import examples

PREFIX, FP8 = examples()["prefix_cache"], examples()["fp8_cache"]


def constant(literal, type):
    text = f"func.func @f() -> {type} {{\n%0 = arith.constant {literal} : {type}\n"
    return al.parse(text + f"return %0 : {type}\n}}").run()[0]


def error_of(text):
    with pytest.raises(al.IRError) as caught:
        al.parse(text)
    return caught.value


def text_at(text, error):
    return text.splitlines()[error.line - 1][error.column - 1 :]


@pytest.mark.parametrize(
    ("literal", "type", "expected"),
    [
        ("0xFC00", "f16", -np.inf),
        ("0xC61C", "bf16", -9984),
        ("8.837890e-02", "f16", 0.08837890625),
        ("-3.40282347E+38", "f32", np.finfo(np.float32).min),
        ("0x10", "i32", 16),
        ("255", "i8", -1),
        ("dense<[-0.5, 0xFC00, 2]>", "tensor<3xf16>", [-0.5, -np.inf, 2]),
        ('dense<"0x003C00C0">', "tensor<2xf16>", [1, -2]),
        ('dense<"0x0100000000010000">', "tensor<2x1xsi32>", [[1], [256]]),
        ('dense<"0x05">', "tensor<3xi1>", [True, False, True]),
        ('dense<"0x0000803F">', "tensor<2xf32>", [1, 1]),
        ("dense<[[true], [false]]>", "tensor<2x1xi1>", [[True], [False]]),
        ("dense<1.5>", "tensor<2x0x3xf8E4M3FN>", np.zeros((2, 0, 3))),
        ('dense<"0x010001">', "tensor<3xi1>", [True, False, True]),
        ('dense<"0x010F">', "tensor<2xi4>", [1, -1]),
        ("dense<[[1, // first\n - 2 ], [ 3,4]]>", "tensor<2x2xindex>", [[1, -2], [3, 4]]),
        ("dense<>", "tensor<2x0xf32>", np.zeros((2, 0))),
        ("dense<[]>", "tensor<0xf32>", []),
        ("dense<1.5>", "tensor<1x2xf8E5M2>", [[1.5, 1.5]]),
    ],
)
def test_literals(literal, type, expected):
    np.testing.assert_array_equal(
        constant(literal, type).astype(float), np.asarray(expected, float), strict=True
    )


@pytest.mark.parametrize(
    ("literal", "type", "message"),
    [
        ("-0xFC00", "f16", "does not fit the type f16"),
        ("0x1FC00", "f16", "does not fit the type f16"),
        ("200", "si8", "does not fit the type si8"),
        ("1.5", "i32", "not a value of the type i32"),
        ("true", "f32", "not a value of the type f32"),
        ("dense<[1, 2]>", "tensor<3xi32>", "do not have the shape 3"),
        ("dense<[[1, 2], [3]]>", "tensor<2x2xi32>", "do not have the shape 2x2"),
        ('dense<"0x000000">', "tensor<2xf16>", "needs 4 bytes, but the string holds 3"),
        ("dense<[1 2]>", "tensor<2xi32>", "do not have the shape 2"),
        ("dense<[1 2]>", "tensor<1xi32>", "1 2 is not a value"),
        ("dense<[1, nan]>", "tensor<2xf32>", "nan is not a value"),
        ("dense<[1, 2, ...]>", "tensor<9xi32>", "data is not in the text"),
        ('opaque<"elided_large_const", "0xDEADBEEF">', "tensor<9xf32>", "data is not in the text"),
        ("dense<1>", "tensor<?xi32>", "no dynamic size"),
        ("dense<1>", "tensor<2xi3>", "i3 is not supported"),
        ("dense_resource<__elided__>", "tensor<2xf32>", "data is not in the text"),
    ],
)
def test_bad_literals(literal, type, message):
    with pytest.raises(al.IRError, match=f"<text>:2:21: .*{message}"):
        constant(literal, type)


@pytest.mark.parametrize(
    ("text", "old", "new", "place", "message"),
    [
        (PREFIX, "migraphx.exp", "migraphx.expp", "migraphx.expp", "did you mean migraphx.exp"),
        (PREFIX, "exp %shifted", "exp %nothing", "%nothing", "%nothing is not defined"),
        (PREFIX, "%weights = ", "%shifted = ", "%shifted = ", "%shifted is defined twice"),
        (PREFIX, "[0, 1, 3, 2]", "[0, 1, 3, 3]", "migraphx.transpose", "not a permutation"),
        (PREFIX, "[0, 1, 3, 2]", "[0, 1, 2, 3]", "migraphx.transpose", "is declared 1x8x64x24"),
        (PREFIX, "permutation", "order", "migraphx.transpose", "`permutation` is missing"),
        (
            PREFIX,
            "dims = [1, 8, 24,",
            "dims = [1, 9, 24,",
            "migraphx.reshape",
            "cannot be reshaped",
        ),
        (PREFIX, "axes = [3]", "axes = [4]", "migraphx.reduce_max", "not distinct axes"),
        (PREFIX, "dot %probs_f16", "dot %probs", "migraphx.dot", "%probs is used as .*f16.* but"),
        (PREFIX, "exp %shifted", "exp %shifted, %shifted", "migraphx.exp", "2 operands but 1"),
        (PREFIX, "<1xf16, 1>", "<1xf16, 1x1>", "<1xf16, 1x1>", "1 axes but 2 strides"),
        (PREFIX, "return %out", "return %q, %out", "return", "2 operands but 1 types"),
        (PREFIX, "  return", "  ; return", "; return", "unexpected ';'"),
        (FP8, "-> tensor<3x8x?x64xf16> {", "-> f32 {", "return", r"@fp8_cache declares \(f32\)"),
        (FP8, "[[0], [1, 2],", "[[0], [2, 1],", "tensor.collapse", "axes in order"),
        (FP8, "(b, h, n, d)>", "(b, h, d, h)>", "iree_linalg", "loop d1 runs over both"),
        (FP8, "(b, h, n, e)>", "(b, h, n)>", "iree_linalg", "4 axes, but its map has 3"),
        (FP8, "(b, n, h, d)>", "(b, n + 1, h, d)>", "linalg.generic", "d1 .* no length"),
        (FP8, "yield %widened : f16", "yield %stored : f8E4M3FN", "linalg.generic", "mixes"),
        (FP8, "tensor.empty(%keys)", "tensor.empty()", "tensor.empty", r"one size for each \?"),
        (FP8, "[#same, #same]", "[#same, #gone]", "#gone", "#gone is not defined"),
        (FP8, "(b, n, h, d)>", "(b, n * h, h, d)>", "* h", "not affine"),
        (FP8, "(b, n, h, d)>", "(b, x, h, d)>", "x, h", "one of the map's loops"),
        (FP8, '"parallel"', "“parallel”", "“", "typographic quote"),
        (FP8, "yield %element", "yield %widened", "%widened", "not defined"),
    ],
    ids=lambda value: value[:24] if len(value) < 200 else "",
)
def test_errors_name_the_place_and_the_cause(text, old, new, place, message):
    broken = text.replace(old, new, 1)
    error = error_of(broken)
    assert re.search(message, error.reason), error
    assert text_at(broken, error).startswith(place)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)  # it can cross processes


@pytest.mark.parametrize("text", [PREFIX, FP8], ids=["migraphx", "iree"])
def test_a_file_cut_anywhere_is_called_truncated(text):
    for end in range(text.index("func.func") + 1, text.rindex("}"), 53):
        error = error_of(text[:end])
        assert "truncated" in error.reason, (text[end - 30 : end], error)
