"""`attention` and its backward pass for CuPy and PyTorch arrays on a GPU, which stay there.

Checking and planning a call take longer than a decode kernel runs. So they are done once for each
signature: all that is known of a call but the addresses and contents of its arrays on the device.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from attnladder import foreign
from attnladder.optimized.gpu.backward import INPUTS
from attnladder.optimized.gpu.call import Layout
from attnladder.optimized.gpu.rung import GpuRung
from attnladder.optimized.gpu.runtime import device
from attnladder.optimized.gpu.runtime.memory import CupyMemory, Memory, TorchMemory
from attnladder.optimized.gpu.runtime.prepared import (
    Prepared,
    PreparedBackward,
    PreparedCall,
    upload,
)
from attnladder.optimized.gpu.runtime.tables import FLOAT_OPTIONS, INTEGER_OPTIONS
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.band import Band
from attnladder.reference.core.errors import ArgumentError, RefusalError
from attnladder.reference.core.formats import FORMATS
from attnladder.reference.problem import Problem
from attnladder.rungs import choose
from attnladder.signatures import PLAIN, REMEMBERED_CALLS, content

_prepared: dict[tuple[Any, ...], Prepared] = {}


def attend(rung: str, return_lse: bool, given: dict[str, Any]) -> list[Any] | None:
    """`out`, then `lse` if it is wanted, or None if no GPU rung takes the call.

    `given` holds q, k, v and the options. If it holds the other arguments of a backward pass too,
    the results are the gradients.
    """
    if device.why_none():
        return None
    signature, addresses = _signature(rung, return_lse, given)
    prepared = _prepared.get(signature) if signature else None
    index = prepared.memory.index if prepared else _memory_of(given["q"]).index
    runtime = device.cupy().cuda.runtime
    previous = runtime.getDevice()
    runtime.setDevice(index)  # even if it is the current one, since a new thread has no context
    try:
        if prepared:
            return _run(prepared, addresses)
        return _prepare_and_run(rung, return_lse, given, signature)
    finally:
        if previous != index:
            runtime.setDevice(previous)


def _signature(
    rung: str, return_lse: bool, given: dict[str, Any]
) -> tuple[tuple[Any, ...] | None, dict[str, int]]:
    """The signature, or None if the call cannot be remembered, and where its arrays are."""
    parts: list[Any] = [rung, return_lse]
    addresses = {}
    torch, cupy_array = sys.modules.get("torch"), device.cupy().ndarray
    for name, value in given.items():
        kind = type(value)
        if kind in PLAIN:
            parts += name, kind, value
            continue
        if kind is foreign.FP8Bytes:
            parts.append(value.dtype)
            value = value.bytes
        if isinstance(value, cupy_array):
            data = value.data
            address = addresses[name] = data.ptr
            parts += name, value.shape, value.strides, value.dtype, data.device_id, address % 16
        elif torch and isinstance(value, torch.Tensor) and value.is_cuda and not value.is_neg():
            if value.requires_grad:
                foreign.refuse_gradients(**{name: value})
            address = addresses[name] = value.data_ptr()
            parts += name, value.shape, value.stride(), value.dtype, value.get_device()
            parts.append(address % 16)
        elif name not in INPUTS and (key := content(value)):
            parts += name, kind, key
        else:
            return None, {}
    return tuple(parts), addresses


def _prepare_and_run(
    rung: str, return_lse: bool, given: dict[str, Any], signature: tuple[Any, ...] | None
) -> list[Any] | None:
    foreign.refuse_gradients(**given)
    memory = _memory_of(given["q"])
    on_gpu = {name: value for name, value in given.items() if foreign.is_on_gpu(value)}
    found = {name: located(value) for name, value in on_gpu.items()}
    layouts = {name: layout for name, (_, layout) in found.items() if _stays(name, layout, given)}
    addresses = {name: found[name][0] for name in layouts}
    owners = {_memory_of(given[name]) for name in layouts}
    if {owner.index for owner in owners} != {memory.index}:
        raise ArgumentError(f"{', '.join(layouts)} must be on the same GPU")

    on_host = {name: value for name, value in given.items() if name not in layouts}
    stand_ins = {name: foreign.stand_in(name, x.shape, x.dtype) for name, x in layouts.items()}
    kind = BackwardProblem if "grad_out" in given else Problem
    problem = kind(**foreign.operands(**on_host), **stand_ins)
    chosen = choose(rung, problem, on_gpu=True)
    if not isinstance(chosen, GpuRung) or chosen.why_not_on_device():
        return None
    stream = memory.stream()
    prepare: Callable[[dict[str, Layout], Memory], Prepared]
    if isinstance(problem, BackwardProblem):
        if not problem.has_queries:
            return None  # the host gives the zeros
        passes = chosen.checked_passes(problem, may_wait=not stream.is_capturing())
        prepare = partial(PreparedBackward, passes, problem)
    else:
        plan = chosen.plan(_at_its_longest(problem, layouts), device.current())
        chosen.check_on_device(plan, problem, may_wait=not stream.is_capturing())
        prepare = partial(PreparedCall, plan, problem, statistics=["lse"] if return_lse else [])

    for name in "k", "v":  # a descale with its cache's axes is an input of its own
        if f"{name}_descale" in layouts and getattr(problem, f"{name}_scales") is not None:
            layouts[f"{name}_scales"] = layouts.pop(f"{name}_descale")
    for name in layouts.keys() & {"q", "out", "grad_out"}:
        layouts[name] = _with_heads_second(layouts[name], problem.layout)
    for name in layouts.keys() & {"k", "v", "k_scales", "v_scales"}:
        layouts[name] = _with_heads_second(layouts[name], problem.cache_layout)
    copies = []  # alive until the kernels are queued
    for name in INPUTS:
        if name not in layouts and (array := getattr(problem, name, None)) is not None:
            if stream.is_capturing():
                raise RefusalError(f"{name} is on the host; a graph can capture it only on the GPU")
            with stream:
                bits, layouts[name] = upload(array)
            addresses[name] = bits.data.ptr
            copies.append(bits)
    for owner in owners - {memory}:  # an array of the other library may still be being written
        stream.wait_event(owner.stream().record())

    prepared = prepare(layouts, memory)
    if signature and owners == {memory} and on_gpu.keys() <= stand_ins.keys() and not copies:
        if len(_prepared) >= REMEMBERED_CALLS:
            _prepared.clear()
        _prepared[signature] = prepared
    return _run(prepared, addresses)


def _memory_of(value: Any) -> Memory:
    array = value.bytes if isinstance(value, foreign.FP8Bytes) else value
    if foreign.library_of(array) == "torch":
        return TorchMemory(array.get_device())
    return CupyMemory(array.data.device_id)


def located(value: Any) -> tuple[int, Layout]:
    """The address and the layout of an array on a GPU."""
    if isinstance(value, foreign.FP8Bytes):
        address, layout = located(value.bytes)
        return address, layout._replace(dtype=value.dtype)
    if foreign.library_of(value) == "cupy":
        address, strides, dtype = value.data.ptr, value.strides, value.dtype
    else:
        address, dtype = value.data_ptr(), foreign.numpy_dtype(value.dtype)
        strides = tuple(stride * value.itemsize for stride in value.stride())
    return address, Layout(tuple(value.shape), strides, dtype, is_aligned=address % 16 == 0)


def _stays(name: str, layout: Layout, given: dict[str, Any]) -> bool:
    """Whether a kernel can read this argument where it is. Any other is copied to the host."""
    if name == "key_indices" or (name == "kv_len" and given.get("cu_seqlens_k") is not None):
        return False  # only the host checks these
    if name in INTEGER_OPTIONS:
        return layout.dtype in (np.int32, np.int64)
    return name in INPUTS or (name in FLOAT_OPTIONS and layout.dtype in FORMATS)


def _at_its_longest(problem: Problem, on_gpu: dict[str, Layout]) -> Problem:
    """The problem to plan for. Lengths that only the device knows may fill the cache."""
    if "kv_len" not in on_gpu and "past_len" not in on_gpu:
        return problem
    longest = copy.copy(problem)
    longest.bands = [Band(problem.keys, -problem.queries, problem.keys, problem.queries)]
    return longest


def _with_heads_second(array: Layout, layout: str) -> Layout:
    if layout == "bhsd":
        return array
    shape, strides = array.shape, array.strides
    if layout == "thd":
        shape, strides = (1, *shape), (0, *strides)
    shape, strides = ((x[0], x[2], x[1], x[3]) for x in (shape, strides))
    return array._replace(shape=shape, strides=strides)


def _run(prepared: Prepared, addresses: dict[str, int]) -> list[Any]:
    for descale, scales in ("k_descale", "k_scales"), ("v_descale", "v_scales"):
        if descale in addresses:  # it may hold block scales
            addresses.setdefault(scales, addresses[descale])
    results = prepared(addresses)
    if prepared.dtypes[0].itemsize == 1 and isinstance(prepared.memory, CupyMemory):
        results[0] = foreign.FP8Bytes(results[0], prepared.dtypes[0])
    return results
