"""Does a device do what the emulator does? Each of NVIDIA's wrappers is run on both.

Small integers sum exactly, so they test layouts and descriptors. Wide-ranging values test rounding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from attnladder.optimized.format_codes import FORMAT_CODES
from attnladder.optimized.gpu import sources
from attnladder.optimized.gpu.emulator.kernel import RawKernel
from attnladder.optimized.gpu.emulator.tensor_map import encode_tensor_map
from attnladder.optimized.gpu.nvidia.wgmma.rungs import WGMMA_OPTIONS
from attnladder.reference.core.files import replacing
from attnladder.reference.core.formats import (
    BF16,
    E4M3FN,
    F16,
    F32,
    FORMATS,
    Array,
    DType,
    short_name,
)
from attnladder.reference.lanes.instructions import (
    INSTRUCTIONS,
    Instruction,
    Layout,
    ldmatrix_x4,
    swizzle_128,
)

_TRIALS, _STEPS = 16, 4  # a warpgroup takes 4 trials, as the steps along one tile's K
_THREADS, _SHARED_BYTES = {"warp": 32, "warpgroup": 128}, 41 << 10
_Job = IntEnum(
    "_Job", "MULTIPLY MULTIPLY_REGISTERS LOAD LOAD_TRANSPOSED COPY NARROW WIDEN", start=0
)


@dataclass(frozen=True)
class Device:
    """How to launch on an NVIDIA GPU. The comments give CuPy's."""

    capability: int  # such as 90
    raw_kernel: Callable[[str, str, tuple[str, ...]], Any]  # cupy.RawKernel
    upload: Callable[[Array], Any]  # cupy.asarray
    download: Callable[[Any], Array]  # cupy.asnumpy
    address_of: Callable[[Any], int]  # lambda array: array.data.ptr
    encode_tensor_map: Callable[[int, int, tuple[int, ...], tuple[int, ...], int], bytes]


@cache
def emulated(capability: int) -> Device:
    return Device(
        capability, cache(RawKernel), np.array, np.array, lambda x: x.ctypes.data, encode_tensor_map
    )


@dataclass(frozen=True)
class _Launch:
    kernel: str
    job: _Job
    dtype: DType
    blocks: int
    a: Array
    b: Array
    out: Array  # as the kernel finds it
    tensor: tuple[int, ...] | None = None  # the shape of the corner of `a` that TMA may see
    columns: int = 0  # the N of a wgmma

    def on(self, device: Device) -> Array:
        has_warpgroups = device.capability == 90
        options = "--std=c++17", *WGMMA_OPTIONS * has_warpgroups
        kernel = device.raw_kernel(sources.text("nvidia/instructions.cu"), self.kernel, options)
        a, b, out = (device.upload(_bytes(each).ravel()) for each in (self.a, self.b, self.out))
        arguments = [np.int32(self.job), np.int32(FORMAT_CODES[self.dtype]), a, b, out]
        if self.kernel == "warpgroup":
            place = device.address_of(a), self.a.itemsize
            encoded = self.tensor and device.encode_tensor_map(
                *place, self.tensor, self.a.strides, 16
            )
            arguments.append(np.int32(self.columns))
            arguments.append(np.frombuffer(encoded or bytes(128), [("words", "u8", 16)]))
        block = (_THREADS[self.kernel],)
        kernel((self.blocks,), block, tuple(arguments), shared_mem=_SHARED_BYTES)
        return device.download(out).view(self.out.dtype).reshape(self.out.shape)


