"""The rules of ATen's products, norms and softmaxes, and of PyTorch's two ops for attention."""

import math
from functools import partial

from attnladder.reference.ir.core.attributes import Symbol
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.errors import Unsupported
from attnladder.reference.ir.frontends.arrays import layers, reducing
from attnladder.reference.ir.frontends.arrays.rearranging import swap_axes, unsqueeze
from attnladder.reference.ir.frontends.arrays.reducing import matmul
from attnladder.reference.ir.frontends.arrays.traced import Traced, cast, iota, where
from attnladder.reference.ir.frontends.signatures import Call, Rule, Table, named, tensors_only

RULES: Table = {}
rule = partial(named, RULES)

rule("matmul", "mm", "bmm", "mv", "dot")(lambda call, a, b: matmul(a, b, call.element))


@rule("outer")
def outer(call: Call, a: Traced, b: Traced) -> Traced:
    return unsqueeze(cast(a, call.element), -1) * cast(b, call.element)


@rule("linear")
def linear(call: Call, x: Traced, weight: Traced, bias: Traced | None) -> Traced:
    product = matmul(x, swap_axes(weight, 0, -1))
    return product + bias if bias else product


@rule("addmm", "baddbmm")
def add_product(call: Call, x: Traced, a: Traced, b: Traced, beta: float, alpha: float) -> Traced:
    """With a `beta` of 0, even NaN in `x` is ignored."""
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@rule("einsum")
def einsum(call: Call, equation: str, tensors: list[Traced], *_: object) -> Traced:
    return reducing.einsum(equation, tensors)


@rule("conv1d", "conv2d", "conv3d")
def conv(
    call: Call,
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Traced:
    """A list of one number holds for every axis."""
    stride, padding, dilation = (
        each * (x.rank - 2) if len(each) == 1 else each for each in (stride, padding, dilation)
    )
    return layers.convolution(x, weight, bias, stride, padding * 2, dilation, groups)


@rule("convolution")
def convolution(
    call: Call,
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: object,
    groups: int,
) -> Traced:
    if transposed:
        raise Unsupported("a transposed convolution is not supported")
    result: Traced = conv(call, x, weight, bias, stride, padding, dilation, groups)
    return result


@rule("layer_norm", "native_layer_norm")
def layer_norm(
    call: Call,
    x: Traced,
    shape: list[object],
    weight: Traced | None,
    bias: Traced | None,
    epsilon: float,
    *_: object,
) -> tuple[Traced, ...]:
    return tuple(layers.normalised(x, -len(shape), weight, bias, epsilon))


@rule("rms_norm")
def rms_norm(
    call: Call, x: Traced, shape: list[object], weight: Traced | None, epsilon: float | None
) -> Traced:
    if epsilon is None:  # that of the type in which it computes
        epsilon = 2.0**-52 if x.element == Type("f64") else 2.0**-23
    return layers.normalised(x, -len(shape), weight, None, epsilon, centred=False)[0]


@rule("dropout")
def dropout(call: Call, x: Traced, probability: float, is_training: bool) -> Traced:
    _refuse_dropout(probability * is_training)
    return x


def _refuse_dropout(probability: float) -> None:
    if probability:
        raise Unsupported("dropout is random; export the model after `model.eval()`")


def _softmax(function: Rule) -> Rule:
    def softmax(call: Call, x: Traced, dim: int, *_: object) -> Traced:
        return layers.in_f32(function, cast(x, call.element), dim)

    return softmax


rule("softmax.int", "_softmax")(_softmax(layers.softmax))
rule("_safe_softmax")(_softmax(layers.safe_softmax))
rule("log_softmax.int", "_log_softmax")(_softmax(layers.log_softmax))


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    call: Call,
    q: Traced,
    k: Traced,
    v: Traced,
    mask: Traced | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = False,
) -> Traced:
    """Its causal mask starts at the top left, whatever the lengths."""
    _refuse_dropout(dropout_p)
    scores = layers.scaled_scores(q, k, scale)
    if mask:
        scores = layers.masked(scores, mask)
    if is_causal:
        row, key = layers.positions(scores)
        scores = layers.masked(scores, key <= row)
    return layers.weighted_values((layers.safe_softmax if mask else layers.softmax)(scores, -1), v)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention_for_cpu(
    call: Call,
    q: Traced,
    k: Traced,
    v: Traced,
    dropout_p: float,
    is_causal: bool,
    mask: Traced | None,
    scale: float | None,
) -> tuple[Traced, Unsupported]:
    out = scaled_dot_product_attention(call, q, k, v, mask, dropout_p, is_causal, scale)
    return out, Unsupported("its logsumexp is not supported")


@rule("torch.hop_flex_attention")
def flex_attention(
    call: Call,
    q: Traced,
    k: Traced,
    v: Traced,
    scale: float | None,
    *_: object,
    score_mod_fn: Symbol | None = None,
    mask_mod_fn: Symbol | None = None,
) -> tuple[Traced | Unsupported, ...]:
    """The two functions are written for one score. Traced on tensors, they give all at once."""
    scores = layers.scaled_scores(q, k, scale)
    index = [  # the batch, head, query and key of each score
        iota(call.tracer, [size] + [1] * (scores.rank - 1 - axis), 0, Type("i32"))
        for axis, size in enumerate(scores.sizes)
    ]

    def applied(function: Symbol, *arguments: Traced) -> Traced:
        return tensors_only(call.walker.inline(call.walker.body_of(function.name), arguments))[0]

    if score_mod_fn:
        scores = cast(applied(score_mod_fn, scores, *index), scores.element)
    if mask_mod_fn:
        scores = where(applied(mask_mod_fn, *index), scores, -math.inf)
    statistic = Unsupported("its logsumexp and its largest scores are not supported")
    return layers.weighted_values(layers.safe_softmax(scores, -1), v), statistic, statistic
