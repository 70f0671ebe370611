// The kernel that the three MFMA rungs share.
//
// It is the online softmax between the two products of mfma_products.cuh.
#pragma once
#include "mfma_products.cuh"

// P is at most 1, and e4m3fnuz reaches 240. Scaling P up saves its small values. row_sum and acc both
// carry the factor.
constexpr float PROBS_SCALE = OPERAND_FORMAT == F16 ? 1 : 128;

// `masked`, for all of a lane's scores. Indices are clamped rather than tested, so that a run's
// 4 loads are in flight together. More at once would spill.
__device__ inline void apply_masks(const Call& call, const Work& work, int head, int query, int first_key,
                                   int group, float slope, float (&scores)[LANE_KEYS]) {
  // Keys are counted from the lane's first, so that the i-th is the constant held_row(i, 0).
  const int origin = first_key + held_row(0, group), last = work.stop - 1 - origin;
  auto entry = [&](const Tensor& tensor, int i) {
    const char* first = tensor.at(work.batch, head, min(query, call.queries - 1), origin);
    return first + min(held_row(i, 0), last) * tensor.stride[3];
  };
  const int lowest = query + work.band.lowest - origin, highest = min(query + work.band.highest - origin, last);
#pragma unroll
  for (int run = 0; run < LANE_KEYS; run += 4) {
    if (call.bias.data) {
      for (int i = run; i < run + 4; i++) scores[i] += load_any_float(entry(call.bias, i), BIAS_FORMAT);
    }
    if (HAS_ALIBI) {
      for (int i = run; i < run + 4; i++) scores[i] += alibi_bias(slope, work.band, query, origin + held_row(i, 0));
    }
    if (call.mask.data) {
      for (int i = run; i < run + 4; i++) scores[i] = *entry(call.mask, i) ? scores[i] : MINUS_INFINITY;
    }
    for (int i = run; i < run + 4; i++) {
      if (held_row(i, 0) < lowest || held_row(i, 0) > highest) scores[i] = MINUS_INFINITY;
    }
  }
}

// The online softmax of one query. Its keys are spread over the groups, so only its max crosses lanes.
struct Softmax {
  float row_max, row_sum;  // row_sum covers this lane's keys alone, until the end

  // Scores that have yet to be multiplied by a positive `scale` go in, and P comes out in their place.
  // It returns what acc must be multiplied by.
  __device__ float step(float (&scores)[LANE_KEYS], float scale) {
    float tile_max = scores[0];
#pragma unroll
    for (int i = 1; i < LANE_KEYS; i++) tile_max = fmaxf(tile_max, scores[i]);
#pragma unroll
    for (int bits = SIZE; bits < LANES; bits *= 2) tile_max = fmaxf(tile_max, shuffle_xor(tile_max, bits));
    const float new_max = fmaxf(row_max, tile_max * scale);
    float shift = finite_or_zero(new_max);
    const float correction = fast_exp(row_max - shift);

    if (fabsf(shift) > LARGEST_FOLDED_SHIFT) {
#pragma unroll
      for (int i = 0; i < LANE_KEYS; i++) scores[i] = rounded_product(scores[i], scale) - shift;
      scale = 1, shift = 0;
    }
    // One multiply-add scales a score, shifts it, changes its base and applies PROBS_SCALE.
    const float factor = scale * LOG2_E, offset = __builtin_log2f(PROBS_SCALE) - shift * LOG2_E;
    float sums[2] = {};  // two, because one instruction adds two pairs
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, offset));
      sums[i % 2] += scores[i];
    }
    row_sum = row_sum * correction + (sums[0] + sums[1]);
    row_max = new_max;
    return correction;
  }
};

// One query's result. Of its dims, this lane holds `held_row(i, group)`.
__device__ inline void store_row(const Call& call, const Band& band, int batch, int head, int query, int group, const Softmax& softmax,
                                 float value_scale, const float (&acc)[DIM_TILES][PER_RESULT]) {
  const long long index = row_index(call, band, batch, head, query);
  if constexpr (IS_DECODE) {  // this block's share of the keys, for merge.cu
    float* const partial = partial_of(call, index, blockIdx.y);
    if (group == 0) partial[0] = softmax.row_max, partial[1] = softmax.row_sum / PROBS_SCALE;
#pragma unroll
    for (int i = 0; i < DIM_TILES * PER_RESULT; i++) partial[2 + held_row(i, group)] = acc[i / PER_RESULT][i % PER_RESULT] / PROBS_SCALE;
    return;
  }
  if (group == 0) store_statistics(call, index, softmax.row_max, softmax.row_sum / PROBS_SCALE);
  const float factor = value_scale / softmax.row_sum;
  constexpr int WIDTH = bytes_of(OUT_FORMAT);
#pragma unroll
  for (int i = 0; i < DIM_TILES * PER_RESULT; i += 4) {  // a run of 4 dims is one store
    Words<WIDTH> run = {};
#pragma unroll
    for (int e = 0; e < 4; e++) {
      float out = softmax.row_sum == 0 ? 0 : acc[i / PER_RESULT][i % PER_RESULT + e] * factor;
      run.word[e * WIDTH / 4] |= narrow(out, OUT_FORMAT) << e * WIDTH % 4 * 8;
    }
    store(call.out.at(batch, head, band.q_start + query, held_row(i, group)), run);
  }
}

