// The kernel that `cuda-mma` and `cuda-mma-fp8` share. It adds tensor cores to simt.cu.
//
// One instruction, mma.sync, multiplies two small matrices whose elements are spread over the registers
// of a warp's 32 lanes. Each warp owns some rows of Q, and their scores, P and output never leave its
// registers. K and V go round a ring of STAGES tiles in shared memory, which cp.async fills while earlier
// tiles are being multiplied. Start at the loop over `first_key`, which has the same three steps as simt.cu.
//
// The sizes are in settings.cuh and softmax.cuh. A warp has WARP_TILES tiles of 16 rows. Of each of those,
// a lane holds LANE_SCORES scores and LANE_OUTPUTS outputs. An instruction sums only 16 terms, or 32 in
// FP8, so Q @ K.T takes QK_STEPS steps and P @ V takes PV_STEPS. Words<n> is n registers of 32 bits.
// With IS_DECODE, heads are packed and keys are split: see `find_decode_work` in call.cuh.
#pragma once
#include "../results.cuh"
#include "mma_operands.cuh"

// These three depend on the format, so mma_16bit.cu and mma_fp8.cu define them. The first two load
// operands of Q @ K.T from shared memory. The third is acc = acc * correction + P @ V.
__device__ inline Words<4> query_operand(const char* q_tile, int first_row, int step);
__device__ inline void key_operands(const char* k_tile, int first_key, int step, Words<2> (&b)[4]);
__device__ inline void add_values(const char* v_tile, const Words<4> (&probs)[WARP_TILES][PV_STEPS],
                                  const Softmax (&softmax)[WARP_TILES], float (&acc)[WARP_TILES][LANE_OUTPUTS]);

// Q stays in registers too, unless the output has taken too many of them. Then each tile reads it again.
constexpr bool HOLDS_Q = WARP_TILES * LANE_OUTPUTS < 96;

constexpr int SPAN = IS_DECODE ? 16 : BLOCK_KV;  // decode's pages are often as small as 16

struct Shared {
  char q[tile_bytes(BLOCK_Q, OPERAND_FORMAT)];
  char k[STAGES][tile_bytes(BLOCK_KV, K_FORMAT)];
  char v[STAGES][tile_bytes(BLOCK_KV, V_FORMAT)];
  alignas(64) Work work;  // for after the loop, which has no registers to spare
};
#ifdef SHARED_BYTES
static_assert(sizeof(Shared) == SHARED_BYTES, "the launch must ask for this much");
#endif

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) attention(const __grid_constant__ Call call) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const Work work = IS_DECODE ? find_decode_work(call, BLOCK_Q, BLOCK_KV) : find_work(call, BLOCK_Q);
  const int pack = IS_DECODE ? call.pack : 1, warp_row = threadIdx.x / LANES * 16 * WARP_TILES;
  if (threadIdx.x == 0) shared.work = work;

  const Matrix keys = keys_of(call, work), values = values_of(call, work);
  auto fetch = [&](unsigned tile) {
    const int first_key = work.start + tile * BLOCK_KV;
    if (first_key < work.stop) {
      stage_spans<BLOCK_KV, SPAN, K_FORMAT, THREADS>(shared.k[tile % STAGES], keys, first_key);
      stage_spans<BLOCK_KV, SPAN, V_FORMAT, THREADS>(shared.v[tile % STAGES], values, first_key);
    }
    commit_copies();  // even an empty group, so that the waits need not know where the keys end
  };
  stage<BLOCK_Q, OPERAND_FORMAT, THREADS>(shared.q, queries_of(call, work, pack), work.first_row);
  commit_copies();
#pragma unroll 1
  for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile);
  wait_copies<STAGES - 1>();
  __syncthreads();  // Q is whole

  Words<4> q[WARP_TILES][QK_STEPS];
  auto load_q = [&](int step) {
#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) q[m][step] = query_operand(shared.q, warp_row + 16 * m, step);
  };
#pragma unroll
  for (int step = 0; HOLDS_Q && step < QK_STEPS; step++) load_q(step);

  Softmax softmax[WARP_TILES];
  float acc[WARP_TILES][LANE_OUTPUTS] = {};
#pragma unroll
  for (int m = 0; m < WARP_TILES; m++) softmax[m].start(call, work, work.first_row + warp_row + 16 * m, pack, blockIdx.y == 0);

  unsigned tile = 0;
  for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV, tile++) {
    wait_copies<STAGES - 2>();
    __syncthreads();  // this tile has arrived, and no warp still reads the previous one, which is refilled next
    fetch(tile + STAGES - 1);

    // scores = Q @ K.T, 32 keys at a time. A lane holds 4 scores of every 8 keys, hence `key / 2`.
    float scores[WARP_TILES][LANE_SCORES] = {};
#pragma unroll
    for (int step = 0; step < QK_STEPS; step++) {
      if (!HOLDS_Q) load_q(step);
#pragma unroll
      for (int key = 0; key < BLOCK_KV; key += 32) {
        Words<2> k[4];
        key_operands(shared.k[tile % STAGES], key, step, k);
#pragma unroll
        for (int m = 0; m < WARP_TILES; m++) mma_32_columns(q[m][step], k, scores[m] + key / 2);
      }
    }

    // The online softmax, and P rounded to the instruction's format.
    Words<4> probs[WARP_TILES][PV_STEPS];
#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) {
      softmax[m].step(call, work, first_key, scores[m]);
      probs_operands(scores[m], probs[m]);
    }

    // acc = acc * correction + P @ V
    add_values(shared.v[tile % STAGES], probs, softmax, acc);
  }

#pragma unroll
  for (int m = 0; m < WARP_TILES; m++) {
    softmax[m].finish();
    if constexpr (IS_DECODE) store_partial_rows(call, shared.work, softmax[m], acc[m]);
    else store_rows(call, shared.work, softmax[m], acc[m]);
  }
}
