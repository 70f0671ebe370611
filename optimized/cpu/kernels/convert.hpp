// From stored formats to f32 and back, a vector at a time.
#pragma once

#include "kernels.h"
#include "vector.hpp"

namespace {

using Halves = VectorOf<uint16_t>::Type;
using TwoHalves = VectorOf<uint16_t, 2 * LANES>::Type;

// GCC converts between vectors of different sizes in pieces, so x86 names the instructions.
INLINE Halves sign_extend(const char* bytes) {
#if defined(__AVX512F__)
  return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(bytes));
#elif defined(__AVX2__)
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(bytes)));
#else
  return __builtin_convertvector(load<VectorOf<int8_t>::Type>(bytes), Halves);
#endif
}

INLINE TwoHalves sign_extend_two(const char* bytes) {
#if defined(__AVX512F__)
  return (TwoHalves)_mm512_cvtepi8_epi16(load<__m256i>(bytes));
#elif defined(__AVX2__)
  return (TwoHalves)_mm256_cvtepi8_epi16(load<__m128i>(bytes));
#else
  return __builtin_convertvector(load<VectorOf<int8_t, 2 * LANES>::Type>(bytes), TwoHalves);
#endif
}

INLINE Floats from_int8(const char* bytes) {
#if defined(__AVX512F__)
  Ints wide = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(bytes));
#elif defined(__AVX2__)
  Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)));
#else
  Ints wide = __builtin_convertvector(load<VectorOf<int8_t>::Type>(bytes), Ints);
#endif
  return __builtin_convertvector(wide, Floats);
}

// Twice an e2m1 number is an integer, and x86 looks up every byte of a vector in one instruction.
// With 0x4b added to the table, a lane's three zero bytes become 0x4b. That makes the lane an f32
// whose last bit is worth 1, so one subtraction leaves the integer.
INLINE Floats twice_e2m1(const char* bytes) {
  using Table = VectorOf<int8_t, 16>::Type;
  constexpr Table TWICE = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
#if defined(__AVX512F__)
  __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, (__m128i)(TWICE + 0x4b));
  __m512i codes = _mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(bytes));
  return (Floats)_mm512_shuffle_epi8(table, codes) - (Floats)(Ints{} + 0x4b4b4b4b);
#elif defined(__AVX2__)
  __m256i table = _mm256_broadcastsi128_si256((__m128i)(TWICE + 0x4b));
  __m256i codes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)));
  return (Floats)_mm256_shuffle_epi8(table, codes) - (Floats)(Ints{} + 0x4b4b4b4b);
#else
  char found[LANES];
  for (int i = 0; i < LANES; i++) found[i] = TWICE[bytes[i] & 15];
  return from_int8(found);
#endif
}

struct Split {
  Halves low, high;
};

INLINE Split split(TwoHalves both) {
#if defined(__AVX512F__)
  return {load<Halves>(&both), (Halves)_mm512_maskz_extracti64x4_epi64(0xff, (__m512i)both, 1)};
#elif defined(__AVX2__)
  return {load<Halves>(&both), (Halves)_mm256_extracti128_si256((__m256i)both, 1)};
#else
  return load<Split>(&both);
#endif
}

INLINE Bits zero_extend(Halves halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

constexpr uint32_t F16_REBIAS = (127 - 15) << 23;

INLINE Floats from_f16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__) && VECTOR_LANES == 4
  return (Floats)vcvt_f32_f16((float16x4_t)halves);
#else
  Bits bits = zero_extend(halves);
  Ints size = (Ints)(bits & 0x7fff);
  Bits normal = ((Bits)size << 13) + F16_REBIAS;
  Bits subnormal = (Bits)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  Bits wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + F16_REBIAS;
  return (Floats)(wide | (bits & 0x8000) << 16);
#endif
}

// Drops the low bits of each lane, rounding to the nearest and ties to even.
INLINE Bits round_off(Bits bits, int dropped) {
  return (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
}

INLINE Halves to_f16(Floats values) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__) && VECTOR_LANES == 4
  return (Halves)vcvt_f16_f32((float32x4_t)values);
#else
  Floats size = (Floats)((Bits)values & 0x7fffffff);
  Bits normal = round_off((Bits)size - F16_REBIAS, 13);
  Bits subnormal = (Bits)(size + 0.5f) & 0x7ff;  // near 0.5, f32 has f16's smallest spacing
  Bits special = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  Bits narrow = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(narrow | ((Bits)values >> 16 & 0x8000), Halves);
#endif
}

INLINE Halves to_bf16(Floats values) {
  Bits narrow = values == values ? round_off((Bits)values, 16) : Bits{} + 0x7fc0;
  return __builtin_convertvector(narrow, Halves);
}

