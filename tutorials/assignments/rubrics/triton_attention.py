"""The rubric of `triton_attention`."""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.contract import declare
from attnladder.tutorials.assignments.rubrics import gpu_work
from attnladder.tutorials.assignments.rubrics.gpu_work import BLOCK_Q, DIM, ROWS
from attnladder.tutorials.grader import emulating, judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student

# One head size, since Triton takes seconds to compile for each.
CONTRACT = declare("f16", features=["gqa", "lse"], limits={"always": "causal", "head_sizes": DIM})
MOST_SCORES = 10_000
BLOCK_KV, LSE_BLOCK_KV = 64, 128


def _row_lse(student: Student, scores: Array) -> Reply:
    args = scores, np.full(ROWS, np.nan, F32), scores.shape[1]
    return student.launch_triton(
        "row_lse", (ROWS,), *args, writes=[1], arch=emulating.ARCH, BLOCK_KV=LSE_BLOCK_KV
    )


def _attend(
    student: Student,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    past_len: int,
    return_lse: bool = False,
) -> tuple[Any, Reply]:
    batch, heads, queries, _ = q.shape
    arrays = q, k, v, np.full_like(q, np.nan), np.full(q.shape[:3], np.nan, F32)
    reply = student.launch_triton(
        "attention",
        (-(-queries // BLOCK_Q), batch * heads),
        *(*arrays, queries, k.shape[2], past_len, heads // k.shape[1], DIM**-0.5),
        writes=[3, 4],
        arch=emulating.ARCH,
        **{"DIM": DIM, "BLOCK_Q": BLOCK_Q, "BLOCK_KV": BLOCK_KV},
    )
    return tuple(reply.written) if return_lse else reply.written[0], reply


KERNEL = gpu_work.CausalKernel(_attend, CONTRACT)


def lse(student: Student, seed: int) -> str:
    return gpu_work.require_any_lse(student, _row_lse, seed)


def one_pass(student: Student, seed: int) -> str:
    scores = np.random.default_rng(seed).standard_normal((ROWS, 40 * LSE_BLOCK_KV), F32)
    reply = gpu_work.require_lse(student, _row_lse, scores, "work counts only if it is right")
    hint = "load each score once, a tile at a time, and rescale the sum when a tile raises the max"
    most = int(gpu_work.SLACK * scores.nbytes)
    return judging.require_at_most(reply.counts["global_bytes_read"], most, "bytes read", hint)


def attention(student: Student, seed: int) -> str:
    return judging.require_oracle(student, _attend, CONTRACT, seed, MOST_SCORES)


def tensor_cores(student: Student, seed: int) -> str:
    return KERNEL.require_tensor_cores(KERNEL.counts(student, seed))


def traffic(student: Student, seed: int) -> str:
    return KERNEL.require_little_traffic(KERNEL.counts(student, seed))


def skipping(student: Student, seed: int) -> str:
    return KERNEL.require_skipping(student, seed)


ASSIGNMENT = Assignment(
    "triton_attention.py",
    (
        *(Part(lse, 1), Part(one_pass, 1), Part(attention, 4)),
        *(Part(tensor_cores, 1), Part(traffic, 1), Part(skipping, 2)),
    ),
    emulating.why_no_triton,
    is_triton=True,
)
