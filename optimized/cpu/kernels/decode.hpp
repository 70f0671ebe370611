// The two products for a few queries, too few to fill the lanes. The head dimension fills them.
//
// Decode is bound by memory, so K and V are read where they lie, once for all the rows, and widened
// in registers. Rows a few keys on are prefetched meanwhile, which keeps memory busy through the
// arithmetic. A row of a tile is whole vectors of adjacent elements.
#pragma once

#include "convert.hpp"
#include "softmax.hpp"

namespace {
namespace decode {

// The register tile for a panel of ROWS rows. It leaves room for the vectors of K or V that meet
// those rows, and for the constants that widen them.
template <Format STORED, bool BLOCKS, int PANEL_ROWS>
struct Shape {
  static constexpr Format FORMAT = STORED;
  static constexpr bool HAS_BLOCKS = BLOCKS;  // a row has several scales, which it is widened with
  static constexpr int SIZE = itemsize(FORMAT);
  static constexpr int ROWS = PANEL_ROWS;
  static constexpr int WIDTH = ROWS <= DECODE_WIDTH / 2 ? DECODE_WIDTH / 2 : DECODE_WIDTH;
  static constexpr int RUN = goes_by_f16(FORMAT) ? 2 : 1;  // vectors that are best widened together
  static constexpr bool HAS_ROOM = REGISTERS == 16 && (ROWS < 4 || ROWS == 6);  // for twelve sums
  static constexpr int VECTORS = (HAS_ROOM ? 2 : 1) * REGISTERS / 2 / WIDTH;     // of V
  static constexpr int KEYS = RUN == 1 ? VECTORS : REGISTERS / 2 / WIDTH;
};

INLINE bool has_blocks(const Tile* tile) { return tile->scales && tile->block_bits != WHOLE_ROW; }

// Calls `body` with the Shape for this tile and panel. Most odd counts of rows round up, to halve
// the code. Three is a common size of group, and would lose the most by that.
template <class Body>
INLINE void with_shape(const Tile* tile, int rows, Body body) {
  auto with_rows = [=](auto stored, auto blocks) {
    constexpr Format FORMAT = stored.value;
    constexpr bool BLOCKS = blocks.value;
    if (rows == 1) return body(Shape<FORMAT, BLOCKS, 1>{});
    if constexpr (itemsize(FORMAT) > 1) {
      if (rows == 3) return body(Shape<FORMAT, BLOCKS, 3>{});
    }
    with_constant<DECODE_WIDTH / 2>(
        (rows + 1) / 2, [=](auto pairs) { body(Shape<FORMAT, BLOCKS, 2 * pairs.value>{}); });
  };
  with_format(tile->format, [=](auto stored) {
    if constexpr (decodes_blocks(stored.value)) {
      if (has_blocks(tile)) return with_rows(stored, std::true_type{});
    }
    with_rows(stored, std::false_type{});
  });
}

// A row's worth of cache lines, each from another of the rows ahead. Called for one key after
// another, it covers them all. Memory serves several rows at once faster than one after another.
// A short row is worth few instructions, so it gets no loop.
INLINE void prefetch_wave(const char** ahead, ptrdiff_t bytes) {
  auto lines = [=](int count, ptrdiff_t first = 0) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < count; i++) prefetch(ahead[-i] + first + i * CACHE_LINE);
  };
  if (bytes <= 2 * CACHE_LINE) {
    lines(2);
  } else if (bytes <= 4 * CACHE_LINE) {
    lines(4);
  } else if (bytes <= 6 * CACHE_LINE) {
    lines(6);
  } else {
    for (ptrdiff_t at = 0; at < bytes; at += PREFETCH_WAVE * CACHE_LINE) lines(PREFETCH_WAVE, at);
  }
  prefetch(ahead[1 - PREFETCH_WAVE] + bytes - 1);  // a row seldom starts where a line does
}

// COUNT vectors of a row, from its element d on.
template <class S, int COUNT>
INLINE void widen_run(const Tile& tile, ptrdiff_t row, ptrdiff_t d, Floats* run) {
  for_each_widened<S::FORMAT, COUNT>(tile.rows[row] + d * S::SIZE, [&](int i, Floats vector) {
    if constexpr (S::HAS_BLOCKS) vector *= scale_of(tile, tile.scales[row], d + i);
    run[i / LANES] = vector;
  });
}

