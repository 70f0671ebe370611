"""PyTorch, JAX and CuPy arrays as NumPy arrays, and back.

On the host they share their memory. From a device they are copied. No library is imported until one
of its arrays is met or asked for.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.formats import BF16, FP8, Array, DType, float_dtype

_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "cupy": "ndarray"}
_NEVER_FOREIGN = frozenset({type(None), bool, int, float, str, tuple, list, np.ndarray})
# PyTorch passes only NumPy's own dtypes, so the others travel as integers of the same width.
_CARRIERS: dict[DType, str] = {BF16: "int16", **dict.fromkeys(FP8, "uint8")}


@dataclass(frozen=True)
class FP8Bytes:
    """An array of uint8 and the FP8 format that it holds, for CuPy, which has no such dtype."""

    bytes: Any
    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", float_dtype(self.dtype))
        if self.dtype not in FP8 or not str(getattr(self.bytes, "dtype", "")).endswith("uint8"):
            raise ArgumentTypeError(
                "FP8Bytes takes an array of uint8, and e4m3fn, e4m3fnuz or e5m2"
            )


def library_of(value: Any) -> str:
    """The library of a foreign array, or "numpy" for anything else."""
    if type(value) not in _NEVER_FOREIGN:
        for library, array_type in _ARRAY_TYPES.items():
            if isinstance(value, getattr(sys.modules.get(library), array_type, ())):
                return library
    return "numpy"


def is_on_gpu(value: Any) -> bool:
    """Whether a kernel can read it where it is. PyTorch may have put off negating a tensor."""
    array = value.bytes if isinstance(value, FP8Bytes) else value
    library = library_of(array)
    return library == "cupy" or (library == "torch" and array.is_cuda and not array.is_neg())


@cache
def _carried(torch_dtype: Any) -> DType | None:
    return next((dtype for dtype in _CARRIERS if str(torch_dtype) == f"torch.{dtype.name}"), None)


def numpy_dtype(torch_dtype: Any) -> DType:
    if (carried := _carried(torch_dtype)) is not None:
        return carried
    found: DType = sys.modules["torch"].empty(0, dtype=torch_dtype, device="cpu").numpy().dtype
    return found


def to_numpy(value: Any) -> Any:
    """A foreign array as NumPy's. Anything else is left as it is."""
    if isinstance(value, FP8Bytes):
        return to_numpy(value.bytes).view(value.dtype)
    match library_of(value):
        case "torch":
            return from_torch(value)
        case "jax":
            return np.asarray(value)
        case "cupy":
            return value.get()
    return value


def from_torch(tensor: Any) -> Any:
    try:
        dtype = _carried(tensor.dtype)
        if dtype is None:
            return tensor.numpy(force=True)
        carrier = getattr(sys.modules["torch"], _CARRIERS[dtype])
        return tensor.resolve_neg().view(carrier).numpy(force=True).view(dtype)
    except (TypeError, RuntimeError) as error:
        if tensor.is_cuda:  # a fault of the device's is not the argument's
            raise
        raise ArgumentTypeError(
            "a tensor must be dense and hold its values, so it cannot be meta, sparse, nested "
            f"or quantised. PyTorch says: {error}"
        ) from None


def are_host_tensors(q: Any, k: Any, v: Any) -> bool:
    return type(q) is type(k) is type(v) and library_of(q) == "torch" and q.is_cpu


def operands(**values: Any) -> dict[str, Any]:
    """The inputs of a computation in NumPy, which no gradient or trace can follow."""
    for name, value in values.items():
        if type(value) not in _NEVER_FOREIGN:
            _refuse_gradient(name, value)
            values[name] = to_numpy(value)
    return values


def refuse_gradients(**values: Any) -> None:
    for name, value in values.items():
        _refuse_gradient(name, value)


def _refuse_gradient(name: str, value: Any) -> None:
    library = library_of(value)
    if library == "torch" and value.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"{name} requires grad, and this function computes no gradients; "
            "detach it, or call under torch.no_grad()"
        )
    if library == "jax" and isinstance(value, sys.modules["jax"].core.Tracer):
        raise ArgumentTypeError(
            f"{name} is being traced by jax.jit, grad or vmap, and this function needs its "
            "values; it computes no gradients"
        )


def stand_in(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """A neutral element, broadcast, on which `Problem` checks an array that it cannot read."""
    neutral = np.array(name.endswith("descale"), dtype)
    return np.ndarray(shape, dtype, neutral, strides=(0,) * len(shape))


def namespace(value: Any) -> Any:
    """The module whose functions suit an array: `torch`, `jax.numpy`, or else NumPy."""
    library = library_of(value)
    if library == "torch":
        return sys.modules["torch"]
    return sys.modules["jax"].numpy if library == "jax" else np


def like(template: Any, array: Array) -> Any:
    """`array` in the library, and on the device, of `template`."""
    template = template.bytes if isinstance(template, FP8Bytes) else template
    match library_of(template):
        case "torch":
            return _to_torch(array, template.device)
        case "jax":
            device = min(template.devices(), key=lambda device: device.id)
            return sys.modules["jax"].device_put(array, device)
        case "cupy":
            if array.dtype in FP8:
                return FP8Bytes(like(template, array.view(np.uint8)), array.dtype)
            with template.device:
                return sys.modules["cupy"].asarray(array)
    return array


def converter(arrays: str) -> Callable[[Array], Any]:
    """From NumPy to the library that `check`'s `arrays` names."""
    library, _, device = str(arrays).partition(":")
    if library not in ("numpy", *_ARRAY_TYPES) or (device and library != "torch"):
        raise ArgumentError(
            f"arrays is {arrays!r}; choose from numpy, torch, torch:DEVICE, jax, cupy"
        )
    try:
        module = importlib.import_module("jax.numpy" if library == "jax" else library)
    except ImportError as error:
        raise ArgumentError(
            f"arrays is {arrays!r}, but {library} cannot be imported: {error}"
        ) from None
    if library != "torch":
        # JAX must copy, since it assumes that an array never changes.
        return module.array if library == "jax" else module.asarray  # type: ignore[no-any-return]
    try:
        return partial(_to_torch, device=module.empty(0, device=device or "cpu").device)
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(
            f"arrays is {arrays!r}, but PyTorch refuses the device: {error}"
        ) from None


def as_tensor(array: Array) -> Any:
    """A tensor on the host that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype not in _CARRIERS:
        return torch.from_numpy(array)
    carried = torch.from_numpy(array.view(_CARRIERS[array.dtype]))
    return carried.view(getattr(torch, array.dtype.type.__name__))  # `dtype.name` is slow


def _to_torch(array: Array, device: Any) -> Any:
    tensor = as_tensor(array)
    if device.type == "cpu":
        return tensor
    # `to` would close the gaps, and the probes of strides need them.
    on_device = sys.modules["torch"].empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
    )
    return on_device.copy_(tensor)
