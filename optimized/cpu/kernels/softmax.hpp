// From a tile of scores to probabilities. Prefill and decode panels share all of it.
//
// The scores are walked in lines. A line is one key of a prefill panel, which is several vectors,
// or one vector of a decode panel, which is several keys. Either way, a lane stays with its row.
#pragma once

#include "kernels.h"
#include "vector.hpp"

namespace {

INLINE int line_length(const Panel* panel) { return panel->width < LANES ? LANES : panel->width; }

// Combines the lanes that belong to the same row, if there are several.
template <class Combine>
INLINE Floats across_row(const Panel* panel, Floats vector, Combine combine) {
  if (panel->width >= LANES) return vector;
  return panel->width == 4 ? across_lanes<4>(vector, combine) : across_lanes<8>(vector, combine);
}

// exp(x) = power * exp(rest), with `power` a power of two and |rest| <= ln(2) / 2.
struct Reduced {
  Floats power, rest;
};

// For x <= 0. Below -87.7, `power` is exactly 0. NaN passes into `rest`.
INLINE Reduced reduce(Floats x) {
  // Adding this leaves round(x / ln 2), plus f32's exponent bias, in the low bits of the sum.
  constexpr float ROUNDER = 0x1.8p23f + 127;
  x = max(splat(-88.0f), x);
  Floats rounded = x * 1.44269504f + ROUNDER;
  return {(Floats)((Bits)rounded << 23), x - (rounded - ROUNDER) * 0.693147181f};
}

// For x <= 0. The polynomials here are minimax fits of the relative error.
INLINE Floats exp(Floats x) {
#if defined(__AVX512F__)  // one instruction takes the fraction, and another applies the whole part
  Floats power = x * 1.44269504f;
  Floats f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats high = (0.0018671304f * f + 0.00901702978f) * f + 0.0557999127f;
  Floats two_to_f = ((high * f + 0.240164444f) * f + 0.693151295f) * f + 1.0f;
  return _mm512_maskz_scalef_ps(0xffff, two_to_f, power);
#else
  auto [power, r] = reduce(x);
  Floats high = (0.00829022937f * r + 0.0418983921f) * r + 0.166676402f;
  return power * (((high * r + 0.499991447f) * r + 0.999999702f) * r + 1.0f);
#endif
}

// By way of exp(x) - 1, which keeps its relative accuracy near 0, where 1 - exp(x) would cancel.
INLINE Floats tanh(Floats x) {
  Bits sign = (Bits)x & 0x80000000;
  auto [power, r] = reduce((Floats)((Bits)x ^ sign) * -2.0f);
  Floats high = (0.00138825097f * r + 0.00836658012f) * r + 0.0416672006f;
  Floats expm1_rest = ((high * r + 0.166665435f) * r + 0.49999997f) * (r * r) + r;
  Floats expm1 = power * expm1_rest + (power - 1.0f);
  return (Floats)((Bits)(expm1 / (-2.0f - expm1)) ^ sign);
}

void cap(const Panel* panel, float softcap, int keys, float* scores) {
  float inverse = 1 / softcap;
  for (int i = 0, count = keys * panel->width; i < count; i += LANES) {
    store(scores + i, softcap * tanh(load(scores + i) * inverse));
  }
}

INLINE Floats biased(Floats scores, Floats bias) { return bias == -INF ? bias : scores + bias; }

// `distance` is that of the tile's first key from the position of the panel's first query.
void add_alibi(const Panel* panel, int distance, int keys, float* scores) {
  int width = panel->width, length = line_length(panel), keys_per_line = length / width;
  for (int lane = 0; lane < length; lane += LANES) {
    Ints ahead = load<Ints>(panel->diagonal + lane) + distance;
    Floats slope = load(panel->slope + lane);
    for (int key = 0; key < keys; key += keys_per_line, ahead += keys_per_line) {
      float* vector = scores + key * width + lane;
      Floats size = (Floats)((Bits)__builtin_convertvector(ahead, Floats) & 0x7fffffff);
      store(vector, load(vector) - slope * size);
    }
  }
}

// Keeps lowest <= key - query <= highest, counting from the tile's first key and the panel's first
// query. Only tiles on the edge of the band come here.
void hide(const Panel* panel, int lowest, int highest, int keys, float* scores) {
  int width = panel->width, length = line_length(panel), keys_per_line = length / width;
  for (int lane = 0; lane < length; lane += LANES) {
    Ints diagonal = load<Ints>(panel->diagonal + lane);
    for (int key = 0; key < keys; key += keys_per_line, diagonal += keys_per_line) {
      float* vector = scores + key * width + lane;
      Ints visible = (diagonal >= lowest) & (diagonal <= highest);
      store(vector, visible ? load(vector) : splat(-INF));
    }
  }
}

// The online softmax's step: scores become probs, and row_max, row_sum and correction move on.
void softmax(Panel* panel, int keys, float* scores) {
  constexpr int CHAINS = 4;  // separate partial results, so that no step waits for the one before
  constexpr int SHORT_SUM = 16;  // equal terms round the same way, so a longer sum would drift
  int length = line_length(panel), count = keys * panel->width;
  for (; count % (CHAINS * length); count += 4) {  // hidden keys fill the last step
    store(scores + count, VectorOf<float, 4>::Type{} - INF);
  }

  for (int lane = 0; lane < length; lane += LANES) {
    Floats old_max = load(panel->row_max + lane);
    Floats maxima[CHAINS] = {old_max, old_max, old_max, old_max};
    for (int i = lane; i < count; i += CHAINS * length) {
      UNROLL for (int c = 0; c < CHAINS; c++) {
        maxima[c] = max(maxima[c], load(scores + i + c * length));
      }
    }
    Floats new_max = max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3]));
    new_max = across_row(panel, new_max, [](Floats a, Floats b) { return max(a, b); });

    Floats shift = new_max == -INF ? Floats{} : new_max;  // -inf - -inf would be NaN
    Floats tile_sum = {};
    for (int i = lane; i < count;) {
      Floats sum = {};
      for (int step = 0; step < SHORT_SUM && i < count; step++, i += CHAINS * length) {
        Floats probs[CHAINS];
        UNROLL for (int c = 0; c < CHAINS; c++) {
          probs[c] = exp(load(scores + i + c * length) - shift);
          store(scores + i + c * length, probs[c]);
        }
        sum += (probs[0] + probs[1]) + (probs[2] + probs[3]);
      }
      tile_sum += sum;
    }
    tile_sum = across_row(panel, tile_sum, [](Floats a, Floats b) { return a + b; });

    Floats correction = exp(old_max - shift);
    store(panel->row_max + lane, new_max);
    store(panel->row_sum + lane, load(panel->row_sum + lane) * correction + tile_sum);
    store(panel->correction + lane, correction);
  }
}

}  // namespace
