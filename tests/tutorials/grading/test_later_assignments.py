"""Wrong, lazy and unusual answers to assignments 7 to 12.

Each is an edit of the solution. To save time, a flawed one is graded only on the parts that it must
lose. `test_assignments.py` grades the solutions, and a whole answer in another style for each.
"""

from dataclasses import replace

import pytest

from attnladder.tutorials.assignments.rubrics import ASSIGNMENTS, ring_attention
from attnladder.tutorials.grader.student import Allowance
from support import missing
from support.answers import solution

pytestmark = pytest.mark.slow

OWN = "this work must be your own"
IMPORT = {"import numpy as np": "import numpy as np\nimport attnladder as al"}
AT_ONCE, PEAK, READ = "reads at once", "peak bytes", "tokens of K and V read"

_DELTA = 'delta = np.einsum("md,md->m", grad_out, out)'
_ALONG = 'along_the_row = np.einsum("mn,mn->m", probs, grad_probs)'
_TILES = "BLOCK_Q = BLOCK_KV = 128"
_FIRST = "first_to_see = max(first_key - past_len, 0) if causal else 0"
BACKWARD = {
    "wrong-sum-down-the-columns": (
        {_ALONG: "return probs * (grad_probs - (probs * grad_probs).sum(0))"},
        {"softmax": "lowers all the others"},
    ),
    "wrong-last-tile-overwrites": ({"grad_q[rows] +=": "grad_q[rows] ="}, {"unmasked": "dq"}),
    "wrong-mask-by-multiplying": (
        {"np.where(j <= i + past_len, probs, 0)": "probs * (j <= i + past_len)"},
        {"causal": "nan"},
    ),
    "wrong-skips-one-query-too-many": (
        {"key - past_len, 0": "key - past_len + 1, 0"},
        {"causal": ""},
    ),
    "lazy-dense": ({_TILES: "BLOCK_Q = BLOCK_KV = 10**6"}, {"memory": PEAK, "traffic": AT_ONCE}),
    "lazy-strips": (
        {_TILES: "BLOCK_Q, BLOCK_KV = 10**6, 64"},
        {"memory": PEAK, "traffic": AT_ONCE},
    ),
    "lazy-a-query-and-few-keys": ({_TILES: "BLOCK_Q, BLOCK_KV = 256, 2"}, {"traffic": "32 tokens"}),
    "lazy-skips-nothing": ({_FIRST: "first_to_see = 0"}, {"traffic": "wholly hidden"}),
    "lazy-jacobian": (
        {
            _ALONG: "return np.array([(np.diag(p) - np.outer(p, p)) @ g "
            "for p, g in zip(probs, grad_probs)])"
        },
        {"softmax": "Jacobian"},
    ),
    "lazy-finds-lse-again": (
        {_DELTA: f"{_DELTA}; lse = np.logaddexp.reduce(scale * q @ k.T, axis=1)"},
        {"block": "from lse"},
    ),
    "lazy-borrows": (
        IMPORT | {_DELTA: "return al.attention_backward(grad_out, q, k, v, out, lse)"},
        {"unmasked": OWN, "traffic": OWN},
    ),
}

_K = "k = k_pool[where] * k_scales[where][..., None]"
SERVING = {
    "wrong-truncates": ({"np.rint(": "np.trunc("}, {"store": "nearest"}),
    "wrong-one-scale-for-all-heads": (
        {"np.abs(x).max(axis=2) / 127": "np.abs(x).max((1, 2))[:, None] / 127 + 0 * x[..., 0]"},
        {"store": "its own scale"},
    ),
    "wrong-mask-counts-from-the-split": (
        {"seen = key <=": "seen = key - first <="},
        {"split": "and the keys", "packed": "2058 keys"},
    ),
    "wrong-reads-whole-pages": (
        {"np.arange(first, stop)": "np.arange(first, stop + -stop % k_pool.shape[1])"},
        {"split": "unused slot", "packed": "unused slot"},
    ),
    "wrong-mean-of-splits": (
        {"(shares[..., None] * outs).sum(axis=0)": "outs.mean(axis=0)"},
        {"merge": "in proportion", "traffic": "only for a right result"},
    ),
    "lazy-gathers-the-request": (
        {"SPLIT = 512": "SPLIT = 10**6"},
        {"traffic": AT_ONCE, "memory": PEAK},
    ),
    "lazy-dequantises-the-pool": (
        {_K: "k = (k_pool * k_scales[..., None])[where]"},
        {"split": AT_ONCE, "traffic": AT_ONCE, "memory": PEAK},
    ),
    "lazy-reads-again-for-each-head": (
        {_K: f"for _ in range(q.shape[1]): {_K}"},
        {"split": READ, "traffic": READ},
    ),
    "lazy-rewrites-the-pool": (
        {"slot] = scale": "slot] = scale; pool[:] = 1.0 * pool"},
        {"store": PEAK},
    ),
    "lazy-borrows": (
        IMPORT | {"shares, lse = _softmax(lses, axis=0)": "return al.merge(zip(outs, lses))"},
        {"merge": OWN, "packed": OWN},
    ),
}

