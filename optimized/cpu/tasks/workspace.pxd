from attnladder.optimized.cpu.isa cimport Panel
from attnladder.optimized.cpu.tasks.plan cimport Plan

cdef enum:
    LINE = 64  # bytes in a cache line, and in the widest vector


cdef struct Scratch:  # one thread's
    Panel* panels
    float* q  # room for every panel's, as is acc
    float* acc
    float* k  # a tile, where it cannot be read in place
    float* v
    float* scores  # (block_kv, width)
    float* bias  # (width, block_kv)
    float* spare  # a panel's rows on their way in or out


cdef class Job(Plan):
    cdef void* memory
    cdef size_t scratch_bytes
    cdef float* partials

    cdef Scratch scratch_for(self, int seat) noexcept nogil
    cdef float* partial(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query,
                        Py_ssize_t split) noexcept nogil


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t multiple) noexcept nogil:
    return (count + multiple - 1) // multiple * multiple


cdef inline float* carve(size_t* cursor, Py_ssize_t floats) noexcept nogil:
    cdef float* array = <float*>cursor[0]
    cursor[0] += round_up(floats * sizeof(float), LINE)
    return array
