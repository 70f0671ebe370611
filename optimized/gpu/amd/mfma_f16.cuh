// The operands of an f16 MFMA, for both passes of `hip-mfma`.
//
// The first product leaves a lane with runs of 4 keys, and an f16 operand is one such run. So P is
// already where the second product needs it.
#pragma once
#define OPERAND_FORMAT F16
#include "mfma_products.cuh"

template <int N>
__device__ inline void mfma(Words<2> a, Words<2> b, float (&acc)[N]) {
  mfma_f16(a, b, acc);
}

__device__ inline Words<2> probs_operand(const float* probs, int lane) {
  return {pack_f16(probs[0], probs[1]), pack_f16(probs[2], probs[3])};
}

__device__ inline int place_of_run(int run) { return run; }
