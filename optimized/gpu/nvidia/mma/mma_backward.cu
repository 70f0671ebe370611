// The backward pass of `cuda-mma`. One kernel, built for each set of GRADIENTS: see backward.cuh.
//
// It is mma_attention.cuh with each product done twice. Where that has Q, this has the block's own rows of
// two tensors, and where that has K and V, the visitors. A warp owns 16 rows, whose P and dS go straight
// from the results of the first products to the operands of the last.
#include "../../common/backward.cuh"
#include "mma_operands.cuh"

#ifndef GRADIENTS
#define GRADIENTS GRAD_Q
#endif
constexpr bool OWNS_KEYS = GRADIENTS != GRAD_Q;
constexpr bool WEIGHS_BY_DS = GRADIENTS & (GRAD_Q | GRAD_K), WEIGHS_BY_P = GRADIENTS & GRAD_V;

struct Shared {
  char own[2][tile_bytes(BLOCK_Q, OPERAND_FORMAT)];
  char visitors[STAGES][2][tile_bytes(BLOCK_KV, OPERAND_FORMAT)];
  Row rows[STAGES][BLOCK_KV];  // of the visitors, where they are queries
};
#ifdef SHARED_BYTES
static_assert(sizeof(Shared) == SHARED_BYTES, "the launch must ask for this much");
#endif

template <int ROWS>
__device__ inline void stage_side(char (&tiles)[2][tile_bytes(ROWS, OPERAND_FORMAT)], const Call& call, const Side& side,
                                  int batch, int first_row, int stop) {
  const Matrix first = {side.first, batch, side.first_head, stop, call.dim, nullptr, 0, 1, side.start};
  const Matrix second = {side.second, batch, side.second_head, stop, call.v_dim, nullptr, 0, 1, side.start};
  stage_spans<ROWS, ROWS, OPERAND_FORMAT, THREADS>(tiles[0], first, first_row);
  stage_spans<ROWS, ROWS, OPERAND_FORMAT, THREADS>(tiles[1], second, first_row);
}

// products += the warp's rows of `own` @ visitors.T
__device__ inline void multiply(const char* own, const char* visitors, float (&products)[LANE_SCORES]) {
#pragma unroll
  for (int step = 0; step < QK_STEPS; step++) {
    const Words<4> a = load_rows(own, threadIdx.x / LANES * 16, step);
#pragma unroll
    for (int visitor = 0; visitor < BLOCK_KV; visitor += 32) {
      Words<2> b[4];
      load_keys(visitors, visitor, step, b);
      mma_32_columns(a, b, products + visitor / 2);
    }
  }
}

// acc += weights @ visitors
__device__ inline void add_weighted_rows(const Words<4> (&weights)[PV_STEPS], const char* visitors, float (&acc)[LANE_OUTPUTS]) {
#pragma unroll
  for (int step = 0; step < PV_STEPS; step++) {
#pragma unroll
    for (int dim = 0; dim < DIM; dim += 32) {
      Words<2> b[4];
      load_values(visitors, step, dim, b);
      mma_32_columns(weights[step], b, acc + dim / 2);
    }
  }
}

