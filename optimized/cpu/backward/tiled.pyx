"""The backward pass of the rung `cython-tiled`: reference/backward.py, compiled.

As in the forward, a tile of K and V is converted to f32 once, and serves a block of queries. The
block's gradient of Q stays in scratch across the tiles. The tile's gradients of K and V stay in
scratch across the block's rows, and are then added to those of the earlier blocks and heads.

Start at `differentiate`, which is the loop over tiles, and `add_row`, which is the derivation.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, expf, tanhf

from attnladder.optimized.cpu.backward.gradients cimport Gradients, Query, Softmax
from attnladder.optimized.cpu.call cimport (
    Call, Span, Tensor, address, keys_for, load_row, overlap, query_row
)
from attnladder.optimized.cpu.tiled cimport multiply

import numpy as np

from attnladder.reference.core.memory import require_memory

cdef enum:
    BLOCK_Q = 64
    BLOCK_KV = 64


cdef class Scratch:
    cdef float[:, ::1] q, grad_q, grad_out  # (BLOCK_Q, D), the same, and (BLOCK_Q, Dv)
    cdef float[:, ::1] k, grad_k, grad_v  # (BLOCK_KV, D), the same, and (BLOCK_KV, Dv)
    cdef float[:, ::1] k_columns, v_columns  # (D, BLOCK_KV) and (Dv, BLOCK_KV)
    cdef float[::1] row  # a row on its way in or out
    cdef Softmax softmax[BLOCK_Q]
    cdef float delta[BLOCK_Q]

    def __init__(self, dim, v_dim):
        shape = 2 * BLOCK_Q + 3 * BLOCK_KV, dim + v_dim
        require_memory("the scratch of 'cython-tiled'", shape, sizeof(float))
        self.q, self.grad_q = np.empty((2, BLOCK_Q, dim), np.float32)
        self.k, self.grad_k = np.empty((2, BLOCK_KV, dim), np.float32)
        self.grad_out = np.empty((BLOCK_Q, v_dim), np.float32)
        self.grad_v = np.empty((BLOCK_KV, v_dim), np.float32)
        self.k_columns = np.empty((dim, BLOCK_KV), np.float32)
        self.v_columns = np.empty((v_dim, BLOCK_KV), np.float32)
        self.row = np.empty(max(dim, v_dim), np.float32)


def cython_tiled_backward(problem):
    cdef Call call = Call(problem, None)
    cdef Gradients grads = Gradients(problem)
    cdef Scratch scratch = Scratch(call.dim, call.v_dim)
    cdef Py_ssize_t batch, head, first, q_len
    for batch in range(call.batch):
        q_len = call.bands[batch].q_len
        for head in range(call.heads):
            for first in range(0, q_len, BLOCK_Q):
                differentiate(call, grads, scratch, batch, head, first, min(BLOCK_Q, q_len - first))
    return grads.finished()


cdef int differentiate(Call call, Gradients grads, Scratch scratch, Py_ssize_t batch,
                       Py_ssize_t head, Py_ssize_t first, Py_ssize_t rows) except -1:
    """All that the queries first, ..., first + rows - 1 add to the gradients."""
    cdef Py_ssize_t i
    for i in range(rows):
        start_row(call, grads, scratch, Query(batch, head, first + i), i)
    scratch.grad_q[:rows] = 0

    cdef Span keys = keys_for(call.bands[batch], first, first + rows - 1)
    cdef Span tile = Span(keys.start, keys.start)
    while tile.stop < keys.stop:
        tile = Span(tile.stop, min(tile.stop + BLOCK_KV, keys.stop))
        PyErr_CheckSignals()
        scratch.grad_k[:] = 0
        scratch.grad_v[:] = 0
        with nogil:
            load_tile(call, scratch, batch, head, tile)
            for i in range(rows):
                add_row(call, grads, scratch, Query(batch, head, first + i), i, tile)
            add_tile(call, &grads.k, batch, head // call.heads_per_k, tile, scratch.grad_k)
            add_tile(call, &grads.v, batch, head // call.heads_per_v, tile, scratch.grad_v)

    if grads.q.data:
        for i in range(rows):
            add_scaled(<float*>query_row(call, &grads.q, batch, head, first + i), 1,
                       &scratch.grad_q[i, 0], call.dim)
    return 0


cdef void add_row(Call call, Gradients grads, Scratch scratch, Query row, Py_ssize_t i,
                  Span tile) noexcept nogil:
    """What row `i` of the block and one tile add to each other's gradients."""
    # This query sees `count` of the tile's keys, after the first `skipped`.
    cdef Span seen = overlap(tile, keys_for(call.bands[row.batch], row.query, row.query))
    cdef Py_ssize_t j, skipped = seen.start - tile.start, count = seen.stop - seen.start
    if count == 0:
        return

    cdef float products[BLOCK_KV]
    cdef float grad_probs[BLOCK_KV]
    cdef float grad_logits[BLOCK_KV]
    multiply(&scratch.q[i, 0], &scratch.k_columns[0, skipped], call.dim, count, BLOCK_KV, products)
    multiply(&scratch.grad_out[i, 0], &scratch.v_columns[0, skipped], call.v_dim, count, BLOCK_KV,
             grad_probs)

    cdef float score, logit, prob, grad_score, capped, scale = call.score_scale(row.batch, row.head)
    cdef float* tile_grad_q = &scratch.row[0]  # summed from zero: the long sum rounds once a tile
    for j in range(call.dim):
        tile_grad_q[j] = 0
    for j in range(count):
        score = scale * products[j]
        logit = call.logit(score, row.batch, row.head, row.query, seen.start + j)
        if logit == -INFINITY:
            grad_logits[j] = 0
            continue
        prob = expf((logit - scratch.softmax[i].shift) - scratch.softmax[i].log_sum)
        grad_score = grad_logits[j] = prob * (grad_probs[j] - scratch.delta[i])
        if call.softcap:
            capped = tanhf(score / call.softcap)
            grad_score *= 1 - capped * capped
        add_scaled(&scratch.grad_v[skipped + j, 0], prob, &scratch.grad_out[i, 0], call.v_dim)
        add_scaled(&scratch.grad_k[skipped + j, 0], scale * grad_score, &scratch.q[i, 0], call.dim)
        add_scaled(tile_grad_q, grad_score, &scratch.k[skipped + j, 0], call.dim)
    add_scaled(&scratch.grad_q[i, 0], scale, tile_grad_q, call.dim)
    if grads.bias.data:
        grads.add_to_bias(row, seen, grad_logits)


