// The wrappers of nvidia/ampere.cuh, for the host.

EMU_INLINE unsigned shared_address(const void* pointer) { return emu_shared_address(pointer); }

inline unsigned pack_bf16(float low, float high) {
  auto one = [](float x) { return x != x ? 0x7fff : narrow(x, BF16); };
  return one(low) | one(high) << 16;
}

inline unsigned pack_e4m3fn(float a, float b, float c, float d) {
  auto one = [](float x) {
    return x != x ? 0x7f : (__float_as_uint(x) >> 24 & 0x80) | min(emu_magnitude(x, 3, 7), 0x7eu);
  };
  return one(a) | one(b) << 8 | one(c) << 16 | one(d) << 24;
}

inline unsigned e4m3fn_pair_to_f16(unsigned short bytes) {
  return pack_f16(widen(bytes & 0xff, E4M3FN), widen(bytes >> 8, E4M3FN));
}

EMU_INLINE void copy_async(void* to, const void* from, int bytes = 16) { emu_copy_async(to, from, bytes); }
inline void commit_copies() { emu_commit_copies(); }
template <int PENDING>
void wait_copies() { emu_wait_copies(PENDING); }

#define DEFINE_LDMATRIX(name, transposed)                         \
  EMU_INLINE Words<4> name(const void* row, EmuLine line = {}) {  \
    Words<4> matrices;                                            \
    emu_load_matrices(row, transposed, &matrices, line);          \
    return matrices;                                              \
  }
DEFINE_LDMATRIX(load_matrices, false)
DEFINE_LDMATRIX(load_matrices_transposed, true)

#define EMU_INSTRUCTION(start) \
  (FORMAT == F16 ? start "x16_F16" : FORMAT == BF16 ? start "x16_BF16" : start "x32_F8E4M3FN")

template <int FORMAT>
void mma(Words<4> a, Words<2> b, float* acc, EmuLine line = {}) {
  static_assert(FORMAT == F16 || FORMAT == BF16 || FORMAT == E4M3FN);
  emu_matrix(EMU_INSTRUCTION("MMA_F32_16x8"), &a, &b, acc, line);
}
