"""`assert_attention_close`: the error bound, for use in anybody's tests."""

from dataclasses import replace
from typing import Any

from attnladder import foreign
from attnladder.reference.core import arguments
from attnladder.reference.core.formats import coarsest
from attnladder.reference.core.precision import Precision, as_precision
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem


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
    The arrays may be NumPy's, PyTorch's, JAX's or CuPy's.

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
    if precision.output is None:  # a result that was widened afterwards is no more exact for it
        precision = replace(precision, output=coarsest(out.dtype, problem.out_dtype))

    expected = expect(problem, precision)
    axes = (0, 1, 2, 3) if problem.layout == "bhsd" else (0, 2, 1, 3)
    checks = [("out", out, expected.out.transpose(axes), expected.out_bound.transpose(axes))]
    if lse is not None:
        lse = arguments.float_array("lse", lse)
        checks.append(("lse", lse, expected.lse, expected.stored_lse_bound(lse.dtype)))
    for name, actual, reference, bound in checks:
        if actual.shape != reference.shape:
            raise AssertionError(f"{name} has shape {actual.shape}, expected {reference.shape}")
        comparison = compare(actual, reference, bound)
        if not comparison.ok:
            raise AssertionError(comparison.explain(name))
