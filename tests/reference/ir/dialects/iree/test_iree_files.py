"""IREE's public tests give IREE's numbers, within the bound that its precisions allow."""

import itertools
import math
import warnings
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import F64, FORMATS, FP8, round_to
from attnladder.reference.ir.core.loops import along_loops, loop_sizes
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.inputs import binding
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem
from support import shared_file, shared_modules

FILES = ["core/fp8_broadcast", *shared_modules("iree", "iree-3.12")]
# What each score region does, as options of a call.
REGIONS = {
    "rt_flex_attn_with_indexing": lambda scale: {"scale": 2 * scale},
    "probe_index_causal": lambda scale: {"causal": True, "past_len": 0},
    "probe_tanh_region": lambda scale: {"softcap": 1.0},
    "e2e_softcap_attention1x3x4": lambda scale: {"softcap": 2.0, "scale": 2 * scale},
}
# IREE shows a region its scores times log2(e), and we do not.
NOT_FOLLOWED = ("probe_tanh_region", "e2e_softcap_attention1x3x4")
# Their Q, K and V are computed, so `exact` lacks one more rounding of each.
ROUNDED_TWICE = ("fuse_attention_dispatch_masked", "pipe_attention_rope_fusion")


def recorded_arrays(module):
    with np.load(module.with_suffix(".npz")) as arrays:
        return dict(arrays)


def in_float64(function, arguments, watch):
    return Interpreter(OPS, unrounded=set(function.body.ops), watch=watch).run(function, arguments)


