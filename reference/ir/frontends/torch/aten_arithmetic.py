"""The rules of ATen's ops that work element by element, and of its reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Unsupported
from attnladder.reference.ir.frontends.arrays import layers, reducing, traced
from attnladder.reference.ir.frontends.arrays.rearranging import broadcast
from attnladder.reference.ir.frontends.arrays.traced import (
    COMPARISONS,
    Number,
    Operand,
    Traced,
    apply,
    cast,
    where,
    widened,
)
from attnladder.reference.ir.frontends.arrays.tracer import total
from attnladder.reference.ir.frontends.signatures import Call, Rule, Table, named
from attnladder.reference.ir.rewriting.scalar_builder import BIT, F32

RULES: Table = {}
rule = partial(named, RULES)


def _as(element: Type, *operands: Operand) -> list[Operand]:
    return [cast(x, element) if isinstance(x, Traced) else x for x in operands]


def _computed(call: Call, function: Callable[..., Traced], x: Traced, *others: Operand) -> Traced:
    """`function` in the result's type. Beside narrow floats, a Python number keeps f32's digits."""
    element = call.element
    numbers = [each for each in others if not isinstance(each, Traced)]
    if element.is_float and element.bits < F32.bits and not all(_fits(n, element) for n in numbers):
        element = F32
    return cast(function(*_as(element, x, *others)), call.element)


def _fits(number: Number, element: Type) -> bool:
    return (
        isinstance(number, int | float)
        and float(np.float64(number).astype(element.dtype)) == number
    )


def _overloads(*names: str) -> list[str]:
    return [f"{name}.{kind}" for name in names for kind in ("Tensor", "Scalar")]


def _binary(function: Callable[[Traced, Operand], Traced]) -> Rule:
    def binary(call: Call, x: Traced, y: Operand) -> Traced:
        return _computed(call, function, x, y)

    return binary


def _sum(function: Callable[[Traced, Operand], Traced]) -> Rule:
    def with_alpha(call: Call, x: Traced, y: Operand, alpha: int | float = 1) -> Traced:
        if alpha != 1 and isinstance(y, Traced):
            y = cast(y, call.element) * alpha
        elif alpha != 1:
            y = y * alpha  # type: ignore[operator]
        return _computed(call, function, x, y)

    return with_alpha


def _promoted(x: Traced, y: Operand) -> Type:
    """The type in which PyTorch compares the two: a float beats an integer, then a tensor with axes
    beats one without, and then the wider wins."""
    if not isinstance(y, Traced):
        is_enough = x.element.is_float or (x.element != BIT and not isinstance(y, float))
        return x.element if is_enough else F32
    best = max(
        x, y, key=lambda t: (t.element.is_float, t.element != BIT, t.rank > 0, t.element.bits)
    )
    return best.element


def _comparison(name: str) -> Rule:
    def compare(call: Call, x: Traced, y: Operand) -> Traced:
        return apply(name, *_as(_promoted(x, y), x, y))

    return compare


def _floor_divide(x: Traced, y: Operand) -> Traced:
    return apply("floor", x / y) if x.element.is_float else (x - traced.floor_remainder(x, y)) / y


def _power(x: Traced, y: Operand) -> Traced:
    return x * x if y == 2 else apply("pow", x, y)


def _of_floats(function: Callable[[Traced], Traced]) -> Rule:
    return lambda call, x: cast(function(widened(x)), call.element)


def _rounding(name: str) -> Rule:
    return lambda call, x: apply(name, x) if x.element.is_float else x


def _logical(name: str) -> Rule:
    return lambda call, x, y: apply(name, cast(x, BIT), cast(y, BIT))


_EXPONENTIAL = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
_TRIGONOMETRIC = ("sin", "cos", "tan", "atan", "tanh")
_WITH_OVERLOADS: dict[str, Callable[[Traced, Operand], Traced]] = {
    "mul": Traced.__mul__,
    "div": Traced.__truediv__,
    "fmod": partial(apply, "rem"),
    "remainder": traced.floor_remainder,
    **{f"bitwise_{name}": partial(apply, name) for name in ("and", "or", "xor")},
    **{f"__{name}__": partial(apply, name) for name in ("and", "or", "xor")},
}
for _name, _function in _WITH_OVERLOADS.items():
    rule(*_overloads(_name))(_binary(_function))
for _name in COMPARISONS:
    rule(*_overloads(_name))(_comparison(_name))
for _name in *_EXPONENTIAL, *_TRIGONOMETRIC, "sqrt", "rsqrt", "erf":
    RULES[_name] = _of_floats(partial(apply, _name))

rule(*_overloads("add"))(_sum(Traced.__add__))
rule(*_overloads("sub"))(_sum(Traced.__sub__))
rule("pow.Tensor_Scalar", "pow.Tensor_Tensor")(_binary(_power))
rule("floor_divide", "floor_divide.Scalar")(_binary(_floor_divide))
RULES |= {
    "maximum": _binary(partial(apply, "max")),
    "minimum": _binary(partial(apply, "min")),
    "max.other": _binary(partial(apply, "max")),
    "min.other": _binary(partial(apply, "min")),
    "atan2": _binary(partial(apply, "atan2")),
    "neg": lambda call, x: -x,
    "abs": lambda call, x: apply("abs", x),
    "square": lambda call, x: x * x,
    "sign": lambda call, x: traced.sign(x),
    "reciprocal": _of_floats(lambda x: 1 / x),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "round": _rounding("roundeven"),
    "relu": lambda call, x: apply("max", x, 0),
    "sigmoid": _of_floats(layers.sigmoid),
    "silu": _of_floats(lambda x: x * layers.sigmoid(x)),
    "log_sigmoid": _of_floats(lambda x: -layers.softplus(-x)),
    "isnan": lambda call, x: apply("ne", x, x),
    "isinf": lambda call, x: apply("isinf", widened(x)),
    "isfinite": lambda call, x: apply("isfinite", widened(x)),
    "isneginf": lambda call, x: apply("eq", widened(x), -math.inf),
    "bitwise_not": lambda call, x: ~x,
    "logical_not": lambda call, x: ~cast(x, BIT),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "complex": lambda call, real, imag: apply("complex", real, imag),
    "real": lambda call, x: apply("re", x),
    "imag": lambda call, x: apply("im", x),
    "polar": lambda call, r, angle: apply(
        "complex", r * apply("cos", angle), r * apply("sin", angle)
    ),
}


@rule(*_overloads("rsub"))
def rsub(call: Call, x: Traced, y: Operand, alpha: int | float = 1) -> Traced:
    return _computed(call, lambda x, y: y - (x if alpha == 1 else x * alpha), x, y)


@rule("pow.Scalar")
def power_of_number(call: Call, base: Number, x: Traced) -> Traced:
    return _computed(call, lambda x, base: apply("pow", base, x), x, base)


@rule("div.Tensor_mode", "div.Scalar_mode")
def divide(call: Call, x: Traced, y: Operand, mode: str | None) -> Traced:
    quotient = _computed(call, _floor_divide if mode == "floor" else Traced.__truediv__, x, y)
    return apply("trunc", quotient) if mode == "trunc" and call.element.is_float else quotient


@rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def choose(call: Call, condition: Traced, yes: Operand, no: Operand) -> Traced:
    yes, no = _as(call.element, yes, no)
    return where(cast(condition, BIT), yes, no, call.element)


@rule(*_overloads("masked_fill"))
def masked_fill(call: Call, x: Traced, mask: Traced, fill: Operand) -> Traced:
    return where(cast(mask, BIT), _as(x.element, fill)[0], x)


@rule("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor", "hardtanh")
def clamp(call: Call, x: Traced, low: Operand | None, high: Operand | None = None) -> Traced:
    for name, limit in ("max", low), ("min", high):
        x = x if limit is None else apply(name, *_as(call.element, x, limit))
    return x


@rule("clamp_max", "clamp_max.Tensor")
def clamp_max(call: Call, x: Traced, high: Operand) -> Traced:
    return apply("min", *_as(call.element, x, high))


@rule("nan_to_num")
def nan_to_num(
    call: Call, x: Traced, nan: float | None, highest: float | None, lowest: float | None
) -> Traced:
    return layers.without_nan(x, nan or 0, lowest, highest) if x.element.is_float else x


@rule("gelu")
def gelu(call: Call, x: Traced, approximate: str = "none") -> Traced:
    return layers.in_f32(layers.gelu, x, approximate)


@rule("softplus")
def softplus(call: Call, x: Traced, beta: float, threshold: float) -> Traced:
    return layers.in_f32(
        lambda x: where(x * beta > threshold, x, layers.softplus(x * beta) / beta), x
    )


@rule("leaky_relu")
def leaky_relu(call: Call, x: Traced, slope: float) -> Traced:
    return layers.in_f32(lambda x: where(x < 0, x * slope, x), x)


@rule("elu")
def elu(call: Call, x: Traced, alpha: float, scale: float, input_scale: float) -> Traced:
    return layers.in_f32(
        lambda x: where(x > 0, x, apply("expm1", x * input_scale) * alpha) * scale, x
    )


@rule(
    "to.dtype", "to.dtype_layout", "to.device", "to.other", "to.prim_Device", "_to_copy", "type_as"
)
@rule("clone", "contiguous", "detach", "alias", "lift_fresh_copy")
@rule("torch.prims.convert_element_type")
def converted(call: Call, x: Traced, *_: object) -> Traced:
    return cast(x, call.element)


@rule("copy", "fill.Tensor")
def copy(call: Call, like: Traced, x: Traced, *_: object) -> Traced:
    return broadcast(cast(x, like.element), like.sizes)


# Reductions.

Dims = int | list[int] | None


def _axes(x: Traced, dims: Dims) -> Sequence[int]:
    """None, and also an empty list, mean every axis."""
    return [dims] if isinstance(dims, int) else dims or range(x.rank)


def _reduction(name: str) -> Rule:
    def along(call: Call, x: Traced, dims: Dims = None, keep: bool = False, *_: object) -> Traced:
        return reducing.reduce(name, cast(x, call.element), _axes(x, dims), keep)

    return along


def _of_everything(reduction: Rule) -> Rule:
    def of_everything(call: Call, x: Traced, dtype: object = None) -> Traced:
        result: Traced = reduction(call, x, None, False)
        return result

    return of_everything


def _extreme(name: str) -> Rule:
    def with_position(call: Call, x: Traced, dim: int, keep: bool) -> tuple[Traced, Traced]:
        return reducing.reduce(name, x, [dim], keep), reducing.position_of(name, x, dim, keep)

    return with_position


def _position(name: str) -> Rule:
    def position(call: Call, x: Traced, dim: int, keep: bool) -> Traced:
        return reducing.position_of(name, x, dim, keep)

    return position


@rule("mean.dim")
def mean(call: Call, x: Traced, dims: Dims, keep: bool, *_: object) -> Traced:
    return reducing.mean(cast(x, call.element), _axes(x, dims), keep)


rule("sum.dim_IntList")(_reduction("add"))
rule("prod.dim_int")(_reduction("mul"))
rule("any", "any.dim", "any.dims")(_reduction("or"))
rule("all", "all.dim", "all.dims")(_reduction("and"))
for _name in "max", "min":
    rule(_name, f"a{_name}")(_reduction(_name))
    RULES |= {f"{_name}.dim": _extreme(_name), f"arg{_name}": _position(_name)}
RULES |= {"sum": _of_everything(_reduction("add")), "mean": _of_everything(mean)}


@rule("var.correction", "var.dim", "var_mean.correction", "var_mean.dim")
def variance_and_mean(
    call: Call, x: Traced, dims: Dims, correction: int | float | None, keep: bool
) -> tuple[Traced, Traced]:
    axes, wide = _axes(x, dims), widened(x)
    centred = wide - reducing.mean(wide, axes, keep=True)
    count = traced.full(call.tracer, [], total(map(x.size, axes)), wide.element)
    squares = reducing.reduce("add", centred * centred, axes, keep)
    variance = squares / (count - (1 if correction is None else correction))
    return cast(variance, x.element), reducing.mean(x, axes, keep)


@rule("linalg_vector_norm", "norm.ScalarOpt_dim", "linalg_norm")
def norm(call: Call, x: Traced, order: float | None, dims: Dims, keep: bool, *_: object) -> Traced:
    if order not in (None, 1, 2) or (
        order and "linalg_norm" in call.op.name and len(_axes(x, dims)) > 1
    ):
        raise Unsupported("it is supported only for a vector's norms of order 1 and 2")
    return cast(layers.norm(widened(x), _axes(x, dims), keep, squared=order != 1), call.element)


@rule("logsumexp")
def log_sum_exp(call: Call, x: Traced, dims: Dims, keep: bool) -> Traced:
    return layers.in_f32(layers.log_sum_exp, x, _axes(x, dims), keep)


@rule("cumsum")
def cumulative_sum(call: Call, x: Traced, dim: int, *_: object) -> Traced:
    return layers.cumulative_sum(cast(x, call.element), dim)
