// The wrappers of nvidia/hopper.cuh, for the host.

inline void fence_async_proxy() { emu_fence_async_proxy(); }

struct Barrier {
  unsigned long long state;  // unused: the runtime knows a barrier by its address
};
EMU_INLINE void barrier_init(Barrier* barrier, int arrivals) { emu_barrier_init(barrier, arrivals); }
EMU_INLINE void barrier_expect(Barrier* barrier, int bytes) { emu_barrier_expect(barrier, bytes); }
EMU_INLINE void barrier_arrive(Barrier* barrier) { emu_barrier_arrive(barrier); }
EMU_INLINE void barrier_wait(Barrier* barrier, int parity, EmuLine line = {}) {
  emu_barrier_wait(barrier, parity, line);
}

inline void named_sync(int name, int threads, EmuLine line = {}) { emu_named_barrier(name, threads, true, line); }
inline void named_arrive(int name, int threads, EmuLine line = {}) { emu_named_barrier(name, threads, false, line); }

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};
EMU_INLINE void copy_box(void* to, const TensorMap* map, int column, int row, int head, int batch, Barrier* barrier) {
  emu_copy_box(to, map, column, row, head, batch, barrier);
}

template <int COUNT>
void shrink_registers(EmuLine line = {}) {
  static_assert(COUNT >= 24 && COUNT <= 256 && COUNT % 8 == 0);
  emu_set_registers(COUNT, line);
}
template <int COUNT>
void grow_registers(EmuLine line = {}) { shrink_registers<COUNT>(line); }

inline void wgmma_fence(EmuLine line = {}) { emu_wgmma_fence(line); }
inline void wgmma_commit(EmuLine line = {}) { emu_wgmma_commit(line); }
template <int PENDING>
void wgmma_wait(EmuLine line = {}) { emu_wgmma_wait(PENDING, line); }

// The host compiler moves no access across a call to the runtime.
template <int N>
void pin(float (&)[N]) {}
template <int N>
void pin(Words<4> (&)[N]) {}

template <int FORMAT, int N>
constexpr const char* emu_wgmma_name() {
  static_assert(FORMAT == F16 || FORMAT == BF16 || FORMAT == E4M3FN);
  static_assert(N == 32 || N == 64 || N == (FORMAT == E4M3FN ? 112 : 88));
  if (N == 32) return EMU_INSTRUCTION("WGMMA_F32_64x64");
  if (N == 64) return EMU_INSTRUCTION("WGMMA_F32_64x128");
  return N == 88 ? EMU_INSTRUCTION("WGMMA_F32_64x176") : EMU_INSTRUCTION("WGMMA_F32_64x224");
}
template <int FORMAT, int N>
EMU_INLINE void wgmma(unsigned long long a, unsigned long long b, float (&acc)[N], bool adds, EmuLine line = {}) {
  emu_wgmma(emu_wgmma_name<FORMAT, N>(), nullptr, a, b, acc, adds, line);
}
template <int FORMAT, int N>
EMU_INLINE void wgmma(const Words<4>& a, unsigned long long b, float (&acc)[N], bool adds, EmuLine line = {}) {
  emu_wgmma(emu_wgmma_name<FORMAT, N>(), &a, 0, b, acc, adds, line);
}
