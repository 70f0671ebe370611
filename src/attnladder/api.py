"""`attention` and `attention_backward`: arrays in, one rung, arrays out."""

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from attnladder import foreign
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import Array
from attnladder.reference.core.options import OPTIONS, Keywords
from attnladder.reference.problem import Problem
from attnladder.rungs import choose


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    rung: str = "auto",
    **options: Unpack[Keywords],
) -> Any:
    """Compute `softmax(scale * q @ k.T) @ v` for every batch and head.

    The arrays may be NumPy's, PyTorch's, JAX's or CuPy's, and the result is of q's kind.

    Args:
        q: (B, H, M, D), with any strides, in f64, f32, f16, bf16 or FP8.
        k: (B, Hk, N, D). `Hk` divides `H`, and head `h` reads K head `h // (H // Hk)`.
        v: (B, Hv, N, Dv). `Hv` divides `H`, and need not equal `Hk`.
        return_lse: Also return the natural log of each row's denominator, (B, H, M).
        rung: The implementation. "auto" is the fastest that takes the problem.

    Returns:
        `out`, (B, H, M, Dv), or `(out, lse)`. A row that sees no key has out 0, and as its lse
        its sink or `-inf`.
    """
    if type(q) is type(k) is type(v) is np.ndarray:
        out, lse = _on_host(rung, Problem(q, k, v, **options))
        return (out, lse) if return_lse else out

    given = {"q": q, "k": k, "v": v, **options}
    if foreign.is_on_gpu(q):
        from attnladder import on_device  # here, so that a call on the host loads no GPU code

        if results := on_device.attend(rung, bool(return_lse), given):
            return tuple(results) if return_lse else results[0]
    out, lse = _on_host(rung, Problem(**foreign.operands(**given)))
    return (foreign.like(q, out), foreign.like(q, lse)) if return_lse else foreign.like(q, out)


def _on_host(rung: str, problem: Problem) -> tuple[Array, Array]:
    out, lse, _ = choose(rung, problem).run(problem)
    return out if problem.layout == "bhsd" else out.swapaxes(1, 2), lse


def attention_backward(
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    grad_lse: Any = None,
    wrt: Sequence[str] = ("q", "k", "v"),
    rung: str = "auto",
    **options: Unpack[Keywords],
) -> tuple[Any, ...]:
    """The gradients of a loss with respect to the operands of `attention`.

    Args:
        grad_out: The loss's gradient with respect to `out`, and of the same shape.
        q: As it was given to `attention`, and so are `k`, `v` and the options.
        out: What `attention(..., return_lse=True)` returned, and so is `lse`. If the two were
            merged from several blocks of keys, the result is the share of the keys given here.
        grad_lse: The loss's gradient with respect to `lse`, if the loss depends on that.
        wrt: Any of "q", "k", "v", "bias" and "sinks".
        rung: The implementation. "auto" is the fastest that takes the problem.

    Returns:
        A gradient for each name in `wrt`, in q's library. It has its operand's shape and dtype,
        or f64 on the rung `exact`. A hidden key and an empty row contribute exactly 0.
    """
    given = {"grad_out": grad_out, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    given |= {"grad_lse": grad_lse, "wrt": wrt, **options}
    if foreign.is_on_gpu(q):
        from attnladder import on_device

        if results := on_device.attend(rung, False, given):
            return tuple(results)
    problem = BackwardProblem(**foreign.operands(**given))
    gradients = choose(rung, problem).run_backward(problem)
    return tuple(foreign.like(q, gradient) for gradient in problem.for_caller(gradients))


def _spell_out_options(function: Any) -> None:
    """Make `help` and `inspect.signature` show each option in place of `**options`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    text = f"{inspect.getdoc(function)}\n\nOptions:"
    for name, option in OPTIONS.items():
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
        parameters.append(keyword.replace(annotation=Keywords.__annotations__[name]))
        text += "\n    " + "\n        ".join(textwrap.wrap(f"{name}: {option.meaning}", 88))
    function.__signature__ = signature.replace(parameters=parameters)
    function.__doc__ = text


_spell_out_options(attention)
