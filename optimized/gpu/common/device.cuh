// The vendors' instructions, behind small wrappers. These are all that differs between a device
// and the emulator, which defines the same names in emulator/host.h.
#pragma once
#ifndef EMULATED

// N registers that are moved by one instruction.
template <int N>
struct alignas(4 * N) Words {
  unsigned word[N];
};

template <int N>
__device__ inline Words<N> load(const void* address) {
  return *static_cast<const Words<N>*>(address);
}

template <int N>
__device__ inline void store(void* address, Words<N> words) {
  *static_cast<Words<N>*>(address) = words;
}

#ifdef __HIP_DEVICE_COMPILE__

__device__ inline unsigned shuffle(unsigned value, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, value);  // it names the lane by a byte address
}
__device__ inline float shuffle_xor(float value, int bits) { return __shfl_xor(value, bits); }
__device__ inline float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

__device__ inline float widen_f16(unsigned bits) {
  return __builtin_bit_cast(_Float16, static_cast<unsigned short>(bits));
}
__device__ inline unsigned pack_f16(float low, float high) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(unsigned, Pair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

#ifdef __gfx942__
__device__ inline unsigned pack_e4m3fnuz(float a, float b, float c, float d) {
  int low = __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, low, true);  // fills the high half, and keeps the low
}

// acc += A @ B. The accumulator's length picks the instruction: 4 for 16 x 16, and 16 for 32 x 32.
#define DEFINE_MFMA(name, N, Operand, builtin)                                                  \
  __device__ inline void name(Words<2> a, Words<2> b, float(&acc)[N]) {                         \
    using Result = float __attribute__((ext_vector_type(N)));                                   \
    Result c;                                                                                   \
    for (int i = 0; i < N; i++) c[i] = acc[i];                                                  \
    c = builtin(__builtin_bit_cast(Operand, a), __builtin_bit_cast(Operand, b), c, 0, 0, 0);    \
    for (int i = 0; i < N; i++) acc[i] = c[i];                                                  \
  }
using FourF16 = _Float16 __attribute__((ext_vector_type(4)));
DEFINE_MFMA(mfma_f16, 4, FourF16, __builtin_amdgcn_mfma_f32_16x16x16f16)
DEFINE_MFMA(mfma_f16, 16, FourF16, __builtin_amdgcn_mfma_f32_32x32x8f16)
DEFINE_MFMA(mfma_fp8, 4, long, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8)
DEFINE_MFMA(mfma_fp8, 16, long, __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8)
#endif

#else  // CUDA

__device__ inline unsigned shuffle(unsigned value, int lane) { return __shfl_sync(~0u, value, lane); }
__device__ inline float shuffle_xor(float value, int bits) { return __shfl_xor_sync(~0u, value, bits); }
__device__ inline float fast_exp2(float x) {  // one instruction, whatever the compiler's flags
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float widen_f16(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
  return value;
}
__device__ inline unsigned pack_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  unsigned short halves[2];
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
  return halves[0] | static_cast<unsigned>(halves[1]) << 16;
#endif
}

#endif
#endif
