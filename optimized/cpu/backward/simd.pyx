"""The backward pass of the rung `cpu`: that of `cython-tiled`, with microkernels and threads.

Groups, panels and tiles are the forward's. kernels/backward.hpp shows how the five products lie
along the lanes, and job.pyx how threads take turns at the sums that they share.

Start at `differentiate`, which is the loop over tiles, and `add_panel`, which is the derivation.
"""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from attnladder.optimized.cpu.backward.gradients cimport Query, Softmax
from attnladder.optimized.cpu.backward.job cimport BackwardJob as Job, Place, Scratch
from attnladder.optimized.cpu.call cimport Span, Tensor, address, describe, overlap, query_row
from attnladder.optimized.cpu.isa cimport MAX_WIDTH, BackwardPanel, Panel, Share, Tile
from attnladder.optimized.cpu.tasks.plan cimport Task
from attnladder.optimized.cpu.tasks.pool cimport Seat, keep_going, run_in_parallel, run_on_team
from attnladder.optimized.cpu.tasks.reading cimport (
    Listing, Row, add_alibi, advance, fetch, hide_edges, keys_for_rows, load_bias, locate,
    next_tile, panel_rows, start_softmax, trim
)
from attnladder.optimized.cpu.tasks.workspace cimport round_up

import numpy as np


def cpu_backward(problem, *, isa=None, block_kv=None, uintptr_t team=0):
    """The settings are those of the forward's `cpu`."""
    cdef Job job = Job(problem, isa, block_kv)
    if job.tasks:
        with nogil:
            if team and job.threads > 1:
                run_on_team(team, take_tasks, <void*>job, job.threads)
            else:
                run_in_parallel(take_tasks, <void*>job, job.threads)
        for name, dtype in problem.gradient_dtypes.items():
            if name in {"k", "v"} and dtype.itemsize == 2:
                narrow(job, name)
    return job.grads.finished()


cdef int take_tasks(void* job, Seat* seat) except -1 nogil:
    cdef Scratch scratch = (<Job>job).scratch_for(seat.index)
    cdef Place place = Place(-1, 0)
    cdef Task task
    while keep_going(seat) and (<Job>job).claim(&place, &task):
        if task.rows:
            differentiate(<Job>job, &task, &place, &scratch, seat)
    return 0


cdef int differentiate(Job job, const Task* task, Place* place, Scratch* scratch,
                       Seat* seat) except -1 nogil:
    cdef Listing k_rows, v_rows
    cdef Tile k, v
    cdef Share grad_k, grad_v
    cdef int p
    for p in range(task.panels):
        start_panel(job, task, p, scratch, seat)

    cdef Span keys = keys_for_rows(job, task, task.first_row, task.rows)
    cdef Span tile = next_tile(job, keys.start, keys)
    while tile.start < keys.stop and job.wait_for_turn(place, tile.stop, seat):
        k = fetch(job, task, &job.k, tile, keys, &k_rows, scratch.k)
        v = fetch(job, task, &job.v, tile, keys, &v_rows, scratch.v)
        grad_k = share(job, task, &job.grads.k, job.heads_per_k, job.dim, tile, scratch.grad_k)
        grad_v = share(job, task, &job.grads.v, job.heads_per_v, job.v_dim, tile, scratch.grad_v)
        for p in range(task.panels):
            add_panel(job, task, p, tile, k, v, &grad_k, &grad_v, scratch)
        job.kernels.backward.flush(&grad_k, job.scale)
        job.kernels.backward.flush(&grad_v, 1)
        job.progress[place.task].store(tile.stop)
        tile = next_tile(job, tile.stop, keys)

    if job.grads.q.data:
        for p in range(task.panels):
            store_grad_q(job, task, p, scratch)
    return 0


cdef inline void add_panel(Job job, const Task* task, int p, Span tile, Tile k, Tile v,
                           const Share* grad_k, const Share* grad_v,
                           Scratch* scratch) noexcept nogil:
    """What the task's panel `p` and one tile add to each other's gradients."""
    cdef BackwardPanel* panel = &scratch.panels[p]
    cdef Span seen = find_logits(job, task, p, tile, &k, scratch)
    cdef int count = seen.stop - seen.start, skipped = seen.start - tile.start
    if count == 0:
        return
    trim(&v, skipped, count)

    cdef float* probs = scratch.scores
    cdef float* grad = scratch.grad_probs  # of the probs, then of the logits, then of the scores
    job.products.scores(&panel.grad_out, &v, grad)
    job.kernels.backward.softmax(panel, count, probs, grad)
    if job.grads.bias.data:
        add_to_bias(job, task, p, seen, grad, scratch)
    if job.softcap:
        job.kernels.backward.cap(&panel.q, job.softcap, count, scratch.capped, grad)

    if job.grads.v.data:
        job.kernels.backward.add_to_keys(&panel.q, probs, panel.grad_out_rows, grad_v, skipped,
                                         count)
    if job.grads.k.data:
        job.kernels.backward.add_to_keys(&panel.q, grad, panel.q_rows, grad_k, skipped, count)
    if job.grads.q.data:
        job.products.accumulate(&panel.q, &k, grad, scratch.spare)


