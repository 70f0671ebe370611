"""The rubric of `mma_attention`."""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import F16, F32, F64, Array
from attnladder.reference.oracle.contract import declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.tutorials.assignments.rubrics import gpu_work
from attnladder.tutorials.assignments.rubrics.gpu_work import BLOCK_Q, DIM, KEYS, ROW_BYTES
from attnladder.tutorials.grader import emulating, judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong

WARP, THREADS, WARP_Q = 32, 128, 16
CONTRACT = declare("f16", limits={"always": "causal", "head_sizes": DIM})
MOST_SCORES = 10_000
MOST_THREADS, TWO_WARPS = 0.75, 0.45  # the shares of a block's threads that compute, and copy
KV_BYTES = 2 * KEYS * ROW_BYTES


def _attend(
    student: Student, q: Array, k: Array, v: Array, *, causal: bool, past_len: int, **how: Any
) -> tuple[Array, Reply]:
    batch, heads, queries, _ = q.shape
    grid = -(-queries // BLOCK_Q), batch * heads
    args = q, k, v, np.full_like(q, np.nan), queries, k.shape[2], past_len, F32.type(DIM**-0.5)
    reply = emulating.launch_ptx(student, "attention", grid, THREADS, *args, writes=[3], **how)
    return reply.written[0], reply


KERNEL = gpu_work.CausalKernel(_attend, CONTRACT)


def product(student: Student, seed: int) -> str:
    q, k = np.random.default_rng(seed).integers(-9, 10, (2, 16, DIM)).astype(F16)
    args = q, k, np.full((16, 16), np.nan, F32)
    reply = emulating.launch_ptx(student, "product", (1,), WARP, *args, writes=[2], as_written=True)
    hint = "the inputs are small integers, so the result is exact. Compare the handout's layouts"
    judging.require_close(reply.written[0], q.astype(F64) @ k.T.astype(F64), "scores", hint)
    made = gpu_work.tensor_core_products(reply.counts)
    if made != 16 * 16 * DIM:
        raise Wrong(f"it runs {made / (16 * 8 * 16):g} of `mma`, where the product takes 4")
    hint = "a lane reads only its own share of each operand, and `mma` does the rest"
    read = reply.counts["global_bytes_read"] + reply.counts["shared_bytes_read"]
    judging.require_at_most(read, 3 * (q.nbytes + k.nbytes), "bytes read", hint)
    return "right, in 4 of `mma`"


def attention(student: Student, seed: int) -> str:
    found = judging.require_oracle(student, _attend, CONTRACT, seed, MOST_SCORES)
    case = Recipe("races", BLOCK_Q + 3, 150, heads=(1, 1, 1)).case(CONTRACT, seed)
    judging.counts_of(student, _attend, case, as_written=True)
    return found


def tensor_cores(student: Student, seed: int) -> str:
    counts = KERNEL.counts(student, seed)
    found = KERNEL.require_tensor_cores(counts)
    hint = "P stays in registers: two results of the first product make one A of the second"
    most = KV_BYTES + 4 * BLOCK_Q * ROW_BYTES  # Q may pass through, and so may the output in f32
    judging.require_at_most(counts["shared_bytes_written"], most, "shared bytes written", hint)
    hint = "each warp loads a tile once, as the operands of `mma`, which does all the multiplying"
    read = counts["shared_bytes_read"] + counts["global_bytes_read"]
    judging.require_at_most(read, 2 * BLOCK_Q // WARP_Q * KV_BYTES, "bytes read in all", hint)
    return found


def traffic(student: Student, seed: int) -> str:
    counts = KERNEL.counts(student, seed)
    found = KERNEL.require_little_traffic(counts)
    hint = "each thread copies its share of a tile, and each warp then works on its own 16 queries"
    emulating.require_shared_out(counts, "global_bytes_read", TWO_WARPS, hint)
    emulating.require_shared_out(counts, "shared_bytes_read", MOST_THREADS, hint)
    return found


def banks(student: Student, seed: int) -> str:
    counts = KERNEL.counts(student, seed)
    if counts["shared_bytes_read"] < KV_BYTES:
        raise Wrong("K and V must come through shared memory")
    hint = "8 rows of 64 bytes meet in the same banks 4 times over: swizzle the tiles, or pad them"
    what = "cycles lost to bank conflicts"
    return judging.require_at_most(counts["bank_conflicts"], 2 * KEYS, what, hint)


def skipping(student: Student, seed: int) -> str:
    return KERNEL.require_skipping(student, seed)


ASSIGNMENT = Assignment(
    "mma_attention.cu",
    (
        *(Part(product, 2), Part(attention, 3), Part(tensor_cores, 2)),
        *(Part(traffic, 1), Part(banks, 1), Part(skipping, 1)),
    ),
    emulating.why_no_ptx,
)
