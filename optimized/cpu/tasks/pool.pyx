"""A small pool of threads, for the rung `cpu`.

A job is one call's work. A seat is one thread's place in it, and picks that thread's scratch.
The caller offers some seats and starts on the job itself. A worker that wakes in time takes a seat,
and the job hands out its tasks to whoever asks. So the caller never waits for a worker that has not
begun, and a job is still done, by the caller alone, when the pool is busy or no thread can start.

OpenMP would do the same in fewer lines, but some compilers lack it, and GNU's hangs after a fork.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdlib cimport atoi, getenv
from libc.string cimport memcmp
from libcpp.atomic cimport atomic
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport usleep


cdef extern from "tasks/system.h" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    ctypedef struct CpuSet:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_atfork(void*, void*, void (*)() noexcept nogil)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)
    int sched_yield()

    const uint64_t FLUSH_SUBNORMALS
    uint64_t float_mode()
    void set_float_mode(uint64_t)
    int other_cpus(CpuSet*)
    void confine(pthread_t, const CpuSet*)

cdef enum:
    MAX_THREADS = 256
    POLLS_PER_CLOCK_READ = 32

cdef double SPIN_SECONDS = 150e-6  # waking a thread takes as long as a small decode step
cdef double SIGNAL_CHECK_SECONDS = 0.05

# Only the caller that set `taken` writes these.
cdef atomic[int] taken
cdef Work current_work
cdef void* current_job
cdef pthread_t workers[MAX_THREADS]
cdef int started
cdef CpuSet worker_cpus
cdef double last_job_end

cdef atomic[int] free_seats, working, cancelled, back_to_back
cdef pthread_mutex_t sleep_lock
cdef pthread_cond_t seats_offered


cdef void reset() noexcept nogil:
    """A pool with no workers: at import, and in the child of a fork, which inherits none."""
    global started
    started = 0
    taken.store(0)
    free_seats.store(0)
    working.store(0)
    pthread_mutex_init(&sleep_lock, NULL)
    pthread_cond_init(&seats_offered, NULL)


reset()
pthread_atfork(NULL, NULL, reset)


cpdef int thread_limit(requested=None) except -1:
    """`requested`, or else OMP_NUM_THREADS, but no more than the CPUs that this thread may use."""
    cdef CpuSet cpus
    cdef int available = min(other_cpus(&cpus) + 1, MAX_THREADS)
    if requested is not None:
        return max(1, min(requested, available))
    cdef const char* setting = getenv("OMP_NUM_THREADS")
    return min(atoi(setting), available) if setting and atoi(setting) > 0 else available


cdef int run_in_parallel(Work work, void* job, int threads) except -1 nogil:
    """Call `work` on this thread and on up to `threads - 1` others, and wait for them all."""
    global last_job_end
    cdef Seat seat = take_seat(0, threads > 1 and not taken.exchange(1))
    if seat.shared:
        offer_seats(work, job, threads - 1)
    try:
        work(job, &seat)
        if seat.shared:
            wait_for_workers(&seat)
    finally:
        if seat.shared:
            cancelled.store(1)  # any that still work were left behind by an exception
            free_seats.store(0)
            while working.load():
                sched_yield()
            last_job_end = now()
            taken.store(0)
        set_float_mode(seat.float_mode)
    return 0


cdef struct TeamJob:
    Work work
    void* job
    int seats
    atomic[int]* next_seat


ctypedef void (*Team)(void (*)(void*) noexcept nogil, void*, unsigned, unsigned) noexcept nogil


cdef int run_on_team(uintptr_t team, Work work, void* job, int threads) except -1 nogil:
    """The same on another library's OpenMP threads, given the address of its `GOMP_parallel`.

    Between that library's ops its threads spin, and ours would have to win the cores from them.
    No signal is heard meanwhile, so this is for short jobs.
    """
    cdef atomic[int] next_seat
    next_seat.store(0)
    cdef TeamJob team_job = TeamJob(work, job, threads, &next_seat)
    # The team keeps its usual size. OpenMP would end the threads that a smaller one left out.
    (<Team>team)(work_in_team, &team_job, 0, 0)
    return 0


cdef void work_in_team(void* given) noexcept nogil:
    cdef TeamJob* team_job = <TeamJob*>given
    cdef Seat seat = take_seat(team_job.next_seat.fetch_add(1), False)
    seat.next_signal_check = INFINITY
    if seat.index < team_job.seats:
        team_job.work(team_job.job, &seat)
    set_float_mode(seat.float_mode)


cdef int keep_going(Seat* seat) except -1 nogil:
    """A job asks this every tile. It raises on the caller's thread if a signal handler does."""
    if seat.index:
        return not (seat.shared and cancelled.load())
    seat.polls += 1
    if seat.polls % POLLS_PER_CLOCK_READ == 0 and now() > seat.next_signal_check:
        set_float_mode(seat.float_mode)  # a handler is ordinary Python
        with gil:
            PyErr_CheckSignals()
        set_float_mode(seat.float_mode | FLUSH_SUBNORMALS)
        seat.next_signal_check = now() + SIGNAL_CHECK_SECONDS
    return True


