"""Attention under `jax.jit`, `grad` and `vmap`: a callback to the host, with its own derivative."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from attnladder import api, foreign
from attnladder.frameworks.results import forward_dtypes, refuse_other_gradients
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import F64
from attnladder.reference.problem import Problem
from attnladder.rungs import choose


@dataclass(frozen=True, eq=False)
class _Fixed:
    """All of a call that is not a JAX array."""

    rung: str
    options: dict[str, Any]


def attend(rung: str, given: dict[str, Any]) -> list[Any]:
    arrays = {name: value for name, value in given.items() if isinstance(value, jax.Array)}
    fixed = _Fixed(rung, {name: value for name, value in given.items() if name not in arrays})
    return list((_call_back if "grad_out" in given else _attention)(fixed, arrays))


def _call_back(fixed: _Fixed, arrays: dict[str, Any]) -> list[Any]:
    """Either pass. A callback has no sure way to raise, so the call is checked now, by shapes."""
    stand_ins = {name: foreign.stand_in(name, x.shape, x.dtype) for name, x in arrays.items()}
    given = foreign.operands(**fixed.options) | stand_ins
    problem = BackwardProblem(**given) if "grad_out" in given else Problem(**given)
    choose(fixed.rung, problem)
    if isinstance(problem, BackwardProblem):
        shapes = [problem.caller_shape(name) for name in problem.wrt]
        dtypes = [F64 if fixed.rung == "exact" else x for x in problem.gradient_dtypes.values()]
    else:
        rows = problem.q.shape[problem.is_packed : 3]
        shapes = [(*np.shape(given["q"])[:-1], problem.v_dim), rows]
        dtypes = list(forward_dtypes(fixed.rung, given | {"q": problem.q}))
    dtypes = [jax.dtypes.canonicalize_dtype(dtype) for dtype in dtypes]  # f64 may be switched off

    def on_host(arrays: dict[str, Any]) -> list[Any]:
        values = {name: np.asarray(array) for name, array in arrays.items()}
        results = api.compute(fixed.rung, True, fixed.options | values)
        return [x.astype(dtype, copy=False) for x, dtype in zip(results, dtypes, strict=True)]

    if not any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
        # `grad` outside `jit` has the values, and a callback would be compiled anew each time.
        return list(map(jax.numpy.asarray, on_host(arrays)))
    declared = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
    return list(jax.pure_callback(on_host, declared, arrays, vmap_method="sequential"))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(fixed: _Fixed, arrays: dict[str, Any]) -> list[Any]:
    return _call_back(fixed, arrays)


def _forward(fixed: _Fixed, primals: dict[str, Any]) -> tuple[list[Any], Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    # What is kept for the backward must be arrays, so the names stand as the keys of a dict.
    wanted = {name: None for name, primal in primals.items() if primal.perturbed}
    refuse_other_gradients(wanted)
    results = _call_back(fixed, arrays)
    return results, (arrays, results, wanted)


def _backward(fixed: _Fixed, kept: Any, cotangents: list[Any]) -> tuple[dict[str, Any]]:
    arrays, (out, lse), wanted = kept
    grad_out, grad_lse = (x if isinstance(x, jax.Array | np.ndarray) else None for x in cotangents)
    more = {"grad_out": jax.numpy.zeros_like(out) if grad_out is None else grad_out}
    more |= {"out": out, "lse": lse} | ({} if grad_lse is None else {"grad_lse": grad_lse})
    found = _call_back(_Fixed(fixed.rung, fixed.options | {"wrt": tuple(wanted)}), arrays | more)
    gradients = {name: x.astype(arrays[name].dtype) for name, x in zip(wanted, found, strict=True)}
    return (dict.fromkeys(arrays) | gradients,)


_attention.defvjp(_forward, _backward, symbolic_zeros=True)
