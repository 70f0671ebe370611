"""Rung `cython-scalar`: the online softmax, compiled, one key at a time.

It adds compilation to `online`. With no interpreter to pay for each step, the tile can shrink to
one query and one key: a dot product, an exp and two running sums. What it wastes is loads, because
every query converts every row of K and V to f32 again.

Start at `attend`. It is the loop of reference/naive_online.py with two changes, both because its
sums round once for every key: they are compensated (`Sum`), and their shift rises in whole steps.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, ceilf, expf, logf

from attnladder.optimized.cpu.call cimport Call, Keys, key_at, load_row, query_row

import numpy as np

from attnladder.reference.core.memory import require_memory
from attnladder.reference.core.rung import GENERAL_FORMATS, GENERAL_OPTIONS, Rung

cdef enum:
    KEYS_PER_SIGNAL_CHECK = 1 << 16


cdef struct Sum:
    # Kahan's compensated sum. Equal terms round the same way each time, so a plain f32 sum over
    # thousands of keys drifts out of the error bound.
    float total
    float excess  # what rounding has added to `total` so far


cdef inline void add(Sum* running, float term) noexcept nogil:
    cdef float corrected = term - running.excess
    cdef float total = running.total + corrected
    running.excess = (total - running.total) - corrected
    running.total = total


cdef inline void rescale(Sum* running, float correction) noexcept nogil:
    running.total *= correction
    running.excess *= correction


cdef class Scratch:
    """One row of each operand in f32, and one row of the output as it grows."""

    cdef float[::1] q, k, v
    cdef Sum[::1] acc

    def __init__(self, dim, v_dim):
        require_memory("the scratch of 'cython-scalar'", (4, dim + v_dim), 4)
        self.q, self.k = np.empty((2, dim), np.float32)
        self.v = np.empty(v_dim, np.float32)
        self.acc = np.empty(v_dim, [("total", np.float32), ("excess", np.float32)])


def cython_scalar(problem):
    cdef Call call = Call(problem)
    cdef Scratch scratch = Scratch(call.dim, call.v_dim)
    cdef Py_ssize_t batch, head, query
    for batch in range(call.batch):
        for head in range(call.heads):
            for query in range(call.bands[batch].q_len):
                PyErr_CheckSignals()
                with nogil:
                    attend(call, scratch, batch, head, query)
    return call.finished()


cdef int attend(Call call, Scratch scratch, Py_ssize_t batch, Py_ssize_t head,
                Py_ssize_t query) except -1 nogil:
    """One row of the output."""
    cdef float* q = &scratch.q[0]
    cdef float* k = &scratch.k[0]
    cdef float* v = &scratch.v[0]
    cdef Sum* acc = &scratch.acc[0]
    cdef Py_ssize_t step, key, d
    cdef float score, logit, correction, prob
    cdef float scale = call.score_scale(batch, head)
    load_row(&call.q, query_row(call, &call.q, batch, head, query), call.dim, q)

    # Both sums are of exp(logit - shift). A sink is a key that comes first and has no value.
    cdef float row_max = call.sink(head), shift = row_max
    cdef Sum row_sum
    row_sum.total, row_sum.excess = 1 if row_max > -INFINITY else 0, 0
    for d in range(call.v_dim):
        acc[d].total = acc[d].excess = 0

    cdef Keys keys = call.keys_of(batch, head, query)
    for step in range(keys.steps.start, keys.steps.stop):
        key = key_at(keys.chosen, step)
        if (step + 1) % KEYS_PER_SIGNAL_CHECK == 0:
            with gil:  # so that Ctrl-C is heard
                PyErr_CheckSignals()

        call.load_key(batch, head, key, k)
        score = 0
        for d in range(call.dim):
            score += q[d] * k[d]
        logit = call.logit(scale * score, batch, head, query, key)
        if logit == -INFINITY:
            continue

        row_max = max(row_max, logit)
        if logit > shift:
            # Any shift near the max keeps exp in range. Each correction rounds, so rise in whole
            # steps: logits that creep upwards would otherwise cost one for every key.
            correction = expf(shift - ceilf(logit))
            shift = ceilf(logit)
            rescale(&row_sum, correction)
            for d in range(call.v_dim):
                rescale(&acc[d], correction)

        prob = expf(logit - shift)
        add(&row_sum, prob)
        call.load_value(batch, head, key, v)
        for d in range(call.v_dim):
            add(&acc[d], prob * v[d])

    cdef float* out = <float*>query_row(call, &call.out, batch, head, query)
    cdef double factor = call.value_scale(batch, head) / row_sum.total if row_sum.total else 0
    for d in range(call.v_dim):
        out[d] = <float>(acc[d].total * factor)
    (<float*>query_row(call, &call.lse, batch, head, query))[0] = shift + logf(row_sum.total)
    (<float*>query_row(call, &call.row_max, batch, head, query))[0] = row_max
    return 0


RUNG = Rung(
    name="cython-scalar",
    adds="compiled, one key at a time",
    below="online",
    run=cython_scalar,
    options=GENERAL_OPTIONS,
    formats=GENERAL_FORMATS,
    where=lambda: "CPU",
)