_STRIPED = "np.arange(rank, tokens, ranks)"
_DIAGONAL = '{"causal": True, "past_len": -1 if owner > rank else 0}'
_RECEIVE = "requests.append(comm.Irecv(arriving, (rank - 1) % ranks))"
_SEND = "requests.append(comm.Isend(held, (rank + 1) % ranks))"
_PART = "part = attention(q, *held, **options, return_lse=True)"
_SWAP = "held, arriving = arriving, held"
RING = {
    "wrong-diagonal-and-model": (
        {"-1 if owner > rank else 0": "0", "(ranks - 1) * max(": "ranks * max("},
        {"result": "with 2 ranks", "overlap": "with 2 ranks", "model": "sends nothing"},
    ),
    "wrong-all-send-first": (
        {_RECEIVE: "comm.Send(held, (rank + 1) % ranks)", _SEND: "comm.Recv(arriving)"},
        {"result": "deadlock"},
    ),
    "wrong-never-waits": ({"request.Wait()": "pass"}, {"result": "never waits"}),
    "lazy-one-run-of-tokens-each": (
        {
            _STRIPED: "np.arange(tokens).reshape(ranks, -1)[rank]",
            "-1 if owner > rank else 0": "(rank - owner) * q.shape[2]",
        },
        {"shares": "early tokens and late", "balance": "fair share"},
    ),
    "lazy-masks-keeps-every-block-and-waits-first": (
        {
            _DIAGONAL: '{"mask": np.tri(q.shape[2], k=-(owner > rank), dtype=bool)}',
            _PART: f"[request.Wait() for request in requests]; {_PART}",
            _SWAP: "held, arriving, k = arriving, np.empty_like(held), [k, held]",
        },
        {"balance": "saves none", "traffic": "Keep no block", "overlap": "only then wait"},
    ),
    "lazy-fetches-from-each-owner": (
        {
            _RECEIVE: "requests.append(comm.Irecv(arriving, (rank - step - 1) % ranks))",
            _SEND: "requests.append(comm.Isend(np.stack([k, v]), (rank + step + 1) % ranks))",
        },
        {"traffic": "not its neighbour"},
    ),
    "lazy-gathers": ({_SEND: "comm.allgather(held)"}, {"result": "comm.allgather"}),
    "lazy-borrows": (IMPORT | {"= attention(q": "= al.attention(q"}, {"result": OWN}),
}

_GRAD_K = "(grad_scores.swapaxes(-1, -2) @ q_tile).sum(axis=2)"
_KEEP = "self.k[:, :, slots], self.v[:, :, slots] = k, v"
_EMPTY = "self.k, self.v = np.empty((2, 1, kv_heads, capacity, dim), np.float32)"
CAPSTONE = {
    "wrong-mean-over-the-group": ({_GRAD_K: _GRAD_K.replace("sum", "mean")}, {"model": "dk"}),
    "wrong-lse-without-its-max": (
        {"(row_max + np.log(row_sum))": "np.log(row_sum)"},
        {"forward": "lse"},
    ),
    "wrong-cache-masks-from-the-top-left": (
        {"keys - queries, dtype": "0, dtype"},
        {"cache": "3 tokens were cached", "model": "13 tokens were cached"},
    ),
    "wrong-caches-share-their-arrays": (
        {_EMPTY: _EMPTY.replace("self.k, self.v", "Cache.k, Cache.v")},
        {"cache": "were cached"},
    ),
    "lazy-dense-and-concatenates": (
        {
            "BLOCK = 64": "BLOCK = 10**6",
            _KEEP: f"self.k, self.v = self.k.copy(), self.v.copy(); {_KEEP}",
        },
        {"tiles": PEAK, "cache": "Do not copy"},
    ),
    "lazy-borrows": (
        IMPORT | {_EMPTY: "self.cache = al.KVCache(kv_heads, dim, capacity)"},
        {"cache": OWN},
    ),
}
_STOP = "min(keys, top + BLOCK_Q + past_len)"
MMA = {
    "wrong-no-second-barrier": (
        {"    }\n    __syncthreads();\n  }": "    }\n  }"},
        {"attention": "missing barrier"},
    ),
    "lazy-no-swizzle-and-no-skipping": (
        {"(column ^ (row / 2 % 4 * 8))": "column", _STOP: "keys"},
        {"banks": "swizzle", "skipping": "must stop"},
    ),
    "lazy-one-thread-copies": (
        {"i = 8 * threadIdx.x;": "i = BLOCK_KV * DIM * threadIdx.x;", "i += 8 * THREADS": "i += 8"},
        {"traffic": "sectors"},
    ),
}

