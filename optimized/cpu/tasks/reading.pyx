"""How a task of the rung `cpu` reads its operands and its band, in either pass."""

from libc.math cimport INFINITY, fabsf
from libc.stdint cimport int64_t

from attnladder.optimized.cpu.call cimport BF16, F32, Band, address, apply_scales, key_at
from attnladder.optimized.cpu.isa cimport (
    MAX_WIDTH, PREFETCH_KEYS, PREFETCH_WAVE, WHOLE_ROW, decodes_blocks
)
from attnladder.optimized.cpu.tasks.workspace cimport round_up

cdef enum:
    STREAMS = 4  # see list_rows
    STRIP_PANELS = 3  # from so many panels on, V is worth copying into strips


cdef Tile fetch(Plan job, const Task* task, const Tensor* cache, Span tile, Span keys,
                Listing* listing, float* copy) noexcept nogil:
    """A tile of K or V: in place if the microkernels can read it there, or else as a copy."""
    cdef bint is_k = cache == &job.k
    cdef const Tensor* scales = &job.k_scales if is_k else &job.v_scales
    cdef Py_ssize_t dim = job.dim if is_k else job.v_dim
    cdef Py_ssize_t block = job.k_block if is_k else job.v_block
    cdef Py_ssize_t head = task.first_head // (job.heads_per_k if is_k else job.heads_per_v)
    cdef Py_ssize_t j, count = tile.stop - tile.start
    cdef const char** rows = listing.rows
    cdef int streams = STREAMS if job.decodes and in_any_order(job, task, tile) else 1
    list_rows(job, task, cache, head, tile, streams, count, rows)

    # The list runs on into the next tile, for the microkernels to prefetch. Decode looks a few keys
    # ahead. Prefill takes long enough over a tile to fetch all of the next.
    cdef Py_ssize_t lead = count
    if job.decodes:
        lead = min(count, PREFETCH_KEYS * (1 if cache.format == F32 else 2) + PREFETCH_WAVE)
    cdef Span following = Span(tile.stop, tile.stop + count)
    list_rows(job, task, cache, head, following if following.stop <= keys.stop else tile,
              streams, lead, rows + count)
    cdef Tile stored = Tile(rows, rows + lead, count, dim, cache.stride[3], cache.format,
                            NULL, 0, 0)

    if scales.data:
        list_rows(job, task, scales, head, tile, streams, count, listing.scales)
        stored.block_bits = bits_of_block(job, scales, block, dim)
    if stored.block_bits:
        stored.scales = listing.scales
    cdef bint in_strips = job.is_forward_prefill and not is_k and task.panels >= STRIP_PANELS
    if not in_strips and reads_in_place(job, task, cache, dim, scales.data != NULL, &stored):
        if streams == STREAMS and arrives_unasked(job, task, cache, dim):
            stored.ahead = NULL
        return stored
    if job.bf16 and is_k:
        job.bf16.arrange_k(&stored, copy)
        return stored
    if job.bf16 and job.bf16.arrange_v and cache.format == BF16 and not scales.data:
        if job.bf16.arrange_v(&stored, copy):
            return stored

    stored.ahead = rows + min(lead, PREFETCH_KEYS)
    if in_strips and (stored.scales or not scales.data):
        job.kernels.widen_strips(&stored, copy)
        return Tile(rows, rows + lead, count, dim, sizeof(float), F32, NULL, 0, stored.strip_step)
    job.kernels.widen(&stored, copy)
    cdef Py_ssize_t padded_dim = round_up(dim, job.kernels.lanes)
    for j in range(count):
        rows[j] = <const char*>(copy + j * padded_dim)
        if scales.data and not stored.scales:
            apply_scales(scales, listing.scales[j], block, dim, copy + j * padded_dim)
    dim = padded_dim if job.decodes else dim
    return Tile(rows, rows + lead, count, dim, sizeof(float), F32, NULL, 0, 0)


cdef inline int bits_of_block(Plan job, const Tensor* scales, Py_ssize_t block,
                              Py_ssize_t dim) noexcept nogil:
    """The `block_bits` of a tile, or 0 if the microkernels cannot apply these scales."""
    cdef int bits = 0
    if scales.format != F32 or block == dim:
        return WHOLE_ROW if scales.format == F32 else 0
    while (<Py_ssize_t>1 << bits) < block:
        bits += 1
    cdef bint is_plain = block == <Py_ssize_t>1 << bits and scales.stride[3] == sizeof(float)
    return bits if is_plain and block >= job.kernels.lanes else 0


cdef inline bint reads_in_place(Plan job, const Task* task, const Tensor* cache, Py_ssize_t dim,
                                bint has_scales, const Tile* tile) noexcept nogil:
    if cache.stride[3] != cache.itemsize:
        return False
    if job.decodes:
        return dim % job.kernels.lanes == 0 and (not has_scales or decode_scales(cache, tile))
    # Prefill reuses a tile, and rows that lie far apart would evict one another from the cache.
    cdef bint is_scattered = job.page_table.data != NULL or task.chosen != NULL
    cdef bint are_close = dim * 4 <= cache.stride[2] < dim * 8  # as V's are in a latent cache
    return cache.format == F32 and are_close and not is_scattered and not has_scales


