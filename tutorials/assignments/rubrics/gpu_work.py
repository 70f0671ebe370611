"""What several GPU assignments ask for: a row's lse, and a causal tensor-core kernel's work."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F16, F32, F64, Array
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.student import Reply, Student, Wrong

ROWS = 5  # of scores, for `row_lse`
BLOCK_Q, DIM = 64, 32
KEYS = 512  # where work is counted. K and V together then outgrow static shared memory
ROW_BYTES = DIM * F16.itemsize
SECTOR = 32  # bytes
SLACK = 1.25  # over the least work

RowLse = Callable[[Student, Array], Reply]
"""Launches `row_lse` on some scores. The first that it has written is the result."""


def require_lse(student: Student, launch: RowLse, scores: Array, hint: str) -> Reply:
    reply = launch(student, scores)
    exact = np.logaddexp.reduce(scores.astype(F64), 1)
    hint = f"each row has {scores.shape[1]} keys; {hint}"
    judging.require_close(reply.written[0], exact, "lse", hint, 1e-5 + 1e-6 * np.abs(exact))
    return reply


def require_any_lse(student: Student, launch: RowLse, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for keys in 32, 128, 33, int(rng.integers(200, 300)), 5, 1:
        scores = rng.standard_normal((ROWS, keys), F32)
        require_lse(student, launch, scores, "every key must count once")
        hint = "the scores are near -300, so a max of 0 is too high"
        require_lse(student, launch, scores - 300, hint)
        scores[range(ROWS), rng.integers(keys, size=ROWS)] = 300
        require_lse(student, launch, scores, "one score is 300, and exp overflows above 88")
    return "right at 6 lengths"


def tensor_core_products(counts: Mapping[str, Any]) -> int:
    """The multiplications of f16 values that matrix instructions made, whatever their shapes."""
    total = 0
    for name, count in counts["matrix_instructions"].items():
        if found := re.search(r"(\d+)x(\d+)x(\d+)_F16", name):
            total += count * int(found[1]) * int(found[2]) * int(found[3])
    return total


@dataclass(frozen=True)
class CausalKernel:
    """A kernel in f16, each of whose blocks takes BLOCK_Q queries."""

    attend: judging.Attend
    contract: Contract

    def counts(
        self, student: Student, seed: int, queries: int = BLOCK_Q, past_len: int = KEYS
    ) -> dict[str, Any]:
        """By default, of one block that sees every key."""
        recipe = Recipe("work", queries, KEYS, past=past_len, heads=(1, 1, 1), dim=DIM)
        return judging.counts_of(student, self.attend, recipe.case(self.contract, seed))

    def require_tensor_cores(self, counts: Mapping[str, Any]) -> str:
        made, needed = tensor_core_products(counts), 2 * BLOCK_Q * KEYS * DIM
        what = "multiplications in f16 on the tensor cores"
        if made < needed:
            raise Wrong(
                f"{what}: {made:,}, where the two products take {needed:,}\n"
                "all four operands must be f16, so round P to f16 before it meets V"
            )
        hint = "each score is computed once: the online softmax needs no pass to find the max"
        return judging.require_at_most(made, int(SLACK * needed), what, hint)

    def require_little_traffic(self, counts: Mapping[str, Any]) -> str:
        moved = counts["global_bytes_read"] + counts["global_bytes_written"]
        fewest = 2 * (BLOCK_Q + KEYS) * ROW_BYTES
        hint = "a block reads its Q, K and V once, and writes nothing but its result, once"
        what = "bytes of global memory moved"
        found = judging.require_at_most(moved, int(SLACK * fewest), what, hint)
        hint = "memory comes in sectors of 32 bytes: neighbouring threads must read neighbours"
        most = int(SLACK * fewest) // SECTOR
        judging.require_at_most(counts["global_sectors_read"], most, "sectors read", hint)
        return found

    def require_skipping(self, student: Student, seed: int) -> str:
        share = 0.75  # half is hidden or more, and the rest is for tiles that cross the diagonal
        for queries, past_len in (KEYS // 2, 37), (KEYS, 0):
            counts = self.counts(student, seed, queries, past_len)
            hint = (
                f"with {queries} queries, {KEYS} keys and past_len={past_len}, a block must stop "
                "at the last key that its own last query sees"
            )
            most = int(share * 2 * queries * KEYS * DIM)
            judging.require_at_most(tensor_core_products(counts), most, "multiplications", hint)
            most = int((share * 2 * KEYS // BLOCK_Q + 1) * queries * ROW_BYTES)
            hint += ", and read each tile before that only once"
            found = judging.require_at_most(counts["global_bytes_read"], most, "bytes read", hint)
        return found
