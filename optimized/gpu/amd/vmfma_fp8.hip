// Rung `hip-vmfma-fp8`: the virtual MFMA. It is the same instruction, fed the keys in another order.
//
// A sum does not care in which order its terms come. So P stays in the lane that made it, and V is
// read to match: two interleaved reads of 4 keys, in place of one of 8.
#define OPERAND_FORMAT E4M3FNUZ
#define VIRTUAL 1
#include "mfma_attention.cuh"

template <int N>
__device__ inline void mfma(Words<2> a, Words<2> b, float (&acc)[N]) {
  mfma_fp8(a, b, acc);
}

__device__ inline Words<2> probs_operand(const float* probs, int lane) {
  // This lane holds the runs `group` and `GROUPS + group`.
  unsigned first = pack_e4m3fnuz(probs[0], probs[1], probs[2], probs[3]);
  unsigned second = pack_e4m3fnuz(probs[4], probs[5], probs[6], probs[7]);
  return {first, second};
}

__device__ inline Words<2> values_operand(const char* v_tile, int dim, int step, int group) {
  int run = 2 * GROUPS * step + group;
  return {load<1>(v_tile + v_offset(dim, run)).word[0], load<1>(v_tile + v_offset(dim, run + GROUPS)).word[0]};
}
