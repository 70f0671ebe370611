// What the runtime's three files share. runtime.py mirrors the structs that cross to Python.
#pragma once
#include "interface.h"

constexpr int MAX_LANES = 64;

struct Region {  // memory that the kernel may touch
  const char* name;
  uintptr_t start, bytes;
  int is_shared, is_writable, is_counted;
};

struct Instruction {  // a matrix instruction, from reference/lanes
  const char* name;
  int m, n, k, element_bytes;
  const int *a, *b, *d;  // for each lane and each of its elements, the row-major position
  const float* values;  // of each bit pattern
  uint64_t count;
};

struct Counts {
  uint64_t global_bytes_read, global_bytes_written, shared_bytes_read, shared_bytes_written;
  uint64_t barriers, shuffles, bank_conflicts;
};

struct Launch {
  void (*entry)(void**);
  void** arguments;
  dim3 grid, block;
  int wave_size, is_traced;
  const Region* regions;
  Instruction* instructions;
  int region_count;

  Counts counts;
  // A fault, and up to two places in the kernel: each is a line, or else an address in its code.
  char message[512];
  const char* files[2];
  int lines[2];
  const void* code[2];
};

struct Operands {
  const void *a, *b;
  float* acc;
};

// scheduler.cpp
extern Launch* launch;
extern int running;  // the thread's number within its block
extern uintptr_t running_stack;
constexpr size_t STACK_BYTES = 256 << 10;
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
const char* thread_name(int thread);

// memory.cpp
void begin_launch();
void order_block(bool is_new);  // all that the block has done is now before all that it will do
void order_lanes(int wave, uint64_t lanes);
void count_bank_conflicts();
void report_unwritten();

// matrix.cpp
void multiply(Instruction&, const Operands* lanes);