cdef inline bint arrives_unasked(Plan job, const Task* task, const Tensor* cache,
                                 Py_ssize_t dim) noexcept nogil:
    """Whether decode is faster if it leaves the prefetching of its streams to the processor.

    They must be unbroken for a while, and read with little arithmetic between their rows.
    """
    cdef bint is_unbroken = cache.stride[2] == dim * cache.itemsize and job.page_size >= 16
    return job.kernels.follows_streams and is_unbroken and cache.format == F32 and task.rows <= 4


cdef inline bint decode_scales(const Tensor* cache, const Tile* tile) noexcept nogil:
    """Whether the decode kernels can apply a tile's scales themselves."""
    if tile.block_bits != WHOLE_ROW:
        return tile.block_bits != 0 and decodes_blocks(cache.format)
    # A row's scale goes on its scores or probs. With a wider format or an extreme scale, those
    # could leave f32's range where the scaled elements do not.
    cdef float size
    cdef int j
    for j in range(tile.count):
        size = fabsf((<const float*>tile.scales[j])[0])
        if size > 1e20 or 0 < size < 1e-20:
            return False
    return cache.itemsize == 1


cdef inline bint in_any_order(Plan job, const Task* task, Span tile) noexcept nogil:
    """Whether every query sees the whole tile alike. Then the order of its keys does not matter."""
    cdef Band band = job.bands[task.batch]
    if job.bias.data or job.mask.data or job.alibi.data or task.chosen:
        return False
    return ((tile.stop - tile.start) % STREAMS == 0
            and band.q_len - 1 + band.lowest <= tile.start and tile.stop - 1 <= band.highest)


cdef inline void list_rows(Plan job, const Task* task, const Tensor* cache, Py_ssize_t head,
                           Span tile, int streams, Py_ssize_t count,
                           const char** rows) noexcept nogil:
    """The addresses of `count` rows of a tile, taken in turn from `streams` equal parts of it.

    A processor fetches four streams from memory faster than it does one.
    """
    cdef Py_ssize_t j, stream, step, key, slot, page, run, listed
    cdef Py_ssize_t batch = task.batch, stride = cache.stride[2]
    cdef const char* row
    for stream in range(streams):
        step, listed = tile.start + stream * ((tile.stop - tile.start) // streams), 0
        while listed < count // streams:
            key = key_at(task.chosen, step)
            # A contiguous cache has one page for each batch.
            page, slot = batch, job.bands[batch].kv_start + key
            if job.page_table.data:
                page = (<int64_t*>address(&job.page_table, batch, key // job.page_size, 0))[0]
                slot = key % job.page_size
            row = address(cache, page, head, slot)
            run = 1 if task.chosen else min(job.page_size - slot, count // streams - listed)
            for j in range(run):
                rows[(listed + j) * streams + stream] = row + j * stride
            step, listed = step + run, listed + run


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
    return Tile(rows, rows + count, count, dim, step, tensor.format, NULL, 0, 0)


cdef bint load_bias(Plan job, const Task* task, Py_ssize_t first_row, int count, Span keys,
                    float* merged) noexcept nogil:
    """The dense bias and mask as one bias. False if they hide the whole tile from this panel."""
    cdef const char* bias_rows[2 * MAX_WIDTH]
    cdef const char* mask_rows[2 * MAX_WIDTH]
    cdef Tile bias, mask
    if task.chosen:
        gather_bias(job, task, first_row, count, keys, merged)
        return True
    if job.bias.data:
        bias = panel_rows(job, task, &job.bias, 0, first_row, count, keys, bias_rows)
    if job.mask.data:
        mask = panel_rows(job, task, &job.mask, 0, first_row, count, keys, mask_rows)
    return job.kernels.load_bias(&bias if job.bias.data else NULL, &mask if job.mask.data else NULL,
                                 count, keys.stop - keys.start, merged)


cdef void gather_bias(Plan job, const Task* task, Py_ssize_t first_row, int count, Span steps,
                      float* merged) noexcept nogil:
    """The same for a list of keys, one at a time: it is the logit of a score of 0."""
    cdef Py_ssize_t r, j, keys = steps.stop - steps.start
    cdef Row row = locate(job, task, first_row)
    for r in range(count):
        for j in range(keys):
            merged[j] = job.logit(0, task.batch, row.head, row.query, task.chosen[steps.start + j])
        merged += round_up(keys, job.kernels.lanes)
        advance(job, task, &row)


cdef void add_alibi(Plan job, const Task* task, const Panel* panel, Py_ssize_t first_row,
                    Span seen, float* scores) noexcept nogil:
    cdef Py_ssize_t position = first_row // job.group + job.bands[task.batch].past_len
    if job.alibi.data:
        job.kernels.add_alibi(panel, seen.start - position, seen.stop - seen.start, scores)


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
        panel.slope[lane] = job.slope(task.batch, row.head)
        # A sink is a key that comes first and has no value.
        panel.row_max[lane] = job.sink(row.head) if task.split == 0 else -INFINITY
        panel.row_sum[lane] = 1 if panel.row_max[lane] > -INFINITY else 0
        panel.diagonal[lane] = first_query - row.query
        advance(job, task, &row)
    for lane in range(panel.width, job.kernels.lanes):  # a decode panel's rows, for the next key
        panel.scale[lane] = panel.scale[lane - panel.width]
        panel.slope[lane] = panel.slope[lane - panel.width]
        panel.row_max[lane] = panel.row_max[lane - panel.width]
        panel.row_sum[lane] = panel.row_sum[lane - panel.width]
        panel.diagonal[lane] = panel.diagonal[lane - panel.width] + 1
