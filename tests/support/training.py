"""Seeded random calls of the backward pass."""

import warnings

import numpy as np

import attnladder as al
from attnladder.reference.core.formats import F16, FORMATS, FP8
from support.cases import normal, random_case, restrided


def training_case(seed):
    """`(grad_out, q, k, v), options, extras`: `random_case` without what only inference has.

    The options serve both passes. The extras, `wrt` and perhaps `grad_lse`, are the backward's own.
    """
    arrays, options = random_case(seed)
    rng = np.random.default_rng([seed, 1])
    q, k, v = (restrided(rng, x.astype(F16)) if x.dtype in FP8 else x for x in arrays)
    options = {name: value for name, value in options.items() if not name.endswith("descale")}
    if options.get("out_dtype") in FP8:
        del options["out_dtype"]
    grad_out = normal(rng, (*q.shape[:3], v.shape[3]), options.get("out_dtype", q.dtype))

    given = ["q", "k", "v", *(name for name in ("bias", "sinks") if name in options)]
    count = len(given) if rng.random() < 0.7 else rng.integers(1, len(given))
    extras = {"wrt": tuple(rng.permutation(given)[:count].tolist())}
    if rng.random() < 0.3:
        rows = q.swapaxes(1, 2) if options.get("layout") == "bshd" else q
        extras["grad_lse"] = restrided(rng, normal(rng, rows.shape[:3]))
    return (restrided(rng, grad_out), q, k, v), options, extras


def both_passes(rung, grad_out, q, k, v, *, grad_lse=None, wrt=("q", "k", "v"), **options):
    out, lse = al.attention(q, k, v, return_lse=True, rung=rung, **options)
    return al.attention_backward(
        grad_out, q, k, v, out, lse, grad_lse=grad_lse, wrt=wrt, rung=rung, **options
    )


def assert_right(gradients, arrays, options, extras):
    """Hold a host rung's gradients to the bound of f32."""
    operands = dict(zip("qkv", arrays[1:], strict=True)) | options
    for name, actual in zip(extras.get("wrt", "qkv"), gradients, strict=True):
        assert (actual.shape, actual.dtype) == (operands[name].shape, operands[name].dtype), name
    precision = al.Precision(probs="f32", accumulator="f32")
    with warnings.catch_warnings(action="ignore", category=al.UndeterminedWarning):
        al.assert_gradients_close(gradients, *arrays, precision=precision, **options, **extras)


def assert_matches(found, below):
    """Two rungs were given the same out and lse, so they differ only in their own rounding."""
    for actual, wanted in zip(found, below, strict=True):
        stored, wanted = FORMATS[actual.dtype], wanted.astype(float)
        # The sums cancel, so the error of f32 is measured against the largest element, or 1.
        floor = 2e-4 * np.abs(wanted).max(initial=1) + 2 * stored.underflow
        np.testing.assert_allclose(actual.astype(float), wanted, 2 * stored.roundoff, floor)
