// Both of prefill's products on AMX, whose one instruction multiplies two tiles of 16 x 16 pairs.
//
// Q and K are laid out as in pairs.hpp. In the second product a pair is two adjacent keys:
//
//   acc (Dv, width) += V^T (Dv, keys / 2) @ probs (keys / 2, width)
//
// Most kernels round P to bf16 here. But an f32 is exactly the sum of three bf16 numbers, and AMX
// has time for three products. So P keeps all its bits, and `cpu` has one error bound everywhere.
#pragma once

#include "pairs.hpp"

namespace {
namespace amx {

constexpr int P_TERMS = 3;

// One instruction sums over a whole vector of pairs.
INLINE ptrdiff_t whole_steps(ptrdiff_t keys) { return 2 * padded(pairs::pairs_in(keys)); }

// The pair in each lane is the high halves of `even` and `odd`.
INLINE Bits paired(Floats even, Floats odd) { return (Bits)even >> 16 | ((Bits)odd & HIGH_HALF); }

template <int NUMBER>
constexpr std::integral_constant<int, NUMBER> TILE{};

template <int COUNT, class Body>
INLINE void for_each_constant(Body body) {
  if constexpr (COUNT > 1) for_each_constant<COUNT - 1>(body);
  body(std::integral_constant<int, COUNT - 1>{});
}

// product (a.rows, width) = a @ (the sum of the TERMS matrices that lie end to end in `b`).
// Sizes are whole tiles. Each vector of the width has a tile for its sums, and one for `b`.
template <int TERMS>
void multiply(prefill::Matrix a, const float* b, int width, float* product) {
  constexpr int OF_B = prefill::TILE_VECTORS, OF_A = 2 * prefill::TILE_VECTORS;
  static_assert(OF_A < TILES);
  with_constant<prefill::TILE_VECTORS>(width / LANES, [=](auto vectors) {
    constexpr int VECTORS = vectors.value, WIDTH = VECTORS * LANES;
    Tiles tiles;
    for (ptrdiff_t row = 0; row < a.rows; row += LANES) {
      for_each_constant<VECTORS>([&](auto c) { tiles.zero(c); });
      for (ptrdiff_t column = 0; column < a.columns; column += LANES) {
        tiles.load(TILE<OF_A>, a.data + row * a.row_step + column, a.row_step * sizeof(float));
        for (int term = 0; term < TERMS; term++) {
          const float* corner = b + (term * a.columns + column) * WIDTH;
          for_each_constant<VECTORS>([&](auto c) {
            tiles.load(TILE<OF_B + c.value>, corner + c * LANES, WIDTH * sizeof(float));
            tiles.multiply(c, TILE<OF_A>, TILE<OF_B + c.value>);
          });
        }
      }
      for_each_constant<VECTORS>([&](auto c) {
        tiles.store(c, product + row * WIDTH + c * LANES, WIDTH * sizeof(float));
      });
    }
  });
}

// Passes every vector of a (rows, width) product to `finish`, as prefill::multiply does.
template <class Finish>
INLINE void finish_all(const float* product, ptrdiff_t rows, int width, Finish finish) {
  for (int lane = 0; lane < width; lane += LANES) {
    for (ptrdiff_t at = lane; at < rows * width; at += width) finish(at, lane, load(product + at));
  }
}

// The rows past the last key are whatever lies there. Nothing reads their scores.
void scores(const Panel* panel, const Tile* k, float* scores) {
  ptrdiff_t columns = padded(pairs::pairs_in(k->dim));
  prefill::Matrix keys = {(const float*)k->rows[0], padded(k->count), columns, columns, 1};
  multiply<1>(keys, panel->q, panel->width, scores);
  finish_all(scores, k->count, panel->width, prefill::scaled(panel, scores));
}

// V^T, with zeros after it, since a panel that starts on a later key reads that much further.
// Infinity or NaN makes it decline: some terms of P are 0, and would turn either into NaN.
bool arrange_v(Tile* v, float* copy) {
  ptrdiff_t stride = whole_steps(v->count) / 2;
  Bits not_finite = {};
  auto channels = [&, tile = *v](ptrdiff_t key, ptrdiff_t d) INLINE_LAMBDA {
    if (key >= tile.count) return Floats{};
    const char* source = tile.rows[key] + d * tile.step;
    prefetch_far(tile.ahead[key] + d * tile.step);
    Floats x = tile.step == 2 && d + LANES <= tile.dim
                   ? widen_vector<BF16>(source)
                   : gather_vector<BF16>(source, tile.step, tile.dim - d);
    not_finite |= (Bits)(x - x);
    return x;
  };
  for (ptrdiff_t pair = 0; pair < stride; pair += LANES) {
    for (ptrdiff_t d = 0; d < v->dim; d += LANES) {
      Floats square[LANES];
      for (int i = 0; i < LANES; i++) {
        square[i] = (Floats)paired(channels(2 * (pair + i), d), channels(2 * (pair + i) + 1, d));
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) store(copy + (d + i) * stride + pair, square[i]);
    }
  }
  for (int lane = 0; lane < LANES; lane++) {
    if (not_finite[lane]) return false;
  }
  store(copy + padded(v->dim) * stride, Floats{});
  for (int key = 0; key < v->count; key++) v->rows[key] = (const char*)copy + 2 * key;
  v->step = stride * sizeof(float);
  return true;
}

// Each term takes the leading bits that the terms before it left. Keys past the last get zeros.
INLINE void split_probs(const float* probs, int keys, int width, float* terms) {
  ptrdiff_t term_size = whole_steps(keys) / 2 * width;
  for (int key = 0; key < whole_steps(keys); key += 2) {
    for (int lane = 0; lane < width; lane += LANES) {
      Floats even = key < keys ? load(probs + key * width + lane) : Floats{};
      Floats odd = key + 1 < keys ? load(probs + (key + 1) * width + lane) : Floats{};
      UNROLL for (int term = 0; term < P_TERMS; term++) {
        store(terms + term * term_size + key / 2 * width + lane, paired(even, odd));
        even -= (Floats)((Bits)even & HIGH_HALF);
        odd -= (Floats)((Bits)odd & HIGH_HALF);
      }
    }
  }
}

void accumulate(Panel* panel, const Tile* v, float* probs, float* spare) {
  if (v->format != BF16) return prefill::accumulate(panel, v, probs, spare);
  float *product = spare, *terms = spare + padded(v->dim) * panel->width;
  split_probs(probs, v->count, panel->width, terms);
  prefill::Matrix values = {(const float*)v->rows[0], padded(v->dim), whole_steps(v->count) / 2,
                            v->step / ptrdiff_t(sizeof(float)), 1};
  multiply<P_TERMS>(values, terms, panel->width, product);
  finish_all(product, v->dim, panel->width, prefill::folded_in(panel));
}

}  // namespace amx
}  // namespace
