"""A `Problem` as the struct `Call` of kernels/call.cuh, wherever its arrays are."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from attnladder.reference.core.formats import (
    BF16,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    F16,
    F32,
    F64,
    FORMATS,
    Array,
    DType,
)
from attnladder.reference.ir.core.numerics import elementwise
from attnladder.reference.problem import Problem

FORMAT_CODES = {dtype: code for code, dtype in enumerate((F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2))}
_TENSOR = np.dtype(
    [("data", "u8"), ("stride", "i8", 4), ("format", "i4"), ("is_wide", "i4")], align=True
)
_TENSORS = "q", "k", "v", "mask", "bias", "out"
_POINTERS = "lse", "row_max", "bands", "per_head", "page_table", "partials"
_SIZES = "batches", "heads", "k_group", "v_group", "queries", "dim", "v_dim", "page_size", "pages"
CALL = np.dtype(
    [
        *((name, _TENSOR) for name in _TENSORS),
        *((name, "u8") for name in _POINTERS),
        *((name, "i4") for name in _SIZES),
        ("pack", "i4"),
        ("splits", "i4"),
        ("softcap", "f4"),
    ],
    align=True,
)


def inputs(problem: Problem) -> dict[str, Array]:
    found = {name: getattr(problem, name) for name in ("q", "k", "v", "mask", "bias")}
    if problem.bias is not None and problem.bias.dtype == F64:
        found["bias"] = elementwise(saturated, problem.bias)
    return {name: array for name, array in found.items() if array is not None}


def bias_dtype(problem: Problem) -> DType:
    """As the kernel finds it: an f64 bias is narrowed before the launch."""
    return F32 if problem.bias is None or problem.bias.dtype == F64 else problem.bias.dtype


def saturated(bias: Array) -> Array:
    """A finite bias stays finite, since only -inf hides a key."""
    largest = FORMATS[F32].largest
    return np.where(np.isinf(bias), bias, bias.clip(-largest, largest)).astype(F32)


def tables(problem: Problem) -> dict[str, Array]:
    """The small arrays that a kernel looks its batch and head up in."""
    per_head = np.empty((problem.batch, problem.heads, 3))
    per_head[...] = problem.scale, 1, -np.inf
    descales = (problem.q_descale, 0), (problem.k_descale, 0), (problem.v_descale, 1)
    for descale, column in descales:
        if descale is not None:
            per_head[..., column] *= descale.repeat(problem.heads // descale.shape[1], 1)
    if problem.sinks is not None:
        per_head[..., 2] = problem.sinks
    bands = np.array([band[:3] for band in problem.bands], np.int32)
    found = {"bands": bands, "per_head": per_head.astype(F32)}
    return found if problem.page_table is None else found | {"page_table": problem.page_table}


def pack(
    problem: Problem,
    arrays: Mapping[str, Any],
    dtypes: Mapping[str, DType],
    address_of: Callable[[Any], int],
    packed_heads: int,
    splits: int,
) -> Array:
    """`dtypes` says what the arrays hold, since FP8 may travel as bytes."""
    call = np.zeros(1, CALL)
    for name, array in arrays.items():
        address = address_of(array)
        if name in _POINTERS:
            call[name] = address
            continue
        *outer, inner = array.strides
        is_wide = inner == array.itemsize and not any(offset % 16 for offset in (address, *outer))
        call[name] = address, array.strides, FORMAT_CODES.get(dtypes[name], 0), is_wide
    pages = 0 if problem.page_table is None else problem.page_table.shape[1]
    groups = (problem.heads // cache.shape[1] for cache in (problem.k, problem.v))
    sizes = problem.batch, problem.heads, *groups, problem.queries, problem.dim, problem.v_dim
    for name, size in zip(_SIZES, (*sizes, problem.k.shape[2], pages), strict=True):
        call[name] = size
    call["pack"], call["splits"], call["softcap"] = packed_heads, splits, problem.softcap
    return call