constexpr int itemsize(Format format) { return FORMAT_BYTES(format); }

// FP8 goes by way of f16, whose hardware handles the subnormals. `bytes` are sign-extended.
template <Format FORMAT, class Vector>
INLINE Vector as_f16(Vector bytes) {
  if constexpr (FORMAT == E5M2) return bytes << 8;
  Vector bits = bytes << 7;  // s s eeee mmm; the second s must become 1 for NaN, and 0 otherwise
  if constexpr (FORMAT == E4M3FN) {  // NaN is eeee mmm all set, so adding one carries into that s
    return bits ^ ((bits + 0x80) & 0x4000);
  }
  return bits == 0xc000 ? Vector{} + 0x7e00 : bits & 0xbfff;  // NaN is what would be -0
}

// What is left to multiply by: the difference between an FP8 format's exponent bias and f16's, or
// the step of the integers that e2m1 goes by way of.
template <Format FORMAT>
constexpr float UNIT = FORMAT == E4M3FN     ? 256
                       : FORMAT == E4M3FNUZ ? 128
                       : FORMAT == E2M1     ? 0.5f
                                            : 1;

constexpr bool goes_by_f16(Format format) {
  return format == E4M3FN || format == E4M3FNUZ || format == E5M2;
}

// The block scale of a row's element d.
INLINE float scale_of(const Tile& tile, const char* scales, ptrdiff_t d) {
  return reinterpret_cast<const float*>(scales)[d >> tile.block_bits];
}

// LANES adjacent elements as f32.
template <Format FORMAT>
INLINE Floats widen_vector(const char* source) {
  if constexpr (FORMAT == F32) {
    return load(source);
  } else if constexpr (FORMAT == F16) {
    return from_f16(load<Halves>(source));
  } else if constexpr (FORMAT == BF16) {
    return (Floats)(zero_extend(load<Halves>(source)) << 16);
  } else if constexpr (goes_by_f16(FORMAT)) {
    return from_f16(as_f16<FORMAT>(sign_extend(source))) * UNIT<FORMAT>;
  } else if constexpr (FORMAT == INT8) {
    return from_int8(source);
  } else if constexpr (FORMAT == E2M1) {
    return twice_e2m1(source) * UNIT<FORMAT>;
  } else if constexpr (FORMAT == BOOL) {  // as a bias: 0 keeps a key, and -inf hides it
    return zero_extend(sign_extend(source)) == 0 ? splat(-INF) : Floats{};
  } else {  // an f64 bias saturates, since -inf hides a key and -1e300 does not
    static_assert(FORMAT == F64, "a new format needs a branch here");
    using Doubles = VectorOf<double>::Type;
    Doubles wide;
    __builtin_memcpy(&wide, source, sizeof wide);
    Floats rounded = __builtin_convertvector(wide, Floats);
    Floats zero_if_finite = __builtin_convertvector(wide - wide, Floats);
    Ints overflowed = (zero_if_finite == 0) & ((rounded == INF) | (rounded == -INF));
    return (Floats)((Ints)rounded + overflowed);  // true is -1, and the largest f32 precedes inf
  }
}

// Calls consume(index of its first element, vector / UNIT) for VECTORS adjacent vectors. The caller
// applies the unit to the other operand of its product, which is much the smaller.
template <Format FORMAT, int VECTORS, class Consume>
INLINE void for_each_widened(const char* source, Consume consume) {
  if constexpr (goes_by_f16(FORMAT) && VECTORS % 2 == 0) {  // 16-bit steps can take two at once
    UNROLL for (int i = 0; i < VECTORS * LANES; i += 2 * LANES) {
      Split halves = split(as_f16<FORMAT>(sign_extend_two(source + i)));
      consume(i, from_f16(halves.low));
      consume(i + LANES, from_f16(halves.high));
    }
  } else if constexpr (FORMAT == E2M1) {
    UNROLL for (int i = 0; i < VECTORS * LANES; i += LANES) consume(i, twice_e2m1(source + i));
  } else if constexpr (goes_by_f16(FORMAT)) {
    static_assert(VECTORS == 1);
    consume(0, from_f16(as_f16<FORMAT>(sign_extend(source))));
  } else {
    UNROLL for (int i = 0; i < VECTORS * LANES; i += LANES) {
      consume(i, widen_vector<FORMAT>(source + i * itemsize(FORMAT)));
    }
  }
}

// Calls `body` with the format of Q, K or V as a compile-time constant.
template <class Body>
INLINE void with_format(Format format, Body body) {
  with_constant<OPERAND_FORMATS>(format + 1, [&](auto ordinal) {
    body(std::integral_constant<Format, Format(ordinal.value - 1)>{});
  });
}

