"""The tables of docs/mfma.md: what one tile costs one wave, on each MFMA rung at head size 64.

Usage: PYTHONPATH=tests .venv/bin/python -m support.gpu.mfma_table
"""

from dataclasses import dataclass
from functools import cache

from attnladder.optimized.gpu.emulated import emulate
from attnladder.reference.problem import Problem
from support.cases import MFMA_RUNGS, mfma_plan, operand_dtype, qkv
from support.gpu.toolchains import CROSS_LANE, HipKernel, compile_hip

SIZES, DIM, BLOCK_KV, WAVES = (16, 32), 64, 64, 4

MFMA_CYCLES = {16: 16, 32: 32}  # f16 and FP8 alike, from AMD's matrix instruction calculator
# The model's assumptions.
VECTOR_CYCLES, EXP_CYCLES = 4, 16
LDS_BYTES_A_CYCLE = 128 / 4  # four SIMDs share one LDS
SHUFFLE_BYTES = 64 * 4  # a shuffle goes through the LDS's crossbar


@dataclass(frozen=True)
class Tile:
    size: int
    code: HipKernel  # compiled; the rest is emulated
    mfmas: int
    shuffles: int
    lds_read: int
    lds_written: int
    global_read: int
    bank_conflicts: int

    @property
    def vector_instructions(self):
        return self.code.count("v_(?!mfma)")

    @property
    def cycles(self):
        """How long each unit is busy."""
        exps = self.code.count("v_exp")
        lds_bytes = self.lds_read + self.lds_written + SHUFFLE_BYTES * self.shuffles
        return {
            "MFMA": self.mfmas * MFMA_CYCLES[self.size],
            "vector": (self.vector_instructions - exps) * VECTOR_CYCLES + exps * EXP_CYCLES,
            "LDS": round(lds_bytes / LDS_BYTES_A_CYCLE),
        }


@cache
def measure(rung, size):
    """One block, with one tile and with two. The difference leaves out the start and the end."""

    def run(tiles):
        problem = Problem(*qkv(1, WAVES * size, tiles * BLOCK_KV, DIM, dtype=operand_dtype(rung)))
        plan = mfma_plan(rung, problem, size)
        _, counts = emulate(problem, plan)
        return plan.kernel.source, (
            sum(counts.matrix_instructions.values()),
            counts.shuffles,
            counts.shared_bytes_read,
            counts.shared_bytes_written,
            counts.global_bytes_read,
            counts.bank_conflicts,
        )

    (source, one), (_, two) = run(1), run(2)
    each_wave = ((more - fewer) // WAVES for fewer, more in zip(one, two, strict=True))
    return Tile(size, compile_hip(source).tile_step, *each_wave)


ROWS = (
    ("MFMA instructions", "both", lambda tile: tile.mfmas),
    ("cross-lane instructions", "both", lambda tile: tile.code.count(CROSS_LANE)),
    ("other vector instructions", "compiled", lambda tile: tile.vector_instructions),
    ("LDS instructions", "compiled", lambda tile: tile.code.count("ds_read|ds_write")),
    ("vector registers", "compiled", lambda tile: tile.code.resources["vgpr_count"]),
    ("LDS bytes read", "emulated", lambda tile: tile.lds_read),
    ("LDS bytes written", "emulated", lambda tile: tile.lds_written),
    ("global bytes read", "emulated", lambda tile: tile.global_read),
    ("bank conflicts", "modelled", lambda tile: tile.bank_conflicts),
    ("MFMA cycles", "modelled", lambda tile: tile.cycles["MFMA"]),
    ("vector cycles", "modelled", lambda tile: tile.cycles["vector"]),
    ("LDS cycles", "modelled", lambda tile: tile.cycles["LDS"]),
)


def costs(size):
    tiles = [measure(rung, size) for rung in MFMA_RUNGS]
    return _markdown(
        [f"{size} queries x {BLOCK_KV} keys", "source", *(f"`{rung}`" for rung in MFMA_RUNGS)],
        [[name, source, *map(figure, tiles)] for name, source, figure in ROWS],
    )


def speedups():
    rows = []
    for size in SIZES:
        for overlap, combine in ("none", sum), ("perfect", max):
            f16, fp8, virtual = (combine(measure(r, size).cycles.values()) for r in MFMA_RUNGS)
            ratios = f16 / fp8, fp8 / virtual, f16 / virtual
            rows.append([f"{size}x{size}", overlap, *(f"{ratio:.2f}x" for ratio in ratios)])
    return _markdown(["instruction", "overlap", "FP8", "the virtual layout", "together"], rows)


def tables():
    return [*map(costs, SIZES), speedups()]


def _markdown(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
