// Hopper's instructions (sm_90a), behind small wrappers. The emulator has its own.
#pragma once
#include "ampere.cuh"

#ifdef EMULATED
#include <hopper.h>
#else

// wgmma and the tensor copy engine reach shared memory by a path of their own, the async proxy.
// A thread calls this between its ordinary writes and the signal that lets that path read them.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier, in shared memory. A phase ends when `arrivals` threads have arrived and the bytes
// that they announced have landed. Then the next begins.
struct Barrier {
  unsigned long long state;
};
__device__ inline void barrier_init(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
__device__ inline void barrier_expect(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
__device__ inline void barrier_arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// Returns once the current phase's parity differs from `parity`: at once, for 1 on a new barrier.
__device__ inline void barrier_wait(Barrier* barrier, int parity) {
  asm volatile("{ .reg .pred ended;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
               "@!ended bra again; }" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Named barriers 1 to 15, each for `threads` threads in whole warps. To arrive is not to wait.
__device__ inline void named_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
__device__ inline void named_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// TMA: one thread has a box of a 4-D tensor copied, swizzled, with zeros for what lies outside the
// tensor. The box's bytes count towards `barrier`. The driver encodes the map, box included.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};
__device__ inline void copy_box(void* to, const TensorMap* map, int column, int row, int head, int batch,
                                Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row),
               "r"(head), "r"(batch), "r"(shared_address(barrier)) : "memory");
}

// A warpgroup gives up registers, or takes those that another gave up. The count is per thread.
template <int COUNT>
__device__ inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
__device__ inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A batch of wgmma is: the fence, after the last write to its registers; the products; the commit.
// Its registers and shared memory belong to the tensor cores until it has been waited for.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>  // the latest batches, which may stay in flight
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler cannot see that a fence or a wait concerns these registers. This stops it from
// moving their uses across this point, and costs no instruction.
template <int N>
__device__ inline void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}
template <int N>
__device__ inline void pin(Words<4> (&operands)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; i++) asm volatile("" : "+r"(operands[i / 4].word[i % 4])::"memory");
}

// Inline assembly must name each register of the accumulator.
#define ACC_8(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3]), \
                 "+f"(acc[i + 4]), "+f"(acc[i + 5]), "+f"(acc[i + 6]), "+f"(acc[i + 7])
#define ACC_32(i) ACC_8(i), ACC_8(i + 8), ACC_8(i + 16), ACC_8(i + 24)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define NAMES_32 TEN() TEN(1) TEN(2) "%30, %31"
#define NAMES_64 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define NAMES_80 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7)
#define NAMES_88 NAMES_80 "%80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_112 NAMES_80 TEN(8) TEN(9) TEN(10) "%110, %111"
#define WGMMA_TYPED(n, k_and_types, names, operands, adds, flags, ...)                               \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                                 \
               "wgmma.mma_async.sync.aligned.m64" n k_and_types " {" names "}, " operands ", adds, 1, 1" flags "; }" \
               : __VA_ARGS__)
// Only the 16-bit formats have flags, which say whether an operand in shared memory is transposed.
#define WGMMA(n, names, operands, adds, flags, ...)                                                             \
  if constexpr (FORMAT == F16) WGMMA_TYPED(n, "k16.f32.f16.f16", names, operands, adds, flags, __VA_ARGS__);    \
  if constexpr (FORMAT == BF16) WGMMA_TYPED(n, "k16.f32.bf16.bf16", names, operands, adds, flags, __VA_ARGS__); \
  if constexpr (FORMAT == E4M3FN) WGMMA_TYPED(n, "k32.f32.e4m3.e4m3", names, operands, adds, "", __VA_ARGS__)

// acc = A @ B, plus acc if `adds`. A is 64 x K, B is K x N, and K is 32 bytes' worth. Both are
// descriptors of shared memory, with K innermost. A thread holds N / 2 values of acc.
#define DEFINE_WGMMA(n, count, a_and_b, adds_name, ...)                                                           \
  template <int FORMAT>                                                                                           \
  __device__ inline void wgmma(unsigned long long a, unsigned long long b, float (&acc)[count], bool adds) {      \
    WGMMA(n, NAMES_##count, a_and_b, adds_name, ", 0, 0", __VA_ARGS__ : "l"(a), "l"(b), "r"(int{adds}));          \
  }
DEFINE_WGMMA("n64", 32, "%32, %33", "%34", ACC_32(0))
DEFINE_WGMMA("n128", 64, "%64, %65", "%66", ACC_32(0), ACC_32(32))
DEFINE_WGMMA("n176", 88, "%88, %89", "%90", ACC_32(0), ACC_32(32), ACC_8(64), ACC_8(72), ACC_8(80))
DEFINE_WGMMA("n224", 112, "%112, %113", "%114", ACC_32(0), ACC_32(32), ACC_32(64), ACC_8(96), ACC_8(104))

// The same with A in registers, and N 128 or 64. A 16-bit B has N innermost, and an FP8 one K.
#define A_AND_B "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b), "r"(int{adds})
template <int FORMAT>
__device__ inline void wgmma(const Words<4>& a, unsigned long long b, float (&acc)[64], bool adds) {
  WGMMA("n128", NAMES_64, "{%64, %65, %66, %67}, %68", "%69", ", 1", ACC_32(0), ACC_32(32) : A_AND_B);
}
template <int FORMAT>
__device__ inline void wgmma(const Words<4>& a, unsigned long long b, float (&acc)[32], bool adds) {
  WGMMA("n64", NAMES_32, "{%32, %33, %34, %35}, %36", "%37", ", 1", ACC_32(0) : A_AND_B);
}

#endif
