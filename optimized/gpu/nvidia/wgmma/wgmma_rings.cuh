// What the warpgroups of wgmma.cu have in common: the rings of tiles between them, and the order of
// their work.
#pragma once
#include "../hopper.cuh"
#include "../softmax.cuh"

constexpr int WARPGROUP = 128, THREADS = WARPGROUP * (1 + CONSUMERS), BLOCK_Q = 64 * CONSUMERS;

__device__ inline void arrive_as_a_warp(Barrier* barrier) {
  __syncwarp();
  if (threadIdx.x % LANES == 0) barrier_arrive(barrier);
}

// Tiles pass from the producer to their readers through a few slots. Both sides count the tiles, and
// tile n uses slot n % SLOTS in phase n / SLOTS of that slot's two barriers.
template <int BYTES, int SLOTS>
struct alignas(1024) Ring {  // the swizzle works on addresses, and repeats every 1024 bytes
  char tiles[SLOTS][BYTES];
  Barrier full[SLOTS], empty[SLOTS];

  __device__ void init(int reading_warpgroups) {
    for (int slot = 0; slot < SLOTS; slot++) {
      barrier_init(&full[slot], WARPGROUP / LANES);
      barrier_init(&empty[slot], reading_warpgroups * WARPGROUP / LANES);
    }
  }

  __device__ char* await_empty(unsigned n) {
    barrier_wait(&empty[n % SLOTS], (n / SLOTS + 1) % 2);
    return tiles[n % SLOTS];
  }
  __device__ Barrier* filling(unsigned n) { return &full[n % SLOTS]; }
  __device__ void publish(unsigned n) { arrive_as_a_warp(filling(n)); }

  __device__ const char* await_full(unsigned n) {
    barrier_wait(&full[n % SLOTS], n / SLOTS % 2);
    return tiles[n % SLOTS];
  }
  __device__ void release(unsigned n) { arrive_as_a_warp(&empty[n % SLOTS]); }
};

constexpr int KV_BYTES = tile_bytes(BLOCK_KV, OPERAND_FORMAT);

// An FP8 V has to be transposed, so it passes through two rings.
#ifndef HAS_STORED_V
#define HAS_STORED_V 0
#endif

struct Shared {
  Ring<tile_bytes(BLOCK_Q, OPERAND_FORMAT), 1> q;
  Ring<KV_BYTES, STAGES> k;
#if HAS_STORED_V
  Ring<DIM * ((BLOCK_KV + 127) / 128 * 128), STAGES> v;  // transposed: a row is a dim
  Ring<KV_BYTES, 2> stored_v;  // as it is in global memory
#else
  Ring<KV_BYTES, STAGES> v;
#endif
};
#ifdef SHARED_BYTES
static_assert(sizeof(Shared) == SHARED_BYTES, "the launch must ask for this much");
#endif

// There is one block on each multiprocessor, and it takes many row blocks, so that the loads for one
// overlap the end of the last. Under a causal mask it takes them in pairs, a long and a short one,
// so that all blocks finish together.
template <class Body>
__device__ inline void for_each_work(const Call& call, Body body) {
  const unsigned row_blocks = (call.queries + BLOCK_Q - 1) / BLOCK_Q, items = call.batches * call.heads * row_blocks;
  for (unsigned turn = 0;; turn++) {
    const unsigned item = call.in_pairs ? 2 * (turn / 2 * gridDim.x + blockIdx.x) + turn % 2 : turn * gridDim.x + blockIdx.x;
    if (item >= items) return;
    const unsigned place = item % row_blocks, row_block = place % 2 ? place / 2 : row_blocks - 1 - place / 2;
    body(work_at(call, item / row_blocks, row_block * BLOCK_Q, BLOCK_Q));
  }
}