TRITON = {
    "wrong-missing-scores-are-zero": (
        {'columns < keys, -float("inf"))': "columns < keys, 0.0)"},
        {"lse": "lse"},
    ),
    "lazy-f32-and-no-skipping": (
        {
            "tl.dot(probs.to(tl.float16), v,": "tl.dot(probs, v.to(tl.float32),",
            "tl.minimum(keys, top + BLOCK_Q + past_len)": "keys",
        },
        {"tensor_cores": "in f16", "skipping": "must stop"},
    ),
}

FLAWED = {
    "mma_attention": MMA,
    "triton_attention": TRITON,
    "tiled_backward": BACKWARD,
    "paged_serving": SERVING,
    "ring_attention": RING,
    "capstone": CAPSTONE,
}

# Right answers at the edges of what the handouts allow, and the parts that count their work.
_COUNTED = "memory", "traffic"
UNUSUAL = {
    "smallest-tiles": ("tiled_backward", {_TILES: "BLOCK_Q = BLOCK_KV = 32"}, _COUNTED),
    "largest-tiles-in-float64": (
        "tiled_backward",
        {_TILES: "BLOCK_Q = BLOCK_KV = 256", "= q[rows]": "= q[rows].astype(float)"},
        _COUNTED,
    ),
    "smallest-splits": ("paged_serving", {"SPLIT = 512": "SPLIT = 256"}, _COUNTED),
    "largest-splits-and-a-token-at-a-time": (
        "paged_serving",
        {
            "SPLIT = 512": "SPLIT = 2048",
            "= k_pool[where]": "= np.array([k_pool[page][at] for page, at in zip(*where)])",
        },
        ("split", *_COUNTED),
    ),
    "sends-python-objects": (
        "ring_attention",
        {
            _RECEIVE: "requests.append(comm.irecv(bytearray(2 * held.nbytes + 999)))",
            _SEND: "requests.append(comm.isend((step, held), (rank + 1) % ranks))",
            "request.Wait()": "arriving = (request.wait() or (0, arriving))[1]",
        },
        ("result", "traffic", "overlap"),
    ),
    "largest-tiles": ("capstone", {"BLOCK = 64": "BLOCK = 256"}, ("tiles",)),
}


def graded(name, edits, parts):
    whole = ASSIGNMENTS[name]
    some = replace(whole, parts=tuple(part for part in whole.parts if part.name in parts))
    results = some.grade(name, solution(name, edits), 0, Allowance(120, 2048)).parts
    assert len(results) == len(parts)
    for part in results:
        if part.score is None:
            missing(part.feedback)
    return results


@pytest.mark.parametrize(("name", "flaw"), [(name, x) for name in FLAWED for x in FLAWED[name]])
def test_a_wrong_or_lazy_answer_loses_points_and_is_told_why(name, flaw):
    edits, loses = FLAWED[name][flaw]
    for part in graded(name, edits, loses):
        assert part.score == 0, part
        assert loses[part.name] in part.feedback


@pytest.mark.parametrize("style", UNUSUAL)
def test_an_unusual_right_answer_loses_nothing(style):
    assert [part for part in graded(*UNUSUAL[style]) if not part.score] == []


def test_without_mpi_the_ring_is_left_ungraded(monkeypatch):
    monkeypatch.setattr(ring_attention, "launcher", lambda: None)
    results = ring_attention.ASSIGNMENT.grade(
        "", solution("ring_attention"), 0, Allowance(60, 2048)
    )
    assert [part.name for part in results.parts if part.score] == ["shares", "model"]
    assert {part.score for part in results.parts[1:-1]} == {None}
    assert "attnladder[mpi]" in results.parts[1].feedback
