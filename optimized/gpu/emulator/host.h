// CUDA's and HIP's built-ins for the host compiler, then the wrappers of kernels/device.cuh.
#include <math.h>
#include <string.h>

#include <type_traits>

#include "interface.h"

#define EMULATED
#define UNTRACED __attribute__((no_sanitize("thread"), noinline))

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so a static serves. The huge alignment leaves a gap after each
// array, where an overrun lands, and tells these from other statics.
#define __shared__ static __attribute__((used, aligned(SHARED_SPACING)))

extern "C" __attribute__((visibility("default"))) const Position emu_position;
#define threadIdx emu_position.thread
#define blockIdx emu_position.block
#define blockDim emu_position.block_size
#define gridDim emu_position.grid_size
#define warpSize emu_position.wave_size

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) { return b > a || a != a ? b : a; }

#define __expf expf
#define __logf logf
#define __ldg(address) (*(address))
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

inline void __syncthreads(Line line = {}) { emu_barrier(line); }
inline void __syncwarp(uint64_t lanes = ~0ull, Line line = {}) { emu_ballot(lanes, false, line); }
inline uint64_t __ballot_sync(uint64_t lanes, bool vote, Line line = {}) { return emu_ballot(lanes, vote, line); }
inline bool __any_sync(uint64_t lanes, bool vote, Line line = {}) { return emu_ballot(lanes, vote, line); }
inline bool __all_sync(uint64_t lanes, bool vote, Line line = {}) { return !emu_ballot(lanes, !vote, line); }

// A shuffle works within segments of `width` lanes. A lane that points outside keeps its own value.
#define DEFINE_SHUFFLE(name, source_in_segment)                                                    \
  template <class T>                                                                               \
  T name##_sync(uint64_t lanes, T value, int operand, int width = warpSize, Line line = {}) {      \
    int lane = emu_position.lane, own = lane % width, source = source_in_segment;                  \
    uint64_t bits = 0;                                                                             \
    memcpy(&bits, &value, sizeof value);                                                           \
    bits = emu_shuffle(lanes, bits, source < 0 || source >= width ? lane : lane - own + source, line); \
    memcpy(&value, &bits, sizeof value);                                                           \
    return value;                                                                                  \
  }                                                                                                \
  template <class T>                                                                               \
  T name(T value, int operand, int width = warpSize, Line line = {}) {                             \
    return name##_sync(~0ull, value, operand, width, line);                                        \
  }
DEFINE_SHUFFLE(__shfl, operand & (width - 1))
DEFINE_SHUFFLE(__shfl_xor, own ^ operand)
DEFINE_SHUFFLE(__shfl_down, own + operand)
DEFINE_SHUFFLE(__shfl_up, own - operand)

template <class T>
UNTRACED T atomicAdd(T* address, std::common_type_t<T> value) {
  emu_access(address, sizeof(T), Access::ATOMIC, __builtin_return_address(0));
  T old = *address;
  *address = old + value;
  return old;
}

// The wrappers.

template <int N>
struct alignas(4 * N) Words {
  unsigned word[N];
};

// Reported whole, since the host compiler might split what is one instruction on a device.
template <int N>
UNTRACED Words<N> load(const void* address) {
  emu_access(address, 4 * N, Access::READ, __builtin_return_address(0));
  Words<N> words;
  memcpy(&words, address, 4 * N);
  return words;
}

template <int N>
UNTRACED void store(void* address, Words<N> words) {
  emu_access(address, 4 * N, Access::WRITE, __builtin_return_address(0));
  memcpy(address, &words, 4 * N);
}

inline unsigned shuffle(unsigned value, int lane, Line line = {}) { return __shfl(value, lane, warpSize, line); }
inline float shuffle_xor(float value, int bits, Line line = {}) { return __shfl_xor(value, bits, warpSize, line); }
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
  inline void name(Words<2> a, Words<2> b, float(&acc)[N], Line line = {}) { \
    emu_matrix(instruction, &a, &b, acc, line);                                \
  }
DEFINE_MFMA(mfma_f16, 4, "MFMA_F32_16x16x16_F16")
DEFINE_MFMA(mfma_f16, 16, "MFMA_F32_32x32x8_F16")
DEFINE_MFMA(mfma_fp8, 4, "MFMA_F32_16x16x32_F8E4M3FNUZ")
DEFINE_MFMA(mfma_fp8, 16, "MFMA_F32_32x32x16_F8E4M3FNUZ")

// Calling a kernel of any signature, and describing that signature to Python.

template <class T>
constexpr char emu_kind = std::is_floating_point_v<T> ? 'f' : std::is_integral_v<T> ? 'i' : 'V';

struct Parameter {
  char kind;  // as NumPy's, of the value or of what it points to
  bool is_pointer;
  int bytes;
};

template <class T>
constexpr Parameter emu_parameter() {
  using Value = std::remove_pointer_t<T>;
  using Sized = std::conditional_t<std::is_void_v<Value>, char, Value>;
  return {emu_kind<Value>, std::is_pointer_v<T>, sizeof(Sized)};
}

template <class... Types>
const Parameter* emu_signature(void (*)(Types...)) {
  static constexpr Parameter parameters[] = {emu_parameter<Types>()..., {}};
  return parameters;
}

template <class... Types>
UNTRACED void emu_call(void (*volatile kernel)(Types...), void** arguments) {
  struct InOrder {  // braces evaluate from left to right, and a call's parentheses need not
    UNTRACED InOrder(void (*kernel)(Types...), Types... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Types*>(*arguments++)...};
}

#define EMU_EXPORT(...)                                                                             \
  extern "C" __attribute__((visibility("default"))) void emu_entry(void** arguments) {             \
    emu_call(__VA_ARGS__, arguments);                                                               \
  }                                                                                                 \
  extern "C" __attribute__((visibility("default"))) const Parameter* emu_parameters() {            \
    return emu_signature(__VA_ARGS__);                                                              \
  }
