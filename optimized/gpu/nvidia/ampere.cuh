// NVIDIA's instructions from sm_80 on, behind small wrappers. The emulator has its own.
#pragma once
#include "../common/formats.cuh"

#ifdef EMULATED
#include <ampere.h>
#define CONVERTS_FP8 1
__device__ inline unsigned unhoisted(unsigned value) { return value; }
#else

// The same value, but the compiler cannot tell. So it cannot move what is computed from it out of a
// loop, where that would take up registers throughout to save a few instructions.
__device__ inline unsigned unhoisted(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Shared memory has its own 32-bit addresses, which these instructions take.
__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// The next two need sm_89.
#define CONVERTS_FP8 (__CUDA_ARCH__ >= 890)
__device__ inline unsigned pack_e4m3fn(float a, float b, float c, float d) {  // it saturates
  unsigned word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}
__device__ inline unsigned e4m3fn_pair_to_f16(unsigned short bytes) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// cp.async: 16 bytes from global to shared memory, past the registers. Only the first `bytes` are
// read, and the rest become zeros. The copy may not have happened until its group is waited for.
__device__ inline void copy_async(void* to, const void* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING>  // the latest groups, which may stay in flight
__device__ inline void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ldmatrix: four 8 x 8 matrices of 16-bit values. Each lane points at one of the 32 rows, and gets
// from each matrix the values 2 (lane % 4) and the next, of row (or column) lane / 4.
#define DEFINE_LDMATRIX(name, modifier)                                                        \
  __device__ inline Words<4> name(const void* row) {                                           \
    Words<4> m;                                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])          \
                 : "r"(shared_address(row)) : "memory");                                       \
    return m;                                                                                  \
  }
DEFINE_LDMATRIX(load_matrices, "")
DEFINE_LDMATRIX(load_matrices_transposed, ".trans")

// acc[0:4] += A @ B, with A 16 x K and B K x 8. K is 32 bytes' worth.
template <int FORMAT>
__device__ inline void mma(Words<4> a, Words<2> b, float* acc) {
#define MMA(shape, type)                                                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                      \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                             \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1]))
  if constexpr (FORMAT == F16) MMA("m16n8k16", "f16");
  if constexpr (FORMAT == BF16) MMA("m16n8k16", "bf16");
  if constexpr (FORMAT == E4M3FN) MMA("m16n8k32", "e4m3");
}

#endif
