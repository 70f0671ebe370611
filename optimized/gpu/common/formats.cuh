// Reading and writing the stored formats. Where the format is a constant, the switch folds away.
#pragma once
#include "../../format_codes.h"
#include "device.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define LARGEST_FLOAT __uint_as_float(0x7f7fffffu)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)

__host__ __device__ constexpr int bytes_of(int format) { return FORMAT_BYTES(format); }

__device__ inline float widen(unsigned bits, int format) {
  // Moved into the fields of an f16, an e4m3 is off only by the difference of the exponents' biases.
  unsigned e4m3_as_f16 = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
  switch (format) {
    case F32: return __uint_as_float(bits);
    case F16: return widen_f16(bits);
    case BF16: return __uint_as_float(bits << 16);
    case E4M3FN: return (bits & 0x7f) == 0x7f ? NOT_A_NUMBER : 256 * widen_f16(e4m3_as_f16);
    case E4M3FNUZ: return bits == 0x80 ? NOT_A_NUMBER : 128 * widen_f16(e4m3_as_f16);
    default: return widen_f16(bits << 8);
  }
}

// The same for K or V, which may also be int8 or e2m1. An e2m1 goes by way of f16 as an e4m3 does.
__device__ inline float widen_cached(unsigned bits, int format) {
  if (format == INT8) return static_cast<signed char>(bits);
  return format == E2M1 ? 16384 * widen_f16((bits & 8) << 12 | (bits & 7) << 9) : widen(bits, format);
}

// The code of the nearest magnitude in an 8-bit format. Beyond its range, the code is too large for it.
__device__ inline unsigned fp8_magnitude(float x, int mantissa_bits, int bias) {
  int exponent = max(static_cast<int>(__float_as_uint(x) >> 23 & 0xff) - 127, 1 - bias);
  if (exponent > 16) return 0xff;
  int steps = rintf(ldexpf(fabsf(x), mantissa_bits - exponent));
  return ((exponent + bias - 1) << mantissa_bits) + steps;
}

// Rounds to the nearest, with ties to even. FP8 saturates at its largest value, but NaN stays NaN.
__device__ inline unsigned narrow(float x, int format) {
  unsigned bits = __float_as_uint(x), sign = bits >> 24 & 0x80;
  switch (format) {
    case F32: return bits;
    case F16: return pack_f16(x, 0);
    case BF16: return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    case E4M3FN: return x != x ? 0x7f : sign | min(fp8_magnitude(x, 3, 7), 0x7eu);
    case E5M2: return x != x ? 0x7e : sign | min(fp8_magnitude(x, 2, 15), 0x7bu);
    default: {  // e4m3fnuz has no -0: that code is its NaN
      unsigned magnitude = min(fp8_magnitude(x, 3, 8), 0x7fu);
      return x != x ? 0x80 : magnitude ? sign | magnitude : 0;
    }
  }
}

__device__ inline unsigned load_bits(const char* address, int format) {
  switch (bytes_of(format)) {
    case 4: return *reinterpret_cast<const unsigned*>(address);
    case 2: return *reinterpret_cast<const unsigned short*>(address);
    default: return *reinterpret_cast<const unsigned char*>(address);
  }
}

__device__ inline float load_float(const char* address, int format) {
  return widen(load_bits(address, format), format);
}

// `load_float` for what may also be f64, as a bias may. What is finite stays so, since only -inf hides a key.
__device__ inline float load_any_float(const char* address, int format) {
  if (format != F64) return load_float(address, format);
  const double wide = *reinterpret_cast<const double*>(address);
  const float narrowed = wide;
  return narrowed != wide && fabsf(narrowed) > LARGEST_FLOAT ? copysignf(LARGEST_FLOAT, narrowed) : narrowed;
}

__device__ inline void store_bits(char* address, unsigned bits, int format) {
  switch (bytes_of(format)) {
    case 4: *reinterpret_cast<unsigned*>(address) = bits; break;
    case 2: *reinterpret_cast<unsigned short*>(address) = bits; break;
    default: *reinterpret_cast<unsigned char*>(address) = bits;
  }
}

__device__ inline void store_float(char* address, float x, int format) { store_bits(address, narrow(x, format), format); }

__device__ inline void store_any_float(char* address, float x, int format) {
  if (format == F64) *reinterpret_cast<double*>(address) = x;
  else store_float(address, x, format);
}
