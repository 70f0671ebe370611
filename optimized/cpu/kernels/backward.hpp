// What the backward pass needs beyond prefill's two products. Three of its five have their form:
//
//   scores     (keys, width)  = K (keys, D)           @ q (D, width)
//   grad_probs (keys, width)  = V (keys, Dv)          @ grad_out (Dv, width)
//   grad_q     (D, width)    += K^T (D, keys)         @ grad_scores (keys, width)
//
// The other two sum over a panel's rows, which lie along the lanes. So they broadcast the elements
// of the (keys, width) matrix instead, and the head size lies along the lanes:
//
//   grad_v (keys, Dv)        += probs (keys, rows)       @ grad_out (rows, Dv)
//   grad_k (keys, D)         += grad_scores (keys, rows) @ q (rows, D)
//
// Thus q and grad_out are held both ways round, once for all the tiles, and no tile is transposed.
#pragma once

#include "prefill.hpp"

namespace {
namespace backward {

// Head sizes are mostly 2, 4 or 8 vectors, so this register tile is not prefill's 3 vectors wide.
constexpr int TILE_VECTORS = REGISTERS / 8;

// Adds weights (keys, panel's rows) @ rows (panel's rows, padded dim) to the share, after its first
// `skipped` keys. Meanwhile it brings the gradient's own rows into the L2 cache, for `flush`.
void add_to_keys(const Panel* panel, const float* weights, const float* rows, const Share* share,
                 int skipped, int keys) {
  prefill::Matrix a = {weights, keys, panel->rows, panel->width, 1};
  ptrdiff_t dim = padded(share->dim), step = share->step;
  in_chunks<TILE_VECTORS>(0, dim / LANES, [=](ptrdiff_t first_vector, auto vectors) {
    constexpr int VECTORS = vectors.value;
    ptrdiff_t column = first_vector * LANES;
    float* sums = share->sums + skipped * dim + column;
    const char* total = share->total + skipped * step + column * sizeof(float);
    in_chunks<VECTORS == TILE_VECTORS ? 6 : 8>(0, keys, [=](ptrdiff_t first, auto count) {
      UNROLL for (int r = 0; r < count.value; r++) {
        UNROLL for (size_t at = 0; at < VECTORS * sizeof(Floats); at += CACHE_LINE) {
          prefetch_far(total + (first + r) * step + at);
        }
      }
      auto add = [=](ptrdiff_t at, int, Floats product) {
        store(sums + at, load(sums + at) + product);
      };
      prefill::multiply_rows<count.value, VECTORS>(a, first, rows + column, dim, nullptr, add);
    });
  });
}

// The sum of grad_out * out for each lane. Its terms come in the order that those of grad_probs
// do. So where one key has all of a row's weight, the two cancel exactly.
void delta(const Panel* grad_out, const float* out, ptrdiff_t v_dim, float* delta) {
  for (int lane = 0, width = grad_out->width; lane < width; lane += LANES) {
    Floats sum = {};
    for (ptrdiff_t i = lane; i < v_dim * width; i += width) {
      sum += load(grad_out->q + i) * load(out + i);
    }
    store(delta + lane, sum);
  }
}

// Logits become probs, and grad_probs become grad_logits. Both are exactly 0 for a hidden key.
void softmax(const BackwardPanel* panel, int keys, float* logits, float* grad_probs) {
  for (int lane = 0, width = panel->q.width; lane < width; lane += LANES) {
    Floats shift = load(panel->shift + lane), log_sum = load(panel->log_sum + lane);
    Floats delta = load(panel->delta + lane);
    _Pragma("GCC unroll 2") for (int i = lane; i < keys * width; i += width) {
      Floats logit = load(logits + i);
      Floats probs = logit == -INF ? Floats{} : exp((logit - shift) - log_sum);
      store(logits + i, probs);
      store(grad_probs + i, logit == -INF ? Floats{} : probs * (load(grad_probs + i) - delta));
    }
  }
}

// grad_logits become grad_scores, given the scores as the cap left them.
void cap(const Panel* panel, float softcap, int keys, const float* capped, float* grad_logits) {
  float inverse = 1 / softcap;
  for (int i = 0, count = keys * panel->width; i < count; i += LANES) {
    Floats tanh = load(capped + i) * inverse, grad = load(grad_logits + i);
    store(grad_logits + i, grad == 0 ? grad : grad * (1.0f - tanh * tanh));  // hidden may be NaN
  }
}

// A (keys, width) matrix as (width, padded keys).
void by_rows(const Panel* panel, const float* matrix, int keys, float* rows) {
  prefill::transposed(matrix, padded(keys), panel->width,
                      [=](ptrdiff_t at, Floats x) { store(rows + at, x); });
}

// Adds factor * share to the gradient, and leaves the share zero for the next tile.
void flush(const Share* share, float factor) {
  ptrdiff_t dim = share->dim;
  for (int row = 0; row < share->count; row++) {
    float* sums = share->sums + row * padded(dim);
    float* total = (float*)(share->total + row * share->step);
    ptrdiff_t d = 0;
    for (; d + LANES <= dim; d += LANES) {
      store(total + d, load(total + d) + load(sums + d) * factor);
      store(sums + d, Floats{});
    }
    if (d < dim) {
      for (ptrdiff_t i = d; i < dim; i++) total[i] += sums[i] * factor;
      store(sums + d, Floats{});
    }
  }
}

}  // namespace backward
}  // namespace
