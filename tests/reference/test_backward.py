"""The derivation and `exact`, against finite differences of the forward in float64."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.backward import naive_backward
from attnladder.reference.naive import naive_attention
from support.training import both_passes, training_case

STEP = 1e-6


def test_the_plain_derivation_matches_finite_differences():
    rng = np.random.default_rng(0)
    grad_out, *operands = (rng.standard_normal(shape) for shape in [(3, 2), (3, 4), (5, 4), (5, 2)])
    for operand, gradient in zip(operands, naive_backward(grad_out, *operands), strict=True):
        for index in np.ndindex(operand.shape):
            middle, losses = operand[index], []
            for step in STEP, -STEP:
                operand[index] = middle + step
                losses.append((grad_out * naive_attention(*operands)).sum())
            operand[index] = middle
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / (2 * STEP), abs=1e-8)


def loss(grad_out, grad_lse, given):
    out, lse = al.attention(**given, return_lse=True, rung="exact")
    return (grad_out * out).sum() + (grad_lse * np.where(lse == -np.inf, 0, lse)).sum()


@pytest.mark.parametrize("seed", range(40))
def test_exact_matches_finite_differences_with_every_option(seed):
    (grad_out, *operands), options, extras = training_case(seed)
    options.pop("out_dtype", None)
    gradients = both_passes("exact", grad_out, *operands, **options, **extras)
    given = dict(zip("qkv", operands, strict=True)) | options
    rng = np.random.default_rng(seed)
    for name, gradient in zip(extras["wrt"], gradients, strict=True):
        assert (gradient.shape, gradient.dtype) == (given[name].shape, np.float64)
        direction = rng.standard_normal(gradient.shape)
        higher, lower = (
            loss(
                grad_out, extras.get("grad_lse", 0), given | {name: given[name] + step * direction}
            )
            for step in (STEP, -STEP)
        )
        margin = 1e-6 * (1 + np.linalg.norm(gradient))
        assert (gradient * direction).sum() == pytest.approx(
            (higher - lower) / (2 * STEP), abs=margin
        )
