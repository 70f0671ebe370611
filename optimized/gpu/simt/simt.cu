// Rung `gpu-simt`: FlashAttention with blocks, shared memory and shuffles, for CUDA and for HIP.
//
// It is the loop of tiled.pyx, with each tile shared among the 128 threads of a block. Every thread runs
// `attention`, which `__global__` marks as a kernel. threadIdx.x is a thread's number in its block,
// blockIdx.x picks a head and 32 queries, and blockIdx.y picks 128 columns of V.
//
// The threads bring K and V into `__shared__` memory together. At a barrier, `__syncthreads`, each waits
// for all the others, which keeps readers and writers apart. A team of 16 threads, its lanes, owns 4
// query rows, and finds a row's max and sum by shuffles. A team fits in a wave of 32 and in one of 64.
//
// Start at the loop over `first_key`. simt_tiles.cuh has the sizes and the two products, and
// simt_keys.cuh finds each key. In call.cuh, `Call` is the `Problem` and `Work` this block's share of it.
#include "simt_keys.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attention(const Call given, const Extras given_extras) {
  __shared__ Call call;  // copies, which spare registers
  __shared__ Extras extras;
  copy_to_shared(call, given);
  copy_to_shared(extras, given_extras);
  __syncthreads();

  __shared__ __align__(16) Tile q_tile;
  __shared__ __align__(16) Tile kv_tile;  // K, then V
  __shared__ __align__(16) WeightsTile probs_tile;

  const Keys keys = find_keys(call, extras);
  const Work& work = keys.work;
  const int lane = team_lane(), first_row = work.first_row + team_row();
  const bool has_rows = first_row < work.band.q_len;
  const int first_column = blockIdx.y * CHUNK, columns = min(CHUNK, call.v_dim - first_column);

  float row_max[ROWS], row_sum[ROWS];  // row_sum covers this lane's keys alone, until the end
  float acc[ROWS][QUADS][4] = {};
  for (int r = 0; r < ROWS; r++) {  // a sink is a key that comes first and has no value
    row_max[r] = work.constants.sink;
    row_sum[r] = lane == 0 && work.constants.sink != MINUS_INFINITY;
  }

  for (int first_key = work.start; first_key < work.stop; first_key += BLOCK_KV) {
    auto cached = [&](int r) { return keys.place_of(first_key + r); };

    // scores = Q @ K.T, for the team's rows and the keys lane and lane + 16.
    float scores[ROWS][KEYS] = {};
    for (int first_dim = 0; first_dim < call.dim; first_dim += CHUNK) {
      int dims = min(CHUNK, call.dim - first_dim);
      if (first_key == work.start || call.dim > CHUNK) {
        stage(q_tile, call.q, work.head, rows_from(work.batch, work.band.q_start, work.first_row, work.band.q_len), first_dim, dims);
      }
      stage(kv_tile, call.k, work.head / call.k_group, cached, first_dim, dims, &extras.k_scales);
      __syncthreads();  // K is whole
      if (has_rows) add_products(q_tile, kv_tile, dims, scores);
      __syncthreads();  // everyone is done with K
    }

    // The online softmax.
    float correction[ROWS];
    Words<ROWS> probs[KEYS];
#pragma unroll  // or the arrays that `r` indexes could not stay in registers
    for (int r = 0; r < ROWS; r++) {
      float new_max = row_max[r];
      for (int j = 0; j < KEYS; j++) {
        float score = scores[r][j] * work.constants.score_scale;
        if (call.softcap) score = call.softcap * tanhf(score / call.softcap);
        scores[r][j] = masked(call, work, score, first_row + r, keys.key_at(first_key + lane + TEAM * j), call.bias.format);
        new_max = fmaxf(new_max, scores[r][j]);
      }
      for (int bits = 1; bits < TEAM; bits *= 2) new_max = fmaxf(new_max, shuffle_xor(new_max, bits));
      float shift = finite_or_zero(new_max), tile_sum = 0;
      correction[r] = fast_exp(row_max[r] - shift);
      for (int j = 0; j < KEYS; j++) {
        float prob = fast_exp(scores[r][j] - shift);
        probs[j].word[r] = __float_as_uint(prob);
        tile_sum += prob;
      }
      row_sum[r] = row_sum[r] * correction[r] + tile_sum;
      row_max[r] = new_max;
    }
    for (int j = 0; j < KEYS; j++) store(&probs_tile[lane + TEAM * j][team_row()], probs[j]);

    // acc = acc * correction + P @ V.
    stage(kv_tile, call.v, work.head / call.v_group, cached, first_column, columns, &extras.v_scales);
    __syncthreads();  // V and P are whole
    if (has_rows) add_weighted_rows(probs_tile, kv_tile, min(BLOCK_KV, work.stop - first_key), columns, correction, acc);
    __syncthreads();  // everyone is done with V and P
  }

#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    for (int bits = 1; bits < TEAM; bits *= 2) row_sum[r] += shuffle_xor(row_sum[r], bits);
    int row = first_row + r;
    if (row >= work.band.q_len) continue;
    if (lane == 0 && blockIdx.y == 0) store_statistics(call, row_index(call, work.band, work.batch, work.head, row), row_max[r], row_sum[r]);
#pragma unroll
    for (int i = 0; i < QUADS * 4; i++) {
      int column = 4 * (lane + TEAM * (i / 4)) + i % 4;
      if (column >= columns) continue;
      float out = row_sum[r] == 0 ? 0 : acc[r][i / 4][i % 4] / row_sum[r] * work.constants.value_scale;
      store_float(call.out.at(work.batch, work.head, work.band.q_start + row, first_column + column), out, call.out.format);
    }
  }
}
