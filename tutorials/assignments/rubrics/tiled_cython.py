"""The rubric of `tiled_cython`."""

import re
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.oracle.contract import declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.tutorials.assignments.rubrics.folding import RELATIVE, require_folds
from attnladder.tutorials.assignments.rubrics.tiling import CAUSAL_SHARE
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.child.cython_build import why_no_cython
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong

# Small heads, since the build is not optimised.
CONTRACT = declare("f32", limits={"always": "causal", "head_sizes": (2, 7, 16)})
MOST_SCORES = 20_000
SMALLEST_BLOCK_Q, LARGEST_BLOCK_KV = 32, 1024  # the limits on bytes allow any sizes within these
K_AND_V = 1, 2  # their places among the arguments


def _attend(
    student: Student, q: Array, k: Array, v: Array, *, causal: bool, past_len: int, **how: Any
) -> tuple[Array, Reply]:
    """A head at a time. The reply is the last head's."""
    heads = []
    for head in np.ndindex(q.shape[:2]):
        reply = student.call("attention", q[head], k[head], v[head], past_len, **how)
        heads.append(judging.as_array(reply.returned, "the result", q.shape[2:]))
    return np.reshape(heads, q.shape), reply


def _code(student: Student) -> str:
    """The source, without comments and docstrings."""
    return re.sub(r'#.*|"""(?s:.*?)"""', "", student.source)


def _require_nogil(student: Student, name: str) -> None:
    """Cython itself then refuses any use of Python or NumPy in the function."""
    code = _code(student)
    if not re.search(rf"(?m)^cpdef\b[^(]*\b{name}\s*\([^)]*\)[^:]*\bnogil\b", code):
        raise Wrong(f"{name} must stay `cpdef` and `nogil`, so that its loops are C's, not NumPy's")
    if re.search(r"\bwith\s+gil\s*:", code):
        raise Wrong("the file has `with gil`, which lets Python back into a `nogil` function")


def scores(student: Student, seed: int) -> str:
    _require_nogil(student, "tile_scores")
    rng = np.random.default_rng(seed)
    for diagonal in 40, 0, 3, -2, -40:
        rows, keys, dim = rng.choice(np.arange(5, 20), 3, replace=False).tolist()
        q, k = rng.standard_normal((rows, dim), F32), rng.standard_normal((keys, dim), F32)
        scale, stale = rng.uniform(0.1, 0.6), np.full((rows, keys), 777, F32)
        (found,) = student.call("tile_scores", q, k, scale, diagonal, stale, writes=[4]).written
        exact = np.where(np.tri(rows, keys, diagonal), scale * q.astype(F64) @ k.T, -np.inf)
        hint = f"here diagonal={diagonal} and scale={scale:.3g}, and scores held 777 beforehand"
        judging.require_close(found, exact, "scores", hint, RELATIVE * np.abs(q) @ np.abs(k).T)
    return "right on every tile"


def fold(student: Student, seed: int) -> str:
    _require_nogil(student, "fold_tile")
    return require_folds(
        lambda *tile: student.call("fold_tile", *tile, writes=(2, 3, 4, 0)).written, seed
    )


def attention(student: Student, seed: int) -> str:
    found = judging.require_oracle(student, _attend, CONTRACT, seed, MOST_SCORES)
    judging.require_no_lowest_score(student, _attend, causal=True, past_len=0)
    # A function does the work only if the result changes when that function does nothing.
    q, k, v = np.random.default_rng(seed).standard_normal((3, 40, 7), F32)
    for name in "tile_scores", "fold_tile":
        # Other values come first, in case the scratch that it reads is left from the last call.
        whole = student.call("attention", q, k, v, 0).returned
        student.call("attention", v, q, k, 0)
        if np.allclose(student.call("attention", q, k, v, 0, without=name).returned, whole):
            raise Wrong(f"the result is right, but it must be made by calling your {name}")
    return found


def memory(student: Student, seed: int) -> str:
    case = judging.long_row(CONTRACT, seed)
    return judging.require_little_memory(student, _attend, case, slow=K_AND_V)


def _require_reads(student: Student, seed: int, recipe: Recipe, rows: int, hint: str) -> str:
    """It reads no more than so many rows of K, and of V, and a tile at a time."""
    case = recipe.case(CONTRACT, seed)
    counts, row = judging.counts_of(student, _attend, case, slow=K_AND_V), case.k[0, 0, 0].nbytes
    found = judging.require_at_most(
        counts["bytes_read"], 2 * rows * row, "bytes of K and V read", hint
    )
    hint = "a slice stands for what the cache holds: read K and V a tile at a time"
    judging.require_at_most(
        counts["largest_read"] // row, LARGEST_BLOCK_KV, "keys in a slice", hint
    )
    return found


def reuse(student: Student, seed: int) -> str:
    recipe = Recipe("reuse", 128, 2048, heads=(1, 1, 1), dim=2)
    hint = f"a tile that is read must serve a block of at least {SMALLEST_BLOCK_Q} queries"
    found = _require_reads(
        student, seed, recipe, recipe.queries // SMALLEST_BLOCK_Q * recipe.keys, hint
    )
    recipe = Recipe("one-pass", SMALLEST_BLOCK_Q, 4096, heads=(1, 1, 1), dim=2)
    hint = "one block of queries needs one pass over the keys, and none to find the max first"
    _require_reads(student, seed, recipe, recipe.keys * 9 // 8, hint)
    return found


def skipping(student: Student, seed: int) -> str:
    recipe = Recipe("skipping", 8, 16384, past=100, heads=(1, 1, 1), dim=2)
    hint = "8 queries with past_len=100 see 108 keys of these 16384: do not read the other tiles"
    _require_reads(student, seed, recipe, recipe.queries * LARGEST_BLOCK_KV, hint)

    tokens = 2 * LARGEST_BLOCK_KV
    prompt = Recipe("prompt", tokens, tokens, past=0, heads=(1, 1, 1), dim=2).case(CONTRACT, seed)
    _, unmasked = _attend(
        student, prompt.q, prompt.k, prompt.v, causal=True, past_len=tokens, slow=K_AND_V
    )
    every = unmasked.counts["bytes_read"]
    one_pass = prompt.k.nbytes + prompt.v.nbytes  # a single block of queries can skip nothing
    hint = (
        f"with nothing hidden it reads {every:,}. In a prompt of {tokens:,} tokens, each block of "
        "queries must stop at the last key that it sees itself"
    )
    read = judging.counts_of(student, _attend, prompt, slow=K_AND_V)["bytes_read"]
    most = max(int(CAUSAL_SHARE * every), one_pass)
    return judging.require_at_most(read, most, "bytes of K and V read", hint)


ASSIGNMENT = Assignment(
    "tiled_cython.pyx",
    (
        *(Part(scores, 2), Part(fold, 2), Part(attention, 3)),
        *(Part(memory, 1), Part(reuse, 1), Part(skipping, 1)),
    ),
    why_no_cython,
)
