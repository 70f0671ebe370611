// Rung `cuda-mma`: m16n8k16 in f16 or bf16. This file makes the operands for mma_attention.cuh.
//
// What it adds to `gpu-simt`: the products run on tensor cores. An FP8 cache stays in bytes as far
// as the registers, so it costs half the traffic at every level.
#include "mma_attention.cuh"

// Bytes FIRST and SECOND of a word, widened to a pair of operands.
template <int FORMAT, int FIRST, int SECOND>
__device__ inline unsigned widen_pair(unsigned word) {
  const unsigned bytes = __byte_perm(word, 0, 0x4400 | SECOND << 4 | FIRST);
  if constexpr (FORMAT == E5M2 || (FORMAT == E4M3FN && CONVERTS_FP8)) {
    // An e5m2 is the top half of an f16.
    const unsigned halves = FORMAT == E5M2 ? __byte_perm(bytes, 0, 0x1404) : e4m3fn_pair_to_f16(bytes);
    return OPERAND_FORMAT == F16 ? halves : pack_bf16(widen_f16(halves & 0xffff), widen_f16(halves >> 16));
  } else {
    return pack_pair<OPERAND_FORMAT>(widen(bytes & 0xff, FORMAT), widen(bytes >> 8, FORMAT));
  }
}

// 16 queries by the 16 dims of a step.
__device__ inline Words<4> query_operand(const char* q_tile, int first_row, int step) {
  if (bytes_of(K_FORMAT) == 2) return load_rows(q_tile, first_row, step);
  // Of an FP8 K, ldmatrix gives lane 4 g + t the dims 4 t to 4 t + 3. Q takes them in that order too.
  const int g = threadIdx.x % LANES / 4, t = threadIdx.x % 4;
  const char* own = q_tile + tile_offset<BLOCK_Q>(first_row + g, 2 * step + t / 2) + t % 2 * 8;
  const Words<2> upper = load<2>(own), lower = load<2>(own + 8 * 128);
  return {upper.word[0], lower.word[0], upper.word[1], lower.word[1]};
}

// 32 keys by the 16 dims of a step.
__device__ inline void key_operands(const char* k_tile, int first_key, int step, Words<2> (&b)[4]) {
  if (bytes_of(K_FORMAT) == 2) return load_keys(k_tile, first_key, step, b);
  const int own = tile_offset<BLOCK_KV>(threadIdx.x % LANES, 0);
  const Words<4> bytes = load_matrices(k_tile + moved<BLOCK_KV>(own, first_key, step));
#pragma unroll
  for (int i = 0; i < 4; i++) b[i] = {widen_pair<K_FORMAT, 0, 1>(bytes.word[i]), widen_pair<K_FORMAT, 2, 3>(bytes.word[i])};
}

// The 16 keys of a step by 32 dims.
__device__ inline void value_operands(const char* v_tile, int step, int first_dim, Words<2> (&b)[4]) {
  if (bytes_of(V_FORMAT) == 2) return load_values(v_tile, step, first_dim, b);
  const int lane = threadIdx.x % LANES, own = tile_offset<BLOCK_KV>(lane % 16, lane / 16);
  const Words<4> v = load_matrices_transposed(v_tile + moved<BLOCK_KV>(own, 16 * step, first_dim / 16));
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    // A word holds two keys of two dims, which go to an operand for even and one for odd dims.
    const unsigned early = v.word[i], late = v.word[i + 1];  // keys 0 to 7, and 8 to 15
    b[i] = {widen_pair<V_FORMAT, 0, 2>(early), widen_pair<V_FORMAT, 0, 2>(late)};
    b[i + 1] = {widen_pair<V_FORMAT, 1, 3>(early), widen_pair<V_FORMAT, 1, 3>(late)};
  }
}

// acc = acc * correction + P @ V
__device__ inline void add_values(const char* v_tile, const Words<4> (&probs)[WARP_TILES][PV_STEPS],
                                  const Softmax (&softmax)[WARP_TILES], float (&acc)[WARP_TILES][LANE_OUTPUTS]) {
#pragma unroll
  for (int m = 0; m < WARP_TILES; m++) rescale(acc[m], softmax[m].correction);
#pragma unroll
  for (int step = 0; step < PV_STEPS; step++) {
#pragma unroll
    for (int dim = 0; dim < DIM; dim += 32) {
      Words<2> v[4];
      value_operands(v_tile, step, dim, v);
#pragma unroll
      for (int m = 0; m < WARP_TILES; m++) mma_32_columns(probs[m][step], v, acc[m] + dim / 2);
    }
  }
}
