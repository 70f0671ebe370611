"""The small problems on which a kernel is held to its bound, before its first use on a device.

The emulator shares its author's reading of the manuals, so the device gets the last word.
"""

from typing import Any

import numpy as np

from attnladder.optimized.gpu.runtime import device
from attnladder.reference import exact
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem


class DeviceCheckError(RuntimeError):
    """A kernel gave a wrong answer to the small problem that precedes its first use."""


def require_right(rung: str, what: str, actual: Array, expected: Array, bound: Array) -> None:
    comparison = compare(actual, expected, bound)
    if not comparison.ok:
        reason = comparison.explain(what)
        raise DeviceCheckError(f"{rung} is wrong on {device.current().name}: {reason}")


def small_problem(like: Problem) -> Problem:
    return Problem(**_small_arguments(like))


def small_backward_problem(like: BackwardProblem) -> BackwardProblem:
    given = _small_arguments(like)
    if like.k.shape[1] != like.v.shape[1]:  # dK and dV then have a pass each
        given["v"] = given["v"].repeat(2, axis=1)
    if like.sinks is not None:
        given["sinks"] = [0.0, 3.0]
    out, lse, _ = exact.RUNG.run(Problem(**given))
    grad_out = np.random.default_rng(1).standard_normal(out.shape).astype(like.q.dtype)
    return BackwardProblem(
        grad_out, out=out.astype(F32), lse=lse.astype(F32), wrt=like.wrt, **given
    )


def _small_arguments(like: Problem) -> dict[str, Any]:
    """Of a call that the same kernels can take, and that has whole and partial tiles."""
    rng = np.random.default_rng(0)
    queries, keys, page_size = min(like.queries, 210) or 1, 496, 16
    dim, v_dim = (min(size, 264) or 1 for size in (like.dim, like.v_dim))
    options: dict[str, Any] = {"causal": True, "past_len": "end", "kv_len": [keys, 99]}
    options |= {"softcap": like.softcap and 30, "out_dtype": like.out_dtype}
    if like.bias is not None:
        options["bias"] = rng.standard_normal(keys).astype(like.bias.dtype)
    if like.mask is not None:
        options["mask"] = rng.random(keys) < 0.8
    if like.alibi is not None:
        options["alibi"] = [0.5, 0.01]
    if like.is_ragged:
        options["q_len"] = [queries, queries // 2]
    cache = 2, 1, keys
    if like.page_table is not None:
        cache = 2 * keys // page_size, 1, page_size
        options["page_table"] = rng.permutation(cache[0]).reshape(2, -1)
    shapes = (2, 2, queries, dim), (*cache, dim), (*cache, v_dim)
    q, k, v = (
        (size * rng.standard_normal(shape)).astype(array.dtype)
        for size, shape, array in zip((4, 1, 1), shapes, (like.q, like.k, like.v), strict=True)
    )
    return {"q": q, "k": k, "v": v, **options}
