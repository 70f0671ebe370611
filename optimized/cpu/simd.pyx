"""Rung `cpu`: SIMD microkernels and threads.

It adds three things to `cython-tiled`. Each step on a tile is a microkernel from kernels/, which
keeps its sums in vector registers and takes a panel of rows at once. Heads that share K and V share
each tile too. And the work is cut into tasks for a pool of threads, which is the job of tasks/.

A panel is the queries that one microkernel call takes, and a task is some panels against some keys.
Start at `attend`, which is the loop over tiles, and `fold_tile`, which is one step of it.
"""

from libc.math cimport INFINITY, expf, logf
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from attnladder.optimized.cpu.call cimport Span, overlap, query_row
from attnladder.optimized.cpu.isa cimport MAX_WIDTH, PREFETCH_WAVE, Panel, Tile
from attnladder.optimized.cpu.tasks.plan cimport Task, by_kind_of_panel
from attnladder.optimized.cpu.tasks.pool cimport Seat, keep_going, run_in_parallel, run_on_team
from attnladder.optimized.cpu.tasks.reading cimport (
    Listing, Row, add_alibi, advance, fetch, hide_edges, keys_for_rows, load_bias, locate,
    next_tile, panel_rows, start_softmax, trim
)
from attnladder.optimized.cpu.tasks.workspace cimport Job, Scratch, round_up

from attnladder.reference.core.rung import GENERAL_FORMATS, GENERAL_OPTIONS, Backward, Rung


def cpu(problem, *, isa=None, block_kv=None, uintptr_t team=0):
    """`isa` names an instruction set other than the fastest, and `block_kv` another tile size.

    `team` is for a short call between another library's ops: see `run_on_team`.
    """
    cdef Job job = None
    for part in by_kind_of_panel(problem):
        job = Job(part, isa, block_kv, None if job is None else job.result)
        with nogil:
            if team and job.threads > 1:
                run_on_team(team, take_tasks, <void*>job, job.threads)
            else:
                run_in_parallel(take_tasks, <void*>job, job.threads)
            if job.splits > 1:
                merge_splits(job)
    return job.finished()


cdef int take_tasks(void* job, Seat* seat) except -1 nogil:
    cdef Scratch scratch = (<Job>job).scratch_for(seat.index)
    cdef Task task
    while keep_going(seat) and (<Job>job).next_task(&task):
        if task.rows:
            attend(<Job>job, &task, &scratch, seat)
    return 0


cdef int attend(Job job, const Task* task, Scratch* scratch, Seat* seat) except -1 nogil:
    cdef Listing k_rows, v_rows
    cdef Tile k, v
    cdef int p
    for p in range(task.panels):
        start_panel(job, task, p, scratch)

    # Tiles outside `keys` are never read.
    cdef Span keys = overlap(task.keys, keys_for_rows(job, task, task.first_row, task.rows))
    cdef Span tile = next_tile(job, keys.start, keys)
    while tile.start < keys.stop and keep_going(seat):
        k = fetch(job, task, &job.k, tile, keys, &k_rows, scratch.k)
        v = fetch(job, task, &job.v, tile, keys, &v_rows, scratch.v)
        for p in range(task.panels):
            fold_tile(job, task, p, tile, k, v, scratch)
        tile = next_tile(job, tile.stop, keys)

    for p in range(task.panels):
        finish_panel(job, task, p, scratch)
    return 0


cdef inline void fold_tile(Job job, const Task* task, int p, Span tile, Tile k, Tile v,
                           Scratch* scratch) noexcept nogil:
    """Bring one tile into the running softmax of the task's panel `p`."""
    cdef Panel* panel = &scratch.panels[p]
    cdef Py_ssize_t first_row = task.first_row + p * job.width
    cdef Span seen = overlap(tile, keys_for_rows(job, task, first_row, panel.rows))
    cdef int count = seen.stop - seen.start
    cdef bint dense = job.bias.data or job.mask.data or (task.chosen and job.alibi.data)
    if count == 0:
        return
    if dense and not load_bias(job, task, first_row, panel.rows, seen, scratch.bias):
        return
    trim(&k, seen.start - tile.start, count)
    trim(&v, seen.start - tile.start, count)
    if job.decodes and (p > 0 or count < PREFETCH_WAVE):  # one panel prefetches, in whole waves
        k.ahead = v.ahead = NULL

    job.products.scores(panel, &k, scratch.scores)
    if job.softcap:
        job.kernels.cap(panel, job.softcap, count, scratch.scores)
    if dense:
        job.products.add_bias(panel, scratch.bias, count, scratch.scores)
    if not task.chosen:  # a list lies within the band, and has its ALiBi in the dense bias
        add_alibi(job, task, panel, first_row, seen, scratch.scores)
        hide_edges(job, task, panel, first_row, seen, scratch.scores)

    job.kernels.softmax(panel, count, scratch.scores)
    job.products.accumulate(panel, &v, scratch.scores, scratch.spare)


