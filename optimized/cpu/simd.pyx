"""Rung `cpu`: SIMD microkernels and threads.

It adds three things to `cython-tiled`. Each step on a tile is a microkernel from kernels/, which
keeps its sums in vector registers and takes a panel of rows at once. Heads that share K and V share
each tile too. And the work is cut into tasks for a pool of threads, which is the job of tasks/.

A panel is the queries that one microkernel call takes, and a task is some panels against some keys.
Start at `attend`, which is the loop over tiles, and `fold_tile`, which is one step of it.
"""

from libc.math cimport INFINITY, expf, logf
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset

from attnladder.optimized.cpu.call cimport (
    F32, Band, Span, Tensor, address, keys_for, overlap, query_row
)
from attnladder.optimized.cpu.isa cimport MAX_BLOCK_KV, MAX_WIDTH, PREFETCH_KEYS, Panel, Tile
from attnladder.optimized.cpu.tasks.plan cimport Task
from attnladder.optimized.cpu.tasks.pool cimport Seat, keep_going, run_in_parallel, run_on_team
from attnladder.optimized.cpu.tasks.workspace cimport Job, Scratch, round_up

from attnladder.reference.core.rung import USUAL_OPTIONS, Rung

cdef enum:
    STREAMS = 4  # see list_rows


def cpu(problem, *, isa=None, block_kv=None, uintptr_t team=0):
    """`isa` names an instruction set other than the fastest, and `block_kv` another tile size.

    `team` is for a short call between another library's ops: see `run_on_team`.
    """
    cdef Job job = Job(problem, isa, block_kv)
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
    cdef const char* k_rows[2 * MAX_BLOCK_KV]
    cdef const char* v_rows[2 * MAX_BLOCK_KV]
    cdef Tile k, v
    cdef int p
    for p in range(task.panels):
        start_panel(job, task, p, scratch)

    # Tiles outside `keys` are never read. They end on multiples of block_kv, however rows are
    # shared out, so the result does not depend on which thread took what.
    cdef Span keys = overlap(task.keys, keys_for_rows(job, task, task.first_row, task.rows))
    cdef Span tile = Span(keys.start, keys.start)
    while tile.stop < keys.stop and keep_going(seat):
        tile = Span(tile.stop, min(round_up(tile.stop + 1, job.block_kv), keys.stop))
        k = fetch(job, task, &job.k, job.heads_per_k, job.dim, tile, keys, k_rows, scratch.k)
        v = fetch(job, task, &job.v, job.heads_per_v, job.v_dim, tile, keys, v_rows, scratch.v)
        for p in range(task.panels):
            fold_tile(job, task, p, tile, k, v, scratch)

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
    cdef bint dense = job.bias.data or job.mask.data
    if count == 0:
        return
    if dense and not load_bias(job, task, first_row, panel.rows, seen, scratch.bias):
        return
    trim(&k, seen.start - tile.start, count)
    trim(&v, seen.start - tile.start, count)

    job.products.scores(panel, &k, scratch.scores)
    if job.softcap:
        job.kernels.cap(panel, job.softcap, count, scratch.scores)
    if dense:
        job.products.add_bias(panel, scratch.bias, count, scratch.scores)

    # Only a tile that one of the band's two edges crosses needs masking. The edges are counted
    # here from the panel's first query and the first key that it sees, so that they fit an int.
    cdef Band band = job.bands[task.batch]
    cdef Py_ssize_t origin = seen.start - first_row // job.group
    cdef int lowest = max(band.lowest - origin, -MAX_WIDTH)
    cdef int highest = min(band.highest - origin, count)
    cdef int last_query = (first_row % job.group + panel.rows - 1) // job.group
    if lowest > -last_query or highest < count - 1:
        job.kernels.hide(panel, lowest, highest, count, scratch.scores)

    job.kernels.softmax(panel, count, scratch.scores)
    job.products.accumulate(panel, &v, scratch.scores, scratch.spare)


# Reading the operands.


cdef struct Row:
    Py_ssize_t head, query


