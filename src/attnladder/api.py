"""`attention` and `attention_backward`: arrays in, one rung, arrays out."""

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from attnladder import foreign, frameworks
from attnladder.optimized.cpu.simd import cpu
from attnladder.reference.core import arguments
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import Array
from attnladder.reference.core.options import OPTIONS, Keywords
from attnladder.reference.problem import Problem
from attnladder.rungs import Rung, choose
from attnladder.signatures import host_call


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

    The arrays may be NumPy's, PyTorch's, JAX's or CuPy's, and the result is of q's kind. PyTorch
    and JAX can differentiate the call, and compile it.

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
    are_numpy = type(q) is type(k) is type(v) is np.ndarray
    if are_numpy and not frameworks.jax_follows(options):
        out, lse = _forward(*host_call(rung, q, k, v, options))
        return (out, lse) if return_lse else out

    given = {"q": q, "k": k, "v": v, **options}
    if "grad_out" in options:  # `compute` would take the call for a backward one
        raise arguments.unknown_option("grad_out", OPTIONS)
    if (framework := frameworks.following(given)) is not None:
        results = framework.attend(rung, given)
    elif foreign.are_host_tensors(q, k, v):  # `compute` would take longer than a short kernel
        q, k, v = map(foreign.from_torch, (q, k, v))
        out, lse = _forward(*host_call(rung, q, k, v, foreign.operands(**options)))
        results = [*map(foreign.as_tensor, (out, lse) if return_lse else (out,))]
    else:
        results = compute(rung, bool(return_lse), given)
    return tuple(results) if return_lse else results[0]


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
    if (framework := frameworks.following(given)) is not None:
        return tuple(framework.attend(rung, given))
    return tuple(compute(rung, False, given))


def compute(rung: str, return_lse: bool, given: dict[str, Any], *, team: int = 0) -> list[Any]:
    """The gradients if `given` holds `grad_out`, or else `out` and perhaps `lse`, in q's library.

    `team` is the entry to another library's threads, which the rung `cpu` borrows for a short call.
    """
    q = given["q"]
    if foreign.is_on_gpu(q):
        from attnladder import on_device  # here, so that a call on the host loads no GPU code

        if on_gpu := on_device.attend(rung, return_lse and "grad_out" not in given, given):
            return on_gpu
    if "grad_out" in given:
        results = _backward(rung, BackwardProblem(**foreign.operands(**given)), team)
    else:
        options = foreign.operands(**given)
        arrays = options.pop("q"), options.pop("k"), options.pop("v")
        results = _forward(*host_call(rung, *arrays, options), team)[: 1 + return_lse]
    return [foreign.like(q, result) for result in results]


def _forward(chosen: Rung, problem: Problem, team: int = 0) -> tuple[Array, ...]:
    out, lse, _ = (
        cpu(problem, team=team) if team and _may_borrow(chosen, problem) else chosen.run(problem)
    )
    return problem.for_the_caller(out, lse)


def _backward(rung: str, problem: BackwardProblem, team: int) -> tuple[Array, ...]:
    chosen = choose(rung, problem)
    if team and _may_borrow(chosen, problem):
        from attnladder.optimized.cpu.backward.simd import cpu_backward

        return problem.for_caller(cpu_backward(problem, team=team))
    return problem.for_caller(chosen.run_backward(problem))


def _may_borrow(chosen: Rung, problem: Problem) -> bool:
    """Ctrl-C is not heard on borrowed threads, so the call must end within a second or so."""
    pairs = problem.batch * problem.heads * problem.queries * problem.keys
    return chosen.name == "cpu" and pairs * (problem.dim + problem.v_dim) < 1 << 35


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
