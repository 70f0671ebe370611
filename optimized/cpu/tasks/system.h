// What the thread pool needs from the processor and the system, and Cython cannot say portably.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <unistd.h>

// Arithmetic on subnormals is up to a hundred times slower, and a softmax's tail is full of them.
#if defined(__x86_64__)
#include <xmmintrin.h>
static const uint64_t FLUSH_SUBNORMALS = 0x8040;  // results (FTZ) and operands (DAZ)
static inline uint64_t float_mode() { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
static const uint64_t FLUSH_SUBNORMALS = 1 << 24;
static inline uint64_t float_mode() {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode)); }
#else
static const uint64_t FLUSH_SUBNORMALS = 0;
static inline uint64_t float_mode() { return 0; }
static inline void set_float_mode(uint64_t) {}
#endif

#if defined(__linux__)
typedef cpu_set_t CpuSet;

// The CPUs that this thread may use, less the one that it is on. Returns how many remain.
static inline int other_cpus(CpuSet* cpus) {
  if (sched_getaffinity(0, sizeof *cpus, cpus)) {
    CPU_ZERO(cpus);  // more CPUs than the set holds; confining a thread to none does nothing
    return sysconf(_SC_NPROCESSORS_ONLN) - 1;
  }
  int current = sched_getcpu();
  if (current >= 0) CPU_CLR(current, cpus);
  return CPU_COUNT(cpus) - (current < 0);
}
static inline void confine(pthread_t thread, const CpuSet* cpus) {
  pthread_setaffinity_np(thread, sizeof *cpus, cpus);
}
#else
typedef int CpuSet;
static inline int other_cpus(CpuSet* cpus) { return *cpus = sysconf(_SC_NPROCESSORS_ONLN) - 1; }
static inline void confine(pthread_t, const CpuSet*) {}
#endif
