"""Reading and checking `migraphx.attention`, which is decomposed as soon as it is read."""

import re
from itertools import islice

from attnladder.reference.ir.core.attributes import SEGMENTS, Constant, DenseArray, Opaque
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type, same_types, shape_text, types_text
from attnladder.reference.ir.dialects.migraphx.migraphx_decompose import Attention, decompose
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    require_float,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import unchanged
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser

_OPERAND_LISTS = ("pre_softmax_inputs", "current_seq_len", "prefix_offset")
_FEATURES = ("kvcache", "causal", "prefix_offset", "sliding_window", "splitkv")


def _parse(parser: Parser, op: Op) -> None:
    matrices = parser.operands()
    lists = [forms.operand_list(parser, keyword) for keyword in _OPERAND_LISTS]
    op.operands = [*matrices, *(value for values in lists for value in values)]
    op.attributes[SEGMENTS] = DenseArray("i32", [1, 1, 1, *map(len, lists)])
    op.regions = [parser.region(implicit="migraphx.yield")]
    while parser.at("softmax_type", "features", "splitKV", "slidingWindowSize"):
        name = parser.take().text
        parser.expect("=")
        if name == "softmax_type":
            op.attributes["softmaxType"] = parser.type()
        else:  # `attribute` would take the colon that follows for this value's own
            op.attributes[name] = parser.take().text if name == "features" else parser.integer()
    op.attributes |= parser.dictionary()
    parser.expect(":")
    parser.check_types(matrices, parser.types())
    parser.expect("->")
    for type in parser.types():
        op.add_result(type)


def _is_causal(op: Op, implied: set[str]) -> bool:
    """Every other feature shows in an operand or an attribute, and the two must agree."""
    given = op.attributes.get("features", "")
    if isinstance(given, int | Constant):  # the generic form has one bit a feature
        return op.integer("features").bit_count() > len(implied)
    text = re.sub(r".*features", "", given.text if isinstance(given, Opaque) else str(given))
    named = set(re.findall(r"\w+", text)) - {"none"}
    if unknown := named - set(_FEATURES):
        raise Invalid(f"there is no feature {min(unknown)}; there are {', '.join(_FEATURES)}")
    if missing := named - implied - {"causal"}:
        raise Invalid(f"the feature {min(missing)} lacks its operand or attribute")
    if unnamed := implied - named:
        raise Invalid(f"it has the operand or attribute of {min(unnamed)}, but not the feature")
    return "causal" in named


def _read(op: Op) -> Attention:
    counts, operands = op.integers(SEGMENTS), iter(op.operands)
    optional_fit = len(counts) == 6 and counts[3] >= 0 and set(counts[4:]) <= {0, 1}
    if not optional_fit or counts[:3] != [1, 1, 1] or sum(counts) != len(op.operands):
        raise Invalid("it takes Q, K, V, the region's inputs, and at most one of each length")
    (q,), (k,), (v,), inputs, last_key, past_len = (list(islice(operands, n)) for n in counts)
    window, splits = (
        op.integer(name) if name in op.attributes else None
        for name in ("slidingWindowSize", "splitKV")
    )
    present = (bool(last_key), False, bool(past_len), window is not None, splits is not None)
    causal = _is_causal(op, {name for name, on in zip(_FEATURES, present, strict=True) if on})
    softmax_type = op.attributes.get("softmaxType", v.type)
    if not (isinstance(softmax_type, Type) and softmax_type.is_float and v.type.is_float):
        raise Invalid("V and the softmax's type must be floats")
    last, past = (next(iter(each), None) for each in (last_key, past_len))
    return Attention(q, k, v, inputs, last, past, causal, window, splits, softmax_type.element)


def _verify(op: Op) -> None:
    attention = _read(op)
    q, k, v = (x.type.static_shape for x in (attention.q, attention.k, attention.v))
    require_same_element(attention.q, attention.k)
    require_float(*op.results)
    if not 2 <= len(q) == len(k) == len(v) or q[-1] != k[-2] or k[-1] != v[-2]:
        shapes = ", ".join(map(shape_text, (q, k, v)))
        raise Invalid(f"Q, K and V must end in MxD, DxN and NxE, but they are {shapes}")
    batch, keys = q[:-2], k[-1]
    if k[:-2] != v[:-2] or any(not n or all % n for all, n in zip(batch, k, strict=False)):
        raise Invalid("K and V must have the same leading axes, and each must divide Q's")
    for length in filter(None, (attention.last_key, attention.past_len)):
        own = length.type.shape
        if length.type.dtype != "int32" or not (own == batch[: len(own)] or set(own) == {1}):
            raise Invalid(f"{length.name} must hold an i32 for each of {shape_text(batch)}")
    if attention.past_len and not attention.causal:
        raise Invalid("the feature prefix_offset needs causal")
    if attention.window is not None and not (attention.last_key and 0 < attention.window <= keys):
        raise Invalid(f"a sliding window needs kvcache, and a size from 1 to {keys}")
    if attention.splits is not None:
        if attention.splits < 2 or keys % attention.splits or len(op.results) < 2:
            raise Invalid(f"splitKV must be above 1, divide {keys} keys, and have an lse result")
        batch, keys = (*batch, attention.splits), keys // attention.splits
    require_shape(op, (*batch, q[-2], v[-1]))
    if any(lse.type.shape != (*batch, q[-2]) for lse in op.results[1:]):
        raise Invalid(f"its lse must have the shape {shape_text((*batch, q[-2]))}")
    element = attention.q.type.element if attention.q.type.is_float else "i32"
    _verify_region(op, Type(element, (*batch, q[-2], keys), True), attention.region_inputs)


def _verify_region(op: Op, scores: Type, inputs: list[Value]) -> None:
    region = op.regions[0]
    if not inputs and not (region.ops and region.yielded):
        return
    given = [scores, *(value.type for value in inputs)]
    if not same_types(given, [value.type for value in region.arguments]):
        raise Invalid(f"its region must take {types_text(given)}")
    if not region.ops or [value.type.shape for value in region.yielded] != [scores.shape]:
        raise Invalid(f"its region must yield the scores, a {shape_text(scores.shape)}")


OPS = {
    "attention": OpDefinition(
        unchanged,
        _verify,
        ANY_NUMBER,
        syntax=_parse,
        results=(1, 2),
        regions=1,
        expand=lambda op: decompose(op, _read(op)),
    ),
    "yield": OpDefinition(
        unchanged, lambda op: None, (0, 1), Role.TERMINATOR, forms.terminator, results=0
    ),
}
