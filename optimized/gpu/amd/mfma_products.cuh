// The two products of attention on MFMAs.
//
// An MFMA's result is laid out like its operand B, never like A. So both products run transposed,
//     S^T = K @ Q^T        O^T = V^T @ P^T
// and a lane stays with one query throughout. Of the rows of a result, it holds runs of 4, which
// the lane groups take in turn.
#pragma once
#include "mfma_tiles.cuh"

// Each rung's file defines these two, and `place_of_run`.
template <int N>
__device__ inline void mfma(Words<2> a, Words<2> b, float (&acc)[N]);
__device__ inline Words<2> probs_operand(const float* probs, int lane);

constexpr int PER_RESULT = SIZE * SIZE / LANES;  // a lane's share of one SIZE x SIZE result
constexpr int KEY_TILES = BLOCK_KV / SIZE, DIM_TILES = DIM / SIZE;
constexpr int LANE_KEYS = BLOCK_KV / GROUPS;

// The row of the i-th value that a lane holds, over results that are stacked.
__device__ inline int held_row(int i, int group) { return (i / 4 * GROUPS + group) * 4 + i % 4; }

__device__ inline Words<2> half_of(Words<4> words, int half) {
  return {words.word[2 * half], words.word[2 * half + 1]};
}

// A lane's share of its query, which stays in registers. Q and K may take the dims in any order, so
// long as it is the same one: a lane takes 16 bytes at a time, and gives them to two instructions.
struct OwnRow {
  Fragment<OPERAND_FORMAT, PER_CHUNK> chunks[CHUNKS / GROUPS];

  __device__ void fetch(const Tensor& tensor, int batch, int head, int row, int stop) {
    const int group = threadIdx.x % LANES / SIZE;
#pragma unroll
    for (int c = 0; c < CHUNKS / GROUPS; c++) chunks[c].fetch(tensor, batch, head, row, stop, (c * GROUPS + group) * PER_CHUNK);
  }
};

// S^T = K @ Q^T
__device__ inline void multiply(const char* k_tile, const OwnRow& q, float (&scores)[LANE_KEYS]) {
  const int lane = threadIdx.x % LANES, column = lane % SIZE, group = lane / SIZE;
#pragma unroll
  for (int tile = 0; tile < KEY_TILES; tile++) {
    float result[PER_RESULT] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS / GROUPS; c++) {
      Words<4> k = load<4>(k_tile + k_offset(tile * SIZE + column, c * GROUPS + group));
      mfma(half_of(k, 0), half_of(q.chunks[c].words, 0), result);
      mfma(half_of(k, 1), half_of(q.chunks[c].words, 1), result);
    }
#pragma unroll
    for (int i = 0; i < PER_RESULT; i++) scores[tile * PER_RESULT + i] = result[i];
  }
}

// O^T += V^T @ P^T
__device__ inline void add_weighted_rows(const char* v_tile, const float (&weights)[LANE_KEYS], float (&acc)[DIM_TILES][PER_RESULT]) {
  const int lane = threadIdx.x % LANES, column = lane % SIZE, group = lane / SIZE;
#pragma unroll
  for (int step = 0; step < BLOCK_KV / STEP; step++) {
    const Words<2> probs = probs_operand(weights + step * STEP / GROUPS, lane);
    const int place = (GROUPS * step + group) * 2 / BYTES;  // a lane takes 8 bytes: one run, or two
#pragma unroll
    for (int tile = 0; tile < DIM_TILES; tile++) {
      // V's swizzle repeats every SIZE dims. With that spelt out, the tiles share their addresses.
      const char* v_rows = v_tile + tile * SIZE * BLOCK_KV * BYTES;
      mfma(load<2>(v_rows + v_offset(column, place)), probs, acc[tile]);
    }
  }
}