// A dot product for each (key, row), summed along d in every lane and at last across the lanes.
template <class S>
OUT_OF_LINE void multiply_keys(const Panel* panel, Tile k, float* scores) {
  constexpr int SUMS = S::KEYS * S::WIDTH;
  const float* q = panel->q;
  for (int first = 0; first < k.count; first += S::KEYS) {
    int keys[S::KEYS];
    UNROLL for (int c = 0; c < S::KEYS; c++) {
      keys[c] = first + c < k.count ? first + c : first;  // past the end, repeat a real key
      if (k.ahead) prefetch_wave(k.ahead + keys[c], k.dim * S::SIZE);
    }
    Floats sums[SUMS];  // (key, row), as in `scores`
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = Floats{};
    in_chunks<S::RUN>(0, k.dim / LANES, [&](ptrdiff_t vector, auto run) INLINE_LAMBDA {
      ptrdiff_t d = vector * LANES;
      Floats widened[S::KEYS][run.value];
      UNROLL for (int c = 0; c < S::KEYS; c++) widen_run<S, run.value>(k, keys[c], d, widened[c]);
      UNROLL for (int i = 0; i < run.value; i++) {
        UNROLL for (int r = 0; r < S::ROWS; r++) {
          Floats query = load(q + r * k.dim + d + i * LANES);
          UNROLL for (int c = 0; c < S::KEYS; c++) sums[c * S::WIDTH + r] += widened[c][i] * query;
        }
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
INLINE void add_strip(const Tile& v, int first, int stop, ptrdiff_t d, const float* probs,
                      float* tile_acc) {
  Floats sums[S::ROWS][VECTORS];
  UNROLL for (int i = 0; i < S::ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Floats{};
  ptrdiff_t key = first;
  do {
    // Registers hold either all of V's vectors or all of the probs, whichever are the fewer.
    constexpr int HELD = S::ROWS < VECTORS ? S::RUN : VECTORS;
    UNROLL for (int held = 0; held < VECTORS; held += HELD) {
      Floats widened[HELD];
      widen_run<S, HELD>(v, key, d + held * LANES, widened);
      UNROLL for (int r = 0; r < S::ROWS; r++) {
        Floats prob = splat(probs[key * S::WIDTH + r]);
        UNROLL for (int c = 0; c < HELD; c++) sums[r][held + c] += widened[c] * prob;
      }
    }
  } while (++key < stop);
  UNROLL for (int r = 0; r < S::ROWS; r++) {
    UNROLL for (int c = 0; c < VECTORS; c++) {
      float* vector = tile_acc + r * v.dim + d + c * LANES;
      store(vector, load(vector) + sums[r][c]);
    }
  }
}

// Registers hold only a strip of the output. Finishing a few keys before starting the next few
// keeps the reads close to the order of memory. Each strip prefetches its share of the next few.
template <class S>
OUT_OF_LINE void multiply_values(Tile v, float* probs, float* tile_acc) {
  if constexpr (UNIT<S::FORMAT> != 1) {
    for (int i = 0; i < v.count * S::WIDTH; i += LANES) {
      store(probs + i, load(probs + i) * UNIT<S::FORMAT>);
    }
  }
  constexpr int KEYS = S::FORMAT == F32 ? PREFETCH_KEYS : 2 * PREFETCH_KEYS;
  ptrdiff_t vectors = v.dim / LANES;
  ptrdiff_t keys_per_vector = v.ahead && vectors ? (KEYS << 16) / vectors + 1 : 0;  // in 65,536ths
  for (int first = 0; first < v.count; first += KEYS) {
    int stop = first + KEYS < v.count ? first + KEYS : v.count, fetched = first;
    in_chunks<S::VECTORS>(0, vectors, [&](ptrdiff_t strip, auto size) INLINE_LAMBDA {
      int due = first + (keys_per_vector * (strip + size.value) >> 16);
      for (due = due < stop ? due : stop; fetched < due; fetched++) {
        prefetch_wave(v.ahead + fetched, v.dim * S::SIZE);
      }
      add_strip<S, size.value>(v, first, stop, strip * LANES, probs, tile_acc);
    });
  }
}

// A scale that covers a whole row goes on the key's few scores or probs, and not on its elements.
void apply_row_scales(const Panel* panel, const Tile* tile, float* scores) {
  using Quad = VectorOf<float, 4>::Type;
  if (!tile->scales || has_blocks(tile)) return;
  const char** scales = tile->scales;
  for (int lane = 0, width = panel->width, count = tile->count; lane < width; lane += 4) {
    for (ptrdiff_t key = 0; key < count; key++) {
      float* quad = scores + key * width + lane;
      store(quad, load<Quad>(quad) * load<float>(scales[key]));
    }
  }
}

void scores(const Panel* panel, const Tile* k, float* scores) {
  with_shape(k, panel->rows,
             [=](auto shape) { multiply_keys<decltype(shape)>(panel, *k, scores); });
  apply_row_scales(panel, k, scores);
}

void accumulate(Panel* panel, const Tile* v, float* probs, float* tile_acc) {
  ptrdiff_t dim = v->dim;
  __builtin_memset(tile_acc, 0, panel->width * dim * sizeof(float));
  apply_row_scales(panel, v, probs);
  with_shape(v, panel->rows,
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
