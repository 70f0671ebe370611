// Rung `cuda-mma-fp8`: m16n8k32 in e4m3. This file makes the operands for mma_attention.cuh.
//
// What it adds to `cuda-mma`: twice the K in an instruction, and so a result that is no longer laid
// out like an operand A. As in `hip-vmfma-fp8`, P stays in its lane and V's keys are reordered to
// suit it. See `probs_operands` and `transpose_values`.
#define OPERAND_FORMAT E4M3FN
#include "mma_attention.cuh"

__device__ inline Words<4> query_operand(const char* q_tile, int first_row, int step) {
  return load_rows(q_tile, first_row, step);
}

__device__ inline void key_operands(const char* k_tile, int first_key, int step, Words<2> (&b)[4]) {
  load_keys(k_tile, first_key, step, b);
}

// acc = acc * correction + P @ V. FP8 tensor cores keep only 14 bits of a sum, so each tile is summed
// from zero and then added in f32. That costs nothing, since acc had to be multiplied anyway.
__device__ inline void add_values(const char* v_tile, const Words<4> (&probs)[WARP_TILES][PV_STEPS],
                                  const Softmax (&softmax)[WARP_TILES], float (&acc)[WARP_TILES][LANE_OUTPUTS]) {
#pragma unroll
  for (int dim = 0; dim < DIM; dim += 32) {
    float sum[WARP_TILES][16] = {};
#pragma unroll
    for (int step = 0; step < PV_STEPS; step++) {
      Words<2> v[4];
      transpose_values<BLOCK_KV>(v_tile, 32 * step, dim / 16, v[0], v[1]);
      transpose_values<BLOCK_KV>(v_tile, 32 * step, dim / 16 + 1, v[2], v[3]);
#pragma unroll
      for (int m = 0; m < WARP_TILES; m++) mma_32_columns(probs[m][step], v, sum[m]);
    }
#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) {
#pragma unroll
      for (int i = 0; i < 16; i++) acc[m][dim / 2 + i] = acc[m][dim / 2 + i] * softmax[m].correction[half_of(i)] + sum[m][i];
    }
  }
}
