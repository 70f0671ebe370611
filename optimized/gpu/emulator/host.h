// CUDA's and HIP's built-ins for the host compiler, then the wrappers of common/device.cuh.
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <cstring>
#include <type_traits>

#include "native/interface.h"

#define EMULATED
#define EMU_INLINE __attribute__((always_inline)) inline  // so that a fault has the caller's line
#define UNTRACED __attribute__((no_sanitize("thread"), noinline))

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so a static serves. The huge alignment leaves a gap after each
// array, where an overrun lands, and tells these from other statics.
#define __shared__ static __attribute__((used, aligned(SHARED_SPACING)))

extern "C" __attribute__((visibility("default"))) const EmuPosition emu_position;
#define threadIdx emu_position.thread
#define blockIdx emu_position.block
#define blockDim emu_position.block_size
#define gridDim emu_position.grid_size
#define warpSize emu_position.wave_size

#define DEFINE_VECTORS(name, T)                                          \
  struct alignas(8) name##2 { T x, y; };                                 \
  struct name##3 { T x, y, z; };                                         \
  struct alignas(16) name##4 { T x, y, z, w; };                          \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }             \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }     \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DEFINE_VECTORS(float, float)
DEFINE_VECTORS(int, int)
DEFINE_VECTORS(uint, unsigned)

#ifdef __FLT16_MAX__
using __half = _Float16;
using half = __half;
inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return static_cast<__half>(x); }
#endif

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) { return b > a || a != a ? b : a; }

#define __expf expf
#define __logf logf
#define __ldg(address) (*(address))
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) {
  volatile float product = a * b;  // rounded, and never fused with a sum
  return product;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  auto pick = [=](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

inline void __syncthreads(EmuLine line = {}) { emu_barrier(line); }
inline void __syncwarp(uint64_t lanes = ~0ull, EmuLine line = {}) { emu_ballot(lanes, false, line); }
inline uint64_t __ballot_sync(uint64_t lanes, bool vote, EmuLine line = {}) { return emu_ballot(lanes, vote, line); }
inline bool __any_sync(uint64_t lanes, bool vote, EmuLine line = {}) { return emu_ballot(lanes, vote, line); }
inline bool __all_sync(uint64_t lanes, bool vote, EmuLine line = {}) { return !emu_ballot(lanes, !vote, line); }

// A shuffle works within segments of `width` lanes. A lane that points outside keeps its own value.
#define DEFINE_SHUFFLE(name, source_in_segment)                                                    \
  template <class T>                                                                               \
  T name##_sync(uint64_t lanes, T value, int operand, int width = warpSize, EmuLine line = {}) {      \
    int lane = emu_position.lane, own = lane % width, source = source_in_segment;                  \
    uint64_t bits = 0;                                                                             \
    memcpy(&bits, &value, sizeof value);                                                           \
    bits = emu_shuffle(lanes, bits, source < 0 || source >= width ? lane : lane - own + source, line); \
    memcpy(&value, &bits, sizeof value);                                                           \
    return value;                                                                                  \
  }                                                                                                \
  template <class T>                                                                               \
  T name(T value, int operand, int width = warpSize, EmuLine line = {}) {                             \
    return name##_sync(~0ull, value, operand, width, line);                                        \
  }
DEFINE_SHUFFLE(__shfl, operand & (width - 1))
DEFINE_SHUFFLE(__shfl_xor, own ^ operand)
DEFINE_SHUFFLE(__shfl_down, own + operand)
DEFINE_SHUFFLE(__shfl_up, own - operand)

#define DEFINE_ATOMIC(name, updated, ...)                                           \
  template <class T>                                                                \
  UNTRACED T name(T* address, __VA_ARGS__) {                                        \
    emu_access(address, sizeof(T), EmuAccess::ATOMIC, __builtin_return_address(0)); \
    T old = *address;                                                               \
    *address = updated;                                                             \
    return old;                                                                     \
  }
DEFINE_ATOMIC(atomicAdd, old + value, std::common_type_t<T> value)
DEFINE_ATOMIC(atomicMax, max(old, value), std::common_type_t<T> value)
DEFINE_ATOMIC(atomicMin, min(old, value), std::common_type_t<T> value)
DEFINE_ATOMIC(atomicExch, value, std::common_type_t<T> value)
DEFINE_ATOMIC(atomicCAS, old == expected ? value : old, std::common_type_t<T> expected, std::common_type_t<T> value)
inline void __threadfence() { emu_fence(); }

// GCC does not trace these two.
UNTRACED inline void* emu_memset(void* to, int value, size_t bytes) {
  emu_access_range(to, bytes, EmuAccess::WRITE, __builtin_return_address(0));
  return memset(to, value, bytes);
}
UNTRACED inline void* emu_memcpy(void* to, const void* from, size_t bytes) {
  emu_access_range(from, bytes, EmuAccess::READ, __builtin_return_address(0));
  emu_access_range(to, bytes, EmuAccess::WRITE, __builtin_return_address(0));
  return memcpy(to, from, bytes);
}

// The wrappers.

template <int N>
struct alignas(4 * N) Words {
  unsigned word[N];
};

// Reported whole, since the host compiler might split what is one instruction on a device.
template <int N>
UNTRACED Words<N> load(const void* address) {
  emu_access(address, 4 * N, EmuAccess::READ, __builtin_return_address(0));
  Words<N> words;
  memcpy(&words, address, 4 * N);
  return words;
}

template <int N>
UNTRACED void store(void* address, Words<N> words) {
  emu_access(address, 4 * N, EmuAccess::WRITE, __builtin_return_address(0));
  memcpy(address, &words, 4 * N);
}

inline unsigned shuffle(unsigned value, int lane, EmuLine line = {}) { return __shfl(value, lane, warpSize, line); }
inline float shuffle_xor(float value, int bits, EmuLine line = {}) { return __shfl_xor(value, bits, warpSize, line); }
inline float fast_exp2(float x) { return exp2f(x); }

inline float widen_f16(unsigned bits) {
  unsigned sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest << 13);
  float magnitude = rest < 0x400 ? rest * 0x1p-24f : __uint_as_float((rest << 13) + (112 << 23));
  return __uint_as_float(sign | __float_as_uint(magnitude));
}

