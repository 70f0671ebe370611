"""Wrong answers to the assignments, each made by editing the solution.

Grading takes seconds, so mistakes that cost different parts share an answer.
"""

from typing import NamedTuple

from attnladder.tutorials.assignments import FOLDER
from attnladder.tutorials.assignments.rubrics import ASSIGNMENTS


def solution(name, edits=None):
    text = (FOLDER / "solutions" / ASSIGNMENTS[name].file).read_text()
    for old, new in (edits or {}).items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


class WrongAnswer(NamedTuple):
    edits: dict[str, str]
    loses: dict[str, str]  # each part that it fails, and some words of the feedback there


def _before(line, *lines):
    """An edit that puts lines before `line`, at its depth."""
    return {line: "\n    ".join([*lines, line])}


_OWN = "this work must be your own"
_ONLY_IF_RIGHT = "counted only for a right result"
_PEAK = "peak bytes allocated"

_DOT = "a.astype(np.float32) @ b.astype(np.float32)"
_WEIGHTS = "weights = np.exp(x.astype(np.float32) - reduce_max(x, [axis]))"
INTERPRETER_OPS = {
    "inverse-permutation-and-one-max-for-all-rows": WrongAnswer(
        {
            "x.transpose(permutation)": "x.transpose(np.argsort(permutation))",
            "reduce_max(x, [axis])": "x.max()",
        },
        {"views": "axis n of the result is axis permutation[n]", "softmax": "each row's own max"},
    ),
    "numpy's-broadcast-and-softmax-in-place": WrongAnswer(
        {"x.reshape(x.shape + (1,) * trailing)": "x", **_before(_WEIGHTS, "x -= x.max()")},
        {
            "views": "NumPy alone would line up the last",
            "softmax": "it changes argument 1",
            "program": "broadcast(int32[6], 0",
        },
    ),
    "mask-by-multiplying-and-max-from-0": WrongAnswer(
        {
            "np.where(condition != 0, a, b)": "(condition != 0) * a + (condition == 0) * b",
            "x.max(": "np.maximum(x, 0).max(",
            "reduce_max(x, [axis])": "x.max(axis, keepdims=True)",
        },
        {"select": "0 * -inf is NaN", "reductions": "start at 0", "program": "it makes %masked"},
    ),
    "narrow-sums": WrongAnswer(
        {"x.astype(np.float32).sum": "x.sum", _DOT: "a @ b"},
        {"reductions": "widen the operands", "dot": "widen the operands", "program": "%products"},
    ),
    "attnladder-and-pytorch": WrongAnswer(
        {
            "as np\n": "as np\nimport torch\nfrom attnladder.reference.ir.core import numerics\n",
            _DOT: "numerics.matmul(a, b)",
            **_before(_WEIGHTS, "torch.softmax(x)"),
        },
        {"dot": _OWN, "softmax": f"it calls torch.softmax, but {_OWN}", "program": _OWN},
    ),
    "whole-matrix": WrongAnswer(
        {"(1,) * trailing), out_lens)": "(1,) * trailing), out_lens).copy()"}, {"no_copies": _PEAK}
    ),
}

ONLINE_SOFTMAX = {
    "past_len-ignored": WrongAnswer(
        {"i[:, None] + past_len": "i[:, None]"},
        {"mask": "should see key 1", "causal": "past_len is ignored", "memory": _ONLY_IF_RIGHT},
    ),
    "acc-not-rescaled": WrongAnswer(
        {"acc * correction[:, None]": "acc"},
        {
            "fold": "must both be rescaled",
            **dict.fromkeys(["unmasked", "causal"], "the accumulator is not rescaled"),
            "memory": _ONLY_IF_RIGHT,
        },
    ),
    "finite-mask": WrongAnswer(
        {"scores, -np.inf)": "scores, -1e9)"}, {"causal": "a fully masked row"}
    ),
    "empty-row-is-nan": WrongAnswer(
        {"np.where(new_max == -np.inf, 0, new_max)": "new_max", "row_sum[:, None] > 0": "True"},
        {"fold": "-inf - -inf is NaN", "causal": "NaN"},
    ),
    "attnladder": WrongAnswer(
        _before(
            "out = np.zeros_like(q)",
            "import attnladder",
            "return attnladder.attention(q, k, v, causal=causal, past_len=past_len)",
        ),
        dict.fromkeys(["unmasked", "causal", "memory"], f"attnladder.attention, but {_OWN}"),
    ),
    "whole-matrix": WrongAnswer({"BLOCK_KV = 256": "BLOCK_KV = 10**9"}, {"memory": _PEAK}),
}

