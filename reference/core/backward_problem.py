"""`BackwardProblem`: one call of the backward pass, with its arguments checked."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import F32, F64, FORMATS, Array, DType, short_name
from attnladder.reference.core.memory import require_memory
from attnladder.reference.problem import Problem

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")

# What a rung returns: for each name in `wrt`, an array of the shape in `gradient_shapes`.
Gradients: TypeAlias = dict[str, Array]


class BackwardProblem(Problem):
    """The forward's `Problem`, its two results, their gradients, and which gradients are wanted.

    The arguments are those of `attnladder.attention_backward`. Only their shapes and dtypes are
    looked at, so arrays on a device can be checked through stand-ins. A rung may rely on this:
    - `out` and `grad_out` are (B, H, M, Dv) views, with any strides, each in any of `FORMATS`;
    - `lse`, and `grad_lse` unless it is None, are (B, H, M), with any strides, in f32 or f64;
    - `gradient_shapes` and `gradient_dtypes` have an entry for each name in `wrt`. The shapes of
      q, k and v are (batch, heads, length, dim). That of the bias has four axes too, with 1 on
      each axis along which it is broadcast, and its gradient is summed.
    """

    def __init__(
        self,
        grad_out: Any,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        *,
        grad_lse: Any = None,
        wrt: Any = ("q", "k", "v"),
        **options: Any,
    ) -> None:
        super().__init__(q, k, v, **options)
        self.out = self._like_out("out", out)
        self.grad_out = self._like_out("grad_out", grad_out)
        self.lse = self._like_lse("lse", lse)
        self.grad_lse = None if grad_lse is None else self._like_lse("grad_lse", grad_lse)
        self.wrt = checked_wrt(wrt, {"q": q, "k": k, "v": v, **options})

        self.gradient_shapes: dict[str, tuple[int, ...]] = {}
        self.gradient_dtypes: dict[str, DType] = {}
        self._bias_axes = 4
        for name in self.wrt:
            operand = np.asarray(options[name]) if name in options else getattr(self, name)
            shape, dtype = operand.shape, operand.dtype.newbyteorder("=")
            if name == "bias":
                self._bias_axes, shape = len(shape), (1,) * (4 - len(shape)) + shape
            require_memory(f"the gradient of {name}", shape, F64.itemsize)
            self.gradient_shapes[name] = shape
            self.gradient_dtypes[name] = dtype if dtype in FORMATS else F64  # sinks may be integers

    def _like_out(self, name: str, value: Any) -> Array:
        array = arguments.operand(name, value, self.layout)
        shape = *self.q.shape[:3], self.v_dim
        if array.shape != shape:
            raise ArgumentError(
                f"{name} has shape {self._in_layout(array.shape)}; for these q and v, with layout "
                f"{self.layout!r}, it must be {self._in_layout(shape)}"
            )
        return array

    def _like_lse(self, name: str, value: Any) -> Array:
        array = arguments.float_array(name, value)
        shape = self.q.shape[1:3] if self.is_packed else self.q.shape[:3]
        if array.shape != shape:
            axes = "(heads, tokens)" if self.is_packed else "(batch, heads, queries)"
            raise ArgumentError(f"{name} has shape {array.shape}; it must be {axes} = {shape}")
        if array.dtype not in (F32, F64):
            raise ArgumentTypeError(
                f"{name} is {short_name(array.dtype)}; it must be f32 or f64, as `attention` "
                "returns lse, because every probability is recomputed from lse"
            )
        return array[None] if self.is_packed else array

    def _in_layout(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return arguments.shape_in_layout(shape, self.layout)

    def caller_shape(self, name: str) -> tuple[int, ...]:
        """The shape of a wanted gradient's operand as it was passed."""
        shape = self.gradient_shapes[name]
        if name == "bias":
            return shape[4 - self._bias_axes :]
        return shape if name == "sinks" else self._in_layout(shape)

    def zero_gradients(self, dtype: DType | None = None) -> Gradients:
        """Room for the answer, contiguous in the caller's layout, by default in its own dtypes."""
        dtypes = self.gradient_dtypes
        return {name: self.new_gradient(name, dtype or dtypes[name], np.zeros) for name in self.wrt}

    def new_gradient(self, name: str, dtype: DType, allocate: Callable[..., Array]) -> Array:
        """Room for one gradient, from `np.zeros` or `np.empty`."""
        array = allocate(self.caller_shape(name), dtype)
        if name in ("bias", "sinks"):
            return array.reshape(self.gradient_shapes[name])
        return arguments.operand(name, array, self.layout, is_cache=True)

    def in_own_dtypes(self, gradients: Gradients) -> Gradients:
        """Each gradient rounded to its operand's dtype."""
        with np.errstate(over="ignore"):  # infinity belongs in the result, where a scaler looks
            return {
                name: gradients[name].astype(dtype, copy=False)
                for name, dtype in self.gradient_dtypes.items()
            }

    def for_caller(self, gradients: Gradients) -> tuple[Array, ...]:
        """A rung's answer in the order of `wrt`, with each operand's shape as it was passed."""
        found = []
        for name in self.wrt:
            gradient = gradients[name]
            if name == "bias":
                gradient = gradient.reshape(self.caller_shape(name))
            elif name != "sinks":
                gradient = arguments.in_layout(gradient, self.layout)
            found.append(gradient)
        return tuple(found)


def checked_wrt(wrt: Any, given: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of the operands whose gradients are wanted. Each must have been given."""
    if not isinstance(wrt, tuple | list) or not all(isinstance(name, str) for name in wrt):
        raise ArgumentTypeError(f'wrt must be a tuple of names, such as ("q",), not {wrt!r}')
    if not wrt:
        raise ArgumentError(f"wrt is empty; choose from {', '.join(DIFFERENTIABLE)}")
    for name in wrt:
        if name not in DIFFERENTIABLE:
            raise ArgumentError(f"wrt names {name!r}; choose from {', '.join(DIFFERENTIABLE)}")
        if given.get(name) is None:
            raise ArgumentError(f"wrt names {name!r}, but no {name} was given")
        if wrt.count(name) > 1:
            raise ArgumentError(f"wrt names {name!r} twice")
    return tuple(wrt)
