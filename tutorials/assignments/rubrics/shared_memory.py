"""The rubric of `shared_memory`."""

import re

import numpy as np

from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.contract import declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.tutorials.assignments.rubrics import gpu_work
from attnladder.tutorials.assignments.rubrics.gpu_work import ROWS, SECTOR, SLACK
from attnladder.tutorials.grader import emulating, judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong

WARP, BLOCK_Q = 32, 64
CONTRACT = declare("f32", limits={"head_sizes": (2, 7, 16, 32)})
MOST_SCORES = 10_000
FEWEST_SHUFFLES, MOST_SHUFFLES = 5, 12  # for a row: one reduction; two, and two broadcasts
BEYOND_A_STACK = 70_000  # keys, whose scores fit neither a thread's stack nor shared memory
# The shares of a block's threads that must work. It will do if one of its two warps copies.
MOST_THREADS, ONE_WARP = 0.75, 0.45


def _attend(student: Student, q: Array, k: Array, v: Array, **how: bool) -> tuple[Array, Reply]:
    batch, heads, queries, dim = q.shape
    grid = -(-queries // BLOCK_Q), batch * heads
    args = q, k, v, np.full_like(q, np.nan), queries, k.shape[2], dim, F32.type(dim**-0.5)
    reply = emulating.launch(student, "attention", grid, BLOCK_Q, *args, writes=[3], **how)
    return reply.written[0], reply


def _row_lse(student: Student, scores: Array) -> Reply:
    args = scores, np.full(ROWS, np.nan, F32), scores.shape[1]
    return emulating.launch(student, "row_lse", (ROWS,), WARP, *args, writes=[1], as_written=True)


def lse(student: Student, seed: int) -> str:
    return gpu_work.require_any_lse(student, _row_lse, seed)


def shuffles(student: Student, seed: int) -> str:
    scores = np.random.default_rng(seed).standard_normal((ROWS, 1000), F32)
    counts = gpu_work.require_lse(
        student, _row_lse, scores, "work counts only if it is right"
    ).counts
    made = counts["shuffles"] // ROWS
    if made < FEWEST_SHUFFLES:
        raise Wrong(f"it makes {made} shuffles a row; to combine 32 lanes takes {FEWEST_SHUFFLES}")
    hint = "let each lane reduce its own keys first, then combine the lanes once, in a tree"
    found = judging.require_at_most(made, MOST_SHUFFLES, "shuffles a row", hint)
    emulating.require_tracing()
    hint = "lane l takes the keys l, l + 32 and so on, so that the warp reads neighbours together"
    emulating.require_shared_out(counts, "global_bytes_read", MOST_THREADS, hint)
    # Two passes, each of which may name a score twice.
    judging.require_at_most(
        counts["global_sectors_read"], 4 * scores.nbytes // SECTOR, "sectors read", hint
    )
    judging.require_at_most(counts["global_bytes_read"], 5 * scores.nbytes, "bytes read", hint)
    hint = "the lanes must combine their results by the shuffles, and not through memory"
    written = counts["shared_bytes_written"] // ROWS
    judging.require_at_most(written, F32.itemsize * WARP // 2, "shared bytes written a row", hint)
    return found


def attention(student: Student, seed: int) -> str:
    found = judging.require_oracle(student, _attend, CONTRACT, seed, MOST_SCORES)
    case = Recipe("races", BLOCK_Q + 3, 150, dim=2).case(CONTRACT, seed)
    judging.counts_of(student, _attend, case, as_written=True)
    return found


def long_row(student: Student, seed: int) -> str:
    try:
        judging.counts_of(student, _attend, judging.long_row(CONTRACT, seed, BEYOND_A_STACK))
    except Wrong as wrong:
        if not re.search("out of bounds:|stack|crashed", str(wrong)):
            raise
        raise Wrong(f"{wrong}\nno array may grow with the keys: hold one tile of scores") from None
    return f"right on over {BEYOND_A_STACK:,} keys"


def traffic(student: Student, seed: int) -> str:
    emulating.require_tracing()
    # K alone is too large for shared memory, so a second pass over it shows.
    case = Recipe("traffic", BLOCK_Q, 512, heads=(1, 1, 1), dim=32).case(CONTRACT, seed)
    counts = judging.counts_of(student, _attend, case)
    moved = counts["global_bytes_read"] + counts["global_bytes_written"]
    fewest = 2 * case.q.nbytes + 2 * case.k.nbytes
    hint = "a block must read K and V once, into shared memory, and a thread its q once"
    found = judging.require_at_most(
        moved, int(SLACK * fewest), "bytes of global memory moved", hint
    )

    hint = "each thread copies its share of a tile, and then works on its own query"
    emulating.require_shared_out(counts, "global_bytes_read", ONE_WARP, hint)
    emulating.require_shared_out(counts, "shared_bytes_read", MOST_THREADS, hint)
    emulating.require_shared_out(counts, "global_bytes_written", ONE_WARP, hint)
    each_once = case.problem.queries * 2 * case.k.nbytes
    hint = "a thread goes through each tile for its own query, and for no other"
    judging.require_at_most(counts["shared_bytes_read"], 4 * each_once, "shared bytes read", hint)

    # A thread may read its q an element at a time, and half of each sector of K and V may be lost.
    most = case.q.size + 4 * case.k.nbytes // SECTOR
    hint = "memory comes in sectors of 32 bytes: neighbouring threads must copy neighbouring floats"
    judging.require_at_most(counts["global_sectors_read"], most, "sectors read", hint)
    return found


ASSIGNMENT = Assignment(
    "shared_memory.cu",
    (Part(lse, 2), Part(shuffles, 1), Part(attention, 3), Part(long_row, 2), Part(traffic, 2)),
    emulating.why_no_emulator,
)
