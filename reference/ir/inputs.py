"""A function's arguments: checking the ones given, and drawing random ones."""

import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.core.memory import require_memory
from attnladder.reference.ir import numerics
from attnladder.reference.ir.dialects import fused, iree
from attnladder.reference.ir.index_limits import index_limits
from attnladder.reference.ir.indices import INDEX
from attnladder.reference.ir.sizes import Sizes
from attnladder.reference.ir.sizes import shape as shape_terms
from attnladder.reference.ir.ssa import Function, Value
from attnladder.reference.ir.types import FLOATS, Type, shape_text

Dims: TypeAlias = int | Sequence[int] | Mapping[str, int | Sequence[int]] | None
DEFAULT_SIZE = 20
DEFAULT_LENGTHS = (2, 4)


def bind(function: Function, given: Sequence[Any]) -> list[Array]:
    """Logical arrays of the declared types. One that is so already is not copied."""
    declared = [argument.type for argument in function.body.arguments]
    if len(given) != len(declared):
        raise TypeError(
            f"@{function.name} takes {len(declared)} arguments but got {len(given)}: "
            f"({', '.join(map(str, declared))})"
        )
    return [
        _shaped(f"arg{index}", _converted(f"arg{index}", np.asarray(value), type), type)
        for index, (value, type) in enumerate(zip(given, declared, strict=True))
    ]


def _converted(name: str, array: Array, type: Type) -> Array:
    if array.dtype == type.dtype:
        return array
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        hint = "; save bf16 and FP8 as float32" if array.dtype.kind == "V" else ""
        raise TypeError(f"{name} has dtype {array.dtype}, which does not hold real numbers{hint}")
    with np.errstate(all="ignore"):
        converted = numerics.cast(array, type.dtype)
        before = numerics.stored(array)
        after = converted[tuple(map(slice, before.shape))]
        if type.is_float:  # rounding is what a cast is for, but overflow is not
            changed = ~np.isfinite(after) & ~np.isnan(before) & (after != before)
        else:
            changed = after != before
    if changed.any():
        raise ValueError(f"{name} holds {before[changed][0]}, which does not fit {type.element}")
    return converted


def _shaped(name: str, array: Array, type: Type) -> Array:
    if type.admits(array.shape):
        return array
    if array.size == 1 and set(type.shape) <= {1}:  # a length, given as a plain number
        return array.reshape(type.static_shape)
    flat = ""
    if type.strides is not None and None not in type.shape:
        if array.ndim == 1 and array.size >= _buffer_size(type):
            return _in_buffer(np.ascontiguousarray(array), type)
        flat = f", or a flat buffer of at least {_buffer_size(type)} elements"
    raise ValueError(
        f"{name} has shape {shape_text(array.shape)}, but must be {shape_text(type.shape)}{flat}"
    )


def _buffer_size(type: Type) -> int:
    shape = type.static_shape
    reach = sum((size - 1) * stride for size, stride in zip(shape, type.strides or (), strict=True))
    return reach + 1 if math.prod(shape) else 0


def _in_buffer(buffer: Array, type: Type) -> Array:
    strides = [stride * buffer.itemsize for stride in type.strides or ()]
    return numerics.strided(buffer, type.static_shape, strides)


