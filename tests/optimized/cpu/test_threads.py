"""The thread pool: the same answer however it is used, and no more threads than allowed."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.cpu.tasks.pool import thread_limit
from support import peer
from support.cases import assert_rung_is_right, normal, qkv
from support.processes import needs_linux, run_python
from support.training import assert_right

pytestmark = pytest.mark.skipif(thread_limit(2) < 2, reason="needs two CPUs")

PREFILL = qkv(4, 300, 300, 64, kv_heads=2)
DECODE = qkv(4, 1, 9000, 32, kv_heads=1)

# For the scripts below: how many threads a call adds to the process.
PRELUDE = """
    import os, numpy as np, attnladder as al
    q = np.random.default_rng(0).standard_normal((1, 4, 300, 64), np.float32)
    def threads():
        return set(map(int, os.listdir("/proc/self/task")))
    def started_by_a_call(**options):
        before = threads()
        al.attention(q, q, q, **options)
        return threads() - before
"""


def test_prefill_does_not_depend_on_the_count_of_threads():
    one, two = (al.attention(*PREFILL, causal=True, threads=threads) for threads in (1, 2))
    np.testing.assert_array_equal(one, two)


@pytest.mark.parametrize(
    ("batch", "heads", "k_heads", "v_heads", "bias_shape", "options"),
    [
        (1, 1, 1, 1, (1,), {"causal": True}),
        (1, 6, 2, 3, (6, 1, 400), {"window": (150, 20)}),
        (3, 2, 2, 2, (400, 400), {"causal": True, "past_len": [0, -90, 200]}),
        (2, 2, 2, 2, (2, 1, 1, 400), {}),
    ],
    ids=["one head", "K and V grouped apart", "one bias for all", "one bias for each batch"],
)
def test_gradients_do_not_depend_on_the_count_of_threads(
    batch, heads, k_heads, v_heads, bias_shape, options
):
    rng = np.random.default_rng(0)
    arrays = [normal(rng, (batch, each, 400, 16)) for each in (heads, heads, k_heads, v_heads)]
    options = options | {"bias": normal(rng, bias_shape), "sinks": normal(rng, heads)}
    extras = {"wrt": ("q", "k", "v", "bias", "sinks")}
    results = al.attention(*arrays[1:], return_lse=True, **options)
    alone, *together = (
        al.attention_backward(*arrays, *results, threads=threads, **options, **extras)
        for threads in [1, 64] + [2] * 8
    )
    assert_right(alone, arrays, options, extras)
    for gradients in together:
        assert all(map(np.array_equal, gradients, alone))


@pytest.mark.parametrize("queries", [1, 3, 7])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sinks": [5.0, -np.inf, 0.0, 30.0], "v_descale": 0.3},
        {"causal": True, "past_len": 8000, "window": (5000, None)},
        {"mask": np.arange(9000) > 8000},
        {"mask": False, "sinks": [1.0, -np.inf, 0.0, 3.0]},
        {"bias": np.linspace(-200, 200, 9000, dtype=np.float32), "out_dtype": "bf16"},
    ],
    ids=["plain", "sinks", "window", "empty parts", "empty rows", "rising"],
)
def test_keys_split_among_threads_merge_rightly(queries, options):
    assert_rung_is_right("cpu", qkv(4, queries, 9000, 32, kv_heads=1), threads=2, **options)


def test_split_keys_in_a_ragged_batch():
    arrays = qkv(4, 1, 9000, 32, kv_heads=1, batch=3)
    assert_rung_is_right("cpu", arrays, kv_len=[9000, 1, 0], threads=2)


def test_several_python_threads_at_once():
    problems = [PREFILL, DECODE] * 40
    expected = [al.attention(*arrays, threads=2) for arrays in problems[:2]] * 40
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda arrays: al.attention(*arrays, threads=2), problems))
    for result, alone in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, alone)


@needs_linux
def test_a_forked_child_starts_its_own_pool_even_if_the_parent_was_in_a_call():
    run_python(
        PRELUDE,
        """
        import signal, threading
        expected = al.attention(q, q, q, threads=2)
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                al.attention(q, q, q, threads=2)
        threading.Thread(target=keep_busy).start()
        statuses = []
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(20)
                has_pool = len(started_by_a_call(threads=2)) == 1
                os._exit(not (has_pool and (al.attention(q, q, q, threads=2) == expected).all()))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert not any(statuses), statuses
        """,
    )


@needs_linux
def test_the_argument_then_the_environment_limit_the_threads():
    run_python(
        PRELUDE,
        """
        os.environ["OMP_NUM_THREADS"] = "2"
        assert not started_by_a_call(threads=1)
        os.environ["OMP_NUM_THREADS"] = "1"
        assert not started_by_a_call()
        assert len(started_by_a_call(threads=2)) == 1
        assert len(started_by_a_call(threads=2**70)) <= len(os.sched_getaffinity(0)) - 2
        """,
    )


@needs_linux
def test_workers_keep_within_the_callers_affinity():
    run_python(
        PRELUDE,
        """
        first, second = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, {first})
        assert not started_by_a_call(threads=2)
        os.sched_setaffinity(0, {first, second})
        (worker,) = started_by_a_call(threads=8)
        assert os.sched_getaffinity(worker) in ({first}, {second})
        """,
    )


@pytest.mark.parametrize("setting", ["", "0", "-3", "many"])
def test_a_meaningless_omp_num_threads_is_ignored(monkeypatch, setting):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert thread_limit() == thread_limit(os.cpu_count())


@pytest.mark.slow
def test_beside_pytorchs_pool():
    torch = peer("torch")
    matrix = torch.ones(256, 256)
    expected = al.attention(*DECODE, threads=2)
    for _ in range(200):
        assert (matrix @ matrix == 256).all()
        np.testing.assert_array_equal(al.attention(*DECODE, threads=2), expected)