// Round to nearest, ties to even, by adding a number whose last bit is the narrow format's.
inline unsigned emu_magnitude(float x, int mantissa_bits, int bias) {
  unsigned exponent = min(max(__float_as_uint(x) >> 23 & 0xff, 128u - bias), 200u);
  float large = __uint_as_float((exponent + 23 - mantissa_bits) << 23);
  return ((exponent - 128 + bias) << mantissa_bits) + __float_as_uint(large + fabsf(x)) - __float_as_uint(large);
}

inline unsigned pack_f16(float low, float high) {
  auto one = [](float x) {
    return x != x ? 0x7e00 : (__float_as_uint(x) >> 16 & 0x8000) | min(emu_magnitude(x, 10, 15), 0x7c00u);
  };
  return one(low) | one(high) << 16;
}

inline unsigned pack_e4m3fnuz(float a, float b, float c, float d) {
  auto one = [](float x) {
    unsigned magnitude = emu_magnitude(x, 3, 8);
    return magnitude > 0x7f ? 0x80 : magnitude | (magnitude && x < 0) << 7;
  };
  return one(a) | one(b) << 8 | one(c) << 16 | one(d) << 24;
}

#define DEFINE_MFMA(name, N, instruction)                                      \
  inline void name(Words<2> a, Words<2> b, float(&acc)[N], EmuLine line = {}) { \
    emu_matrix(instruction, &a, &b, acc, line);                                \
  }
DEFINE_MFMA(mfma_f16, 4, "MFMA_F32_16x16x16_F16")
DEFINE_MFMA(mfma_f16, 16, "MFMA_F32_32x32x8_F16")
DEFINE_MFMA(mfma_fp8, 4, "MFMA_F32_16x16x32_F8E4M3FNUZ")
DEFINE_MFMA(mfma_fp8, 16, "MFMA_F32_32x32x16_F8E4M3FNUZ")

// Calling a kernel of any signature, and describing that signature to Python.

template <class T>
constexpr char emu_kind = std::is_floating_point_v<T> ? 'f' : std::is_integral_v<T> ? 'i' : 'V';

struct EmuParameter {
  char kind;  // as NumPy's, of the value or of what it points to
  bool is_pointer;
  int bytes;
  bool may_be_pointer;
};

template <class T>
constexpr EmuParameter emu_parameter() {
  using Value = std::remove_pointer_t<T>;
  using Sized = std::conditional_t<std::is_void_v<Value>, char, Value>;
  return {emu_kind<Value>, std::is_pointer_v<T>, sizeof(Sized)};
}

template <class... Types>
const EmuParameter* emu_signature(void (*)(Types...)) {
  static constexpr EmuParameter parameters[] = {emu_parameter<Types>()..., {}};
  return parameters;
}

template <class T>
struct EmuBytes {
  char bytes[sizeof(T)];
};

template <class... Types>
UNTRACED void emu_call(void (*volatile kernel)(Types...), void** arguments) {
  struct InOrder {  // braces evaluate from left to right, and a call's parentheses need not
    UNTRACED InOrder(void (*kernel)(Types...), Types... values) { kernel(values...); }
  };
  // From bytes, since NumPy does not align a struct as its type may ask.
  InOrder{kernel, __builtin_bit_cast(Types, *static_cast<EmuBytes<Types>*>(*arguments++))...};
}

#define memset(...) emu_memset(__VA_ARGS__)
#define memcpy(...) emu_memcpy(__VA_ARGS__)

#define EMU_EXPORT(...)                                                                             \
  extern "C" __attribute__((visibility("default"))) void emu_entry(void** arguments) {             \
    emu_call(__VA_ARGS__, arguments);                                                               \
  }                                                                                                 \
  extern "C" __attribute__((visibility("default"))) const EmuParameter* emu_parameters() {            \
    return emu_signature(__VA_ARGS__);                                                              \
  }
