// A warp's 16 finished rows on their way to global memory, for the NVIDIA rungs.
#pragma once
#include "softmax.cuh"

// A lane holds runs of 2 dims. An FP8 V is split into even and odd dims, which makes them runs of 4.
constexpr int RUN = bytes_of(V_FORMAT) == 1 ? 4 : 2, RUNS = DIM / 4 / RUN;

__device__ inline int first_dim_of(int run) { return (4 * run + threadIdx.x % 4) * RUN; }
__device__ inline float value_of(const float (&acc)[LANE_OUTPUTS], int half, int run, int i) {
  return acc[2 * RUN * run + 2 * half + (RUN == 4 ? i % 2 * 4 + i / 2 : i)];
}

// The 4 lanes of a row hold 4 words each. Afterwards lane t has what was word t of each of them.
__device__ inline void transpose_among_4_lanes(Words<4>& words) {
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int bit = 1; bit <= 2; bit++) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      unsigned &low = words.word[i], &high = words.word[i | bit];
      const unsigned received = shuffle(lane & bit ? low : high, lane ^ bit);
      low = lane & bit ? received : low;
      high = lane & bit ? high : received;
    }
  }
}

__device__ inline void store_rows(const Call& call, const Work& work, const Softmax& softmax,
                                  const float (&acc)[LANE_OUTPUTS]) {
  const Band band = IS_RAGGED ? work.band : Band{0, 0, 0, call.queries};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = softmax.row(half);
    const bool exists = row < band.q_len;
    const float sum = softmax.row_sum[half], factor = softmax.constants(call, work, half).value_scale / sum;
    if (exists && threadIdx.x % 4 == 0) {
      store_statistics(call, row_index(call, band, work.batch, work.head, row), softmax.row_max[half], sum / (1 << LOG2_PROBS_SCALE));
    }
    auto out = [&](int run, int i) { return sum == 0 ? 0 : value_of(acc, half, run, i) * factor; };
    auto pair = [&](int run, int i) { return pack_pair<OUT_FORMAT>(out(run, i), out(run, i + 1)); };

    // Memory is written in sectors of 32 bytes, so the 4 lanes of a row should fill at least one.
    constexpr int BYTES = bytes_of(OUT_FORMAT);
    char* const out_row = call.out.at(work.batch, work.head, band.q_start + row, 0);
    if (BYTES == 2 && call.v_dim == DIM && RUN == 2) {
#pragma unroll
      for (int run = 0; run < RUNS; run += 4) {
        Words<4> words = {pair(run, 0), pair(run + 1, 0), pair(run + 2, 0), pair(run + 3, 0)};
        transpose_among_4_lanes(words);
        if (exists) store(out_row + 16 * (run + threadIdx.x % 4), words);
      }
    } else if (BYTES == 2 && call.v_dim == DIM) {
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        if (exists) store(out_row + first_dim_of(run) * BYTES, Words<2>{pair(run, 0), pair(run, 2)});
      }
    } else {
#pragma unroll
      for (int i = 0; i < RUNS * RUN; i++) {
        const int dim = first_dim_of(i / RUN) + i % RUN;
        if (exists && dim < call.v_dim) store_float(out_row + dim * BYTES, out(i / RUN, i % RUN), OUT_FORMAT);
      }
    }
  }
}

// Where the keys are split across blocks, each leaves its state for merge.cu.
__device__ inline void store_partial_rows(const Call& call, const Work& work, const Softmax& softmax,
                                          const float (&acc)[LANE_OUTPUTS]) {
  const Band band = IS_RAGGED ? work.band : Band{0, 0, 0, call.queries};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (softmax.query(half) >= band.q_len) continue;
    const long long row = row_index(call, band, work.batch, softmax.head(work, half), softmax.query(half));
    float* const partial = partial_of(call, row, blockIdx.y);
    constexpr float UNSCALE = 1.0f / (1 << LOG2_PROBS_SCALE);
    if (threadIdx.x % 4 == 0) partial[0] = softmax.row_max[half], partial[1] = softmax.row_sum[half] * UNSCALE;
#pragma unroll
    for (int i = 0; i < RUNS * RUN; i++) {
      const int dim = first_dim_of(i / RUN) + i % RUN;
      if (dim < call.v_dim) partial[2 + dim] = value_of(acc, half, i / RUN, i % RUN) * UNSCALE;
    }
  }
}
