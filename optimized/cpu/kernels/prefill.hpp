// The two products for many queries, which lie along the lanes:
//
//   scores (keys, width) = K (keys, D)     @ q (D, width)
//   acc    (Dv, width)  += V^T (Dv, keys)  @ probs (keys, width)
//
// An element of K or V is broadcast to every lane, so neither needs transposing, and no sum crosses
// lanes. Their tiles are f32, with adjacent elements and evenly spaced rows.
#pragma once

#include "convert.hpp"
#include "softmax.hpp"

namespace {
namespace prefill {

// The register tile is TILE_ROWS x TILE_VECTORS. It leaves room for a row of `b` and a broadcast.
constexpr int TILE_VECTORS = 3;
constexpr int TILE_ROWS = REGISTERS / 4;
constexpr int WIDTH = TILE_VECTORS * LANES;
static_assert(WIDTH <= MAX_WIDTH);

constexpr int STRIP = TILE_ROWS < LANES ? TILE_ROWS : LANES;  // see widen_strips

struct Matrix {
  const float* data;
  ptrdiff_t rows, columns, row_step, column_step;
  ptrdiff_t strip_step = STRIP * row_step;  // from a row to the one STRIP rows on

  INLINE ptrdiff_t offset_of(size_t row) const {
    return row / STRIP * strip_step + row % STRIP * row_step;
  }
};

// One step of a dot product. bf16/pairs.hpp has another.
struct PlainProducts {
  static INLINE Floats add(Floats sums, const float* a, Floats b) { return sums + splat(*a) * b; }
};

// The microkernel: ROWS rows of a @ b, summed in registers, one outer product at a time. The rows
// of `b` and of the product are `b_step` apart. For each byte of `a` that it reads, it brings one
// from `ahead` into the L2 cache, unless that is nullptr.
template <int ROWS, int VECTORS, class Step = PlainProducts, class Ahead, class Finish>
INLINE void multiply_rows(Matrix a, ptrdiff_t first, const float* b, ptrdiff_t b_step, Ahead ahead,
                          Finish finish) {
  Floats sums[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Floats{};
  const float* column = a.data + a.offset_of(first);
  auto add_outer_product = [&]() INLINE_LAMBDA {
    Floats b_row[VECTORS];
    UNROLL for (int c = 0; c < VECTORS; c++) b_row[c] = load(b + c * LANES);
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int c = 0; c < VECTORS; c++) {
        sums[r][c] = Step::add(sums[r][c], column + a.offset_of(r), b_row[c]);
      }
    }
    column += a.column_step;
    b += b_step;
  };
  ptrdiff_t left = a.columns;
  if constexpr (!std::is_null_pointer_v<Ahead>) {
    // Four at a time: a core that two threads share has few slots to spare for the loop itself.
    for (; left >= 4; left -= 4, ahead += 4 * ROWS * sizeof(float)) {
      for (size_t at = 0; at < 4 * ROWS * sizeof(float); at += CACHE_LINE) prefetch_far(ahead + at);
      UNROLL for (int i = 0; i < 4; i++) add_outer_product();
    }
  }
  _Pragma("GCC unroll 1") for (; left > 0; left--) add_outer_product();
  UNROLL for (int c = 0; c < VECTORS; c++) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      finish((first + r) * b_step + c * LANES, c * LANES, sums[r][c]);
    }
  }
}

// Calls finish(offset in the product, first lane, vector) for every vector of a @ b, where `a` is
// the tile or its transpose.
template <class Step = PlainProducts, class Finish>
INLINE void multiply(const Tile* tile, Matrix a, const float* b, int width, Finish finish) {
  // Each row of `a` prefetches its share of the next tile. The count is in 65,536ths of a key.
  ptrdiff_t keys_per_row = a.rows ? (ptrdiff_t(tile->count) << 16) / a.rows : 0;
  const char** next_tile = tile->ahead;
  with_constant<TILE_VECTORS>(width / LANES, [=](auto vectors) {
    constexpr int VECTORS = vectors.value;
    in_chunks<VECTORS == 1 ? 8 : TILE_ROWS>(0, a.rows, [=](ptrdiff_t first, auto rows) {
      const char* ahead = next_tile[first * keys_per_row >> 16];
      multiply_rows<rows.value, VECTORS, Step>(a, first, b, VECTORS * LANES, ahead, finish);
    });
  });
}