def compare(device: Device, save: Path | None = None) -> list[dict[str, Any]]:
    """One record for each instruction that `device` has.

    `equal` says that it and the emulator both give NumPy's exact answer. A product also has, on
    wide-ranging values, the share of results that are `bit_equal`, and the `largest_difference` as
    a fraction of the sum of the terms' magnitudes. `save` is an .npz for the operands and results.
    """
    rng, sides = np.random.default_rng(0), (device, emulated(device.capability))
    records: list[dict[str, Any]] = []
    saved: dict[str, Any] = {}

    def record(name: str, results: list[Array], expected: Array) -> None:
        records.append({"instruction": name, "equal": all(_same(x, expected) for x in results)})
        saved.update({f"{name}/exact/device": results[0], f"{name}/exact/expected": expected})

    for name, launch, expected in _moves(rng, device.capability):
        record(name, [launch.on(side) for side in sides], expected)
    for name, instruction, a_is_shared in _products(device.capability):
        a, b, c = _operands(instruction, lambda shape, _: rng.integers(-4, 5, shape))
        results = [multiply(side, instruction, a, b, c, a_is_shared) for side in sides]
        record(name, results, _exact(instruction, a, b, c).astype(F32))

        a, b, c = _operands(instruction, lambda shape, dtype: _wide(rng, shape, dtype))
        theirs, ours = (multiply(side, instruction, a, b, c, a_is_shared) for side in sides)
        magnitudes = _exact(instruction, abs(a), abs(b), abs(c))
        difference = abs(theirs.astype(float) - ours) / np.maximum(magnitudes, 2.0**-126)
        records[-1]["bit_equal"] = float(np.mean(theirs == ours))
        records[-1]["largest_difference"] = float(np.nan_to_num(difference, nan=np.inf).max())
        wide = {"a": a, "b": b, "c": c, "device": theirs, "emulator": ours}
        saved |= {f"{name}/wide/{key}": array for key, array in wide.items()}
    if save is not None:
        with replacing(save, ".npz") as draft:
            np.savez_compressed(draft, **{key: array.astype(F32) for key, array in saved.items()})
    return records


def _same(a: Array, b: Array) -> bool:
    """Bit for bit, but for which NaN it is."""
    bits = f"u{a.itemsize}"
    return bool(((a.view(bits) == b.view(bits)) | (np.isnan(a) & np.isnan(b))).all())


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).view(np.uint8)


def _in_lanes(matrices: Array, layout: Layout) -> Array:
    rows, columns = layout.coordinates
    return matrices[..., rows, columns]


def _swizzled(rows: Array) -> Array:
    """(..., rows, 128 bytes), as shared memory holds them."""
    plain = _bytes(rows)
    # The swizzle is its own inverse.
    return plain.reshape(*plain.shape[:-2], -1)[..., swizzle_128(*np.indices(plain.shape[-2:]))]


