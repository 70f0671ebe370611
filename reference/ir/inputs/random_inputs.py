"""Drawing random arguments that suit a function."""

import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.core.memory import require_memory
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.ssa import Function, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.fused import fused_op
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.inputs.binding import buffer_size, in_buffer
from attnladder.reference.ir.inputs.index_limits import index_limits
from attnladder.reference.ir.inputs.sizes import Sizes
from attnladder.reference.ir.ops.constraints import axis_terms
from attnladder.reference.ir.ops.indices import INDEX

Dims: TypeAlias = int | Sequence[int] | Mapping[str, int | Sequence[int]] | None
DEFAULT_SIZE = 20
DEFAULT_LENGTHS = (2, 4)


def random_arguments(function: Function, lifted: Function, seed: int, dims: Dims) -> list[Array]:
    """`lifted` is the same function after lifting, which shows the arguments that are lengths."""
    rng = np.random.default_rng(seed)
    arguments = function.body.arguments
    types = [argument.type for argument in arguments]
    found = _longest_lengths(lifted)
    pairs = list(zip(arguments, lifted.body.arguments, strict=True))
    longest = {argument: found[copy] for argument, copy in pairs if copy in found}
    sizes = chosen_sizes(function, dims, longest)
    shapes = [tuple(sizes[size] or 0 for size in axis_terms(argument)) for argument in arguments]
    # A strided argument is drawn as its buffer, so that a stride of 0 really repeats.
    strided = [type.strides is not None and None not in type.shape for type in types]
    drawn = [
        (buffer_size(type),) if is_strided else shape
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
        in_buffer(array, type) if is_strided else array
        for array, type, is_strided in zip(arrays, types, strided, strict=True)
    ]


def _longest_lengths(lifted: Function) -> dict[Value, int]:
    """For each value that a mask's edge is computed from, the length that fills the cache."""
    longest: dict[Value, int] = {}
    for op in reversed(lifted.body.ops):
        limits = [longest[value] for value in op.results if value in longest]
        found = dict.fromkeys(op.operands, min(limits)) if limits else {}
        if op.name == fused_op.ATTENTION:
            found = fused_op.length_limits(op)
        for value, limit in found.items():
            longest[value] = min(limit, longest.get(value, limit))
    return longest


def _quantised_matrices(lifted: Function) -> set[Value]:
    """The bytes that are a Q, K or V, and so no mask."""
    ops = [op for op in lifted.body.ops if op.name == fused_op.ATTENTION]
    return {x for op in ops for x in fused_op.matrices(op) if not x.type.is_float}


def _running_sums(function: Function) -> list[Value]:
    """An online softmax goes on from these, so they have to be positive."""
    return [op.operands[-1] for op in function.body.ops if op.name == iree_spec.ONLINE_ATTENTION]


def _draw(
    rng: np.random.Generator, type: Type, shape: tuple[int, ...], within: tuple[int, int] | None
) -> Array:
    values: Any
    if type.is_float and within:
        values = rng.uniform(*within, shape)
    elif type.is_float and set(type.shape) <= {1}:  # one number is a scale
        values = rng.uniform(0.05, 0.25, shape)
    elif type.is_complex:  # a rotation, as in a rotary embedding
        values = np.exp(1j * rng.uniform(-np.pi, np.pi, shape))
    elif type.is_float:
        values = rng.standard_normal(shape, np.float32)
    elif type.bits == 1 or (type.bits <= 8 and not within):  # a mask
        values = rng.random(shape, np.float32) < 0.6
    elif not within and len(shape) == 2 and shape[1] > 1:
        # A tokenizer's `attention_mask`: each row is ones, and then zeros for its padding.
        lengths = rng.integers((shape[1] + 1) // 2, shape[1], (shape[0], 1), endpoint=True)
        values = np.arange(shape[1]) < lengths
    else:  # a length, an index or a size
        low, high = (min(n, 2 ** (type.bits - 1) - 1) for n in within or DEFAULT_LENGTHS)
        values = rng.integers(low, high, shape, endpoint=True)
    return np.asarray(values).astype(type.dtype, copy=False)


def chosen_sizes(function: Function, dims: Dims, lengths: Container[Value]) -> Sizes:
    """The sizes that `dims` names, and for the others the nearest to the default that fit."""
    arguments = function.body.arguments
    dynamic = {
        f"arg{index}": [size for size in axis_terms(argument) if not isinstance(size, int)]
        for index, argument in enumerate(arguments)
    }
    unknowns = [size for own in dynamic.values() for size in own]
    sizes, default = Sizes(function), DEFAULT_SIZE
    if isinstance(dims, Mapping):
        if unknown := set(dims) - set(dynamic):
            raise ArgumentError(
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
        raise ArgumentError(f"dims gives {len(sizes)} sizes, but {owner} has {count} dynamic ones")
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"dims holds {min(sizes)}; a size cannot be negative")
    if max(sizes, default=0) >= 2**63:
        raise ArgumentError(f"dims holds {max(sizes)}, which is too large for a size")
    return sizes