INLINE ptrdiff_t row_spacing(const Tile* tile) {
  return tile->count > 1 ? (const float*)tile->rows[1] - (const float*)tile->rows[0] : 0;
}

// The `finish` of each product. A tile is summed from zero and folded in afterwards, so the long
// sum rounds once a tile.
INLINE auto scaled(const Panel* panel, float* scores) {
  return [=](ptrdiff_t offset, int lane, Floats product) {
    store(scores + offset, product * load(panel->scale + lane));
  };
}

INLINE auto folded_in(const Panel* panel) {
  return [=, acc = panel->acc](ptrdiff_t offset, int lane, Floats product) {
    store(acc + offset, load(acc + offset) * load(panel->correction + lane) + product);
  };
}

void scores(const Panel* panel, const Tile* k, float* scores) {
  Matrix keys = {(const float*)k->rows[0], k->count, k->dim, row_spacing(k), 1};
  multiply(k, keys, panel->q, panel->width, scaled(panel, scores));
}

// The second product takes a few channels from every key in turn. In plain rows, that is one cache
// line for each key, and most of those lines compete for the same places in the cache. So this
// copies V as (Dv / STRIP, keys, STRIP), which the product reads in order.
void widen_strips(Tile* v, float* copy) {
  using Strip = VectorOf<float, STRIP>::Type;
  ptrdiff_t strip_step = (v->count + STRIP_GAP) * STRIP;
  widen_each(v, [=](int key, ptrdiff_t d, Floats vector) {
    float* target = copy + size_t(d) / STRIP * strip_step + key * STRIP;
    UNROLL for (int i = 0; i < LANES / STRIP; i++) {
      store(target + i * strip_step, load<Strip>((const float*)&vector + i * STRIP));
    }
  });
  for (int key = 0; key < v->count; key++) v->rows[key] = (const char*)(copy + key * STRIP);
  v->strip_step = strip_step;
}

void accumulate(Panel* panel, const Tile* v, float* probs, float*) {
  Matrix values = {(const float*)v->rows[0], v->dim, v->count, 1, row_spacing(v)};
  if (v->strip_step) values.strip_step = v->strip_step;
  multiply(v, values, probs, panel->width, folded_in(panel));
}

// Calls consume(offset, vector) for every vector of the transpose. Both sizes are whole vectors.
template <class Consume>
INLINE void transposed(const float* matrix, ptrdiff_t rows, ptrdiff_t columns, Consume consume) {
  for (ptrdiff_t row = 0; row < rows; row += LANES) {
    for (ptrdiff_t column = 0; column < columns; column += LANES) {
      Floats square[LANES];
      const float* corner = matrix + row * columns + column;
      UNROLL for (int i = 0; i < LANES; i++) square[i] = load(corner + i * columns);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) consume((column + i) * rows + row, square[i]);
    }
  }
}

void pack(Panel* panel, const Tile* q, float* spare) {
  widen_panel(q, panel->width, spare);
  float* packed = panel->q;
  transposed(spare, panel->width, padded(q->dim),
             [=](ptrdiff_t at, Floats x) { store(packed + at, x); });
}

void add_bias(const Panel* panel, const float* bias, int keys, float* scores) {
  transposed(bias, panel->width, padded(keys), [=](ptrdiff_t at, Floats x) {
    store(scores + at, biased(load(scores + at), x));
  });
}

const float* unpack(const Panel* panel, ptrdiff_t v_dim, float* spare) {
  transposed(panel->acc, padded(v_dim), panel->width,
             [=](ptrdiff_t at, Floats x) { store(spare + at, x); });
  return spare;
}

}  // namespace prefill
}  // namespace
