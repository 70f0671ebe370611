"""The matrix instructions, D = A @ B + C, each layout defined once by a formula.

A is M x K, B is K x N, and C and D are M x N. No lane holds a whole operand: a `Layout` gives the
row and column of each of a lane's values, counted from the low bits of its first register.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, F16, Array, DType
from attnladder.reference.lanes.display import AXES, html_table


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    lanes: int
    place: Callable[[Array, Array], tuple[Array, Array]]  # (lane, element) -> (row, column)

    @property
    def coordinates(self) -> tuple[Array, Array]:
        """The rows and the columns, each (lanes, elements in a lane)."""
        lane, element = np.indices((self.lanes, self.shape[0] * self.shape[1] // self.lanes))
        return self.place(lane, element)

    @property
    def owners(self) -> tuple[Array, Array]:
        """The inverse: the lane and the element for each entry of the matrix."""
        rows, columns = self.coordinates
        owners = np.empty((2, *self.shape), int)
        owners[:, rows, columns] = np.indices(rows.shape)
        return owners[0], owners[1]

    def transposed(self) -> "Layout":
        def place(lane: Array, element: Array) -> tuple[Array, Array]:
            row, column = self.place(lane, element)
            return column, row

        return Layout((self.shape[1], self.shape[0]), self.lanes, place)

    def _repr_html_(self) -> str:
        return html_table("The lane that holds each element", self.owners[0], ("row", "column"))


@dataclass(frozen=True)
class Instruction:
    name: str
    vendor: str
    dtype: DType  # of A and B; C and D are f32
    a: Layout
    b: Layout | None  # None where B is read from shared memory
    d: Layout
    mnemonic: str  # what the hardware runs; a virtual instruction shares it with a native one

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N and K."""
        return *self.d.shape, self.a.shape[1]

    @property
    def operands(self) -> dict[str, Layout]:
        """Those that lanes hold."""
        every = {"A": self.a, "B": self.b, "D": self.d}
        return {key: each for key, each in every.items() if each is not None}

    def _repr_html_(self) -> str:
        tables = (html_table(key, each.owners[0], AXES[key]) for key, each in self.operands.items())
        return f"<p><b>{self.name}</b>: the lane that holds each element</p>{''.join(tables)}"


def _in_runs(size: int, length: int, run: int) -> Layout:
    """AMD's one pattern, (size, length). A lane stays in one row, and holds runs along it.

    The 64 lanes form 64 / size groups, which take the runs in turn.
    """

    def place(lane: Array, element: Array) -> tuple[Array, Array]:
        turn = element // run * (64 // size) + lane // size
        return lane % size, turn * run + element % run

    return Layout((size, length), 64, place)


def _mfma(size: int, k: int, dtype: DType, *, virtual: bool = False) -> Instruction:
    # The hardware holds a lane's values of A as one run. The virtual instruction is the same
    # hardware, told that they are runs of 4: A and B then reorder K alike, so the sum is unchanged.
    a = _in_runs(size, k, run=4 if virtual else size * k // 64)
    d = _in_runs(size, size, run=4).transposed()
    shape = f"{size}x{size}x{k}"
    name = f"{'V' if virtual else ''}MFMA_F32_{shape}_{_TYPE_NAMES[dtype]}"
    mnemonic = f"v_mfma_f32_{shape}_{'f16' if dtype == F16 else 'fp8_fp8'}"
    return Instruction(name, "AMD", dtype, a, a.transposed(), d, mnemonic)


def in_quads(rows: int, columns: int, run: int) -> Layout:
    """NVIDIA's one pattern. Four lanes share a row, taking its runs in turn, and a warp 8 rows.

    With 16 rows, a lane alternates between two that are 8 apart. With 64, four warps take 16 each.
    """
    halves = min(rows, 16) // 8

    def place(lane: Array, element: Array) -> tuple[Array, Array]:
        turn, half = np.divmod(element // run, halves)
        row = lane // 32 * 16 + half * 8 + lane % 32 // 4
        return row, (turn * 4 + lane % 4) * run + element % run

    return Layout((rows, columns), max(32, 2 * rows), place)


def _mma(m: int, n: int, k: int, dtype: DType) -> Instruction:
    run = 4 // dtype.itemsize  # one register
    warpgroup = m == 64
    b = None if warpgroup else in_quads(n, k, run).transposed()
    name = f"{'WG' if warpgroup else ''}MMA_F32_{m}x{n}x{k}_{_TYPE_NAMES[dtype]}"
    mnemonic = f"{'wgmma.mma_async' if warpgroup else 'mma'}.sync.aligned.m{m}n{n}k{k}"
    return Instruction(name, "NVIDIA", dtype, in_quads(m, k, run), b, in_quads(m, n, 2), mnemonic)


def ldmatrix_x4(*, trans: bool) -> Layout:
    """What `ldmatrix.x4` hands out. Row r is the 8 values at the address that lane r gave."""

    def place(lane: Array, element: Array) -> tuple[Array, Array]:
        row, column = lane // 4, lane % 4 * 2 + element % 2  # within one of the four 8 x 8 tiles
        row, column = (column, row) if trans else (row, column)
        return element // 2 * 8 + row, column

    return Layout((32, 8), 32, place)


def swizzle_128(row: Array, byte: Array) -> Array:
    """Where wgmma expects a byte of a 128-byte row. Any 8 rows then spread over all the banks."""
    offset: Array = 128 * row + (byte ^ 16 * (row % 8))
    return offset


# As IREE spells them.
_TYPE_NAMES = {F16: "F16", BF16: "BF16", E4M3FN: "F8E4M3FN", E4M3FNUZ: "F8E4M3FNUZ"}
INSTRUCTIONS = {
    instruction.name: instruction
    for instruction in (
        _mfma(16, 16, F16),
        _mfma(32, 8, F16),
        _mfma(16, 32, E4M3FNUZ),
        _mfma(32, 16, E4M3FNUZ),
        _mfma(16, 32, E4M3FNUZ, virtual=True),
        _mfma(32, 16, E4M3FNUZ, virtual=True),
        *(
            _mma(m, n, 32 // dtype.itemsize, dtype)
            for m, n in ((16, 8), (64, 64), (64, 128))
            for dtype in (F16, BF16, E4M3FN)
        ),
        # The longest tiles of keys whose scores fit in the registers of a Hopper kernel.
        _mma(64, 176, 16, F16),
        _mma(64, 176, 16, BF16),
        _mma(64, 224, 32, E4M3FN),
    )
}
