from libcpp.atomic cimport atomic

from attnladder.optimized.cpu.backward.gradients cimport Gradients
from attnladder.optimized.cpu.isa cimport BackwardPanel
from attnladder.optimized.cpu.tasks.plan cimport Plan, Task
from attnladder.optimized.cpu.tasks.pool cimport Seat


cdef struct Scratch:  # one thread's
    BackwardPanel* panels
    float* rows  # room for every panel's q, grad_out and grad_q
    float* k  # a tile, where it cannot be read in place
    float* v
    float* grad_k  # what the task adds to that tile's gradients
    float* grad_v
    float* scores  # (block_kv, width): then the logits, and then the probs
    float* capped  # the same shape, as is the next
    float* grad_probs  # then grad_logits, and then grad_scores
    float* bias  # (width, block_kv)
    float* out  # (Dv, width)
    float* spare  # a panel's rows on their way in or out


cdef struct Place:  # where one thread stands in the order of the tasks
    Py_ssize_t task
    Py_ssize_t oldest  # all the tasks before this one are finished


cdef class BackwardJob(Plan):
    cdef Gradients grads
    cdef bint clears  # the tasks zero the gradients of K and V
    cdef Py_ssize_t blocks, tasks  # blocks of rows in a group, and in all
    cdef Py_ssize_t batches_together, groups_together  # so many add to the same gradients
    cdef atomic[Py_ssize_t] claimed
    cdef atomic[Py_ssize_t]* progress  # for each task: it has done with all the keys before this
    cdef Py_ssize_t panel_floats
    cdef void* memory
    cdef size_t scratch_bytes

    cdef bint claim(self, Place* place, Task* task) noexcept nogil
    cdef int wait_for_turn(self, Place* place, Py_ssize_t stop, Seat* seat) except -1 nogil
    cdef Scratch scratch_for(self, int seat) noexcept nogil
