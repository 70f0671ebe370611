"""The shape, formats and lane layouts of a matrix instruction in PTX, from its name."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from attnladder.optimized.gpu.emulator import runtime
from attnladder.optimized.gpu.emulator.ptx.syntax import TYPES
from attnladder.reference.core.formats import BF16, E4M3FN, E5M2, F16, F32, DType
from attnladder.reference.lanes.instructions import Layout, in_quads

# Each format of a factor, and its name as IREE and `reference/lanes` spell it.
_FACTORS: dict[str, tuple[DType, str]] = {
    "f16": (F16, "F16"),
    "bf16": (BF16, "BF16"),
    "tf32": (F32, "TF32"),
    "e4m3": (E4M3FN, "F8E4M3FN"),
    "e5m2": (E5M2, "F8E5M2"),
    "s8": (np.dtype(np.int8), "I8"),
    "u8": (np.dtype(np.uint8), "U8"),
}


class Use(NamedTuple):
    matrix: runtime.Matrix
    registers: list[int]  # the length of each list among the operands
    types: list[str]  # as tensor_cores.cpp wants them


def is_matrix_instruction(words: list[str]) -> bool:
    return words[0] in ("mma", "wmma") or words[:2] == ["wgmma", "mma_async"]


@cache
def use_of(opcode: str) -> Use | None:
    """None if there is no such shape for these formats, or it is not modelled."""
    family, *words = opcode.split(".")
    if not (shape := re.search(r"\.m(\d{1,3})n(\d{1,3})k(\d{1,3})\b", opcode)):
        return None
    m, n, k = map(int, shape.groups())
    types = [word for word in words if word in TYPES]
    moved = next((word for word in words if word in ("a", "b", "c", "d")), None)
    if moved in ("a", "b"):
        d, a, b, c = "s32" if types[0][0] in "su" else "f32", types[0], types[0], "f32"
    elif moved:  # an accumulator's layout depends on the shape alone
        a = b = "s8" if types[0] == "s32" else "tf32" if k == 8 else "f16"
        d = c = types[0]
    elif len(types) == 2:
        d, a, b, c = types[0], "f16", "f16", types[1]
    else:
        d, a, b, c = (*types, types[0])[:4]

    size = TYPES[a].bytes
    if TYPES[b].bytes != size or not _has_shape(family, m, n, k, size):
        return None
    if len({TYPES[each].kind == "f" for each in ((d, a, b) if moved else (d, a, b, c))}) > 1:
        return None
    matrix = _matrix(family, m, n, k, d, a, b)
    lanes = matrix.d.lanes
    registers = {"a": m * k * size // 4 // lanes, "b": k * n * size // 4 // lanes}
    registers |= {
        key: m * n * TYPES[each].bytes // 4 // lanes for key, each in (("d", d), ("c", c))
    }
    if family == "wmma" and a == "f16":
        registers |= {"a": 8, "b": 8}
    return Use(matrix, [registers[key] for key in moved or "dabc"], types if moved else [d, c])


def _has_shape(family: str, m: int, n: int, k: int, size: int) -> bool:
    if family == "wgmma":
        return m == 64 and n in range(8, 257, 8) and k * size == 32
    if family == "mma":
        return ((m, n) == (16, 8) and k * size in (16, 32)) or (m, n, k, size) == (8, 8, 16, 1)
    if size == 4:
        return (m, n, k) == (16, 16, 8)
    return (m, n) in ((16, 16), (32, 8), (8, 32)) and k == 16


def _layout(rows: int, columns: int, run: int) -> Layout:
    """Only wmma has 32 rows in one warp. Its layouts are not documented, so any will do."""
    return in_quads(columns, rows, run).transposed() if rows == 32 else in_quads(rows, columns, run)


@cache
def _matrix(family: str, m: int, n: int, k: int, d: str, a: str, b: str) -> runtime.Matrix:
    (a_dtype, a_name), (b_dtype, b_name) = _FACTORS[a], _FACTORS[b]
    run = 4 // a_dtype.itemsize  # one register
    factors = a_name if a == b else f"{a_name}_{b_name}"
    return runtime.Matrix(
        f"{family.upper()}_{d.upper().replace('S', 'I')}_{m}x{n}x{k}_{factors}",
        (a_dtype, b_dtype),
        _layout(m, k, run),
        None if family == "wgmma" else _layout(n, k, run).transposed(),
        _layout(m, n, 2),
    )