def random_arguments(function: Function, lifted: Function, seed: int, dims: Dims) -> list[Array]:
    """`lifted` is the same function after lifting, which shows the arguments that are lengths."""
    rng = np.random.default_rng(seed)
    arguments = function.body.arguments
    types = [argument.type for argument in arguments]
    found = _longest_lengths(lifted)
    pairs = list(zip(arguments, lifted.body.arguments, strict=True))
    longest = {argument: found[copy] for argument, copy in pairs if copy in found}
    sizes = chosen_sizes(function, dims, longest)
    shapes = [tuple(sizes[size] or 0 for size in shape_terms(argument)) for argument in arguments]
    # A strided argument is drawn as its buffer, so that a stride of 0 really repeats.
    strided = [type.strides is not None and None not in type.shape for type in types]
    drawn = [
        (_buffer_size(type),) if is_strided else shape
        for type, shape, is_strided in zip(types, shapes, strided, strict=True)
    ]
    for index, shape in enumerate(drawn):
        require_memory(f"arg{index}", shape, numerics.LIVE_COPIES * F32.itemsize)
    require_memory("the sum of the arguments", [sum(map(math.prod, drawn))], F64.itemsize)
    ranges = {value: (limit // 2, limit) for value, limit in longest.items()}
    ranges |= {value: (0, limit) for value, limit in index_limits(function, sizes).items()}
    ranges |= {value: (size, size) for value in arguments if (size := sizes[value]) is not None}
    quantised = _quantised_matrices(lifted)
    ranges |= {x: (-3 * (x.type.dtype.kind == "i"), 3) for x, copy in pairs if copy in quantised}
    ranges |= dict.fromkeys(_running_sums(function), (1, 2))
    arrays = [
        _draw(rng, argument.type, shape, ranges.get(argument))
        for argument, shape in zip(arguments, drawn, strict=True)
    ]
    return [
        _in_buffer(array, type) if is_strided else array
        for array, type, is_strided in zip(arrays, types, strided, strict=True)
    ]


def _longest_lengths(lifted: Function) -> dict[Value, int]:
    """For each value that a mask's edge is computed from, the length that fills the cache."""
    longest: dict[Value, int] = {}
    for op in reversed(lifted.body.ops):
        limits = [longest[value] for value in op.results if value in longest]
        found = dict.fromkeys(op.operands, min(limits)) if limits else {}
        if op.name == fused.ATTENTION:
            found = fused.length_limits(op)
        for value, limit in found.items():
            longest[value] = min(limit, longest.get(value, limit))
    return longest


def _quantised_matrices(lifted: Function) -> set[Value]:
    """The bytes that are a Q, K or V, and so no mask."""
    ops = [op for op in lifted.body.ops if op.name == fused.ATTENTION]
    return {x for op in ops for x in fused.matrices(op) if not x.type.is_float}


def _running_sums(function: Function) -> list[Value]:
    """An online softmax goes on from these, so they have to be positive."""
    return [op.operands[-1] for op in function.body.ops if op.name == iree.ONLINE_ATTENTION]


def _draw(
    rng: np.random.Generator, type: Type, shape: tuple[int, ...], within: tuple[int, int] | None
) -> Array:
    values: Any
    if type.is_float and within:
        values = rng.uniform(*within, shape)
    elif type.is_float and set(type.shape) <= {1}:  # one number is a scale
        values = rng.uniform(0.05, 0.25, shape)
    elif type.is_float:
        values = rng.standard_normal(shape, np.float32)
    elif type.bits == 1 or (type.bits <= 8 and not within):  # a mask
        values = rng.random(shape, np.float32) < 0.6
    else:  # a length, an index or a size
        low, high = (min(n, 2 ** (type.bits - 1) - 1) for n in within or DEFAULT_LENGTHS)
        values = rng.integers(low, high, shape, endpoint=True)
    return np.asarray(values).astype(type.dtype, copy=False)


def chosen_sizes(function: Function, dims: Dims, lengths: Container[Value]) -> Sizes:
    """The sizes that `dims` names, and for the others the nearest to the default that fit."""
    arguments = function.body.arguments
    dynamic = {
        f"arg{index}": [size for size in shape_terms(argument) if not isinstance(size, int)]
        for index, argument in enumerate(arguments)
    }
    unknowns = [size for own in dynamic.values() for size in own]
    sizes, default = Sizes(function), DEFAULT_SIZE
    if isinstance(dims, Mapping):
        if unknown := set(dims) - set(dynamic):
            raise ValueError(
                f"dims names {min(map(str, unknown))}; the arguments are {list(dynamic)}"
            )
        for name, given in dims.items():
            sizes.insist(dynamic[name], _sizes(given, len(dynamic[name]), name))
    elif np.ndim(dims):  # type: ignore[arg-type]
        sizes.insist(unknowns, _sizes(dims, len(unknowns), "the function"))
    elif dims is not None:
        (default,) = _sizes(dims, 1, "the function")
    scalars = [each for each in arguments if each.type == INDEX and each not in lengths]
    sizes.choose([*scalars, *unknowns], default)
    return sizes


def _sizes(given: Any, count: int, owner: str) -> list[int]:
    given = DEFAULT_SIZE if given is None else given
    sizes = list(map(operator.index, given if np.ndim(given) else [given] * count))
    if len(sizes) != count:
        raise ValueError(f"dims gives {len(sizes)} sizes, but {owner} has {count} dynamic ones")
    if min(sizes, default=0) < 0:
        raise ValueError(f"dims holds {min(sizes)}; a size cannot be negative")
    return sizes