cdef Seat take_seat(int index, bint shared) noexcept nogil:
    """Set a thread up for a job. Subnormal numbers are slow, so it treats them as zero."""
    cdef Seat seat = Seat(index, shared, 0, now() + SIGNAL_CHECK_SECONDS, float_mode())
    set_float_mode(seat.float_mode | FLUSH_SUBNORMALS)
    return seat


cdef void offer_seats(Work work, void* job, int seats) noexcept nogil:
    global current_work, current_job, started, worker_cpus
    cdef int i, placed = started
    while started < seats and pthread_create(&workers[started], NULL, serve, NULL) == 0:
        started += 1

    # Workers follow the caller's affinity, but keep off its CPU. The system would wake them there
    # whenever the other CPUs look busy, as they do while another library's pool spins.
    cdef CpuSet cpus
    other_cpus(&cpus)
    if memcmp(&cpus, &worker_cpus, sizeof(CpuSet)):
        worker_cpus, placed = cpus, 0
    for i in range(placed, started):
        confine(workers[i], &cpus)

    # Workers spin only while jobs come close together. A gap means that other work runs between
    # them, whose threads need the CPUs; and a thread that slept gets its CPU back sooner.
    back_to_back.store(now() - last_job_end < SPIN_SECONDS)

    current_work, current_job = work, job
    cancelled.store(0)
    pthread_mutex_lock(&sleep_lock)
    free_seats.store(seats)
    pthread_mutex_unlock(&sleep_lock)
    for i in range(seats):
        pthread_cond_signal(&seats_offered)


cdef int wait_for_workers(Seat* seat) except -1 nogil:
    free_seats.store(0)
    cdef double spin_until = now() + 10 * SPIN_SECONDS
    while working.load():
        keep_going(seat)
        if now() > spin_until:
            usleep(50)
    return 0


cdef void* serve(void* unused) noexcept nogil:
    """A worker's life."""
    cdef int index
    cdef Seat seat
    while True:
        if not spin_for_a_seat():
            sleep_until_offered()
            if free_seats.load() <= 0:
                continue  # too late for that job, but the next may be close behind
        working.fetch_add(1)  # before taking the seat, so that the caller cannot leave in between
        index = free_seats.fetch_sub(1)
        if index > 0:
            seat = take_seat(index, True)
            current_work(current_job, &seat)
        working.fetch_sub(1)


cdef bint spin_for_a_seat() noexcept nogil:
    cdef double until = now() + SPIN_SECONDS
    while free_seats.load() <= 0:
        if not back_to_back.load() or now() > until:
            return False
    return True


cdef void sleep_until_offered() noexcept nogil:
    pthread_mutex_lock(&sleep_lock)
    if free_seats.load() <= 0:
        pthread_cond_wait(&seats_offered, &sleep_lock)
    pthread_mutex_unlock(&sleep_lock)


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec
