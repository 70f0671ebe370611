"""How the backward pass of `cpu` shares its work out, and still gives the same bits every time.

A task is a block of one group's rows, as in tasks/plan.pyx, against all the keys that they see. It
owns their gradient of Q. But other tasks add to the same rows of the gradients of K and V, and a
sum of floats depends on its order. So the tasks are numbered, in a way that the count of threads
has no part in, and at each tile of keys they add in that order:

    tile      0  1  2  3  4
    task 0    x  x  x  >        a task begins a tile only when every earlier one
    task 1    x  x  >           that shares a gradient with it has gone past
    task 2    x  >

Tasks are claimed in order too, so the one that is waited for has begun, and the oldest never waits.
The numbers run through all the groups before they move to the next block of rows. So unless there
are fewer groups than threads, tasks that run together share nothing.
"""

from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree, PyMem_RawMalloc
from libc.stdint cimport INTPTR_MAX
from libc.string cimport memset

from attnladder.optimized.cpu.call cimport Band, Call, Span, Tensor, address
from attnladder.optimized.cpu.tasks.plan cimport ceil_div
from attnladder.optimized.cpu.tasks.pool cimport keep_going
from attnladder.optimized.cpu.tasks.workspace cimport LINE, carve, round_up

import numpy as np

from attnladder.reference.core import formats
from attnladder.reference.core.memory import require_memory


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    BLOCK_KV = 96  # a multiple of the rows of every register tile
    BLOCK_FLOATS = 96 << 10  # a task's q, grad_out and grad_q: 384 KiB, to stay in the L2 cache
    LEAST_PANEL_FLOATS = 4096  # however small the head size, a panel has its own record
    ENOUGH_TASKS = 32  # blocks shrink to make so many, though never below
    LEAST_ROWS = 96