def attention_bounds(name, op, values):
    """The float64 `out` of the op's call, and a bound for each of its results, shaped like them."""
    arrays, maps = [values[operand] for operand in op.operands], iree_spec.operand_maps(op)
    sizes, groups = loop_sizes(op, [array.shape for array in arrays]), iree_spec.loop_groups(op)
    arrays, rows = iree_spec.by_operand(op, arrays), groups.batch + groups.queries

    def folded(operand, *parts):
        loops = list(itertools.chain(*parts))
        view = along_loops(getattr(arrays, operand), getattr(maps, operand), loops, sizes)
        return view.reshape([math.prod(sizes[loop] for loop in part) for part in parts])

    def unfolded(array, map):
        loops = [loop for loop in rows + groups.v_dim if loop in map.results]
        array = array.reshape([sizes[loop] for loop in loops])
        return array.transpose([loops.index(loop) for loop in map.results])

    # With a state, each row is a head, so that the max that it starts from can be that head's sink.
    heads = (groups.batch, groups.queries) if op.name == iree_spec.ATTENTION else (rows, [])
    q = folded("q", [], *heads, groups.dim).astype(F64)
    k, v = (
        folded(x, [], groups.batch, groups.keys, columns).astype(F64)
        for x, columns in (("k", groups.dim), ("v", groups.v_dim))
    )
    options = {"scale": float(arrays.scale), "mask": np.ones((1, 1, 1, k.shape[2]), bool)}
    if arrays.mask is not None:
        mask = folded("mask", [], *heads, groups.keys)
        options |= {"bias": mask} if mask.dtype in FORMATS else {"mask": mask & 1 == 1}
    if name in REGIONS:
        options |= REGIONS[name](options["scale"])
    precision = iree_spec.precision(op)
    if name in ROUNDED_TWICE:
        precision = replace(precision, key=op.operands[1].type.dtype)
    slack = 2 if name in ROUNDED_TWICE else 1
    if op.name == iree_spec.ATTENTION:
        expected = expect(Problem(q, k, v, **options), precision)
        return unfolded(expected.out, maps.out), [slack * unfolded(expected.out_bound, maps.out)]

    # The state is the old one and `weight * (out, 1)`, all relative to a max with its own error.
    factor, offset = iree_spec.log_base_factor(op), iree_spec.fp8_offset(op)
    old_max = (folded("row_max", rows).astype(F64) - offset) / factor
    expected = expect(Problem(q, k, v, sinks=np.maximum(old_max, -1e30), **options), precision)
    acc, row_max, row_sum = (np.abs(values[result]) for result in op.results)
    natural_max = (values[op.results[1]] - offset) / factor
    logits = q @ np.repeat(k, q.shape[1] // k.shape[1], 1).mT * options["scale"]
    logits = np.where(options["mask"], logits + options.get("bias", 0), -np.inf)
    best = logits.max(-1, keepdims=True)
    # The lse of one key alone is its logit, so this is how far the best logit may be off.
    alone = Problem(q, k, v, **options | {"mask": options["mask"] & (logits == best)})
    max_error = expect(alone, replace(precision, probs=precision.accumulator)).lse_bound
    max_error = unfolded(max_error, maps.row_max)
    flushed = 0
    if precision.probs in FP8:  # IREE's CPU code gives 0 for what rounds up to the least normal
        probs = np.exp(logits - np.maximum(best, old_max[:, None, None]))
        least = float(ml_dtypes.finfo(precision.probs).smallest_normal)
        lost = (probs < least) & (round_to(probs, precision.probs) == least)
        flushed = unfolded(least * lost.reshape(*k.shape[:2], -1, k.shape[2]) @ abs(v), maps.out)
    weight = np.exp(unfolded(expected.lse, maps.row_max) - natural_max)
    weight = np.where(natural_max < -1e30, 0, weight)  # a row that has seen no key
    drift = np.expm1(unfolded(expected.lse_bound, maps.row_max) + max_error)
    weight_of_acc, drift_of_acc = (
        along_loops(x, maps.row_max, maps.out.results, sizes) for x in (weight, drift)
    )
    out, out_bound = (unfolded(x, maps.out) for x in (expected.out, expected.out_bound))
    return out, [
        weight_of_acc * out_bound
        + drift_of_acc * (acc + 2 * weight_of_acc * np.abs(out))
        + flushed,
        factor * max_error + FORMATS[precision.accumulator].roundoff * row_max,
        drift * (row_sum + 2 * weight),
    ]


def shifted(moves, value, array):
    return array + moves[value] if value in moves else array


def result_bounds(name, function, arguments):
    """How far each result moves if those of the attention move as far as they may."""
    values = dict(zip(function.body.arguments, arguments, strict=True))
    exact = in_float64(function, arguments, values.setdefault)
    (op,) = (op for op in function.body.ops if op.name.endswith("attention"))
    out, bounds = attention_bounds(name, op, values)
    if op.name == iree_spec.ATTENTION:  # a row that sees no key is 0 in a call
        np.testing.assert_allclose(np.nan_to_num(values[op.result]), out, rtol=1e-9, atol=1e-11)
    reach = [np.zeros(result.shape) for result in exact]
    for signs in itertools.product((-1, 1), repeat=len(bounds)):
        moves = {x: sign * bound for x, sign, bound in zip(op.results, signs, bounds, strict=True)}
        with warnings.catch_warnings(action="ignore"):  # of the module's own checks
            moved = in_float64(function, arguments, partial(shifted, moves))
        reach = [np.fmax(r, abs(a - b)) for r, a, b in zip(reach, moved, exact, strict=True)]
    return reach


def assert_within(actual, expected, bound):
    no_key = np.isnan(expected.astype(F64))
    np.testing.assert_array_equal(np.isnan(actual.astype(F64)), no_key)
    comparison = compare(np.where(no_key, 0, actual), np.where(no_key, 0, expected), bound)
    assert comparison.ok, comparison.explain("out")


@pytest.mark.filterwarnings("error")  # so the module's own checks must pass too
@pytest.mark.parametrize("file", FILES)
def test_a_public_module_gives_irees_numbers(file):
    path, name = shared_file(f"ir/{file}.mlir"), file.partition("/")[2]
    program = al.load(path)
    recorded = {} if "3.12" in file else recorded_arrays(path)
    count = len(program.function.body.arguments)
    given = (
        [recorded[f"arg{n}"] for n in range(count)] if recorded else program.random_inputs(dims=2)
    )
    arguments = binding.bind(program.function, given)

    exact, literal = (program.run(*arguments, rung=rung) for rung in ("exact", "interpreter"))
    bounds = result_bounds(name, program.function, arguments)
    assert len(exact) == len(literal) == len(bounds) > 0
    for index, bound in enumerate(bounds):
        format = FORMATS[literal[index].dtype]
        bound = (
            bound + 2 * format.roundoff * abs(exact[index]) + format.underflow
        )  # a last op or two
        assert_within(literal[index], exact[index], np.nan_to_num(bound))
        if name in NOT_FOLLOWED:
            assert not compare(recorded["out0"], exact[index], bound).ok
        elif recorded:
            assert_within(recorded[f"out{index}"], exact[index], np.nan_to_num(bound))


@pytest.mark.parametrize(
    "name",
    ["dec_online_attention_f16", "dec_online_attention_f16_noexp2", "dec_online_attention_f8"],
)
def test_the_interpreter_rounds_the_scores_where_iree_does(name):
    """Any other rounding of Q or of the scale would move the sums by 1e-4 or more."""
    path = shared_file(f"ir/iree/{name}.mlir")
    program, recorded = al.load(path), recorded_arrays(path)
    _, row_sum = program.run(*(recorded[f"arg{n}"] for n in range(6)), rung="interpreter")
    np.testing.assert_allclose(row_sum, recorded["out1"], rtol=2e-5)


def test_attention_without_keys_is_refused():
    path = shared_file("ir/iree-3.12/ill-formed/disp_attention_rope_fusion.mlir")
    with pytest.raises(al.IRError, match=r"47:16: .*no loop over the keys"):
        al.load(path)
