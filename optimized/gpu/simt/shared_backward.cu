// The kernels that the backward passes of all GPU rungs share: one comes before them, and two after.
#include "simt_weights.cuh"

// The max and the sum of the team's rows, by the online softmax with no values. Each lane gets them.
__device__ inline void find_max_and_sum(Shared& shared, const Share& share, float (&row_max)[ROWS], float (&row_sum)[ROWS]) {
  const Call& call = shared.call;
  const int head = share.first_head;
  const float sink = head_of(call, share.batch * call.heads + head).sink;
  for (int r = 0; r < ROWS; r++) row_max[r] = sink, row_sum[r] = team_lane() == 0 && sink != MINUS_INFINITY;

  for (int first_key = share.start; first_key < share.stop; first_key += BLOCK_KV) {
    float logits[ROWS][KEYS] = {}, slope;
    multiply(shared, share, head, false, first_key, logits);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      float new_max = row_max[r];
      for (int j = 0; j < KEYS; j++) {
        const int query = share.first + team_row() + r, key = first_key + team_lane() + TEAM * j;
        logits[r][j] = share.pairs(query, key) ? logit_of(call, share, head, query, key, logits[r][j], call.bias.format, slope) : MINUS_INFINITY;
        new_max = fmaxf(new_max, logits[r][j]);
      }
      for (int bits = 1; bits < TEAM; bits *= 2) new_max = fmaxf(new_max, shuffle_xor(new_max, bits));
      row_sum[r] *= fast_exp(row_max[r] - finite_or_zero(new_max));
      for (int j = 0; j < KEYS; j++) row_sum[r] += fast_exp(logits[r][j] - finite_or_zero(new_max));
      row_max[r] = new_max;
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    for (int bits = 1; bits < TEAM; bits *= 2) row_sum[r] += shuffle_xor(row_sum[r], bits);
  }
}

// Each query's `Row`. A large lse has lost the logarithm of its row's sum, so a block that has one finds
// the sums again: see `_shift_and_log_sum` in reference/backward.py.
extern "C" __global__ void __launch_bounds__(THREADS) prepare_rows(const Call given_call, const Backward given_back) {
  Shared& shared = shared_memory_with(given_call, given_back);
  const Call& call = shared.call;
  const Backward& back = shared.back;

  const Share share = find_share(call, back, GRAD_Q, BLOCK_Q);
  const int batch = share.batch, head = share.first_head, q_start = share.band.q_start;
  auto statistic = [&](const Tensor& tensor, int query) { return load_any_float(tensor.at(0, batch, head, q_start + query), tensor.format); };
  auto is_large = [&](float lse) { return fabsf(lse) >= back.large_lse && fabsf(lse) <= LARGEST_FLOAT; };
  bool has_large = false;
  for (int query = share.first; query < min(share.first + BLOCK_Q, share.own_stop); query++) has_large |= is_large(statistic(back.lse, query));
  float row_max[ROWS] = {}, row_sum[ROWS] = {};
  if (has_large) find_max_and_sum(shared, share, row_max, row_sum);

#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const int query = share.first + team_row() + r;
    auto element = [&](const Tensor& tensor, int dim) { return load_any_float(tensor.at(batch, head, q_start + query, dim), tensor.format); };
    float delta = 0;  // grad_out . out - grad_lse
    for (int dim = team_lane(); query < share.own_stop && dim < call.v_dim; dim += TEAM) {
      delta += element(back.grad_out, dim) * element(call.out, dim);
    }
    for (int bits = 1; bits < TEAM; bits *= 2) delta += shuffle_xor(delta, bits);
    if (team_lane() > 0 || query >= share.own_stop) continue;
    if (back.grad_lse.data) delta -= statistic(back.grad_lse, query);

    const float lse = statistic(back.lse, query);
    const bool is_whole = is_large(lse) && (lse - row_max[r]) - logf(row_sum[r]) <= back.lse_roundoff * fabsf(lse);
    back.rows[row_index(call, share.band, batch, head, query)] = {is_whole ? row_max[r] : lse, is_whole ? logf(row_sum[r]) * LOG2_E : 0, delta, 0};
  }
}

