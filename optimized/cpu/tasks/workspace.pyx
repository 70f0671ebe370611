"""The memory that the rung `cpu` works in: a few tiles for each thread, allocated once a call."""

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc

from attnladder.reference.core.memory import require_memory

cdef enum:
    USUAL_DIMS = 4096  # up to here, the tiles are too small to be worth checking


cdef class Job(Plan):
    """A plan, and the memory to carry it out in."""

    def __init__(self, problem, isa, block_kv, result):
        Plan.__init__(self, problem, isa, block_kv, result)
        if not self.unclaimed.load():
            return
        if max(self.dim, self.v_dim) > USUAL_DIMS:
            rows = (self.block_panels + 1) * self.width + self.block_kv
            shape = self.threads, rows, problem.dim + problem.v_dim
            require_memory("the scratch of the rung 'cpu'", shape, sizeof(float))

        cdef Scratch unused
        self.scratch_bytes = lay_out(self, &unused, 0)
        cdef size_t all_scratch = LINE + self.threads * self.scratch_bytes, size = all_scratch
        if self.splits > 1:
            size += partial_offset(self, self.batch, 0, 0, 0) * sizeof(float)
        self.memory = PyMem_RawMalloc(size)
        if not self.memory:
            raise MemoryError(f"the rung 'cpu' could not get {size} bytes of scratch")
        self.partials = <float*>(<char*>self.memory + all_scratch)

    def __dealloc__(self):
        PyMem_RawFree(self.memory)

    cdef Scratch scratch_for(self, int seat) noexcept nogil:
        cdef Scratch scratch
        lay_out(self, &scratch, round_up(<Py_ssize_t>self.memory, LINE) + seat * self.scratch_bytes)
        return scratch

    cdef float* partial(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query,
                        Py_ssize_t split) noexcept nogil:
        """Where a row waits for the other parts of its keys: row_max, row_sum, and then acc."""
        return self.partials + partial_offset(self, batch, head, query, split)


cdef inline Py_ssize_t partial_offset(Job job, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query,
                                      Py_ssize_t split) noexcept nogil:
    cdef Py_ssize_t row = (batch * job.heads + head) * job.queries + query
    return (row * job.splits + split) * (2 + job.padded_v_dim)


cdef size_t lay_out(Job job, Scratch* scratch, size_t cursor) noexcept nogil:
    """Place one thread's arrays from the address `cursor` on, and return where they end."""
    cdef Py_ssize_t rows = job.block_panels * job.width
    cdef Py_ssize_t keys = round_up(min(job.block_kv, job.longest), LINE // sizeof(float))
    cdef Py_ssize_t spare_columns = max(job.padded_dim, job.padded_v_dim)
    keys += LINE // sizeof(float)  # strips have gaps, and AMX reads on past the last key
    if job.bf16:  # AMX holds P as three bf16
        spare_columns += 3 * keys // 2
    scratch.panels = <Panel*>carve(&cursor, job.block_panels * sizeof(Panel) // sizeof(float))
    scratch.q = carve(&cursor, rows * job.padded_dim)
    scratch.acc = carve(&cursor, rows * job.padded_v_dim)
    scratch.scores = carve(&cursor, keys * job.width)
    scratch.bias = carve(&cursor, job.width * keys)
    scratch.k = carve(&cursor, keys * job.padded_dim)
    scratch.v = carve(&cursor, keys * job.padded_v_dim)
    scratch.spare = carve(&cursor, job.width * spare_columns)
    return cursor