cdef inline Span find_logits(Job job, const Task* task, int p, Span tile, Tile* k,
                             Scratch* scratch) noexcept nogil:
    """The forward's steps again. Returns the keys that the panel sees, and trims `k` to them."""
    cdef Panel* panel = &scratch.panels[p].q
    cdef Py_ssize_t first_row = task.first_row + p * job.width
    cdef Span seen = overlap(tile, keys_for_rows(job, task, first_row, panel.rows))
    cdef int count = seen.stop - seen.start
    cdef bint dense = job.bias.data or job.mask.data
    if count == 0:
        return seen
    if dense and not load_bias(job, task, first_row, panel.rows, seen, scratch.bias):
        return Span(tile.start, tile.start)
    trim(k, seen.start - tile.start, count)

    job.products.scores(panel, k, scratch.scores)
    if job.softcap:
        job.kernels.cap(panel, job.softcap, count, scratch.scores)
        memcpy(scratch.capped, scratch.scores, count * panel.width * sizeof(float))
    if dense:
        job.products.add_bias(panel, scratch.bias, count, scratch.scores)
    add_alibi(job, task, panel, first_row, seen, scratch.scores)
    hide_edges(job, task, panel, first_row, seen, scratch.scores)
    return seen


# Writing the gradients.


cdef inline Share share(Job job, const Task* task, const Tensor* gradient, Py_ssize_t group_size,
                        Py_ssize_t dim, Span tile, float* sums) noexcept nogil:
    """The task's share of a tile of the gradient of K or of V. It has no rows if none is wanted."""
    if not gradient.data:
        return Share(sums, NULL, 0, dim, 0)
    cdef char* total = address(gradient, task.batch, task.first_head // group_size,
                               job.bands[task.batch].kv_start + tile.start)
    return Share(sums, total, tile.stop - tile.start, dim, gradient.stride[2])


cdef void add_to_bias(Job job, const Task* task, int p, Span keys, const float* grad_logits,
                      Scratch* scratch) noexcept nogil:
    cdef const Panel* panel = &scratch.panels[p].q
    cdef int r, count = keys.stop - keys.start, step = round_up(count, job.kernels.lanes)
    job.kernels.backward.by_rows(panel, grad_logits, count, scratch.bias)
    cdef Row row = locate(job, task, task.first_row + p * job.width)
    for r in range(panel.rows):
        job.grads.add_to_bias(Query(task.batch, row.head, row.query), keys, scratch.bias + r * step)
        advance(job, task, &row)


cdef void store_grad_q(Job job, const Task* task, int p, Scratch* scratch) noexcept nogil:
    cdef const Panel* panel = &scratch.panels[p].q
    cdef const float* rows = job.products.unpack(panel, job.dim, scratch.spare)
    cdef Row row = locate(job, task, task.first_row + p * job.width)
    cdef int r
    for r in range(panel.rows):
        job.kernels.store_row(rows + r * job.padded_dim, job.dim, job.scale, job.grads.q.format,
                              query_row(job, &job.grads.q, task.batch, row.head, row.query))
        advance(job, task, &row)


cdef int narrow(Job job, name) except -1:
    """Round a finished gradient to its 16-bit dtype, many times faster than NumPy would."""
    wide = job.grads.arrays[name]
    job.grads.arrays[name] = narrowed = np.empty_like(wide, job.problem.gradient_dtypes[name])
    cdef Tensor source, target
    describe(&source, wide)
    describe(&target, narrowed)
    cdef Py_ssize_t whole = wide.size // job.kernels.lanes * job.kernels.lanes
    job.kernels.store_row(<float*>source.data, whole, 1, target.format, target.data)
    with np.errstate(over="ignore"):  # both lie in memory in the same order, with no gaps
        narrowed.ravel("K")[whole:] = wide.ravel("K")[whole:]
    return 0


# Preparing a panel.