_TILED = "attention", "memory", "reuse", "skipping"
TILED_CYTHON = {
    "a-query-at-a-time-and-no-skipping": WrongAnswer(
        {"BLOCK_Q = 64": "BLOCK_Q = 1", "min(k.shape[0], top + rows + past_len)": "k.shape[0]"},
        {"reuse": "must serve a block of at least 32", "skipping": "do not read the other tiles"},
    ),
    "diagonal-hidden": WrongAnswer(
        {"if j > i + diagonal": "if j >= i + diagonal"},
        {
            "scores": "is -inf, expected",
            **dict.fromkeys(_TILED, _ONLY_IF_RIGHT),
            "attention": "does not see its own key",
        },
    ),
    "numpy-does-the-work-on-all-of-k": WrongAnswer(
        {
            "BLOCK_KV = 128": "BLOCK_KV = 2048",
            "float[:, :] scores) nogil:": "float[:, :] scores):",
            "  tile_scores(": "  in_numpy(",
            "def attention(": (
                "def in_numpy(q, k, scale, diagonal, out):\n"
                "    out[:] = np.where(np.tri(*out.shape, diagonal), scale * q @ k.T, -np.inf)\n"
                "def attention("
            ),
        },
        {
            "scores": "must stay `cpdef` and `nogil`",
            "attention": "by calling your tile_scores",
            "reuse": "read K and V a tile at a time",
            "skipping": "must stop at the last key",
        },
    ),
    "attnladder": WrongAnswer(
        {
            **_before(
                "queries, dim = q.shape", "return theirs(q, k, v, causal=True, past_len=past_len)"
            ),
            "    return out\n": (
                "    return out\nfrom attnladder import attention as theirs\n"
                "assert 0, 'a test of my own, which costs nothing'\n"
            ),
        },
        dict.fromkeys(_TILED, _OWN),
    ),
    "whole-matrix": WrongAnswer(
        {
            "import numpy as np": "import numpy as np\nfrom libc.stdlib cimport free, malloc",
            "np.empty((BLOCK_Q, BLOCK_KV), np.float32)": (
                "np.asarray(<float[:queries, :len(k)]>malloc(4 * queries * len(k)))"
            ),
        },
        {"memory": _PEAK},
    ),
}

FP8_ATTENTION = {
    "no-saturation-and-p-not-scaled": WrongAnswer(
        {"np.clip(x, -LARGEST, LARGEST)": "x", "probs_scale = 256": "probs_scale = 1"},
        {"cast": "470 becomes nan, expected 448", "tail": "small weights underflow"},
    ),
    "no-abs-no-norm-and-p-saturates": WrongAnswer(
        {
            "np.abs(x).max": "x.max",
            "x @ hadamard / dim**0.5": "x @ hadamard",
            "probs_scale = 256": "probs_scale = 1024",
        },
        {
            "scales": "of either sign",
            "rotation": "leave each q . k as it was",
            **dict.fromkeys(["attention", "tail"], "P's factor must be at most 448"),
            "memory": _ONLY_IF_RIGHT,
        },
    ),
    "p-not-rounded": WrongAnswer(
        {"product(to_fp8(probs * probs_scale), v[tile])": "256 * probs @ v[tile].astype('f4')"},
        dict.fromkeys(["attention", "tail"], "too exact to have been in FP8"),
    ),
    "v_descale-forgotten": WrongAnswer(
        {"(v_descale / probs_scale)[:, :, None, None]": "1 / probs_scale"},
        {"attention": "v_descale", "tail": "v_descale", "memory": _ONLY_IF_RIGHT},
    ),
    "attnladder": WrongAnswer(
        _before(
            "acc = np.zeros(q.shape, np.float32)", "import attnladder as al", "al.attention(q)"
        ),
        dict.fromkeys(["attention", "tail", "memory"], _OWN),
    ),
    "whole-matrix": WrongAnswer({"BLOCK_KV = 256": "BLOCK_KV = 10**9"}, {"memory": _PEAK}),
}

