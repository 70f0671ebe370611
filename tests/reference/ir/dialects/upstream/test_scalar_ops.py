"""`arith`, `math` and `affine`, against Python's own arithmetic."""

import itertools
import math
import operator

import numpy as np
import pytest

import attnladder as al
from support.single_op import f16, f32, i1, i8, i32, typed
from support.snippets import check, function

ON_INTEGERS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "maxsi": max,
    "maxui": max,
    "minsi": min,
    "minui": min,
    "divsi": lambda a, b: math.trunc(a / b),
    "divui": operator.floordiv,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: math.ceil(a / b),
    "ceildivui": lambda a, b: math.ceil(a / b),
    "remsi": lambda a, b: int(math.fmod(a, b)),
    "remui": operator.mod,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "shrui": operator.rshift,
}


def from_bits(numbers, bits):
    if bits == 1:
        return i1([number % 2 for number in numbers])
    return typed(f"i{bits}")([(n + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) for n in numbers])


@pytest.mark.parametrize("bits", [1, 4, 8])
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integer_arithmetic_wraps_and_reads_the_sign_as_its_name_says(name, bits):
    low = 0 if name.endswith("ui") else -(2 ** (bits - 1))
    numbers = range(low, low + 2**bits, 1 + bits // 8 * 16)
    seconds = range(bits) if name.startswith("sh") else [n for n in numbers if n]
    a, b = zip(*itertools.product(numbers, seconds), strict=True)
    y = from_bits(list(map(ON_INTEGERS[name], a, b)), bits)
    check(f"%y = arith.{name} %a, %b : Y", y, a=from_bits(a, bits), b=from_bits(b, bits))


# The answers for less, equal, greater and NaN.
PREDICATES = """false=0000 oeq=0100 ogt=0010 oge=0110 olt=1000 ole=1100 one=1010 ord=1110
    ueq=0101 ugt=0011 uge=0111 ult=1001 ule=1101 une=1011 uno=0001 true=1111"""


@pytest.mark.parametrize("case", PREDICATES.split())
def test_float_comparisons(case):
    predicate, answers = case.split("=")
    y = i1(list(map(int, answers)))
    check(f"%y = arith.cmpf {predicate}, %a, %b : A", y, a=f16([0, 1, 2, np.nan]), b=f16([1] * 4))


def test_predicates_have_mlirs_numbers():
    body = '%y = "arith.cmp{}"(%a, %b) <{{predicate = {} : i64}}> : (A, B) -> Y'
    check(body.format("f", 11), i1([1, 0, 1]), a=f32([0, 1, np.nan]), b=f32([1, 1, 1]))
    check(body.format("i", 8), i1([1, 0, 0]), a=i8([-1, 1, 0]), b=i8([1, 1, 1]))


MATH = {"absf": abs, "rsqrt": lambda x: x**-0.5}
MATH_NAMES = """absf ceil floor trunc sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p erf erfc
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"""


@pytest.mark.parametrize("name", MATH_NAMES.split())
def test_math(name):
    a = f32([1.5, 3] if name == "acosh" else [0.25, 0.875])
    y = f32([(MATH.get(name) or getattr(math, name))(float(x)) for x in a])
    check(f"%y = math.{name} %a : Y", y, a=a)


HALVES = f32([-2.5, -0.5, 0.49999997, 1.5, 2.5])


@pytest.mark.parametrize(
    ("body", "y", "operands"),
    [
        ("math.round %a : Y", f32([-3, -1, 0, 2, 3]), [HALVES]),
        ("math.roundeven %a : Y", f32([-2, 0, 0, 2, 2]), [HALVES]),
        ("math.powf %a, %b : Y", f32([8, 0.5]), [f32([2, 4]), f32([3, -0.5])]),
        ("math.fpowi %a, %b : A, B", f32([-8, 0.25]), [f32([-2, 4]), i32([3, -1])]),
        (
            "math.ipowi %a, %b : Y",
            i32([-8, 0, -1, 1]),
            [i32([-2, 2, -1, -1]), i32([3, -1, -3, -2])],
        ),
        ("math.atan2 %a, %b : Y", f32([3 * math.pi / 4]), [f32([1]), f32([-1])]),
        ("math.copysign %a, %b : Y", f32([-2]), [f32([2]), f32([-0.0])]),
        ("math.fma %a, %a, %b : Y", f32([2.0**-24]), [f32([1 + 2.0**-12]), f32([-1 - 2.0**-11])]),
        ("math.absi %a : Y", i8([3, -128]), [i8([-3, -128])]),
        ("math.isnan %a : A", i1([0, 0, 1]), [f32([1, np.inf, np.nan])]),
        ("math.isinf %a : A", i1([0, 1, 0]), [f32([1, np.inf, np.nan])]),
        ("math.isfinite %a : A", i1([1, 0, 0]), [f32([1, np.inf, np.nan])]),
        ("arith.remf %a, %b : Y", f32([-1, 1]), [f32([-7, 7]), f32([2, -2])]),
        ("arith.maximumf %a, %b : Y", f32([2, np.nan]), [f32([1, np.nan]), f32([2, 2])]),
        ("arith.maxnumf %a, %b : Y", f32([2, 2]), [f32([1, np.nan]), f32([2, 2])]),
        ("arith.minnumf %a, %b fastmath<nnan> : Y", f32([1, 2]), [f32([1, np.nan]), f32([2, 2])]),
        ("arith.cmpi slt, %a, %b : A", i1([1, 0]), [i1([1, 0]), i1([0, 1])]),
        ("arith.select %a, %b, %c : A, Y", i8([1, 4]), [i1([1, 0]), i8([1, 2]), i8([3, 4])]),
        ("arith.select %a, %b, %c : Y", i8([3, 4]), [np.False_, i8([1, 2]), i8([3, 4])]),
        ("arith.extsi %a : A to Y", i32([-1, 0]), [i1([1, 0])]),
        ("arith.extui %a : A to Y", i32([255, 1]), [i8([-1, 1])]),
        ("arith.extui %a : A to Y", i32([15, 1]), [typed("i4")([-1, 1])]),
        ("arith.trunci %a : A to Y", i1([0, 1]), [i8([2, 3])]),
        ("arith.trunci %a : A to Y", i8([-1, 44]), [i32([255, 300])]),
        ("arith.index_cast %a : A to Y", -1, [np.int32(-1)]),
        ("arith.index_castui %a : A to Y", 2**32 - 1, [np.int32(-1)]),
        ("arith.sitofp %a : A to Y", f16([-1]), [i8([-1])]),
        ("arith.uitofp %a : A to Y", f16([1, 0]), [i1([1, 0])]),
        ("arith.fptosi %a : A to Y", i32([-2, 0, 0, 1, 2]), [HALVES]),
        ("arith.fptoui %a : A to Y", i8([-56]), [f32([200.75])]),
        ("arith.truncf %a to_nearest_even : A to Y", f16([0.5]), [f32([0.5])]),
        ("arith.bitcast %a : A to Y", i32([0x3F800000]), [f32([1])]),
        ("affine.apply affine_map<(i)[n] -> (i * 2 + n floordiv 4)>(%a)[%b]", 4, [3, -5]),
        ("affine.min affine_map<(i)[n] -> (16, n - i)>(%a)[%b]", 4, [16, 20]),
        ("affine.max affine_map<()[n] -> (n mod 3, n ceildiv 4)>()[%a]", 2, [-1]),
        ("affine.linearize_index disjoint [%a, %b, %a] by (%b, 10) : Y", 2 * 30 + 32, [2, 3]),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_one_op(body, y, operands):
    check(f"%y = {body}", y, **dict(zip("abc", operands, strict=False)))


def test_delinearize():
    body = "%d:3 = affine.delinearize_index %a into (9, %b, 10) : Y, Y, Y\n"
    for digit, y in enumerate((4, 2, 7)):
        check(body + f"%y = arith.maxsi %d#{digit}, %d#{digit} : Y", y, a=147, b=3)


def test_a_division_by_zero_is_an_error():
    program = al.parse(function("%y = arith.divsi %a, %b : Y", 0, a=0, b=0))
    with pytest.raises(al.IRError, match=r"2:6: arith\.divsi: it divides by %b, which is 0"):
        program.run(1, 0)
