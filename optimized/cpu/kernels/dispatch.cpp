// Asks the processor which tables it can run. This file is compiled for the oldest of them.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

extern const Kernels avx512_table, avx2_table, neon_table, baseline_table;
extern const Kernels portable8_table, portable16_table;
extern const Bf16Kernels bf16_pairs_table, bf16_amx_table;
extern const Bf16Kernels modelled_pairs_table, modelled_amx_table;

namespace {

// Linux lets a process use AMX only once it has asked. From then on its signal stacks must be
// larger, so the asking waits for the first call that can gain by it.
#if defined(HAS_bf16) && defined(__linux__)
constexpr long GET_SUPPORTED_STATE = 0x1021, REQUEST_STATE = 0x1023, TILE_DATA = 18;

bool has_amx() {
  constexpr unsigned BF16_AND_TILES = 1 << 22 | 1 << 24;
  unsigned eax, ebx, ecx, edx;
  uint64_t state = 0;
  syscall(SYS_arch_prctl, GET_SUPPORTED_STATE, &state);
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & BF16_AND_TILES) == BF16_AND_TILES && (state >> TILE_DATA & 1);
}

bool may_use_amx() {
  static const bool granted = syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA) == 0;
  return granted;
}
#else
bool has_amx() { return false; }
bool may_use_amx() { return false; }
#endif

struct Tables {
  Kernels fastest_first[12];
  int count = 0;

  void add(const Kernels& table) { fastest_first[count++] = table; }

  void add(Kernels table, const char* name, const Bf16Kernels& bf16) {
    table.name = name;
    table.bf16 = &bf16;
    add(table);
  }

  void add_avx512() {
#if defined(HAS_avx512)
    Kernels avx512 = avx512_table;
    avx512.follows_streams = __builtin_cpu_is("amd");  // Zen 4 and later
#endif
#if defined(HAS_bf16)
    // Intel's cores take longer over a product of pairs than over its two multiply-adds.
    bool has_pairs = __builtin_cpu_supports("avx512bf16"), pairs_pay = __builtin_cpu_is("amd");
    if (has_pairs && has_amx()) add(avx512, "amx", bf16_amx_table);
    if (has_pairs && pairs_pay) add(avx512, "avx512bf16", bf16_pairs_table);
    add(avx512);
    if (has_pairs && !pairs_pay) add(avx512, "avx512bf16", bf16_pairs_table);
#elif defined(HAS_avx512)
    add(avx512);
#endif
  }

  Tables() {
#if defined(HAS_avx2)
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx2 && avx512) add_avx512();
    if (avx2) add(avx2_table);
#endif
#if defined(HAS_neon)
    add(neon_table);
#else
    add(baseline_table);
#endif
#if defined(HAS_portable16)
    add(portable8_table);
    add(portable16_table);
    add(portable16_table, "modelled-avx512bf16", modelled_pairs_table);
    add(portable16_table, "modelled-amx", modelled_amx_table);
#endif
  }
};

}  // namespace

const Kernels* supported_kernels(int index) {
  static const Tables tables;
  return index < tables.count ? &tables.fastest_first[index] : nullptr;
}

bool may_use(const Bf16Kernels* bf16) {
#if defined(HAS_bf16)
  if (bf16 == &bf16_amx_table) return may_use_amx();
#endif
  return bf16 != nullptr;
}
