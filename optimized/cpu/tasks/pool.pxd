from libc.stdint cimport uint64_t, uintptr_t


cdef struct Seat:  # one thread's place in a job
    int index  # the caller has seat 0
    bint shared  # whether the pool's workers are on this job
    unsigned polls
    double next_signal_check
    uint64_t float_mode  # as it was before the job


ctypedef int (*Work)(void* job, Seat* seat) except -1 nogil

cpdef int thread_limit(requested=*) except -1
cdef int run_in_parallel(Work work, void* job, int threads) except -1 nogil
cdef int run_on_team(uintptr_t team, Work work, void* job, int threads) except -1 nogil
cdef int keep_going(Seat* seat) except -1 nogil
