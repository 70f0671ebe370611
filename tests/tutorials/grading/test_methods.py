"""Right results by the wrong method lose points, other methods do not, and slips are named.

Each answer is an edit of the solution, and only the part that should notice it is graded.
"""

from dataclasses import replace

import pytest

from attnladder.optimized.gpu.emulator.ptx import nvcc
from attnladder.tutorials.assignments.rubrics import ASSIGNMENTS
from attnladder.tutorials.grader.student import Allowance
from support import missing
from support.answers import solution

pytestmark = pytest.mark.slow


def graded(name, part, edits):
    whole = ASSIGNMENTS[name]
    alone = replace(whole, parts=tuple(each for each in whole.parts if each.name == part))
    (result,) = alone.grade("", solution(name, edits), 0, Allowance(120, 2048)).parts
    return result


def feedback(name, part, edits, *, passes):
    result = graded(name, part, edits)
    if result.score is None:
        missing(result.feedback)
    assert bool(result.score) == passes, result.feedback
    return result.feedback


def before(line, text):
    return {line: text + line}


TILES = "        for first in range(0, keys, BLOCK_KV):\n"
MAX_FIRST = """\
        for first in range(0, keys if {when} else 0, 2048):
            tile = np.asarray(k)[head][first : first + 2048]
            scores = q[head] @ tile.T / dim**0.5
            if causal:
                scores[~np.tri(*scores.shape, past_len - first, dtype=bool)] = -np.inf
            row_max = np.fmax(row_max, scores.max(1))
"""
FP8_MAX_FIRST = """\
    for first in reversed(range(0, k.shape[2], 64)):
        scores = product(q, k[:, :, first : first + 64].swapaxes(2, 3)) * scale
        row_max = np.maximum(row_max, scores.max(axis=3, keepdims=True))
"""
CYTHON_MAX_FIRST = """\
        for first in range(0, keys, BLOCK_KV):
            scores = scratch[:rows, : min(BLOCK_KV, keys - first)]
            tile = k[first : first + scores.shape[1]]
            tile_scores(q[top : top + rows], tile, dim**-0.5, top + past_len - first, scores)
            row_max = np.maximum(row_max, scores.max(1))
"""
NUMPY_OVERWRITES = """\
            seen = np.tri(rows, stop - first, top + past_len - first)
            scores[:] = np.where(seen, q[top : top + rows] @ k[first:stop].T / dim**0.5, -np.inf)
"""
EACH_QUERY_ALONE = """\
    if queries > 1:
        rows = [attention(q[:, :, i : i + 1], k, v, causal, past_len + i) for i in range(queries)]
        return np.concatenate(rows, 2)
"""
COPY = "for (int i = threadIdx.x; i < count * dim; i += BLOCK_Q) {"
LANE_LOOPS = (
    "for (int j = threadIdx.x; j < keys; j += WARP) row_max",
    "for (int j = threadIdx.x; j < keys; j += WARP) row_sum",
)
RACE = {"if (threadIdx.x == 0) lse": "lse[blockIdx.x] = 0; lse", "] = row_max +": "] += row_max +"}
MAIN = before(
    "// Attention with no mask.",
    "#include <math_constants.h>\nint main() { row_lse<<<1, 32>>>(nullptr, nullptr, 0); }\n",
)


def in_lanes(loop):
    return {old: f"{loop} {old.split()[-1]}" for old in LANE_LOOPS}


