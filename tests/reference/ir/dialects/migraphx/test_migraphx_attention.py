"""`migraphx.attention` against its definition, computed one query at a time."""

import re

import numpy as np
import pytest

import attnladder as al
from attnladder.climb import climb
from attnladder.reference.ir.modules.module_printer import to_text
from support.single_op import f16, f32, i8, i32, shaped_type

RNG = np.random.default_rng(0)
Q, K, V = (f16(RNG.normal(size=shape)) for shape in [(2, 4, 3, 5), (2, 2, 5, 8), (2, 2, 8, 6)])
LAST, PAST = i32([[7, 5, 6, 4], [4, 7, 4, 5]]), i32([[4, 5, 4, 6], [5, 4, 4, 4]])
LENGTHS = {"current_seq_len": LAST, "prefix_offset": PAST}


def module(clauses="", lengths=(), *, lse=False, splits=0, matrices=(Q, K, V), region=None):
    """The text and its arguments. `region` is (its ops, the scores' dtype, its other input)."""
    arguments = [*matrices, *(LENGTHS[name] for name in lengths)]
    lists = [f"{name}(%x{3 + i} : {shaped_type(LENGTHS[name])})" for i, name in enumerate(lengths)]
    rows = (2, 4, splits, 3) if splits else (2, 4, 3)
    body = ""
    if region:
        ops, dtype, other = region
        qk, scores = (shaped_type(x(np.zeros((*rows, 8 // (splits or 1))))) for x in (dtype, f16))
        lists.insert(0, f"pre_softmax_inputs(%x{len(arguments)} : {shaped_type(other)})")
        arguments.append(other)
        body = f"""^bb0(%qk: {qk}, %other: {shaped_type(other)}):
            %s = {ops} %qk, %other : {qk}, {shaped_type(other)} -> {scores}
            migraphx.yield %s : {scores}"""
    made = [f16(np.zeros((*rows, 6))), f32(np.zeros(rows))][: 1 + lse]
    results, names = ", ".join(map(shaped_type, made)), ", ".join(["%out", "%lse"][: 1 + lse])
    declared = ", ".join(f"%x{i}: {shaped_type(x)}" for i, x in enumerate(arguments))
    text = f"""func.func @f({declared}) -> ({results}) {{
        {names} = migraphx.attention %x0, %x1, %x2 {" ".join(lists)} {{ {body}
        }} {clauses} : {", ".join(map(shaped_type, matrices))} -> {results}
        return {names} : {results}
    }}"""
    return text, arguments


def check(text, arguments, sees, logit=lambda score: score, splits=0):
    program = al.parse(text)
    q, k, v = (x.astype(np.float64) for x in arguments[:3])
    results = program.run(*arguments, rung="exact")
    for b, h, split, i in np.ndindex(2, 4, splits or 1, 3):
        own = np.arange(8).reshape(splits or 1, -1)[split]
        visible = [j for j in own if sees(i, j, LAST[b, h], PAST[b, h])]
        weights = np.exp([logit(q[b, h, i] @ k[b, h // 2, :, j]) for j in visible])
        expected = weights @ v[b, h // 2, visible] / weights.sum(), np.log(weights.sum())
        for found, wanted in zip(results, expected, strict=False):
            np.testing.assert_allclose(found[(b, h, split, i) if splits else (b, h, i)], wanted)
    return program


MASKS = [
    ("", [], lambda i, j, last, past: True),
    ("features = causal", [], lambda i, j, last, past: j <= i),
    ("features = kvcache", ["current_seq_len"], lambda i, j, last, past: j <= last),
    (
        'features = "causal|prefix_offset"',
        ["prefix_offset"],
        lambda i, j, last, past: j <= i + past,
    ),
    (
        'softmax_type = f32 features = "kvcache|causal|prefix_offset|sliding_window" '
        "slidingWindowSize = 3",
        LENGTHS,
        lambda i, j, last, past: last - 3 <= j <= min(last, i + past),
    ),
]


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize(("clauses", "lengths", "sees"), MASKS)
def test_masks_grouped_heads_and_lse(clauses, lengths, sees, lse):
    text, arguments = module(clauses, lengths, lse=lse)
    program = check(text, arguments, sees)
    check(to_text(program.function), arguments, sees)
    report = climb(program, arguments, top="online")
    assert report.ok
    assert report.attentions


def test_each_split_counts_its_keys_from_the_first_of_all():
    clauses = 'features = "kvcache|splitkv" splitKV = 2'
    text, arguments = module(clauses, ["current_seq_len"], lse=True, splits=2)
    check(text, arguments, lambda i, j, last, past: j <= last, splits=2)


def test_a_region_dequantises_integer_scores():
    region = "migraphx.dequantizelinear", i32, f16([[[[0.125]]]])
    text, arguments = module(matrices=(i8(2 * Q), i8(2 * K), V), region=region)
    check(text, arguments, lambda *_: True, lambda score: score / 8)


@pytest.mark.parametrize(("features", "causal"), [("1 : i32", False), ("3 : i32", True)])
def test_generic_form(features, causal):
    arguments = [Q, K, V, LAST]
    types, result = [*map(shaped_type, arguments)], shaped_type(f16(np.zeros((2, 4, 3, 6))))
    text = f"""func.func @f({", ".join(f"%x{i}: {x}" for i, x in enumerate(types))}) -> {result} {{
        %0 = "migraphx.attention"(%x0, %x1, %x2, %x3)
            <{{features = {features}, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0>}}>
            ({{ "migraphx.yield"() : () -> () }}) : ({", ".join(types)}) -> {result}
        return %0 : {result}
    }}"""
    check(text, arguments, lambda i, j, last, past: j <= (min(i, last) if causal else last))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (module("features = casual"), "there is no feature casual"),
        (module("features = kvcache"), "the feature kvcache lacks its operand"),
        (module("", ["current_seq_len"]), "of kvcache, but not the feature"),
        (module("features = prefix_offset", ["prefix_offset"]), "prefix_offset needs causal"),
        (module("features = sliding_window slidingWindowSize = 2"), "window needs kvcache"),
        (module("features = splitkv splitKV = 2", splits=2), "have an lse result"),
        (module("features = splitkv splitKV = 3", splits=3, lse=True), "divide 8 keys"),
        (module("softmax_type = i32"), "must be floats"),
        (module(matrices=(Q, K.mT, V)), "must end in MxD, DxN and NxE"),
        (module(matrices=(Q[:, :3], K, V)), "each must divide Q's"),
        (module(splits=2), "the result has shape 2x4x3x6"),
        (module(region=("migraphx.dequantizelinear", i32, f16([1]))), "its region must take"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(given, reason):
    with pytest.raises(al.IRError, match=rf":2:\d+: migraphx.attention: .*{re.escape(reason)}"):
        al.parse(given[0])
