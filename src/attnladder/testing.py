"""The error bounds of both passes, as assertions for anybody's tests."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import (
    BF16,
    F16,
    F64,
    FORMATS,
    Array,
    coarsest,
    round_to,
    short_name,
)
from attnladder.reference.core.precision import Precision, as_precision
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.gradient_bound import backward_problem, expect_gradients
from attnladder.reference.oracle.verdict import (
    Judgement,
    UndeterminedWarning,
    Verdict,
    judge_gradient,
    judge_result,
)
from attnladder.reference.problem import Problem, times_block_scales

__all__ = ["UndeterminedWarning", "assert_attention_close", "assert_gradients_close"]

NO_COINCIDENCE = 32  # this many different values do not all fit a narrower format by chance


def assert_attention_close(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    lse: Any = None,
    precision: Precision | str | None = None,
    **options: Any,
) -> None:
    """Raise AssertionError unless rounding alone explains how `out` differs from exact attention.

    Every element has its own bound, derived from the inputs and from `precision`. NaN fails.
    Long rows, where those bounds are wide, are also judged as a whole. If even half the right
    answer would pass, it warns with `UndeterminedWarning`. The arrays may be NumPy's, PyTorch's,
    JAX's or CuPy's.

    Args:
        out: The result to judge, in the layout of q.
        q: The queries, in the dtype that the kernel was given.
        k: The keys, likewise.
        v: The values, likewise.
        lse: If given, it is judged too.
        precision: Where the kernel rounds, or a preset's name, such as "iree". The default
            accepts any sound flash kernel with f32 logits and accumulation.
        options: The keywords of `attention` that describe the problem.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    for about_running in ("return_lse", "rung"):  # so that one dict can serve both calls
        options.pop(about_running, None)
    out, q, k, v, lse = map(foreign.to_numpy, (out, q, k, v, lse))
    options = {name: foreign.to_numpy(value) for name, value in options.items()}
    problem = Problem(q, k, v, **options)
    out = arguments.float_array("out", out)
    precision = as_precision(precision, problem.q.dtype, problem.v.dtype)
    stated = problem.requested_dtype
    if precision.output is None:
        if stated is not None and FORMATS[out.dtype].roundoff > FORMATS[stated].roundoff:
            raise AssertionError(
                f"out has dtype {short_name(out.dtype)}, but out_dtype is {short_name(stated)}"
            )
        # A result that was widened afterwards is no more exact for it.
        precision = replace(precision, output=coarsest(out.dtype, problem.out_dtype))

    expected = expect(problem, precision)
    exact, exact_lse = problem.for_the_caller(expected.out, expected.lse)
    bound = arguments.in_layout(expected.out_bound, problem.layout)
    _require_shape("out", out, exact)
    judgements = [
        judge_result(
            "out", out, exact, bound, output_of=(problem, precision), layout=problem.layout
        )
    ]
    if lse is not None:
        lse = arguments.float_array("lse", lse)
        _require_shape("lse", lse, exact_lse)
        bound = expected.stored_lse_bound(lse.dtype).reshape(exact_lse.shape)
        judgements.append(judge_result("lse", lse, exact_lse, bound, is_log=True))

    _raise_for_failure(judgements)
    if stated is not None and precision.output == stated:
        _refuse_widened(out, exact, problem)
    _warn_if_undetermined(judgements)


