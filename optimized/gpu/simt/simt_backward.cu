// The backward pass of `gpu-simt`.
//
// Each launch gives one gradient. A team owns 4 rows of it, which may be queries or keys: see backward.cuh.
#include "simt_weights.cuh"

// dQ = dS @ K, dK = dS.T @ Q or dV = P.T @ grad_out. blockIdx.y picks a chunk of the columns.
extern "C" __global__ void __launch_bounds__(THREADS) backward(const Call given_call, const Backward given_back) {
  Shared& shared = shared_memory_with(given_call, given_back);
  const Call& call = shared.call;
  const Backward& back = shared.back;

  const Share share = find_share(call, back, back.gradients, BLOCK_Q);
  const bool gives_v = back.gradients == GRAD_V;
  const int first_column = blockIdx.y * CHUNK, columns = min(CHUNK, (gives_v ? call.v_dim : call.dim) - first_column);
  const float no_correction[ROWS] = {1, 1, 1, 1};
  float acc[ROWS][QUADS][4] = {};

  for (int head = share.first_head; head < share.first_head + share.heads; head++) {
    for (int first_visitor = share.start; first_visitor < share.stop; first_visitor += BLOCK_KV) {
      Weights weights[ROWS][KEYS];
      find_weights(shared, share, head, first_visitor, weights);
#pragma unroll
      for (int j = 0; j < KEYS; j++) {
        Words<ROWS> words;
#pragma unroll
        for (int r = 0; r < ROWS; r++) words.word[r] = __float_as_uint(gives_v ? weights[r][j].prob : weights[r][j].grad_score);
        store(&shared.weights[team_lane() + TEAM * j][team_row()], words);
      }
      const Side visitors = side_of(call, back, share, !share.owns_keys, head);
      stage(shared.visitors, gives_v ? visitors.second : visitors.first, visitors.first_head,
            rows_from(share.batch, visitors.start, first_visitor, share.stop), first_column, columns);
      __syncthreads();  // the weights and the visitors are whole
      add_weighted_rows(shared.weights, shared.visitors, min(BLOCK_KV, share.stop - first_visitor), columns, no_correction, acc);
      __syncthreads();  // everyone is done with them
    }
  }

  const Tensor& gradient = gives_v ? back.grad_v : share.owns_keys ? back.grad_k : back.grad_q;
  const float factor = gives_v ? 1 : call.head.score_scale;
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const int row = share.first + team_row() + r;
    if (row >= share.stored_stop) continue;
#pragma unroll
    for (int i = 0; i < QUADS * 4; i++) {
      const int column = 4 * (team_lane() + TEAM * (i / 4)) + i % 4;
      if (column >= columns) continue;
      char* const address = gradient_at(gradient, share, row, first_column + column);
      store_float(address, acc[r][i / 4][i % 4] * factor, gradient.format);
    }
  }
}
