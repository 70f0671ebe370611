// The steps that the backward kernels share. reference/backward.py derives them.
//
// dQ is a sum over keys, but dK and dV are sums over queries. So a block owns some rows of the gradient
// that it gives, and the rows of the other side visit it a tile at a time. Each pass computes P again.
// That costs more products than adding to dQ with atomics, but the bits are the same in every run.
#pragma once
#include "call.cuh"

enum { GRAD_Q = 1, GRAD_K = 2, GRAD_V = 4 };  // a pass gives dQ, or else either or both of dK and dV

// What the passes need to know of a query. P = exp(logit - shift) / 2^log2_sum, where the shift is
// usually the query's lse, and log2_sum is then 0. See `prepare_rows` in simt/shared_backward.cu.
struct alignas(16) Row {
  float shift, log2_sum, delta, unused;
};

// What a backward call adds to its `Call`, whose `out` is now an input. backward.py fills it in.
struct Backward {
  Tensor grad_out, lse, grad_lse;  // the last is null if it was not given
  Tensor grad_q, grad_k, grad_v, grad_bias, grad_sinks;  // null if they are not wanted
  Row* rows;  // (batch, heads, queries)
  int keys, gradients;
  float large_lse, lse_roundoff;  // as in reference/backward.py
};

// The queries or the keys. The first tensors of the two sides give the scores, and the second dP.
struct Side {
  const Tensor &first, &second;
  int first_head, second_head;
  int start;  // the row at which the sequence starts
};

// One block's share: its own rows from `first` on, and the visitors [start, stop) from each of some heads.
struct Share {
  bool owns_keys;
  int batch, first_head, heads;  // the query heads that add to this head of the gradient
  int first, own_stop, start, stop;  // own rows from `own_stop` on are never read, and get zeros
  int lowest, highest;  // the band, as visitor - own row
  int stored_stop;  // the rows of the gradient that are the kernels' to write
  Band band;

  __device__ bool pairs(int own, int visitor) const {
    return own < own_stop && visitor < stop && visitor - own >= lowest && visitor - own <= highest;
  }

  // The same for all of `owners` rows and `visitors` visitors at once.
  __device__ bool pairs_all(int own, int owners, int visitor, int visitors) const {
    return pairs(own + owners - 1, visitor) && pairs(own, visitor + visitors - 1);
  }
};

// `matrix` counts query heads across the batches.
__device__ inline Share share_at(const Call& call, bool owns_keys, int matrix, int heads, int first, int block_rows) {
  Share share = {owns_keys, matrix / call.heads, matrix % call.heads, heads, first};
  const Band band = share.band = band_of(call, share.batch);
  share.own_stop = share.owns_keys ? band.kv_len : band.q_len;
  share.lowest = share.owns_keys ? -band.highest : band.lowest;
  share.highest = share.owns_keys ? -band.lowest : band.highest;
  const int visitors = share.first >= share.own_stop ? 0 : share.owns_keys ? band.q_len : band.kv_len;
  share.start = max(0, share.first + share.lowest);
  share.stop = min(visitors, min(share.first + block_rows, share.own_stop) + share.highest);
  return share;
}

// Under a causal mask the last queries and the first keys have the most work, so they go first.
__device__ inline Share find_share(const Call& call, const Backward& back, int gradients, int block_rows) {
  const bool owns_keys = gradients != GRAD_Q;
  const int heads = gradients & GRAD_K ? call.k_group : gradients & GRAD_V ? call.v_group : 1;
  const int blocks = ((owns_keys ? back.keys : call.queries) + block_rows - 1) / block_rows, block = blockIdx.x % blocks;
  Share share = share_at(call, owns_keys, blockIdx.x / blocks * heads, heads, (owns_keys ? block : blocks - 1 - block) * block_rows, block_rows);
  // The rows that belong to no sequence of a ragged batch have been cleared already.
  share.stored_stop = owns_keys && !(IS_RAGGED && call.is_packed) ? back.keys : share.own_stop;
  return share;
}

__device__ inline Side side_of(const Call& call, const Backward& back, const Share& share, bool is_keys, int head) {
  return {is_keys ? call.k : call.q, is_keys ? call.v : back.grad_out, is_keys ? head / call.k_group : head,
          is_keys ? head / call.v_group : head, is_keys ? share.band.kv_start : share.band.q_start};
}

// Where one of the block's own rows is in its gradient.
__device__ inline char* gradient_at(const Tensor& gradient, const Share& share, int row, int column) {
  const int start = share.owns_keys ? share.band.kv_start : share.band.q_start;
  return gradient.at(share.batch, share.first_head / share.heads, start + row, column);
}

// No logit exceeds its row's shift, but two kernels may round a huge one differently.
__device__ inline float probability(float logit, const Row& row) {
  const float gap = logit - row.shift;
  return fast_exp2(fmaf(gap > 0 ? 0 : gap, LOG2_E, -row.log2_sum));
}

// What one pair of a query and a key adds: P to dV, dS to dQ and dK, and dLogit to the bias's gradient.
struct Weights {
  float prob, grad_score, grad_logit;
};

// For a pair with no mask, bias, ALiBi or softcap. `product` is q . k, and `grad_prob` is grad_out . v.
__device__ inline Weights plain_weights(const Call& call, float product, float grad_prob, const Row& row) {
  const float prob = probability(product * call.head.score_scale, row), grad_logit = prob * (grad_prob - row.delta);
  return {prob, grad_logit, grad_logit};
}

// The logit of a pair in the band, or -inf if the pair is hidden, and its slope in the score.
__device__ inline float logit_of(const Call& call, const Share& share, int head, int query, int key, float product, int bias_format, float& slope) {
  const int batch = share.batch;
  float score = product * call.head.score_scale;
  slope = 1;
  if (call.softcap) {
    const float squashed = tanhf(score / call.softcap);
    score = call.softcap * squashed, slope = 1 - squashed * squashed;
  }
  const float bias = call.bias.data ? load_any_float(call.bias.at(batch, head, query, key), bias_format) : 0;
  const bool is_hidden = bias == MINUS_INFINITY || (call.mask.data && !*call.mask.at(batch, head, query, key));
  if (is_hidden) return MINUS_INFINITY;
  if (!call.has_alibi) return score + bias;
  return score + bias + alibi_bias(head_of(call, batch * call.heads + head).slope, share.band, query, key);
}

// For any pair in the band. A hidden one gives zeros, whatever its key and value hold.
__device__ inline Weights weights_of(const Call& call, const Share& share, int head, int query, int key, float product,
                                     float grad_prob, const Row& row, int bias_format) {
  float slope;
  const float logit = logit_of(call, share, head, query, key, product, bias_format, slope);
  if (logit == MINUS_INFINITY) return {};
  const float prob = probability(logit, row), grad_logit = prob * (grad_prob - row.delta);
  return {prob, grad_logit * slope, grad_logit};
}
