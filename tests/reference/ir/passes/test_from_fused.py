"""Modules from rocMLIR and TOSA become FlashAttention too, by way of the fused op."""

from dataclasses import replace

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects.fused import fused_spec
from attnladder.reference.ir.dialects.fused.fused_call import Call
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from support.passes import FLASH, cut_after, ops, public

QUICK = [
    "core/prefix_cache",
    "migraphx/mixr-attention-causal-add-non-inf-bf16",
    "migraphx/mixr-attention-causal-inverted-where-non-inf",
    "migraphx/mixr-attention-first-gemm-i8-f16",
    "migraphx/mixr-attention-flash-decoding-kvcache-prefix-causal",
    "migraphx/mixr-attention-lse",
    "migraphx/mixr-attention-sliding-window-kvcache",
]
SLOW = [
    "migraphx/mixr-attn-where",
    "migraphx/mixr-attention-gqa",
    "tosa/next-attention",
    "tosa/next-gqa-attention",
]


def assert_same_where_defined(ours, theirs):
    """A row that sees no key is NaN as written, and 0 in the fused op."""
    for mine, other in zip(ours, theirs, strict=True):
        defined = np.isfinite(other)
        assert defined.any()
        reach = np.abs(other[defined]).max()
        np.testing.assert_allclose(mine[defined], other[defined], rtol=0, atol=2e-6 * reach)


@pytest.mark.parametrize("name", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in SLOW])
def test_a_lifted_module_goes_on_within_the_bound(name):
    program, args = public(name)
    flash = program.opt("lift-attention,to-online,tile{block_kv=13},decompose")
    assert not flash.notes
    assert len(ops(flash, "scf.for")) == 1
    assert_same_where_defined(*(each.run(*args, rung="exact") for each in (flash, program)))

    lifted = program.opt("lift-attention")
    (fused,) = ops(lifted, fused_spec.ATTENTION)
    stage = cut_after(lifted, fused)
    values = {step.name: step.array for step in stage.trace(*args)}
    call = Call(fused, [values[operand.name] for operand in fused.operands])
    (online,) = ops(stage.opt("to-online"), iree_spec.ONLINE_ATTENTION)
    expected = expect(
        call.problem, replace(iree_spec.precision(online), output=fused.result.type.dtype)
    )
    rows = expected.lse > -np.inf
    for each in "to-online", "tile{block_kv=13}", "decompose":
        stage = stage.opt(each)
        out = call.as_heads(call.spec.results[0], stage.run(*args, rung="interpreter")[0])
        found = compare(out[rows], expected.out[rows], expected.out_bound[rows])
        assert found.ok, found.explain(f"after {each}, out")


def fused(loops, clauses, results='out "m e"', **types):
    types = {"q": "3x4xf32", "k": "5x4xf32", "v": "5x2xf32", "out": "3x2xf32"} | types
    outs = [f"tensor<{types.pop(name)}>" for name in list(types) if name.startswith("out")]
    names, outs = ", ".join(f"%r{at}" for at in range(len(outs))), ", ".join(outs)
    tensors = [f"tensor<{type}>" for type in types.values()]
    arguments = ", ".join(f"%{name}: {type}" for name, type in zip(types, tensors, strict=True))
    return al.parse(f"""func.func @f({arguments}) -> ({outs}) {{
      {names} = attnladder.attention "{loops}" {clauses}
          -> {results} : ({", ".join(tensors)}) -> ({outs})
      return {names} : {outs}
    }}""")


LOOPS, QKV = "m=3 n=5 d=4 e=2", 'query %q "m d" key %k "n d" value %v "n e" '


@pytest.mark.parametrize(
    ("clauses", "types"),
    [
        ("divide %s multiply %t tanh multiply %u", {"s": "f32", "t": "1xf16", "u": "1x1xf32"}),
        ('subtract %b "n m" multiply %s add %c "n"', {"b": "5x3xf16", "s": "f32", "c": "5xf32"}),
        ("causal 1 window -1 kv_len 4", {}),
        ("causal 9 minus %a plus %b", {"a": "1xi32", "b": "1xi64"}),
        ('hide %x "m n" fill %s', {"x": "3x5xi8", "s": "f32"}),
        ('keep %x "n" penalty %s', {"x": "5xi1", "s": "f32"}),
    ],
)
def test_each_thing_that_the_fused_op_does_to_a_score(clauses, types):
    results = 'out "e m" lse "m" row_max "m 1" row_sum "m"'
    outs = {"out": "2x3xf32", "out1": "3xf32", "out2": "3x1xf32", "out3": "3xf32"}
    program = fused(LOOPS, QKV + clauses, results, **types, **outs)
    args, flash = program.random_inputs(), program.opt(*FLASH[1:2], "tile{block_kv=2}", "decompose")
    assert not flash.notes
    assert_same_where_defined(*(each.run(*args, rung="exact") for each in (flash, program)))


def test_one_query_and_one_key():
    clauses = 'query %q "d" key %k "1 d" value %v "e"'
    program = fused(
        "m=1 n=1 d=4 e=2", clauses, 'out "e"', q="4xf32", k="1x4xf32", v="2xf32", out="2xf32"
    )
    args = program.random_inputs()
    assert (program.opt(*FLASH).run(*args, rung="interpreter")[0] == args[2]).all()


def test_a_narrow_v_does_not_narrow_p():
    program = fused(LOOPS, QKV, q="3x4xf8E4M3FN", v="5x2xf8E4M3FN")
    args = program.random_inputs()
    (out,) = program.opt(*FLASH).run(*args, rung="interpreter")
    al.assert_attention_close(
        out[None, None], *(x.astype("f4")[None, None] for x in args), scale=1.0
    )


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda: fused("m=3 n=0 d=4 e=2", QKV, k="0x4xf32", v="0x2xf32"), "loop n is 0"),
        (
            lambda: fused(
                "b=6 " + LOOPS,
                'query %q "b m d" key %k "b/2 n d" value %v "b/3 n e"',
                'out "b m e"',
                **{"q": "6x3x4xf32", "k": "3x5x4xf32", "v": "2x5x2xf32", "out": "6x3x2xf32"},
            ),
            "split loop b in ways that do not nest",
        ),
        (lambda: fused(LOOPS, QKV.replace("n e", "n"), v="5xf32"), "maps cannot express"),
    ],
)
def test_what_irees_op_cannot_say_stays(program, reason):
    after = program().opt("to-online")
    assert reason in after.notes[0]
    assert str(after) == str(program())


def test_dynamic_sizes_go_online_and_are_tiled():
    inputs = 'query %q "(b m) d" key %k "b/2 n d" value %v "b/2 n e" causal 0'
    program = al.parse(f"""
      func.func @f(%q: tensor<?x4xf32>, %k: tensor<?x?x4xf32>, %v: tensor<?x?x2xf32>)
          -> tensor<3x?xf32> {{
        %out = attnladder.attention "b=? m=3 n=? d=4 e=2" {inputs} -> out "m (b e)"
          : (tensor<?x4xf32>, tensor<?x?x4xf32>, tensor<?x?x2xf32>) -> tensor<3x?xf32>
        return %out : tensor<3x?xf32>
      }}""")
    tiled = program.opt("to-online", "tile{block_kv=2}", "decompose")
    assert not tiled.notes
    for kv_heads, keys in (1, 5), (3, 2):
        arguments = program.random_inputs(dims=[6 * kv_heads, kv_heads, keys, kv_heads, keys])
        np.testing.assert_allclose(tiled.run(*arguments), program.run(*arguments), atol=1e-5)
