"""The rules of ONNX's operators that compute: element by element, along axes, or whole layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Invalid, Unsupported
from attnladder.reference.ir.frontends.arrays import layers, lookups, reducing, traced
from attnladder.reference.ir.frontends.arrays.rearranging import merge_axes, reshape, swap_axes
from attnladder.reference.ir.frontends.arrays.traced import Traced, apply, cast, where
from attnladder.reference.ir.frontends.signatures import Call, Rule, Table, binary, named, unary

RULES: Table = {}
rule = partial(named, RULES)

# By their numbers in ONNX's `TensorProto.DataType`.
_ELEMENTS = {1: "f32", 2: "ui8", 3: "i8", 4: "ui16", 5: "i16", 6: "i32", 7: "i64", 9: "i1"}
_ELEMENTS |= {10: "f16", 11: "f64", 12: "ui32", 13: "ui64", 16: "bf16"}


def element_numbered(number: int) -> Type:
    if number not in _ELEMENTS:
        raise Unsupported(f"the data type {number} is not supported")
    return Type(_ELEMENTS[number])


def _of_any_number(name: str) -> Rule:
    return lambda call, first, *others: reduce(partial(apply, name), others, first)


for _name in [
    "Abs",
    "Exp",
    "Log",
    "Sqrt",
    "Sin",
    "Cos",
    "Tan",
    "Atan",
    "Tanh",
    "Erf",
    "Floor",
    "Ceil",
]:
    RULES[_name] = unary(_name.lower())
for _name in ["Add", "Sub", "Mul", "Div", "And", "Or", "Xor"]:
    RULES[_name] = binary(_name.lower())
RULES |= {
    "Equal": binary("eq"),
    "Less": binary("lt"),
    "LessOrEqual": binary("le"),
    "Greater": binary("gt"),
    "GreaterOrEqual": binary("ge"),
    "BitwiseAnd": binary("and"),
    "BitwiseOr": binary("or"),
    "Max": _of_any_number("max"),
    "Min": _of_any_number("min"),
    "Sum": _of_any_number("add"),
    "Round": unary("roundeven"),
    "Identity": lambda call, x: x,
    "Neg": lambda call, x: -x,
    "Not": lambda call, x: ~x,
    "BitwiseNot": lambda call, x: ~x,
    "Sign": lambda call, x: traced.sign(x),
    "Reciprocal": lambda call, x: 1 / x,
    "IsNaN": lambda call, x: apply("ne", x, x),
    "Where": lambda call, condition, yes, no: where(condition, yes, no),
    "Relu": lambda call, x: apply("max", x, 0),
    "Sigmoid": lambda call, x: layers.in_f32(layers.sigmoid, x),
    "Softplus": lambda call, x: layers.in_f32(layers.softplus, x),
    "MatMul": lambda call, a, b: reducing.matmul(a, b),
}


@rule("Cast")
def cast_to(call: Call, x: Traced, *, to: int, saturate: int = 1, round_mode: str = "") -> Traced:
    """The two settings concern only FP8, which is refused."""
    return cast(x, element_numbered(to))


@rule("CastLike")
def cast_like(call: Call, x: Traced, like: Traced, *, saturate: int = 1) -> Traced:
    if like.element.is_float and like.element.bits <= 8:
        raise Unsupported("a cast to FP8 is not supported")
    return cast(x, like.element)


@rule("Pow")
def power(call: Call, x: Traced, exponent: Traced) -> Traced:
    element = x.element if x.element.is_float else exponent.element
    return cast(apply("pow", cast(x, element), cast(exponent, element)), x.element)


@rule("Mod")
def mod(call: Call, x: Traced, y: Traced, *, fmod: bool = False) -> Traced:
    if (
        not fmod
        and x.known is not None
        and y.known is not None
        and y.known.size == 1
        and y.known.item()
    ):
        return traced.holding(call.tracer, x.known % y.known, x.element)
    return apply("rem", x, y) if fmod else traced.floor_remainder(x, y)


@rule("Clip")
def clip(
    call: Call, x: Traced, min: Traced | float | None = None, max: Traced | float | None = None
) -> Traced:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


@rule("IsInf")
def is_inf(
    call: Call, x: Traced, *, detect_negative: bool = True, detect_positive: bool = True
) -> Traced:
    negative, positive = apply("eq", x, -math.inf), apply("eq", x, math.inf)
    return (negative & detect_negative) | (positive & detect_positive)


@rule("Gelu")
def gelu(call: Call, x: Traced, *, approximate: str = "none") -> Traced:
    return layers.in_f32(layers.gelu, x, approximate)


@rule("Swish")
def swish(call: Call, x: Traced, *, alpha: float = 1.0) -> Traced:
    return layers.in_f32(lambda x: x * layers.sigmoid(x * alpha), x)


@rule("LeakyRelu")
def leaky_relu(call: Call, x: Traced, *, alpha: float = 0.01) -> Traced:
    return where(x < 0, x * alpha, x)


@rule("Dropout")
def dropout(
    call: Call, x: Traced, ratio: object = None, is_training: bool | None = None, *, seed: int = 0
) -> tuple[Traced, Unsupported]:
    if is_training:
        raise Unsupported("dropout is random; export the model after `model.eval()`")
    return x, Unsupported("its mask is not supported")


def _reduction(function: Callable[[Traced, Sequence[int], bool], Traced]) -> Rule:
    def reduction(
        call: Call,
        x: Traced,
        axes: list[int] | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Traced:
        return function(x, axes or ([] if noop_with_empty_axes else range(x.rank)), keepdims)

    return reduction


def _position(name: str) -> Rule:
    def position(
        call: Call, x: Traced, *, axis: int = 0, keepdims: bool = True, select_last_index: int = 0
    ) -> Traced:
        if not select_last_index:
            return reducing.position_of(name, x, axis, keepdims)
        return (
            x.size(axis) - 1 - reducing.position_of(name, lookups.flip(x, [axis]), axis, keepdims)
        )

    return position


RULES |= {
    "ReduceSum": _reduction(partial(reducing.reduce, "add")),
    "ReduceProd": _reduction(partial(reducing.reduce, "mul")),
    "ReduceMax": _reduction(partial(reducing.reduce, "max")),
    "ReduceMin": _reduction(partial(reducing.reduce, "min")),
    "ReduceMean": _reduction(reducing.mean),
    "ReduceL1": _reduction(partial(layers.norm, squared=False)),
    "ReduceL2": _reduction(partial(layers.in_f32, partial(layers.norm, squared=True))),
    "ReduceLogSumExp": _reduction(partial(layers.in_f32, layers.log_sum_exp)),
    "ArgMax": _position("max"),
    "ArgMin": _position("min"),
}


@rule("CumSum")
def cumulative_sum(
    call: Call, x: Traced, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Traced:
    if exclusive or reverse:
        raise Unsupported("only an inclusive sum from the front is supported")
    return layers.cumulative_sum(x, axis)


def _softmax(function: Callable[[Traced, int], Traced]) -> Rule:
    def softmax(call: Call, x: Traced, *, axis: int | None = None) -> Traced:
        if call.opset and call.opset < 13:  # it ran over all the axes from `axis` on
            flat = merge_axes(x, 1 if axis is None else axis, -1)
            return reshape(layers.in_f32(function, flat, -1), x.sizes)
        return layers.in_f32(function, x, -1 if axis is None else axis)

    return softmax


RULES |= {"Softmax": _softmax(layers.softmax), "LogSoftmax": _softmax(layers.log_softmax)}


@rule("Gemm")
def gemm(
    call: Call,
    a: Traced,
    b: Traced,
    c: Traced | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Traced:
    product = reducing.matmul(
        swap_axes(a, 0, 1) if transA else a, swap_axes(b, 0, 1) if transB else b
    )
    product = product if alpha == 1 else product * alpha
    return product + (c if beta == 1 else c * beta) if c else product


@rule("Einsum")
def einsum(call: Call, *tensors: Traced, equation: str) -> Traced:
    return reducing.einsum(equation, tensors)


@rule("Conv")
def conv(
    call: Call,
    x: Traced,
    weight: Traced,
    bias: Traced | None = None,
    *,
    strides: list[int] | None = None,
    pads: list[int] | None = None,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: object = None,
    auto_pad: str = "NOTSET",
) -> Traced:
    if auto_pad not in ("NOTSET", "VALID"):
        raise Unsupported(f"the padding {auto_pad} is not supported")
    ones = [1] * (x.rank - 2)
    padding = pads or [0] * 2 * len(ones)
    return layers.convolution(x, weight, bias, strides or ones, padding, dilations or ones, group)


@rule("LayerNormalization", "RMSNormalization")
def normalisation(
    call: Call,
    x: Traced,
    scale: Traced,
    bias: Traced | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Traced, ...]:
    """It computes in f32 at least, whatever `stash_type` allows."""
    if not x.element.is_float:
        raise Invalid(f"it works on floats, not on {x.element}")
    centred = call.op.name.endswith("LayerNormalization")
    return tuple(layers.normalised(x, axis, scale, bias, epsilon, centred=centred))
