// One tile of P and dS, found with no matrix instruction.
#pragma once
#include "../common/backward.cuh"
#include "simt_tiles.cuh"

struct Shared {
  Tile own, visitors;
  WeightsTile weights;
  Call call;
  Backward back;
};

__device__ inline Shared& shared_memory_with(const Call& call, const Backward& back) {
  __shared__ __align__(16) Shared shared;
  copy_to_shared(shared.call, call);
  copy_to_shared(shared.back, back);
  __syncthreads();
  return shared;
}

// The team's own rows, each times this lane's visitors: of the first tensors of the two sides, or the second.
__device__ inline void multiply(Shared& shared, const Share& share, int head, bool of_second, int first_visitor, float (&products)[ROWS][KEYS]) {
  const int dim = of_second ? shared.call.v_dim : shared.call.dim;
  for (int first_dim = 0; first_dim < dim; first_dim += CHUNK) {
    const int dims = min(CHUNK, dim - first_dim);
    auto stage_side = [&](Tile& tile, bool is_keys, int first, int stop) {
      const Side side = side_of(shared.call, shared.back, share, is_keys, head);
      stage(tile, of_second ? side.second : side.first, of_second ? side.second_head : side.first_head,
            rows_from(share.batch, side.start, first, stop), first_dim, dims);
    };
    stage_side(shared.own, share.owns_keys, share.first, share.own_stop);
    stage_side(shared.visitors, !share.owns_keys, first_visitor, share.stop);
    __syncthreads();  // both are whole
    add_products(shared.own, shared.visitors, dims, products);
    __syncthreads();  // everyone is done with them
  }
}

// The weights of the team's rows with this lane's visitors, in one query head.
__device__ inline void find_weights(Shared& shared, const Share& share, int head, int first_visitor, Weights (&weights)[ROWS][KEYS]) {
  const Call& call = shared.call;
  float products[ROWS][KEYS] = {}, grad_probs[ROWS][KEYS] = {};
  multiply(shared, share, head, false, first_visitor, products);
  if (shared.back.gradients != GRAD_V) multiply(shared, share, head, true, first_visitor, grad_probs);
#pragma unroll
  for (int i = 0; i < ROWS * KEYS; i++) {
    const int r = i / KEYS, j = i % KEYS;
    const int row = share.first + team_row() + r, visitor = first_visitor + team_lane() + TEAM * j;
    const int query = share.owns_keys ? visitor : row, key = share.owns_keys ? row : visitor;
    weights[r][j] = {};
    if (!share.pairs(row, visitor)) continue;
    const Row& statistics = shared.back.rows[row_index(call, share.band, share.batch, head, query)];
    weights[r][j] = weights_of(call, share, head, query, key, products[r][j], grad_probs[r][j], statistics, call.bias.format);
  }
}
