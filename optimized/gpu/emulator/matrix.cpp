// A matrix instruction: gather the operands from the lanes, multiply, and scatter the result.
#include <math.h>
#include <string.h>

#include "runtime.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define VECTORISED
#endif

namespace {

// The products are exact and their sum is rounded in f32. The hardware's own order is not modelled.
template <int WIDTH>  // the columns that are done at once
void sum_in_f32(const float* a, const float* b, int n, int terms, float* d) {
  float sum[WIDTH] = {};
  for (int k = 0; k < terms; k++) {
#pragma GCC unroll 32
    for (int j = 0; j < WIDTH; j++) sum[j] += a[k] * b[k * n + j];
  }
  for (int j = 0; j < WIDTH; j++) d[j] += sum[j];
}

constexpr int KEPT_BITS = 13, LEAST_E4M3_EXPONENT = -6, LEAST_EXPONENT = -100;

int exponent_of(float x) { return (__builtin_bit_cast(int, x) >> 23 & 0xff) - 127; }
int e4m3_exponent(float x) { return x == 0 ? 2 * LEAST_EXPONENT : std::max(exponent_of(x), LEAST_E4M3_EXPONENT); }
float power_of_2(int exponent) { return __builtin_bit_cast(float, (exponent + 127) << 23); }

// NVIDIA's FP8 sum. The terms and the accumulator are aligned to the largest of their exponents, and
// keep 13 bits after the point. So does the result. All of it rounds towards zero. A product is not
// normalised first: its exponent is the sum of its factors'.
template <int WIDTH>
void sum_narrowly(const float* a, const float* b, const int* b_exponents, int n, int terms, float* d) {
  int largest[WIDTH], units[WIDTH];
  float per_unit[WIDTH], plain[WIDTH];
  for (int j = 0; j < WIDTH; j++) largest[j] = std::max(exponent_of(d[j]), LEAST_EXPONENT);
  for (int k = 0; k < terms; k++) {
    const int exponent = e4m3_exponent(a[k]);
    for (int j = 0; j < WIDTH; j++) largest[j] = std::max(largest[j], exponent + b_exponents[k * n + j]);
  }
  for (int j = 0; j < WIDTH; j++) {
    per_unit[j] = power_of_2(KEPT_BITS - largest[j]);
    units[j] = static_cast<int>(d[j] * per_unit[j]);
    plain[j] = d[j];
  }
  for (int k = 0; k < terms; k++) {
    for (int j = 0; j < WIDTH; j++) {
      const float product = a[k] * b[k * n + j];
      units[j] += static_cast<int>(product * per_unit[j]);
      plain[j] += product;  // for a NaN or an infinity, which integers lose
    }
  }
  for (int j = 0; j < WIDTH; j++) {
    const int bits = __builtin_bit_cast(int, units[j] / per_unit[j]) & -(1 << (23 - KEPT_BITS));
    d[j] = __builtin_bit_cast(float, exponent_of(plain[j]) == 128 ? __builtin_bit_cast(int, plain[j]) : bits);
  }
}

template <int WIDTH>
void multiply_by(const Instruction& instruction, const float* a, const float* b, float* d) {
  const int m = instruction.m, n = instruction.n, k = instruction.k, terms = instruction.narrow_terms;
  int b_exponents[32 * 256];
  if (terms) std::transform(b, b + k * n, b_exponents, e4m3_exponent);
  for (int row = 0; row < m; row++) {
    for (int column = 0; column < n; column += WIDTH) {
      float* sums = d + row * n + column;
      if (!terms) sum_in_f32<WIDTH>(a + row * k, b + column, n, k, sums);
      for (int first = 0; terms && first < k; first += terms) {
        const int corner = first * n + column;
        sum_narrowly<WIDTH>(a + row * k + first, b + corner, b_exponents + corner, n, terms, sums);
      }
    }
  }
}

float value_of(const Instruction& instruction, const void* elements, int i) {
  return instruction.values[instruction.element_bytes == 2 ? static_cast<const uint16_t*>(elements)[i]
                                                           : static_cast<const uint8_t*>(elements)[i]];
}

struct Fragments {
  const char* instruction;
  const void *a, *b;
  float* acc;
};

void multiply_fragments(int first, uint64_t) {
  Instruction& instruction = find_instruction(given<Fragments>(first).instruction);
  const int m = instruction.m, n = instruction.n, k = instruction.k, lanes = instruction.lanes;
  const int per_a = m * k / lanes, per_b = k * n / lanes, per_d = m * n / lanes;
  float a[32 * 32], b[32 * 32], d[32 * 32];
  for (int lane = 0; lane < lanes; lane++) {
    const Fragments& own = given<Fragments>(first + lane);
    gather(instruction, instruction.a + lane * per_a, per_a, own.a, a);
    gather(instruction, instruction.b + lane * per_b, per_b, own.b, b);
    for (int i = 0; i < per_d; i++) d[instruction.d[lane * per_d + i]] = own.acc[i];
  }
  multiply(instruction, a, b, d);
  for (int lane = 0; lane < lanes; lane++) {
    float* acc = given<Fragments>(first + lane).acc;
    for (int i = 0; i < per_d; i++) acc[i] = d[instruction.d[lane * per_d + i]];
  }
  instruction.count++;
}

}  // namespace

Instruction& find_instruction(const char* name) {
  Instruction* instruction = launch->instructions;
  while (strcmp(instruction->name, name)) instruction++;
  return *instruction;
}

void widen(const Instruction& instruction, const void* elements, int count, float* values, int step) {
  for (int i = 0; i < count; i++) values[i * step] = value_of(instruction, elements, i);
}

void gather(const Instruction& instruction, const int* positions, int count, const void* registers, float* matrix) {
  for (int i = 0; i < count; i++) matrix[positions[i]] = value_of(instruction, registers, i);
}

// d += a @ b, all row-major.
VECTORISED void multiply(const Instruction& instruction, const float* a, const float* b, float* d) {
  instruction.n % 32 ? multiply_by<8>(instruction, a, b, d) : multiply_by<32>(instruction, a, b, d);
}

void emu_matrix(const char* instruction, int lanes, const void* a, const void* b, float* acc, EmuLine line) {
  static constexpr Collective of_32 = {"matrix instruction", 32, multiply_fragments};
  static constexpr Collective of_64 = {"matrix instruction", 64, multiply_fragments};
  Fragments operands = {instruction, a, b, acc};
  take_part(lanes == 32 ? of_32 : of_64, &operands, line);
}
