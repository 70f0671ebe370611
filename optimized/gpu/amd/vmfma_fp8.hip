// Rung `hip-vmfma-fp8`: the virtual MFMA. It is the same instruction, fed the keys in another order.
//
// A sum does not care in which order its terms come. So P stays in the lane that made it, and V's
// keys are reordered to match. That is free, since V is transposed on its way into LDS anyway.
#define OPERAND_FORMAT E4M3FNUZ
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

// Of the 2 * GROUPS runs in an instruction, those two go side by side.
__device__ inline int place_of_run(int run) {
  return run / (2 * GROUPS) * (2 * GROUPS) + run % GROUPS * 2 + run / GROUPS % 2;
}