cdef int start_panel(Job job, const Task* task, int p, Scratch* scratch,
                     Seat* seat) except -1 nogil:
    cdef BackwardPanel* panel = &scratch.panels[p]
    cdef Py_ssize_t first_row = task.first_row + p * job.width
    load_rows(job, task, p, scratch)
    start_softmax(job, task, &panel.q, first_row)

    cdef Row row = locate(job, task, first_row)
    cdef Query queries[MAX_WIDTH]
    cdef float lse[MAX_WIDTH]
    cdef bint any_is_large = False
    cdef int r
    for r in range(panel.q.rows):
        queries[r] = Query(task.batch, row.head, row.query)
        lse[r] = job.grads.given(job, &job.grads.lse, queries[r])
        any_is_large |= job.grads.is_large(lse[r])
        advance(job, task, &row)
    if any_is_large:
        softmax_again(job, task, p, scratch, seat)

    # The lanes past the last row are computed, and never stored or summed.
    for r in range(panel.q.width):
        panel.q.correction[r] = panel.grad_out.scale[r] = 1
        panel.shift[r] = panel.log_sum[r] = 0
    cdef Softmax softmax
    for r in range(panel.q.rows):
        if job.grads.is_empty(job, queries[r], lse[r]):  # its weights are 0, but 0 * NaN is not
            memset(panel.q_rows + r * job.padded_dim, 0, job.dim * sizeof(float))
            memset(panel.grad_out_rows + r * job.padded_v_dim, 0, job.v_dim * sizeof(float))
            panel.delta[r] = 0
        panel.delta[r] -= job.grads.given(job, &job.grads.grad_lse, queries[r])
        softmax = job.grads.softmax(lse[r], panel.q.row_max[r], panel.q.row_sum[r])
        panel.shift[r], panel.log_sum[r] = softmax.shift, softmax.log_sum
        job.grads.store_sink(job, queries[r], softmax, panel.delta[r])
    return 0


cdef void load_rows(Job job, const Task* task, int p, Scratch* scratch) noexcept nogil:
    """Give a panel its memory, its rows of q and grad_out, and the sums of grad_out * out."""
    cdef BackwardPanel* panel = &scratch.panels[p]
    cdef Panel out
    out.rows = panel.grad_out.rows = panel.q.rows = min(job.width, task.rows - p * job.width)
    out.width = panel.grad_out.width = panel.q.width = round_up(out.rows, job.kernels.lanes)
    out.q = scratch.out
    panel.q.q = scratch.rows + p * job.panel_floats
    panel.grad_out.q = panel.q.q + job.width * job.padded_dim
    panel.grad_out_rows = panel.grad_out.q + job.width * job.padded_v_dim
    panel.q_rows = panel.grad_out_rows + job.width * job.padded_v_dim
    panel.q.acc = panel.q_rows + job.width * job.padded_dim
    memset(panel.q.acc, 0, out.width * job.padded_dim * sizeof(float))

    pack(job, task, p, &job.q, job.dim, &panel.q, panel.q_rows)
    pack(job, task, p, &job.grads.grad_out, job.v_dim, &panel.grad_out, panel.grad_out_rows)
    pack(job, task, p, &job.grads.out, job.v_dim, &out, scratch.spare)
    job.kernels.backward.delta(&panel.grad_out, out.q, job.v_dim, panel.delta)


cdef inline void pack(Job job, const Task* task, int p, const Tensor* tensor, Py_ssize_t dim,
                      Panel* panel, float* rows) noexcept nogil:
    """A panel's rows of a tensor in f32: as they are in `rows`, and transposed in `panel.q`."""
    cdef const char* addresses[2 * MAX_WIDTH]
    cdef Tile stored = panel_rows(job, task, tensor, job.bands[task.batch].q_start,
                                  task.first_row + p * job.width, panel.rows, Span(0, dim),
                                  addresses)
    job.products.pack(panel, &stored, rows)


cdef int softmax_again(Job job, const Task* task, int p, Scratch* scratch,
                       Seat* seat) except -1 nogil:
    """The forward's online softmax with no values, for a panel's row_max and row_sum."""
    cdef Panel* panel = &scratch.panels[p].q
    cdef Listing k_rows
    cdef Tile k
    cdef Span seen, keys = keys_for_rows(job, task, task.first_row + p * job.width, panel.rows)
    cdef Span tile = next_tile(job, keys.start, keys)
    while tile.start < keys.stop and keep_going(seat):
        k = fetch(job, task, &job.k, tile, keys, &k_rows, scratch.k)
        seen = find_logits(job, task, p, tile, &k, scratch)
        if seen.start < seen.stop:
            job.kernels.softmax(panel, seen.stop - seen.start, scratch.scores)
        tile = next_tile(job, tile.stop, keys)
    return 0