// A block gives one tile of the bias's gradient. Along an axis on which the bias is broadcast, which has
// the stride 0, there is one tile, and its block walks the whole axis and sums.
extern "C" __global__ void __launch_bounds__(THREADS) bias_gradient(const Call given_call, const Backward given_back) {
  Shared& shared = shared_memory_with(given_call, given_back);
  const Call& call = shared.call;
  const Tensor& gradient = shared.back.grad_bias;

  const int sizes[4] = {call.batches, call.heads, call.queries, shared.back.keys}, steps[4] = {1, 1, BLOCK_Q, BLOCK_KV};
  int start[4], stop[4], block = blockIdx.x;
#pragma unroll
  for (int axis = 3; axis >= 0; axis--) {
    const int tiles = gradient.stride[axis] ? (sizes[axis] + steps[axis] - 1) / steps[axis] : 1;
    start[axis] = block % tiles * steps[axis];
    stop[axis] = gradient.stride[axis] ? min(start[axis] + steps[axis], sizes[axis]) : sizes[axis];
    block /= tiles;
  }

  float sums[ROWS][KEYS] = {};
  for (int batch = start[0]; batch < stop[0]; batch++) {
    for (int head = start[1]; head < stop[1]; head++) {
      for (int first_query = start[2]; first_query < stop[2]; first_query += BLOCK_Q) {
        const Share share = share_at(call, false, batch * call.heads + head, 1, first_query, BLOCK_Q);
        for (int first_key = start[3]; first_key < min(stop[3], share.stop); first_key += BLOCK_KV) {
          if (first_key + BLOCK_KV <= share.start) continue;
          Weights weights[ROWS][KEYS];
          find_weights(shared, share, head, first_key, weights);
#pragma unroll
          for (int i = 0; i < ROWS * KEYS; i++) sums[i / KEYS][i % KEYS] += weights[i / KEYS][i % KEYS].grad_logit;
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < ROWS * KEYS; i++) shared.own[team_row() + i / KEYS][team_lane() + TEAM * (i % KEYS)] = sums[i / KEYS][i % KEYS];
  __syncthreads();
  // Within the tile too, a broadcast axis is summed.
  const int rows = gradient.stride[2] ? 1 : BLOCK_Q, columns = gradient.stride[3] ? 1 : BLOCK_KV;
  for (int i = threadIdx.x; i < BLOCK_Q * BLOCK_KV; i += THREADS) {
    const int row = i / BLOCK_KV, column = i % BLOCK_KV;
    const bool exists = (rows > 1 ? row == 0 : start[2] + row < stop[2]) && (columns > 1 ? column == 0 : start[3] + column < stop[3]);
    if (!exists) continue;
    float sum = 0;
    for (int term = 0; term < rows * columns; term++) sum += shared.own[row + term / columns][column + term % columns];
    store_any_float(gradient.at(start[0], start[1], start[2] + row, start[3] + column), sum, gradient.format);
  }
}

// A sink is a key with no value, so its dP is 0. A block takes a head, and sums in a fixed order.
extern "C" __global__ void sinks_gradient(const Call call, const Backward back) {
  __shared__ float sums[THREADS];
  const int head = blockIdx.x;
  const float sink = head_of(call, head).sink;
  float sum = 0;
  for (int batch = 0; sink != MINUS_INFINITY && batch < call.batches; batch++) {
    const Band band = band_of(call, batch);
    for (int query = threadIdx.x; query < band.q_len; query += THREADS) {
      const Row row = back.rows[row_index(call, band, batch, head, query)];
      sum -= probability(sink, row) * row.delta;
    }
  }
  sums[threadIdx.x] = sum;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) store_any_float(back.grad_sinks.at(0, 0, 0, head), sums[0], back.grad_sinks.format);
}
