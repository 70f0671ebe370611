from libc.stdint cimport int64_t
from libcpp.atomic cimport atomic

from attnladder.optimized.cpu.call cimport Call, Span
from attnladder.optimized.cpu.isa cimport Bf16Kernels, Kernels, Products


cdef struct Task:  # some panels of one group, against one part of the keys
    Py_ssize_t batch, first_head, split
    Py_ssize_t first_row, rows
    int panels
    Span keys
    const int64_t* chosen  # with key_indices, its one query's list; `keys` are then steps in that


cdef class Plan(Call):
    cdef const Kernels* kernels
    cdef const Products* products
    cdef const Bf16Kernels* bf16  # NULL unless the products take bf16 as it is stored
    cdef bint decodes
    cdef bint is_forward_prefill
    cdef int threads, block_kv
    cdef int width, block_panels  # the most rows in a panel, and the most panels in a task
    cdef Py_ssize_t group, groups  # query heads in a group, and groups in a batch
    cdef Py_ssize_t rows, panels  # in a group
    cdef Py_ssize_t padded_dim, padded_v_dim  # whole vectors
    cdef Py_ssize_t splits
    cdef Py_ssize_t lists  # in a group: 1, or with key_indices one for each query
    cdef Py_ssize_t longest  # the most keys that any batch uses
    cdef atomic[Py_ssize_t] unclaimed  # counts panels: (batch, lists, groups, splits, panels)

    cdef int form_panels(self, isa, block_kv, bint may_decode) except -1
    cdef int count_threads(self, requested, double forward_passes) except -1
    cdef bint next_task(self, Task* task) noexcept nogil


cdef tuple by_kind_of_panel(problem)


cdef inline Py_ssize_t ceil_div(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return (count + size - 1) // size
