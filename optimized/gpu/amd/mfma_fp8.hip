// Rung `hip-mfma-fp8`: the same in FP8, whose instruction takes twice the keys in the same time.
//
// The first product leaves a lane with runs of 4 keys, but an FP8 operand is 8 keys in a row. So
// most of P must change lane between the products.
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
  // It needs the runs `2 * group` and `2 * group + 1`. The upper groups ask for theirs in the
  // other order, so that in each round every lane is asked for only one of its two.
  int group = lane / SIZE, upper = 2 * group / GROUPS;
  unsigned received[2];
#pragma unroll
  for (int round = 0; round < 2; round++) {
    unsigned sent = (group + round) % 2 ? second : first;
    int sender = (2 * group + (upper ^ round)) % GROUPS * SIZE + lane % SIZE;
    received[round] = GROUPS == 2 && round == 0 ? sent : shuffle(sent, sender);  // one is its own
  }
  return {upper ? received[1] : received[0], upper ? received[0] : received[1]};
}

__device__ inline int place_of_run(int run) { return run; }