cdef class BackwardJob(Plan):
    """A plan of the backward pass, and the memory to carry it out in."""

    def __init__(self, problem, isa, block_kv):
        Call.__init__(self, problem, None)
        self.form_panels(isa, BLOCK_KV if block_kv is None else block_kv, may_decode=False)
        if not self.batch * self.groups * self.panels:
            self.grads = Gradients(problem)
            return
        # The tasks store Q's gradient whole, and clear the other two for themselves. But in a
        # ragged batch, some rows are no task's.
        self.clears = not problem.is_ragged
        allocate = np.empty if self.clears else np.zeros
        dtypes = {"q": problem.gradient_dtypes.get("q"), "k": formats.F32, "v": formats.F32}
        self.grads = Gradients(problem, **{name: problem.new_gradient(name, dtypes[name], allocate)
                                           for name in problem.wrt if name in dtypes})
        self.count_threads(problem.threads, 2.5)  # five products, where the forward has two
        shape = self.threads, 3 * self.width + 2 * self.block_kv, problem.dim + problem.v_dim
        require_memory("the scratch of the rung 'cpu'", shape, sizeof(float))

        self.panel_floats = self.width * (3 * self.padded_dim + 2 * self.padded_v_dim)
        cdef Py_ssize_t all_groups = self.batch * self.groups
        cdef Py_ssize_t fitting = BLOCK_FLOATS // max(self.panel_floats, LEAST_PANEL_FLOATS)
        cdef Py_ssize_t wanted = all_groups * self.panels // ENOUGH_TASKS
        wanted = max(wanted, LEAST_ROWS // self.width)
        self.blocks = ceil_div(self.panels, max(1, min(fitting, wanted)))
        self.block_panels = ceil_div(self.panels, self.blocks)
        self.blocks = ceil_div(self.panels, self.block_panels)
        self.tasks = all_groups * self.blocks
        self.threads = min(self.threads, self.tasks)

        # Groups share no head of K or V once they are the least common multiple of the two apart.
        self.batches_together = 1
        self.groups_together = (self.heads_per_k // self.group) * (self.heads_per_v // self.group)
        if self.grads.bias.data and not self.grads.bias.stride[0]:
            self.batches_together = self.batch
        if self.grads.bias.data and not self.grads.bias.stride[1]:
            self.groups_together = self.groups

        cdef Scratch unused
        self.scratch_bytes = lay_out(self, &unused, 0)
        self.memory = PyMem_RawMalloc(LINE + self.threads * self.scratch_bytes)
        self.progress = <atomic[Py_ssize_t]*>PyMem_RawCalloc(self.tasks, sizeof(self.claimed))
        if not self.memory or not self.progress:
            raise MemoryError("the rung 'cpu' could not get the scratch of its backward pass")

    def __dealloc__(self):
        PyMem_RawFree(self.memory)
        PyMem_RawFree(self.progress)

    cdef bint claim(self, Place* place, Task* task) noexcept nogil:
        """Mark this thread's task as finished, if it has one, and take the next, if any is left."""
        if place.task >= 0:
            self.progress[place.task].store(INTPTR_MAX)
        place.task = self.claimed.fetch_add(1)
        if place.task >= self.tasks:
            return False
        task.first_head = place.task % self.groups * self.group
        task.batch = place.task // self.groups % self.batch
        # The last block comes first, because it sees the most keys under a causal mask.
        cdef Py_ssize_t block = self.blocks - 1 - place.task // self.groups // self.batch
        cdef Py_ssize_t block_rows = self.block_panels * self.width
        cdef Band band = self.bands[task.batch]
        task.first_row = block * block_rows
        task.rows = max(0, min(band.q_len * self.group - task.first_row, block_rows))
        task.panels = ceil_div(task.rows, self.width)
        task.split, task.keys = 0, Span(0, band.kv_len)
        if self.clears and block == self.blocks - 1:
            clear(self, task, &self.grads.k, self.heads_per_k, self.dim)
            clear(self, task, &self.grads.v, self.heads_per_v, self.v_dim)
        task.chosen = NULL
        return True

    cdef int wait_for_turn(self, Place* place, Py_ssize_t stop, Seat* seat) except -1 nogil:
        """Wait until this task may add to the keys before `stop`. False if the job is cancelled."""
        while self.progress[place.oldest].load() == INTPTR_MAX:
            place.oldest += 1
        cdef Py_ssize_t earlier
        for earlier in range(place.oldest, place.task):
            while self.progress[earlier].load() < stop and share_sums(self, earlier, place.task):
                if not keep_going(seat):
                    return False
                sched_yield()
        return keep_going(seat)

    cdef Scratch scratch_for(self, int seat) noexcept nogil:
        cdef Scratch scratch
        lay_out(self, &scratch, round_up(<Py_ssize_t>self.memory, LINE) + seat * self.scratch_bytes)
        memset(scratch.grad_k, 0, <char*>scratch.scores - <char*>scratch.grad_k)  # and grad_v
        return scratch


cdef void clear(BackwardJob job, const Task* task, const Tensor* gradient, Py_ssize_t group_size,
                Py_ssize_t dim) noexcept nogil:
    """The first task to add to a head of K or V zeroes its gradient, which brings that into cache.

    Zeros from the system would cost two page faults a page: one to read, and one to write.
    """
    cdef Py_ssize_t key, head = task.first_head // group_size
    if gradient.data and task.first_head % group_size == 0:
        for key in range(job.page_size):  # an unpaged cache has one page for each batch
            memset(address(gradient, task.batch, head, key), 0, dim * sizeof(float))


cdef inline bint share_sums(BackwardJob job, Py_ssize_t one, Py_ssize_t other) noexcept nogil:
    """Whether two tasks may add to the same elements of a gradient."""
    return (one % job.groups // job.groups_together == other % job.groups // job.groups_together
            and one // job.groups % job.batch // job.batches_together
            == other // job.groups % job.batch // job.batches_together)


cdef size_t lay_out(BackwardJob job, Scratch* scratch, size_t cursor) noexcept nogil:
    """Place one thread's arrays from the address `cursor` on, and return where they end."""
    cdef Py_ssize_t keys = round_up(min(job.block_kv, job.longest), LINE // sizeof(float))
    cdef Py_ssize_t record_floats = sizeof(BackwardPanel) // sizeof(float)
    scratch.panels = <BackwardPanel*>carve(&cursor, job.block_panels * record_floats)
    scratch.rows = carve(&cursor, job.block_panels * job.panel_floats)
    scratch.k = carve(&cursor, keys * job.padded_dim)
    scratch.v = carve(&cursor, keys * job.padded_v_dim)
    scratch.grad_k = carve(&cursor, keys * job.padded_dim)
    scratch.grad_v = carve(&cursor, keys * job.padded_v_dim)
    scratch.scores = carve(&cursor, keys * job.width)
    scratch.grad_probs = carve(&cursor, keys * job.width)
    scratch.capped = carve(&cursor, keys * job.width)
    scratch.bias = carve(&cursor, job.width * keys)
    scratch.out = carve(&cursor, job.padded_v_dim * job.width)
    scratch.spare = carve(&cursor, job.width * max(job.padded_dim, job.padded_v_dim))
    return cursor