// Up to LANES elements at any stride. The lanes left over are those of zero bytes.
template <Format FORMAT>
Floats gather_vector(const char* source, ptrdiff_t step, ptrdiff_t count) {
  constexpr int SIZE = itemsize(FORMAT);
  char adjacent[LANES * SIZE] = {};
  for (int i = 0; i < count && i < LANES; i++) {
    __builtin_memcpy(adjacent + i * SIZE, source + i * step, SIZE);
  }
  return widen_vector<FORMAT>(adjacent);
}

// Calls consume(row, column, vector) for every vector of a tile.
template <Format FORMAT, class Consume>
INLINE void for_each_vector(Tile tile, Consume consume) {
  constexpr int SIZE = itemsize(FORMAT);
  ptrdiff_t adjacent = tile.step == SIZE ? tile.dim / LANES * LANES : 0;
  for (int row = 0; row < tile.count; row++) {
    const char *source = tile.rows[row], *ahead = tile.ahead[row];
    for (ptrdiff_t d = 0; d < adjacent; d += LANES) {
      prefetch(ahead + d * SIZE);
      consume(row, d, widen_vector<FORMAT>(source + d * SIZE));
    }
    for (ptrdiff_t d = adjacent; d < tile.dim; d += LANES) {
      consume(row, d, gather_vector<FORMAT>(source + d * tile.step, tile.step, tile.dim - d));
    }
  }
}

// The same for a tile in any format, with its scales applied.
template <class Consume>
INLINE void widen_each(const Tile* tile, Consume consume) {
  auto scale = [=, scaled = *tile](int row, ptrdiff_t d, Floats vector) {
    if (scaled.scales) vector *= scale_of(scaled, scaled.scales[row], d);
    consume(row, d, vector);
  };
  if (tile->format == F64) return for_each_vector<F64>(*tile, scale);
  with_format(tile->format, [&](auto format) { for_each_vector<format.value>(*tile, scale); });
}

// A tile as f32 rows, each padded with zeros to whole vectors.
void widen(const Tile* tile, float* rows) {
  ptrdiff_t stride = padded(tile->dim);
  widen_each(tile, [=](int row, ptrdiff_t d, Floats x) { store(rows + row * stride + d, x); });
}

// The same, with rows of zeros up to `width`.
void widen_panel(const Tile* tile, int width, float* rows) {
  ptrdiff_t stride = padded(tile->dim);
  widen(tile, rows);
  __builtin_memset(rows + tile->count * stride, 0, (width - tile->count) * stride * sizeof(float));
}

// A dense bias and a dense mask, either of which may be null, as one f32 bias: (rows, padded keys).
// Returns false if it hides every key, so that the tile can be skipped.
bool load_bias(const Tile* bias, const Tile* mask, int rows, int keys, float* merged) {
  ptrdiff_t stride = padded(keys);
  if (bias) widen(bias, merged);
  if (mask) {
    for_each_vector<BOOL>(*mask, [=](int row, ptrdiff_t key, Floats hidden) {
      float* target = merged + row * stride + key;
      store(target, bias ? (hidden == 0 ? load(target) : hidden) : hidden);
    });
  }
  for (int row = 0; row < rows; row++) {
    Ints visible = {};
    for (int key = 0; key < keys; key += LANES) {
      visible |= load(merged + row * stride + key) != -INF;
    }
    for (int lane = 0; lane < LANES; lane++) {
      if (visible[lane]) return true;
    }
  }
  return false;
}

template <class Narrow>
INLINE void store_scaled(const float* row, ptrdiff_t dim, float factor, char* out, Narrow narrow) {
  constexpr int SIZE = sizeof(narrow(Floats{})) / LANES;
  ptrdiff_t d = 0;
  for (; d + LANES <= dim; d += LANES) store(out + d * SIZE, narrow(load(row + d) * factor));
  if (d < dim) {
    auto last = narrow(load(row + d) * factor);
    __builtin_memcpy(out + d * SIZE, &last, (dim - d) * SIZE);
  }
}

// out = row * factor, in f32, f16 or bf16.
void store_row(const float* row, ptrdiff_t dim, float factor, Format format, char* out) {
  auto store_as = [=](auto narrow) { store_scaled(row, dim, factor, out, narrow); };
  if (format == F16) return store_as([](Floats x) { return to_f16(x); });
  if (format == BF16) return store_as([](Floats x) { return to_bf16(x); });
  store_as([](Floats x) { return x; });
}

}  // namespace
