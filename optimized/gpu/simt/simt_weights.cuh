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

// The team's rows of `own`, each times this lane's rows of `visitors`.
__device__ inline void multiply(Shared& shared, const Share& share, const Tensor& own, int own_head, const Tensor& visitors,
                                int visitors_head, int first_visitor, int dim, float (&products)[ROWS][KEYS]) {
  for (int first_dim = 0; first_dim < dim; first_dim += CHUNK) {
    const int dims = min(CHUNK, dim - first_dim);
    stage(shared.own, own, shared.call, nullptr, share.batch, own_head, share.first, share.own_stop, first_dim, dims);
    stage(shared.visitors, visitors, shared.call, nullptr, share.batch, visitors_head, first_visitor, share.stop, first_dim, dims);
    __syncthreads();  // both are whole
    add_products(shared.own, shared.visitors, dims, products);
    __syncthreads();  // everyone is done with them
  }
}

// The weights of the team's rows with this lane's visitors, in one query head.
__device__ inline void find_weights(Shared& shared, const Share& share, int head, int first_visitor, Weights (&weights)[ROWS][KEYS]) {
  const Call& call = shared.call;
  const Side own = side_of(call, shared.back, share.owns_keys, head), visitors = side_of(call, shared.back, !share.owns_keys, head);
  float products[ROWS][KEYS] = {}, grad_probs[ROWS][KEYS] = {};
  multiply(shared, share, own.first, own.first_head, visitors.first, visitors.first_head, first_visitor, call.dim, products);
  if (shared.back.gradients != GRAD_V) {
    multiply(shared, share, own.second, own.second_head, visitors.second, visitors.second_head, first_visitor, call.v_dim, grad_probs);
  }
#pragma unroll
  for (int i = 0; i < ROWS * KEYS; i++) {
    const int r = i / KEYS, j = i % KEYS;
    const int row = share.first + team_row() + r, visitor = first_visitor + team_lane() + TEAM * j;
    const int query = share.owns_keys ? visitor : row, key = share.owns_keys ? row : visitor;
    weights[r][j] = {};
    if (!share.pairs(row, visitor)) continue;
    const Row& statistics = shared.back.rows[row_index(call, share.batch, head, query)];
    weights[r][j] = weights_of(call, share.batch, head, query, key, products[r][j], grad_probs[r][j], statistics, call.bias.format);
  }
}
