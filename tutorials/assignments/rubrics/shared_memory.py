"""The rubric of `shared_memory`."""

import re

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.oracle.contract import declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.tutorials.grader import emulating, judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong

WARP, BLOCK_Q = 32, 64
CONTRACT = declare("f32", limits={"head_sizes": (2, 7, 16, 32)})
MOST_SCORES = 10_000
ROWS = 5
FEWEST_SHUFFLES, MOST_SHUFFLES = 5, 12  # for a row: one reduction; two, and two broadcasts
BEYOND_A_STACK = 70_000  # keys, whose scores fit neither a thread's stack nor shared memory
SLACK = 1.25  # over the fewest bytes


def _attend(student: Student, q: Array, k: Array, v: Array) -> tuple[Array, Reply]:
    batch, heads, queries, dim = q.shape
    grid = -(-queries // BLOCK_Q), batch * heads
    args = q, k, v, np.full_like(q, np.nan), queries, k.shape[2], dim, F32.type(dim**-0.5)
    reply = emulating.launch(student, "attention", grid, BLOCK_Q, *args, writes=[3])
    return reply.written[0], reply


def _require_lse(student: Student, scores: Array, hint: str) -> Reply:
    args = scores, np.full(ROWS, np.nan, F32), scores.shape[1]
    reply = emulating.launch(student, "row_lse", (ROWS,), WARP, *args, writes=[1])
    exact = np.logaddexp.reduce(scores.astype(F64), 1)
    hint = f"each row has {scores.shape[1]} keys; {hint}"
    judging.require_close(reply.written[0], exact, "lse", hint, 1e-5 + 1e-6 * np.abs(exact))
    return reply


def lse(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for keys in 32, 128, 33, int(rng.integers(200, 300)), 5, 1:
        scores = rng.standard_normal((ROWS, keys), F32)
        _require_lse(student, scores, "every key must count once")
        _require_lse(student, scores - 300, "the scores are near -300, so a max of 0 is too high")
        scores[range(ROWS), rng.integers(keys, size=ROWS)] = 300
        _require_lse(student, scores, "one score is 300, and exp overflows above 88")
    return "right at 6 lengths"


def shuffles(student: Student, seed: int) -> str:
    scores = np.random.default_rng(seed).standard_normal((ROWS, 1000), F32)
    made = (
        _require_lse(student, scores, "work counts only if it is right").counts["shuffles"] // ROWS
    )
    if made < FEWEST_SHUFFLES:
        raise Wrong(f"it makes {made} shuffles a row; to combine 32 lanes takes {FEWEST_SHUFFLES}")
    hint = "let each lane reduce its own keys first, then combine the lanes once, in a tree"
    return judging.require_at_most(made, MOST_SHUFFLES, "shuffles a row", hint)


def attention(student: Student, seed: int) -> str:
    return judging.require_oracle(student, _attend, CONTRACT, seed, MOST_SCORES)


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
    blocks = 2
    case = Recipe("traffic", blocks * BLOCK_Q, 512, heads=(1, 1, 1), dim=16).case(CONTRACT, seed)
    counts = judging.counts_of(student, _attend, case)
    moved = counts["global_bytes_read"] + counts["global_bytes_written"]
    fewest = 2 * case.q.nbytes + blocks * 2 * case.k.nbytes
    hint = "a block must read K and V once, into shared memory, and a thread its q once"
    return judging.require_at_most(moved, int(SLACK * fewest), "bytes of global memory moved", hint)


ASSIGNMENT = Assignment(
    "shared_memory.cu",
    (Part(lse, 2), Part(shuffles, 1), Part(attention, 3), Part(long_row, 2), Part(traffic, 2)),
    emulating.why_no_emulator,
)
