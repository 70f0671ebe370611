"""How the rung `cpu` cuts a problem into tasks, and hands them to its threads.

Query heads that share both K and V form a group. A group's rows are its (query, head) pairs, in the
order of the queries. With 2 heads in the group, and panels of 4 rows:

    row     0  1  2  3 | 4  5  6  7 | 8  9 10 11
    query   0  0  1  1 | 2  2  3  3 | 4  4  5  5
    head    0  1  0  1 | 0  1  0  1 | 0  1  0  1

So one pass over the cache serves every head, and a panel covers few queries, which see nearly the
same keys under a causal mask. A task is some adjacent panels. If that gives the threads too few
tasks, the keys are cut into parts too, which are called splits. Where each query has a list of
its own keys, a panel holds the heads of one query.
"""

from attnladder.optimized.cpu.call cimport BF16, Band, Keys, keys_for, overlap
from attnladder.optimized.cpu.isa cimport DECODE_WIDTH, MAX_BLOCK_KV, bf16_kernels, kernels_for
from attnladder.optimized.cpu.tasks.pool cimport thread_limit

import copy

from attnladder.reference.core import formats
from attnladder.reference.core.errors import ArgumentError

cdef enum:
    PREFILL_BLOCK_KV = 128
    DECODE_BLOCK_KV = 256
    LONG_DOT_PRODUCT = 128  # from here on, summing across the lanes costs little beside it
    BLOCK_FLOATS = 1 << 16  # a task's q and acc: 256 KiB, which is half of a small L2 cache
    WORK_PER_THREAD = 400_000  # multiply-adds; less is done before another thread can help
    TASKS_PER_THREAD = 8  # enough that no thread idles for long at the end
    SHORT_SPLIT = 256  # keys: the fewest that are worth a task of their own
    LONG_SPLIT = 4096  # so many that the extra task costs nothing
    FEWEST_BF16_KEYS = 64  # with fewer, arranging the tiles costs more than the products save

cdef set STORED_DIRECTLY = {formats.F32, formats.F16, formats.BF16}


cdef inline Py_ssize_t most_decode_rows(Py_ssize_t dim) noexcept:
    """Few rows cannot fill a vector's lanes, so the decode kernels lay the head size along them."""
    return 16 if dim >= LONG_DOT_PRODUCT else 12


