// The online softmax on 16 rows of a tensor-core result, for the NVIDIA rungs.
//
// mma.sync and wgmma lay a result out alike. Lane 4 g + t holds rows g and g + 8, its two "halves",
// and of every 8 columns the two from 2 t on. So a row lies within 4 lanes, and a lane's i-th value is
// in half i / 2 % 2, at column 8 (i / 4) + i % 2 + 2 t.
#pragma once
#include "tiles.cuh"

constexpr bool IS_FP8 = OPERAND_FORMAT == E4M3FN;
constexpr int STEP = IS_FP8 ? 32 : 16;  // the K of an instruction
constexpr int QK_STEPS = DIM / STEP, PV_STEPS = BLOCK_KV / STEP;
constexpr int LANE_SCORES = BLOCK_KV / 2, LANE_OUTPUTS = DIM / 2;

// e4m3 reaches 448, so P is scaled by 256 to keep its small values. row_sum and acc both carry that.
constexpr int LOG2_PROBS_SCALE = IS_FP8 ? 8 : 0;

__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <int FORMAT>
__device__ inline unsigned pack_pair(float low, float high) {
  return FORMAT == BF16 ? pack_bf16(low, high) : pack_f16(low, high);
}

// P as operands A, with no value changing lane. In 16 bits, two results side by side are laid out
// like an A. In FP8, A wants runs of 4 keys where a lane has runs of 2. It takes two runs that are 8
// keys apart instead, and V's keys are put in the same order, so the sum is unchanged.
__device__ inline void probs_operands(const float (&probs)[LANE_SCORES], Words<4> (&operands)[PV_STEPS]) {
#pragma unroll
  for (int i = 0; i < 4 * PV_STEPS; i++) {
    unsigned& word = operands[i / 4].word[i % 4];
    if constexpr (IS_FP8) {
      const float* run = probs + i / 2 * 8 + i % 2 * 2;
      word = pack_e4m3fn(run[0], run[1], run[4], run[5]);
    } else {
      word = pack_pair<OPERAND_FORMAT>(probs[2 * i], probs[2 * i + 1]);
    }
  }
}

// cap * tanh(score / cap). tanhf has a second formula for small values, whose registers would spill.
__device__ inline float capped(float score, float cap) {
  const float small = fast_exp2(-2 * LOG2_E * fabsf(__fdividef(score, cap)));
  return copysignf(cap * __fdividef(1 - small, 1 + small), score);
}

// A multiprocessor takes only 16 exponentials a cycle, which in FP8 is slower than its products. So
// some go to the multiply-add units instead, as 2^whole * 2^fraction. This is as exact as fast_exp2.
__device__ inline float polynomial_exp2(float x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // a sum with it has a whole number, biased, in its last bits
  x = x < -127 ? -127 : x;  // whose biased exponent is 0, so that -inf gives 0
  const float rounded = x + ROUNDER, fraction = x - (rounded - ROUNDER);
  float power = 0.00132647273f;  // the minimax coefficients on [-0.5, 0.5]
  power = fmaf(power, fraction, 0.00967151299f);
  power = fmaf(power, fraction, 0.0555073358f);
  power = fmaf(power, fraction, 0.240222424f);
  power = fmaf(power, fraction, 0.693147004f);
  return fmaf(power, fraction, 1) * __uint_as_float(__float_as_uint(rounded) << 23);
}
__device__ constexpr bool takes_polynomial(int i, int every = POLYNOMIAL_EVERY) { return every && i % every == 0; }

// Once a row's max has settled, its correction is 1.
__device__ inline void rescale(float (&acc)[LANE_OUTPUTS], const float (&correction)[2]) {
  if (correction[0] == 1 && correction[1] == 1) return;
#pragma unroll
  for (int i = 0; i < LANE_OUTPUTS; i++) acc[i] *= correction[half_of(i)];
}

struct Softmax {
  int first_row;  // of the warp's 16
  int pack;  // row r is query r / pack of head work.head + r % pack
  float score_scale[2], row_max[2];
  float row_sum[2];  // of this lane's keys alone, until `finish`
  float correction[2];  // what the last tile asks acc to be multiplied by

  __device__ int row(int half) const { return first_row + unhoisted(threadIdx.x) % LANES / 4 + 8 * half; }
  __device__ int query(int half) const { return row(half) / pack; }
  __device__ int head(const Work& work, int half) const { return work.head + row(half) % pack; }
  __device__ Head constants(const Call& call, const Work& work, int half) const {
    return head_of(call, work.batch * call.heads + head(work, half));
  }

