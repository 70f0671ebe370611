from attnladder.optimized.cpu.call cimport Span, Tensor, keys_for
from attnladder.optimized.cpu.isa cimport MAX_BLOCK_KV, Panel, Tile
from attnladder.optimized.cpu.tasks.plan cimport Plan, Task


cdef struct Row:
    Py_ssize_t head, query


cdef struct Listing:  # room for the addresses of a tile's rows, then of the next tile's
    const char* rows[2 * MAX_BLOCK_KV]
    const char* scales[MAX_BLOCK_KV]


cdef inline Row locate(Plan job, const Task* task, Py_ssize_t row) noexcept nogil:
    """The head and the query of a group's row. tasks/plan.pyx has the picture."""
    return Row(task.first_head + row % job.group, row // job.group)


cdef inline void advance(Plan job, const Task* task, Row* row) noexcept nogil:
    row.head += 1
    if row.head == task.first_head + job.group:
        row.head, row.query = task.first_head, row.query + 1


cdef inline Span keys_for_rows(Plan job, const Task* task, Py_ssize_t first,
                               Py_ssize_t count) noexcept nogil:
    if task.chosen:
        return task.keys
    return keys_for(job.bands[task.batch], first // job.group, (first + count - 1) // job.group)


cdef inline void trim(Tile* tile, Py_ssize_t skipped, int count) noexcept nogil:
    """Keep `count` of the tile's rows, after the first `skipped`."""
    tile.rows += skipped
    if tile.ahead:
        tile.ahead += skipped
    if tile.scales:
        tile.scales += skipped
    tile.count = count


cdef inline Span next_tile(Plan job, Py_ssize_t start, Span keys) noexcept nogil:
    """Tiles end on multiples of block_kv, so that no result depends on how rows are shared."""
    return Span(start, min((start // job.block_kv + 1) * job.block_kv, keys.stop))


cdef Tile fetch(Plan job, const Task* task, const Tensor* cache, Span tile, Span keys,
                Listing* listing, float* copy) noexcept nogil
cdef Tile panel_rows(Plan job, const Task* task, const Tensor* tensor, Py_ssize_t start,
                     Py_ssize_t first_row, int count, Span columns,
                     const char** rows) noexcept nogil
cdef bint load_bias(Plan job, const Task* task, Py_ssize_t first_row, int count, Span keys,
                    float* merged) noexcept nogil
cdef void add_alibi(Plan job, const Task* task, const Panel* panel, Py_ssize_t first_row,
                    Span seen, float* scores) noexcept nogil
cdef void hide_edges(Plan job, const Task* task, const Panel* panel, Py_ssize_t first_row,
                     Span seen, float* scores) noexcept nogil
cdef void start_softmax(Plan job, const Task* task, Panel* panel,
                        Py_ssize_t first_row) noexcept nogil
