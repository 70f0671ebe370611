// The kernel that the three MFMA rungs share.
//
// An MFMA's result is laid out like its operand B, never like A. So both products run transposed,
//     S^T = K @ Q^T        O^T = V^T @ P^T
// and a lane stays with one query throughout. Of the rows of a result, it holds runs of 4, which
// the lane groups take in turn.
#pragma once
#include "mfma_tiles.cuh"

// Each rung's file defines these three.
template <int N>
__device__ inline void mfma(Words<2> a, Words<2> b, float (&acc)[N]);
__device__ inline Words<2> probs_operand(const float* probs, int lane);
__device__ inline Words<2> values_operand(const char* v_tile, int dim, int step, int group);

// P is at most 1, and e4m3fnuz reaches 240. Scaling P up saves its small values.
constexpr float PROBS_SCALE = OPERAND_FORMAT == F16 ? 1 : 128;

constexpr int PER_RESULT = SIZE * SIZE / LANES;  // a lane's share of one SIZE x SIZE result
constexpr int KEY_TILES = BLOCK_KV / SIZE, DIM_TILES = DIM / SIZE;
constexpr int LANE_KEYS = BLOCK_KV / GROUPS;

// The row of the i-th value that a lane holds, over results that are stacked.
__device__ inline int held_row(int i, int group) { return (i / 4 * GROUPS + group) * 4 + i % 4; }

__device__ inline Words<2> half_of(Words<4> words, int half) {
  return {words.word[2 * half], words.word[2 * half + 1]};
}

// `masked`, for all of a lane's scores. Indices are clamped rather than tested, so that a run's
// 4 loads are in flight together. More at once would spill.
__device__ inline void apply_masks(const Call& call, const Work& work, int row, int first_key, int group,
                                   float (&scores)[LANE_KEYS]) {
  // Keys are counted from the lane's first, so that the i-th is the constant held_row(i, 0).
  const int origin = first_key + held_row(0, group), last = work.stop - 1 - origin;
  auto entry = [&](const Tensor& tensor, int i) {
    const char* first = tensor.at(work.batch, work.head, min(row, call.queries - 1), origin);
    return first + min(held_row(i, 0), last) * tensor.stride[3];
  };
  const int lowest = row + work.band.lowest - origin, highest = min(row + work.band.highest - origin, last);
#pragma unroll
  for (int run = 0; run < LANE_KEYS; run += 4) {
    if (call.bias.data) {
      for (int i = run; i < run + 4; i++) scores[i] += load_any_float(entry(call.bias, i), BIAS_FORMAT);
    }
    if (call.mask.data) {
      for (int i = run; i < run + 4; i++) scores[i] = *entry(call.mask, i) ? scores[i] : MINUS_INFINITY;
    }
    for (int i = run; i < run + 4; i++) {
      if (held_row(i, 0) < lowest || held_row(i, 0) > highest) scores[i] = MINUS_INFINITY;
    }
  }
}

// Asking for 2 waves on each SIMD caps the registers at 256. The compiler then keeps the MFMAs'
// results in ordinary registers, and not in accumulation registers that it must copy to and from.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention(const Call call) {
  __shared__ __align__(16) char k_tile[BLOCK_KV * DIM * BYTES];
  __shared__ __align__(16) char v_tile[DIM * BLOCK_KV * BYTES];

  const Work work = find_work(call, BLOCK_Q);
  const int lane = threadIdx.x % LANES, column = lane % SIZE, group = lane / SIZE;
  const int wave_row = work.first_row + threadIdx.x / LANES * SIZE, row = wave_row + column;

  // Q stays in registers. Q and K may take the dims in any order, so long as it is the same one: a
  // lane takes 16 bytes at a time, and gives them to two instructions.
  Fragment<OPERAND_FORMAT, PER_CHUNK> q[CHUNKS / GROUPS];
