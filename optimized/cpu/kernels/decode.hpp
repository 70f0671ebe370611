// The two products for a few queries, too few to fill the lanes. The head dimension fills them.
//
// Decode is bound by memory, so K and V are read where they lie, once for all the rows, and widened
// in registers. Each load prefetches its counterpart a few keys on, which keeps memory busy through
// the arithmetic. A row of a tile is whole vectors of adjacent elements.
#pragma once

#include "convert.hpp"
#include "softmax.hpp"

namespace {
namespace decode {

// The register tile for a panel of ROWS rows. Half of the registers hold sums.
template <Format STORED, int PANEL_ROWS>
struct Shape {
  static constexpr Format FORMAT = STORED;
  static constexpr int SIZE = itemsize(FORMAT);
  static constexpr int ROWS = PANEL_ROWS;
  static constexpr int WIDTH = ROWS <= DECODE_WIDTH / 2 ? DECODE_WIDTH / 2 : DECODE_WIDTH;
  static constexpr int COLUMNS = REGISTERS / 2 / WIDTH;  // keys, or vectors of V
  static constexpr int RUN = SIZE == 1 ? 2 : 1;          // vectors that are best widened together
  static constexpr bool IS_SCALED = FORMAT == INT8 || FORMAT == E2M1;  // its tiles all have scales
};

// Calls `body` with the Shape for this format and panel. Odd rows round up, to halve the code.
template <class Body>
INLINE void with_shape(Format format, int rows, Body body) {
  with_format(format, [=](auto stored) {
    constexpr Format FORMAT = stored.value;
    if (rows == 1) return body(Shape<FORMAT, 1>{});
    with_constant<DECODE_WIDTH / 2>((rows + 1) / 2,
                                    [=](auto pairs) { body(Shape<FORMAT, 2 * pairs.value>{}); });
  });
}

// A dot product for each (key, row), summed along d in every lane and at last across the lanes.
template <class S>
void multiply_keys(const Panel* panel, Tile k, float* scores) {
  constexpr int SUMS = S::COLUMNS * S::WIDTH;
  const float* q = panel->q;
  for (int first = 0; first < k.count; first += S::COLUMNS) {
    const char *keys[S::COLUMNS], *ahead[S::COLUMNS], *scales[S::COLUMNS];
    UNROLL for (int c = 0; c < S::COLUMNS; c++) {
      int key = first + c < k.count ? first + c : first;  // past the end, repeat a real key
      keys[c] = k.rows[key], ahead[c] = k.ahead[key];
      if constexpr (S::IS_SCALED) scales[c] = k.scales[key];
    }
    Floats sums[SUMS];  // (key, row), as in `scores`
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = Floats{};
    in_chunks<S::RUN>(0, k.dim / LANES, [&](ptrdiff_t vector, auto run) INLINE_LAMBDA {
      ptrdiff_t d = vector * LANES;
      UNROLL for (int c = 0; c < S::COLUMNS; c++) {
        prefetch(ahead[c] + d * S::SIZE);
        for_each_widened<S::FORMAT, run.value>(keys[c] + d * S::SIZE, [&](int i, Floats key) {
          if constexpr (S::IS_SCALED) key *= scale_of(k, scales[c], d + i);
          UNROLL for (int r = 0; r < S::ROWS; r++) {
            sums[c * S::WIDTH + r] += key * load(q + r * k.dim + d + i);
          }
        });
      }
    });
    UNROLL for (int i = 0; i < SUMS; i += LANES) {
      Floats scale = load(panel->scale + i % S::WIDTH) * UNIT<S::FORMAT>;
      store(scores + first * S::WIDTH + i, sum_each(sums + i) * scale);
    }
  }
}

// tile_acc += probs @ v, for the keys [first, stop), and VECTORS vectors from element d on.
template <class S, int VECTORS>
INLINE void add_strip(Tile v, int first, int stop, ptrdiff_t d, const float* probs,
                      float* tile_acc) {
  Floats sums[S::ROWS][VECTORS];
  UNROLL for (int i = 0; i < S::ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Floats{};
  for (ptrdiff_t key = first; key < stop; key++) {
    UNROLL for (int byte = 0; byte < VECTORS * LANES * S::SIZE; byte += CACHE_LINE) {
      prefetch(v.ahead[key] + d * S::SIZE + byte);
    }
    for_each_widened<S::FORMAT, VECTORS>(v.rows[key] + d * S::SIZE, [&](int i, Floats value) {
      if constexpr (S::IS_SCALED) value *= scale_of(v, v.scales[key], d + i);
      UNROLL for (int r = 0; r < S::ROWS; r++) {
        sums[r][i / LANES] += value * probs[key * S::WIDTH + r];
      }
    });
  }
  UNROLL for (int r = 0; r < S::ROWS; r++) {
    UNROLL for (int c = 0; c < VECTORS; c++) {
      float* vector = tile_acc + r * v.dim + d + c * LANES;
      store(vector, load(vector) + sums[r][c]);
    }
  }
}

// Registers hold only a strip of the output. Finishing a few keys before starting the next few
// keeps the reads close to the order of memory.
template <class S>
void multiply_values(Tile v, float* probs, float* tile_acc) {
  if constexpr (UNIT<S::FORMAT> != 1) {
    for (int i = 0; i < v.count * S::WIDTH; i += LANES) {
      store(probs + i, load(probs + i) * UNIT<S::FORMAT>);
    }
  }
  constexpr int KEYS = S::FORMAT == F32 ? PREFETCH_KEYS : 2 * PREFETCH_KEYS;
  constexpr int VECTORS = S::COLUMNS == 1 && S::ROWS <= 6 ? 2 : S::COLUMNS;  // 12 sums still fit
  for (int first = 0; first < v.count; first += KEYS) {
    int stop = first + KEYS < v.count ? first + KEYS : v.count;
    in_chunks<VECTORS>(0, v.dim / LANES, [=](ptrdiff_t strip, auto vectors) INLINE_LAMBDA {
      add_strip<S, vectors.value>(v, first, stop, strip * LANES, probs, tile_acc);
    });
  }
}

void scores(const Panel* panel, const Tile* k, float* scores) {
  with_shape(k->format, panel->rows,
             [=](auto shape) { multiply_keys<decltype(shape)>(panel, *k, scores); });
}

void accumulate(Panel* panel, const Tile* v, float* probs, float* tile_acc) {
  ptrdiff_t dim = v->dim;
  __builtin_memset(tile_acc, 0, panel->width * dim * sizeof(float));
  with_shape(v->format, panel->rows,
             [=](auto shape) { multiply_values<decltype(shape)>(*v, probs, tile_acc); });
  float* acc = panel->acc;
  for (int r = 0; r < panel->rows; r++) {
    Floats correction = splat(panel->correction[r]);
    for (ptrdiff_t i = r * dim; i < (r + 1) * dim; i += LANES) {
      store(acc + i, load(acc + i) * correction + load(tile_acc + i));
    }
  }
}

void pack(Panel* panel, const Tile* q, float*) { widen_panel(q, panel->width, panel->q); }

template <int WIDTH>
void add_transposed(const float* bias, int stride, float* scores) {
  for (int key = 0; key < stride; key += LANES) {
    float interleaved[LANES * WIDTH];
    for (int i = 0; i < LANES; i++) {
      UNROLL for (int r = 0; r < WIDTH; r++) {
        interleaved[i * WIDTH + r] = bias[r * stride + key + i];
      }
    }
    UNROLL for (int i = 0; i < LANES * WIDTH; i += LANES) {
      float* vector = scores + key * WIDTH + i;
      store(vector, biased(load(vector), load(interleaved + i)));
    }
  }
}

void add_bias(const Panel* panel, const float* bias, int keys, float* scores) {
  if (panel->width == DECODE_WIDTH) return add_transposed<DECODE_WIDTH>(bias, padded(keys), scores);
  add_transposed<DECODE_WIDTH / 2>(bias, padded(keys), scores);
}

const float* unpack(const Panel* panel, ptrdiff_t, float*) { return panel->acc; }

}  // namespace decode
}  // namespace
