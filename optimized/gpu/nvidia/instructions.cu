// Each of NVIDIA's wrappers, run on operands that comparison.py has laid out for it.
#include "ampere.cuh"

// As in comparison.py.
enum Job { MULTIPLY, MULTIPLY_REGISTERS, LOAD, LOAD_TRANSPOSED, COPY, NARROW, WIDEN };

template <class T>
__device__ inline T* own(T* values, int count = 1) {  // this thread's
  return values + (blockIdx.x * blockDim.x + threadIdx.x) * count;
}

template <int FORMAT>
__device__ inline void try_mma(const Words<4>* a, const Words<2>* b, float* acc) {
  mma<FORMAT>(*own(a), *own(b), own(acc, 4));
}

// `out` arrives holding the accumulator, if there is one.
extern "C" __global__ void warp(int job, int format, const Words<4>* a, const Words<2>* b, Words<4>* out) {
  __shared__ Words<4> rows[32];
  float* const acc = reinterpret_cast<float*>(out);
  const Words<4> words = *own(a);
  auto value = [&](int i) { return __uint_as_float(words.word[i]); };
  rows[threadIdx.x] = words;
  __syncthreads();

  if (job == MULTIPLY && format == F16) try_mma<F16>(a, b, acc);
  if (job == MULTIPLY && format == BF16) try_mma<BF16>(a, b, acc);
  if (job == LOAD) *own(out) = load_matrices(&rows[threadIdx.x]);
  if (job == LOAD_TRANSPOSED) *own(out) = load_matrices_transposed(&rows[threadIdx.x]);
  if (job == COPY) {  // from 0 to 16 bytes
    copy_async(&rows[threadIdx.x], own(a), threadIdx.x % 17);
    commit_copies();
    wait_copies<0>();
    *own(out) = rows[threadIdx.x];
  }
  Words<2>* const halves = own(reinterpret_cast<Words<2>*>(out));
  if (job == NARROW && format == F16) *halves = {pack_f16(value(0), value(1)), pack_f16(value(2), value(3))};
  if (job == NARROW && format == BF16) *halves = {pack_bf16(value(0), value(1)), pack_bf16(value(2), value(3))};
#if CONVERTS_FP8
  if (job == MULTIPLY && format == E4M3FN) try_mma<E4M3FN>(a, b, acc);
  if (job == NARROW && format == E4M3FN) *own(&out->word[0]) = pack_e4m3fn(value(0), value(1), value(2), value(3));
  if (job == WIDEN) {
    for (int i = 0; i < 8; i++) own(&out->word[0], 8)[i] = e4m3fn_pair_to_f16(words.word[i / 2] >> i % 2 * 16);
  }
#endif
}

#if defined(EMULATED) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "hopper.cuh"

constexpr int STEPS = 4, A_BYTES = 64 * 128, B_BYTES = 256 * 128;  // a tile has 128 bytes of K

struct Tiles {
  Words<4> a[A_BYTES / 16], b[B_BYTES / 16];
  Barrier landed;
};

// 8 rows are 1024 bytes. Where N is innermost, the next 64 columns come after all 64 rows.
__device__ inline unsigned long long describe(const Words<4>* tile, int offset) {
  return (shared_address(tile) + offset) / 16 | 64 * 128ull / 16 << 16 | 1024ull / 16 << 32 | 1ull << 62;
}

// Each step along K is a product of its own, and the first ignores its accumulator.
template <int FORMAT, int COUNT, bool FROM_REGISTERS>
__device__ inline void try_wgmma(const Tiles& tiles, const Words<4>* a, float* out) {
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    const int index = (blockIdx.x * STEPS + step) * 128 + threadIdx.x;
    const auto b = describe(tiles.b, step * (FROM_REGISTERS && FORMAT != E4M3FN ? 16 * 128 : 32));
    Words<4> operand[1] = {a[index]};
    float acc[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) acc[i] = out[index * COUNT + i];
    pin(operand), pin(acc);
    wgmma_fence();
    if constexpr (FROM_REGISTERS) wgmma<FORMAT>(operand[0], b, acc, step > 0);
    else wgmma<FORMAT>(describe(tiles.a, 32 * step), b, acc, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(acc);
#pragma unroll
    for (int i = 0; i < COUNT; i++) out[index * COUNT + i] = acc[i];
  }
}

template <int FORMAT>
__device__ inline void try_wgmma(int job, int n, const Tiles& tiles, const Words<4>* a, float* out) {
  constexpr int WIDEST = FORMAT == E4M3FN ? 224 : 176;
  if (job == MULTIPLY && n == 128) try_wgmma<FORMAT, 64, false>(tiles, a, out);
  if (job == MULTIPLY && n == WIDEST) try_wgmma<FORMAT, WIDEST / 2, false>(tiles, a, out);
  if (job == MULTIPLY_REGISTERS && n == 64) try_wgmma<FORMAT, 32, true>(tiles, a, out);
  if (job == MULTIPLY_REGISTERS && n == 128) try_wgmma<FORMAT, 64, true>(tiles, a, out);
}

extern "C" __global__ void __launch_bounds__(128) warpgroup(int job, int format, const Words<4>* a, const Words<4>* b,
                                                            Words<4>* out, int n, const __grid_constant__ TensorMap map) {
  extern __shared__ __align__(1024) char memory[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(memory);
  if (job == COPY) {  // 16 rows, from the column, row, head and batch in b
    if (threadIdx.x == 0) barrier_init(&tiles.landed, 1), fence_async_proxy();
    __syncthreads();
    if (threadIdx.x == 0) {
      barrier_expect(&tiles.landed, 16 * 128);
      copy_box(tiles.b, &map, b->word[0], b->word[1], b->word[2], b->word[3], &tiles.landed);
      barrier_arrive(&tiles.landed);
    }
    barrier_wait(&tiles.landed, 0);
    *own(out) = tiles.b[threadIdx.x];
    return;
  }
  for (int i = threadIdx.x; i < A_BYTES / 16; i += 128) tiles.a[i] = a[blockIdx.x * A_BYTES / 16 + i];
  for (int i = threadIdx.x; i < B_BYTES / 16; i += 128) tiles.b[i] = b[blockIdx.x * B_BYTES / 16 + i];
  fence_async_proxy();
  __syncthreads();
  float* const acc = reinterpret_cast<float*>(out);
  if (format == F16) try_wgmma<F16>(job, n, tiles, a, acc);
  if (format == BF16) try_wgmma<BF16>(job, n, tiles, a, acc);
  if (format == E4M3FN) try_wgmma<E4M3FN>(job, n, tiles, a, acc);
}

#endif
