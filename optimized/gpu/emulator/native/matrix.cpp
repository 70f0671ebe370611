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

constexpr int KEPT_BITS = 13, LEAST_EXPONENT = -100;

int exponent_of(float x) { return (__builtin_bit_cast(int, x) >> 23 & 0xff) - 127; }
int fp8_exponent(float x, int least) { return x == 0 ? 2 * LEAST_EXPONENT : std::max(exponent_of(x), least); }
float power_of_2(int exponent) { return __builtin_bit_cast(float, (exponent + 127) << 23); }

// NVIDIA's FP8 sum. The terms and the accumulator are aligned to the largest of their exponents, and
// keep 13 bits after the point. So does the result. All of it rounds towards zero. A product is not
// normalised first: its exponent is the sum of its factors'.
template <int WIDTH>
void sum_narrowly(const float* a, const float* b, int least_of_a, const int* b_exponents, int n, int terms, float* d) {
  int largest[WIDTH], units[WIDTH];
  float per_unit[WIDTH], plain[WIDTH];
  for (int j = 0; j < WIDTH; j++) largest[j] = std::max(exponent_of(d[j]), LEAST_EXPONENT);
  for (int k = 0; k < terms; k++) {
    const int exponent = fp8_exponent(a[k], least_of_a);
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
  const auto [least_of_a, least_of_b] = instruction.least_exponents;
  for (int i = 0; terms && i < k * n; i++) b_exponents[i] = fp8_exponent(b[i], least_of_b);
  for (int row = 0; row < m; row++) {
    for (int column = 0; column < n; column += WIDTH) {
      float* sums = d + row * n + column;
      if (!terms) sum_in_f32<WIDTH>(a + row * k, b + column, n, k, sums);
      for (int first = 0; terms && first < k; first += terms) {
        const int corner = first * n + column;
        sum_narrowly<WIDTH>(a + row * k + first, b + corner, least_of_a, b_exponents + corner, n, terms, sums);
      }
    }
  }
}

float value_of(const Instruction& instruction, Operand operand, const void* elements, int i) {
  if (instruction.element_bytes == 2) return instruction.values[operand][static_cast<const uint16_t*>(elements)[i]];
  if (instruction.element_bytes == 1) return instruction.values[operand][static_cast<const uint8_t*>(elements)[i]];
  // tf32 is an f32 whose last 13 bits are ignored.
  return __builtin_bit_cast(float, static_cast<const uint32_t*>(elements)[i] & ~0x1fffu);
}

struct Fragments {
  Instruction* instruction;
  const void *a, *b;
  float* acc;
};

void multiply_fragments(int first, uint64_t) {
  Instruction& instruction = *given<Fragments>(first).instruction;
  const int lanes = instruction.lanes, per_d = instruction.m * instruction.n / lanes;
  float a[32 * 32], b[32 * 32], d[32 * 32];
  for (int lane = 0; lane < lanes; lane++) {
    const Fragments& own = given<Fragments>(first + lane);
    gather(instruction, OPERAND_A, lane, own.a, a);
    gather(instruction, OPERAND_B, lane, own.b, b);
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

void widen(const Instruction& instruction, Operand operand, const void* elements, int count, float* values, int step) {
  for (int i = 0; i < count; i++) values[i * step] = value_of(instruction, operand, elements, i);
}

// Puts one lane's share of an operand in its places in the whole matrix.
void gather(const Instruction& instruction, Operand operand, int lane, const void* registers, float* matrix) {
  const int count = (operand == OPERAND_A ? instruction.m : instruction.n) * instruction.k / instruction.lanes;
  const int* positions = (operand == OPERAND_A ? instruction.a : instruction.b) + lane * count;
  for (int i = 0; i < count; i++) matrix[positions[i]] = value_of(instruction, operand, registers, i);
}

// d += a @ b, all row-major.
VECTORISED void multiply(const Instruction& instruction, const float* a, const float* b, float* d) {
  instruction.n % 32 ? multiply_by<8>(instruction, a, b, d) : multiply_by<32>(instruction, a, b, d);
}

void multiply_in_wave(Instruction& instruction, const void* a, const void* b, float* acc, EmuLine line) {
  static constexpr Collective of_32 = {"matrix instruction", 32, multiply_fragments};
  static constexpr Collective of_64 = {"matrix instruction", 64, multiply_fragments};
  Fragments operands = {&instruction, a, b, acc};
  take_part(instruction.lanes == 32 ? of_32 : of_64, &operands, line);
}

void emu_matrix(const char* instruction, const void* a, const void* b, float* acc, EmuLine line) {
  multiply_in_wave(find_instruction(instruction), a, b, acc, line);
}
