"""A `Problem` as its kernels' arguments: the struct `Call` of common/call.cuh, and tensor maps.

All but the addresses follows from the shapes, strides and options. So an argument is laid out once,
and each launch only fills in where its arrays are.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from attnladder.optimized.format_codes import FORMAT_CODES
from attnladder.optimized.gpu.launch import Kernel, Plan
from attnladder.reference.core.band import Band
from attnladder.reference.core.formats import F32, Array, DType
from attnladder.reference.problem import Problem

EXTRA_INPUTS = "key_indices", "k_scales", "v_scales"  # the struct `Extras` of simt/simt.cu
INPUTS = "q", "k", "v", "mask", "bias", *EXTRA_INPUTS

TENSOR = np.dtype(
    [("data", "u8"), ("stride", "i8", 4), ("format", "i4"), ("is_wide", "i4")], align=True
)
_TENSORS = "q", "k", "v", "mask", "bias", "out"
_POINTERS = "lse", "row_max", "bands", "per_head", "page_table", "partials"
_SIZES = "batches", "heads", "k_group", "v_group", "queries", "dim", "v_dim", "page_size", "pages"
_CALL = np.dtype(
    [
        *((name, TENSOR) for name in _TENSORS),
        *((name, "u8") for name in _POINTERS),
        *((name, "i4") for name in (*_SIZES, "q_rows", "is_packed")),
        *((name, "i4") for name in ("pack", "splits", "in_pairs", "has_alibi")),
        ("softcap", "f4"),
        ("band", "i4", len(Band._fields)),
        ("head", "f4", 4),
    ],
    align=True,
)
_EXTRAS = np.dtype(
    [
        ("key_indices", TENSOR),
        *(("k_scales", TENSOR), ("k_block", "i4", 2), ("v_scales", TENSOR), ("v_block", "i4", 2)),
        ("count", "i4"),
    ],
    align=True,
)

Addresses = Mapping[str, int]
# (address, item size, shape, strides in bytes, rows in a box) -> the 128 bytes of a tensor map
EncodeMap = Callable[[int, int, tuple[int, ...], tuple[int, ...], int], bytes]


class Layout(NamedTuple):
    """All that a kernel needs to know about an array, but for its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    is_aligned: bool  # its address is a multiple of 16

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: DType, is_bshd: bool = False) -> "Layout":
        """Of a new array. `shape` has heads before rows, and memory has too unless `is_bshd`."""
        axes = (0, 2, 1, 3) if is_bshd else range(len(shape))
        stored = [shape[axis] for axis in axes]
        strides = tuple(dtype.itemsize * math.prod(stored[axis + 1 :]) for axis in axes)
        return cls(shape, strides, dtype, is_aligned=True)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 on each axis of size 1, where libraries leave any number."""
        axes = zip(self.shape, self.strides, strict=True)
        return tuple(0 if size == 1 else stride for size, stride in axes)

    @property
    def is_wide(self) -> bool:
        """Whether its rows are contiguous and start on 16-byte boundaries."""
        *outer, inner = self.steps
        is_contiguous = inner == self.dtype.itemsize or self.shape[-1] == 1
        return is_contiguous and self.is_aligned and not any(step % 16 for step in outer)

    def as_tensor(self) -> tuple[int, tuple[int, ...], int, bool]:
        """A `Tensor` with no address yet. Fewer than 4 axes are the last ones, as in NumPy."""
        steps = (0,) * (4 - len(self.shape)) + self.steps
        return 0, steps, FORMAT_CODES.get(self.dtype, 0), len(self.shape) == 4 and self.is_wide


class Argument(Protocol):
    def at(self, addresses: Addresses) -> Array:
        """Its bytes, as an array of one element, with these addresses for its arrays."""


class Struct:
    """A struct whose fields `pointers` each start with the address of the array of that name."""

    def __init__(self, record: Array, pointers: Mapping[str, str]) -> None:
        offsets = {name: field[1] for name, field in (record.dtype.fields or {}).items()}
        self._words = record.view(np.uint64)
        self._slots = [(offsets[field] // 8, name) for field, name in pointers.items()]
        self._opaque = np.dtype(f"V{record.itemsize}")  # CuPy is slow to pass one that has fields

    def at(self, addresses: Addresses) -> Array:
        words = self._words.copy()
        for index, name in self._slots:
            words[index] = addresses[name]
        return words.view(self._opaque)


class TensorMaps:
    """The struct `Maps` of nvidia/wgmma/wgmma_producer.cuh."""

    def __init__(
        self, plan: Plan, problem: Problem, layouts: Mapping[str, Layout], encode: EncodeMap
    ) -> None:
        self._encode = encode
        self._boxes = {}
        for name in "qkv" if problem.page_table is None else "q":
            layout = layouts[name]
            # A tensor map's strides must be positive, even those of axes that have one element.
            outer = zip(layout.shape[:3], layout.strides[:3], strict=True)
            strides = *(16 if size == 1 else step for size, step in outer), layout.dtype.itemsize
            if layout.is_wide and min(*layout.shape, *strides) > 0:
                rows = plan.tiling.block_q if name == "q" else plan.tiling.block_kv
                self._boxes[name] = layout.dtype.itemsize, layout.shape, strides, rows
        self._flags = np.array([name in self._boxes for name in "qkv"] + [0] * 13, "i4").tobytes()

    def at(self, addresses: Addresses) -> Array:
        maps = [
            self._encode(addresses[name], *self._boxes[name]) if name in self._boxes else bytes(128)
            for name in "qkv"
        ]
        return np.frombuffer(b"".join([*maps, self._flags]), _MAPS)


_MAPS = np.dtype("V448")


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    arguments: tuple[Argument, ...]


def launches(
    plan: Plan, problem: Problem, call: Struct, layouts: Mapping[str, Layout], encode: EncodeMap
) -> list[Launch]:
    """The kernels that carry out a plan, in order."""
    arguments: tuple[Argument, ...] = (call,)
    if plan.takes_tensor_maps:
        arguments += (TensorMaps(plan, problem, layouts, encode),)
    if plan.takes_extras:
        arguments += (_extras_struct(problem, layouts),)
    found = [Launch(plan.kernel, plan.grid, arguments)]
    if plan.merge:
        rows = problem.batch * problem.heads * problem.queries
        found.append(Launch(plan.merge, (rows, 1), (call,)))
    return found


def _extras_struct(problem: Problem, layouts: Mapping[str, Layout]) -> Struct:
    record, given = np.zeros(1, _EXTRAS), [name for name in EXTRA_INPUTS if name in layouts]
    for name in given:
        record[name] = layouts[name].as_tensor()
    if problem.key_indices is not None:
        record["count"] = problem.key_indices.shape[3]
    if problem.k_scales is not None:
        record["k_block"] = problem.dim // problem.k_scales.shape[3]
    if problem.v_scales is not None:
        record["v_block"] = problem.v_dim // problem.v_scales.shape[3]
    return Struct(record, {name: name for name in given})


def arrays_of(problem: Problem, names: Iterable[str]) -> dict[str, Array]:
    """Those with these names that were given."""
    return {name: array for name in names if (array := getattr(problem, name)) is not None}


def tables(problem: Problem) -> dict[str, Array]:
    """The arrays that a kernel looks its batch and head up in, where these differ at all."""
    found = {}
    if len(set(problem.bands)) > 1:
        found["bands"] = np.array(problem.bands, np.int32)
    if (per_head := _per_head(problem)) is not None and (per_head != per_head[0, 0]).any():
        found["per_head"] = per_head
    if problem.page_table is not None:
        # An entry that is not in use may hold anything. It stays out of range.
        found["page_table"] = problem.page_table.clip(-1, 2**31 - 1).astype(np.int32)
    return found


def _per_head(problem: Problem) -> Array | None:
    """(batch, heads) of the struct `Head`, or None if no option could make two differ."""
    descales = (problem.q_descale, 0), (problem.k_descale, 0), (problem.v_descale, 1)
    if problem.sinks is problem.alibi is None and all(descale is None for descale, _ in descales):
        return None
    per_head = np.empty((problem.batch, problem.heads, 4))
    per_head[...] = problem.scale, 1, -np.inf, 0
    for descale, column in descales:
        if descale is not None:
            per_head[..., column] *= descale.repeat(problem.heads // descale.shape[1], 1)
    if problem.sinks is not None:
        per_head[..., 2] = problem.sinks
    if problem.alibi is not None:
        per_head[..., 3] = problem.alibi
    return per_head.astype(F32)


def call_struct(
    plan: Plan | None, problem: Problem, layouts: Mapping[str, Layout], pointers: Mapping[str, str]
) -> Struct:
    """`layouts` has the inputs and `out`. `pointers` names the array of each other field in use.

    A backward pass has no `plan`.
    """
    layouts = {name: layouts[name] for name in _TENSORS if name in layouts}
    absent = 0, (0, 0, 0, 0), 0, False
    tensors = (layouts[name].as_tensor() if name in layouts else absent for name in _TENSORS)
    groups = (problem.heads // cache.shape[1] for cache in (problem.k, problem.v))
    pages = 0 if problem.page_table is None else problem.page_table.shape[1]
    sizes = problem.batch, problem.heads, *groups, problem.queries, problem.dim, problem.v_dim
    sizes += problem.k.shape[2], pages, problem.q.shape[2], problem.is_packed
    sizes += (plan.pack, plan.grid[1], plan.in_pairs) if plan else (1, 1, False)
    sizes += (problem.alibi is not None,)
    sink = -np.inf if problem.sinks is None else problem.sinks[0]
    slope = 0 if problem.alibi is None else problem.alibi[0, 0]
    head = problem.score_scale(0, 0), problem.value_scale(0, 0), sink, slope
    fields = *tensors, *[0] * len(_POINTERS), *sizes, problem.softcap, problem.bands[0], head
    return Struct(np.array([fields], _CALL), {name: name for name in layouts} | dict(pointers))
