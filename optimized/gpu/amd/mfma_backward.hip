// The backward pass of `hip-mfma`. One kernel, built for each of the GRADIENTS: see backward.cuh.
//
// As in mfma_attention.cuh, every product runs transposed, so that a lane stays with one of the block's own
// rows throughout. The visitors are staged as that stages K for the first products, and as V for the last.
#include "../common/backward.cuh"
#include "mfma_f16.cuh"

#ifndef GRADIENTS
#define GRADIENTS GRAD_Q
#endif
constexpr bool OWNS_KEYS = GRADIENTS != GRAD_Q, GIVES_V = GRADIENTS == GRAD_V;

// At head size 128, the three tiles leave no room in LDS for a second block.
extern "C" __global__ void __launch_bounds__(THREADS, DIM == 64 ? 2 : 1) backward(const Call given_call, const Backward given_back) {
  __shared__ __align__(16) char firsts[BLOCK_KV * DIM * BYTES], seconds[BLOCK_KV * DIM * BYTES], transposed[DIM * BLOCK_KV * BYTES];
  __shared__ Row visiting_rows[BLOCK_KV];
  __shared__ Call call;
  __shared__ Backward back;
  copy_to_shared(call, given_call);
  copy_to_shared(back, given_back);
  __syncthreads();

  const Share share = find_share(call, back, GRADIENTS, BLOCK_Q);
  const int column = threadIdx.x % SIZE, group = threadIdx.x % LANES / SIZE;
  const int wave_row = share.first + threadIdx.x / LANES * SIZE, own = wave_row + column;
  float acc[DIM_TILES][PER_RESULT] = {};

  for (int head = share.first_head; head < share.first_head + share.heads; head++) {
    const Side own_side = side_of(call, back, share, OWNS_KEYS, head), visitors = side_of(call, back, share, !OWNS_KEYS, head);
    const Row* const rows = back.rows + row_index(call, share.band, share.batch, head, 0);
    const Row own_row = OWNS_KEYS || own >= share.own_stop ? Row{} : rows[own];
    OwnRow own_first, own_second;
    own_first.fetch(own_side.first, share.batch, own_side.first_head, own_side.start + own, own_side.start + share.own_stop);
    if (!GIVES_V) own_second.fetch(own_side.second, share.batch, own_side.second_head, own_side.start + own, own_side.start + share.own_stop);

    for (int first = share.start; first < share.stop; first += BLOCK_KV) {
      const int first_row = visitors.start + first, stop_row = visitors.start + share.stop;
      NextRows<F16> next_firsts, next_seconds;
      NextTransposed<F16> next_transposed;
      next_firsts.fetch(visitors.first, share.batch, visitors.first_head, first_row, stop_row);
      if (!GIVES_V) next_seconds.fetch(visitors.second, share.batch, visitors.second_head, first_row, stop_row);
      next_transposed.fetch(GIVES_V ? visitors.second : visitors.first, share.batch, visitors.first_head, first_row, stop_row);
      __syncthreads();  // every wave is done with the last tile
      next_firsts.stage(firsts);
      if (!GIVES_V) next_seconds.stage(seconds);
      next_transposed.stage(transposed);
      if (OWNS_KEYS && threadIdx.x < BLOCK_KV) visiting_rows[threadIdx.x] = rows[min(first + int(threadIdx.x), share.stop - 1)];
      __syncthreads();  // this tile is whole

      float products[LANE_KEYS], grad_probs[LANE_KEYS] = {}, weights[LANE_KEYS];
      multiply(firsts, own_first, products);
      if (!GIVES_V) multiply(seconds, own_second, grad_probs);
      auto weigh = [&](auto weights_at) {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
          const int place = held_row(i, group);
          const Weights found = weights_at(i, first + place, OWNS_KEYS ? visiting_rows[place] : own_row);
          weights[i] = GIVES_V ? found.prob : found.grad_score;
        }
      };
      if (share.pairs_all(wave_row, SIZE, first, BLOCK_KV) && !call.mask.data && !call.bias.data && !call.softcap && !call.has_alibi) {
        weigh([&](int i, int, Row row) { return plain_weights(call, products[i], grad_probs[i], row); });
      } else {
        weigh([&](int i, int visitor, Row row) {
          if (!share.pairs(own, visitor)) return Weights{};
          return weights_of(call, share, head, OWNS_KEYS ? visitor : own, OWNS_KEYS ? own : visitor, products[i], grad_probs[i], row, BIAS_FORMAT);
        });
      }

      add_weighted_rows(transposed, weights, acc);
    }
  }

  if (own >= share.stored_stop) return;
  const float factor = GIVES_V ? 1 : call.head.score_scale;
  const Tensor& gradient = GIVES_V ? back.grad_v : OWNS_KEYS ? back.grad_k : back.grad_q;
#pragma unroll
  for (int i = 0; i < DIM_TILES * PER_RESULT; i += 4) {
    const float* const run = &acc[i / PER_RESULT][i % PER_RESULT];
    const Words<2> words = {pack_f16(run[0] * factor, run[1] * factor), pack_f16(run[2] * factor, run[3] * factor)};
    store(gradient_at(gradient, share, own, held_row(i, group)), words);
  }
}