// Asking for 2 waves on each SIMD caps the registers at 256. The compiler then keeps the MFMAs'
// results in ordinary registers, and not in accumulation registers that it must copy to and from.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention(const Call call) {
  __shared__ __align__(16) char k_tile[BLOCK_KV * DIM * BYTES];
  __shared__ __align__(16) char v_tile[DIM * BLOCK_KV * BYTES];

  const Work work = IS_DECODE ? find_decode_work(call, BLOCK_Q, BLOCK_KV) : find_work(call, BLOCK_Q);
  const int lane = threadIdx.x % LANES, column = lane % SIZE, group = lane / SIZE;
  const int pack = IS_DECODE ? call.pack : 1, wave_row = work.first_row + threadIdx.x / LANES * SIZE;
  const int query = (wave_row + column) / pack, head = work.head + (wave_row + column) % pack;
  const int first_query = wave_row / pack, last_query = (wave_row + SIZE - 1) / pack;  // of the wave
  const Head constants = IS_DECODE ? head_of(call, work.batch * call.heads + head) : work.constants;

  OwnRow q;
  q.fetch(call.q, work.batch, head, work.band.q_start + query, work.band.q_start + work.band.q_len);

  // A sink is a key that comes before those of the first split, and has no value.
  const float sink = IS_DECODE && blockIdx.y > 0 ? MINUS_INFINITY : constants.sink;
  Softmax softmax = {sink, group == 0 && sink != MINUS_INFINITY ? PROBS_SCALE : 0};
  float acc[DIM_TILES][PER_RESULT] = {};
  NextRows<K_FORMAT> next_k;
  NextTransposed<V_FORMAT> next_v;
  auto fetch = [&](int first_key) {
    const int first_row = work.band.kv_start + first_key, stop_row = work.band.kv_start + work.stop;
    next_k.fetch(call.k, work.batch, work.head / call.k_group, first_row, stop_row);
    next_v.fetch(call.v, work.batch, work.head / call.v_group, first_row, stop_row);
  };
  fetch(work.start);
  const bool is_never_plain = HAS_ALIBI || call.mask.data || call.bias.data || !(constants.score_scale > 0);

  for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV) {
    __syncthreads();  // every wave is done with the last tile
    next_k.stage(k_tile);
    next_v.stage(v_tile);
    __syncthreads();  // this tile is whole
    fetch(first_key + BLOCK_KV);

    // The least and the greatest key - query in this wave's part of the tile.
    const int least = first_key - last_query, greatest = first_key + BLOCK_KV - 1 - first_query;
    if (first_query >= work.band.q_len || least > work.band.highest || greatest < work.band.lowest) continue;

    float scores[LANE_KEYS];
    multiply(k_tile, q, scores);

    // Inside the band nothing is masked, and the scaling is left to the softmax.
    const bool on_edge = least < work.band.lowest || greatest > work.band.highest || first_key + BLOCK_KV > work.stop;
    float scale = constants.score_scale;
    if (on_edge || is_never_plain) {
#pragma unroll
      for (int i = 0; i < LANE_KEYS; i++) scores[i] *= scale;
      scale = 1;
      apply_masks(call, work, head, query, first_key, group, constants.slope, scores);
    }
    const float correction = softmax.step(scores, scale);
#pragma unroll
    for (int i = 0; i < DIM_TILES * PER_RESULT; i++) acc[i / PER_RESULT][i % PER_RESULT] *= correction;
    add_weighted_rows(v_tile, scores, acc);
  }

#pragma unroll
  for (int bits = SIZE; bits < LANES; bits *= 2) softmax.row_sum += shuffle_xor(softmax.row_sum, bits);
  if (query < work.band.q_len) store_row(call, work.band, work.batch, head, query, group, softmax, constants.value_scale, acc);
}
