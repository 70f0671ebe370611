// The vendors' instructions, behind small wrappers. These are all that differs between a device
// and the emulator, which defines the same names in emulator/host.h.
#pragma once
#ifdef EMULATED
#define rounded_product __fmul_rn
#else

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
__device__ inline float shuffle_xor(float value, int bits) {  // HIP's own would test the lane's range each time
  return __uint_as_float(shuffle(__float_as_uint(value), (threadIdx.x ^ bits) % warpSize));
}
__device__ inline float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ inline float rounded_product(float a, float b) {  // HIP's __fmul_rn may still be fused with a sum
  float product = a * b;
  asm("" : "+v"(product));
  return product;
}

__device__ inline float widen_f16(unsigned bits) {
  return __builtin_bit_cast(_Float16, static_cast<unsigned short>(bits));
}
__device__ inline unsigned pack_f16(float low, float high) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(unsigned, Pair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

#else  // CUDA

__device__ inline unsigned shuffle(unsigned value, int lane) { return __shfl_sync(~0u, value, lane); }
__device__ inline float shuffle_xor(float value, int bits) { return __shfl_xor_sync(~0u, value, bits); }
__device__ inline float fast_exp2(float x) {  // one instruction, whatever the compiler's flags
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }  // never fused with a sum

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
