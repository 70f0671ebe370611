// What the runtime's files share. runtime.py mirrors the structs that cross to Python.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "interface.h"

#define CALLER __builtin_return_address(0)
// Each load takes one path, which is compiled as a whole. What it seldom needs is kept out of that.
#define INLINES_ALL __attribute__((flatten))
#define OUT_OF_LINE __attribute__((noinline))

constexpr int MAX_LANES = 64, MAX_THREADS = 1024, WARP = 32, WARPGROUP = 128, MAX_PLACES = 4;
constexpr int CHUNK = 16;  // the bytes of shared memory that are tracked, and copied, as one
constexpr int SECTOR = 32;  // the bytes that global memory gives at a time

struct Region {  // memory that the kernel may touch
  const char* name;
  uintptr_t start, bytes;
  int is_shared, is_writable, is_counted;
  int is_watched, was_read;  // memory.cpp says when global memory is watched for races
};

struct Instruction {  // a matrix instruction, from reference/lanes
  const char* name;
  int m, n, k, lanes, element_bytes;
  int narrow_terms;  // the products that it sums at once in fewer bits than f32, or 0
  int least_exponents[2];  // of A's format and B's
  const int *a, *b, *d;  // for each lane and each of its elements, the row-major position
  const float* values[2];  // of each bit pattern in A and in B; null for tf32
  uint64_t count;
};

struct Counts {
  uint64_t global_bytes_read, global_bytes_written, shared_bytes_read, shared_bytes_written;
  uint64_t barriers, shuffles, bank_conflicts;
  uint64_t global_sectors_read, global_sectors_written, instructions;
  uint64_t busiest_bytes[4];  // for each of the first four, the most by one thread, summed over the blocks
};

enum class Outcome { BLOCK_DONE, PAUSED, FAULT, START_AGAIN };
enum class Earlier { NO_ADVICE, FIRST_PLACE, SECOND_PLACE, UNKNOWN };  // in the program, of two that race

struct Launch {
  void (*entry)(void**);
  void** arguments;
  dim3 grid, block;
  int wave_size, is_traced, finds_races;
  int is_ptx;  // PTX defines some things that CUDA and HIP leave open
  int is_triton;  // its compiler manages shared memory, and has two habits that are no fault of the user's
  uint64_t max_steps;  // of one block
  Region* regions;  // the first is dynamic shared memory
  Instruction* instructions;
  const int (*ldmatrix)[WARP][8];  // positions, plain and transposed
  int region_count;

  int is_paused;
  Counts counts;
  // A fault, and some places in the kernel: each is a line, or else an address in its code.
  char message[1024];
  const char* files[MAX_PLACES];
  int lines[MAX_PLACES];
  const void* code[MAX_PLACES];
  Earlier earlier;
};

// fibers.cpp
extern "C" EmuPosition emu_position;
extern Launch* launch;
extern uint64_t block_index;
extern int thread_count;
extern int running;  // the thread's number within its block
extern uintptr_t running_stack;
constexpr size_t STACK_BYTES = 256 << 10;
inline bool is_local(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) - running_stack < STACK_BYTES; }
void suspend();
void resume(int thread);
OUT_OF_LINE const char* thread_name(int thread);
const char* block_name(uint64_t block);
[[noreturn]] void abandon_launch(Outcome);
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
#define fault_at(where, ...) (launch->code[0] = where, fault(__VA_ARGS__))
inline void blame(EmuLine line, int place = 0) { launch->files[place] = line.file, launch->lines[place] = line.number; }

// scheduler.cpp
struct Collective {  // what threads do together
  const char* name;
  int threads;  // that must all take part, or 0 for those of a wave that are named and have not returned
  void (*carry_out)(int first, uint64_t lanes);
  enum {
    PLAIN,
    LATE,  // put off until nothing else can run
    MEETS_ANYWHERE,  // its lanes may reach it on different lines
    TAKES_WHOEVER_CAME,
  } manner = PLAIN;
};
struct Condition {  // what a thread waits for alone
  virtual bool holds() = 0;
  virtual void describe(char* text, size_t size) const = 0;
};
void take_part(const Collective&, void* operands, EmuLine, uint64_t lanes = ~0ull);
void* operands_of(int thread);
template <class T>
T& given(int thread) { return *static_cast<T*>(operands_of(thread)); }
[[noreturn]] void diverged(int waiting, int absent);
void wait_until(Condition&, EmuLine);
void leave_kernel();
void start_block();
bool run_block();
OUT_OF_LINE void give_way(const void* code);
extern uint64_t steps, turn_ends;  // instructions of PTX, or else loads and stores
inline void spend(uint64_t count, const void* code) {
  if ((steps += count) >= turn_ends) give_way(code);
}

// order.cpp
struct Clock {  // for each agent, the time before which its accesses are known to be
  std::vector<int> done, fenced;  // complete, and also visible to the async proxy
};
using Known = std::shared_ptr<const Clock>;
extern int now, last_barrier;
void reset_order();
bool is_before(int agent, int time, int thread);
bool is_fenced(int agent, int time, int thread);
void order_block();
void order_lanes(int first, uint64_t lanes);
void release(Clock&, int thread);
void release_agent(Clock&, int agent);
void acquire(const Known&);

