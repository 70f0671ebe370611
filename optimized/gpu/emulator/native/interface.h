// What a kernel that is compiled for the host may ask of the emulator's runtime.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct dim3 {
  unsigned x, y, z;
};

struct EmuPosition {  // of the thread that is running
  dim3 thread, block, block_size, grid_size;
  int wave_size, lane;
};

struct EmuLine {  // as a default argument, it is the line of the call
  const char* file;
  int number;
  EmuLine(const char* file = __builtin_FILE(), int number = __builtin_LINE()) : file(file), number(number) {}
};

enum class EmuAccess { READ, WRITE, ATOMIC };

#pragma GCC visibility push(default)
extern "C" {
void emu_barrier(EmuLine);
// The collectives of a wave. `lanes` has a bit for each lane that must take part.
uint64_t emu_shuffle(uint64_t lanes, uint64_t value, int source, EmuLine);
uint64_t emu_ballot(uint64_t lanes, bool vote, EmuLine);
void emu_matrix(const char* instruction, const void* a, const void* b, float* acc, EmuLine);

// NVIDIA's. nvidia/ampere.cuh and nvidia/hopper.cuh say what each means.
unsigned emu_shared_address(const void* pointer);
void emu_load_matrices(const void* row, bool transposed, void* registers, EmuLine);
void emu_copy_async(void* to, const void* from, int bytes);
void emu_commit_copies();
void emu_wait_copies(int pending);
void emu_copy_box(void* to, const void* map, int column, int row, int head, int batch, const void* barrier);
void emu_fence_async_proxy();
void emu_barrier_init(void* barrier, int arrivals);
void emu_barrier_expect(const void* barrier, int bytes);
void emu_barrier_arrive(const void* barrier);
void emu_barrier_wait(const void* barrier, int parity, EmuLine);
void emu_named_barrier(int name, int threads, bool waits, EmuLine);
void emu_set_registers(int count, EmuLine);
void emu_wgmma_fence(EmuLine);
// A is in `a_registers`, or where that is null in shared memory.
void emu_wgmma(const char* instruction, const void* a_registers, uint64_t a, uint64_t b, float* acc, bool adds,
               EmuLine);
void emu_wgmma_commit(EmuLine);
void emu_wgmma_wait(int pending, EmuLine);

void emu_fence();
void emu_access(const void* address, size_t bytes, EmuAccess, const void* code);
void emu_access_range(const void* address, size_t bytes, EmuAccess, const void* code);
extern char emu_dynamic_shared[];
}
#pragma GCC visibility pop
