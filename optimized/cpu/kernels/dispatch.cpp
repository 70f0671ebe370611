// Asks the processor which tables it can run. This file is compiled for the oldest of them.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

extern const Kernels avx512_table, avx2_table, neon_table, baseline_table;
extern const Kernels portable8_table, portable16_table;

const Kernels* supported_kernels(int index) {
  const Kernels* tables[8] = {};
  int count = 0;
#if defined(HAS_avx2)
  unsigned eax, ebx, ecx, edx;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512) tables[count++] = &avx512_table;
  if (avx2) tables[count++] = &avx2_table;
#endif
#if defined(HAS_neon)
  tables[count++] = &neon_table;
#else
  tables[count++] = &baseline_table;
#endif
#if defined(HAS_portable16)
  tables[count++] = &portable8_table;
  tables[count++] = &portable16_table;
#endif
  return index < count ? tables[index] : nullptr;
}
