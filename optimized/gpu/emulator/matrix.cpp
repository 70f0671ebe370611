// A matrix instruction: gather the operands from the lanes, multiply, and scatter the result.
#include "runtime.h"

namespace {

constexpr int LARGEST = 32 * 32;

void gather(const Instruction& instruction, const int* positions, int count, const void* registers, float* matrix) {
  for (int i = 0; i < count; i++) {
    unsigned bits = instruction.element_bytes == 2 ? static_cast<const uint16_t*>(registers)[i]
                                                   : static_cast<const uint8_t*>(registers)[i];
    matrix[positions[i]] = instruction.values[bits];
  }
}

}  // namespace

// The products are exact and their sum is rounded in f32. The hardware's order is not documented.
void multiply(Instruction& instruction, const Operands* lanes) {
  const int m = instruction.m, n = instruction.n, k = instruction.k;
  const int per_a = m * k / MAX_LANES, per_b = k * n / MAX_LANES, per_d = m * n / MAX_LANES;
  float a[LARGEST], b[LARGEST], d[LARGEST] = {};
  for (int lane = 0; lane < MAX_LANES; lane++) {
    gather(instruction, instruction.a + lane * per_a, per_a, lanes[lane].a, a);
    gather(instruction, instruction.b + lane * per_b, per_b, lanes[lane].b, b);
  }
  for (int row = 0; row < m; row++) {
    for (int inner = 0; inner < k; inner++) {
      for (int column = 0; column < n; column++) d[row * n + column] += a[row * k + inner] * b[inner * n + column];
    }
  }
  for (int lane = 0; lane < MAX_LANES; lane++) {
    for (int i = 0; i < per_d; i++) lanes[lane].acc[i] += d[instruction.d[lane * per_d + i]];
  }
  instruction.count++;
}