_SHARED = "attention", "long_row", "traffic"
SHARED_MEMORY = {
    "second-barrier-missing": WrongAnswer(
        {"__syncthreads();  // everyone": "// everyone"}, dict.fromkeys(_SHARED, "missing barrier")
    ),
    "idle-threads-return": WrongAnswer(
        {"float own_q": "if (!active) return;\n  float own_q"},
        dict.fromkeys(["attention", "long_row"], "divergent barrier"),
    ),
    "tiles-unused-and-max-from-0": WrongAnswer(
        {
            "k_tile[j * dim": "k[start + j * dim",
            "row_max = -INFINITY, row_sum = 0;\n  for (int j": (
                "row_max = 0, row_sum = 0;\n  for (int j"
            ),
        },
        {"lse": "a max of 0 is too high", "traffic": "a block must read K and V once"},
    ),
    "attnladder": WrongAnswer(
        {"constexpr int WARP": '#include "../kernels/simt.cu"\nconstexpr int WARP'},
        dict.fromkeys(["lse", "shuffles", *_SHARED], _OWN),
    ),
    "whole-matrix": WrongAnswer(
        {
            "float own_q": "float scores[4096];\n  float own_q",
            "score = scale * dot": "score = scores[first + j] = scale * dot",
        },
        {"long_row": "no array may grow with the keys"},
    ),
}

_MFMA = "attention", "instructions", "traffic"
_PRODUCT = "mfma_fp8(virtual_operand(v_tile + part * 16 * 32, lane), packed,"
_NATIVE_PRODUCT = "mfma_fp8(native_operand(v_tile + part * 16 * 32, lane), "
VIRTUAL_MFMA = {
    "v-read-natively": WrongAnswer(
        {"const char* row = tile": "return native_operand(tile, lane);\n  const char* row = tile"},
        {
            "virtual_read": "[0, 1, 2, 3, 4, 5, 6, 7], expected [0, 1, 2, 3, 16, 17, 18, 19]",
            **dict.fromkeys(_MFMA, _ONLY_IF_RIGHT),
            "attention": "visible but given no weight: key 4",
        },
    ),
    "p-shuffled": WrongAnswer(
        {_PRODUCT: _NATIVE_PRODUCT + "shuffled_probs(packed, lane),"},
        {"instructions": "leave P where it is"},
    ),
    "the-sender-picks-the-word": WrongAnswer(
        {"group < 2 ? low : high": "shuffle(own.word[group / 2], sender)"},
        {"native_probs": "lane 16 holds values of the keys"},
    ),
    "max-over-two-lanes": WrongAnswer(
        {"  new_max = fmaxf(new_max, shuffle_xor(new_max, 32));\n": ""},
        {**dict.fromkeys(_MFMA, _ONLY_IF_RIGHT), "attention": "is nan, expected"},
    ),
    "attnladder": WrongAnswer(
        {"constexpr float PROBS_SCALE = 128;": "#include <../kernels/vmfma_fp8.hip>"},
        dict.fromkeys(["keys", "native_read", "native_probs", "virtual_read", *_MFMA], _OWN),
    ),
    "whole-matrix": WrongAnswer(
        {
            "for (int part = 0;": """alignas(8) __shared__ char all[16 * 32];
  __syncthreads();
  for (int i = 0; i < 8; i++)
    all[32 * (lane % 16) + key_of(lane, i)] = packed.word[i / 4] >> i % 4 * 8;
  __syncthreads();
  for (int part = 0;""",
            _PRODUCT: _NATIVE_PRODUCT + "native_operand(all, lane),",
        },
        {"traffic": "never leave the registers"},
    ),
}

WRONG_ANSWERS = {
    "interpreter_ops": INTERPRETER_OPS,
    "online_softmax": ONLINE_SOFTMAX,
    "tiled_cython": TILED_CYTHON,
    "fp8_attention": FP8_ATTENTION,
    "shared_memory": SHARED_MEMORY,
    "virtual_mfma": VIRTUAL_MFMA,
}
