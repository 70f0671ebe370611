// Two loops that do as much as the machine can: the yardsticks of `attnladder bench`.
#pragma once

#include "vector.hpp"

namespace {

INLINE float total(const Floats* vectors, int count) {
  Floats sum = {};
  UNROLL for (int i = 0; i < count; i++) sum += vectors[i];
  return across_lanes<1>(sum, [](Floats a, Floats b) { return a + b; })[0];
}

// Independent chains of multiply-adds. Returns the count of FLOPs.
double multiply_add(int64_t rounds) {
  constexpr int CHAINS = REGISTERS * 3 / 4;
  // Every lane starts from a volatile and ends in one, so the compiler can drop or merge none.
  volatile float unknown = 0.5f;
  float start[(CHAINS + 1) * LANES];
  for (float& value : start) value = unknown;
  Floats chains[CHAINS], factor = load(start + CHAINS * LANES);
  UNROLL for (int i = 0; i < CHAINS; i++) chains[i] = load(start + i * LANES);
  for (int64_t round = 0; round < rounds; round++) {
    UNROLL for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
  }
  unknown = total(chains, CHAINS);
  return 2.0 * rounds * CHAINS * LANES;
}

// Sums the values. One stream alone leaves too few loads in flight to reach memory's limit.
float read(const float* values, ptrdiff_t count) {
  constexpr int STREAMS = 8, LINE = CACHE_LINE / sizeof(float), AHEAD = 16 * LINE;
  ptrdiff_t length = count / (STREAMS * LINE) * LINE;
  Floats sums[STREAMS] = {};
  for (ptrdiff_t i = 0; i < length; i += LINE) {
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      const float* line = values + stream * length + i;
      prefetch(line + AHEAD);
      UNROLL for (int lane = 0; lane < LINE; lane += LANES) sums[stream] += load(line + lane);
    }
  }
  float sum = total(sums, STREAMS);
  for (ptrdiff_t i = STREAMS * length; i < count; i++) sum += values[i];
  return sum;
}

}  // namespace
