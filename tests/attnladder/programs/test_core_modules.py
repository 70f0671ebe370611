"""The two public modules that define the job, against results that PyTorch and IREE computed."""

import numpy as np
import pytest

import attnladder as al
from attnladder.climb import climb
from attnladder.reference.core.files import load_arrays
from attnladder.reference.core.formats import E4M3FN, F16
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS
from support import shared_file
from support.cases import GENERAL_RUNGS

every_rung = pytest.mark.parametrize("rung", ["interpreter", *GENERAL_RUNGS, "hip-mfma"])


def core(name):
    arrays = load_arrays(shared_file(f"ir/core/{name}.npz"))
    expected = arrays.pop("out0")
    return al.load(shared_file(f"ir/core/{name}.mlir")), list(arrays.values()), expected


def bound_of(rung, program, problem):
    if rung == "interpreter":
        return expect(problem, program.lifted.sites[0].precision).out_bound
    return expect(problem, RUNGS[rung].precision(problem)).out_bound


def prefix_problem(past, packed, k, v):
    """The call that the module means, written by hand so that it owes nothing to the lifter."""
    return Problem(packed[:, :14], k[:, :, 0], v, scale=0.125, causal=True, past_len=int(past))


def as_heads(result):
    return result.reshape(1, 4, 14, 64).swapaxes(1, 2)


@every_rung
def test_prefix_cache_matches_pytorch(rung):
    program, (past, *arrays), expected = core("prefix_cache")
    problem = prefix_problem(past.item(), *arrays)
    bound = bound_of(rung, program, problem) + bound_of("exact", program, problem)
    (result,) = program.run(past, *arrays, rung=rung)
    assert result.dtype == (np.float64 if rung == "exact" else F16)
    comparison = compare(as_heads(result), as_heads(expected), bound)
    assert comparison.ok, comparison.explain("out")


@every_rung
@pytest.mark.parametrize("past", [0, 12, 20])
def test_prefix_cache_at_other_past_lengths(rung, past):
    program, (_, *arrays), _ = core("prefix_cache")
    problem = prefix_problem(past, *arrays)
    bound = bound_of(rung, program, problem) + bound_of("exact", program, problem)
    result = as_heads(program.run(past, *arrays, rung=rung)[0])
    for reference in (
        as_heads(program.run(past, *arrays, rung="exact")[0]),
        RUNGS["exact"].run(problem).out,
    ):
        assert compare(result, reference, bound).ok


@every_rung
def test_fp8_broadcast_matches_iree(rung):
    program, arguments, expected = core("fp8_broadcast")
    q, k, v, scale, bias = arguments
    k, v = (cache.astype(E4M3FN).swapaxes(1, 2) for cache in (k, v))
    problem = Problem(q.reshape(4, 128, 5, 128), k, v, scale=scale, bias=bias.reshape(4, 128, 5, 5))
    iree = expect(problem, al.Precision(query="f16", probs="f16")).out_bound
    bound = (bound_of(rung, program, problem) + iree).reshape(expected.shape)
    comparison = compare(program.run(*arguments, rung=rung)[0], expected, bound)
    assert comparison.ok, comparison.explain("out")


def test_the_kernel_gets_causal_and_views():
    program, *_ = core("prefix_cache")
    _, packed, k, v = program.random_inputs()
    report = climb(program, [7, packed, k, v])
    ((_, problem),) = report.attentions
    assert {row.verdict for row in report.rows.values()} == {"ok"}
    assert (problem.causal, problem.past_len, problem.mask, problem.bias) == (
        True,
        (7,),
        None,
        None,
    )
    assert (problem.heads, problem.k.shape[1], problem.v.shape[1]) == (14, 2, 14)
    assert all(map(np.shares_memory, (problem.q, problem.k, problem.v), (packed, k, v)))


@pytest.mark.parametrize("tokens", [1, 8])
def test_the_kernel_gets_the_fp8_arguments_themselves(tokens):
    program, *_ = core("fp8_broadcast")
    arguments = q, k, v, _, bias = program.random_inputs(dims=tokens)
    report = climb(program, arguments, top="cpu")
    ((_, problem),) = report.attentions
    assert report.ok
    assert problem.k.shape == problem.v.shape == (4, 8, tokens, 128)
    assert problem.k.dtype == problem.v.dtype == E4M3FN
    assert all(
        map(np.shares_memory, (problem.q, problem.k, problem.v, problem.bias), (q, k, v, bias))
    )
