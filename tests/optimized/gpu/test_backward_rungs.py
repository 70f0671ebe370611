"""The GPU rungs' backward passes, in the emulator."""

from dataclasses import replace

import numpy as np
import pytest

import attnladder as al
from attnladder.emulator import KernelFault
from attnladder.optimized.gpu.emulated import emulate_backward
from attnladder.optimized.gpu.plans import GPU_RUNGS
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import BF16, F16, F32
from support.cases import normal, qkv
from support.gpu.gradients import assert_gradients_are_right, fitted_training_case
from support.training import both_passes

SIMT, MMA, MFMA = "gpu-simt", "cuda-mma", "hip-mfma"
every_rung = pytest.mark.parametrize("rung", [SIMT, MMA, MFMA])
slow = pytest.mark.slow
WINDOW = {"window": (70, 3), "past_len": "end", "kv_len": [150, 77]}


def operands(*sizes, dtype=F16, **more):
    q, k, v = qkv(*sizes, dtype=dtype, **more)
    return normal(np.random.default_rng(1), q.shape, q.dtype), q, k, v


@every_rung
def test_whole_and_ragged_tiles_of_grouped_heads(rung):
    arrays = operands(2, 140, 200, 64, kv_heads=1)
    assert_gradients_are_right(rung, arrays, {"causal": True, "past_len": "end"}, {})


@slow
@pytest.mark.parametrize(("rung", "count"), [(SIMT, 40), (MMA, 6), (MFMA, 4)])
def test_random_calls(rung, count):
    for seed in range(count):
        print("seed", seed)
        assert_gradients_are_right(rung, *fitted_training_case(rung, seed))


@slow
@pytest.mark.parametrize(
    ("rung", "dim", "dtype"),
    [(SIMT, 150, F32), (MMA, 128, BF16), (MMA, 200, F16), (MFMA, 128, F16)],
)
def test_large_heads(rung, dim, dtype):
    arrays = operands(2, 100, 150, dim, batch=2, kv_heads=1, dtype=dtype)
    assert_gradients_are_right(rung, arrays, WINDOW, {})


@slow
@every_rung
def test_keys_that_no_query_sees_may_hold_nan_and_get_zeros(rung):
    grad_out, q, k, v = operands(1, 40, 150, 64, batch=2)
    clean = both_passes(rung, grad_out, q, k, v, **WINDOW)
    unused = np.zeros(k.shape, bool)
    unused[0, :, :40] = unused[1, :, 77:] = True
    k[unused] = v[unused] = np.nan
    dirty = both_passes(rung, grad_out, q, k, v, **WINDOW)
    for actual, expected in zip(dirty, clean, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not dirty[1][unused].any()
    assert not dirty[2][unused].any()


@pytest.mark.parametrize("rung", [SIMT, *(pytest.param(rung, marks=slow) for rung in (MMA, MFMA))])
def test_a_row_that_a_finite_bias_pads_keeps_probabilities_that_sum_to_one(rung):
    _, q, k, v = operands(1, 40, 100, 64)
    bias = np.zeros((40, 100), F32)
    bias[::3], bias[1::3] = -1e9, np.finfo(F32).min
    (grad_v,) = both_passes(rung, np.ones_like(q), q, k, v, bias=bias, wrt=("v",))
    assert grad_v[..., 0].sum(dtype=float) == pytest.approx(40, rel=2e-3)


def test_a_block_of_keys_is_not_renormalised_by_a_large_lse():
    grad_out, q, k, v = operands(1, 20, 60, 16, dtype=F32)
    out, lse = al.attention(q, k, v, bias=F32.type(-2000), return_lse=True)
    found, expected = (
        al.attention_backward(
            grad_out, q, k[:, :, :30], v[:, :, :30], out, lse, bias=F32.type(-2000), rung=rung
        )
        for rung in (SIMT, "exact")
    )
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)


@pytest.mark.parametrize("shape", [(), (40, 1), (2, 1, 1, 50), (2, 40, 50)], ids=str)
def test_the_gradient_of_a_bias_is_summed_over_its_broadcast_axes(shape):
    arrays = operands(2, 40, 50, 8, batch=2, dtype=F32)
    options = {"bias": normal(np.random.default_rng(2), shape), "sinks": np.array([0.0, 2.0])}
    extras = {"wrt": ("bias", "sinks"), "grad_lse": np.ones((2, 2, 40), F32)}
    assert_gradients_are_right(SIMT, arrays, options | {"causal": True, "past_len": 5}, extras)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys_give_zeros(queries, keys):
    arrays = operands(1, queries, keys, 8)
    for gradient, operand in zip(both_passes(SIMT, *arrays), arrays[1:], strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(operand))


@slow
def test_a_pass_that_forgets_to_wait_for_its_tile_is_caught():
    grad_out, q, k, v = operands(1, 70, 200, 64)
    problem = BackwardProblem(grad_out, q, k, v, *al.attention(q, k, v, return_lse=True), wrt=["q"])
    (sound,) = GPU_RUNGS[MMA].passes(problem)
    barrier = "__syncthreads();  // this tile has arrived"
    broken = replace(sound.kernel, source=sound.kernel.source.replace(barrier, "//"))
    with pytest.raises(KernelFault, match="missing barrier"):
        emulate_backward(problem, [sound._replace(kernel=broken)])


@pytest.mark.parametrize("rung", [MMA, MFMA])
def test_a_matrix_rung_refuses_a_gradient_in_another_format(rung):
    grad_out, q, k, v = operands(dim=64)
    with pytest.raises(al.RefusalError, match=r"grad_out in the format of Q\. These can: .*simt"):
        both_passes(rung, grad_out.astype(F32), q, k, v)
