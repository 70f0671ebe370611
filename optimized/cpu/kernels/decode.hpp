// The two products for a few queries, too few to fill the lanes. The head dimension fills them.
//
// Decode is bound by memory, so K and V are read where they lie, once for all the rows, and widened
// in registers. Each load prefetches its counterpart in the next tile, which keeps memory busy
// through the arithmetic. A row of a tile is whole vectors of adjacent elements.
#pragma once

#include "convert.hpp"
#include "softmax.hpp"

namespace {
namespace decode {

// Half of the registers hold sums: DECODE_WIDTH rows, by this many keys or vectors of V.
constexpr int COLUMNS = REGISTERS / 2 / DECODE_WIDTH;
static_assert(COLUMNS * DECODE_WIDTH % LANES == 0);

template <Format FORMAT, int ROWS>
void scores_of(const Panel* panel, Tile k, float* scores) {
  constexpr int SIZE = itemsize(FORMAT);
  const float* q = panel->q;
  Floats scale = load(panel->scale);
  for (int first = 0; first < k.count; first += COLUMNS) {
    const char *keys[COLUMNS], *ahead[COLUMNS];
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      int key = first + c < k.count ? first + c : first;  // past the end, repeat a real key
      keys[c] = k.rows[key], ahead[c] = k.ahead[key];
    }
    Floats sums[COLUMNS * DECODE_WIDTH];  // (key, row), as in `scores`
    UNROLL for (int i = 0; i < COLUMNS * DECODE_WIDTH; i++) sums[i] = Floats{};
    for (ptrdiff_t d = 0; d < k.dim; d += LANES) {
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        prefetch(ahead[c] + d * SIZE);
        Floats key = widen_vector<FORMAT>(keys[c] + d * SIZE);
        UNROLL for (int r = 0; r < ROWS; r++) {
          sums[c * DECODE_WIDTH + r] += key * load(q + r * k.dim + d);
        }
      }
    }
    UNROLL for (int i = 0; i < COLUMNS * DECODE_WIDTH; i += LANES) {
      store(scores + first * DECODE_WIDTH + i, sum_each(sums + i) * scale);
    }
  }
}

// VECTORS vectors of each row of acc, from element d on.
template <Format FORMAT, int ROWS, int VECTORS>
INLINE void accumulate_strip(Panel* panel, Tile v, ptrdiff_t d, const float* probs) {
  constexpr int SIZE = itemsize(FORMAT);
  Floats sums[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Floats{};
  for (int key = 0; key < v.count; key++) {
    UNROLL for (int byte = 0; byte < VECTORS * LANES * SIZE; byte += CACHE_LINE) {
      prefetch(v.ahead[key] + d * SIZE + byte);
    }
    UNROLL for (int c = 0; c < VECTORS; c++) {
      Floats value = widen_vector<FORMAT>(v.rows[key] + (d + c * LANES) * SIZE);
      UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] += value * probs[key * DECODE_WIDTH + r];
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int c = 0; c < VECTORS; c++) {
      float* acc = panel->acc + r * v.dim + d + c * LANES;
      store(acc, load(acc) * panel->correction[r] + sums[r][c]);
    }
  }
}

template <Format FORMAT, int ROWS>
void accumulate_of(Panel* panel, Tile v, const float* probs) {
  in_chunks<COLUMNS>(0, v.dim / LANES, [=](ptrdiff_t first, auto vectors) {
    accumulate_strip<FORMAT, ROWS, vectors.value>(panel, v, first * LANES, probs);
  });
}

void scores(const Panel* panel, const Tile* k, float* scores) {
  with_format(k->format, [=](auto format) {
    with_constant<DECODE_WIDTH>(panel->rows, [=](auto rows) {
      scores_of<decltype(format)::value, rows.value>(panel, *k, scores);
    });
  });
}

void accumulate(Panel* panel, const Tile* v, const float* probs) {
  with_format(v->format, [=](auto format) {
    with_constant<DECODE_WIDTH>(panel->rows, [=](auto rows) {
      accumulate_of<decltype(format)::value, rows.value>(panel, *v, probs);
    });
  });
}

void pack(Panel* panel, const Tile* q, float*) { widen(q, panel->q); }

void add_bias(const Panel*, const float* bias, int keys, float* scores) {
  ptrdiff_t stride = padded(keys);
  for (int key = 0; key < keys; key += LANES) {
    float interleaved[LANES * DECODE_WIDTH];
    for (int i = 0; i < LANES; i++) {
      UNROLL for (int r = 0; r < DECODE_WIDTH; r++) {
        interleaved[i * DECODE_WIDTH + r] = bias[r * stride + key + i];
      }
    }
    UNROLL for (int i = 0; i < LANES * DECODE_WIDTH; i += LANES) {
      float* vector = scores + key * DECODE_WIDTH + i;
      store(vector, biased(load(vector), load(interleaved + i)));
    }
  }
}

const float* unpack(const Panel* panel, ptrdiff_t, float*) { return panel->acc; }

}  // namespace decode
}  // namespace