// memory.cpp
struct Place {
  Region* region;
  size_t offset;
  char* pointer() const { return reinterpret_cast<char*>(region->start + offset); }
};
Place locate(const void* pointer, size_t bytes, size_t alignment, EmuAccess, const void* code);
Place locate_shared(const void* pointer, size_t bytes, EmuAccess, const void* code);
void count_bytes(const Region&, size_t bytes, EmuAccess);
void reset_bytes();
void add_up_bytes();
void watch(Place, size_t bytes, EmuAccess, const void* code);
void observe(Place, size_t bytes, EmuAccess, const void* code);
void forget_originals();

// requests.cpp
void forget_requests();
void record_request(const void* code, Place, size_t bytes, EmuAccess);
void count_requests();
void start_interval();
Earlier earlier_in_program(const void* code, int thread, const void* other_code, int other_thread);

// races.cpp. An asynchronous access has a beginning and an end, and is within one chunk.
void reset_races();
void check_races(Place, size_t bytes, EmuAccess, const void* code);
OUT_OF_LINE void check_rewrites();
OUT_OF_LINE void follow_earlier_blocks(Place);
// nvcc may widen three loads into one of four. The bytes that it then drops, a bit for each, can be
// unwritten or be another thread's.
extern unsigned unused_bytes;
extern bool has_fenced;  // some thread has, in this launch
void begin_copy(Place, int bytes, bool by_async_proxy, const void* code);
void end_copy(Place, int bytes, int agent);
void begin_async_read(Place, int warps, const void* code);
void end_async_read(Place, int warps, const void* code);
void report_unwritten();

// registers.cpp
void reset_registers();
void check_registers(const void* pointer, size_t bytes, EmuAccess, const void* code);
void fence_registers(int thread);
void require_fence(int thread);
void lend_registers(int thread, const void* registers, int count);
void return_registers(const void* registers, int count);

// matrix.cpp
Instruction& find_instruction(const char* name);
enum Operand { OPERAND_A, OPERAND_B };
void widen(const Instruction&, Operand, const void* elements, int count, float* values, int step);
void gather(const Instruction&, Operand, int lane, const void* registers, float* matrix);
void multiply(const Instruction&, const float* a, const float* b, float* d);
void multiply_in_wave(Instruction&, const void* a, const void* b, float* acc, EmuLine);

// lanes.cpp
void load_matrices(const void* row, int count, bool transposed, void* registers, EmuLine, const void* code);
void store_matrices(void* row, int count, bool transposed, const void* registers, EmuLine, const void* code);

// copies.cpp
constexpr unsigned SHARED_START = 1024;  // the first address of shared memory, as on a device
constexpr size_t SHARED_WINDOW = 32 << 20;  // room for gaps between arrays, where an overrun lands
inline char* shared_pointer(unsigned address) { return emu_dynamic_shared + (ptrdiff_t{address} - SHARED_START); }
// With rows of 128 bytes this is reference/lanes' swizzle_128, on an address. With 16 it does nothing.
inline unsigned swizzled(unsigned address, unsigned row_bytes) { return address ^ (address >> 3 & (row_bytes - 16)); }
Place shared_chunk(unsigned address, EmuAccess, const void* code);

struct TensorMap {  // tensor_map.py encodes it. The innermost axis is first.
  char mark[8];
  char* address;
  uint8_t rank, itemsize, swizzle, fills_with_nan, rounds_to_tf32;
  uint8_t element;  // its type, as `tensormap.replace` numbers them
  uint16_t box[5];
  int64_t shape[5], strides[5];
};
struct Piece {  // of a copy, within one chunk of shared memory. Only its first `bytes` are in global memory.
  Place shared;
  char* global;
  int size, bytes;
  bool fills_with_nan = false, rounds_to_tf32 = false;
};
void reset_copies();
void copy_async(void* to, const void* from, int size, int bytes, const void* code);
void hand_copies_to(const void* barrier, const void* code);
std::vector<Piece> pieces_of_box(unsigned shared, const void* map, const int* corner, int rank, const void* code);
void load_in_bulk(std::vector<Piece>, const void* barrier, const void* code);
void store_in_bulk(const std::vector<Piece>&, EmuAccess, const void* code);
void commit_bulk_stores();
void wait_for_bulk_stores(int pending);
int land_box(const void* barrier, int agent);
void check_boxes_landed();

// barriers.cpp
void reset_barriers();
void check_barrier(const void* barrier, const void* code);
void init_barrier(void* barrier, int arrivals, const void* code);
void expect_bytes(const void* barrier, int bytes, const void* code);
int arrive_at(const void* barrier, int count, bool drops, const void* code);
bool wait_for_phase(const void* barrier, int parity, bool blocks, EmuLine, const void* code);

// wgmma.cpp
struct Wgmma {  // one thread's operands
  Instruction* instruction;
  const void* a_registers;  // null if A is in shared memory
  uint64_t a, b;  // descriptors
  bool k_innermost[2];  // of A and of B
  bool adds, negates;
  float* acc;
  const void* code;
};
void reset_warpgroups();
int issue_wgmma(Wgmma, EmuLine);
bool is_in_flight(int batch);