cdef inline Row locate(Job job, const Task* task, Py_ssize_t row) noexcept nogil:
    """The head and the query of a group's row. tasks/plan.pyx has the picture."""
    return Row(task.first_head + row % job.group, row // job.group)


cdef inline void advance(Job job, const Task* task, Row* row) noexcept nogil:
    row.head += 1
    if row.head == task.first_head + job.group:
        row.head, row.query = task.first_head, row.query + 1


cdef inline Span keys_for_rows(Job job, const Task* task, Py_ssize_t first,
                               Py_ssize_t count) noexcept nogil:
    return keys_for(job.bands[task.batch], first // job.group, (first + count - 1) // job.group)


cdef inline void trim(Tile* tile, Py_ssize_t skipped, int count) noexcept nogil:
    """Keep `count` of the tile's rows, after the first `skipped`."""
    tile.rows += skipped
    tile.ahead += skipped
    tile.count = count


cdef Tile fetch(Job job, const Task* task, const Tensor* cache, Py_ssize_t group_size,
                Py_ssize_t dim, Span tile, Span keys, const char** rows,
                float* copy) noexcept nogil:
    """A tile of K or V: in place if the microkernels can read it there, or else as a copy."""
    cdef Py_ssize_t j, count = tile.stop - tile.start, head = task.first_head // group_size
    cdef int streams = STREAMS if job.decodes and in_any_order(job, task, tile) else 1
    list_rows(job, cache, task.batch, head, tile, streams, count, rows)

    # The list runs on into the next tile, for the microkernels to prefetch. Decode looks a few keys
    # ahead. Prefill takes long enough over a tile to fetch all of the next.
    cdef Py_ssize_t lead = count
    if job.decodes:
        lead = min(count, PREFETCH_KEYS if cache.format == F32 else 2 * PREFETCH_KEYS)
    cdef Span following = Span(tile.stop, tile.stop + count)
    list_rows(job, cache, task.batch, head, following if following.stop <= keys.stop else tile,
              streams, lead, rows + count)
    cdef Tile stored = Tile(rows, rows + lead, count, dim, cache.stride[3], cache.format)
    if reads_in_place(job, cache, dim):
        return stored

    stored.ahead = rows + min(lead, PREFETCH_KEYS)
    job.kernels.widen(&stored, copy)
    cdef Py_ssize_t padded_dim = round_up(dim, job.kernels.lanes)
    for j in range(count):
        rows[j] = <const char*>(copy + j * padded_dim)
    return Tile(rows, rows + lead, count, padded_dim if job.decodes else dim, sizeof(float), F32)


cdef inline bint reads_in_place(Job job, const Tensor* cache, Py_ssize_t dim) noexcept nogil:
    if cache.stride[3] != cache.itemsize:
        return False
    if job.decodes:
        return dim % job.kernels.lanes == 0
    # Prefill reuses a tile, and rows that lie far apart would evict one another from the cache.
    return cache.format == F32 and cache.stride[2] == dim * 4 and not job.page_table.data


cdef inline bint in_any_order(Job job, const Task* task, Span tile) noexcept nogil:
    """Whether every query sees the whole tile alike. Then the order of its keys does not matter."""
    cdef Band band = job.bands[task.batch]
    return (not job.bias.data and not job.mask.data and (tile.stop - tile.start) % STREAMS == 0
            and band.q_len - 1 + band.lowest <= tile.start and tile.stop - 1 <= band.highest)


cdef inline void list_rows(Job job, const Tensor* cache, Py_ssize_t batch, Py_ssize_t head,
                           Span tile, int streams, Py_ssize_t count,
                           const char** rows) noexcept nogil:
    """The addresses of `count` rows of a tile, taken in turn from `streams` equal parts of it.

    A processor fetches four streams from memory faster than it does one.
    """
    cdef Py_ssize_t j, stream, key, slot, page, run, listed, stride = cache.stride[2]
    cdef const char* row
    for stream in range(streams):
        key, listed = tile.start + stream * ((tile.stop - tile.start) // streams), 0
        while listed < count // streams:
            # A contiguous cache has one page for each batch.
            page, slot = batch, job.bands[batch].kv_start + key
            if job.page_table.data:
                page = (<int64_t*>address(&job.page_table, batch, key // job.page_size, 0))[0]
                slot = key % job.page_size
            row = address(cache, page, head, slot)
            run = min(job.page_size - slot, count // streams - listed)
            for j in range(run):
                rows[(listed + j) * streams + stream] = row + j * stride
            key, listed = key + run, listed + run


cdef Tile panel_rows(Job job, const Task* task, const Tensor* tensor, Py_ssize_t start,
                     Py_ssize_t first_row, int count, Span columns,
                     const char** rows) noexcept nogil:
    """A panel's rows of Q, the bias or the mask, in which the sequence begins at the row `start`.

    The columns that follow are prefetched.
    """
    cdef Py_ssize_t r, step = tensor.stride[3], dim = columns.stop - columns.start
    cdef Row row = locate(job, task, first_row)
    for r in range(count):
        rows[r] = address(tensor, task.batch, row.head, start + row.query) + columns.start * step
        rows[count + r] = rows[r] + dim * step
        advance(job, task, &row)
    return Tile(rows, rows + count, count, dim, step, tensor.format)


cdef bint load_bias(Job job, const Task* task, Py_ssize_t first_row, int count, Span keys,
                    float* merged) noexcept nogil:
    """The dense bias and mask as one bias. False if they hide the whole tile from this panel."""
    cdef const char* bias_rows[2 * MAX_WIDTH]
    cdef const char* mask_rows[2 * MAX_WIDTH]
    cdef Tile bias, mask
    if job.bias.data:
        bias = panel_rows(job, task, &job.bias, 0, first_row, count, keys, bias_rows)
    if job.mask.data:
        mask = panel_rows(job, task, &job.mask, 0, first_row, count, keys, mask_rows)
    return job.kernels.load_bias(&bias if job.bias.data else NULL, &mask if job.mask.data else NULL,
                                 count, keys.stop - keys.start, merged)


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

    cdef Row row = locate(job, task, first_row)
    cdef Py_ssize_t lane, first_query = row.query
    for lane in range(panel.width):  # the lanes past the last row are computed, and never stored
        panel.scale[lane] = job.score_scale(task.batch, row.head)
        # A sink is a key that comes first and has no value.
        panel.row_max[lane] = job.sink(row.head) if task.split == 0 else -INFINITY
        panel.row_sum[lane] = 1 if panel.row_max[lane] > -INFINITY else 0
        panel.diagonal[lane] = first_query - row.query
        advance(job, task, &row)
    for lane in range(panel.width, job.kernels.lanes):  # a decode panel's rows, for the next key
        panel.scale[lane] = panel.scale[lane - panel.width]
        panel.row_max[lane] = panel.row_max[lane - panel.width]
        panel.row_sum[lane] = panel.row_sum[lane - panel.width]
        panel.diagonal[lane] = panel.diagonal[lane - panel.width] + 1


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


RUNG = Rung(
    name="cpu",
    adds="SIMD microkernels and threads",
    below="cython-tiled",
    run=cpu,
    options=USUAL_OPTIONS,
    where=lambda: "CPU",
)
