"""Fitting a lifted problem to a GPU rung: FP8 inputs where it needs them, and a part to emulate."""

from typing import Any

import numpy as np

from attnladder.reference.core import quantization
from attnladder.reference.core.formats import DType
from attnladder.reference.problem import Problem

Part = tuple[slice, slice, slice]  # of the batches, heads and queries
WHOLE: Part = slice(None), slice(None), slice(None)

TILE = 64
MOST_TILES = 600  # a few seconds in the emulator
SAMPLE_ROWS = 2 * TILE


def options_of(problem: Problem) -> dict[str, Any]:
    """All that lifting can set."""
    names = "scale softcap causal window past_len kv_len mask bias sinks q_descale out_dtype config"
    return {name: getattr(problem, name) for name in names.split()}


def quantised(problem: Problem, dtype: DType) -> Problem:
    """The problem with Q, K and V in FP8, each with a scale for each head."""
    options = options_of(problem)
    for name in "qkv":
        stored = getattr(problem, name)
        if stored.dtype != dtype:
            stored, descale = quantization.quantize(stored, dtype, per="head")
            earlier = options.get(f"{name}_descale")
            options[f"{name}_descale"] = descale if earlier is None else descale * earlier
        options[name] = stored
    return Problem(**options)


def emulable_part(problem: Problem) -> Part | None:
    """All of it, or else the last rows of the last head, or else nothing."""
    row_tiles, key_tiles = (-(-length // TILE) for length in (problem.queries, problem.keys))
    tiles_a_row = max(key_tiles, 1) * max(1, problem.dim // 128, problem.v_dim // 128) ** 2
    if problem.batch * problem.heads * row_tiles * tiles_a_row <= MOST_TILES:
        return WHOLE
    if min(row_tiles, SAMPLE_ROWS // TILE) * tiles_a_row > MOST_TILES:
        return None
    return slice(-1, None), slice(-1, None), slice(max(problem.queries - SAMPLE_ROWS, 0), None)


def part_of(problem: Problem, part: Part) -> Problem:
    """The last query head reads the last head of K and of V, whatever the grouping."""
    if part == WHOLE:
        return problem
    options = options_of(problem)
    options["past_len"] = problem.past_len[-1] + part[2].start
    options["kv_len"] = problem.kv_len and problem.kv_len[-1]
    for name in "mask", "bias":
        options[name] = None if options[name] is None else np.asarray(options[name])[part]
    for name, own in ("sinks", part[1]), ("q_descale", part[:2]):
        options[name] = None if options[name] is None else np.asarray(options[name])[own]
    return Problem(problem.q[part], problem.k[part[:2]], problem.v[part[:2]], **options)
