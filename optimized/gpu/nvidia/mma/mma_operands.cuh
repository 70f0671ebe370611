// Operands of mma.sync that need no conversion. A step is 32 bytes of a row, in any format.
#pragma once
#include "../softmax.cuh"

// A warp has WARP_TILES times 16 rows. With two, each operand B that it loads serves two products.
constexpr int THREADS = LANES * WARPS, BLOCK_Q = 16 * WARP_TILES * WARPS;

// A: its four registers are the upper and the lower 8 rows of one chunk, then of the next.
__device__ inline Words<4> load_rows(const char* q_tile, int first_row, int step) {
  const int lane = threadIdx.x % LANES, own = tile_offset<BLOCK_Q>(lane % 16, lane / 16);
  return load_matrices(q_tile + moved<BLOCK_Q>(own, first_row, 2 * step));
}

// Four B, of 8 keys each: its two registers are two chunks of the same rows.
__device__ inline void load_keys(const char* k_tile, int first_key, int step, Words<2> (&b)[4]) {
  const int lane = threadIdx.x % LANES, own = tile_offset<BLOCK_KV>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Words<4> k = load_matrices(k_tile + moved<BLOCK_KV>(own, first_key + 8 * i, 2 * step));
    b[i] = {k.word[0], k.word[1]};
    b[i + 1] = {k.word[2], k.word[3]};
  }
}

// Four B, of 16 keys by 8 dims each. B wants keys side by side, which the transposing load sees to.
__device__ inline void load_values(const char* v_tile, int step, int first_dim, Words<2> (&b)[4]) {
  const int lane = threadIdx.x % LANES, own = tile_offset<BLOCK_KV>(lane % 16, lane / 16);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Words<4> v = load_matrices_transposed(v_tile + moved<BLOCK_KV>(own, 16 * step, first_dim / 8 + i));
    b[i] = {v.word[0], v.word[1]};
    b[i + 1] = {v.word[2], v.word[3]};
  }
}

__device__ inline void mma_32_columns(const Words<4>& a, const Words<2> (&b)[4], float* acc) {
#pragma unroll
  for (int i = 0; i < 4; i++) mma<OPERAND_FORMAT>(a, b[i], acc + 4 * i);
}