def assert_gradients_close(
    grads: Sequence[Any],
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    grad_lse: Any = None,
    wrt: Sequence[str] = ("q", "k", "v"),
    precision: Precision | str | None = None,
    **options: Any,
) -> None:
    """Raise AssertionError unless rounding alone explains how `grads` differ from the exact ones.

    Every element has its own bound, which covers the errors of the forward pass that gave `out`
    and `lse` too. NaN fails. If even half the right gradient would pass, it warns with
    `UndeterminedWarning`. The arrays may be NumPy's, PyTorch's, JAX's or CuPy's.

    Args:
        grads: The gradients to judge, in the order of `wrt`, each in its operand's shape.
        grad_out: The loss's gradient with respect to `out`, as the kernel was given it.
        q: The queries, in the dtype that the kernel was given.
        k: The keys, likewise.
        v: The values, likewise.
        grad_lse: The loss's gradient with respect to `lse`, if the loss depends on that.
        wrt: Any of "q", "k", "v", "bias" and "sinks".
        precision: Where the kernel rounds, or a preset's name. `probs` is the format of P, dP and
            dS. The default accepts a flash kernel that rounds those to Q's dtype.
        options: The keywords of `attention` that describe the problem.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    for about_running in ("return_lse", "rung"):  # so that one dict can serve both calls
        options.pop(about_running, None)
    given = {"grad_out": grad_out, "q": q, "k": k, "v": v, "grad_lse": grad_lse, **options}
    problem = backward_problem(**{name: foreign.to_numpy(given[name]) for name in given}, wrt=wrt)
    if not isinstance(grads, tuple | list):
        raise ArgumentTypeError(
            f"grads must be a tuple in the order of wrt, not {type(grads).__name__}"
        )
    if len(grads) != len(problem.wrt):
        raise ArgumentError(f"grads holds {len(grads)} arrays, but wrt is {problem.wrt}")
    precision = as_precision(precision, problem.q.dtype, problem.v.dtype)

    found, dtypes = {}, {}
    for name, gradient in zip(problem.wrt, grads, strict=True):
        found[name] = arguments.float_array(f"d{name}", foreign.to_numpy(gradient))
        # A gradient that was widened afterwards is no more exact for it.
        dtypes[name] = precision.output or problem.gradient_dtypes[name]
        dtypes[name] = coarsest(dtypes[name], found[name].dtype)
    answers = expect_gradients(problem, precision, dtypes)
    exacts = problem.for_caller({name: answer.exact for name, answer in answers.items()})
    bounds = problem.for_caller({name: answer.bound for name, answer in answers.items()})

    judgements = []
    for (name, actual), exact, bound in zip(found.items(), exacts, bounds, strict=True):
        _require_shape(f"d{name}", actual, exact)
        heads_axis = 2 if name in ("q", "k", "v") and problem.layout != "bhsd" else 1
        judgements.append(judge_gradient(f"d{name}", actual, exact, bound, heads_axis=heads_axis))
    _raise_for_failure(judgements)
    _warn_if_undetermined(judgements)


def _raise_for_failure(judgements: Sequence[Judgement]) -> None:
    __tracebackhide__ = True
    if reasons := [each.reason for each in judgements if each.verdict == Verdict.FAIL]:
        raise AssertionError("\n".join(reasons))


def _warn_if_undetermined(judgements: Sequence[Judgement]) -> None:
    if reasons := [each.reason for each in judgements if each.verdict == Verdict.UNDETERMINED]:
        warnings.warn(reasons[0], UndeterminedWarning, stacklevel=3)


def _require_shape(name: str, actual: Array, exact: Array) -> None:
    __tracebackhide__ = True
    if actual.shape != exact.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, expected {exact.shape}")


def _refuse_widened(out: Array, exact: Array, problem: Problem) -> None:
    """Fail a result that went through 16 bits on its way to a wider `out_dtype`.

    P's rounding hides that from the bound, but it shows in the digits. A sound result has few
    digits too where it copies one value of V, or one rounded weight, or adds up only a few.
    """
    __tracebackhide__ = True
    if problem.out_dtype.itemsize <= 2 or problem.keys < NO_COINCIDENCE:
        return
    values = out.astype(F64)
    for narrow in BF16, F16:
        with np.errstate(all="ignore"):
            if not np.array_equal(round_to(values, narrow), values):
                continue
            distance = np.abs(round_to(exact, narrow) - exact)
        needs_digits = distance > FORMATS[narrow].roundoff / 8 * np.abs(exact)
        v = problem.v.astype(F64)
        if problem.v_scales is not None:
            v = times_block_scales(v, problem.v_scales, F64)
        mixed = np.setdiff1d(values[needs_digits], v)
        if len(mixed) >= NO_COINCIDENCE and 2 * np.count_nonzero(v) > v.size:
            raise AssertionError(
                f"every element of out is a value of {short_name(narrow)}, so it was rounded to "
                f"that, but out_dtype is {short_name(problem.out_dtype)}"
            )