  // A sink is a key that comes first and has no value.
  __device__ void start(const Call& call, const Work& work, int warp_row, int heads, bool counts_sink) {
    first_row = warp_row, pack = heads;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      score_scale[half] = constants(call, work, half).score_scale;
      row_max[half] = counts_sink ? constants(call, work, half).sink : MINUS_INFINITY;
      row_sum[half] = threadIdx.x % 4 == 0 && row_max[half] != MINUS_INFINITY ? 1 << LOG2_PROBS_SCALE : 0;
    }
  }

  // Products of Q and K become logits: scaled, capped, biased and masked.
  __device__ void to_logits(const Call& call, const Work& work, int first_key, float (&scores)[LANE_SCORES]) const {
#pragma unroll
    for (int i = 0; i < LANE_SCORES; i++) scores[i] *= score_scale[half_of(i)];
    if (HAS_EXTRAS && call.softcap) {
#pragma unroll
      for (int i = 0; i < LANE_SCORES; i++) scores[i] = capped(scores[i], call.softcap);
    }

    // Keys are counted from the lane's first, so that the i-th is the constant column_of(i).
    const int origin = first_key + threadIdx.x % 4 * 2, last = work.stop - 1 - origin;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      auto first_entry = [&](const Tensor& tensor) {
        return tensor.at(work.batch, head(work, half), min(query(half), call.queries - 1), origin);
      };
      // A pointer steps from entry to entry, because an address for each would cost too many registers.
      if (HAS_EXTRAS && call.bias.data) {
        const char* entry = first_entry(call.bias);
#pragma unroll
        for (int i = 0; i < LANE_SCORES; i++) {
          if (half_of(i) != half) continue;
          scores[i] += column_of(i) <= last ? load_any_float(entry, BIAS_FORMAT) : 0;
          entry += (i % 2 ? 7 : 1) * call.bias.stride[3];
        }
      }
      if (HAS_EXTRAS && call.mask.data) {
        const char* entry = first_entry(call.mask);
#pragma unroll
        for (int i = 0; i < LANE_SCORES; i++) {
          if (half_of(i) != half) continue;
          scores[i] = (column_of(i) <= last ? *entry : 0) ? scores[i] : MINUS_INFINITY;
          entry += (i % 2 ? 7 : 1) * call.mask.stride[3];
        }
      }
      if (HAS_ALIBI) {
        const float slope = constants(call, work, half).slope;
#pragma unroll
        for (int i = 0; i < LANE_SCORES; i++) {
          if (half_of(i) == half) scores[i] += alibi_bias(slope, work.band, query(half), origin + column_of(i));
        }
      }
      const int diagonal = query(half) - origin;
      const int lowest = diagonal + work.band.lowest, highest = min(diagonal + work.band.highest, last);
#pragma unroll
      for (int i = 0; i < LANE_SCORES; i++) {
        if (half_of(i) == half && (column_of(i) < lowest || column_of(i) > highest)) scores[i] = MINUS_INFINITY;
      }
    }
  }

  // One tile: products of Q and K go in, and P comes out in their place.
  __device__ void step(const Call& call, const Work& work, int first_key, float (&scores)[LANE_SCORES]) {
    // Inside the band nothing is masked, and the scaling is left to the exponent's multiply-add.
    const int least = first_key - (first_row + 15) / pack, greatest = first_key + BLOCK_KV - 1 - first_row / pack;
    const bool on_edge = least < work.band.lowest || greatest > work.band.highest || first_key + BLOCK_KV > work.stop;
    float scale[2] = {score_scale[0], score_scale[1]};  // what the scores have yet to be multiplied by
    if (HAS_EXTRAS || on_edge || !(scale[0] > 0 && scale[1] > 0)) {
      to_logits(call, work, first_key, scores);
      scale[0] = scale[1] = 1;
    }

    float shift[2] = {MINUS_INFINITY, MINUS_INFINITY};
#pragma unroll
    for (int i = 0; i < LANE_SCORES; i++) shift[half_of(i)] = fmaxf(shift[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float new_max = fmaxf(shift[half], shuffle_xor(shift[half], 1));
      new_max = fmaxf(row_max[half], fmaxf(new_max, shuffle_xor(new_max, 2)) * scale[half]);
      shift[half] = finite_or_zero(new_max);
      correction[half] = fast_exp(row_max[half] - shift[half]);
      row_max[half] = new_max;
    }

    if (fmaxf(fabsf(shift[0]), fabsf(shift[1])) > LARGEST_FOLDED_SHIFT) {
#pragma unroll
      for (int i = 0; i < LANE_SCORES; i++) scores[i] = rounded_product(scores[i], scale[half_of(i)]) - shift[half_of(i)];
      scale[0] = scale[1] = 1;
      shift[0] = shift[1] = 0;
    }

    float tile_sum[2] = {};
#pragma unroll
    for (int i = 0; i < LANE_SCORES; i++) {
      const int half = half_of(i);
      const float exponent = fmaf(scores[i], scale[half] * LOG2_E, LOG2_PROBS_SCALE - shift[half] * LOG2_E);
      scores[i] = takes_polynomial(i) ? polynomial_exp2(exponent) : fast_exp2(exponent);
      tile_sum[half] += scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) row_sum[half] = row_sum[half] * correction[half] + tile_sum[half];
  }

  __device__ void finish() {
#pragma unroll
    for (int i = 0; i < 4; i++) row_sum[i % 2] += shuffle_xor(row_sum[i % 2], 1 + i / 2);
  }
};
