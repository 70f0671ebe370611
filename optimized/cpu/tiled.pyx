"""Rung `cython-tiled`: tiles of K and V that stay in cache.

It is the loop of online.py, compiled. The rung below, `cython-scalar`, converts every key to f32
again for each query. Here a tile of keys is converted once, and then serves a whole block of
queries. The max and the correction are paid once a tile and not once a key. K's tile is stored
transposed, so that both products run along contiguous rows, which a compiler can vectorise.

Cython is Python with C's types. `cdef` declares a C variable or function, `float[:, ::1]` is a
matrix with contiguous rows, and `nogil` code touches no Python object.

Start at `attend`, which is the loop over tiles, and `fold_tile`, which is one step of it.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, expf, logf
from libc.stdint cimport int64_t

from attnladder.optimized.cpu.call cimport (
    Call, Keys, Span, key_at, load_row, overlap, query_row
)

import numpy as np

from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.rung import GENERAL_FORMATS, GENERAL_OPTIONS, Backward, Rung

cdef enum:
    BLOCK_Q = 64
    BLOCK_KV = 64


cdef class Scratch:
    cdef float[:, ::1] q, acc  # (BLOCK_Q, D) and (BLOCK_Q, Dv)
    cdef float[:, ::1] k, v  # (D, BLOCK_KV) and (BLOCK_KV, Dv)
    cdef float[::1] row  # a row of K on its way in, or of P @ V on its way out
    cdef float row_max[BLOCK_Q]
    cdef float row_sum[BLOCK_Q]

    def __init__(self, dim, v_dim):
        require_memory("the scratch of 'cython-tiled'", (BLOCK_Q + BLOCK_KV, dim + v_dim), 4)
        self.q = np.empty((BLOCK_Q, dim), np.float32)
        self.k = np.empty((dim, BLOCK_KV), np.float32)
        self.v = np.empty((BLOCK_KV, v_dim), np.float32)
        self.acc = np.empty((BLOCK_Q, v_dim), np.float32)
        self.row = np.empty(max(dim, v_dim), np.float32)


def cython_tiled(problem):
    cdef Call call = Call(problem)
    cdef Scratch scratch = Scratch(call.dim, call.v_dim)
    cdef Py_ssize_t batch, head, first, q_len
    # Queries that each have their own list of keys cannot share a tile.
    cdef Py_ssize_t block_q = 1 if call.key_indices.data else BLOCK_Q
    for batch in range(call.batch):
        q_len = call.bands[batch].q_len
        for head in range(call.heads):
            for first in range(0, q_len, block_q):
                attend(call, scratch, batch, head, first, min(block_q, q_len - first))
    return call.finished()


cdef int attend(Call call, Scratch scratch, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t first,
                Py_ssize_t rows) except -1:
    """The output for the queries first, ..., first + rows - 1."""
    cdef Py_ssize_t i
    for i in range(rows):
        load_row(&call.q, query_row(call, &call.q, batch, head, first + i), call.dim,
                 &scratch.q[i, 0])
        scratch.row_max[i] = call.sink(head)  # a sink is a key that comes first and has no value
        scratch.row_sum[i] = 1 if scratch.row_max[i] > -INFINITY else 0
    scratch.acc[:rows] = 0

    cdef Keys of_first = call.keys_of(batch, head, first)
    cdef Span keys = Span(of_first.steps.start, call.keys_of(batch, head, first + rows - 1).steps.stop)
    cdef Span tile = Span(keys.start, keys.start)
    while tile.stop < keys.stop:
        tile = Span(tile.stop, min(tile.stop + BLOCK_KV, keys.stop))
        PyErr_CheckSignals()
        with nogil:
            load_tile(call, scratch, batch, head, of_first.chosen, tile)
            for i in range(rows):
                fold_tile(call, scratch, batch, head, first + i, i, tile)

    for i in range(rows):
        store_row(call, scratch, batch, head, first + i, i)
    return 0


cdef void load_tile(Call call, Scratch scratch, Py_ssize_t batch, Py_ssize_t head,
                    const int64_t* chosen, Span tile) noexcept nogil:
    cdef Py_ssize_t j, d, key
    for j in range(tile.stop - tile.start):
        key = key_at(chosen, tile.start + j)
        call.load_value(batch, head, key, &scratch.v[j, 0])
        call.load_key(batch, head, key, &scratch.row[0])
        for d in range(call.dim):
            scratch.k[d, j] = scratch.row[d]


cdef void fold_tile(Call call, Scratch scratch, Py_ssize_t batch, Py_ssize_t head,
                    Py_ssize_t query, Py_ssize_t i, Span tile) noexcept nogil:
    """Bring one tile into the running max and sums of row `i` of the block."""
    # This query sees `count` of the tile's keys, after the first `skipped`.
    cdef Keys keys = call.keys_of(batch, head, query)
    cdef Span seen = overlap(tile, keys.steps)
    cdef Py_ssize_t j, d, key, skipped = seen.start - tile.start, count = seen.stop - seen.start
    if count == 0:
        return

    cdef float scores[BLOCK_KV]
    multiply(&scratch.q[i, 0], &scratch.k[0, skipped], call.dim, count, BLOCK_KV, scores)
    cdef float scale = call.score_scale(batch, head), new_max = scratch.row_max[i]
    for j in range(count):
        key = key_at(keys.chosen, seen.start + j)
        scores[j] = call.logit(scale * scores[j], batch, head, query, key)
        new_max = max(new_max, scores[j])

    cdef float shift = 0 if new_max == -INFINITY else new_max  # -inf - -inf would be NaN
    cdef float probs[BLOCK_KV]
    cdef double tile_sum = 0  # in f32, equal terms would all round the same way
    for j in range(count):
        probs[j] = expf(scores[j] - shift)
        tile_sum += probs[j]
    cdef float* tile_acc = &scratch.row[0]
    multiply(probs, &scratch.v[skipped, 0], count, call.v_dim, call.v_dim, tile_acc)

    # The tile was summed from zero, so the long sums round only once a tile, and stay accurate.
    cdef float correction = expf(scratch.row_max[i] - shift)
    scratch.row_max[i] = new_max
    scratch.row_sum[i] = scratch.row_sum[i] * correction + tile_sum
    for d in range(call.v_dim):
        scratch.acc[i, d] = scratch.acc[i, d] * correction + tile_acc[d]


cdef void multiply(const float* vector, const float* matrix, Py_ssize_t rows, Py_ssize_t columns,
                   Py_ssize_t stride, float* product) noexcept nogil:
    """product = vector @ matrix, as a sum of the matrix's rows. Both products have this form."""
    cdef Py_ssize_t row, column
    for column in range(columns):
        product[column] = 0
    for row in range(rows):
        for column in range(columns):
            product[column] += vector[row] * matrix[row * stride + column]


cdef void store_row(Call call, Scratch scratch, Py_ssize_t batch, Py_ssize_t head,
                    Py_ssize_t query, Py_ssize_t i) noexcept nogil:
    cdef float row_max = scratch.row_max[i], row_sum = scratch.row_sum[i]
    cdef double factor = call.value_scale(batch, head) / row_sum if row_sum else 0
    cdef float* out = <float*>query_row(call, &call.out, batch, head, query)
    cdef Py_ssize_t d
    for d in range(call.v_dim):
        out[d] = <float>(scratch.acc[i, d] * factor)
    (<float*>query_row(call, &call.lse, batch, head, query))[0] = row_max + logf(row_sum)
    (<float*>query_row(call, &call.row_max, batch, head, query))[0] = row_max


def _backward(problem):
    # Imported here, so that inference loads none of it.
    from attnladder.optimized.cpu.backward.tiled import cython_tiled_backward

    return cython_tiled_backward(problem)


RUNG = Rung(
    name="cython-tiled",
    adds="KV tiles that stay in cache",
    below="cython-scalar",
    run=cython_tiled,
    options=GENERAL_OPTIONS,
    formats=GENERAL_FORMATS,
    where=lambda: "CPU",
    backward=Backward(run=_backward),
)
