"""One step of the online softmax, which two assignments ask for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.core.scores import finite_or_zero
from attnladder.tutorials.grader.judging import require_close

RELATIVE = 1e-4  # of the sum of the terms' sizes. Scaling a score of 200 for exp2 costs 2e-5


def require_folds(fold: Callable[..., Sequence[Any]], seed: int) -> str:
    """`fold(scores, v, row_max, row_sum, acc)` gives the last three as they should then be."""
    for situation, tile in _tiles(np.random.default_rng(seed)):
        scores, v, row_max, row_sum, acc = (array.astype(F64) for array in tile)
        new_max = np.maximum(row_max, scores.max(1))
        shift = finite_or_zero(new_max)
        correction, probs = np.exp(row_max - shift), np.exp(scores - shift[:, None])
        new_sum = row_sum * correction + probs.sum(1)
        new_acc = acc * correction[:, None] + probs @ v
        size = np.abs(acc) * correction[:, None] + probs @ np.abs(v)

        found = fold(*tile)
        require_close(found[0], new_max, "row_max", situation)
        require_close(found[1], new_sum, "row_sum", situation, RELATIVE * new_sum)
        require_close(found[2], new_acc, "acc", situation, RELATIVE * size)
    return "right on every tile"


def _tiles(rng: np.random.Generator) -> Iterator[tuple[str, list[Array]]]:
    def tile(offset: float, old_max: float, hidden: float = 0) -> list[Array]:
        rows, keys, dim = map(int, rng.choice(np.arange(3, 12), 3, replace=False))
        scores: Array = offset + rng.standard_normal((rows, keys))
        scores[rng.random(scores.shape) < hidden] = -np.inf
        scores[0] -= np.inf if hidden else 0
        row_sum = rng.uniform(1, 5, rows) * (old_max > -np.inf)
        acc = row_sum[:, None] * rng.standard_normal((rows, dim))
        v, row_max = rng.standard_normal((keys, dim)), old_max + rng.random(rows)
        return [array.astype(F32) for array in (scores, v, row_max, row_sum, acc)]

    yield "this is the first tile", tile(0, -np.inf)
    yield "this tile's scores are all below the max so far, which must stay", tile(0, 5)
    yield "this tile raises the max, so the old row_sum and acc must both be rescaled", tile(0, -2)
    yield "the scores are near 200, where exp overflows unless the max is taken off", tile(200, 200)
    yield "the scores are near -200: the max starts at -inf, not at 0", tile(-200, -np.inf)
    yield "some keys are hidden, and all of them from row 0", tile(0, 0, hidden=0.3)
    yield "row 0 has seen no key, and sees none now: -inf - -inf is NaN", tile(0, -np.inf, 0.3)
