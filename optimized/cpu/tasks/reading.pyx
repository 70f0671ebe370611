"""How a task of the rung `cpu` reads its operands and its band, in either pass."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from attnladder.optimized.cpu.call cimport F32, Band, address
from attnladder.optimized.cpu.isa cimport MAX_WIDTH, PREFETCH_KEYS
from attnladder.optimized.cpu.tasks.workspace cimport round_up

cdef enum:
    STREAMS = 4  # see list_rows


cdef Tile fetch(Plan job, const Task* task, const Tensor* cache, Py_ssize_t group_size,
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


cdef inline bint reads_in_place(Plan job, const Tensor* cache, Py_ssize_t dim) noexcept nogil:
    if cache.stride[3] != cache.itemsize:
        return False
    if job.decodes:
        return dim % job.kernels.lanes == 0
    # Prefill reuses a tile, and rows that lie far apart would evict one another from the cache.
    return cache.format == F32 and cache.stride[2] == dim * 4 and not job.page_table.data


cdef inline bint in_any_order(Plan job, const Task* task, Span tile) noexcept nogil:
    """Whether every query sees the whole tile alike. Then the order of its keys does not matter."""
    cdef Band band = job.bands[task.batch]
    return (not job.bias.data and not job.mask.data and (tile.stop - tile.start) % STREAMS == 0
            and band.q_len - 1 + band.lowest <= tile.start and tile.stop - 1 <= band.highest)


cdef inline void list_rows(Plan job, const Tensor* cache, Py_ssize_t batch, Py_ssize_t head,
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


cdef Tile panel_rows(Plan job, const Task* task, const Tensor* tensor, Py_ssize_t start,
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


cdef bint load_bias(Plan job, const Task* task, Py_ssize_t first_row, int count, Span keys,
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


cdef void hide_edges(Plan job, const Task* task, const Panel* panel, Py_ssize_t first_row,
                     Span seen, float* scores) noexcept nogil:
    """Mask the scores of the keys `seen`, if one of the band's two edges crosses them."""
    # The edges are counted here from the panel's first query and key, so that they fit an int.
    cdef int count = seen.stop - seen.start
    cdef Band band = job.bands[task.batch]
    cdef Py_ssize_t origin = seen.start - first_row // job.group
    cdef int lowest = max(band.lowest - origin, -MAX_WIDTH)
    cdef int highest = min(band.highest - origin, count)
    cdef int last_query = (first_row % job.group + panel.rows - 1) // job.group
    if lowest > -last_query or highest < count - 1:
        job.kernels.hide(panel, lowest, highest, count, scores)


cdef void start_softmax(Plan job, const Task* task, Panel* panel,
                        Py_ssize_t first_row) noexcept nogil:
    """Give each lane of a panel its scale, its place in the band, and the sums of no keys."""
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
