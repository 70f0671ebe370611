"""The host rungs find every length and offset in a sequence's `Band`, as a packed batch needs."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.band import Band
from attnladder.reference.problem import Problem, Result
from attnladder.rungs import RUNGS
from support.cases import qkv

UNTOUCHED = 77


def packed(q, k, v, lengths, causal, bias):
    """Sequences that lie end to end in one batch, each after a row that belongs to none."""
    arrays = (np.broadcast_to(x, (len(lengths), *x.shape[1:])) for x in (q, k, v))
    problem = Problem(*arrays, bias=bias, out_dtype="f32", threads=2)
    problem.bands, q_start, kv_start = [], 1, 1
    for q_len, kv_len in lengths:
        highest = kv_len - q_len if causal else kv_len
        problem.bands.append(Band(kv_len, -q_len, highest, q_len, q_start, kv_start))
        q_start, kv_start = q_start + q_len + 1, kv_start + kv_len + 1
    problem.queries = max(q_len for q_len, _ in lengths)

    def shared_by_the_batches(shape):
        array = np.full(shape, UNTOUCHED, np.float32)
        strides = (0, *array.strides)
        return np.lib.stride_tricks.as_strided(array, (len(lengths), *shape), strides)

    result = Result(*map(shared_by_the_batches, (q.shape[1:], q.shape[1:3], q.shape[1:3])))
    problem.empty_result = lambda dtype: result
    return problem


@pytest.mark.parametrize("rung", ["exact", "online", "cython-scalar", "cython-tiled", "cpu"])
@pytest.mark.parametrize(("causal", "biased"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    "lengths",
    [
        [(70, 200), (1, 33), (0, 5), (3, 0), (26, 26)],
        [(1, 300), (3, 17), (0, 0), (2, 64)],
        [(1, 9000), (2, 700), (0, 3)],  # so few rows that `cpu` splits the keys
    ],
    ids=["prefill", "decode", "split"],
)
def test_each_sequence_of_a_packed_batch_is_its_own_attention(rung, lengths, causal, biased):
    queries, keys = np.sum(lengths, 0) + len(lengths) + 1
    q, k, v = qkv(2, queries, keys, 32, kv_heads=1)
    bias = np.random.default_rng(0).standard_normal((queries, keys), np.float32) if biased else None
    problem = packed(q, k, v, lengths, causal, bias)
    out, lse, _ = (array[:1] for array in RUNGS[rung].run(problem))

    between = np.ones(queries, bool)
    for band in problem.bands:
        rows, seen = band.q_rows(range(band.q_len)), band.kv_rows(range(band.kv_len))
        between[rows] = False
        own_bias = bias[: band.q_len, : band.kv_len] if biased else None
        arrays = q[:, :, rows], k[:, :, seen], v[:, :, seen]
        options = {"causal": causal, "past_len": "end", "bias": own_bias}
        al.assert_attention_close(out[:, :, rows], *arrays, lse=lse[:, :, rows], **options)
    assert (out[:, :, between] == UNTOUCHED).all()
