// The instructions of AMD's data-centre GPUs, gfx90a, gfx942 and gfx950, behind small wrappers.
#pragma once
#include "../common/formats.cuh"

// The FP8 that the hardware converts. The emulator stands for a gfx942.
#if defined(__gfx942__) || defined(EMULATED)
constexpr int NATIVE_FP8 = E4M3FNUZ;
#elif defined(__gfx950__)
constexpr int NATIVE_FP8 = E4M3FN;
#else
constexpr int NATIVE_FP8 = -1;
#endif

#ifdef EMULATED  // emulator/host.h has the MFMAs and pack_e4m3fnuz

__device__ inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 32; i += 8) word |= (bytes >> 8 * (selector >> i & 7) & 0xff) << i;
  return word;
}
__device__ inline unsigned scale_f16_pair(unsigned pair, float factor) {
  return pack_f16(widen_f16(pair & 0xffff) * factor, widen_f16(pair >> 16) * factor);
}
__device__ inline unsigned native_fp8_pair_to_f16(unsigned word, int half) {
  return pack_f16(widen(word >> 16 * half & 0xff, NATIVE_FP8), widen(word >> (16 * half + 8) & 0xff, NATIVE_FP8));
}

#else

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

// Each byte of the selector picks one of 8: 0 to 3 are those of `low`, and 4 to 7 those of `high`.
__device__ inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

__device__ inline unsigned scale_f16_pair(unsigned pair, float factor) {
  return __builtin_bit_cast(unsigned, __builtin_bit_cast(Vector<_Float16, 2>, pair) * static_cast<_Float16>(factor));
}

// acc += A @ B. The accumulator's length picks the instruction: 4 for 16 x 16, and 16 for 32 x 32.
#define DEFINE_MFMA(name, N, Operand, builtin)                                                  \
  __device__ inline void name(Words<2> a, Words<2> b, float(&acc)[N]) {                         \
    Vector<float, N> c;                                                                         \
    for (int i = 0; i < N; i++) c[i] = acc[i];                                                  \
    c = builtin(__builtin_bit_cast(Operand, a), __builtin_bit_cast(Operand, b), c, 0, 0, 0);    \
    for (int i = 0; i < N; i++) acc[i] = c[i];                                                  \
  }
using FourF16 = Vector<_Float16, 4>;
DEFINE_MFMA(mfma_f16, 4, FourF16, __builtin_amdgcn_mfma_f32_16x16x16f16)
DEFINE_MFMA(mfma_f16, 16, FourF16, __builtin_amdgcn_mfma_f32_32x32x8f16)

// The two bytes in one half of a word. Every FP8 value is an f16, so nothing is rounded.
__device__ inline unsigned native_fp8_pair_to_f16(unsigned word, int half);
#ifndef __gfx90a__
__device__ inline unsigned native_fp8_pair_to_f16(unsigned word, int half) {
  const auto wide = half ? __builtin_amdgcn_cvt_pk_f32_fp8(word, true) : __builtin_amdgcn_cvt_pk_f32_fp8(word, false);
  return __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_pkrtz(wide[0], wide[1]));
}
#endif

#ifdef __gfx942__  // gfx950 has these instructions too, but means e4m3fn by them
__device__ inline unsigned pack_e4m3fnuz(float a, float b, float c, float d) {
  int low = __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, low, true);  // fills the high half, and keeps the low
}
DEFINE_MFMA(mfma_fp8, 4, long, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8)
DEFINE_MFMA(mfma_fp8, 16, long, __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8)
#endif

#endif

// The two FP8 values in one half of a word, as a pair of f16.
template <int FORMAT>
__device__ inline unsigned widen_pair(unsigned word, int half) {
  if constexpr (FORMAT == NATIVE_FP8) return native_fp8_pair_to_f16(word, half);
  // Each byte becomes the top of an f16. For e5m2, that is all.
  const unsigned spread = permute_bytes(word, 0, half ? 0x03040204 : 0x01040004);
  if constexpr (FORMAT == E5M2) return spread;
  // As in `widen`, an e4m3 in the fields of an f16 is off only by a factor. For NaN, a carry marks
  // the one code that means it, and the exponent is then filled with ones.
  const unsigned signs = spread & 0x80008000, magnitudes = spread >> 1 & 0x3f803f80;
  if constexpr (FORMAT == E4M3FN) {  // NaN is the largest magnitude
    return scale_f16_pair(signs | magnitudes | ((magnitudes + 0x00800080) & 0x40004000), 256);
  }
  const unsigned is_nan = (signs & ~(magnitudes + 0x7f807f80)) >> 15;  // NaN is what would be -0
  return scale_f16_pair(signs | magnitudes | is_nan * 0x7e00, 128);
}
