// The kernel that the three MFMA rungs share.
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

// P is at most 1, and e4m3fnuz reaches 240. Scaling P up saves its small values. row_sum and acc both
// carry the factor.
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
__device__ inline void apply_masks(const Call& call, const Work& work, int head, int query, int first_key,
                                   int group, float (&scores)[LANE_KEYS]) {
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
__device__ inline void store_row(const Call& call, int batch, int head, int query, int group, const Softmax& softmax,
                                 float value_scale, const float (&acc)[DIM_TILES][PER_RESULT]) {
  const long long index = row_index(call, batch, head, query);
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
    store(call.out.at(batch, head, query, held_row(i, group)), run);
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

  // Q stays in registers. Q and K may take the dims in any order, so long as it is the same one: a
  // lane takes 16 bytes at a time, and gives them to two instructions.
  Fragment<OPERAND_FORMAT, PER_CHUNK> q[CHUNKS / GROUPS];
#pragma unroll
  for (int c = 0; c < CHUNKS / GROUPS; c++) {
    q[c].fetch(call.q, work.batch, head, query, call.queries, (c * GROUPS + group) * PER_CHUNK);
  }

  // A sink is a key that comes before those of the first split, and has no value.
  const float sink = IS_DECODE && blockIdx.y > 0 ? MINUS_INFINITY : constants.sink;
  Softmax softmax = {sink, group == 0 && sink != MINUS_INFINITY ? PROBS_SCALE : 0};
  float acc[DIM_TILES][PER_RESULT] = {};
  NextTile next;
  next.fetch(call, work, work.start);

  for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV) {
    __syncthreads();  // every wave is done with the last tile
    next.stage(k_tile, v_tile);
    __syncthreads();  // this tile is whole
    next.fetch(call, work, first_key + BLOCK_KV);

    // The least and the greatest key - query in this wave's part of the tile.
    const int least = first_key - last_query, greatest = first_key + BLOCK_KV - 1 - first_query;
    if (first_query >= call.queries || least > work.band.highest || greatest < work.band.lowest) continue;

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
      for (int i = 0; i < PER_RESULT; i++) scores[tile * PER_RESULT + i] = result[i];
    }

    // Inside the band nothing is masked, and the scaling is left to the softmax.
    const bool on_edge = least < work.band.lowest || greatest > work.band.highest || first_key + BLOCK_KV > work.stop;
    float scale = constants.score_scale;
    if (on_edge || call.mask.data || call.bias.data || !(scale > 0)) {
#pragma unroll
      for (int i = 0; i < LANE_KEYS; i++) scores[i] *= scale;
      scale = 1;
      apply_masks(call, work, head, query, first_key, group, scores);
    }
    const float correction = softmax.step(scores, scale);
#pragma unroll
    for (int i = 0; i < DIM_TILES * PER_RESULT; i++) acc[i / PER_RESULT][i % PER_RESULT] *= correction;

#pragma unroll
    for (int step = 0; step < BLOCK_KV / STEP; step++) {
      const Words<2> probs = probs_operand(scores + step * STEP / GROUPS, lane);
      const int place = (GROUPS * step + group) * 2 / BYTES;  // a lane takes 8 bytes: one run, or two
#pragma unroll
      for (int tile = 0; tile < DIM_TILES; tile++) {
        // V's swizzle repeats every SIZE dims. With that spelt out, the tiles share their addresses.
        const char* v_rows = v_tile + tile * SIZE * BLOCK_KV * BYTES;
        mfma(load<2>(v_rows + v_offset(column, place)), probs, acc[tile]);
      }
    }
  }

#pragma unroll
  for (int bits = SIZE; bits < LANES; bits *= 2) softmax.row_sum += shuffle_xor(softmax.row_sum, bits);
  if (query < call.queries) store_row(call, work.batch, head, query, group, softmax, constants.value_scale, acc);
}
