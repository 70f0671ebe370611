// x86's two ways to multiply bf16. Both take pairs: two bf16 numbers in the 32 bits of one lane.
// A product of two bf16 numbers is exact in f32, and the sums are f32, so neither loses anything.
//
// With BF16_MODELLED, plain C++ stands in for each instruction. It says what they do, and it lets
// any processor test the kernels that use them.
#pragma once

#include "../vector.hpp"

namespace {

static_assert(LANES == 16);
constexpr uint32_t HIGH_HALF = 0xffff0000;  // a bf16 number is the high half of an f32

// AMX has eight tile registers. Here each is 16 rows of 16 lanes, and is named by its number.
constexpr int TILES = 8;

#if defined(BF16_MODELLED)

INLINE Floats first(Bits pairs) { return (Floats)(pairs << 16); }
INLINE Floats second(Bits pairs) { return (Floats)(pairs & HIGH_HALF); }

INLINE Floats add_pair_products(Floats sums, Bits a, Bits b) {
  return (sums + second(a) * second(b)) + first(a) * first(b);
}

struct Tiles {
  Floats registers[TILES][LANES];

  void zero(int tile) { __builtin_memset(registers[tile], 0, sizeof registers[tile]); }
  void load(int tile, const void* rows, ptrdiff_t step) {
    for (int r = 0; r < LANES; r++) registers[tile][r] = ::load((const char*)rows + r * step);
  }
  void store(int tile, void* rows, ptrdiff_t step) {
    for (int r = 0; r < LANES; r++) ::store((char*)rows + r * step, registers[tile][r]);
  }
  void multiply(int sums, int a, int b) {  // sums += a @ b, where `a` and `b` hold pairs
    for (int r = 0; r < LANES; r++) {
      Floats of_firsts = {}, of_seconds = {};
      for (int k = 0; k < LANES; k++) {
        Bits of_a = Bits{} + ((Bits)registers[a][r])[k], of_b = (Bits)registers[b][k];
        of_firsts += first(of_a) * first(of_b);
        of_seconds += second(of_a) * second(of_b);
      }
      registers[sums][r] += of_firsts + of_seconds;
    }
  }
};

#else

INLINE Floats add_pair_products(Floats sums, Bits a, Bits b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// The tiles' shapes are state of the thread, which another library may count on, so they are put
// back afterwards. This is assembly because GCC's intrinsics do not say what memory they read.
struct Tiles {
  struct alignas(CACHE_LINE) Shapes {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  Shapes before;

  INLINE Tiles() {
    static constexpr Shapes FULL = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("sttilecfg %0" : "=m"(before));
    __asm__ volatile("ldtilecfg %0" ::"m"(FULL));
  }
  INLINE ~Tiles() { __asm__ volatile("ldtilecfg %0" ::"m"(before)); }

  template <class Tile>
  INLINE void zero(Tile) {
    __asm__ volatile("tilezero %%tmm%c0" ::"i"(Tile::value));
  }
  template <class Tile>
  INLINE void load(Tile, const void* rows, ptrdiff_t step) {
    __asm__ volatile("tileloadd (%1,%2), %%tmm%c0" ::"i"(Tile::value), "r"(rows), "r"(step)
                     : "memory");
  }
  template <class Tile>
  INLINE void store(Tile, void* rows, ptrdiff_t step) {
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2)" ::"i"(Tile::value), "r"(rows), "r"(step)
                     : "memory");
  }
  template <class Sums, class A, class B>
  INLINE void multiply(Sums, A, B) {
    __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums::value), "i"(A::value),
                     "i"(B::value));
  }
};

#endif

}  // namespace
