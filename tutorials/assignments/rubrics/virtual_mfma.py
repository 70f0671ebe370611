"""The rubric of `virtual_mfma`. What each lane should hold comes from `reference/lanes`."""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import E4M3FNUZ, F32, Array
from attnladder.reference.lanes.instructions import INSTRUCTIONS, Layout
from attnladder.reference.oracle.contract import declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.tutorials.assignments import FOLDER
from attnladder.tutorials.grader import emulating, judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong

# Operands of 16 rows and 32 keys. The first product leaves P as the virtual layout has it.
NATIVE = INSTRUCTIONS["MFMA_F32_16x16x32_F8E4M3FNUZ"].a
VIRTUAL = INSTRUCTIONS["VMFMA_F32_16x16x32_F8E4M3FNUZ"].a
LANES, BLOCK_Q, BLOCK_KV, DIM = 64, 16, 32, 32
FUNCTIONS = "key_of", "native_operand", "shuffled_probs", "virtual_operand"  # in the driver's order
CONTRACT = declare(E4M3FNUZ, limits={"head_sizes": DIM})
MOST_SCORES = 25_000
TILES = 8  # where work is counted


def _launch(student: Student, name: str, grid: tuple[int, ...], *args: Any, writes: int) -> Reply:
    return emulating.launch(student, name, grid, LANES, *args, writes=[writes], wave_size=LANES)


def _registers(student: Student, function: str, given: Array) -> Reply:
    args = FUNCTIONS.index(function), given.astype(np.uint8), np.zeros((LANES, 8), np.uint8)
    return _launch(student, "one_function", (1,), *args, writes=2)


def _require_layout(student: Student, function: str, wanted: Layout, held: Layout | None) -> int:
    """It arranges a tile as `wanted`, from memory or from the layout `held`. Gives its shuffles."""
    # A tile in which each byte is its own row, then one in which it is its own column.
    for what, tile, expected in zip(
        ("rows", "keys"), np.indices(wanted.shape), wanted.coordinates, strict=True
    ):
        reply = _registers(student, function, tile[held.coordinates] if held else tile)
        _require_lanes(reply.written[0], expected, f"holds values of the {what}")
    if reply.counts["shared_bytes_written"]:
        raise Wrong("values must change lane by shuffles, not through memory")
    return int(reply.counts["shuffles"])


def _require_lanes(found: Array, expected: Array, what: str) -> None:
    if len(wrong := np.flatnonzero((found != expected).any(1))):
        lane = wrong[0]
        raise Wrong(
            f"lane {lane} {what} {found[lane].tolist()}, expected {expected[lane].tolist()} "
            f"({len(wrong)} of {LANES} lanes are wrong)"
        )


def keys(student: Student, seed: int) -> str:
    found = _registers(student, "key_of", np.zeros(1)).written[0]
    _require_lanes(found, VIRTUAL.coordinates[1], "names the keys")
    return "right in every lane"


def native_read(student: Student, seed: int) -> str:
    _require_layout(student, "native_operand", NATIVE, None)
    return "right in every lane"


def native_probs(student: Student, seed: int) -> str:
    made = _require_layout(student, "shuffled_probs", NATIVE, VIRTUAL)
    if not made:
        raise Wrong("P must change lane by shuffles, not through memory")
    return judging.require_at_most(made, 4, "shuffles", "move whole words, not single values")


def virtual_read(student: Student, seed: int) -> str:
    made = _require_layout(student, "virtual_operand", VIRTUAL, None)
    return judging.require_at_most(made, 0, "shuffles", "each lane can read its own keys")


def _padded(x: Array, multiple: int) -> Array:
    return np.pad(x.view(np.uint8), [(0, 0), (0, 0), (0, -x.shape[2] % multiple), (0, 0)])


def _attend(student: Student, q: Array, k: Array, v: Array) -> tuple[Array, Reply]:
    queries, keys = q.shape[2], k.shape[2]
    q, k, v = _padded(q, BLOCK_Q), _padded(k, BLOCK_KV), _padded(v, BLOCK_KV)
    v = v.reshape(-1, BLOCK_KV, DIM).swapaxes(1, 2)
    grid = q.shape[2] // BLOCK_Q, q.shape[0] * q.shape[1]
    args = q, k, v, np.full(q.shape, np.nan, F32), keys, F32.type(DIM**-0.5)
    reply = _launch(student, "attention", grid, *args, writes=3)
    return reply.written[0][:, :, :queries], reply


def attention(student: Student, seed: int) -> str:
    return judging.require_oracle(student, _attend, CONTRACT, seed, MOST_SCORES)


def _counts(student: Student, seed: int) -> dict[str, Any]:
    recipe = Recipe("work", BLOCK_Q, TILES * BLOCK_KV, heads=(1, 1, 1))
    return judging.counts_of(student, _attend, recipe.case(CONTRACT, seed))


def instructions(student: Student, seed: int) -> str:
    counts = _counts(student, seed)
    # The driver's own share is two matrix instructions a tile, and two shuffles at the end.
    products = sum(counts["matrix_instructions"].values()) // TILES - 2
    if products != 2:
        raise Wrong(f"fold_tile runs {products} matrix instructions; the second product takes 2")
    hint = "only the max needs other lanes: leave P where it is, and read V to match"
    return judging.require_at_most((counts["shuffles"] - 2) // TILES, 2, "shuffles a tile", hint)


def traffic(student: Student, seed: int) -> str:
    emulating.require_tracing()
    counts = _counts(student, seed)
    moved = sum(count for name, count in counts.items() if "_bytes_" in name)
    fewest = DIM * (BLOCK_Q + 2 * TILES * BLOCK_KV + F32.itemsize * BLOCK_Q)
    hint = "each byte of Q, K and V is read once, and the scores and P never leave the registers"
    return judging.require_at_most(moved, fewest, "bytes moved", hint)


_DRIVER = FOLDER / "handouts" / "virtual_mfma_driver.cuh"
ASSIGNMENT = Assignment(
    "virtual_mfma.hip",
    (
        *(Part(keys, 1), Part(native_read, 1), Part(native_probs, 2), Part(virtual_read, 2)),
        *(Part(attention, 2), Part(instructions, 1), Part(traffic, 1)),
    ),
    emulating.why_no_emulator,
    _DRIVER,
)
