// The vector type that every microkernel is written in, and how its lanes move.
//
// These headers are compiled once for each instruction set. All that they define is in an unnamed
// namespace, and they call no library templates: the linker keeps one copy of a shared inline
// function, and it might be the copy that this processor cannot run.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A register tile stays in registers only if every loop over it is unrolled, in one function.
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))  // so that it has all the registers to itself
#define UNROLL _Pragma("GCC unroll 32")

namespace {

constexpr int LANES = VECTOR_LANES;
constexpr int REGISTERS = VECTOR_REGISTERS;
constexpr int CACHE_LINE = 64;
constexpr float INF = __builtin_inff();

template <class T, int COUNT = LANES>
struct VectorOf {
  typedef T Type __attribute__((vector_size(COUNT * sizeof(T))));
};
using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Bits = VectorOf<uint32_t>::Type;

template <class Vector = Floats>
INLINE Vector load(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
INLINE void store(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE ptrdiff_t padded(ptrdiff_t count) { return (count + LANES - 1) / LANES * LANES; }

// The larger in each lane. If `b` is NaN, so is the result.
INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Calls `body` with `value` as a compile-time constant. `value` is between 1 and MOST.
template <int MOST, class Body>
INLINE void with_constant(int value, Body body) {
  if constexpr (MOST > 1) {
    if (value < MOST) return with_constant<MOST - 1>(value, body);
  }
  body(std::integral_constant<int, MOST>{});
}

// Covers [first, count) with calls of body(first, size): SIZE at a time, then by halves.
template <int SIZE, class Body>
INLINE void in_chunks(ptrdiff_t first, ptrdiff_t count, Body body) {
  for (; first + SIZE <= count; first += SIZE) body(first, std::integral_constant<int, SIZE>{});
  if constexpr (SIZE > 1) in_chunks<SIZE / 2>(first, count, body);
}

template <int... INDEX>  // an index of LANES or more picks from `b`
INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, INDEX...);
#else
  return __builtin_shuffle(a, b, Ints{INDEX...});
#endif
}

template <int RUN, int... LANE>
INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, LANE...>) {
  Floats even_runs = shuffle<(LANE & RUN ? LANES + LANE - RUN : LANE)...>(a, b);
  b = shuffle<(LANE & RUN ? LANES + LANE : LANE + RUN)...>(a, b);
  a = even_runs;
}

// Swaps the odd runs of RUN lanes in `a` with the even runs in `b`. With RUN = 1:
//   a0 a1 a2 a3      a0 b0 a2 b2
//   b0 b1 b2 b3  ->  a1 b1 a3 b3
template <int RUN>
INLINE void exchange(Floats& a, Floats& b) {
  exchange<RUN>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Transposes LANES vectors, by swapping ever smaller blocks across the diagonal.
template <int RUN = LANES / 2>
INLINE void transpose(Floats* square) {
  UNROLL for (int i = 0; i < LANES; i++) {
    if (!(i & RUN)) exchange<RUN>(square[i], square[i + RUN]);
  }
  if constexpr (RUN > 1) transpose<RUN / 2>(square);
}

// In each run of four lanes: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
template <int... LANE>
INLINE Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
  return shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + (LANE & 2 ? LANES : 0))...>(a, b) +
         shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + (LANE & 2 ? LANES : 0) + 1)...>(a, b);
}

// Lane i of the result is the sum of vectors[i]: a transposition that adds as it goes. Moving lanes
// within a run of four is cheapest, so that is done first, while the vectors are many.
template <int RUN = 1>
INLINE Floats sum_each(Floats* vectors) {
  UNROLL for (int i = 0; i < LANES / RUN / 2; i++) {
    Floats a = vectors[2 * i], b = vectors[2 * i + 1];
    if constexpr (RUN < 4) {
      vectors[i] = add_pairs(a, b, std::make_integer_sequence<int, LANES>{});
    } else {
      exchange<RUN>(a, b);
      vectors[i] = a + b;
    }
  }
  if constexpr (2 * RUN < LANES) return sum_each<2 * RUN>(vectors);
  return vectors[0];
}

// Combines the lanes that are a multiple of PERIOD apart, and gives each of them the result.
template <int PERIOD, class Combine>
INLINE Floats across_lanes(Floats vector, Combine combine) {
  if constexpr (PERIOD < LANES) {
    Floats other = vector;
    exchange<PERIOD>(vector, other);
    return across_lanes<2 * PERIOD>(combine(vector, other), combine);
  }
  return vector;
}

}  // namespace