// One of the lane's two rows of a gradient. It holds 2 dims of every 8.
__device__ inline void store_row(const Tensor& gradient, const Share& share, int row, int columns, int half, float factor,
                                 const float (&acc)[LANE_OUTPUTS]) {
  char* const out_row = gradient_at(gradient, share, row, 0);
#pragma unroll
  for (int i = 2 * half; i < LANE_OUTPUTS; i += 4) {
    const int dim = column_of(i) + threadIdx.x % 4 * 2;
    const unsigned pair = pack_pair<OPERAND_FORMAT>(acc[i] * factor, acc[i + 1] * factor);
    if (columns % 2 == 0 && dim < columns) store(out_row + 2 * dim, Words<1>{pair});
    if (columns % 2 && dim < columns) store_bits(out_row + 2 * dim, pair, OPERAND_FORMAT);
    if (columns % 2 && dim + 1 < columns) store_bits(out_row + 2 * dim + 2, pair >> 16, OPERAND_FORMAT);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
backward(const __grid_constant__ Call call, const __grid_constant__ Backward back) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const Share share = find_share(call, back, GRADIENTS, BLOCK_Q);
  const int warp_row = share.first + threadIdx.x / LANES * 16;
  auto own_row = [&](int half) { return warp_row + int(unhoisted(threadIdx.x)) % LANES / 4 + 8 * half; };
  float by_ds[LANE_OUTPUTS] = {}, by_p[LANE_OUTPUTS] = {};  // dQ or dK, and dV

  for (int head = share.first_head; head < share.first_head + share.heads; head++) {
    const Row* const rows = back.rows + row_index(call, share.band, share.batch, head, 0);
    auto fetch = [&](unsigned tile) {
      const int first = share.start + tile * BLOCK_KV;
      if (first < share.stop) {
        stage_side<BLOCK_KV>(shared.visitors[tile % STAGES], call, side_of(call, back, share, !OWNS_KEYS, head), share.batch, first, share.stop);
        if (OWNS_KEYS && threadIdx.x < BLOCK_KV) {
          copy_async(&shared.rows[tile % STAGES][threadIdx.x], rows + min(first + int(threadIdx.x), share.stop - 1));
        }
      }
      commit_copies();
    };
    wait_copies<0>();
    __syncthreads();  // every warp is done with the last head
    stage_side<BLOCK_Q>(shared.own, call, side_of(call, back, share, OWNS_KEYS, head), share.batch, share.first, share.own_stop);
#pragma unroll 1
    for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile);
    Row own_rows[2];
#pragma unroll
    for (int half = 0; !OWNS_KEYS && half < 2; half++) own_rows[half] = own_row(half) < share.own_stop ? rows[own_row(half)] : Row{};

    unsigned tile = 0;
    for (int first = share.start; first < share.stop; first += BLOCK_KV, tile++) {
      wait_copies<STAGES - 2>();
      __syncthreads();  // this tile has arrived, and no warp still reads the previous one, which is refilled next
      fetch(tile + STAGES - 1);
      const auto& visitors = shared.visitors[tile % STAGES];

      // The scores become P, and dP becomes dS, each in its place.
      float probs[LANE_SCORES] = {}, grads[LANE_SCORES] = {};
      multiply(shared.own[0], visitors[0], probs);
      if (WEIGHS_BY_DS) multiply(shared.own[1], visitors[1], grads);
#pragma unroll
      for (int i = 0; i < LANE_SCORES; i++) {
        const int own = own_row(half_of(i)), place = column_of(i) + threadIdx.x % 4 * 2, visitor = first + place;
        const Row row = OWNS_KEYS ? shared.rows[tile % STAGES][place] : own_rows[half_of(i)];
        Weights weights = {};
        if (!HAS_EXTRAS) {
          weights = plain_weights(call, probs[i], grads[i], row);
        } else if (share.pairs(own, visitor)) {
          weights = weights_of(call, share, head, OWNS_KEYS ? visitor : own, OWNS_KEYS ? own : visitor, probs[i], grads[i], row, BIAS_FORMAT);
        }
        probs[i] = weights.prob, grads[i] = weights.grad_score;
      }
      if (!HAS_EXTRAS && !share.pairs_all(warp_row, 16, first, BLOCK_KV)) {
#pragma unroll
        for (int i = 0; i < LANE_SCORES; i++) {
          if (!share.pairs(own_row(half_of(i)), first + column_of(i) + threadIdx.x % 4 * 2)) probs[i] = grads[i] = 0;
        }
      }

      Words<4> p[PV_STEPS], ds[PV_STEPS];
      probs_operands(probs, p);
      probs_operands(grads, ds);
      if (WEIGHS_BY_DS) add_weighted_rows(ds, visitors[0], by_ds);
      if (WEIGHS_BY_P) add_weighted_rows(p, visitors[1], by_p);
    }
  }
  wait_copies<0>();  // a block with no visitors has not waited for its own rows

#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = own_row(half);
    if (row >= share.stored_stop) continue;
    if (WEIGHS_BY_DS) store_row(OWNS_KEYS ? back.grad_k : back.grad_q, share, row, call.dim, half, call.head.score_scale, by_ds);
    if (WEIGHS_BY_P) store_row(back.grad_v, share, row, call.v_dim, half, 1, by_p);
  }
}
