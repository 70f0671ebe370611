"""What the assignments on training share: the oracle's backward probes, and the cost of tiles."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes import backward_recipes
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.student import Student, Wrong

LARGEST_TILE = 256  # tokens
MOST_BYTES = 4 << 20  # several such tiles of scores in float64, and the results
CAUSAL_SHARE = 0.8  # of the reads without a mask. The largest tiles leave about 0.7


@lru_cache(8)  # a class shares its cases, and their expected answers
def backward_cases(contract: Contract, seed: int, most_scores: int, *families: str) -> list[Case]:
    """The oracle's probes of a backward pass, up to a size, and smallest first."""
    contract = contract.for_backward()
    cases = [
        recipe.case(contract, seed)
        for recipe in backward_recipes(contract, seed)
        if recipe.shape(contract.limits).cost <= most_scores
        and recipe.name.removeprefix("backward-").startswith(families or "")
        and recipe.convention is None
        and recipe.strides == "contiguous"
    ]
    return sorted(cases, key=lambda case: case.cost)


def random_case(seed: int, q_shape: Sequence[int], kv_shape: Sequence[int], **options: Any) -> Case:
    """A case of the backward pass, with normal values."""
    rng = np.random.default_rng([seed, *q_shape, *kv_shape])
    grad_out, q = rng.standard_normal((2, *q_shape), F32)
    k, v = rng.standard_normal((2, *kv_shape), F32)
    return Case("random", q, k, v, options, grad_out=grad_out)


def require_right(
    case: Case, returned: Any, why: str = "work is counted only for a right result"
) -> None:
    trial = Subject(lambda *args, **options: returned).try_on(case)
    if trial.fault:
        sizes = f"{case.problem.queries} queries and {case.problem.keys} keys"
        raise Wrong(f"{why}, and with {sizes}, {trial.detail}")


def watched(
    student: Student,
    name: str,
    args: Sequence[Any],
    token_sizes: Mapping[int, int],
    tile_tokens: int = LARGEST_TILE,
) -> tuple[Any, int]:
    """A call's result, and the tokens that it read of the arguments in the places given."""
    setting = {"token_sizes": token_sizes, "tile_tokens": tile_tokens}
    reply = student.drive("watching.call_watched", name, *args, **setting)
    hint = "Take a tile first, and convert, scale or multiply only that: no copy of a whole array"
    what = f"tokens that {name} reads at once"
    judging.require_at_most(reply["most_at_once"], tile_tokens, what, hint)
    return reply["returned"], reply["tokens_read"]


def require_few_reads(name: str, tokens: int, reads_when: Callable[[bool], int]) -> str:
    """`reads_when(causal)` counts the tokens of q, k and v that a square call reads."""
    every, causal = reads_when(False), reads_when(True)
    hint = "Use each tile that you read for a whole tile of the other side: 32 tokens or more"
    judging.require_at_most(every, tokens * tokens // 4, f"tokens that {name} reads", hint)
    hint = (
        f"Without the mask it reads {every:,}. About half of the tiles are wholly hidden: "
        "tell which from their indices, before reading them"
    )
    what = f"tokens that {name} reads under a causal mask"
    return judging.require_at_most(causal, int(CAUSAL_SHARE * every), what, hint)


def require_small_peak(name: str, counts: Mapping[str, int], q: Array, k: Array) -> str:
    hint = (
        f"The scores of {q.shape[-2]:,} queries and {k.shape[-2]:,} keys must never exist at "
        "once, nor their mask. Make each tile's probabilities when you need them"
    )
    what = f"peak bytes that {name} allocates"
    return judging.require_at_most(counts["peak_bytes"], MOST_BYTES, what, hint)