cdef inline void add_scaled(float* total, float factor, const float* row,
                            Py_ssize_t dim) noexcept nogil:
    cdef Py_ssize_t d
    for d in range(dim):
        total[d] += factor * row[d]


cdef void load_tile(Call call, Scratch scratch, Py_ssize_t batch, Py_ssize_t head,
                    Span tile) noexcept nogil:
    cdef Py_ssize_t j, d
    for j in range(tile.stop - tile.start):
        call.load_key(batch, head, tile.start + j, &scratch.k[j, 0])
        for d in range(call.dim):
            scratch.k_columns[d, j] = scratch.k[j, d]
        call.load_value(batch, head, tile.start + j, &scratch.row[0])
        for d in range(call.v_dim):
            scratch.v_columns[d, j] = scratch.row[d]


cdef void add_tile(Call call, const Tensor* gradient, Py_ssize_t batch, Py_ssize_t kv_head,
                   Span tile, float[:, ::1] share) noexcept nogil:
    cdef Py_ssize_t j, first = call.bands[batch].kv_start + tile.start
    if gradient.data:
        for j in range(tile.stop - tile.start):
            add_scaled(<float*>address(gradient, batch, kv_head, first + j), 1, &share[j, 0],
                       share.shape[1])


cdef int start_row(Call call, Gradients grads, Scratch scratch, Query row, Py_ssize_t i) except -1:
    """Load what row `i` of the block needs at every tile."""
    load_row(&call.q, query_row(call, &call.q, row.batch, row.head, row.query), call.dim,
             &scratch.q[i, 0])
    load_row(&grads.grad_out, query_row(call, &grads.grad_out, row.batch, row.head, row.query),
             call.v_dim, &scratch.grad_out[i, 0])
    load_row(&grads.out, query_row(call, &grads.out, row.batch, row.head, row.query), call.v_dim,
             &scratch.row[0])
    cdef float delta = 0, lse = grads.given(call, &grads.lse, row)
    if not grads.is_empty(call, row, lse):
        multiply(&scratch.grad_out[i, 0], &scratch.row[0], call.v_dim, 1, 1, &delta)
    scratch.delta[i] = delta - grads.given(call, &grads.grad_lse, row)
    scratch.softmax[i] = Softmax(lse, 0)
    if grads.is_large(lse):
        scratch.softmax[i] = softmax_again(call, grads, scratch, row, i, lse)
    grads.store_sink(call, row, scratch.softmax[i], scratch.delta[i])
    return 0


cdef Softmax softmax_again(Call call, Gradients grads, Scratch scratch, Query row, Py_ssize_t i,
                           float lse) except *:
    """The online softmax with no values, one key at a time: few rows need it."""
    cdef float product, logit, row_max = call.sink(row.head)
    cdef float scale = call.score_scale(row.batch, row.head)
    cdef double row_sum = row_max > -INFINITY
    cdef Span keys = keys_for(call.bands[row.batch], row.query, row.query)
    cdef Py_ssize_t key
    for key in range(keys.start, keys.stop):
        PyErr_CheckSignals()
        call.load_key(row.batch, row.head, key, &scratch.row[0])
        multiply(&scratch.q[i, 0], &scratch.row[0], call.dim, 1, 1, &product)
        logit = call.logit(scale * product, row.batch, row.head, row.query, key)
        if logit > row_max:
            row_max, row_sum = logit, row_sum * expf(row_max - logit) + 1
        elif logit > -INFINITY:
            row_sum += expf(logit - row_max)
    return grads.softmax(lse, row_max, row_sum)
