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

void emu_access(const void* address, size_t bytes, EmuAccess, const void* code);
void emu_access_range(const void* address, size_t bytes, EmuAccess, const void* code);
extern char emu_dynamic_shared[];
}
#pragma GCC visibility pop