cdef tuple by_kind_of_panel(problem):
    """A batch that mixes prefills and decodes as two problems, each of which skips the other's."""
    if not problem.is_ragged or not problem.heads:
        return (problem,)
    group = gcd(problem.heads // problem.k.shape[1], problem.heads // problem.v.shape[1])
    longest_decode = most_decode_rows(problem.dim) // group
    parts = []
    for is_decode in False, True:
        part = copy.copy(problem)
        part.bands = [
            band if (band.q_len <= longest_decode) == is_decode else band._replace(q_len=0)
            for band in problem.bands
        ]
        part.queries = max([band.q_len for band in part.bands], default=0)
        parts.append(part)
    return tuple(parts)


cdef class Plan(Call):
    def __init__(self, problem, isa, block_kv, result):
        dtype = problem.out_dtype
        Call.__init__(self, problem, dtype if dtype in STORED_DIRECTLY else formats.F32, result)
        self.form_panels(isa, block_kv, may_decode=True)
        self.block_panels = min(self.panels, max(1, BLOCK_FLOATS // row_floats(self) // self.width))
        self.count_threads(problem.threads, 1)
        self.is_forward_prefill = not self.decodes
        if gains_by_bf16(self):
            self.bf16 = bf16_kernels(self.kernels)
        if self.bf16:
            self.products = &self.bf16.products
        cdef Py_ssize_t all_groups = self.batch * self.lists * self.groups
        cdef Py_ssize_t tasks = all_groups * (1 if self.decodes else self.panels)
        self.splits = count_splits(tasks, self.threads, self.longest)
        self.unclaimed.store(all_groups * self.splits * self.panels)

    cdef int form_panels(self, isa, block_kv, bint may_decode) except -1:
        """Choose the microkernels, and cut each group's rows into panels for them."""
        self.kernels = kernels_for(isa)
        if block_kv is not None and not 1 <= block_kv <= MAX_BLOCK_KV:
            raise ArgumentError(f"block_kv is {block_kv}; it must be from 1 to {MAX_BLOCK_KV}")
        self.padded_dim = ceil_div(self.dim, self.kernels.lanes) * self.kernels.lanes
        self.padded_v_dim = ceil_div(self.v_dim, self.kernels.lanes) * self.kernels.lanes

        self.group = gcd(self.heads_per_k, self.heads_per_v) or 1
        self.groups = self.heads // self.group
        self.lists = self.queries if self.key_indices.data else 1
        self.rows = self.group if self.key_indices.data else self.queries * self.group
        self.decodes = may_decode and self.rows <= most_decode_rows(self.dim)
        self.block_kv = block_kv or (DECODE_BLOCK_KV if self.decodes else PREFILL_BLOCK_KV)
        self.products = &self.kernels.decode if self.decodes else &self.kernels.prefill
        self.width = DECODE_WIDTH if self.decodes else self.kernels.prefill_width
        self.panels = ceil_div(self.rows, self.width)
        return 0

    cdef int count_threads(self, requested, double forward_passes) except -1:
        """Estimate the multiply-adds, and take no more threads than they can keep busy."""
        cdef Span seen
        cdef Py_ssize_t keys
        cdef double work = 0
        for band in self.bands:
            if band.q_len:
                seen = keys_for(band, 0, band.q_len - 1)
                keys = seen.stop - seen.start
                if self.key_indices.data:
                    keys = min(keys, self.list_length)
                self.longest = max(self.longest, keys)
                # Loading and storing a row costs as much as 16 keys or so.
                work += (keys + 16.0) * ceil_div(band.q_len * self.group, self.width)
        work *= forward_passes * self.groups * self.width
        work *= row_floats(self)
        self.threads = 1
        if work >= 2 * WORK_PER_THREAD:
            self.threads = <int>min(thread_limit(requested), work / WORK_PER_THREAD)
        return 0

    cdef bint next_task(self, Task* task) noexcept nogil:
        """Claim a task, unless none is left.

        Panels go from the last to the first, because the last see the most keys under a causal
        mask. Tasks are as large as the cache allows, and shrink towards the end.
        """
        cdef Py_ssize_t left = self.unclaimed.load(), in_group, claimed
        while True:
            if left == 0:
                return False
            in_group = (left - 1) % self.panels + 1  # the panels left in this group and split
            claimed = ceil_div(in_group, ceil_div(in_group, self.block_panels))  # in equal parts
            if self.threads > 1 and not self.decodes:
                claimed = min(claimed, ceil_div(left, 2 * self.threads))
            # If another thread claimed first, this updates `left` and the loop tries again.
            if self.unclaimed.compare_exchange_weak(left, left - claimed):
                break

        # Which (batch, list, group, split) the panels belong to, counted from the first.
        cdef Py_ssize_t index = self.batch * self.lists * self.groups * self.splits
        index -= ceil_div(left, self.panels)
        task.split = index % self.splits
        task.first_head = index // self.splits % self.groups * self.group
        cdef Py_ssize_t query = index // self.splits // self.groups % self.lists
        task.batch = index // self.splits // self.groups // self.lists

        # Panels are counted for the longest sequence, so a shorter one's task may have no rows.
        cdef Band band = self.bands[task.batch]
        cdef Py_ssize_t stop_row = min(band.q_len * self.group, query * self.group + self.rows)
        task.first_row = query * self.group + (in_group - claimed) * self.width
        task.rows = max(0, min(stop_row - task.first_row, claimed * self.width))
        task.panels = ceil_div(task.rows, self.width)

        cdef Keys keys = Keys(keys_for(band, 0, band.q_len - 1), NULL)
        if self.key_indices.data and task.rows:
            keys = self.keys_of(task.batch, task.first_head, query)
        cdef Span used = keys.steps
        task.chosen = keys.chosen
        cdef Py_ssize_t share = ceil_div(used.stop - used.start, self.splits)
        cdef Py_ssize_t start = used.start + task.split * share
        task.keys = overlap(used, Span(start, start + share))
        return True


cdef bint gains_by_bf16(Plan plan) noexcept:
    """Decode does not, since it waits for memory and not for its products."""
    cdef bint is_bf16 = plan.q.format == BF16 and plan.k.format == BF16 and not plan.k_scales.data
    return is_bf16 and not plan.decodes and plan.longest >= FEWEST_BF16_KEYS


cdef Py_ssize_t count_splits(Py_ssize_t tasks, int threads, Py_ssize_t keys) noexcept:
    """Into how many parts to cut the keys: at least enough to give every thread an equal share."""
    if threads == 1 or tasks >= TASKS_PER_THREAD * threads:
        return 1
    # With a multiple of `even` splits, the count of tasks is a multiple of the count of threads.
    # `plenty` would balance the load better still, where the keys are enough to afford it.
    cdef Py_ssize_t even = threads // gcd(tasks, threads)
    cdef Py_ssize_t plenty = min(ceil_div(TASKS_PER_THREAD * threads, tasks), keys // LONG_SPLIT)
    return max(1, min(even, keys // SHORT_SPLIT), plenty // even * even)


cdef inline Py_ssize_t row_floats(Plan plan) noexcept:
    """A row of Q and one of the output. Below 64 each, other costs outweigh their size."""
    return max(plan.dim, 64) + max(plan.v_dim, 64)


cdef Py_ssize_t gcd(Py_ssize_t a, Py_ssize_t b) noexcept:
    return gcd(b, a % b) if b else a
