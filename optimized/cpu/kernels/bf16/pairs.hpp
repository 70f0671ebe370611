// Prefill's first product on bf16 as it is stored, with AVX-512's dot product of pairs.
//
// Take each two adjacent elements of a row as one 32-bit number. Then K is (keys, D / 2) and the
// packed Q is (D / 2, width), and prefill.hpp's microkernel multiplies them in half as many steps.
// The second product stays in f32, since P would have to be rounded to take part in this way.
#pragma once

#include "../prefill.hpp"
#include "instructions.hpp"

namespace {
namespace pairs {

INLINE ptrdiff_t pairs_in(ptrdiff_t count) { return (count + 1) / 2; }

// A bf16 tile as rows of pairs, each padded with zeros to whole vectors.
void copy_rows(const Tile* tile, float* rows) {
  ptrdiff_t dim = tile->dim, step = tile->step, stride = padded(pairs_in(dim));
  for (int row = 0; row < tile->count; row++) {
    const char *source = tile->rows[row], *ahead = tile->ahead[row];
    uint16_t* target = (uint16_t*)(rows + row * stride);
    ptrdiff_t d = 0;
    for (; step == 2 && d + 2 * LANES <= dim; d += 2 * LANES) {
      prefetch_far(ahead + 2 * d);
      store(target + d, load<Bits>(source + 2 * d));
    }
    for (; d < 2 * stride; d += LANES) {
      bool is_whole = step == 2 && d + LANES <= dim;
      store(target + d, is_whole ? load<Halves>(source + 2 * d) : Halves{});
      for (ptrdiff_t i = d; !is_whole && i < dim && i < d + LANES; i++) {
        store(target + i, load<uint16_t>(source + i * step));
      }
    }
  }
}

void pack(Panel* panel, const Tile* q, float* spare) {
  ptrdiff_t stride = padded(pairs_in(q->dim));
  __builtin_memset(spare, 0, panel->width * stride * sizeof(float));
  copy_rows(q, spare);
  float* packed = panel->q;
  prefill::transposed(spare, panel->width, stride,
                      [=](ptrdiff_t at, Floats x) { store(packed + at, x); });
}

void arrange_k(Tile* k, float* copy) {
  copy_rows(k, copy);
  ptrdiff_t stride = padded(pairs_in(k->dim));
  for (int row = 0; row < k->count; row++) k->rows[row] = (const char*)(copy + row * stride);
  k->step = 2;
}

struct PairProducts {
  static INLINE Floats add(Floats sums, const float* a, Floats b) {
    return add_pair_products(sums, Bits{} + load<uint32_t>(a), (Bits)b);
  }
};

void scores(const Panel* panel, const Tile* k, float* scores) {
  ptrdiff_t columns = pairs_in(k->dim);
  prefill::Matrix keys = {(const float*)k->rows[0], k->count, columns, padded(columns), 1};
  prefill::multiply<PairProducts>(k, keys, panel->q, panel->width, prefill::scaled(panel, scores));
}

}  // namespace pairs
}  // namespace
