"""The rubric of `online_softmax`."""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.contract import declare
from attnladder.tutorials.assignments.rubrics.folding import require_folds
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Student, Wrong

UNMASKED = declare("f32")
CAUSAL = declare("f32", limits={"always": "causal"})
MOST_SCORES = 25_000


def mask(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    # The first query and their count, the same for the keys, and past_len.
    calls = [(0, 4, 0, 4, 0), (0, 2, 0, 5, 3), (0, 3, 4, 4, 5), (6, 3, 4, 5, 0), (0, 5, 0, 3, -2)]
    calls += [tuple(rng.integers(1, 30, 5).tolist()) for _ in range(20)]
    for first_query, queries, first_key, keys, past_len in calls:
        i, j = first_query + np.arange(queries), first_key + np.arange(keys)
        returned = student.call("visible", i, j, past_len).returned
        seen = judging.as_array(returned, "the mask", (queries, keys))
        if seen.dtype != bool:
            raise Wrong(f"the mask has dtype {seen.dtype}, expected bool")
        for row, column in np.argwhere(seen != (j <= i[:, None] + past_len)):
            raise Wrong(
                f"with past_len={past_len}, query {i[row]} stands at position {i[row] + past_len}, "
                f"so it should {'not ' * int(seen[row, column])}see key {j[column]}"
            )
    return f"right on {len(calls)} tiles"


def fold(student: Student, seed: int) -> str:
    def fold_tile(*tile: Array) -> list[Any]:
        reply = student.call("fold_tile", *tile, writes=(0, 2, 3, 4))  # working in place is fine
        return judging.as_tuple(reply.returned, "row_max", "row_sum", "acc")

    return require_folds(fold_tile, seed)


def unmasked(student: Student, seed: int) -> str:
    found = judging.require_oracle(student, judging.attend_in_python, UNMASKED, seed, MOST_SCORES)
    judging.require_no_lowest_score(student, judging.attend_in_python)
    return found


def causal(student: Student, seed: int) -> str:
    families = "causal", "logits", "mixture"
    found = judging.require_oracle(
        student, judging.attend_in_python, CAUSAL, seed, MOST_SCORES, families
    )
    judging.require_no_lowest_score(student, judging.attend_in_python, causal=True, past_len=0)
    return found


def memory(student: Student, seed: int) -> str:
    for contract, options in (UNMASKED, {}), (CAUSAL, {"causal": True, "past_len": 1 << 20}):
        case = judging.long_row(contract, seed)
        found = judging.require_little_memory(student, judging.attend_in_python, case)
        judging.require_one_pass(student, F32, seed, **options)
    return f"one pass; {found}"


ASSIGNMENT = Assignment(
    "online_softmax.py",
    (Part(mask, 2), Part(fold, 2), Part(unmasked, 2), Part(causal, 2), Part(memory, 2)),
)