# The two ends of a panel's life.


cdef void start_panel(Job job, const Task* task, int p, Scratch* scratch) noexcept nogil:
    cdef Panel* panel = &scratch.panels[p]
    cdef Py_ssize_t first_row = task.first_row + p * job.width
    panel.rows = min(job.width, task.rows - p * job.width)
    panel.width = round_up(panel.rows, job.width // 2 if job.decodes else job.kernels.lanes)
    panel.q = scratch.q + p * job.width * job.padded_dim
    panel.acc = scratch.acc + p * job.width * job.padded_v_dim
    memset(panel.acc, 0, panel.width * job.padded_v_dim * sizeof(float))

    cdef const char* q_rows[2 * MAX_WIDTH]
    cdef Tile q = panel_rows(job, task, &job.q, job.bands[task.batch].q_start, first_row,
                             panel.rows, Span(0, job.dim), q_rows)
    job.products.pack(panel, &q, scratch.spare)
    start_softmax(job, task, panel, first_row)


cdef void finish_panel(Job job, const Task* task, int p, Scratch* scratch) noexcept nogil:
    cdef const Panel* panel = &scratch.panels[p]
    cdef const float* acc = job.products.unpack(panel, job.v_dim, scratch.spare)
    cdef Row row = locate(job, task, task.first_row + p * job.width)
    cdef float* partial
    cdef int r
    for r in range(panel.rows):
        if job.splits == 1:
            store_row(job, task.batch, row, panel.row_max[r], panel.row_sum[r], acc)
        else:
            partial = job.partial(task.batch, row.head, row.query, task.split)
            partial[0], partial[1] = panel.row_max[r], panel.row_sum[r]
            memcpy(partial + 2, acc, job.padded_v_dim * sizeof(float))
        acc += job.padded_v_dim
        advance(job, task, &row)


cdef void merge_splits(Job job) noexcept nogil:
    cdef Py_ssize_t batch, head, query
    for batch in range(job.batch):
        for head in range(job.heads):
            for query in range(job.bands[batch].q_len):
                merge_row(job, batch, Row(head, query))


cdef void merge_row(Job job, Py_ssize_t batch, Row row) noexcept nogil:
    """The online softmax once more, with each part of the keys as a tile."""
    cdef float* merged = job.partial(batch, row.head, row.query, 0)
    cdef const float* part
    cdef float new_max, shift, correction, weight
    cdef Py_ssize_t split, i
    for split in range(1, job.splits):
        part = job.partial(batch, row.head, row.query, split)
        new_max = max(merged[0], part[0])
        shift = 0 if new_max == -INFINITY else new_max
        correction, weight = expf(merged[0] - shift), expf(part[0] - shift)
        merged[0] = new_max
        for i in range(1, 2 + job.v_dim):  # row_sum and acc alike
            merged[i] = merged[i] * correction + part[i] * weight
    store_row(job, batch, row, merged[0], merged[1], merged + 2)


cdef inline void store_row(Job job, Py_ssize_t batch, Row row, float row_max, float row_sum,
                           const float* acc) noexcept nogil:
    cdef float factor = job.value_scale(batch, row.head) / row_sum if row_sum else 0
    job.kernels.store_row(acc, job.v_dim, factor, job.out.format,
                          query_row(job, &job.out, batch, row.head, row.query))
    (<float*>query_row(job, &job.lse, batch, row.head, row.query))[0] = row_max + logf(row_sum)
    (<float*>query_row(job, &job.row_max, batch, row.head, row.query))[0] = row_max


def _backward(problem):
    # Imported here, so that inference loads none of it.
    from attnladder.optimized.cpu.backward.simd import cpu_backward

    return cpu_backward(problem)


RUNG = Rung(
    name="cpu",
    adds="SIMD microkernels and threads",
    below="cython-tiled",
    run=cpu,
    options=GENERAL_OPTIONS,
    formats=GENERAL_FORMATS,
    where=lambda: "CPU",
    backward=Backward(run=_backward),
)