def _moves(rng: np.random.Generator, capability: int) -> Iterator[tuple[str, _Launch, Array]]:
    """The instructions that do not round a sum, each with its answer."""

    def by_warps(name: str, job: _Job, a: Array, out: Array) -> tuple[str, _Launch, Array]:
        dtype = out.dtype if job == _Job.NARROW else F32
        return name, _Launch("warp", job, dtype, a.nbytes // 512, a, a, np.zeros_like(out)), out

    rows = np.arange(1, 257, dtype=np.uint16).reshape(32, 8)
    for name, job in ("ldmatrix", _Job.LOAD), ("ldmatrix.trans", _Job.LOAD_TRANSPOSED):
        layout = ldmatrix_x4(trans=job == _Job.LOAD_TRANSPOSED)
        yield by_warps(name, job, rows, _in_lanes(rows, layout))
    chunks = rng.integers(1, 256, (32, 16), np.uint8)
    yield by_warps("cp.async", _Job.COPY, chunks, chunks * (np.arange(16) < np.c_[:32] % 17))

    for dtype in (F16, BF16, E4M3FN) if capability >= 89 else (F16, BF16):
        # Numbers of the format, the ties between them, and the neighbours of both.
        codes = np.resize(rng.permutation(256**dtype.itemsize), 1024).astype(f"u{dtype.itemsize}")
        half_step = int(FORMATS[dtype].roundoff * 2**23)  # in an f32's last places
        nudges = np.add.outer([0, half_step], [0, 1, -1, half_step // 2]).astype(np.int32)
        values = np.add.outer(codes.view(dtype).astype(F32).view(np.int32), nudges).view(F32)
        values.flat[:4] = np.inf, -np.inf, 1e30, -1e30
        limit = 448 if dtype == E4M3FN else np.inf  # only this conversion saturates
        with np.errstate(all="ignore"):
            narrowed = np.clip(values, -limit, limit).astype(dtype)
        yield by_warps(f"cvt to {short_name(dtype)}", _Job.NARROW, values, narrowed)
    if capability >= 89:
        every = np.arange(512).astype(np.uint8).view(E4M3FN)
        yield by_warps("cvt from e4m3fn", _Job.WIDEN, every, every.astype(F16))

    for size in (1, 2) if capability == 90 else ():
        # The box hangs over the last row, and over the last column in the middle of a chunk.
        width = 128 // size
        whole = rng.integers(1, 256**size, (2, 3, 32, 2 * width), f"u{size}")
        box = np.zeros((16, width), whole.dtype)
        box[:11, :37] = whole[1, 2, 10:21, width : width + 37]
        corner, out = np.array([width, 10, 2, 1], np.int32), np.zeros((16, 128), np.uint8)
        launch = _Launch("warpgroup", _Job.COPY, F32, 1, whole, corner, out, (2, 3, 21, width + 37))
        yield f"TMA of {8 * size}-bit values", launch, _swizzled(box)


def _products(capability: int) -> Iterator[tuple[str, Instruction, bool]]:
    for name, each in INSTRUCTIONS.items():
        if name.startswith("MMA") and (each.dtype != E4M3FN or capability >= 89):
            yield name, each, False
        if name.startswith("WGMMA") and capability == 90:
            if each.shape[1] <= 128:  # as wide as a head
                yield f"{name}, A in registers", each, False
            if each.shape[1] >= 128:  # as wide as a tile of keys
                yield f"{name}, A in shared memory", each, True


def _operands(
    instruction: Instruction, draw: Callable[[tuple[int, ...], DType], Array]
) -> list[Array]:
    m, n, k = instruction.shape
    kinds = ((m, k), instruction.dtype), ((k, n), instruction.dtype), ((m, n), F32)
    return [draw((_TRIALS, *shape), dtype).astype(dtype) for shape, dtype in kinds]


def _wide(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Each trial has its own scale, spread and share of zeros, and some have only one sign."""
    each = _TRIALS, 1, 1
    exponents = rng.uniform(-6, 6, each) + rng.uniform(0, 8, each) * rng.uniform(-1, 1, shape)
    values = rng.standard_normal(shape) * 2**exponents
    values *= rng.random(shape) >= rng.choice([0, 0, 0.1, 0.7], each)
    values[::3] = abs(values[::3])
    largest = FORMATS[dtype].largest
    clipped: Array = np.clip(values, -largest, largest)
    return clipped


def _exact(instruction: Instruction, a: Array, b: Array, c: Array) -> Array:
    adds = (np.arange(_TRIALS) % _STEPS > 0) | (instruction.b is not None)
    result: Array = a.astype(float) @ b.astype(float) + c * adds[:, None, None]
    return result


def multiply(
    device: Device,
    instruction: Instruction,
    a: Array,
    b: Array,
    c: Array,
    a_is_shared: bool = False,
) -> Array:
    """a @ b + c for each trial, by one instruction. Of each 4, a wgmma's first omits c."""
    job = _Job.MULTIPLY

    def with_k_innermost(matrices: Array) -> Array:
        steps = matrices.reshape(-1, _STEPS, *matrices.shape[1:]).swapaxes(1, 2)
        return _swizzled(steps.reshape(*steps.shape[:2], -1))

    if instruction.b is not None:
        kernel, blocks = "warp", len(a)
        a, b = _in_lanes(a, instruction.a), _in_lanes(b, instruction.b)
    else:
        kernel, blocks = "warpgroup", len(a) // _STEPS
        job = job if a_is_shared else _Job.MULTIPLY_REGISTERS
        a = with_k_innermost(a) if a_is_shared else _in_lanes(a, instruction.a)
        b = np.tile(b, 4)[..., :256]  # the tile is always this wide
        if a_is_shared or instruction.dtype == E4M3FN:
            b = with_k_innermost(b.swapaxes(1, 2))
        else:  # four slabs of 64 keys by 64 columns
            b = _swizzled(b.reshape(blocks, 64, 4, 64).swapaxes(1, 2))
    c, columns = _in_lanes(c, instruction.d), instruction.shape[1]
    launch = _Launch(kernel, job, instruction.dtype, blocks, a, b, c, columns=columns)
    lanes, elements = instruction.d.owners
    return launch.on(device)[:, lanes, elements]
