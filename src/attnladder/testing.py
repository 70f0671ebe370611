"""`assert_attention_close`: the error bound, for use in anybody's tests."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.reference.core import arguments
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
from attnladder.reference.oracle.verdict import UndeterminedWarning, Verdict, judge_result
from attnladder.reference.problem import Problem

__all__ = ["UndeterminedWarning", "assert_attention_close"]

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
    axes = (0, 1, 2, 3) if problem.layout == "bhsd" else (0, 2, 1, 3)
    exact, bound = expected.out.transpose(axes), expected.out_bound.transpose(axes)
    _require_shape("out", out, exact)
    judgements = [
        judge_result(
            "out", out, exact, bound, output_of=(problem, precision), layout=problem.layout
        )
    ]
    if lse is not None:
        lse = arguments.float_array("lse", lse)
        _require_shape("lse", lse, expected.lse)
        bound = expected.stored_lse_bound(lse.dtype)
        judgements.append(judge_result("lse", lse, expected.lse, bound, is_log=True))

    for judgement in judgements:
        if judgement.verdict == Verdict.FAIL:
            raise AssertionError(judgement.reason)
    if stated is not None and precision.output == stated:
        _refuse_widened(out, exact, problem)
    for judgement in judgements:
        if judgement.verdict == Verdict.UNDETERMINED:
            warnings.warn(judgement.reason, UndeterminedWarning, stacklevel=2)
            return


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
        mixed = np.setdiff1d(values[needs_digits], v)
        if len(mixed) >= NO_COINCIDENCE and 2 * np.count_nonzero(v) > v.size:
            raise AssertionError(
                f"every element of out is a value of {short_name(narrow)}, so it was rounded to "
                f"that, but out_dtype is {short_name(problem.out_dtype)}"
            )