#pragma unroll
  for (int c = 0; c < CHUNKS / GROUPS; c++) {
    q[c].fetch(call.q, work.batch, work.head, row, call.queries, (c * GROUPS + group) * PER_CHUNK);
  }

  // A sink is a key that comes first and has no value. row_sum covers this lane's keys alone, until the end.
  float row_max = work.constants.sink, row_sum = group == 0 && row_max != MINUS_INFINITY ? PROBS_SCALE : 0;
  float acc[DIM_TILES][PER_RESULT] = {};
  NextTile next;
  next.fetch(call, work, work.start);

  for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV) {
    __syncthreads();  // every wave is done with the last tile
    next.stage(k_tile, v_tile);
    __syncthreads();  // this tile is whole
    next.fetch(call, work, first_key + BLOCK_KV);

    // The least and the greatest key - row in this wave's part of the tile.
    const int least = first_key - (wave_row + SIZE - 1), greatest = first_key + BLOCK_KV - 1 - wave_row;
    if (wave_row >= call.queries || least > work.band.highest || greatest < work.band.lowest) continue;

    float scores[LANE_KEYS];
#pragma unroll
    for (int tile = 0; tile < KEY_TILES; tile++) {
      float result[PER_RESULT] = {};
#pragma unroll
      for (int c = 0; c < CHUNKS / GROUPS; c++) {
        Words<4> k = load<4>(k_tile + k_offset(tile * SIZE + column, c * GROUPS + group));
        mfma(half_of(k, 0), half_of(q[c].words, 0), result);
        mfma(half_of(k, 1), half_of(q[c].words, 1), result);
      }
#pragma unroll
      for (int i = 0; i < PER_RESULT; i++) scores[tile * PER_RESULT + i] = result[i] * work.constants.score_scale;
    }

    const bool on_edge = least < work.band.lowest || greatest > work.band.highest || first_key + BLOCK_KV > work.stop;
    if (on_edge || call.mask.data || call.bias.data) apply_masks(call, work, row, first_key, group, scores);

    // The online softmax. A query's keys are spread over the groups, so only its max crosses lanes.
    float new_max = row_max;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) new_max = fmaxf(new_max, scores[i]);
#pragma unroll
    for (int bits = SIZE; bits < LANES; bits *= 2) new_max = fmaxf(new_max, shuffle_xor(new_max, bits));
    const float shift = finite_or_zero(new_max), correction = fast_exp(row_max - shift);
    float probs[LANE_KEYS], tile_sum = 0;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
      // PROBS_SCALE goes in the exponent, where it is free. row_sum and acc both carry it.
      probs[i] = fast_exp2((scores[i] - shift) * LOG2_E + __builtin_log2f(PROBS_SCALE));
      tile_sum += probs[i];
    }
    row_sum = row_sum * correction + tile_sum;
    row_max = new_max;
#pragma unroll
    for (int i = 0; i < DIM_TILES * PER_RESULT; i++) acc[i / PER_RESULT][i % PER_RESULT] *= correction;

#pragma unroll
    for (int step = 0; step < BLOCK_KV / STEP; step++) {
      const Words<2> p = probs_operand(probs + step * STEP / GROUPS, lane);
#pragma unroll
      for (int tile = 0; tile < DIM_TILES; tile++) {
        // V's swizzle repeats every SIZE dims. With that spelt out, the tiles share their addresses.
        const char* v_rows = v_tile + tile * SIZE * BLOCK_KV * BYTES;
        mfma(values_operand(v_rows, column, step, group), p, acc[tile]);
      }
    }
  }

#pragma unroll
  for (int bits = SIZE; bits < LANES; bits *= 2) row_sum += shuffle_xor(row_sum, bits);
  if (row >= call.queries) return;
  if (group == 0) store_statistics(call, row_index(call, work.batch, work.head, row), row_max, row_sum / PROBS_SCALE);
  const float factor = work.constants.value_scale / row_sum;
  constexpr int WIDTH = bytes_of(OUT_FORMAT);
#pragma unroll
  for (int i = 0; i < DIM_TILES * PER_RESULT; i += 4) {  // a run of 4 dims is one store
    Words<WIDTH> run = {};
#pragma unroll
    for (int e = 0; e < 4; e++) {
      float out = row_sum == 0 ? 0 : acc[i / PER_RESULT][i % PER_RESULT + e] * factor;
      run.word[e * WIDTH / 4] |= narrow(out, OUT_FORMAT) << e * WIDTH % 4 * 8;
    }
    store(call.out.at(work.batch, work.head, row, held_row(i, group)), run);
  }
}