LAZY = {
    "a-pass-for-each-query": (
        "online_softmax",
        "memory",
        before("    out = np.zeros_like(q)", EACH_QUERY_ALONE),
        "for all 4 queries together",
    ),
    "the-max-starts-at-a-number": (
        *("online_softmax", "unmasked", {"full(queries, -np.inf": "full(queries, -1e30"}),
        "Start the max at -inf",
    ),
    "no-max-in-a-wider-float": (
        *("interpreter_ops", "softmax"),
        {"x.astype(np.float32) - reduce_max(x, [axis])": "x.astype(np.longdouble)"},
        "each row's own max",
    ),
    "q-and-k-are-widened": (
        *("fp8_attention", "attention"),
        {"product(q, k[tile].swapaxes(2, 3))": "q.astype('f4') @ k[tile].astype('f4').mT"},
        "multiplications in `product`",
    ),
    "one-stop-for-all-blocks": (
        *("tiled_cython", "skipping", {"top + rows + past_len": "queries + past_len"}),
        "must stop at the last key that it sees itself",
    ),
    "skips-only-without-a-cache": (
        *("mma_attention", "skipping"),
        {"top + BLOCK_Q + past_len": "past_len ? keys : top + BLOCK_Q"},
        "past_len=37",
    ),
    "a-strip-as-wide-as-the-keys": (
        *("capstone", "tiles"),
        {
            "row_max, row_sum, acc = np.float32(-np.inf), 0, 0": (
                "row_max, row_sum, acc, strip = np.float32(-np.inf), 0, 0, []"
            ),
            "            row_max = new_max": "            row_max = new_max; strip.append(scores)",
        },
        "Its scores grow with the keys",
    ),
    "two-passes": (
        *("online_softmax", "memory", before(TILES, MAX_FIRST.format(when="causal"))),
        "more than one pass",
    ),
    "tiles-only-under-the-mask": (
        "online_softmax",
        "memory",
        before("    out = np.zeros_like(q)", "    BLOCK_KV = 256 if causal else keys\n"),
        "peak bytes",
    ),
    "two-passes-of-which-the-first-is-longer": (
        *(
            "fp8_attention",
            "memory",
            before(TILES[4:].replace("keys", "k.shape[2]"), FP8_MAX_FIRST),
        ),
        "more than one pass",
    ),
    "two-passes-with-a-large-block": (
        *("tiled_cython", "reuse"),
        {**before(TILES, CYTHON_MAX_FIRST), "BLOCK_Q = 64": "BLOCK_Q = 128"},
        "one pass over the keys",
    ),
    "called-for-show": (
        *("tiled_cython", "attention", before("            fold_tile(", NUMPY_OVERWRITES)),
        "by calling your tile_scores",
    ),
    "thread-0-copies": (
        *("shared_memory", "traffic"),
        {COPY: "for (int i = 0; !threadIdx.x && i < count * dim; i++) {"},
        "global memory is read: 2%",
    ),
    "a-row-for-each-thread": (
        *("shared_memory", "traffic"),
        {COPY: "for (int n = 0, i = threadIdx.x * 16; n < 16 && i < count * dim; n++, i++) {"},
        "neighbouring threads must copy neighbouring floats",
    ),
    "lane-0-reduces": (
        *("shared_memory", "shuffles", in_lanes("for (int j = 0; !threadIdx.x && j < keys; j++)")),
        "global memory is read: 3%",
    ),
    "a-stretch-for-each-lane": (
        *("shared_memory", "shuffles"),
        in_lanes("for (int j = 32 * threadIdx.x; j < min(keys, 32 * threadIdx.x + 32); j++)"),
        "sectors read",
    ),
    "a-race-that-a-compiler-hides": ("shared_memory", "lse", RACE, "missing barrier"),
    "the-same-beside-a-main": ("shared_memory", "lse", RACE | MAIN, "missing barrier"),
    "p-through-memory-and-a-shuffle-for-show": (
        *("virtual_mfma", "native_probs"),
        {
            "  Words<2> operand;": (
                "  Words<2> operand;\n  __shared__ Words<2> all[64];\n  all[lane] = own;\n"
                "  shuffle(0, 0);"
            ),
            "shuffle(own.word[0], sender)": "all[sender].word[0]",
            "shuffle(own.word[1], sender)": "all[sender].word[1]",
        },
        "not through memory",
    ),
}

UNUSUAL = {
    "a-tile-is-read-twice-in-a-row": (
        *("online_softmax", "memory"),
        before("            if causal:", "            scores += 0 * k[head][first:stop].sum(1)\n"),
    ),
    "one-warp-copies": (
        *("shared_memory", "traffic"),
        {COPY: "for (int i = threadIdx.x; threadIdx.x < WARP && i < count * dim; i += WARP) {"},
    ),
    "every-lane-writes-the-same-result": ("shared_memory", "lse", {"if (threadIdx.x == 0) ": ""}),
    "a-main-and-a-header": ("shared_memory", "traffic", MAIN),
}

SLIPS = {
    "keys-numbered-in-their-tile": (
        *("online_softmax", "causal", {"np.arange(first, stop)": "np.arange(stop - first)"}),
        "the mask counts keys from the start of their tile of 256",
    ),
    "no-head-in-the-offset-of-k": (
        *("shared_memory", "attention", {"k[start + i]": "k[first * dim + i]"}),
        "reads the very first head's K:",
    ),
    "p-not-scaled-up": (
        *("virtual_mfma", "attention", {"PROBS_SCALE * prob": "prob"}),
        "the output is 0.00781 times what it should be",
    ),
}


@pytest.mark.parametrize("answer", [*LAZY, *SLIPS])
def test_it_loses_the_part_and_is_told_why(answer):
    *edited, words = (LAZY | SLIPS)[answer]
    assert words in feedback(*edited, passes=False)


@pytest.mark.parametrize("answer", UNUSUAL)
def test_an_unusual_answer_keeps_the_part(answer):
    feedback(*UNUSUAL[answer], passes=True)


@pytest.mark.parametrize(
    ("edits", "score", "words"),
    [
        ({}, 2, "right"),
        ({"WARP = 32;": "WARP = 32"}, 0, "shared_memory.cu:4:"),
        (MAIN, None, "attnladder[ptx]"),
        ({"= -INFINITY, row_sum = 0;\n  for (int j": "= -__frcp_rn(0), row_sum = 0;\n  for (int j"},
         None, "attnladder[ptx]"),
    ],
)  # fmt: skip
def test_without_nvidia_s_compiler(monkeypatch, edits, score, words):
    monkeypatch.setattr(nvcc, "_PACKAGE", "absent")
    result = graded("shared_memory", "lse", edits)
    assert result.score == score
    assert words in result.feedback
